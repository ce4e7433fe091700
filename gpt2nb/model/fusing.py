"""Fusing operators with torch.compile, where that proves right and faster on the device at hand.

A GPU spends much of a step moving activations between small operators. The compiler joins those into few kernels.
"""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import notice

Function = Callable[..., Any]
Trial = Callable[[Function, tuple[Any, ...]], list[list[Tensor]]]
"""Calls a function without changing its arguments, and returns groups of results. Each group is compared as a whole."""

_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}  # of the results' norm
_FP32_TOLERANCE = 1e-3
_TIMINGS = 3
_MOST_VARIANTS = 32  # of one function: the kinds of block, or the shapes of matrix
_active: list["Fuser"] = []  # not a thread's own, since a GPU's backward pass runs in another thread


class Fuser:
    """Compiles functions as they are first called, and remembers which of them proved themselves."""

    def __init__(self) -> None:
        self._compiled: dict[Function, Function] = {}
        self._is_proven: dict[Hashable, bool] = {}
        self._has_run: set[Hashable] = set()
        self._has_failed = False

    def compile(self, function: Function, backend: Any = "inductor") -> Function:
        """Compile a function for rows of any length."""
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)

        def call(*arguments: object) -> object:
            from torch._inductor import config

            # With torch's usual random numbers, dropout draws what it does in the plain function.
            with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS), config.patch(fallback_random=True):
                return compiled(*arguments)

        return call

    def call(self, function: Function, trial: Trial, kind: Hashable, arguments: tuple[Any, ...]) -> Any:
        """Call a function, compiled if its `kind` of arguments has proved itself.

        A call that has run compiled always does so again, since a recomputed block must repeat its first pass.
        """
        case = function, kind
        shapes = case, *(each.shape for each in arguments if isinstance(each, Tensor))
        if shapes in self._has_run:
            return self._compiled[function](*arguments)
        if not self._has_failed:
            try:
                if case not in self._is_proven:
                    self._prove(function, trial, case, arguments)
                if self._is_proven.get(case):
                    result = self._compiled[function](*arguments)
                    self._has_run.add(shapes)
                    return result
            except Exception as error:  # the compiler, and the tools that it calls, raise errors of any class
                self._has_failed = True
                reason = str(error).strip().partition("\n")[0]
                notice(f"Compiling failed, so the work goes on without it. {type(error).__name__}: {reason:.200}")
        return function(*arguments)

    def _prove(self, function: Function, trial: Trial, case: Hashable, arguments: tuple[Any, ...]) -> None:
        if function not in self._compiled:
            self._compiled[function] = self.compile(function)
        objection = self.objection(function, self._compiled[function], trial, arguments)
        if objection is None:
            return
        self._is_proven[case] = not objection
        if objection:
            notice(f"A compiled part of the model {objection} on this device, so that part runs without compiling.")

    def objection(self, plain: Function, compiled: Function, trial: Trial, arguments: tuple[Any, ...]) -> str | None:
        """Say what is wrong with a compiled function. Return "" if nothing is, and None if these arguments overflow."""
        wanted = trial(plain, arguments)
        if not _norm(wanted[0]).isfinite():
            return None
        tolerance = _tolerance(wanted[0][0].device.type, arguments)
        for ours, theirs in zip(trial(compiled, arguments), wanted, strict=True):
            gap = _norm([first.float() - second.float() for first, second in zip(ours, theirs, strict=True)])
            if not gap <= tolerance * _norm(theirs):
                return "gave another result"
        del wanted, ours, theirs
        times = [[seconds_of(each, trial, arguments) for each in (plain, compiled)] for _ in range(_TIMINGS)]
        plain_seconds, compiled_seconds = map(min, zip(*times))
        return "" if compiled_seconds < plain_seconds else "was no faster"


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.float().norm() for each in tensors]).norm()


def _tolerance(device_type: str, arguments: tuple[Any, ...]) -> float:
    """Return how far two results may differ by rounding alone."""
    dtypes: list[Any] = [getattr(each, "dtype", each) for each in arguments if isinstance(each, Tensor | torch.dtype)]
    if torch.is_autocast_enabled(device_type):
        dtypes.append(torch.get_autocast_dtype(device_type))
    return max(_TOLERANCES.get(each, _FP32_TOLERANCE) for each in dtypes)


def seconds_of(function: Function, trial: Trial, arguments: tuple[Any, ...]) -> float:
    """Time one trial of a function."""
    began = time.perf_counter()
    last = trial(function, arguments)[-1][-1]
    last.flatten()[0].item()  # which waits for the device
    return time.perf_counter() - began


@contextmanager
def fusing(fuser: Fuser | None) -> Iterator[None]:
    """Let `fuser` compile what is fusable within this block. With None, nothing changes."""
    count = len(_active)
    _active.extend(filter(None, [fuser]))
    try:
        yield
    finally:
        del _active[count:]


def is_fusing() -> bool:
    return bool(_active)


def fused(function: Function, *arguments: Any, kind: Hashable = None) -> Any:
    """Call a function of tensors that needs no gradient, compiled if a `Fuser` is active. Each `kind` is proved."""
    if not _active or torch.compiler.is_compiling():
        return function(*arguments)
    # The same program then serves both passes, within a compiled block or not.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _active[-1].call(function, _on_copies, kind, tree_map_only(nn.Parameter, Tensor.detach, arguments))


def _on_copies(function: Function, arguments: tuple[Any, ...]) -> list[list[Tensor]]:
    return [[each] for each in tree_leaves(function(*tree_map_only(Tensor, torch.clone, arguments)))]


def fused_block(block: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Any:
    """Run one block of a model, compiled if it is training and a `Fuser` is active. Like blocks share one program."""
    if not _active or not torch.is_grad_enabled():
        return block(x, *args, **kwargs)
    weights = tuple((each.shape, each.requires_grad) for each in block.parameters())
    kind = weights, torch.is_autocast_enabled(x.device.type)
    x.requires_grad_()  # or the first block would need a program of its own
    return _active[-1].call(_run_block, _both_passes, kind, (block, x, args, kwargs))


def _run_block(block: nn.Module, x: Tensor, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    return block(x, *args, **kwargs)


def _both_passes(function: Function, arguments: tuple[Any, ...]) -> list[list[Tensor]]:
    """Return a block's output, its input's gradient and those of its weights, without adding to any `.grad`."""
    block, x, *others = arguments
    x = x.detach().requires_grad_()
    weights = [each for each in block.parameters() if each.requires_grad]
    own_random_numbers = torch.random.fork_rng([x.device] if x.is_cuda else [])
    keeping_all = torch.autograd.graph.saved_tensors_hooks(
        Tensor.detach, lambda each: each
    )  # also within a recomputing
    with own_random_numbers, keeping_all:
        y = tree_leaves(function(block, x, *others))[0]
        incoming = torch.randn_like(y) / y.numel() ** 0.25  # small enough that no sum over the rows overflows
        with torch.autocast(x.device.type, enabled=False):
            of_x, *of_weights = torch.autograd.grad(y, [x, *weights], incoming, materialize_grads=True)
    return [group for group in ([y.detach()], [of_x], of_weights) if group]

"""Counting live tensors on any device that runs operators one by one, by watching every operator that torch runs."""

import gc
import math
import time
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..runtime.backends import LAZY_DEVICE_TYPES
from ..runtime.host import resident_peak
from ..runtime.launch import worker_peaks
from .measured import Allocation, Profile, block_of
from .parts import STEP_PARTS, TENSOR_PARTS

_MOST_RECORDS = 200_000
_IN_WORKERS = (
    "Workers are processes of their own, so only their totals are known here. gpt2nb.profile splits a worker's step "
    "into parts."
)


@contextmanager
def track() -> Iterator[Profile]:
    """Measure the tensors that a block of code makes or uses in this process, and the peak of any workers it starts.

    with gpt2nb.track() as measured:
        model(batch).sum().backward()
    print(measured.peak)
    """
    profile, tracker = Profile("Tracked code"), Tracker()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    try:
        with worker_peaks(profile.workers), tracker.watching():
            yield profile
    finally:
        tracker.report(profile)
        on_gpu = "cuda" in tracker.devices
        profile.device_peak = torch.cuda.max_memory_reserved() if on_gpu else resident_peak()
        if profile.workers:
            profile.notes.append(_IN_WORKERS)
        if not on_gpu:
            profile.notes.append("The figure with the runtime is this process's highest since it started.")
        if tracker.devices & LAZY_DEVICE_TYPES:
            profile.notes.append(
                "Tensors on XLA or a TPU are not counted: the compiler decides which of them ever exist."
            )


class Tracker(TorchDispatchMode):
    """Keeps one `Allocation` for each storage. Modules and optimizers that run tell it what their tensors are.

    In `one_step` of training, whatever is not labelled beforehand belongs to the batch, so nothing is "other".
    Tensors that have a size but no memory count only if `fakes` do.
    """

    def __init__(self, one_step: bool = False, fakes: bool = False) -> None:
        super().__init__()
        self.devices: set[str] = set()
        self._one_step, self._fakes = one_step, fakes
        self._unknown = "activations" if one_step else "other"
        self._records: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stack: list[str] = []
        self._phase, self._phases = "forward", [(0.0, "forward")]
        # Autograd numbers its nodes in order, so a node's number tells which module made it.
        self._node_numbers, self._node_owners = [-1], [""]
        self._origin, self._last, self._updating = time.perf_counter(), 0.0, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(lambda *_: self.updating(True)))
            hooks.enter_context(register_optimizer_step_post_hook(self._stepped))
            with self:
                torch.empty(0)  # torch imports more on the first call, which must not show as time
                self._records.pop()
                self._origin, self._last = time.perf_counter(), 0.0
                yield

    def report(self, profile: Profile, block_of: Callable[[str], str] = block_of) -> None:
        self._label_gradients()
        seconds = self._now()
        if not self._one_step:
            self._label_survivors()
        self._live.clear()
        for record in self._records:  # what was freed during the search had outlived the code
            record.died = record.died if record.died <= seconds else math.inf
        profile.fill(self._records, self._phases, seconds, STEP_PARTS if self._one_step else TENSOR_PARTS, block_of)

    def label(self, tensors: Mapping[str, Tensor | None], part: str) -> None:
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and (record := self._record(tensor, new=False)):
                record.part, record.owner, record.shape, record.operation = part, name, tuple(tensor.shape), ""

    def learn(self, root: nn.Module, prefix: str = "") -> None:
        self._roots.add(root)
        self._names.update({module: name or type(root).__name__ for name, module in root.named_modules(prefix=prefix)})
        self.label({**dict(root.named_buffers(prefix)), **dict(root.named_parameters(prefix))}, "weights")
        self._label_gradients()

    @property
    def phase(self) -> str:
        return self._phases[-1][1]

    def updating(self, now: bool) -> None:
        self._updating = now
        if now:
            self._label_gradients()

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # a fake tensor is only being asked where it is
            return func(*args)
        node = torch._C._current_autograd_node()
        owner = self._owner()
        if node is not None and not self._stack:
            owner = self._node_owners[bisect_right(self._node_numbers, node._sequence_nr()) - 1]
        phase = "update" if self._updating else "backward" if node is not None else self._phase
        if phase != self._phases[-1][1]:
            self._phases.append((self._now(), phase))
        if phase == "backward":
            self._phase = phase
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        # torch.tensor and torch.from_numpy make their storage unseen, and then announce it with this operator.
        announced = func is torch.ops.aten.lift_fresh.default
        for tensor in inputs:
            self._label_leaf(tensor, self._record(tensor, announced or self._one_step, self._unknown, "input"))
        result = func(*args, **(kwargs or {}))
        part, operation = self._part(phase, owner, inputs), func.__name__.partition(".")[0].strip("_")
        for tensor in tree_leaves(result):
            record = self._record(tensor, True, part, "update" if phase == "update" else owner, operation)
            if record and "empty" in record.operation and func._schema.is_mutable:
                record.operation = operation  # what fills a tensor says more than what reserved it
            # A node with several inputs also takes views of what it saved, which may have a weight's shape by chance.
            is_output = not func.is_view or len(getattr(node, "next_functions", ())) <= 1
            if record and phase == "backward" and is_output and record.part in ("activations", "loss", "other"):
                self._label_if_a_gradient(tensor, record, node)
        return result

    def _owner(self) -> str:
        if self._stack:
            return self._stack[-1]
        return "loss" if self._phase == "loss" else ""

    def _part(self, phase: str, owner: str, inputs: list[Tensor]) -> str:
        """What an operator's results are, as far as can be told when they are made."""
        if phase == "update":
            return "optimizer"
        differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        if self._one_step or self._stack or differentiated or phase == "backward":
            return "loss" if owner == "loss" else "activations"
        return "other"

    def _label_leaf(self, tensor: Tensor, record: Allocation | None) -> None:
        is_leaf = tensor.requires_grad and tensor.is_leaf
        if (
            record
            and record.part != "weights"
            and (isinstance(tensor, nn.Parameter) or (is_leaf and record.part == "other"))
        ):
            record.part, record.owner = "weights", ""

    def _label_if_a_gradient(self, tensor: Tensor, record: Allocation, node: Any) -> None:
        """A gradient may never get to `.grad`: a tied weight has one for each use, and they are added on the way."""
        for each in (node, *(following for following, _ in getattr(node, "next_functions", ()))):
            weight = getattr(each, "variable", None)
            known = self._known(weight) if isinstance(weight, Tensor) and weight.shape == tensor.shape else None
            if known and known.part == "weights":
                record.part, record.owner = "gradients", known.owner

    def _label_survivors(self) -> None:
        """Weights that were made but never used show no sign of what they are, so they are looked for."""
        for each in gc.get_objects():
            if issubclass(type(each), nn.Module):
                for buffer in vars(each).get("_buffers", {}).values():
                    if record := self._known(buffer):
                        record.part = "weights"
            elif type(each) in (Tensor, nn.Parameter) and each.is_leaf and (record := self._known(each)):
                self._label_leaf(each, record)
                if gradient := self._known(each.grad):
                    gradient.part = "gradients"

    def _counts(self, tensor: object) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.device.type in LAZY_DEVICE_TYPES:
            return False
        try:
            return self._fakes or tensor.untyped_storage().device.type != "meta"
        except RuntimeError:  # a wrapper, such as vmap's, has no storage of its own
            return False

    def _known(self, tensor: Any) -> Allocation | None:
        known = self._live.get(id(tensor.untyped_storage())) if self._counts(tensor) else None
        return known[0] if known else None

    def _record(
        self, tensor: object, new: bool, part: str = "weights", owner: str = "", operation: str = ""
    ) -> Allocation | None:
        if not isinstance(tensor, Tensor):
            return None
        self.devices.add(tensor.device.type)
        if not self._counts(tensor):
            return None
        storage = tensor.untyped_storage()
        if known := self._live.get(key := id(storage)):
            known[0].bytes = max(known[0].bytes, storage.nbytes())
            return known[0]
        born, dtype = self._now() if new else 0.0, str(tensor.dtype).removeprefix("torch.")
        record = Allocation(storage.nbytes(), tuple(tensor.shape), dtype, part, owner, born, operation=operation)
        self._live[key] = record, weakref.ref(storage, partial(self._freed, key))
        self._records.append(record)
        if len(self._records) > _MOST_RECORDS + 2 * len(self._live):
            self._forget_small()
        return record

    def _freed(self, key: int, _: object) -> None:
        if known := self._live.pop(key, None):
            known[0].died = self._now()

    def _forget_small(self) -> None:
        """A long loop must not fill the memory that it measures. What makes up the peak so far is kept."""
        so_far = Profile("")
        so_far.fill(self._records, self._phases, self._now())
        needed = {id(each) for each in so_far.alive_at(so_far.peak_time)}
        self._records.sort(key=lambda each: (each.died < math.inf and id(each) not in needed, -each.bytes))
        del self._records[max(_MOST_RECORDS // 2, len(self._live) + len(needed)) :]

    def _now(self) -> float:
        """Never the same twice, as some clocks tick slowly and order matters."""
        self._last = max(time.perf_counter() - self._origin, self._last + 1e-9)
        return self._last

    def _enter(self, module: nn.Module, inputs: object) -> None:
        if module not in self._names:
            self.learn(module)
        # A module without weights that is called on its own, after the model, is a loss.
        is_loss = not self._stack and self._phase == "loss" and next(module.parameters(), None) is None
        if not self._stack and not is_loss and torch._C._current_autograd_node() is None:
            self._phase, self._updating = "forward", False
            self._label_gradients()
        self._stack.append("loss" if is_loss else self._names[module])
        self._mark()

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        del self._stack[-1:]
        if not self._stack and self._phase == "forward":
            self._phase = "loss"
        self._mark()

    def _mark(self) -> None:
        if torch.is_grad_enabled() and torch._C._current_autograd_node() is None:
            self._node_numbers.append(torch.autograd._get_sequence_nr())
            self._node_owners.append(self._owner())

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight, state in optimizer.state.items():
            name = record.owner if (record := self._record(weight, new=False)) else ""
            self.label({f"{name}.{key}": tensor for key, tensor in state.items()}, "optimizer")
        self._updating, self._phase = False, "forward"

    def _label_gradients(self) -> None:
        for root in self._roots:
            self.label({name: each.grad for name, each in root.named_parameters()}, "gradients")

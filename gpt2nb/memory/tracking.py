"""Counting live tensors on any device that runs operators one by one, by watching every operator that torch runs."""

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
from .measured import Allocation, Profile

_MOST_RECORDS = 200_000


@contextmanager
def track() -> Iterator[Profile]:
    """Measure the tensors that a block of code makes or uses, in this process.

    with gpt2nb.track() as measured:
        model(batch).sum().backward()
    print(measured.peak)
    """
    profile, tracker = Profile("Tracked code"), Tracker()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    try:
        with tracker.watching():
            yield profile
    finally:
        tracker.report(profile)
        on_gpu = "cuda" in tracker.devices
        profile.device_peak = torch.cuda.max_memory_reserved() if on_gpu else resident_peak()
        if not on_gpu:
            profile.notes.append("The figure with the runtime is this process's highest since it started.")
        if tracker.devices & LAZY_DEVICE_TYPES:
            profile.notes.append(
                "Tensors on XLA or a TPU are not counted: the compiler decides which of them ever exist."
            )


class Tracker(TorchDispatchMode):
    """Keeps one `Allocation` for each storage. Modules and optimizers that run tell it what their tensors are."""

    def __init__(self) -> None:
        super().__init__()
        self.devices: set[str] = set()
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

    def report(self, profile: Profile) -> None:
        self._label_gradients()
        self._live.clear()
        profile.fill(self._records, self._phases, self._now())

    def label(self, tensors: Mapping[str, Tensor | None], part: str) -> None:
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and (record := self._record(tensor, new=False)):
                record.part, record.owner, record.shape = part, name, tuple(tensor.shape)

    def learn(self, root: nn.Module, prefix: str = "") -> None:
        self._roots.add(root)
        self._names.update({module: name or type(root).__name__ for name, module in root.named_modules(prefix=prefix)})
        self.label({**dict(root.named_buffers(prefix)), **dict(root.named_parameters(prefix))}, "weights")
        self._label_gradients()

    def updating(self, now: bool) -> None:
        self._updating = now
        if now:
            self._label_gradients()

    def __torch_dispatch__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        node = torch._C._current_autograd_node()
        owner = self._stack[-1] if self._stack else ""
        if node is not None and not owner:
            owner = self._node_owners[bisect_right(self._node_numbers, node._sequence_nr()) - 1]
        phase = "update" if self._updating else "backward" if node is not None else self._phase
        if phase != self._phases[-1][1]:
            self._phases.append((self._now(), phase))
        if phase == "backward":
            self._phase = phase
        part = "optimizer" if phase == "update" else "loss" if phase != "forward" and not owner else "activations"
        for tensor in tree_leaves((args, kwargs)):
            # torch.tensor and torch.from_numpy make their storage unseen, and then announce it with this operator.
            self._record(tensor, func is torch.ops.aten.lift_fresh.default, "activations", "")
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            self._record(tensor, True, part, owner or ("loss" if part == "loss" else phase))
        return result

    def _record(self, tensor: object, new: bool, part: str = "activations", owner: str = "") -> Allocation | None:
        if not isinstance(tensor, Tensor):
            return None
        self.devices.add(tensor.device.type)
        if tensor.layout != torch.strided or tensor.device.type in ("meta", *LAZY_DEVICE_TYPES):
            return None
        storage = tensor.untyped_storage()
        if known := self._live.get(key := id(storage)):
            known[0].bytes = max(known[0].bytes, storage.nbytes())
            return known[0]
        if isinstance(tensor, nn.Parameter):
            part = "weights"
        born, dtype = self._now() if new else 0.0, str(tensor.dtype).removeprefix("torch.")
        record = Allocation(storage.nbytes(), tuple(tensor.shape), dtype, part, owner or "input", born)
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
        self._stack.append("" if is_loss else self._names[module])
        self._mark()

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        del self._stack[-1:]
        self._mark()
        if not self._stack and self._phase == "forward":
            self._phase = "loss"

    def _mark(self) -> None:
        if torch.is_grad_enabled() and torch._C._current_autograd_node() is None:
            self._node_numbers.append(torch.autograd._get_sequence_nr())
            self._node_owners.append(self._stack[-1] if self._stack else "")

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight, state in optimizer.state.items():
            name = record.owner if (record := self._record(weight, new=False)) else ""
            self.label({f"{name}.{key}": tensor for key, tensor in state.items()}, "optimizer")
        self._updating, self._phase = False, "forward"

    def _label_gradients(self) -> None:
        for root in self._roots:
            self.label({name: each.grad for name, each in root.named_parameters()}, "gradients")

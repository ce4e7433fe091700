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
_LEAST_TICK = 1e-9  # seconds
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
    profile = Profile("Tracked code")
    tracker = Tracker()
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
        self._one_step = one_step
        self._fakes = fakes
        self._unknown = "activations" if one_step else "other"
        self._records: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stack: list[str] = []  # the names of the modules that are running, the innermost last
        self._phase = "forward"
        self._phases = [(0.0, "forward")]
        # Autograd numbers its nodes in order, so a node's number tells which module made it.
        self._node_numbers = [-1]
        self._node_owners = [""]
        self._updating = False
        self._start_clock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch every operator, module and optimizer that runs in this block."""
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(lambda *_: self.updating(True)))
            hooks.enter_context(register_optimizer_step_post_hook(self._stepped))
            with self:
                torch.empty(0)  # torch imports more on the first call, which must not show as time
                self._records.pop()
                self._start_clock()
                yield

    def report(self, profile: Profile, block_of: Callable[[str], str] = block_of) -> None:
        """Fill in `profile` with what was seen."""
        self._label_gradients()
        seconds = self.now()
        if not self._one_step:
            self._label_survivors()
        self._live.clear()
        for record in self._records:
            if record.died > seconds:  # it was freed during the search for survivors, so it outlived the code
                record.died = math.inf
        parts = STEP_PARTS if self._one_step else TENSOR_PARTS
        profile.fill(self._records, self._phases, seconds, parts, block_of)

    def label(self, tensors: Mapping[str, Tensor | None], part: str) -> None:
        """Say which part some named tensors belong to."""
        for name, tensor in tensors.items():
            record = self._record(tensor, new=False)
            if record and tensor is not None:
                record.part = part
                record.owner = name
                record.shape = tuple(tensor.shape)
                record.operation = ""

    def learn(self, root: nn.Module, prefix: str = "") -> None:
        """Note the names of a model's modules, and label its weights and gradients."""
        self._roots.add(root)
        self._names.update({module: name or type(root).__name__ for name, module in root.named_modules(prefix=prefix)})
        self.label({**dict(root.named_buffers(prefix)), **dict(root.named_parameters(prefix))}, "weights")
        self._label_gradients()

    @property
    def phase(self) -> str:
        return self._phases[-1][1]

    def updating(self, now: bool) -> None:
        """Say whether an optimizer is at work, so that new tensors count as its own."""
        self._updating = now
        if now:
            self._label_gradients()

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, and record the tensors that it takes and makes."""
        if func is torch.ops.prim.device.default:  # a fake tensor is only being asked where it is
            return func(*args)
        node = torch._C._current_autograd_node()  # None outside the backward pass
        owner = self._owner()
        if node is not None and not self._stack:
            owner = self._node_owners[bisect_right(self._node_numbers, node._sequence_nr()) - 1]
        phase = self._note_phase(in_backward=node is not None)

        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        # torch.tensor and torch.from_numpy make their storage unseen, and then announce it with this operator.
        announced = func is torch.ops.aten.lift_fresh.default
        for tensor in inputs:
            record = self._record(tensor, new=announced or self._one_step, part=self._unknown, owner="input")
            if record:
                self._label_if_a_weight(tensor, record)

        result = func(*args, **(kwargs or {}))

        part = self._part(phase, owner, inputs)
        operation = func.__name__.partition(".")[0].strip("_")
        if phase == "update":
            owner = "update"
        # A node with several inputs also takes views of what it saved, which may have a weight's shape by chance.
        is_output = not func.is_view or len(getattr(node, "next_functions", ())) <= 1
        for tensor in tree_leaves(result):
            record = self._record(tensor, new=True, part=part, owner=owner, operation=operation)
            if record is None:
                continue
            if "empty" in record.operation and func._schema.is_mutable:
                record.operation = operation  # what fills a tensor says more than what reserved it
            if phase == "backward" and is_output and record.part in ("activations", "loss", "other"):
                self._label_if_a_gradient(tensor, record, node)
        return result

    def _note_phase(self, in_backward: bool) -> str:
        """Return the phase of the operator that is about to run, and note the time if that phase is new."""
        if self._updating:
            phase = "update"
        elif in_backward:
            phase = self._phase = "backward"
        else:
            phase = self._phase
        if phase != self.phase:
            self._phases.append((self.now(), phase))
        return phase

    def _owner(self) -> str:
        if self._stack:
            return self._stack[-1]
        return "loss" if self._phase == "loss" else ""

    def _part(self, phase: str, owner: str, inputs: list[Tensor]) -> str:
        """Guess which part an operator's results belong to, as far as can be told when they are made."""
        if phase == "update":
            return "optimizer"
        differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        if self._one_step or self._stack or differentiated or phase == "backward":
            return "loss" if owner == "loss" else "activations"
        return "other"

    def _label_if_a_weight(self, tensor: Tensor, record: Allocation) -> None:
        if record.part == "weights":
            return
        is_trained = tensor.requires_grad and tensor.is_leaf
        if isinstance(tensor, nn.Parameter) or (is_trained and record.part == "other"):
            record.part = "weights"
            record.owner = ""

    def _label_if_a_gradient(self, tensor: Tensor, record: Allocation, node: Any) -> None:
        """Label a tensor that autograd is about to hand to a weight of the same shape.

        A gradient may never get to `.grad`: a tied weight has one for each use, and they are added on the way.
        """
        next_nodes = [each for each, _ in getattr(node, "next_functions", ())]
        for each in (node, *next_nodes):
            weight = getattr(each, "variable", None)
            if not isinstance(weight, Tensor) or weight.shape != tensor.shape:
                continue
            known = self._known(weight)
            if known and known.part == "weights":
                record.part = "gradients"
                record.owner = known.owner

    def _label_survivors(self) -> None:
        """Search all objects for weights that were made but never used, as those gave no sign of what they are."""
        for each in gc.get_objects():
            if issubclass(type(each), nn.Module):
                for buffer in vars(each).get("_buffers", {}).values():
                    self._relabel(buffer, "weights")
            elif type(each) in (Tensor, nn.Parameter) and each.is_leaf:
                record = self._known(each)
                if record:
                    self._label_if_a_weight(each, record)
                    self._relabel(each.grad, "gradients")

    def _relabel(self, tensor: Tensor | None, part: str) -> None:
        record = self._known(tensor)
        if record:
            record.part = part

    def _counts(self, tensor: object) -> bool:
        """Return True for a tensor whose memory can be counted."""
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
        """Find or make the record of a tensor's storage. One that is not `new` counts from the start."""
        if not isinstance(tensor, Tensor):
            return None
        self.devices.add(tensor.device.type)
        if not self._counts(tensor):
            return None
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._live:
            record, _ = self._live[key]
            record.bytes = max(record.bytes, storage.nbytes())
            return record
        born = self.now() if new else 0.0
        dtype = str(tensor.dtype).removeprefix("torch.")
        record = Allocation(storage.nbytes(), tuple(tensor.shape), dtype, part, owner, born, operation=operation)
        self._live[key] = (record, weakref.ref(storage, partial(self._freed, key)))
        self._records.append(record)
        if len(self._records) > _MOST_RECORDS + 2 * len(self._live):
            self._forget_small()
        return record

    def _freed(self, key: int, _: object) -> None:
        if key in self._live:
            record, _ = self._live.pop(key)
            record.died = self.now()

    def _forget_small(self) -> None:
        """Drop small dead records outside the peak so far, so that a long loop does not fill the memory."""
        so_far = Profile("")
        so_far.fill(self._records, self._phases, self.now())
        needed = {id(each) for each in so_far.alive_at(so_far.peak_time)}
        self._records.sort(key=lambda each: (each.died < math.inf and id(each) not in needed, -each.bytes))
        del self._records[max(_MOST_RECORDS // 2, len(self._live) + len(needed)) :]

    def _start_clock(self) -> None:
        self._origin = time.perf_counter()
        self._last = 0.0

    def now(self) -> float:
        """Return the seconds so far, but never the same twice, as some clocks tick slowly and order matters."""
        self._last = max(time.perf_counter() - self._origin, self._last + _LEAST_TICK)
        return self._last

    def _enter(self, module: nn.Module, inputs: object) -> None:
        if module not in self._names:
            self.learn(module)
        # A module without weights that is called on its own, after the model, is a loss.
        is_loss = not self._stack and self._phase == "loss" and next(module.parameters(), None) is None
        if not self._stack and not is_loss and torch._C._current_autograd_node() is None:
            self._phase = "forward"
            self._updating = False
            self._label_gradients()
        self._stack.append("loss" if is_loss else self._names[module])
        self._mark()

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        del self._stack[-1:]
        if not self._stack and self._phase == "forward":
            self._phase = "loss"
        self._mark()

    def _mark(self) -> None:
        """Note which module owns the autograd nodes that are made from now on."""
        if torch.is_grad_enabled() and torch._C._current_autograd_node() is None:
            self._node_numbers.append(torch.autograd._get_sequence_nr())
            self._node_owners.append(self._owner())

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight, state in optimizer.state.items():
            record = self._record(weight, new=False)
            name = record.owner if record else ""
            self.label({f"{name}.{key}": tensor for key, tensor in state.items()}, "optimizer")
        self._updating = False
        self._phase = "forward"

    def _label_gradients(self) -> None:
        for root in self._roots:
            self.label({name: each.grad for name, each in root.named_parameters()}, "gradients")

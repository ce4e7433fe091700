"""Counting live tensors on any device that runs operators one by one, by watching every operator that torch runs."""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ...display import size
from ...errors import OutOfMemory, stoppable
from ...runtime.backends import LAZY_DEVICE_TYPES, Backend
from ...runtime.hardware.host import resident_peak
from ...runtime.launch import worker_peaks
from ...settings import Settings
from ...training.optimizers import STEP_HOOKS, Optimizer
from ..parts import STEP_PARTS, TENSOR_PARTS
from .allocations import Allocation, Call, Place, block_of
from .graphs import Graphs
from .labels import Labels, is_trained_leaf
from .lines import current_place, place_of_error
from .profile import Profile
from .storages import Storages

_IN_WORKERS = (
    "Workers are processes of their own, so only their totals are known here. gpt2nb.profile splits a worker's step "
    "into parts."
)
_STOPPED = "Stopped, and what was measured so far is kept. Run the cell again to measure all of it."


def track(*, memory: int | str | None = None) -> AbstractContextManager[Profile]:
    """Measure the tensors that a block of code makes or uses in this process, and the peak of any workers it starts.

    with gpt2nb.track() as measured:
        model(batch).sum().backward()
    print(measured.peak)

    With a budget such as `memory="200MiB"`, the operator that takes the tensors past it raises `OutOfMemory`.
    """
    return tracked("Tracked code", current_place(), memory)


@contextmanager
def tracked(title: str, start: Place | None, memory: int | str | None) -> Iterator[Profile]:
    """Do the work of `track`, for code that begins at the line `start`."""
    profile = Profile(title)
    tracker = Tracker(budget=Settings.of({"memory": memory}).memory)
    failure = None
    out_of_memory = False
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    try:
        with stoppable(_STOPPED), worker_peaks(profile.workers), tracker.watching():
            yield profile
    except BaseException as error:
        failure = place_of_error(error) or start
        out_of_memory = any(sign in repr(error) for sign in ("OutOfMemory", *Backend.out_of_memory_signs))
        raise
    finally:
        tracker.report(profile)
        profile.explain(start, failure, out_of_memory)
        _add_device_figures(profile, tracker.storages.devices)


def _add_device_figures(profile: Profile, devices: set[str]) -> None:
    on_gpu = "cuda" in devices
    profile.device_peak = torch.cuda.max_memory_reserved() if on_gpu else resident_peak()
    if profile.workers:
        profile.notes.append(_IN_WORKERS)
    if not on_gpu:
        profile.notes.append("The figure with the runtime is this process's highest since it started.")
    if devices & LAZY_DEVICE_TYPES:
        profile.notes.append("Tensors on XLA or a TPU are not counted: the compiler decides which of them ever exist.")


class Tracker(TorchDispatchMode):
    """Records each storage that an operator takes or makes, with its line, its module and its phase.

    `one_step` is for a step of our own training loop, whose stages are known. There nothing is "other": a tensor that
    is no weight, gradient or state is charged to the stage that makes it.
    """

    def __init__(self, one_step: bool = False, fakes: bool = False, budget: int | None = None) -> None:
        super().__init__()
        self.storages = Storages(fakes)
        self.labels = Labels(self.storages)
        self._graphs = Graphs(self.storages)
        self._one_step = one_step
        self._budget = budget
        self._thread = threading.get_ident()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._stack: list[str] = []  # the names of the modules that are running, the innermost last
        self._call: Call | None = None
        self._phase = "forward"
        self._phases = [(0.0, "forward")]
        self._updating = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch every operator, module and optimizer that runs in this block."""
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            STEP_HOOKS.append(self._our_step)
            hooks.callback(STEP_HOOKS.remove, self._our_step)
            hooks.callback(self.labels.remove_hooks)
            hooks.callback(self._graphs.enter, None)
            hooks.callback(self._graphs.catch_up)
            with self:
                torch.empty(0)  # torch imports more on the first call, which must not show as time
                self.storages.records.pop()
                self.storages.clock.restart()
                yield

    def learn(self, root: nn.Module) -> None:
        """Note the names of a model's modules, and label its weights and gradients."""
        self._names.update({module: name or type(root).__name__ for name, module in root.named_modules()})
        self.labels.module(root)

    def report(self, profile: Profile, block_of: Callable[[str], str] = block_of) -> None:
        """Fill in `profile` with what was seen."""
        seconds = self.storages.clock.now()
        if not self._one_step:
            self.labels.survivors()
        self.storages.close(seconds)
        parts = STEP_PARTS if self._one_step else TENSOR_PARTS
        profile.fill(self.storages.records, self._phases, seconds, parts, block_of)

    # Operators

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, and record the tensors that it takes and makes."""
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:  # a fake tensor is only being asked where it is
            return func(*args)
        if not func.is_view:  # autograd takes views while it is still filling in the last operator's node
            self._graphs.catch_up()
        began = self.storages.clock.now()
        node = torch._C._current_autograd_node()  # None outside the backward pass
        inputs = tensors_in([*args, *kwargs.values()])
        recorded = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        in_backward = node is not None and not torch.is_grad_enabled()  # and not a forward pass that is run again
        self.labels.node(node)
        phase = self._note_phase(node is not None, recorded)
        owner = self._owner(self._graphs.enter(node), phase)

        # torch.tensor and torch.from_numpy make their storage unseen, and then announce it with this operator.
        born_now = self._one_step or func is torch.ops.aten.lift_fresh.default
        sources = self._note_inputs(inputs, born_now, node is not None)
        if in_backward and not self._updating:
            for tensor, record in sources:
                self._graphs.read_in_backward(tensor, record)

        result = func(*args, **kwargs)

        outputs = tensors_in([result])
        batched = not sources or any(record.batched for _, record in sources)
        made = self._note_outputs(func, outputs, owner, phase, batched, in_backward)
        if recorded and outputs and not func.is_view:
            self._graphs.recorded(inputs, outputs, owner, began)
        if node is None:
            now = self.storages.clock.now()
            for record in [*made, *(record for _, record in sources)]:
                record.last_used = now
                record.last_user = owner
        self._keep_within_bounds()
        return result

    def _note_inputs(self, inputs: list[Tensor], born: bool, in_node: bool) -> list[tuple[Tensor, Allocation]]:
        """Record an operator's inputs, and return those that count, each with its record."""
        sources = []
        for tensor in inputs:
            record, _ = self.storages.record(tensor, born, "activations" if self._one_step else "other", "input")
            if record is None:
                continue
            record.place = record.place or self._place()
            # In the backward pass a leaf may be an activation, which `checkpoint` has detached.
            may_be_weight = not in_node and not self._one_step
            if isinstance(tensor, nn.Parameter) or (may_be_weight and is_trained_leaf(tensor)):
                self.labels.weight(tensor, record)
            sources.append((tensor, record))
        return sources

    def _note_outputs(
        self, func: Any, outputs: list[Tensor], owner: str, phase: str, batched: bool, in_backward: bool
    ) -> list[Allocation]:
        """Record an operator's results, and return the records that are new."""
        operation = func.__name__.partition(".")[0].strip("_")
        made = []
        for tensor in outputs:
            record, is_new = self.storages.record(tensor, True, self._part(phase, owner), owner)
            if record and is_new:
                record.operation = operation
                record.place = self._place()
                record.call = self._call
                record.batched = batched
                record.made_in_backward = in_backward
                made.append(record)
            elif record and "empty" in record.operation and func._schema.is_mutable:
                record.operation = operation  # what fills a tensor says more than what reserved it
        return made

    def _part(self, phase: str, owner: str) -> str:
        """Return the part of a tensor that is no weight, gradient or state."""
        if not self._one_step:
            return "other"
        if phase == "update":
            return "optimizer"
        return "loss" if owner == "loss" else "activations"

    def _owner(self, owner_of_node: str, phase: str) -> str:
        if phase == "update":
            return "update"
        if self._stack:
            return self._stack[-1]
        return "loss" if phase == "loss" else owner_of_node

    def _place(self) -> Place | None:
        """Return the user's line that is running. A GPU's backward pass has a thread of its own, so we ask ours."""
        place = current_place(self._thread)
        starts_a_worker = self._one_step and place is not None and place.filename == "<string>"  # `python -c`
        return None if starts_a_worker else place

    def _note_phase(self, in_node: bool, recorded: bool) -> str:
        """Return the phase of the operator that is about to run, and note the time if that phase is new."""
        if in_node:
            self._phase = "backward"
        elif recorded and self._phase in ("backward", "update"):
            self._phase = "forward"
        phase = "update" if self._updating else self._phase
        if phase != self._phases[-1][1]:
            self._phases.append((self.storages.clock.now(), phase))
        return phase

    def _keep_within_bounds(self) -> None:
        """Keep the code's tensors within the budget, and our own records few."""
        if self._budget and self.storages.live_bytes > self._budget:
            budget = self._budget
            self._budget = None  # so that code which cleans up after the error may run
            raise OutOfMemory(
                f"Tensors take {size(self.storages.live_bytes)} here, and the budget is {size(budget)}. "
                "The profile's lines and advice say where that went, and what to change."
            )
        if self.storages.is_crowded() and not self._one_step:
            self.storages.forget_small()
            starts = [start for start, _ in self._phases]
            needed = {bisect_right(starts, record.born) - 1 for record in self.storages.records}
            self._phases = [self._phases[index] for index in sorted({*needed, 0, len(starts) - 1})]

    # Modules

    def _enter(self, module: nn.Module, inputs: tuple[object, ...]) -> None:
        if module not in self._names:
            self.learn(module)
        # A module without weights that is called on its own, after the model, is a loss.
        is_loss = not self._stack and self._phase == "loss" and next(module.parameters(), None) is None
        if not self._stack and not is_loss and torch._C._current_autograd_node() is None:
            self._phase = "forward"
            self._updating = False
            first = next((each for each in tensors_in(inputs) if each.dim()), ())
            self._call = Call(self._place(), len(first), module.training)
        self._stack.append("loss" if is_loss else self._names[module])

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        del self._stack[-1:]
        if not self._stack and self._phase == "forward":
            self._phase = "loss"

    # Optimizers

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._updating = True
        self.labels.torch_state(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.labels.torch_state(optimizer)
        self._end_update()

    @contextmanager
    def _our_step(self, optimizer: Optimizer, gradients: Mapping[str, Tensor]) -> Iterator[None]:
        self._updating = True
        self.labels.label(gradients, "gradients")
        if not self._one_step:  # where it is known from the start
            self.labels.our_state(optimizer)
        yield
        self._end_update()

    def _end_update(self) -> None:
        self._updating = False
        self._call = None
        self._phase = "update" if self._one_step else "forward"


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """List the tensors among some values, and in their lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors

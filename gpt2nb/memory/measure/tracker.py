"""Counting live tensors on any device that runs operators one by one, by watching every operator that torch runs."""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ...training.optimizers import STEP_HOOKS, Optimizer
from ..parts import STEP_PARTS, TENSOR_PARTS
from .allocations import Allocation, Call, Graph, Place, block_of
from .graphs import Graphs
from .labels import Labels, is_trained_leaf
from .lines import current_place
from .profile import Profile
from .storages import Storages, dense_parts

_MOST_CARRIED = 4


class Tracker(TorchDispatchMode):
    """Records each storage that an operator takes or makes, with its line, its module and its phase.

    `one_step` is for a step of our own training loop, whose stages are known. There nothing is "other": a tensor that
    is no weight, gradient or state is charged to the stage that makes it.
    """

    def __init__(self, one_step: bool = False, fakes: bool = False) -> None:
        super().__init__()
        self.storages = Storages(fakes)
        self.labels = Labels(self.storages)
        self.graphs = Graphs(self.storages)
        self.updates = 0
        self.carried: list[Allocation] = []  # the first few tensors that linked one step's graph to the next
        self._one_step = one_step
        self._thread = threading.get_ident()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._stack: list[str] = []  # the names of the modules that are running, the innermost last
        self._call: Call | None = None
        self._phase = "forward"
        self._phases = [(0.0, "forward")]
        self._updating = False
        self._stepping: torch.optim.Optimizer | None = None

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
            hooks.callback(self.graphs.enter, None)
            hooks.callback(self.graphs.catch_up)
            hooks.callback(self._label_unfinished_step)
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
            self.graphs.catch_up()
        began = self.storages.clock.now()
        place = self._place()
        node = torch._C._current_autograd_node()  # None outside the backward pass
        inputs = tensors_in([*args, *kwargs.values()])
        recorded = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        in_backward = node is not None and not torch.is_grad_enabled()  # and not a forward pass that is run again
        self.labels.node(node)
        phase = self._note_phase(node is not None, recorded)
        owner = self._owner(self.graphs.enter(node, place), phase)

        # torch.tensor and torch.from_numpy make their storage unseen, and then announce it with this operator.
        born_now = self._one_step or func is torch.ops.aten.lift_fresh.default
        sources = self._note_inputs(inputs, place, born_now, node is not None)
        for tensor, record in sources:
            if in_backward and not self._updating:
                self.graphs.read_in_backward(tensor, record, place)
            if recorded and self.graphs.note_carried(tensor, record) and len(self.carried) < _MOST_CARRIED:
                self.carried.append(record)
        records = [record for _, record in sources]
        describe = partial(self._describe, func, records, place, in_backward)

        result = self._run(func, args, kwargs, owner, describe)

        outputs = tensors_in([result])
        self._note_outputs(func, outputs, owner, phase, describe)
        if recorded and outputs and not func.is_view:
            self.graphs.recorded(inputs, outputs, owner, self._new_graph(place, began))
        if node is None:
            now = self.storages.clock.now()
            for record in records:
                record.last_used = now
                record.last_user = owner
        self._keep_records_few()
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, owner: str, describe: Callable[[Allocation], None]) -> Any:
        """Run an operator whose inputs are recorded. `describe` fills in the record of a result."""
        return func(*args, **kwargs)

    def _note_inputs(
        self, inputs: list[Tensor], place: Place | None, born: bool, in_node: bool
    ) -> list[tuple[Tensor, Allocation]]:
        """Record an operator's inputs, and return those that count, each with its record."""
        sources = []
        for tensor in chain.from_iterable(map(dense_parts, inputs)):
            record, _ = self.storages.record(tensor, born, "activations" if self._one_step else "other", "input")
            if record is None:
                continue
            record.place = record.place or place
            # In the backward pass a leaf may be an activation, which `checkpoint` has detached.
            may_be_weight = not in_node and not self._one_step
            if isinstance(tensor, nn.Parameter) or (may_be_weight and is_trained_leaf(tensor)):
                self.labels.weight(tensor, record)
            elif self._stack and self._call and record.part != "weights" and record.born < self._call.began:
                _note_batch(self._call, tensor)  # which came by keyword, where no hook sees it
            sources.append((tensor, record))
        return sources

    def _note_outputs(
        self, func: Any, outputs: list[Tensor], owner: str, phase: str, describe: Callable[[Allocation], None]
    ) -> None:
        """Record an operator's results."""
        for tensor in chain.from_iterable(map(dense_parts, outputs)):
            record, is_new = self.storages.record(tensor, True, self._part(phase, owner), owner)
            if record and is_new:
                describe(record)
            elif record and "empty" in record.operation and func._schema.is_mutable:
                record.operation = _name_of(func)  # what fills a tensor says more than what reserved it

    def _describe(
        self, func: Any, sources: list[Allocation], place: Place | None, in_backward: bool, record: Allocation
    ) -> None:
        """Note in a new record what made it, and from what."""
        calls = {each.call for each in sources if each.call}
        if len(calls) > 2:  # it joins the results of a loop, and so belongs to no one batch
            calls.clear()
        record.operation = _name_of(func)
        record.place = place
        record.call = self._call if self._stack or in_backward else max(calls, key=attrgetter("began"), default=None)
        record.computed = bool(sources)
        record.batched = not sources or any(each.batched for each in sources)
        record.made_in_backward = in_backward
        record.step = self.graphs.backward_passes
        record.weight = next((each for each in sources if each.trained), None)

    def _new_graph(self, place: Place | None, began: float) -> Graph:
        return Graph(self._call.place if self._stack and self._call else place, began)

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

    def _keep_records_few(self) -> None:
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
            self._call = Call(self._place(), self.storages.clock.now())
        self._stack.append("loss" if is_loss else self._names[module])
        if self._call:
            for tensor in tensors_in(inputs)[:1]:
                _note_batch(self._call, tensor, is_sequence_first=vars(module).get("batch_first") is False)

    def _leave(self, module: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        del self._stack[-1:]
        if torch._C._current_autograd_node() is None:
            for record in filter(None, map(self.storages.find, tensors_in(inputs))):
                record.argument_until = self.storages.clock.now()
        if not self._stack and self._phase == "forward":
            self._phase = "loss"

    # Optimizers

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._updating = True
        self._stepping = optimizer
        self.labels.torch_state(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.labels.torch_state(optimizer)
        self._stepping = None
        self._end_update()

    def _label_unfinished_step(self) -> None:
        if self._stepping:
            self.labels.torch_state(self._stepping)
            self._stepping = None

    @contextmanager
    def _our_step(self, optimizer: Optimizer, gradients: Mapping[str, Tensor]) -> Iterator[None]:
        self._updating = True
        self.labels.label(gradients, "gradients")
        if not self._one_step:  # where it is known from the start
            self.labels.our_state(optimizer)
        yield
        self._end_update()

    def _end_update(self) -> None:
        self.updates += 1
        self._updating = False
        self._call = None
        self._phase = "update" if self._one_step else "forward"


def _name_of(operator: Any) -> str:
    return operator.__name__.partition(".")[0].strip("_")


def _note_batch(call: Call, tensor: Tensor, is_sequence_first: bool = False) -> None:
    """Note the batch's size. It is the first size of the first input, unless a sequence layer says otherwise."""
    if tensor.is_nested or not tensor.dim():
        return
    if not call.shape:
        call.shape = tuple(tensor.shape)
        call.rows = call.shape[0]
    if is_sequence_first and tensor.dim() == 3 and tensor.shape[1] in call.shape:
        call.rows = tensor.shape[1]


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """List the tensors among some values, and in their lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors

"""Recording a training step on fake tensors: which tensors it makes and frees, and what work each operator does."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...batching.batches import Examples
from ...runtime.worker import Worker, own_random_state
from ...training.step import Stepper
from ..measure.allocations import Allocation, child_of
from ..measure.profile import Profile
from ..measure.steps import tracker_of
from .costs import work_of
from .trace import Amount, MemoryEvent

# The sections of a step. A forecast repeats each as often as the real step runs it.
PASS = "pass"
"""The forward and backward pass of a micro-batch, outside the blocks. Those have sections of their own."""
UPDATE = "update"

# As a GPU reads fp16 and writes fp32, in one pass.
_WIDENING: dict[Any, Any] = {torch.softmax: torch._softmax, torch.log_softmax: torch._log_softmax}


@contextmanager
def on_fake_tensors() -> Iterator[None]:
    """Make new tensors fake, which gives them shapes and no memory, and set aside the caller's state of torch."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    with ExitStack() as stack:
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True  # torch logs the traceback of an operator that fails, as well as raising it
        stack.enter_context(own_random_state())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


class Operator(NamedTuple):
    began: float
    """The time, on the clock of the allocations."""
    section: str
    work: Sequence[tuple[str, int]]


class StepRecorder(TorchDispatchMode):
    """Notes every operator of a step, while a `Tracker` notes its tensors. Use it `on_fake_tensors`."""

    def __init__(self, stepper: Stepper, answers_no: bool = False) -> None:
        """With `answers_no`, a question to a tensor, such as whether anything overflowed, is no error."""
        super().__init__()
        self._answers_no = answers_no
        self.section = PASS
        self.operators: list[Operator] = []
        self.profile = Profile(type(stepper.objective.module).__name__)
        self._stepper = stepper

    def record(self, examples: Examples, rows: int, warm_up: bool = False) -> None:
        """Record a step of so many rows, as one micro-batch. More micro-batches would take no more memory.

        With `warm_up` it is the second step, for torch's optimizers, which make their state in the first.
        """
        stepper = self._stepper
        stepper.update.scaler.enabled = False  # it would ask whether the step overflowed
        if warm_up:
            stepper.step(examples, range(rows), stepper.settings.lr, 0)
        self._tracker = tracker_of(stepper, fakes=True)
        update = stepper.update.step

        def announced_update(signals: Tensor) -> Tensor:
            self.section = UPDATE
            return update(signals)

        stepper.update.step = announced_update  # type: ignore[method-assign]
        with self._tracker.watching(), self:
            stepper.step(examples, range(rows), stepper.settings.lr, 1)
        self._tracker.report(self.profile, child_of(stepper.objective.module))

    @property
    def allocations(self) -> Sequence[Allocation]:
        return self.profile._allocations

    def events_of(self, allocation: Allocation, size: Amount, first_section: str = PASS) -> Iterator[MemoryEvent]:
        """Yield a tensor's birth and any death. One that is older than the step is born in `first_section`."""
        section = self.operators[self.operator_at(allocation.born)].section if allocation.born else first_section
        yield MemoryEvent(allocation.born, section, allocation.part, size)
        if allocation.died < math.inf:
            section = self.operators[self.operator_at(allocation.died)].section
            yield MemoryEvent(allocation.died, section, allocation.part, Amount(-size.factor, size.symbols))

    def operator_at(self, time: float) -> int:
        """Return the index of the last operator that began by that time."""
        return max(0, bisect_right(self.operators, time, key=lambda operator: operator.began) - 1)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:  # a fake tensor is only being asked where it is
            return func(*args)
        if self._answers_no and func is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return False
        began = self._tracker.storages.clock.now()
        result = func(*args, **kwargs)
        self.operators.append(Operator(began, self.section, list(work_of(func, args, kwargs, result))))
        return result


class _FusedNorm(torch.autograd.Function):
    """Has the tensors of CUDA's fused RMS norm, which torch writes out for a CPU. Its values mean nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, _ = ctx.saved_tensors
        of_weight = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return gradient * x, of_weight


class AsOnAccelerator(TorchFunctionMode):
    """Makes fake tensors on the CPU say that they are elsewhere, and gives them another device's operators."""

    def __init__(self, is_cuda: bool, fuses_attention: bool = True) -> None:
        super().__init__()
        self._answers = {Tensor.is_cpu.__get__: False, Tensor.is_cuda.__get__: is_cuda}  # type: ignore[attr-defined]
        self._fuses_attention = fuses_attention

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in self._answers:
            return self._answers[func]
        if func in _WIDENING and kwargs.get("dtype") == torch.float32 and args[0].dtype == torch.float16:
            return _WIDENING[func](*args, True)
        if func is F.rms_norm and hasattr(torch.ops.aten, "_fused_rms_norm_backward"):
            return _FusedNorm.apply(args[0], kwargs["weight"])
        if func is F.scaled_dot_product_attention and self._fuses_attention:
            args = args[:4]  # without dropout, for which the CPU would write the attention matrix out
        return func(*args, **kwargs)


class FakeWorker(Worker):
    """The worker of a traced step. `as_on_device` is entered again where a block is recomputed."""

    def __init__(self, as_on_device: AbstractContextManager[object] | None = None) -> None:
        super().__init__(0, 1, torch.device("cpu"))
        self._as_on_device = as_on_device or nullcontext()

    def set_precision(self, precision: str) -> None:
        """Leave the caller's process as it is, since nothing is computed."""

    def move(self, obj: Any) -> Any:
        return obj  # all is on the CPU already, and torch cannot move a module of fake tensors

    def recomputed(self, block: nn.Module, contexts: Callable[[], Any] | None = None) -> Callable[..., Tensor]:
        def call(*inputs: object) -> Tensor:
            with self._as_on_device:  # which a backward pass does not inherit
                return block(*inputs)

        return super().recomputed(call, contexts)  # type: ignore[arg-type]

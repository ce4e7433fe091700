"""Forecasting any module: the training step that `train` runs, on fake tensors under the tracker."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import Error
from ..runtime.tpu_free import TpuFree
from ..runtime.worker import Worker, own_random_state
from ..settings import Resolved
from ..training.module_job import ModuleJob
from ..training.objectives import Loss, Measure, UserLoss
from ..training.step import Stepper
from .costs import Cost, CostCounter
from .fakes import KnownValues, UnknownValue, fake_copy
from .measured import Profile, child_of
from .steps import LargestFirst, tracker_of


class TracedStep(NamedTuple):
    """With one micro-batch. More of them take no more memory."""

    profile: Profile
    passes: Cost
    """Forward and backward."""
    update: Cost


class Tracer:
    """Traces a call's training step. It keeps its traces, as a search or a slider asks for the same ones again."""

    def __init__(self, call: ModuleJob) -> None:
        self.call = call
        self.examples = LargestFirst.of(call.training)
        self._traces: dict[object, TracedStep] = {}
        trace = partial(_trace_or_explain, call, self.examples)
        trains_here = call.given.workers == 0  # such a call claims the TPU anyway, and need not be picklable
        self._trace = trace if trains_here else TpuFree(trace)

    def step(self, settings: Resolved) -> TracedStep:
        key = settings.micro_batch, settings.precision, settings.optimizer, settings.step_in_backward
        if key not in self._traces:
            self._traces[key] = self._trace(settings)
        return self._traces[key]


def _trace_or_explain(call: ModuleJob, examples: LargestFirst, settings: Resolved) -> TracedStep:
    try:
        with own_random_state(), _disable_current_modes(), torch.enable_grad(), _quiet_fakes():
            return _trace(call, examples, settings)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{type(call.module).__name__} cannot be traced, so there is no forecast: {_why(error)} "
            "To measure real steps, use gpt2nb.profile(module, dataset, loss). To train with less memory, "
            "pass micro_batch= in place of memory=."
        ) from error


def _trace(call: ModuleJob, examples: LargestFirst, settings: Resolved) -> TracedStep:
    worker, rows = Worker(0, 1, torch.device("cpu")), range(settings.micro_batch)
    with FakeTensorMode(allow_non_fake_inputs=True), KnownValues() as values:
        task = replace(call, module=fake_copy(call.module))
        objective = _StrictLoss(task.module, task.loss, values)
        stepper = Stepper(worker, objective, settings, task.make_optimizer)
        stepper.update.scaler.enabled = False  # it would ask whether the step overflowed
        if task.optimizer:  # torch's optimizers make their state in the first step
            stepper.step(examples, rows, settings.lr, 0)
        tracker = tracker_of(stepper, fakes=True)
        counter = CostCounter(lambda: tracker.phase == "update", returns_freed=bool(call.given.memory))
        with counter, tracker.watching():
            stepper.step(examples, rows, settings.lr, 1)
    tracker.report(profile := Profile(type(task.module).__name__), child_of(task.module))
    return TracedStep(profile, counter.passes, counter.update)


class _StrictLoss(UserLoss):
    """The user's code is never given a made-up value, as it might then take another path than in training."""

    def __init__(self, module: torch.nn.Module, loss: Loss, values: KnownValues) -> None:
        super().__init__(module, loss)
        self._values = values

    def __call__(self, batch: tuple[object, int], scale: float) -> Measure:
        self._values.strict = True
        measure = super().__call__(batch, scale)
        self._values.strict = False
        return measure


@contextmanager
def _quiet_fakes() -> Iterator[None]:
    """torch logs the traceback of an operator that fails, as well as raising it."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _why(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    theirs = [each for each in frames if each[0].f_globals.get("__name__", "").split(".")[0] not in ("torch", "gpt2nb")]
    lines = [each.line or each.name for each in traceback.StackSummary.extract(theirs[-1:])]
    place = f"`{lines[0]}`" if lines else "it"
    if isinstance(error, UnknownValue):
        return f"{place} depends on the values in a tensor, and a trace knows only their shapes."
    return f"{place} raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}."

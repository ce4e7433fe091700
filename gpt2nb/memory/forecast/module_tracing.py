"""Tracing the step that `train` runs on the user's module. Its code may do anything, so each size is traced anew."""

import traceback
from functools import partial
from typing import NamedTuple

from ...batching.batches import DatasetExamples
from ...errors import Error
from ...runtime.tpu_free import TpuFree
from ...settings import Resolved
from ...training.job import Job, ready_to_train
from ...training.objectives import Measure, Objective
from ...training.step import Stepper
from ..measure.profile import Profile
from ..measure.steps import LargestFirst
from .fakes import KnownValues, UnknownValue, fake_copy
from .recording import PASS, UPDATE, FakeWorker, StepRecorder, on_fake_tensors
from .trace import Amount, Trace, Values


class _Traced(NamedTuple):
    trace: Trace
    profile: Profile


class ModuleTracer:
    """Traces a job's step under any settings. It keeps its traces, as a search or a slider asks for them again."""

    def __init__(self, job: Job, items: DatasetExamples) -> None:
        self.examples = LargestFirst.of(items)
        self._traces: dict[object, _Traced] = {}
        record = partial(_record_or_explain, job.for_workers(needs_start=True), self.examples)
        trains_here = job.given.workers == 0  # such a job claims the TPU anyway, and need not be picklable
        self._record = record if trains_here else TpuFree(record)

    def trace(self, job: Job) -> tuple[Trace, Values]:
        """Return the trace of the job's step, and the values that the job gives its symbols."""
        rows = job.backend.share(min(job.settings.batch_size, len(job.training)))
        values = {PASS: 1, UPDATE: 1, "micro-batches": rows / job.settings.micro_batch}
        return self._traced(job.settings).trace, values

    def profile(self, job: Job) -> Profile:
        """Return what a profile of the job's step would be."""
        return self._traced(job.settings).profile

    def _traced(self, settings: Resolved) -> _Traced:
        key = settings.micro_batch, settings.precision, settings.optimizer, settings.step_in_backward
        if key not in self._traces:
            self._traces[key] = self._record(settings)
        return self._traces[key]


def _record_or_explain(job: Job, examples: LargestFirst, settings: Resolved) -> _Traced:
    try:
        return _record(job, examples, settings)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{job.name} cannot be traced, so there is no forecast: {_why(error)} "
            "To measure real steps, use gpt2nb.profile(module, dataset, loss). To train with less memory, "
            "pass micro_batch= in place of memory=."
        ) from error


def _record(job: Job, examples: LargestFirst, settings: Resolved) -> _Traced:
    assert job.module is not None
    with on_fake_tensors(), KnownValues() as values:
        worker = FakeWorker()
        objective = ready_to_train(
            worker, fake_copy(job.module), job.adaptation._replace(settings=settings), job.objective
        )
        stepper = Stepper(worker, _Strict(objective, values), settings, job.make_optimizer)
        recorder = StepRecorder(stepper)
        recorder.record(examples, settings.micro_batch, warm_up=job.make_optimizer is not None)

    events = [event for each in recorder.allocations for event in recorder.events_of(each, Amount(each.bytes))]
    work = []
    for operator in recorder.operators:
        symbols = () if operator.section == UPDATE else ("micro-batches",)
        work += [(kind, Amount(number, symbols)) for kind, number in operator.work]
    return _Traced(Trace(events, work), recorder.profile)


class _Strict(Objective):
    """Keeps made-up values from the user's code, which might then take another path than in training."""

    def __init__(self, objective: Objective, values: KnownValues) -> None:
        self.module = objective.module
        self.same_on_all_ranks = objective.same_on_all_ranks
        self.one_backward = objective.one_backward
        self.has_batch_norm = objective.has_batch_norm
        self._objective = objective
        self._values = values

    def __call__(self, batch: object, scale: float) -> Measure:
        self._values.strict = True
        measure = self._objective(batch, scale)
        self._values.strict = False
        return measure


def _why(error: Exception) -> str:
    """Say which line of the user's code failed, and how."""
    users_frames = []
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "gpt2nb"):
            users_frames.append((frame, line_number))
    place = "it"
    if users_frames:
        last = traceback.StackSummary.extract(users_frames)[-1]
        place = f"`{last.line or last.name}`"
    if isinstance(error, UnknownValue):
        return f"{place} depends on the values in a tensor, and a trace knows only their shapes."
    first_line = str(error).strip().partition("\n")[0]
    return f"{place} raised {type(error).__name__}: {first_line:.300}."

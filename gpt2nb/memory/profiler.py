"""`profile`: real training steps in a worker, with the code that `finetune` and `train` run."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..data.batches import Choices, TextBatch
from ..errors import Error
from ..model.folder import random_module
from ..runtime.backends import Backend
from ..runtime.host import keep_freed_memory, returning_freed_memory
from ..runtime.launch import run_on
from ..runtime.tpu_free import TpuFree
from ..runtime.worker import Worker, own_random_state
from ..settings import Resolved
from ..training.module_job import ModuleJob
from ..training.objectives import Loss, NextToken, Objective
from ..training.step import Stepper
from ..training.text_job import text_objective
from .forecast import Workload
from .measured import Profile, child_of
from .module_plan import ModulePlan
from .naive import Naive, attention_kernel
from .parts import STEP_PARTS
from .planner import TextPlan, module_call, plan
from .plans import Plan
from .steps import LargestFirst, tracker_of


def profile(
    model: object,
    dataset: Any = None,
    loss: Loss | None = None,
    *,
    naive: bool | str | Collection[str] = False,
    **settings: Any,
) -> Profile:
    """Measure the second of two training steps. A module takes what `train` takes, and is left as it was.

    A language model runs on random weights and tokens, which take the same memory as real ones. `naive=True` measures
    the naive recipe; a list of "cache", "attention" and "logits" keeps only those of its habits.
    """
    if "machine" in settings:
        raise Error("profile measures this machine. For another one, forecast with gpt2nb.plan(model, machine=...).")
    call = module_call(model, dataset, loss, naive, settings)
    if not call or call.given.memory:
        return measure(plan(model, dataset, loss, naive=naive, **settings))
    return _measure_module(call, call.settings, call.backend)


def measure(forecast: Plan) -> Profile:
    forecast.require_fit()
    if isinstance(forecast, ModulePlan):
        return _measure_module(forecast.tracer.call, forecast.resolved, forecast.backend)
    if forecast.backend.inline and forecast.backend.name == "eager":
        return TpuFree(_measure_text)(forecast)
    return _measure_text(forecast)


def _measure_text(forecast: Plan) -> Profile:
    return run_on(forecast.backend, _profile_steps, (forecast,))[0]


def _measure_module(call: ModuleJob, settings: Resolved, backend: Backend) -> Profile:
    if any(each.is_meta for each in call.module.parameters()):
        raise Error("A module on the 'meta' device has no weights to run. Forecast it with gpt2nb.plan.")
    with own_random_state():
        examples = LargestFirst.of(call.training)
        return run_on(backend, _profile_module, (call.for_workers(True), examples, settings, backend))[0]


def _profile_module(
    worker: Worker, task: ModuleJob, examples: LargestFirst, settings: Resolved, backend: Backend
) -> Profile:
    result = Profile(f"{type(task.module).__name__}, batches of {settings.batch_size:,}")
    keep_freed_memory(False if backend.uses_host_allocator and not worker.in_caller else None)
    model = task.build(worker, None)
    stepper = Stepper(worker, model.objective, settings, model.make_optimizer)
    rows = range(min(settings.batch_size, len(examples)))
    stepper.step(examples, rows, settings.lr, 0).wait()
    if worker.compiles:
        result.notes.append("The compiler decides which tensors exist, so only the device's own figure is known.")
    else:
        tracker = tracker_of(stepper)
        with tracker.watching():
            stepper.step(examples, rows, settings.lr, 1).wait()
        tracker.report(result, child_of(model.objective.module))
    result.device_peak = worker.peak_memory()
    return result


@dataclass
class _RandomRows:
    work: Workload
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return self.work.settings.batch_size

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        shape = len(rows), self.work.width
        batch = TextBatch(*torch.randint(self.work.config.vocab_size, (2, *shape)))
        if self.work.config.head == "lm":
            return batch
        zeros, ones = torch.zeros(shape, dtype=torch.long), torch.ones(len(rows), 1)
        ends = torch.randint(self.work.width, (len(rows), 1, self.work.settings.candidates))
        return batch._replace(segments=zeros, choices=Choices(zeros, zeros, zeros, ends, ones, ones))


def random_training(worker: Worker, work: Workload) -> tuple[Stepper, _RandomRows]:
    """A model with random weights, ready for its first step, and one batch for it."""
    own_allocator = work.backend.uses_host_allocator and not worker.in_caller
    with returning_freed_memory(then_keep=work.keep_freed if own_allocator else None):
        objective: Objective = text_objective(worker, random_module(work.config), work.settings)
        if work.naive and isinstance(objective, NextToken):
            objective = Naive(objective, work.naive)
        stepper = Stepper(worker, objective, work.settings)
    worker.sync()
    return stepper, _RandomRows(work)


def _profile_steps(worker: Worker, forecast: TextPlan) -> Profile:
    work, result = forecast.work, Profile(forecast.title)
    stepper, examples = random_training(worker, work)

    def step(number: int) -> None:
        stepper.step(examples, range(len(examples)), work.settings.lr, number).wait()

    with attention_kernel(work.naive):
        step(0)
        if worker.compiles:
            began = time.perf_counter()
            step(1)
            parts = {part: forecast.parts[part] for part in STEP_PARTS}
            result = replace(result, parts=parts, peak=sum(parts.values()), seconds=time.perf_counter() - began)
            result.notes.append("The compiler decides which tensors exist, so their figures here are a forecast.")
        else:
            tracker = tracker_of(stepper)
            with tracker.watching():
                step(1)
            tracker.report(result)
    result.device_peak = worker.peak_memory() + forecast.unmeasured
    return result

"""`profile`: real training steps in a worker, with the code that `finetune` runs."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Choices, TextBatch
from ..errors import Error
from ..model.gpt2 import GPT2
from ..runtime.host import keep_freed_memory
from ..runtime.launch import run_on
from ..runtime.worker import Worker
from ..training.objectives import NextToken, Objective
from ..training.step import Stepper
from ..training.tasks import text_objective
from .forecast import Workload
from .measured import Profile
from .naive import Naive, attention_kernel
from .parts import TENSOR_PARTS
from .planner import Plan, plan
from .tracking import Tracker


def profile(model: object, *, naive: bool | str | Collection[str] = False, **settings: Any) -> Profile:
    """Measure the second of two training steps, on random weights and tokens, which take the same memory as real ones.

    `naive=True` measures the naive recipe; a list of "cache", "attention" and "logits" keeps only those of its habits.
    """
    if "machine" in settings:
        raise Error("profile measures this machine. For another one, forecast with gpt2nb.plan(model, machine=...).")
    return measure(plan(model, naive=naive, **settings))


def measure(forecast: Plan) -> Profile:
    forecast.require_fit()
    return run_on(forecast.work.backend, _profile_steps, (forecast,))[0]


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
    keep_freed_memory(False if own_allocator else None)
    objective: Objective = text_objective(worker, GPT2(work.config).randomise(), work.settings)
    if work.naive and isinstance(objective, NextToken):
        objective = Naive(objective, work.naive)
    stepper = Stepper(worker, objective, work.settings)
    keep_freed_memory(work.keep_freed if own_allocator else None)
    worker.sync()
    return stepper, _RandomRows(work)


def _profile_steps(worker: Worker, forecast: Plan) -> Profile:
    work, result = forecast.work, Profile(forecast.title)
    stepper, examples = random_training(worker, work)

    def step(number: int) -> None:
        stepper.step(examples, range(len(examples)), work.settings.lr, number).wait()

    with attention_kernel(work.naive):
        step(0)
        if worker.compiles:
            began = time.perf_counter()
            step(1)
            parts = {part: forecast.parts[part] for part in TENSOR_PARTS}
            result = replace(result, parts=parts, peak=sum(parts.values()), seconds=time.perf_counter() - began)
            result.notes.append("The compiler decides which tensors exist, so their figures here are a forecast.")
        else:
            tracker = _tracker_of(stepper)
            with tracker.watching():
                step(1)
            tracker.report(result)
    result.device_peak = worker.peak_memory() + forecast.unmeasured
    return result


def _tracker_of(stepper: Stepper) -> Tracker:
    tracker, optimizer = Tracker(), stepper.update.optimizer
    tracker.learn(stepper.objective.module)
    tracker.label(optimizer.state, "optimizer")
    plain_step = optimizer.step

    def announced_step(gradients: Mapping[str, Tensor], lr: Tensor | float, divisor: Tensor, skip: Tensor) -> None:
        tracker.updating(True)
        tracker.label(gradients, "gradients")
        plain_step(gradients, lr, divisor, skip)
        tracker.updating(not stepper.settings.step_in_backward)

    optimizer.step = announced_step  # type: ignore[method-assign]
    return tracker

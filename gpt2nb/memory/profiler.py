"""`profile`: real training steps in a worker, with the code that `finetune` and `train` run."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ..display import waiting
from ..errors import Error, stoppable
from ..runtime.hardware.host import returning_freed_memory
from ..runtime.launch import run_on, starting_early
from ..runtime.tpu_free import TpuFree
from ..runtime.worker import Worker, own_random_state
from ..training.job import Job
from ..training.objectives import Loss
from ..training.step import Stepper
from .forecast.naive import attention_kernel
from .forecast.planner import job_for
from .forecast.plans import Plan, title_of
from .measure.allocations import block_of, child_of
from .measure.lines import current_place
from .measure.profile import Profile
from .measure.steps import LargestFirst, tracker_of
from .parts import STEP_PARTS


@stoppable()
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
    the naive recipe; a list of "cache", "attention" and "logits" keeps only those of its options.
    """
    if "machine" in settings:
        raise Error("profile measures this machine. For another one, forecast with gpt2nb.plan(model, machine=...).")
    job = job_for(model, dataset, loss, None, naive, settings)
    with starting_early(job.backend, __name__), waiting("Profiling"):
        if not job.is_traced:  # as in `train`, so a module need not be traceable
            return _profile_module(job)
        return measure(Plan.of(job))


def measure(plan: Plan) -> Profile:
    """Profile the job of a plan that fits."""
    plan.require_fit()
    job = plan.job
    if job.module is not None:
        return _profile_module(job)
    in_this_process = job.backend.inline and job.backend.name == "eager"
    found = TpuFree(_profile)(job) if in_this_process else _profile(job)
    found.explain(current_place())
    found.device_peak += plan.unmeasured
    if job.backend.compiles:
        found.parts = {part: plan.parts[part] for part in STEP_PARTS}
        found.peak = sum(found.parts.values())
        found.notes.append("The compiler decides which tensors exist, so their figures here are a forecast.")
    return found


def _profile_module(job: Job) -> Profile:
    if job.module is not None and any(weight.is_meta for weight in job.module.parameters()):
        raise Error("A module on the 'meta' device has no weights to run. Forecast it with gpt2nb.plan.")
    has_own_allocator = job.backend.uses_host_allocator and not job.backend.inline
    memory = replace(job.memory, keep_freed=False if has_own_allocator else None)
    with own_random_state():
        found = _profile(replace(job, memory=memory).for_workers(needs_start=True))
    found.explain(current_place())
    if job.backend.compiles:
        found.notes.append("The compiler decides which tensors exist, so only the device's own figure is known.")
    return found


def _profile(job: Job) -> Profile:
    return run_on(job.backend, _profile_steps, (job,))[0]


def stepper_of(worker: Worker, job: Job) -> Stepper:
    """Build the job's model and optimizer, ready for a first step."""
    with returning_freed_memory(then_keep=job.memory.keep_freed):
        model = job.build(worker, None)
        stepper = Stepper(worker, model.objective, job.settings, job.make_optimizer)
    worker.sync()
    return stepper


def _profile_steps(worker: Worker, job: Job) -> Profile:
    """Run two steps in a worker, and track the second."""
    stepper = stepper_of(worker, job)
    examples = job.training
    rows = range(job.settings.batch_size)
    grouping: Callable[[str], str] = block_of
    if job.items:
        examples = LargestFirst.of(job.items)
        rows = rows[: len(examples)]
        grouping = child_of(stepper.objective.module)

    found = Profile(title_of(job))
    with attention_kernel(job.naive_options):
        stepper.step(examples, rows, job.settings.lr, 0).wait()
        if worker.compiles:
            began = time.perf_counter()
            stepper.step(examples, rows, job.settings.lr, 1).wait()
            found.seconds = time.perf_counter() - began
        else:
            tracker = tracker_of(stepper)
            with tracker.watching():
                stepper.step(examples, rows, job.settings.lr, 1).wait()
            tracker.report(found, grouping)
    found.device_peak = worker.peak_memory()
    return found

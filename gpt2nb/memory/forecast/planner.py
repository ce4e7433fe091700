"""Planning: `plan` for the user, and for a run the plans that it tries one after another."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ...batching.batches import Examples
from ...display import waiting
from ...errors import Error, OutOfMemory, notice, stoppable
from ...model.config import Config
from ...model.hub import HubModel, describe, local_folder
from ...runtime.backends import Backend
from ...runtime.hardware.choice import choose_backend
from ...settings import Settings
from ...training.defaults import SHORTEST_CONTEXT, least_batch_size
from ...training.job import Job, MemoryUse
from ...training.module_job import module_job
from ...training.objectives import Loss
from ...training.text_job import TextJob
from .forecast import Forecaster, passing
from .machines import named_machine
from .naive import parse_naive
from .plans import COARSE, Plan
from .random_job import random_job, with_width
from .search import candidates, first_within, with_allocator, with_settings
from .timing import may_take_bf16

_NOT_OF_THE_STEP = ("out", "on_event", "progress", "resume")  # arguments of `finetune` and `train`


@stoppable()
def plan(
    model: object,
    dataset: Any = None,
    loss: Loss | None = None,
    *,
    machine: str | None = None,
    naive: bool | str | Collection[str] = False,
    **settings: Any,
) -> Plan:
    """Forecast the memory and time that training would take with these settings, here or on a named machine.

    For `finetune`, `model` is a name, a folder or a `LanguageModel`, and no weights are read. For `train`, pass what
    that takes. A step is traced on tensors that have no memory, so the module may be on the "meta" device.
    """
    with waiting("Planning"):
        return Plan.of(job_for(model, dataset, loss, machine, naive, settings))


def job_for(
    model: object,
    dataset: Any,
    loss: Loss | None,
    machine: str | None,
    naive: bool | str | Collection[str],
    settings: Mapping[str, Any],
) -> Job:
    """Make the job that the arguments of `plan` describe: that of `train`, or that of `finetune` on random rows."""
    options = {name: value for name, value in settings.items() if name not in _NOT_OF_THE_STEP}
    kind = type(model).__name__
    if isinstance(model, nn.Module):
        if dataset is None or loss is None:
            raise Error(f"A {kind}'s memory depends on its batches. Pass a dataset and a loss, as to train.")
        if naive:
            raise Error("naive is a recipe for GPT-2. Leave it out: your module runs as you wrote it.")
        return module_job(model, dataset, loss, named_machine(machine), **options)

    if dataset is not None or loss is not None:
        raise Error(
            f"A dataset and a loss go with a torch.nn.Module, not a {kind}. "
            "For GPT-2, leave them out and pass batch_size= and context=."
        )
    if options.pop("reward", None):
        options["objective"] = "grpo"
    given = Settings.of(options)
    name, config = describe(model)
    backend = choose_backend(given.device, given.workers, named_machine(machine))
    job = random_job(name, config, given, backend, naive_options=parse_naive(naive))
    is_on_the_hub = isinstance(model, str) and not local_folder(model)
    return replace(job, published=HubModel(str(model))) if is_on_the_hub else job


def refuse_what_cannot_fit(name: str, config: Config, wanted: Settings, backend: Backend, short_rows: bool) -> None:
    """Raise OutOfMemory before anything slow. A context or batch that is left open counts as its least."""
    shortest = min(SHORTEST_CONTEXT, config.n_positions)
    least = replace(
        wanted, context=wanted.context or shortest, batch_size=wanted.batch_size or least_batch_size(wanted)
    )
    leanest = Plan.of(random_job(name, config, least, backend, width=shortest if short_rows else None))
    if not leanest.fits and not leanest.fits_by_swapping:
        Plan.of(random_job(name, config, wanted, backend)).require_fit()


def planned_jobs(job: Job, stored_plan: Mapping[str, Any]) -> Iterator[Job]:
    """Yield the job as it should first be tried, and then a leaner one for each time that memory runs out."""
    jobs = _by_forecast(job, stored_plan) if job.is_traced else _in_order(job, stored_plan)
    first = next(jobs)
    yield first
    for leaner in jobs:
        if job.has_batch_norm:
            rows = first.settings.micro_batch
            raise OutOfMemory(
                f"Memory ran out with {rows} items at a time. Batch norm learns something else from fewer, so that "
                f"choice is yours: pass micro_batch={math.ceil(rows / 2)}, or a smaller batch_size."
            )
        yield leaner


def _in_order(job: Job, stored_plan: Mapping[str, Any]) -> Iterator[Job]:
    """Yield every candidate in turn, starting with the stored one if the run is resumed."""
    job = replace(job, memory=MemoryUse(limit=job.backend.free))
    first = candidates(_as_stored(job, stored_plan))[0]
    yield with_settings(job, **first)
    for choice in candidates(job):
        if choice["micro_batch"] < first["micro_batch"]:
            yield with_settings(job, **choice)


def _by_forecast(job: Job, stored_plan: Mapping[str, Any]) -> Iterator[Job]:
    """Yield the plan, and then candidates that each go half way to the leanest, since a failed try is slow."""
    plan = _first_plan(job, stored_plan)
    forecaster = plan.forecaster
    limit = max(plan.limit, plan.peak)
    job = with_settings(job, precision=plan.job.settings.precision, compile=plan.job.settings.compile)
    job = with_allocator(job, keep_freed=False)
    leanest = forecaster.peak(with_settings(job, **candidates(job)[-1]))
    while True:
        spare = limit - plan.parts["weights"] - plan.parts["runtime"]
        memory = MemoryUse(limit, plan.peak, plan.job.memory.keep_freed, plan.unmeasured, spare, passing(plan.parts))
        yield replace(job, settings=plan.job.settings, memory=memory)
        if plan.peak <= leanest:
            return
        plan = Plan(first_within(job, forecaster, (plan.peak + leanest) // 2), forecaster)


def _first_plan(job: Job, stored_plan: Mapping[str, Any]) -> Plan:
    """Plan the job, or refuse it. A resumed run keeps as much of its plan as still fits, so that resuming is exact."""
    forecaster = Forecaster.of(job)
    only_precision = {"precision": stored_plan.get("precision")}
    for kept in (stored_plan, only_precision, {}):
        plan = Plan.of(_as_stored(job, kept), forecaster)
        if plan.fits:
            break
    plan.require_fit()
    if not plan.fits:
        notice(f"{plan.verdict()} Training goes on as leanly as it can, but the system must swap. {plan.advice()}")
    if forecaster.is_coarse(plan.job):
        notice(COARSE)
    if plan.batch_norm_warning() and not job.given.micro_batch:
        notice(plan.batch_norm_warning())
    return plan


def _as_stored(job: Job, stored_plan: Mapping[str, Any]) -> Job:
    """Return the job as if the user had given what its run has stored, wherever they gave nothing."""
    kept: dict[str, Any] = {name: stored_plan.get(name) for name in job.planned}
    # The planner chooses a precision only between these two. Any other device has a default of its own.
    if may_take_bf16(job) and stored_plan.get("precision") in ("fp32", "bf16"):
        kept["precision"] = stored_plan["precision"]
    given = replace(job.given, **{name: value for name, value in kept.items() if getattr(job.given, name) is None})
    precision = given.precision or job.settings.precision
    return with_settings(replace(job, given=given), precision=precision, compile=bool(given.compile))


def step_seconds(job: Job) -> float | None:
    """Return the expected time of a planned job's step. A user's module is not traced just for that."""
    if job.architecture is None:
        return None
    return Plan(with_width(job, step_width(job)), Forecaster.of(job)).step_seconds


def step_width(job: Job) -> int:
    """Return the mean width of a language model's steps. The data's rows are padded to any replayed ones."""
    width = usual_width(job, job.training)
    return max(width, job.replayed_width()) if isinstance(job, TextJob) and job.settings.replay else width


def usual_width(job: Job, rows: Examples) -> int:
    """Return the mean width of a language model's batches of these rows."""
    assert job.architecture
    if rows.lengths is None or job.backend.compiles:
        return job.architecture.width
    return math.ceil(np.mean(rows.lengths))  # rows are batched with others of like length

"""The plans that a run tries: the fastest that should fit, and then a leaner one each time that memory runs out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import OutOfMemory, notice
from ..model.config import Config
from ..model.state import has_batch_norm
from ..runtime.backends import Backend
from ..settings import PLANNED, SHORTEST_CONTEXT, Settings
from ..training.job import Job, MemoryUse
from ..training.module_job import ModuleJob
from ..training.text_job import TextJob
from .module_plan import plan_module
from .planner import make_plan
from .tracing import Tracer


def planned_jobs(job: Job, stored_plan: Mapping[str, Any]) -> Iterator[Job]:
    """Yield the job as it should first be tried, and then ever leaner. Its precision is chosen anew on each device."""
    stored = {name: value for name, value in stored_plan.items() if name in PLANNED}
    if isinstance(job, ModuleJob):
        return _for_a_module(job, stored)
    assert isinstance(job, TextJob)
    return _by_forecast(job, stored)


def refuse_what_cannot_fit(name: str, config: Config, wanted: Settings, backend: Backend, short_rows: bool) -> None:
    """Raise OutOfMemory before anything slow. The context and batch that are left open count as their least."""
    shortest = min(SHORTEST_CONTEXT, config.n_positions)
    least = replace(wanted, context=wanted.context or shortest, batch_size=wanted.batch_size or 1)
    leanest = make_plan(name, config, least, backend, width=shortest if short_rows else None)
    if not leanest.fits and not leanest.fits_by_swapping:
        make_plan(name, config, wanted, backend).require_fit()


def _by_forecast(job: TextJob, stored: Mapping[str, int]) -> Iterator[Job]:
    """The `stored` plan is kept while it fits, so that resuming is exact. The next goes half way to the leanest."""
    settings, backend = job.settings, job.backend
    given = replace(job.given, batch_size=settings.batch_size, context=settings.context)
    plan_for = partial(make_plan, job.name, job.config, backend=backend, width=job.width)
    plan = plan_for(Settings.of({**stored, **given.changed()}))
    if not plan.fits:
        plan = plan_for(given)
    plan.require_fit()
    if not plan.fits:
        notice(f"{plan.verdict()} Training goes on as leanly as it can, but the system must swap. {plan.advice()}")
    limit, leanest = max(plan.limit, plan.peak), plan_for(given, at_most=1).peak
    own_allocator = backend.uses_host_allocator and not backend.inline
    while True:
        planned, keep_freed = plan.work.settings.planned, plan.work.keep_freed if own_allocator else None
        chosen = replace(settings, precision=plan.resolved.precision, **planned)  # type: ignore[arg-type]
        yield replace(job, settings=chosen, memory=MemoryUse(limit, plan.peak, keep_freed, plan.unmeasured))
        failed, plan = plan, plan_for(given, at_most=plan.peak - (plan.peak - leanest) // 2 - 1)
        if plan.peak >= failed.peak:
            return


def _for_a_module(call: ModuleJob, stored: Mapping[str, int]) -> Iterator[Job]:
    """It starts with the whole batch, or what keeps to a budget, and halves that.

    Tracing runs the user's code in the caller, so that is done only for a budget.
    """
    given, settings = call.given, call.settings
    rows = given.micro_batch or stored.get("micro_batch") or settings.micro_batch
    first = replace(call, settings=replace(settings, micro_batch=rows), memory=MemoryUse(call.backend.free))
    if given.memory:
        first = _within_budget(call, stored)
        rows = first.settings.micro_batch
    yield first
    while rows > 1 and not given.micro_batch and not settings.step_in_backward:
        if has_batch_norm(call.module):
            raise OutOfMemory(
                f"Memory ran out with {rows} items at a time. Batch norm learns something else from fewer, so that "
                f"choice is yours: pass micro_batch={math.ceil(rows / 2)}, or a smaller batch_size."
            )
        rows = math.ceil(rows / 2)
        yield replace(first, settings=replace(settings, micro_batch=rows))


def _within_budget(call: ModuleJob, stored: Mapping[str, int]) -> ModuleJob:
    settings, backend = call.settings, call.backend
    given, tracer = replace(call.given, batch_size=settings.batch_size), Tracer(call)
    plan = plan_module(tracer, replace(given, micro_batch=given.micro_batch or stored.get("micro_batch")), backend)
    if not plan.fits:
        plan = plan_module(tracer, given, backend)
    plan.require_fit()
    if plan.batch_norm_warning and not given.micro_batch:
        notice(plan.batch_norm_warning)
    keep_freed = False if backend.uses_host_allocator and not backend.inline else None
    settings = replace(settings, micro_batch=plan.resolved.micro_batch)
    return replace(call, settings=settings, memory=MemoryUse(plan.limit, plan.peak, keep_freed, plan.unmeasured))

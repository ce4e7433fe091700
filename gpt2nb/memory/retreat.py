"""The plans that a run tries: the fastest that should fit, and then a leaner one each time that memory runs out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from ..errors import OutOfMemory, notice
from ..model.config import Config
from ..model.state import has_batch_norm
from ..runtime.backends import Backend
from ..settings import Resolved, Settings
from ..training.loop import MemoryPlan
from ..training.module_call import ModuleCall
from .module_plan import plan_module
from .planner import make_plan
from .tracing import Tracer


def by_forecast(
    name: str,
    config: Config,
    width: int,
    given: Settings,
    settings: Resolved,
    backend: Backend,
    stored: Mapping[str, int],
) -> Iterator[MemoryPlan]:
    """The `stored` plan is kept while it fits, so that resuming is exact. The next goes half way to the leanest."""
    given = replace(given, batch_size=settings.batch_size, context=settings.context)
    plan_for = partial(make_plan, name, config, backend=backend, width=width)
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
        yield MemoryPlan(chosen, limit, plan.peak, keep_freed, plan.unmeasured)
        failed, plan = plan, plan_for(given, at_most=plan.peak - (plan.peak - leanest) // 2 - 1)
        if plan.peak >= failed.peak:
            return


def for_a_module(
    call: ModuleCall, settings: Resolved, backend: Backend, stored: Mapping[str, int]
) -> Iterator[MemoryPlan]:
    """It starts with the whole batch, or what keeps to a budget, and halves that.

    Tracing runs the user's code in the caller, so that is done only for a budget.
    """
    given = call.given
    rows = given.micro_batch or stored.get("micro_batch") or settings.micro_batch
    first = MemoryPlan(replace(settings, micro_batch=rows), backend.free)
    if given.memory:
        first = _within_budget(call, settings, backend, stored)
        rows = first.settings.micro_batch
    yield first
    while rows > 1 and not given.micro_batch and not settings.step_in_backward:
        if has_batch_norm(call.task.module):
            raise OutOfMemory(
                f"Memory ran out with {rows} items at a time. Batch norm learns something else from fewer, so that "
                f"choice is yours: pass micro_batch={math.ceil(rows / 2)}, or a smaller batch_size."
            )
        rows = math.ceil(rows / 2)
        yield replace(first, settings=replace(settings, micro_batch=rows))


def _within_budget(call: ModuleCall, settings: Resolved, backend: Backend, stored: Mapping[str, int]) -> MemoryPlan:
    given, tracer = replace(call.given, batch_size=settings.batch_size), Tracer(call)
    plan = plan_module(tracer, replace(given, micro_batch=given.micro_batch or stored.get("micro_batch")), backend)
    if not plan.fits:
        plan = plan_module(tracer, given, backend)
    plan.require_fit()
    if plan.batch_norm_warning and not given.micro_batch:
        notice(plan.batch_norm_warning)
    keep_freed = False if backend.uses_host_allocator and not backend.inline else None
    settings = replace(settings, micro_batch=plan.resolved.micro_batch)
    return MemoryPlan(settings, plan.limit, plan.peak, keep_freed, plan.unmeasured)

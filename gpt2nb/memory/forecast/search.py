"""The search for settings that fit, along ladders of candidates that go from the fastest to the leanest.

The first that fits is the plan, and a later one is what a run falls back on if memory runs out anyway. A GPU has a
ladder for each size of micro-batch, and the fastest of their firsts wins. Candidates differ only in settings that leave
the result unchanged, unless the module has batch norm.
"""

import math
from bisect import bisect_left
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from typing import NamedTuple, TypeVar

from ...runtime.backends import Backend
from ...runtime.hardware.host import tunable_allocator
from ...settings import Settings
from ...training.job import Architecture, Job
from .forecast import Forecaster
from .timing import bf16_pays, published_rates, rates_of

T = TypeVar("T")
Candidate = dict[str, int]
"""Values for the settings that a job leaves to the planner."""

USABLE = 0.97
"""The share of the free memory that a plan may take. A budget is taken as it is given."""

# The share of the limit that is left free, in case the forecast is low.
_MARGIN = 0.04
_MARGIN_IF_UNMEASURED = 0.08

# Holes in the heap are hard to foresee, so a worker keeps freed memory only with this much room.
_ROOM_FOR_PEAK = 17 / 16
_ROOM_FOR_HOLES = 4


class _Rungs(NamedTuple):
    """Pairs of the most tokens in a micro-batch and in a chunk of the loss, each leaner than the one before."""

    fast: list[tuple[int, int]]
    """These cost less time than recomputing does. Anything larger than the first is no faster."""
    slow: list[tuple[int, int]]
    """These are tried only once every block is recomputed."""


_CPU_RUNGS = _Rungs(
    fast=[(1024, 512), (512, 512), (512, 256), (256, 256), (256, 128)],
    slow=[(128, 128), (128, 64), (64, 64), (1, 32)],
)
_TPU_RUNGS = _Rungs(
    fast=[(16384, 4096), (8192, 4096), (4096, 4096), (4096, 2048), (2048, 2048), (2048, 1024), (2048, 512)],
    slow=[(1024, 512), (1024, 256), (512, 256), (1, 128)],
)
_GPU_RUNGS = [*_TPU_RUNGS.fast, (1024, 1024), (1024, 512), (512, 512), (512, 256), (256, 256), (1, 128)]
_SECONDS_TO_COMPILE = 90  # for each kind of block, on Colab's processor


class Limits(NamedTuple):
    most: int
    """The most bytes that a plan may take."""
    aim: int
    """The most that the planner aims for, which leaves a margin."""


def limits(given: Settings, backend: Backend) -> Limits:
    free = int(backend.free * USABLE)
    most = given.memory or free
    if backend.runtime.present:  # for a named machine, a budget may stand for a larger card of its kind
        most = min(most, free)
    if backend.forecast_caveat:
        return Limits(most, int(most * (1 - _MARGIN_IF_UNMEASURED)))
    if most == given.memory:
        return Limits(most, most)
    return Limits(most, int(most * (1 - _MARGIN)))


def candidates(job: Job) -> list[Candidate]:
    """List what the planner may choose, with the fastest first and the leanest last."""
    return [choice for ladder in ladders_of(job) for choice in ladder]


def ladders_of(job: Job) -> list[list[Candidate]]:
    """List the ladders of candidates. Settings that the user gave stay as they are."""
    if job.architecture:
        rows = job.backend.share(job.settings.batch_size)
        ladders = _text_ladders(job, job.architecture, rows)
    else:
        rows = job.backend.share(min(job.settings.batch_size, len(job.training)))
        ladders = [_module_candidates(job, rows)]

    given = job.given
    fixed: Candidate = {}
    if given.micro_batch or job.settings.step_in_backward or job.naive_options:
        fixed["micro_batch"] = min(given.micro_batch or rows, rows)
    if given.loss_chunk:
        fixed["loss_chunk"] = given.loss_chunk
    if job.architecture and (given.recompute, given.selective) != (None, None):
        layers = job.architecture.config.n_layer
        fixed["selective"] = min(given.selective or 0, layers)
        if given.recompute is not None:
            fixed["recompute"] = min(given.recompute, layers)
    return _distinct([_distinct([choice | fixed for choice in ladder]) for ladder in ladders])


def _distinct(items: list[T]) -> list[T]:
    return [item for item, _ in groupby(items)]


def _text_ladders(job: Job, sizes: Architecture, rows: int) -> list[list[Candidate]]:
    """Shrink the micro-batch and the chunk while that is cheap, then recompute block by block, then shrink further."""
    kind = job.backend.runtime.kind
    rungs = _CPU_RUNGS if kind == "cpu" else _TPU_RUNGS
    layers = sizes.config.n_layer

    def candidate(tokens: int, chunk: int, recompute: int = 0, selective: int = 0) -> Candidate:
        micro_batch = _even_split(rows, tokens // sizes.width)
        return {"micro_batch": micro_batch, "loss_chunk": chunk, "recompute": recompute, "selective": selective}

    # Under LoRA a micro-batch adds to no large gradients, so on a CPU the largest gains little for its memory.
    fast = rungs.fast[1:] if job.settings.lora and kind == "cpu" else rungs.fast
    if job.naive_options:  # the naive recipe saves nothing
        return [[candidate(*fast[0])]]
    if kind in ("cuda", "mps"):
        levels = [(blocks, 0) for blocks in range(layers + 1)]
        if job.settings.lora and not job.settings.compile:  # what is cheap is recomputed first, in every block
            levels = [(0, blocks) for blocks in range(layers)] + [(whole, layers - whole) for whole, _ in levels]
        return [[candidate(*rung, *level) for level in levels] for rung in _GPU_RUNGS]
    choices = [candidate(*rung) for rung in fast]
    choices += [candidate(*rungs.fast[-1], recompute=blocks) for blocks in range(1, layers + 1)]
    choices += [candidate(*rung, recompute=layers) for rung in rungs.slow]
    return [choices]


def _module_candidates(job: Job, rows: int) -> list[Candidate]:
    """Halve the micro-batch again and again. Batch norm needs two items, since one has no variance."""
    least = 2 if job.has_batch_norm else 1
    choices = [{"micro_batch": rows}]
    while choices[-1]["micro_batch"] > least:
        half = math.ceil(choices[-1]["micro_batch"] / 2)
        choices.append({"micro_batch": half})
    return choices


def _even_split(rows: int, at_most: int) -> int:
    """Return the size that cuts `rows` into the fewest nearly equal parts. For 10 rows and at most 8, that is 5."""
    parts = math.ceil(rows / max(1, at_most))
    return math.ceil(rows / parts)


def with_settings(job: Job, **settings: object) -> Job:
    return replace(job, settings=replace(job.settings, **settings))  # type: ignore[arg-type]


def first_within(job: Job, forecaster: Forecaster, target: int) -> Job:
    """Return the job with the fastest candidate whose forecast is within `target` bytes, or else with the leanest."""

    def fits(choice: Candidate) -> bool:
        return forecaster.peak(with_settings(job, **choice)) <= target

    ladders = ladders_of(job)
    firsts = []
    for ladder in ladders:
        first = 0 if fits(ladder[0]) else bisect_left(ladder, True, lo=1, key=fits)
        firsts += [with_settings(job, **choice) for choice in ladder[first : first + 1]]
        if first == 0:  # so smaller micro-batches have nothing to gain
            break
    if len(firsts) < 2:
        return firsts[0] if firsts else with_settings(job, **ladders[-1][-1])
    usual_card = published_rates("T4")
    return min(firsts, key=lambda each: usual_card.seconds(forecaster.cost(each), each.settings.precision))


def _compiled_if_that_pays(plain: Job, forecaster: Forecaster, target: int) -> Job:
    """Return the job with `compile` on, if the run is long enough to repay the wait."""
    backend = plain.backend
    sizes = plain.architecture
    has_compiler = backend.runtime.kind == "cuda" and (not backend.runtime.present or find_spec("triton"))
    if plain.given.compile is not None or plain.naive_options or not has_compiler or not plain.knows_its_length:
        return plain
    rates = rates_of(backend) if sizes and sizes.config.suits_any_length else None
    if sizes is None or rates is None:
        return plain
    # Its memory is forecast as that of the plain step, since it may have to go on plainly.
    compiled = first_within(with_settings(plain, compile=True), forecaster, target)
    before, after = (rates.seconds(forecaster.cost(each), each.settings.precision) for each in (plain, compiled))
    steps = plain.settings.steps or 60 * plain.settings.minutes / before
    wait = _SECONDS_TO_COMPILE * len(set(sizes.config.block_kinds))
    return compiled if steps * (before - after) > wait else plain


def search(job: Job, forecaster: Forecaster) -> Job:
    """Return the job with the fastest settings that fit, or with the leanest if none do."""
    most, aim = limits(job.given, job.backend)
    job = with_allocator(with_settings(job, compile=bool(job.given.compile)), keep_freed=False)
    best = first_within(job, forecaster, aim)
    if forecaster.peak(best) <= aim:
        best = _compiled_if_that_pays(best, forecaster, aim)
    may_choose_precision = not job.given.precision and not job.naive_options
    if may_choose_precision and forecaster.peak(best) <= aim and bf16_pays(best):
        half = first_within(with_settings(job, precision="bf16"), forecaster, aim)
        recomputes_more = half.settings.recompute > best.settings.recompute
        if forecaster.peak(half) <= aim and not recomputes_more and bf16_pays(half):
            best = half
    if _has_room_for_holes(best, forecaster, most):
        best = with_allocator(best, keep_freed=True)
    return best


def with_allocator(job: Job, keep_freed: bool) -> Job:
    """Tell a CPU worker whether to keep freed memory. The caller's own allocator is left alone, as is `train`'s."""
    has_own_allocator = job.backend.uses_host_allocator and not job.backend.inline
    choice = keep_freed if has_own_allocator and job.is_traced else None
    return replace(job, memory=replace(job.memory, keep_freed=choice))


def _has_room_for_holes(job: Job, forecaster: Forecaster, limit: int) -> bool:
    """Return True if the worker can afford to keep freed memory, which is faster but leaves holes in its heap."""
    # Gradients that come and go, or a user's own tensors, would leave holes of every size, which no forecast follows.
    is_steady = job.architecture and not job.naive_options and not job.settings.step_in_backward
    if not is_steady or job.memory.keep_freed is None or not tunable_allocator():
        return False
    peak = forecaster.peak(job)
    holes = forecaster.peak(with_allocator(job, keep_freed=True)) - peak
    return _ROOM_FOR_PEAK * peak + _ROOM_FOR_HOLES * holes <= limit

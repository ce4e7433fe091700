"""Choosing the settings that change only memory and speed: the fastest whose forecast is within a limit."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ..settings import Settings
from .forecast import Workload, forecast


class Choice(NamedTuple):
    micro_batch: int
    loss_chunk: int
    recompute: int


@dataclass(frozen=True)
class _Speeds:
    """A rough model of a device's time: enough to rank settings."""

    most_tokens: int
    """A larger micro-batch is no faster."""
    tokens_of_overhead: int
    chunks: tuple[int, ...]

    def cost(self, tokens: int, chunk: int, recomputed_share: float) -> float:
        overhead = self.tokens_of_overhead
        return 1 + overhead / tokens + 0.3 * overhead / min(chunk, tokens) + 0.25 * recomputed_share


_CPU = _Speeds(1024, 48, (512, 256, 128, 64, 32))
_ACCELERATOR = _Speeds(16384, 512, (4096, 2048, 1024, 512, 256, 128))


def fastest(work: Workload, given: Settings, limit: float) -> Choice:
    """What the user has `given` stays as it is. If nothing fits, it is the leanest choice."""
    speeds = _CPU if work.backend.runtime.kind == "cpu" else _ACCELERATOR
    layers, share = work.config.n_layer, work.backend.share(work.settings.batch_size)
    micro_batches = even_splits(share, at_most=speeds.most_tokens // work.width)
    if given.micro_batch or given.step_in_backward or work.naive:
        micro_batches = [min(given.micro_batch or share, share)]
    chunks = [given.loss_chunk] if given.loss_chunk else speeds.chunks
    depths: Sequence[int] = [0] if work.naive else range(layers + 1)
    if given.recompute is not None:
        depths = [min(given.recompute, layers)]

    fitting = []
    for rows, chunk in product(micro_batches, chunks):
        depth = _least_recomputation(work, rows, chunk, depths, limit)
        if depth is not None:
            fitting.append((speeds.cost(rows * work.width, chunk, depth / layers), Choice(rows, chunk, depth)))
    if fitting:
        return min(fitting)[1]
    return Choice(micro_batches[0], chunks[0] if work.naive else chunks[-1], depths[-1])


def even_splits(rows: int, at_most: int) -> list[int]:
    """Sizes of micro-batch, each about half of the next, that cut `rows` into nearly equal parts.

    For 10 rows and at most 8, they are [1, 2, 4, 5]: parts of 8 would leave one of 2, so there are two of 5.
    """
    sizes, size = set(), max(1, min(rows, at_most))
    while size:
        parts = math.ceil(rows / size)
        sizes.add(math.ceil(rows / parts))
        size //= 2
    return sorted(sizes)


def _least_recomputation(work: Workload, rows: int, chunk: int, depths: Sequence[int], limit: float) -> int | None:
    def fits(depth: int) -> bool:
        return sum(forecast(work, rows, chunk, depth).values()) <= limit

    first = 0 if fits(depths[0]) else bisect_left(depths, True, key=fits)
    return depths[first] if first < len(depths) else None

"""Replaying the lives of tensors as they would be after a change, to learn what the peak would then be."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .allocations import Allocation, Place
from .cuda import CudaMemory

_AIM = 0.85  # the share of the limit that a change is sized for, since a replay is not exact
_NEARLY_AS_GOOD = 1.05


@dataclass
class Ending:
    """How the measured code ended."""

    finished: bool = True
    """Whether all of it ran."""
    out_of_memory: bool = False
    failure: Place | None = None
    budget: int | None = None
    real_room: int | None = None
    """If a real device refused a tensor, the bytes that are known to fit on it."""
    refused: Allocation | None = None
    """The tensor that there was no room for."""
    share_of_model: float = 1.0
    """The share of its modules that a model had entered when that happened."""
    widest_layer: tuple[int, int] | None = None
    """The inputs and outputs of the widest linear layer among the others."""
    ahead: frozenset[str] = frozenset()
    """The names that the code which never ran would have used."""
    cuda: CudaMemory | None = None

    @property
    def limit(self) -> int | None:
        """The bytes that the code must get within, if it ran out of memory."""
        known = [each for each in (self.budget, self.real_room) if each]
        return min(known) if known and self.out_of_memory else None

    @property
    def has_backward_ahead(self) -> bool:
        return not self.ahead.isdisjoint(("backward", "grad"))


class Span(NamedTuple):
    """Some bytes, and when they are taken."""

    record: Allocation | None
    bytes: float
    born: float
    died: float


@dataclass(frozen=True)
class Remedy:
    """A change to the code, and what it does to the tensors."""

    kind: str
    place: Place | None
    text: str
    scales: Mapping[Allocation, float] = field(default_factory=dict)
    """By how much their sizes are multiplied."""
    ends: Mapping[Allocation, float] = field(default_factory=dict)
    """By when they are freed."""
    added: Sequence[Span] = ()


@dataclass(frozen=True)
class Replay:
    """All tensors of the code, as they were or as some remedies would leave them."""

    spans: Sequence[Span]
    ending: Ending

    @classmethod
    def of(cls, records: Iterable[Allocation], ending: Ending) -> "Replay":
        return cls([Span(each, each.bytes, each.born, each.died) for each in records], ending)

    def after(self, remedy: Remedy) -> "Replay":
        spans = []
        for span in self.spans:
            record, count, born, died = span
            if record in remedy.scales or record in remedy.ends:
                assert record
                span = Span(
                    record, count * remedy.scales.get(record, 1), born, min(died, remedy.ends.get(record, died))
                )
            if span.bytes and span.born < span.died:
                spans.append(span)
        return Replay([*spans, *remedy.added], self.ending)

    @cached_property
    def _top(self) -> tuple[int, float]:
        if not self.spans:
            return 0, 0.0
        sizes, births, deaths = np.array([span[1:] for span in self.spans], float).T
        times = np.concatenate([deaths, births])
        order = np.argsort(times, kind="stable")
        levels = np.concatenate([-sizes, sizes])[order].cumsum()
        return round(levels.max()), float(times[order[levels.argmax()]])

    @property
    def peak(self) -> int:
        return self._top[0]

    @property
    def peak_time(self) -> float:
        return self._top[1]

    @property
    def fits(self) -> bool:
        return self.peak <= (self.ending.limit or math.inf)

    @cached_property
    def records(self) -> list[Allocation]:
        """The tensors, the oldest first."""
        records = dict.fromkeys(span.record for span in self.spans)
        return sorted(filter(None, records), key=lambda each: each.born)

    @cached_property
    def at_peak(self) -> Counter[Allocation]:
        """The bytes of each tensor that is alive at the peak."""
        alive: Counter[Allocation] = Counter()
        for record, count, born, died in self.spans:
            if record and born <= self.peak_time < died:
                alive[record] += round(count)
        return alive

    def bytes_at_peak(self, records: Iterable[Allocation]) -> int:
        return sum(self.at_peak[each] for each in records)

    def largest(self, records: Iterable[Allocation]) -> Allocation:
        return max(records, key=lambda each: self.at_peak[each])

    def level_at(self, seconds: float) -> float:
        return sum(span.bytes for span in self.spans if span.born <= seconds < span.died)

    def mildest(self, remedies: Iterable[Remedy]) -> Remedy:
        """Return the first remedy that fits with room to spare or, if none does, that is nearly as good as any."""
        limit = self.ending.limit or math.inf
        tried = []
        for remedy in remedies:
            peak = self.after(remedy).peak
            if peak <= _AIM * limit:
                return remedy
            tried.append((peak, remedy))
        best = min(peak for peak, _ in tried)
        good_enough = min(_NEARLY_AS_GOOD * best, max(limit, best)) if best <= limit else _NEARLY_AS_GOOD * best
        return next(remedy for peak, remedy in tried if peak <= good_enough)

    def splits(self, rows: int, usual: int) -> list[int]:
        """List the numbers of rows to try at a time: halves of halves or, with no limit to meet, a `usual` share."""
        if self.ending.limit is None:
            return [math.ceil(rows / usual)]
        return [math.ceil(rows / 2**halvings) for halvings in range(1, (rows - 1).bit_length() + 1)]

    def is_trained(self, record: Allocation) -> bool:
        """Return True for a tensor of a pass that has a backward pass, or was on its way to one."""
        is_reached = record.graph is not None and record.graph.reached
        return record.made_in_backward or is_reached or record in self.awaiting_backward

    @cached_property
    def awaiting_backward(self) -> set[Allocation]:
        """The activations that a backward pass would have used, had the code gone on."""
        if self.ending.finished:
            return set()
        trained_at = {each.graph.place for each in self.records if each.graph and each.graph.reached}
        last_step = max((each.step for each in self.records), default=0)
        waiting = set()
        for record in self.records:
            if not record.graph or record.backwards or record.step < last_step or record.died < math.inf:
                continue
            if record.graph.place in trained_at or (self.ending.has_backward_ahead and not trained_at):
                waiting.add(record)
        return waiting

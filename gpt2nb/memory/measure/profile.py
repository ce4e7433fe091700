"""A `Profile`: the tensors that some code made, and what follows from their births and deaths."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...display import Card, Shown, counted, size
from ..parts import TENSOR_PARTS, bars
from .advice import Advice, advise
from .allocations import Allocation, Place, block_of, levels_of
from .cuda import CudaMemory
from .lines import Line, cell_listing, lines_of, listing_html
from .replay import Ending

PHASES = ("forward", "loss", "backward", "update")
_MOST_POINTS = 1500
_MOST_LINES_IN_TEXT = 3


@dataclass(repr=False, eq=False)
class Profile(Shown):
    """The bytes of live tensors while some code ran. The profile of `track` is filled in when its block ends."""

    title: str
    peak: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes of each part at the moment of the peak, so they add up to it."""
    timeline: list[dict[str, Any]] = field(default_factory=list)
    """Records of `seconds`, `phase`, `total` and each part."""
    phases: dict[str, int] = field(default_factory=dict)
    """The peak within each phase."""
    blocks: dict[str, dict[str, int]] = field(default_factory=dict)
    """What each layer holds at the peak, by part."""
    device_peak: int = 0
    """The device's own figure or, on a CPU, the process's resident peak."""
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    _allocations: Sequence[Allocation] = ()
    peak_time: float = 0.0
    workers: list[int] = field(default_factory=list)
    """If tracked code started workers, the peak of each by rank, with its runtime."""
    lines: list[Line] = field(default_factory=list)
    """The user's lines, with what each had made and was still alive at the peak, largest first."""
    advice: list[Advice] = field(default_factory=list)
    failed_at: Line | None = None
    """The user's line at which the code raised an exception, if it did."""
    _cell: Sequence[Line] = ()
    _moment: str = ""
    _refused: Allocation | None = None
    _cuda: CudaMemory | None = None
    _budget: int | None = None

    def largest(self, seconds: float | None = None, count: int = 8) -> list[dict[str, Any]]:
        """Return the largest tensors that are alive at a time, by default that of the peak."""
        if seconds is None:
            seconds = self.peak_time
        alive = sorted(self.alive_at(seconds), key=lambda each: -each.bytes)
        names = ("bytes", "shape", "dtype", "owner", "operation", "name")
        return [
            {name: getattr(tensor, name) for name in names} | {"part": tensor.part_at(seconds)}
            for tensor in alive[:count]
        ]

    def alive_at(self, seconds: float) -> list[Allocation]:
        return [each for each in self._allocations if each.born <= seconds < each.died]

    def fill(
        self,
        allocations: Sequence[Allocation],
        phases: Sequence[tuple[float, str]],
        seconds: float,
        parts: Sequence[str] = TENSOR_PARTS,
        block_of: Callable[[str], str] = block_of,
    ) -> None:
        """Work out the figures from the allocations. `phases` has the time at which each phase began, and its name."""
        self._allocations = allocations
        self.seconds = seconds
        phase_starts = [start for start, _ in phases]
        times, levels = levels_of(allocations, parts, [0.0, *phase_starts, seconds])
        totals = levels.sum(axis=1)
        phase_names = np.array([name for _, name in phases])
        phase_at = phase_names[np.searchsorted(phase_starts, times, "right") - 1]

        top = int(totals.argmax())
        self.peak = int(totals[top])
        self.peak_time = float(times[top])
        self.parts = dict(zip(parts, levels[top].tolist()))
        self.phases = {name: int(totals[phase_at == name].max()) for name in PHASES if name in phase_at}

        for allocation in self.alive_at(self.peak_time):
            block = self.blocks.setdefault(block_of(allocation.owner), dict.fromkeys(parts, 0))
            block[allocation.part_at(self.peak_time)] += allocation.bytes
        self.blocks = {name: self.blocks[name] for name in sorted(self.blocks, key=_in_layer_order)}

        self.timeline = []
        for index in _thinned(totals):
            point = {"seconds": float(times[index]), "phase": str(phase_at[index]), "total": int(totals[index])}
            self.timeline.append(point | dict(zip(parts, levels[index].tolist())))

    def explain(self, start: Place | None, ending: Ending | None = None) -> None:
        """Work out the lines and the advice. Only the process that ran the cells can read their source.

        `start` is where the user began the measuring. It is charged with what a worker made outside the user's code.
        """
        ending = ending or Ending()
        for allocation in self._allocations:
            if allocation.place is None:
                allocation.place = start
        self.lines = lines_of(self.alive_at(self.peak_time), self.peak_time)
        self._cell = cell_listing(start, self.lines)
        self._moment = self._describe_peak()
        self._refused = ending.refused
        self._cuda = ending.cuda
        self._budget = ending.budget
        self.failed_at = Line.at(ending.failure) if ending.failure else None
        self.advice = advise(self._allocations, ending)

    def phase_at(self, seconds: float) -> str:
        points_so_far = bisect_right(self.timeline, seconds, key=lambda point: point["seconds"])
        return self.timeline[max(0, points_so_far - 1)]["phase"]

    def _describe_peak(self) -> str:
        """Say when the peak came, such as "after 0.4 s, in backward, at cell 2, line 5"."""
        newest = max(self.alive_at(self.peak_time), key=lambda each: each.born, default=None)
        words = [f"after {self.peak_time:.2g} s"]
        if len(self.phases) > 1:
            words.append(f"in {self.phase_at(self.peak_time)}")
        if newest and newest.born and newest.place:
            words.append(f"at {Line.at(newest.place).place}")
        return ", ".join(words)

    def lines_html(self) -> str:
        """Return HTML of the source, with a bar beside each line."""
        earlier = sum(each.bytes for each in self.alive_at(self.peak_time) if not each.born)
        return listing_html(self._cell, self.lines, earlier, self.failed_at, self._moment)

    def advice_html(self) -> str:
        return "".join(each.html() for each in self.advice)

    def _card(self) -> Card:
        """Return the figures, and the findings as text."""
        card = self._figures()
        largest = self.lines[:_MOST_LINES_IN_TEXT]
        rows = [(each.place, f"{size(each.bytes)}: {each.text.strip()}") for each in largest]
        return Card(card.title, [*card.rows, *rows], [*map(str, self.advice), *card.notes])

    def _figures(self) -> Card:
        rows = [(f"worker {rank}", f"{size(count)} with its runtime") for rank, count in enumerate(self.workers)]
        if self.peak and self._moment:
            rows.append(("at the peak", self._moment))
        rows += [(part, size(count)) for part, count in self.parts.items() if count]
        if len(self.phases) > 1:
            peaks = ", ".join(f"{name} {size(count)}" for name, count in self.phases.items())
            rows.append(("peak by phase", peaks))
        if self._cuda:
            rows.append(("CUDA", self._cuda.peaks()))
        elif self.device_peak:
            rows.append(("with the runtime", size(self.device_peak)))
        rows.append(("time", f"{self.seconds:.2f} s"))
        if self.failed_at:
            rows.append(("stopped at", f"{self.failed_at.place}: {self.failed_at.text.strip()}"))
        if self._refused:
            shape = " × ".join(f"{length:,}" for length in self._refused.shape)
            rows.append(("not granted", f"{size(self._refused.bytes)} more, for {shape} ({self._refused.name})"))
        title = f"tensors peak at {size(self.peak)}"
        if self.workers:
            title = f"{counted(len(self.workers), 'worker')} took up to {size(max(self.workers))}; here, {title}"
        return Card(f"{self.title}: {title}", rows, self.notes)

    def _repr_html_(self) -> str:
        rows = {f"worker {rank}": {"other": count} for rank, count in enumerate(self.workers)}
        label = "this process" if self.workers else ""
        rows[label] = {part: count for part, count in self.parts.items() if count}
        return self._figures().html(bars(rows, self._budget), self.lines_html() + self.advice_html())


def _in_layer_order(block: str) -> tuple[bool, str, int]:
    stem, _, number = block.rpartition(".")
    return block == "other", stem, int(number) if number.isdigit() else 0


def _thinned(totals: np.ndarray) -> list[int]:
    """Return the indices of few enough points to draw, with every stretch's highest and lowest among them."""
    if len(totals) <= _MOST_POINTS:
        return list(range(len(totals)))
    kept = {0, len(totals) - 1}
    for stretch in np.array_split(np.arange(len(totals)), _MOST_POINTS // 2 - 1):
        kept.add(int(stretch[totals[stretch].argmax()]))
        kept.add(int(stretch[totals[stretch].argmin()]))
    return sorted(kept)

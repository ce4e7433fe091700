"""A `Profile`: the tensors that some code made, and what follows from their births and deaths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from ..display import Card, Shown, counted, size
from .parts import TENSOR_PARTS, bars, fine_size

PHASES = ("forward", "loss", "backward", "update")
_MOST_POINTS = 1500


@dataclass(slots=True)
class Allocation:
    """The memory of one tensor and its views, from its birth to its death."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    part: str
    owner: str
    """The module or weight that it belongs to."""
    born: float
    """Seconds since tracking began, or 0 if it was there before."""
    died: float = math.inf
    operation: str = ""
    """The torch operator that made it, if that was seen."""

    @property
    def name(self) -> str:
        """Its module and the operator that made it, such as "h.3.mlp.act: gelu"."""
        return ": ".join(filter(None, (self.owner, self.operation))) or "unnamed"


def block_of(owner: str) -> str:
    """Find the numbered layer that a module or weight is in, such as "transformer.h.3", or "other"."""
    words = owner.split(".")
    for index, word in enumerate(words):
        if word.isdigit():
            return ".".join(words[: index + 1])
    return "other"


def child_of(module: nn.Module) -> Callable[[str], str]:
    """Return a function like `block_of` that finds the top-level child of `module` that something is in."""
    children = {name for name, _ in module.named_children()}

    def child(owner: str) -> str:
        first = owner.partition(".")[0]
        return first if first in children else "other"

    return child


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

    def largest(self, seconds: float | None = None, count: int = 8) -> list[dict[str, Any]]:
        """Return the largest tensors that are alive at a time, by default that of the peak."""
        if seconds is None:
            seconds = self.peak_time
        alive = sorted(self.alive_at(seconds), key=lambda each: -each.bytes)
        names = ("bytes", "shape", "dtype", "part", "owner", "operation", "name")
        return [{name: getattr(each, name) for name in names} for each in alive[:count]]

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
        times, levels = _levels(allocations, parts, [0.0, *phase_starts, seconds])
        totals = levels.sum(axis=1)
        phase_names = np.array([name for _, name in phases])
        phase_at = phase_names[np.searchsorted(phase_starts, times, "right") - 1]

        top = int(totals.argmax())
        self.peak = int(totals[top])
        self.peak_time = float(times[top])
        self.parts = dict(zip(parts, levels[top].tolist()))
        self.phases = {name: int(totals[phase_at == name].max()) for name in PHASES if name in phase_at}

        for each in self.alive_at(self.peak_time):
            block = self.blocks.setdefault(block_of(each.owner), dict.fromkeys(parts, 0))
            block[each.part] += each.bytes
        self.blocks = {name: self.blocks[name] for name in sorted(self.blocks, key=_in_layer_order)}

        self.timeline = []
        for index in _thinned(totals):
            point = {"seconds": float(times[index]), "phase": str(phase_at[index]), "total": int(totals[index])}
            self.timeline.append(point | dict(zip(parts, levels[index].tolist())))

    def _card(self) -> Card:
        rows = [(f"worker {rank}", f"{size(count)} with its runtime") for rank, count in enumerate(self.workers)]
        rows += [(part, fine_size(count)) for part, count in self.parts.items() if count]
        if len(self.phases) > 1:
            peaks = ", ".join(f"{name} {fine_size(count)}" for name, count in self.phases.items())
            rows.append(("peak by phase", peaks))
        if self.device_peak:
            rows.append(("with the runtime", size(self.device_peak)))
        rows.append(("time", f"{self.seconds:.2f} s"))
        title = f"tensors peak at {fine_size(self.peak)}"
        if self.workers:
            title = f"{counted(len(self.workers), 'worker')} took up to {size(max(self.workers))}; here, {title}"
        return Card(f"{self.title}: {title}", rows, self.notes)

    def _repr_html_(self) -> str:
        rows = {f"worker {rank}": {"other": count} for rank, count in enumerate(self.workers)}
        label = "this process" if self.workers else ""
        rows[label] = {part: count for part, count in self.parts.items() if count}
        return self._card().html(bars(rows))


def _levels(
    allocations: Sequence[Allocation], parts: Sequence[str], more_times: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return every time at which something happened, and the live bytes at those times, as (times, parts)."""
    born = np.array([each.born for each in allocations], float)
    died = np.array([each.died for each in allocations], float)
    sizes = np.array([each.bytes for each in allocations], np.int64)
    columns = np.array([parts.index(each.part) for each in allocations], int)
    times = np.unique(np.concatenate([born, died[died < math.inf], more_times]))
    changes = np.zeros((len(times) + 1, len(parts)), np.int64)  # the last row takes the deaths that never came
    np.add.at(changes, (np.searchsorted(times, born), columns), sizes)
    np.add.at(changes, (np.searchsorted(times, died), columns), -sizes)
    return times, changes[:-1].cumsum(axis=0)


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

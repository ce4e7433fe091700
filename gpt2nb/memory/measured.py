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
    bytes: int
    shape: tuple[int, ...]
    dtype: str
    part: str
    owner: str
    """The module or weight that it belongs to."""
    born: float
    """In seconds. 0 if it was there before."""
    died: float = math.inf
    operation: str = ""
    """The torch operator that made it, if that was seen."""

    @property
    def name(self) -> str:
        """Its module and the operator that made it, such as "h.3.mlp.act: gelu"."""
        return ": ".join(filter(None, (self.owner, self.operation))) or "unnamed"


def block_of(owner: str) -> str:
    """The numbered layer that a module or weight is in, such as "transformer.h.3", or "other"."""
    words = owner.split(".")
    return next((".".join(words[: index + 1]) for index, word in enumerate(words) if word.isdigit()), "other")


def child_of(module: nn.Module) -> Callable[[str], str]:
    """In place of `block_of`, for any module: the top-level child that a module or weight is in, or "other"."""
    children = {name for name, _ in module.named_children()}
    return lambda owner: first if (first := owner.partition(".")[0]) in children else "other"


@dataclass(repr=False, eq=False)
class Profile(Shown):
    """Live tensor bytes. That of `track` is filled in when its block ends."""

    title: str
    peak: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """At the moment of the peak, so they add up to it."""
    timeline: list[dict[str, Any]] = field(default_factory=list)
    """Records of `seconds`, `phase`, `total` and each part."""
    phases: dict[str, int] = field(default_factory=dict)
    """The peak within each."""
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
        """The largest tensors that are alive at a time, by default that of the peak."""
        alive = sorted(self.alive_at(self.peak_time if seconds is None else seconds), key=lambda each: -each.bytes)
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
        """`phases` has the time at which each began."""
        self._allocations, self.seconds = allocations, seconds
        born, died = (np.array([getattr(each, name) for each in allocations], float) for name in ("born", "died"))
        starts = np.array([start for start, _ in phases])
        times = np.unique(np.concatenate([born, died[died < math.inf], starts, [0.0, seconds]]))
        changes = np.zeros((len(times) + 1, len(parts)), np.int64)
        columns = np.array([parts.index(each.part) for each in allocations], int)
        sizes = np.array([each.bytes for each in allocations], np.int64)
        np.add.at(changes, (np.searchsorted(times, born), columns), sizes)
        np.add.at(changes, (np.searchsorted(times, died), columns), -sizes)
        levels = changes[:-1].cumsum(0)
        totals, during = levels.sum(1), np.searchsorted(starts, times, "right") - 1
        names = np.array([name for _, name in phases])[during]
        top = int(totals.argmax())
        self.peak, self.peak_time = int(totals[top]), float(times[top])
        self.parts = dict(zip(parts, levels[top].tolist()))
        self.phases = {name: int(totals[names == name].max()) for name in PHASES if name in names}
        for each in self.alive_at(self.peak_time):
            self.blocks.setdefault(block_of(each.owner), dict.fromkeys(parts, 0))[each.part] += each.bytes
        self.blocks = {name: self.blocks[name] for name in sorted(self.blocks, key=_in_layer_order)}
        self.timeline = [
            {"seconds": float(times[i]), "phase": str(names[i]), "total": int(totals[i])}
            | dict(zip(parts, levels[i].tolist()))
            for i in _thinned(totals)
        ]

    def _card(self) -> Card:
        rows = [(f"worker {rank}", f"{size(count)} with its runtime") for rank, count in enumerate(self.workers)]
        rows += [(part, fine_size(count)) for part, count in self.parts.items() if count]
        if len(self.phases) > 1:
            peaks = ", ".join(f"{name} {fine_size(count)}" for name, count in self.phases.items())
            rows.append(("peak by phase", peaks))
        rows += [("with the runtime", size(self.device_peak))] if self.device_peak else []
        rows.append(("time", f"{self.seconds:.2f} s"))
        title = f"tensors peak at {fine_size(self.peak)}"
        if self.workers:
            title = f"{counted(len(self.workers), 'worker')} took up to {size(max(self.workers))}; here, {title}"
        return Card(f"{self.title}: {title}", rows, self.notes)

    def _repr_html_(self) -> str:
        rows = {f"worker {rank}": {"other": count} for rank, count in enumerate(self.workers)}
        rows["this process" if rows else ""] = {part: count for part, count in self.parts.items() if count}
        return self._card().html(bars(rows))


def _in_layer_order(block: str) -> tuple[bool, str, int]:
    stem, _, number = block.rpartition(".")
    return block == "other", stem, int(number) if number.isdigit() else 0


def _thinned(totals: np.ndarray) -> list[int]:
    """The indices of few enough points to draw, with every stretch's highest and lowest among them."""
    if len(totals) <= _MOST_POINTS:
        return list(range(len(totals)))
    kept = {0, len(totals) - 1}
    for stretch in np.array_split(np.arange(len(totals)), _MOST_POINTS // 2 - 1):
        kept |= {int(stretch[totals[stretch].argmax()]), int(stretch[totals[stretch].argmin()])}
    return sorted(kept)

"""An `Allocation`: the life of one tensor's memory, and what is known about it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import nn


class Place(NamedTuple):
    """A line of the user's code."""

    filename: str
    number: int


class Call(NamedTuple):
    """A call of a whole model."""

    place: Place | None
    rows: int
    """The length of its first input, which is the size of the batch."""
    training: bool


@dataclass(slots=True, eq=False)
class Pass:
    """A forward pass: all that is computed from one loss to the next."""

    next_loss: float = math.inf
    """When the pass after this one reached its loss."""


@dataclass(slots=True, eq=False)
class Allocation:
    """The storage of one tensor and its views, from its birth to its death."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    part: str
    """What it is, apart from being saved for the backward pass. See `part_at`."""
    owner: str
    """The module or weight that it belongs to."""
    born: float
    """Seconds since tracking began, or 0 if it was there before."""
    died: float = math.inf
    operation: str = ""
    """The torch operator that made it, if that was seen."""
    place: Place | None = None
    """The line that made it or, if it was there before, the first line that used it."""
    call: Call | None = None

    # What autograd did with it
    saved: list[float] = field(default_factory=list)
    """The times at which autograd saved it and let it go, in turn."""
    savers: int = 0
    """How many nodes of a graph hold it now."""
    graph: int = 0
    """A number that the tensors of one graph share, or 0 if autograd did not record how it was made."""
    forward_pass: Pass | None = None
    backward_at: float = 0.0
    """When the backward pass reached it, or 0 if none did."""
    made_in_backward: bool = False

    # What it would take to change it
    batched: bool = True
    """Whether it grows with the batch, as all does that is not computed from weights alone."""
    last_used: float = 0.0
    """When an operator outside the backward pass last needed it."""
    last_user: str = ""

    @property
    def name(self) -> str:
        """Its module and the operator that made it, such as "h.3.mlp.act: gelu"."""
        return ": ".join(filter(None, (self.owner, self.operation))) or "unnamed"

    def is_saved_at(self, seconds: float) -> bool:
        return bisect_right(self.saved, seconds) % 2 == 1

    def part_at(self, seconds: float) -> str:
        """Return its part at a time. A tensor that is nothing else is an activation while autograd has saved it."""
        return "activations" if self.part == "other" and self.is_saved_at(seconds) else self.part

    def stretches(self) -> Iterator[tuple[float, float, str]]:
        """Yield the start, the end and the part of each stretch of its life."""
        changes = [time for time in self.saved if self.born < time < self.died]
        for start, end in zip([self.born, *changes], [*changes, self.died]):
            yield start, end, self.part_at(start)


def levels_of(
    allocations: Sequence[Allocation], parts: Sequence[str], more_times: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return every time at which something happened, and the live bytes at those times, as (times, parts)."""
    stretches = [
        (start, end, parts.index(part), allocation.bytes)
        for allocation in allocations
        for start, end, part in allocation.stretches()
    ]
    starts = np.array([stretch[0] for stretch in stretches], float)
    ends = np.array([stretch[1] for stretch in stretches], float)
    columns = np.array([stretch[2] for stretch in stretches], int)
    sizes = np.array([stretch[3] for stretch in stretches], np.int64)
    times = np.unique(np.concatenate([starts, ends[ends < math.inf], more_times]))
    changes = np.zeros((len(times) + 1, len(parts)), np.int64)  # the last row takes the deaths that never came
    np.add.at(changes, (np.searchsorted(times, starts), columns), sizes)
    np.add.at(changes, (np.searchsorted(times, ends), columns), -sizes)
    return times, changes[:-1].cumsum(axis=0)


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

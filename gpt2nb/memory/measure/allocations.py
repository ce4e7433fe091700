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


@dataclass(slots=True, eq=False)
class Call:
    """A call of a whole model."""

    place: Place | None
    began: float
    shape: tuple[int, ...] = ()
    """That of its first input."""
    rows: int = 0
    """The size of the batch."""


@dataclass(slots=True, eq=False)
class Graph:
    """Tensors that autograd has linked to each other. Where two graphs meet, the older goes on."""

    place: Place | None
    """The line that began it: for a model's graph, the line that called the model."""
    began: float
    reached: bool = False
    """Whether a backward pass has been through any of it."""


class Backward(NamedTuple):
    """A backward pass, at the moment when it reaches a tensor."""

    number: int
    place: Place | None
    seconds: float
    retains: bool
    """Whether it keeps the graph."""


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
    """The call that made it, or from whose results it was computed."""
    computed: bool = False
    """Whether it was made from other tensors."""

    # What autograd did with it
    saved: list[float] = field(default_factory=list)
    """The times at which autograd saved it and let it go, in turn."""
    savers: int = 0
    """How many nodes of a graph hold it now."""
    graph: Graph | None = None
    step: int = 0
    """How many backward passes had begun when it was made."""
    backwards: tuple[Backward, ...] = ()
    """The first and the last backward pass that reached it."""
    made_in_backward: bool = False
    carried: bool = False
    """Whether it linked its graph to that of a later step."""

    # Who held it, when that was last asked
    paths: tuple[str, ...] = ()
    """The ways to it from the user's variables, such as "outputs[3].logits"."""
    graph_paths: tuple[str, ...] = ()
    """The ways to the tensors whose graphs have saved it."""
    viewed_bytes: int = 0
    """How much of it those variables can see, which for a slice is less than all."""

    # What it would take to change it
    batched: bool = True
    """Whether it grows with the batch, as all does that is not computed from weights alone."""
    last_used: float = 0.0
    """When an operator outside the backward pass last read it, or 0 if none did."""
    last_user: str = ""
    argument_until: float = 0.0
    """When the last module that took it as an argument returned."""
    weight: "Allocation | None" = None
    """A trained weight that the operator which made it took."""
    trained: bool = False
    """For a weight, whether it wants a gradient."""
    moments: int | None = None
    """For a weight, how many averages of its size its optimizer keeps, or None if it is not known to have one."""

    @property
    def name(self) -> str:
        """Its module and the operator that made it, such as "h.3.mlp.act: gelu"."""
        return ": ".join(filter(None, (self.owner, self.operation))) or "unnamed"

    @property
    def origin(self) -> Place | None:
        """The line that made it or, for a tensor of a model, the line that called the model."""
        return self.place if self.is_outside_models or self.call is None else self.call.place

    @property
    def is_outside_models(self) -> bool:
        return self.owner in ("", "loss")

    @property
    def is_activation(self) -> bool:
        """Whether a forward pass made it and saved it."""
        return bool(self.graph and self.saved and self.born)

    @property
    def computed_with_until(self) -> float:
        """When it could be freed, if neither a graph nor a variable kept it."""
        return max(self.last_used, self.argument_until, math.nextafter(self.born, math.inf))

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

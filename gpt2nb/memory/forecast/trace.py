"""A `Trace`: a recorded step whose sizes are symbols, so that it can be replayed for other sizes.

Recording takes a fifth of a second, and the planner asks about dozens of sizes. A replay takes under a millisecond.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..parts import STEP_PARTS
from .costs import Cost

Values = Mapping[str, float]
"""The value of each symbol, such as the rows of a micro-batch. A section's value is how many times it runs."""


class Amount(NamedTuple):
    """A number times some symbols. An attention matrix of 12 heads has (48, ("rows", "tokens", "tokens")) bytes."""

    factor: float
    symbols: tuple[str, ...] = ()


class MemoryEvent(NamedTuple):
    """A tensor is made or, with a negative size, freed."""

    time: float
    section: str
    part: str
    size: Amount


class Trace:
    """The tensors and the work of one training step."""

    def __init__(self, events: list[MemoryEvent], work: Iterable[tuple[str, Amount]]) -> None:
        """`work` has pairs of a field of `Cost` and an amount."""
        events = sorted(events, key=lambda event: event.time)
        self._terms = sorted({event.size.symbols for event in events})
        self._term_of = np.array([self._terms.index(event.size.symbols) for event in events])
        self._factor_of = np.array([event.size.factor for event in events], float)
        self._part_of = np.array([STEP_PARTS.index(event.part) for event in events])
        stretches = groupby(range(len(events)), key=lambda index: events[index].section)
        self._stretches = [(section, np.array(list(indices))) for section, indices in stretches]

        self._work: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
        for kind, amount in work:
            self._work[kind, amount.symbols] += amount.factor

    def parts_at_peak(self, values: Values, weights: Values) -> dict[str, int]:
        """Replay the step, and return the bytes of each part at its worst moment.

        Each part's bytes are multiplied by its entry in `weights`.
        """
        term_values = np.array([_product(symbols, values) for symbols in self._terms], float)
        part_weights = np.array([weights.get(part, 1) for part in STEP_PARTS])
        sizes = self._factor_of * term_values[self._term_of] * part_weights[self._part_of]
        order = np.concatenate([np.tile(indices, int(values[section])) for section, indices in self._stretches])
        until_peak = order[: sizes[order].cumsum().argmax() + 1]
        totals = np.bincount(self._part_of[until_peak], sizes[until_peak], minlength=len(STEP_PARTS))
        return {part: max(0, round(total)) for part, total in zip(STEP_PARTS, totals.tolist())}

    def cost(self, values: Values) -> Cost:
        """Return the work of the step."""
        totals = dict.fromkeys(Cost._fields, 0.0)
        for (kind, symbols), factor in self._work.items():
            totals[kind] += factor * _product(symbols, values)
        return Cost(**totals)


def _product(symbols: tuple[str, ...], values: Values) -> float:
    return math.prod(values[symbol] for symbol in symbols)

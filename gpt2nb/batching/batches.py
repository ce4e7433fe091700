"""Which examples each step and each worker gets. It all follows from the seed and the step, so resuming is exact."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

PADDING = -1
"""The index of a row that has no weight."""


class Examples(Protocol):
    lengths: np.ndarray | None
    """Given if examples of like length should share a batch."""

    def __len__(self) -> int: ...

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> Any:
        """Return these rows as one batch, or None if there is nothing to run.

        `among` is all the rows that are averaged together, on every worker. With `fixed`, shapes must be few.
        """


class TextBatch(NamedTuple):
    """Rows (B, T) for a language model. `targets` are already shifted: each is the token after its position."""

    ids: Tensor
    targets: Tensor
    labelled: Tensor | None = None
    """Where shapes may vary, the flat indices of the positions that have a target."""
    segments: Tensor | None = None
    choices: "Choices | None" = None
    soft: "SoftTargets | None" = None


class SoftTargets(NamedTuple):
    """A distribution to learn at each position, in the place of one token. Both are (B, T, k)."""

    ids: Tensor
    shares: Tensor
    """They add up to 1, or to 0 where there is no target."""


class Choices(NamedTuple):
    """Wrong replies share a row with their dialogue, as branches off it, so that its history is computed once."""

    positions: Tensor
    branches: Tensor
    """0 for the dialogue itself."""
    forks: Tensor
    """How many of the dialogue's tokens a branch sees."""
    ends: Tensor
    """(B, replies, candidates): each candidate's last token. The true reply comes first."""
    present: Tensor
    """(B, replies): 0 for padding."""
    tokens_per_reply: Tensor
    """Over the whole step. It lets the mean over replies share one divisor with the mean over tokens."""


class Order:
    """A new shuffle for each epoch, cut into batches. One batch an epoch may be short."""

    _SORTED_TOGETHER = 32  # batches

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self._count = len(examples)
        self._lengths = examples.lengths
        self._size = batch_size
        self._seed = seed
        self._epoch = -1
        self._batches: list[np.ndarray] = []

    def rows(self, step: int) -> list[int]:
        epoch, index = divmod(step, math.ceil(self._count / self._size))
        if epoch != self._epoch:
            self._epoch = epoch
            self._batches = self._shuffled(epoch)
        return [int(row) for row in self._batches[index]]

    def _shuffled(self, epoch: int) -> list[np.ndarray]:
        rows = shuffled(self._count, self._seed, epoch)
        if self._lengths is not None:
            pools = np.arange(self._count) // (self._size * self._SORTED_TOGETHER)
            rows = rows[np.lexsort((self._lengths[rows], pools))]
        batches = np.split(rows, range(self._size, self._count, self._size))
        return batches if self._lengths is None else [batches[i] for i in shuffled(len(batches), self._seed, epoch, 1)]


def shuffled(count: int, *seeds: int) -> np.ndarray:
    """Return a permutation. NumPy promises to keep this legacy generator's stream, so stored runs resume the same."""
    return np.random.RandomState(np.random.SeedSequence(seeds).generate_state(4)).permutation(count)


def micro_batches(rows: Sequence[int], rank: int, workers: int, size: int, fixed: bool) -> list[list[int]]:
    """Cut up one worker's share of `rows`. With `fixed`, all workers get as many micro-batches, padded to `size`."""
    share = list(rows[rank::workers])
    if fixed:
        share += [PADDING] * (math.ceil(len(rows) / (workers * size)) * size - len(share))
    return [share[start : start + size] for start in range(0, len(share), size)]


def held_out(count: int, wanted: float, seed: int) -> np.ndarray:
    """Choose which of `count` items to validate on: about `wanted` of them, but at least one and never all."""
    chosen = np.zeros(count, bool)
    chosen[shuffled(count, seed, 0, 2)[: min(max(round(wanted), 1), count - 1)]] = True
    return chosen


@dataclass
class DatasetExamples:
    """Some items of a user's dataset. Their loss knows nothing of rows without weight, so padding is left out."""

    dataset: Any
    indices: np.ndarray
    collate: Callable[[list[Any]], Any]
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> tuple[Any, int] | None:
        items = [self.dataset[int(self.indices[row])] for row in rows if row != PADDING]
        return (self.collate(items), len(items)) if items else None

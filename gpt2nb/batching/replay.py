"""Replay: a few rows of each batch are text that the starting model wrote, so that it forgets less.

There the model learns the starting model's probabilities, and not the tokens that were drawn. So those rows pull only
where it has drifted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..tokenizer import IGNORED
from .batches import SoftTargets, TextBatch
from .rows import Rows

_SAMPLED_ROWS = 256


class OwnRows(NamedTuple):
    """Rows that a model wrote, padded at their ends. Each position is followed by what the model expected there."""

    ids: Tensor
    targets: Tensor
    """The token that it drew next, or `IGNORED` in a prompt and in the padding."""
    soft_ids: Tensor
    shares: Tensor

    @classmethod
    def joined(cls, parts: Sequence["OwnRows"], width: int = 0) -> "OwnRows":
        """Stack the rows of all parts, padded to the widest or to `width`."""
        width = max(width, *(part.ids.shape[1] for part in parts))
        depth = max(part.shares.shape[2] for part in parts)
        padded = []
        for part in parts:
            more = 0, width - part.ids.shape[1]
            deeper = 0, depth - part.shares.shape[2], *more
            soft = F.pad(part.soft_ids, deeper), F.pad(part.shares, deeper)
            padded.append((F.pad(part.ids, more), F.pad(part.targets, more, value=IGNORED), *soft))
        return cls(*map(torch.cat, zip(*padded)))

    @classmethod
    def of_targets(cls, ids: Tensor, targets: Tensor) -> "OwnRows":
        """Make rows in which each target has the whole share."""
        return cls(ids, targets, targets[..., None].clamp(min=0), (targets[..., None] != IGNORED).float())

    @classmethod
    def of_tokens(cls, rows: Sequence[list[int]]) -> "OwnRows":
        return cls.joined([cls.of_targets(torch.tensor([row[:-1]]), torch.tensor([row[1:]])) for row in rows])

    def select(self, rows: list[int]) -> "OwnRows":
        """Return some of the rows, without the padding that they all have."""
        width = int((self.targets[rows] != IGNORED).any(0).nonzero().max()) + 1
        return OwnRows(*(each[rows, :width] for each in self))


@dataclass
class WithReplay:
    """The data's rows, and numbered after them the replayed ones. Only the data's count as its length."""

    data: Rows
    replayed: OwnRows
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.data)

    def replayed_rows(self, step: int, count: int) -> list[int]:
        """Return the rows that a step replays. They take turns, so they follow from the step's number alone."""
        return [len(self.data) + (step * count + index) % len(self.replayed.ids) for index in range(count)]

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        first = len(self.data)
        own = [row for row in rows if row < first]  # with any padding
        replayed = [row - first for row in rows if row >= first]
        parts = []
        if own:
            batch = self.data.batch(own, [row for row in among if row < first], fixed)
            parts.append(OwnRows.of_targets(batch.ids, batch.targets))
        if replayed:
            parts.append(self.replayed.select(replayed))
        if fixed:  # where shapes must be few, a batch has the same whichever rows it has
            parts.append(OwnRows(*(each[:0] for each in self.replayed)))
        ids, targets, *soft = OwnRows.joined(parts, self.data.width if fixed else 0)
        labelled = None if fixed else (targets.flatten() != IGNORED).nonzero().flatten()
        return TextBatch(ids, targets, labelled, soft=SoftTargets(*soft))


def replayed_length(data: Rows, share: float, rows: int, batch_size: int) -> int:
    """Return how long so many `rows` of a batch must be, to make up `share` of the tokens that it learns."""
    sample = data.spans[:: max(1, len(data) // _SAMPLED_ROWS)]
    learned = np.mean([(data.stream.labels[start + 1 : end + 1] != IGNORED).sum() for start, end in sample])
    wanted = share / (1 - share) * (batch_size - rows) * learned / rows
    return int(np.clip(round(wanted), 1, data.width))

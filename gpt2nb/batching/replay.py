"""Replay: a few rows of each batch are text that the starting model wrote, so that it forgets less."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ..tokenizer import IGNORED
from .batches import TextBatch
from .rows import Rows

_SAMPLED_ROWS = 256


@dataclass
class WithReplay:
    """The data's rows, and numbered after them the replayed ones. Only the data's count as its length."""

    data: Rows
    replayed: Rows
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.data)

    def replayed_rows(self, step: int, count: int) -> list[int]:
        """Return the rows that a step replays. They take turns, so they follow from the step's number alone."""
        return [len(self.data) + (step * count + index) % len(self.replayed) for index in range(count)]

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        first = len(self.data)
        own = [row for row in rows if row < first]  # with any padding
        replayed = [row - first for row in rows if row >= first]
        parts = []
        if own:
            parts.append(self.data.batch(own, [row for row in among if row < first], fixed))
        if replayed:
            parts.append(self.replayed.batch(replayed, replayed, fixed))
        # Where shapes must be few, a batch is as wide whichever rows it has.
        width = self.data.width if fixed else max(part.ids.shape[1] for part in parts)
        ids = torch.cat([F.pad(part.ids, (0, width - part.ids.shape[1])) for part in parts])
        targets = torch.cat([F.pad(part.targets, (0, width - part.ids.shape[1]), value=IGNORED) for part in parts])
        return TextBatch(ids, targets, None if fixed else (targets.flatten() != IGNORED).nonzero().flatten())


def replayed_length(data: Rows, share: float, rows: int, batch_size: int) -> int:
    """Return how long so many `rows` of a batch must be, to make up `share` of the tokens that it learns."""
    sample = data.spans[:: max(1, len(data) // _SAMPLED_ROWS)]
    learned = np.mean([(data.stream.labels[start + 1 : end + 1] != IGNORED).sum() for start, end in sample])
    wanted = share / (1 - share) * (batch_size - rows) * learned / rows
    return int(np.clip(round(wanted), 1, data.width))

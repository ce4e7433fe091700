"""A stream of tokens as rows to train on, and its split for validation."""

from collections.abc import Sequence

import numpy as np
import torch

from ..errors import notice
from ..settings import CONTEXT
from ..tokenizer import IGNORED, Tokenizer
from .batches import PADDING, TextBatch, held_out
from .tokens import Tokens

VALIDATION_SHARE, VALIDATION_TOKENS = 0.1, 4096
"""By default that share is held out, but no more tokens than a laptop scores in seconds."""

Span = tuple[int, int]
"""The tokens from start up to end are read, and each one's successor is predicted."""


class Windows:
    """Rows of up to `context` tokens that predict every token of `spans` once. A row keeps short records whole."""

    lengths: np.ndarray | None = None

    def __init__(self, tokens: Tokens, spans: Sequence[Span], context: int) -> None:
        self._tokens, self.width = tokens, context
        rows = []
        for start, last in spans:
            while start < last:
                end = min(start + context, last)
                record = int(tokens.starts[np.searchsorted(tokens.starts, end, "right") - 1])
                if start < record < end and end < last:  # leave a record that would be cut to the next row,
                    following = int(tokens.starts[np.searchsorted(tokens.starts, record, "right")])
                    end = record if following - record <= context else end  # if it fits there
                rows.append((start, end))
                start = end
        self._rows = np.array(rows, np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        pieces = [self._tokens.ids[self._rows[row, 0] : self._rows[row, 1] + 1] for row in rows if row != PADDING]
        shape = len(rows), self.width if fixed else max(map(len, pieces)) - 1
        ids, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        for index, piece in enumerate(pieces):
            ids[index, : len(piece) - 1], targets[index, : len(piece) - 1] = piece[:-1], piece[1:]
        return text_batch(ids, targets, fixed)


def text_batch(ids: np.ndarray, targets: np.ndarray, fixed: bool) -> TextBatch:
    labelled = np.flatnonzero(targets != IGNORED)
    chosen = None if fixed or len(labelled) == targets.size else torch.from_numpy(labelled)
    return TextBatch(torch.from_numpy(ids), torch.from_numpy(targets), chosen)


def whole(tokens: Tokens) -> list[Span]:
    return [(0, len(tokens.ids) - 1)]


def default_context(tokens: Tokens) -> int:
    """Shorter for small data, so that an epoch has several steps, but long enough for most records."""
    lengths = np.diff(tokens.starts)
    needed = max(len(tokens.ids) / 64, np.percentile(lengths, 95) if len(lengths) > 1 else 0)
    return int(min(CONTEXT, 2 ** np.ceil(np.log2(max(needed, 32)))))


def opening(tokens: Tokens, span: Span, tokenizer: Tokenizer) -> str:
    """The first words of a line in `span`, as a prompt for samples."""
    text = tokenizer.decode(tokens.ids[span[0] + 1 : min(span[0] + 200, span[1])])
    lines = [line for line in text.splitlines() if line.strip()]
    return " ".join("".join(lines[1:2] or lines).split()[:4])[:40]


def split(tokens: Tokens, records: bool, share: float | None, seed: int) -> tuple[list[Span], list[Span]]:
    """The spans to train on and to validate on: whole records if there are enough, else the end of the text."""
    total, count = len(tokens.ids) - 1, len(tokens.starts) - 1
    wanted = min(VALIDATION_SHARE * total, VALIDATION_TOKENS) if share is None else share * total
    if share is None and wanted < 4:
        notice(f"The text has only {total} tokens, too few to hold any out for a validation loss. Add more text.")
    if not wanted or total < 2 or (share is None and wanted < 4):
        return whole(tokens), []
    if not records or count == 1 or total / count > max(2 * wanted, 1024):
        cut = min(max(total - round(wanted), 1), total - 1)
        return [(0, cut)], [(cut, total)]
    # Records go in runs of neighbours, since each gap in the stream costs a short row.
    run = max(1, int(count * wanted / total / 16))
    edges = np.append(tokens.starts[:-1:run], total)
    chosen = held_out(len(edges) - 1, (len(edges) - 1) * wanted / total, seed)
    changes = np.flatnonzero(np.diff(chosen)) + 1
    training: list[Span] = []
    validation: list[Span] = []
    for first, after in zip([0, *changes], [*changes, len(chosen)]):
        (validation if chosen[first] else training).append((int(edges[first]), int(edges[after])))
    return training, validation

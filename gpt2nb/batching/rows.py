"""From examples to rows of ids and labels.

Every kind of data becomes one stream of tokens, in which each token has a label or none. A row is a span of that
stream, so text, records and dialogues are all batched by the same code.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ..data.turns import Dialogue
from ..tokenizer import IGNORED
from .batches import PADDING, Choices, TextBatch
from .dialogue_rows import DialogueRow, Packer
from .distractors import Distractors, Ranked, add_branches
from .split import Span, dialogues_in
from .tokens import Tokens
from .turn_format import TurnFormat

NARROWEST = 32
"""Where shapes must be few, a batch of dialogues is this wide times a power of two."""


class Stream(NamedTuple):
    """Laid-out dialogues, end to end. A token's label is its id if it is learned, and `IGNORED` if not."""

    ids: np.ndarray
    labels: np.ndarray
    segments: np.ndarray | None


@dataclass
class Rows:
    """Each row reads the tokens of its span, and predicts the label of each one's successor."""

    stream: Tokens | Stream
    spans: np.ndarray
    """(rows, 2)"""
    width: int
    """The most tokens that a row has."""
    lengths: np.ndarray | None = None
    """Given if rows differ so much that those of like length should share a batch."""
    needed: int = 0
    """The context that dialogues need, for none to be cut."""
    lost: Counter[str] = field(default_factory=Counter)
    """What `Packer` could not keep."""
    ranked: list[list[Ranked]] = field(default_factory=list)
    candidates: int = 0
    longest_reply: int = 0
    """In tokens, with its reasoning."""

    def __len__(self) -> int:
        return len(self.spans)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        real = [row for row in rows if row != PADDING]
        shape = len(rows), self._fixed_width(among) if fixed else self._longest(real)
        ids, segments = np.zeros((2, *shape), np.int64)
        targets = np.full(shape, IGNORED, np.int64)
        for place, (start, end) in enumerate(self.spans[real]):
            ids[place, : end - start] = self.stream.ids[start:end]
            targets[place, : end - start] = self.stream.labels[start + 1 : end + 1]
            if self.stream.segments is not None:
                segments[place, : end - start] = self.stream.segments[start:end]
        choices = self._choices(ids, segments, real, among, fixed) if self.candidates else None
        labelled = np.flatnonzero(targets != IGNORED)
        return TextBatch(
            torch.from_numpy(ids),
            torch.from_numpy(targets),
            None if fixed or len(labelled) == targets.size else torch.from_numpy(labelled),
            None if self.stream.segments is None else torch.from_numpy(segments),
            choices,
        )

    @property
    def token_ids(self) -> np.ndarray:
        return self.stream.ids

    def ids_of(self, row: int) -> list[int]:
        """Return the ids of a row of text, with the last one that it predicts."""
        start, end = self.spans[row]
        return self.stream.ids[start : end + 1].tolist()

    def first_row(self) -> list[tuple[list[int], bool]]:
        """Return the first row as stretches of ids, each with whether it is learned."""
        start, end = self.spans[0]
        if self.stream.labels[end] != IGNORED:  # the last token that the row predicts lies just after it
            end += 1
        learned = [False, *(self.stream.labels[start + 1 : end] != IGNORED)]
        tokens = zip(self.stream.ids[start:end].tolist(), learned)
        return [([id_ for id_, _ in run], bool(key)) for key, run in groupby(tokens, lambda token: token[1])]

    def _longest(self, rows: Sequence[int]) -> int:
        lengths = np.diff(self.spans[list(rows)]) if self.lengths is None else self.lengths[list(rows)]
        return int(lengths.max())

    def _fixed_width(self, among: Sequence[int]) -> int:
        if self.lengths is None:
            return self.width
        return min(self.width, max(NARROWEST, next_power_of_two(self._longest(among))))

    def _choices(
        self, ids: np.ndarray, segments: np.ndarray, rows: list[int], among: Sequence[int], fixed: bool
    ) -> Choices:
        in_the_batch = [(int(end - start), self.ranked[row]) for row, (start, end) in zip(rows, self.spans[rows])]
        most_replies = max(map(len, self.ranked if fixed else (self.ranked[row] for row in rows)))
        labels = sum(int((self.stream.labels[start:end] != IGNORED).sum()) for start, end in self.spans[list(among)])
        replies = sum(len(self.ranked[row]) for row in among)
        ratio = labels / max(1, replies)
        return add_branches(ids, segments, in_the_batch, max(1, most_replies), self.candidates, ratio)


def make_rows(
    examples: Tokens | Sequence[Dialogue],
    context: int,
    spans: Sequence[Span] | None = None,
    turns: TurnFormat | None = None,
    replies_only: bool = True,
    distractors: Distractors | None = None,
) -> Rows:
    """Make rows of up to `context` tokens, which between them predict each learned token once.

    `spans` picks a part of the examples. The last three arguments are for dialogues.
    """
    if isinstance(examples, Tokens):
        spans = [(0, len(examples.ids) - 1)] if spans is None else spans
        windows = [window for span in spans for window in _windows(examples.starts, span, context)]
        return Rows(examples, np.array(windows, np.int64).reshape(-1, 2), context)

    assert turns is not None
    packer = Packer(turns, context, replies_only, distractors)
    dialogues = examples if spans is None else dialogues_in(examples, spans)
    stream, places, ranked = _end_to_end((row for each in dialogues for row in packer.rows(each)), turns.segments)
    wrong_tokens = [sum(len(ids) for reply in replies for ids in reply.wrong) for replies in ranked]
    lengths = places[:, 1] - places[:, 0] + np.array(wrong_tokens, np.int64)
    candidates = 1 + distractors.count if distractors else 0
    width = int(lengths.max(initial=1))
    return Rows(stream, places, width, lengths, packer.needed, packer.lost, ranked, candidates, packer.longest_reply)


def rows_of_ids(texts: Sequence[list[int]]) -> Rows:
    """Make rows of text again from what `ids_of` gave."""
    ids = np.concatenate(texts)
    lengths = np.array([len(each) for each in texts])
    ends = lengths.cumsum()
    spans = np.column_stack([ends - lengths, ends - 1])
    return Rows(Stream(ids, ids, None), spans, int(lengths.max()) - 1)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _windows(record_starts: np.ndarray, span: Span, context: int) -> Iterator[Span]:
    """Cut a span of text into rows. A record that would be cut is left to the next row, if it fits there."""
    start, last = span
    while start < last:
        end = min(start + context, last)
        after = int(np.searchsorted(record_starts, end, "right"))
        record = int(record_starts[after - 1])
        if start < record < end < last and record_starts[after] - record <= context:
            end = record
        yield start, end
        start = end


def _end_to_end(
    rows: Iterable[DialogueRow], segments: tuple[int, ...]
) -> tuple[Stream, np.ndarray, list[list[Ranked]]]:
    """Return the stream of these rows, the span of each, and the replies that each ranks."""
    ids, roles, learned = array("i"), array("b"), array("b")
    edges = [0]
    ranked = []
    for row in rows:
        ids.extend(row.ids)
        roles.extend(row.roles)
        learned.extend(row.learned)
        edges.append(len(ids))
        ranked.append(row.ranked)
    labels = np.append(np.where(learned, ids, IGNORED), IGNORED).astype(np.int32)  # the last token has no successor
    marks = np.array(segments, np.int32)[np.asarray(roles)] if segments else None
    spans = np.array([edges[:-1], edges[1:]], np.int64).T
    return Stream(np.asarray(ids), labels, marks), spans, ranked

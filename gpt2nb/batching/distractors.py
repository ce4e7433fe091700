"""What a ranking head learns from: wrong replies, and their place in a batch."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..data.turns import Dialogue
from ..errors import Error
from .batches import Choices

_TRIES_FOR_EACH = 20  # random draws for each wrong reply, before all are tried in turn


class Ranked(NamedTuple):
    """A reply, by its place in its row, and the ids of the wrong ones that it should beat."""

    start: int
    end: int
    wrong: list[list[int]]


def add_branches(
    ids: np.ndarray,
    segments: np.ndarray,
    rows: Sequence[tuple[int, list[Ranked]]],
    replies: int,
    candidates: int,
    ratio: float,
) -> Choices:
    """Write the wrong replies into a batch, after the dialogues. `rows` has each one's length and ranked replies."""
    positions, branches, forks = np.zeros((3, *ids.shape), np.int64)
    ends = np.zeros((len(ids), replies, candidates), np.int64)
    for row, (used, ranked) in enumerate(rows):
        positions[row, :used] = np.arange(used)
        for reply, (start, end, wrong) in enumerate(ranked):
            ends[row, reply, 0] = end - 1
            for number, candidate in enumerate(wrong, 1):
                place = slice(used, used + len(candidate))
                used = place.stop
                ids[row, place] = candidate
                segments[row, place] = segments[row, start]
                positions[row, place] = start + np.arange(len(candidate))
                branches[row, place] = used  # any number that no other branch has
                forks[row, place] = start
                ends[row, reply, number] = used - 1
    present = (ends[..., 0] > 0).astype(np.float32)
    ratios = np.full(present.shape, ratio, np.float32)
    return Choices(*map(torch.from_numpy, (positions, branches, forks, ends, present, ratios)))


class Distractors:
    """Wrong replies: those that the data gives, then replies of other dialogues. None equals the true reply."""

    def __init__(self, dialogues: Sequence[Dialogue], count: int, seed: int) -> None:
        self.count = count
        self._random = random.Random(seed)
        self._pool = [(dialogue, dialogue.turns[index]) for dialogue in dialogues for index in dialogue.replies]
        self._left = [left for dialogue in dialogues for left in range(len(dialogue.replies), 0, -1)]
        """For each place in the pool, how many of that dialogue's replies are there or after it."""

    def draw(self, dialogue: Dialogue, index: int) -> list[str]:
        chosen = {_plain(dialogue.turns[index]): ""}
        for text in filter(None, self._offers(dialogue, index)):
            chosen.setdefault(_plain(text), text)
            if len(chosen) > self.count:
                return list(chosen.values())[1:]
        raise Error(
            f"Ranking among {self.count + 1} candidates needs {self.count} different replies from other dialogues, "
            f"and there are only {len(chosen) - 1}. Add dialogues, or lower `candidates`."
        )

    def _offers(self, dialogue: Dialogue, index: int) -> Iterator[str]:
        yield from dialogue.distractors.get(index, ())
        size = len(self._pool)
        tries = _TRIES_FOR_EACH * self.count
        for _ in range(tries):  # by chance at first
            other, text = self._pool[int(self._random.random() * size)]
            if other is not dialogue:
                yield text
        place = tries
        while place < tries + size:  # and then each in turn, with one leap over the dialogue's own
            other, text = self._pool[place % size]
            if other is not dialogue:
                yield text
            place += 1 if other is not dialogue else self._left[place % size]


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold())) or text

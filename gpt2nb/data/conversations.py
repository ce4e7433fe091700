"""Dialogues as tokens: the one turn format that training, chat and ranking share, and rows to train on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ..errors import Error
from ..tokenizer import IGNORED, Tokenizer
from .batches import PADDING, Choices, TextBatch
from .turns import Dialogue
from .windows import text_batch

PERSONA, USER, BOT = range(3)
SEGMENT_TOKENS = ("<|persona|>", "<|user|>", "<|bot|>")

Turn = tuple[list[int], int]
"""Its ids, and whose it is."""


@dataclass(frozen=True)
class TurnFormat:
    """The persona, then each turn, each ended by EOS. With no speakers and no segments, this is DialoGPT's format."""

    tokenizer: Tokenizer
    speakers: tuple[str, ...] = ()
    segments: tuple[int, ...] = ()

    def opening(self, role: int) -> list[int]:
        return self.tokenizer.encode(self._label(role).rstrip(" ")) if self._label(role) else []

    def turn(self, text: str, role: int) -> Turn:
        space = " " if self._label(role).endswith(" ") else ""  # GPT-2 joins a space to the word after it
        return [*self.opening(role), *self.tokenizer.encode(space + text), self.tokenizer.eos_id], role

    def persona(self, sentences: Sequence[str], limit: int) -> list[Turn]:
        """What comes before the turns, if anything."""
        ids = self.tokenizer.opened(self.turn(" ".join(sentences), PERSONA)[0] if sentences and limit > 1 else [])
        return [(ids if len(ids) <= limit else ids[: max(limit - 1, 0)] + ids[-1:], PERSONA)] if ids else []

    def history(self, persona: Sequence[str], turns: Sequence[str], room: int) -> list[Turn]:
        """What the bot reads before it replies to the last of `turns`, in at most `room` tokens."""
        kept = self.persona(persona, room // 2)
        encoded = [self.turn(text, BOT if (len(turns) - index) % 2 == 0 else USER) for index, text in enumerate(turns)]
        return (kept + _latest(encoded, room - _length(kept))) or [([self.tokenizer.eos_id], USER)]

    def flatten(self, turns: Sequence[Turn]) -> tuple[list[int], list[int] | None]:
        """The ids, and the segment of each if this format has segments."""
        segments = [self.segments[role] for ids, role in turns for _ in ids] if self.segments else None
        return [each for ids, _ in turns for each in ids], segments

    def _label(self, role: int) -> str:
        return self.speakers[role - USER] if self.speakers and role != PERSONA else ""


def _length(turns: Sequence[Turn]) -> int:
    return sum(len(ids) for ids, _ in turns)


def _latest(turns: Sequence[Turn], room: int) -> list[Turn]:
    """The newest whole turns that fit, or the end of the last one if even that does not."""
    kept: list[Turn] = []
    for ids, role in reversed(turns):
        if len(ids) > room:
            return kept or [(ids[-room:], role)]
        kept.insert(0, (ids, role))
        room -= len(ids)
    return kept


@dataclass
class Row:
    turns: list[Turn]
    learned: list[int] = field(default_factory=list)
    """Indices into `turns`."""
    wrong: dict[int, list[list[int]]] = field(default_factory=dict)
    """The distractors of each turn that is ranked."""


class Conversations:
    """Rows that hold as many of a dialogue's replies as fit in `context`, so that each is learned once."""

    def __init__(
        self,
        dialogues: Sequence[Dialogue],
        turn_format: TurnFormat,
        context: int,
        replies_only: bool,
        distractors: "Distractors | None" = None,
    ) -> None:
        self._format, self._context = turn_format, context
        self.shortened = 0
        """How many turns were too long to learn whole."""
        self._rows = [row for each in dialogues for row in self._rows_of(each, replies_only, distractors)]
        self._candidates = 1 + distractors.count if distractors else 0
        sizes = [
            _length(row.turns) + sum(len(ids) for each in row.wrong.values() for ids in each) for row in self._rows
        ]
        self.lengths: np.ndarray | None = np.array(sizes)
        self._sizes, self.width = sizes, max(sizes, default=1)
        self._labels = [_length([row.turns[index] for index in row.learned]) for row in self._rows]
        self._most_replies = max((len(row.wrong) for row in self._rows), default=0)

    def __len__(self) -> int:
        return len(self._rows)

    def example(self) -> list[tuple[str, bool]]:
        """The text of each part of the first row, and whether it is learned."""
        row, decode = self._rows[0], self._format.tokenizer.decode
        return [(decode(ids), index in row.learned) for index, (ids, _) in enumerate(row.turns)]

    def _rows_of(self, dialogue: Dialogue, replies_only: bool, distractors: "Distractors | None") -> Iterator[Row]:
        # Where the format tells the speakers apart and both sides' turns are replies, each side is the bot once.
        sides = {index % 2 for index in dialogue.replies} if self._format.speakers or self._format.segments else {1}
        for side in sorted(sides):
            replies = {index for index in dialogue.replies if len(sides) == 1 or index % 2 == side}
            learned = replies if replies_only or len(sides) == 2 else set(range(1, len(dialogue.turns)))
            turns = [self._format.turn(text, BOT if i % 2 == side else USER) for i, text in enumerate(dialogue.turns)]
            persona = self._format.persona(dialogue.persona, self._context // 4)
            room = self._context - _length(persona)
            longest = max(1, room * 3 // 4)
            row: Row | None = None
            seen, last = 0, max(learned, default=0)
            for index in sorted(learned):
                self.shortened += len(turns[index][0]) > longest
                turns[index] = turns[index][0][:longest], turns[index][1]
                texts = distractors.draw(dialogue, index) if distractors and index in replies else []
                wrong = [self._format.turn(text, BOT)[0][:longest] for text in texts]
                needed = max(map(len, [turns[index][0], *wrong]))
                if row and _length(row.turns) + _length(turns[seen:index]) + needed <= self._context:
                    row.turns += turns[seen:index]
                else:
                    if row:
                        yield row
                    # After a full row, half the room is left for the replies to come.
                    later = row is not None and index < last
                    before = turns[max(0, index - room) : index]  # each has a token at least, so no more can fit
                    row = Row(persona + _latest(before, max(1, min(room - needed, room // 2 if later else room))))
                row.learned.append(len(row.turns))
                if wrong:
                    row.wrong[len(row.turns)] = wrong
                row.turns.append(turns[index])
                seen = index + 1
            if row:
                yield row

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        real = [self._rows[row] for row in rows if row != PADDING]
        width = max(self._sizes[row] for row in (among if fixed else rows))
        if fixed:
            width = min(self.width, max(32, 1 << (width - 1).bit_length()))
        ids, segments, positions, branches, forks = np.zeros((5, len(rows), width), np.int64)
        targets = np.full_like(ids, IGNORED)
        replies = self._most_replies if fixed else max(1, *(len(row.wrong) for row in real))
        ends = np.zeros((len(rows), replies, self._candidates), np.int64)
        for b, row in enumerate(real):
            edges = np.cumsum([0, *(len(each) for each, _ in row.turns)])
            flat, marks = self._format.flatten(row.turns)
            end = len(flat)
            ids[b, :end], segments[b, :end], positions[b, :end] = flat, marks or 0, np.arange(end)
            for index in row.learned:
                targets[b, edges[index] - 1 : edges[index + 1] - 1] = row.turns[index][0]
            for r, (index, wrong) in enumerate(row.wrong.items()):
                ends[b, r, 0] = edges[index + 1] - 1
                for c, candidate in enumerate(wrong, 1):
                    place = slice(end, end := end + len(candidate))
                    ids[b, place], segments[b, place] = candidate, segments[b, edges[index]]
                    positions[b, place] = edges[index] + np.arange(len(candidate))
                    branches[b, place], forks[b, place], ends[b, r, c] = end, edges[index], end - 1
        choices = None
        if self._candidates:
            ratio = sum(self._labels[row] for row in among) / max(1, sum(len(self._rows[row].wrong) for row in among))
            present, ratios = (ends[..., 0] > 0).astype(np.float32), np.full((len(rows), replies), ratio, np.float32)
            choices = Choices(*map(torch.from_numpy, (positions, branches, forks, ends, present, ratios)))
        marked = torch.from_numpy(segments) if self._format.segments else None
        return text_batch(ids, targets, fixed)._replace(segments=marked, choices=choices)


class Distractors:
    """Wrong replies: those that the data gives, then replies of other dialogues. None equals the true reply."""

    def __init__(self, dialogues: Sequence[Dialogue], count: int, seed: int) -> None:
        self.count, self._random = count, random.Random(seed)
        self._pool = [(dialogue, dialogue.turns[index]) for dialogue in dialogues for index in dialogue.replies]
        self._left = [left for dialogue in dialogues for left in range(len(dialogue.replies), 0, -1)]
        """For each place in the pool, how many of that dialogue's replies are there or after it."""

    def draw(self, dialogue: Dialogue, index: int) -> list[str]:
        chosen = {_plain(dialogue.turns[index]): ""}
        for text in self._offers(dialogue, index):
            chosen.setdefault(_plain(text), text)
            if len(chosen) > self.count:
                return list(chosen.values())[1:]
        raise Error(
            f"Ranking among {self.count + 1} candidates needs {self.count} different replies from other dialogues, "
            f"and there are only {len(chosen) - 1}. Add dialogues, or lower `candidates`."
        )

    def _offers(self, dialogue: Dialogue, index: int) -> Iterator[str]:
        yield from dialogue.distractors.get(index, ())
        size, tries = len(self._pool), 20 * self.count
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

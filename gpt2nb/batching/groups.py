"""Groups of rival replies to one prompt, from which preferences and rewards are learned.

A group is one row: the prompt, and after it each reply as a branch that sees only the prompt and itself. So the prompt
is computed once.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.turns import Dialogue
from ..tokenizer import IGNORED
from .batches import PADDING, SoftTargets, TextBatch
from .dialogue_rows import REPLYS_SHARE
from .replay import OwnRows
from .rows import NARROWEST, next_power_of_two
from .turn_format import BOT, ChatHistory, TurnFormat, length


class Group(NamedTuple):
    prompt: list[int]
    segments: list[int] | None
    """One for each id of the prompt, if the model has them."""
    replies: list[list[int]]
    values: Sequence[float] = ()
    """A number for each reply: its reference log-probability, or its reward."""


class GroupBatch(NamedTuple):
    """G groups of R replies, in rows of shape (B, T)."""

    text: TextBatch
    replies: Tensor
    """(B, T): which of the G * R replies each position predicts a token of. G * R stands for none."""
    positions: Tensor | None
    forks: Tensor | None
    """(B, T): how many tokens of the prompt each position sees. Both are None where each reply has a row of its own."""
    values: Tensor
    """(G, R)"""
    present: Tensor
    """(G,): 0 for padding."""
    replayed: TextBatch | None = None
    """The same rows, with the targets of those that the starting model wrote."""


@dataclass
class Groups:
    """Groups as examples. Without `shares_prompts`, for a model that takes no mask, each reply gets its own row."""

    groups: Sequence[Group]
    shares_prompts: bool
    reply_segment: int = 0
    needed: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    """This and `needed` are as in `Rows`."""

    def __len__(self) -> int:
        return len(self.groups)

    def __post_init__(self) -> None:
        self.lengths: np.ndarray | None = np.array([self._tokens_in(each) for each in self.groups], np.int64)

    @cached_property
    def width(self) -> int:
        """The most tokens that a group has, in all its rows."""
        return max(map(self._tokens_in, self.groups), default=1)

    @property
    def longest_reply(self) -> int:
        return max((len(each.replies[0]) for each in self.groups), default=0)

    @property
    def token_ids(self) -> np.ndarray:
        return np.array([token for each in self.groups for token in (*each.prompt, *each.replies[0])])

    def first_row(self) -> list[tuple[list[int], bool]]:
        """Return the first prompt and its first reply, each with whether it is learned."""
        first = self.groups[0]
        return [(first.prompt, False), (first.replies[0], True)]

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool, least_width: int = 1) -> GroupBatch:
        groups = [self.groups[row] for row in rows if row != PADDING]
        in_the_step = [self.groups[row] for row in among]
        count = len(in_the_step[0].replies)
        rows_a_group = 1 if self.shares_prompts else count
        width = max([least_width, *map(self._row_width, in_the_step if fixed else groups)])
        if fixed:
            width = max(NARROWEST, next_power_of_two(width))
        shape = len(rows) * rows_a_group, width

        ids, segments, positions, forks = np.zeros((4, *shape), np.int64)
        targets = np.full(shape, IGNORED, np.int64)
        replies = np.full(shape, len(rows) * count, np.int64)
        values = np.zeros((len(rows), count), np.float32)
        for number, group in enumerate(groups):
            values[number, : len(group.values)] = group.values
            fork = len(group.prompt) - 1  # each branch starts with the prompt's last token, which predicts its first
            own = slice(number * rows_a_group, (number + 1) * rows_a_group)
            ids[own, :fork] = group.prompt[:fork]
            positions[own, :fork] = range(fork)
            segments[own, :fork] = group.segments[:fork] if group.segments else 0
            start = fork
            for index, reply in enumerate(group.replies):
                branch = own.start + index % rows_a_group, slice(start, start + len(reply))
                ids[branch] = [group.prompt[-1], *reply][: len(reply)]
                targets[branch] = reply
                replies[branch] = number * count + index
                positions[branch] = range(fork, fork + len(reply))
                forks[branch] = fork
                if group.segments:
                    segments[branch] = [group.segments[-1], *[self.reply_segment] * len(reply)][: len(reply)]
                start += len(reply) if self.shares_prompts else 0

        text = TextBatch(
            torch.from_numpy(ids),
            torch.from_numpy(targets),
            None if fixed else torch.from_numpy(np.flatnonzero(targets != IGNORED)),
            torch.from_numpy(segments) if in_the_step[0].segments else None,
        )
        return GroupBatch(
            text,
            torch.from_numpy(replies),
            torch.from_numpy(positions) if self.shares_prompts else None,
            torch.from_numpy(forks) if self.shares_prompts else None,
            torch.from_numpy(values),
            (torch.arange(len(rows)) < len(groups)).float(),
        )

    def _row_width(self, group: Group) -> int:
        lengths = list(map(len, group.replies))
        return len(group.prompt) - 1 + (sum(lengths) if self.shares_prompts else max(lengths))

    def _tokens_in(self, group: Group) -> int:
        return self._row_width(group) * (1 if self.shares_prompts else len(group.replies))


@dataclass
class GroupsWithReplay:
    """Groups, and numbered after them the replayed rows. In a batch, each of those takes the place of a group."""

    data: Groups
    replayed: OwnRows
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.data)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> GroupBatch:
        first = len(self.data)
        own = [row for row in rows if PADDING < row < first]
        own_in_step = [row for row in among if PADDING < row < first]
        places = [row - first for row in rows if row >= first]
        if not places and not fixed:
            return self.data.batch(rows, own_in_step, fixed)
        chosen = OwnRows(*(each[places] for each in self.replayed)) if fixed else self.replayed.select(places)
        batch = self.data.batch([*own, *[PADDING] * (len(rows) - len(own))], own_in_step, fixed, chosen.ids.shape[1])

        ids = batch.text.ids
        targets = torch.full_like(ids, IGNORED)
        soft = SoftTargets(*(each.new_zeros(*ids.shape, each.shape[2]) for each in (chosen.soft_ids, chosen.shares)))
        start = len(own) * len(ids) // len(rows)
        free = slice(start, start + len(places)), slice(chosen.ids.shape[1])
        for whole, part in zip((ids, targets, *soft), chosen):
            whole[free] = part
        if batch.positions is not None:
            batch.positions[free] = torch.arange(chosen.ids.shape[1])
        labelled = None if fixed else (targets.flatten() != IGNORED).nonzero().flatten()
        tokens = int((self.replayed.targets[[row - first for row in among if row >= first]] != IGNORED).sum())
        soft.shares.mul_(len(own_in_step) / tokens)  # so that their mean loss counts once for each of the step's groups
        return batch._replace(replayed=TextBatch(ids, targets, labelled, soft=soft))


def preference_groups(
    exchanges: Iterable[tuple[ChatHistory, Dialogue, int]], turns: TurnFormat, context: int, shares_prompts: bool
) -> Groups:
    """Make a group of each chosen reply and its rejected one. A prompt with either takes at most `context` tokens."""
    groups = []
    lost: Counter[str] = Counter()
    needed = 0
    for history, dialogue, index in exchanges:
        if index != len(dialogue.turns) - 1:
            continue
        if dialogue.rejected in ("", dialogue.turns[index]):
            lost["rejected"] += 1
            continue
        chosen = turns.as_reply(dialogue.turns[index])
        if turns.takes_reasoning and not chosen.reasoning:
            chosen = chosen._replace(reasoning=dialogue.reasoning.get(index, ""))
        last_turn = history.since(turns.oldest_kept(history, 0))
        replies = [turns.reply(last_turn, each).ids for each in (chosen, turns.as_reply(dialogue.rejected))]

        asked = length(turns.prompt(last_turn))
        longest = max(map(len, replies))
        needed = max(needed, asked + longest, min(context, length(turns.prompt(history)) + longest))
        room = min(longest, max(int(context * REPLYS_SHARE), context - asked))
        lost["ending"] += room < longest
        lost["prompt"] += asked > context - room
        lost["history"] += turns.oldest_kept(history, context - room) > 1 - len(history.messages) % 2
        prompt, segments = turns.flatten(turns.fitted(history, context - room))
        groups.append(Group(prompt, segments, [each[:room] for each in replies]))
    return Groups(groups, shares_prompts, turns.segments[BOT] if turns.segments else 0, needed, lost)

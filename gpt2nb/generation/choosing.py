"""How likely a model finds each of some choices as its whole reply.

The choices form a trie, so what they start with is read once. A token can only lower a probability. So the search goes
down the likeliest branches first, and never reads one that can no longer matter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..batching.groups import Group
from ..batching.turn_format import BOT, ChatHistory, TokenSpan
from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer import shared_length
from .asker import Asker
from .decode import Prompt
from .token_tree import Branch, TokenTree
from .window import longest_exchange

_PROMPT_TOKENS_AT_ONCE = 384
_CHOICE_TOKENS_AT_ONCE = 256
_CLOSE_BEHIND = math.log(4)  # until a whole choice is found, branches so close to the best are read beside it


@dataclass(frozen=True)
class Trie:
    """Tokens that some choices share, and the ways in which those go on."""

    ids: list[int]
    choices: list[int]
    children: list["Trie"]

    @classmethod
    def of(cls, replies: dict[int, list[int]]) -> "Trie":
        """Build it from the ids of each choice, by its number."""
        rows = list(replies.values())
        shared = rows[0][: shared_length(rows)]
        by_next_token: dict[int, dict[int, list[int]]] = {}
        for number, ids in replies.items():
            if rest := ids[len(shared) :]:
                by_next_token.setdefault(rest[0], {})[number] = rest
        return cls(shared, list(replies), [cls.of(group) for group in by_next_token.values()])

    @property
    def to_read(self) -> list[int]:
        """Its ids, without one that nothing follows."""
        return self.ids if self.children else self.ids[:-1]

    @property
    def size(self) -> int:
        return len(self.to_read) + sum(child.size for child in self.children)


class Question(NamedTuple):
    prompt: Prompt
    """With all that the choices start with."""
    trie: Trie

    @classmethod
    def of_pair(cls, pair: Group, segment: int | None) -> "Question":
        """Make the choice between the replies of a group."""
        trie = Trie.of(dict(enumerate(pair.replies)))
        segments = [*pair.segments, *[segment] * len(trie.ids)] if pair.segments and segment is not None else None
        return cls(Prompt([*pair.prompt, *trie.ids], segments), trie)


def questions(
    asker: Asker, histories: Sequence[ChatHistory], choices: Sequence[str], blocks: Sequence[str]
) -> list[Question]:
    """Lay out each history with the choices, which follow the block of reasoning that the model wrote for it."""
    turns = asker.turns
    tries: dict[str, Trie] = {}
    longest = 0
    for history, block in zip(histories, blocks):
        if block not in tries:
            last_turn = history.since(len(history.messages) - 1)
            before = turns.as_reply(block)
            messages = [{"role": "assistant", "content": choice} for choice in choices]
            replies = [turns.reply(last_turn, before._replace(message=message)).ids for message in messages]
            tries[block] = Trie.of(dict(enumerate(replies)))
            longest = max(longest, *map(len, replies))
    most = asker.window // 2 + (asker.window // 4 if any(blocks) else 0)
    if longest > most:
        raise Error(f"A choice has {longest:,} tokens, and the most is {most:,}. Shorten it.")
    fitted = asker.fitted(histories, longest_exchange(asker.window) - longest)
    starts = [TokenSpan(tries[block].ids, BOT) for block in blocks]
    prompts = [Prompt(*turns.flatten([*parts, start])) for parts, start in zip(fitted, starts)]
    return [Question(prompt, tries[block]) for prompt, block in zip(prompts, blocks)]


class _Lead(NamedTuple):
    """A part of the trie that is still unread."""

    score: float
    """The log-probability up to its first token, which none of its choices can exceed."""
    trie: Trie
    parent: Branch


class _Search:
    """What is known of the choices for one question."""

    def __init__(self, trie: Trie, tolerance: float | None) -> None:
        self._tolerance = tolerance
        self._count = len(trie.choices)
        self.leads: list[_Lead] = []
        self.scores: dict[int, float] = {} if trie.children else dict.fromkeys(trie.choices, 0.0)

    def add(self, score: float, trie: Trie, branch: Branch, first_tokens: Sequence[float]) -> None:
        """Note the score at the end of a part of the trie, and the log-probability of each child's first token."""
        going_on = {number for child in trie.children for number in child.choices}
        self.scores |= {number: score for number in trie.choices if number not in going_on}
        for child, first in zip(trie.children, first_tokens):
            if child.to_read:
                self.leads.append(_Lead(score + first, child, branch))
            else:
                self.add(score + first, child, branch, ())

    def take_leads(self) -> list[_Lead]:
        """Return the leads to read next, or none if the result is settled."""
        leads = sorted(self.leads, key=lambda lead: lead.score)
        if not leads:
            return []
        best = max(self.scores.values(), default=-math.inf)
        if self._tolerance == 0:
            unread = 0
        elif not self.scores or self._tolerance is None or leads[-1].score > best + _CLOSE_BEHIND:
            unread = sum(lead.score <= max(best, leads[-1].score - _CLOSE_BEHIND) for lead in leads)
        else:
            found = sum(math.exp(score - best) for score in self.scores.values())
            shares = accumulate(math.exp(lead.score - best) / found for lead in leads)
            unread = sum(share <= self._tolerance for share in shares)
        self.leads = leads[:unread]
        return leads[unread:]

    def probabilities(self, temperature: float) -> list[float]:
        """Return each choice's share. The choices of an unread lead divide its probability equally."""
        scores = dict(self.scores)
        for score, trie, _ in self.leads:
            scores |= dict.fromkeys(trie.choices, score - math.log(len(trie.choices)))
        best = max(scores.values())
        weights = [math.exp((scores[number] - best) / temperature) for number in range(self._count)]
        total = math.fsum(weights)
        return [weight / total for weight in weights]


def probabilities(
    module: CausalModel,
    asked: Sequence[Question],
    tolerance: float | None,
    temperature: float = 1.0,
    sync: Callable[[], None] | None = None,
) -> Iterator[tuple[int, list[float]]]:
    """Yield the index of each question with the probability of each choice among the choices.

    What stays unread has at most the share `tolerance` in all. With None, only the likeliest choice is certain.
    """
    segment = module.segments[BOT:]
    for indices in _groups([len(each.prompt.ids) for each in asked], _PROMPT_TOKENS_AT_ONCE):
        tree = TokenTree(module, sync)
        searches = [_Search(asked[index].trie, tolerance) for index in indices]
        _read_prompts(tree, [asked[index] for index in indices], searches)
        while leads := [(search, lead) for search in searches for lead in search.take_leads()]:
            for part in _groups([len(lead.trie.to_read) for _, lead in leads], _CHOICE_TOKENS_AT_ONCE):
                _read_leads(tree, [leads[index] for index in part], segment)
        for index, search in zip(indices, searches):
            yield index, search.probabilities(temperature)


def _groups(sizes: Sequence[int], most: int) -> Iterator[range]:
    """Group neighbours whose sizes add up to `most` at most. A larger one stands alone."""
    first = 0
    total = 0
    for index, size in enumerate(sizes):
        if index > first and total + size > most:
            yield range(first, index)
            first = index
            total = 0
        total += size
    if sizes:
        yield range(first, len(sizes))


def _read_prompts(tree: TokenTree, asked: Sequence[Question], searches: Sequence[_Search]) -> None:
    """Read what all prompts start with, such as a persona, and then the rest of each."""
    ids = [each.prompt.ids for each in asked]
    segments = [each.prompt.segments or [] for each in asked]
    shared = shared_length([each[:-1] for each in ids])
    if segments[0]:
        shared = min(shared, shared_length(segments))
    root = Branch(ids[0][:shared], segments[0][:shared]) if shared else None
    branches = [Branch(own_ids[shared:], own_segments[shared:], root) for own_ids, own_segments in zip(ids, segments)]

    wanted = []
    end = shared
    for branch, question in zip(branches, asked):
        end += len(branch.ids)
        wanted += [(end - 1, child.ids[0]) for child in question.trie.children]
    if not wanted:  # there is only one choice
        return
    found = _finite(tree.log_probabilities([root, *branches] if root else branches, wanted))
    for search, branch, question in zip(searches, branches, asked):
        search.add(0.0, question.trie, branch, [next(found) for _ in question.trie.children])


def _read_leads(tree: TokenTree, leads: Sequence[tuple[_Search, _Lead]], segment: Sequence[int]) -> None:
    """Read each lead up to where its choices part or end."""
    branches = []
    wanted: list[tuple[int, int]] = []
    start = 0
    for _, (_, trie, parent) in leads:
        branches.append(Branch(trie.to_read, list(segment) * len(trie.to_read), parent))
        wanted += enumerate(trie.ids[1:], start)
        start += len(trie.to_read)
        wanted += [(start - 1, child.ids[0]) for child in trie.children]
    found = _finite(tree.log_probabilities(branches, wanted))
    for (search, (score, trie, _)), branch in zip(leads, branches):
        score += sum(next(found) for _ in trie.ids[1:])
        search.add(score, trie, branch, [next(found) for _ in trie.children])


def _finite(scores: list[float]) -> Iterator[float]:
    if not all(map(math.isfinite, scores)):
        raise Error("The model gives NaN or infinite logits, so its weights are damaged. Train again with a lower lr.")
    return iter(scores)

"""Which examples are held out. Validation picks the model that the user gets, so it must resemble the data.

The data is cut into units: records and dialogues, or pieces of those that are long. Units are held out by size, from
all through the data, and equal ones stay together. A split is a list of spans, of tokens or of turns.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from ..data.turns import Dialogue
from ..display import counted
from ..errors import notice
from .tokens import Tokens

T = TypeVar("T")

Span = tuple[int, int]
"""From a start up to an end. Turns are counted through all dialogues."""

VALIDATION_SHARE = 0.1
# By default no more is held out than a laptop scores in seconds.
VALIDATION_TOKENS = 4096
VALIDATION_DIALOGUES = 100
_VALIDATION_CHARACTERS = 100_000

_PLACES = 16
"""From how many places in the data the held-out units come."""
_FEWEST_TOKENS = 4
_FEW_EXAMPLES = 10
_SHORTEST_PIECE = 32  # tokens
_LONGEST_WHOLE_RECORD = 1024  # tokens
_TURNS_A_PIECE = 16
_LONGEST_BEGINNING = 32  # turns, by which the rows that grow from one dialogue are known


def choose_held_out(examples: Tokens | Sequence[Dialogue], share: float | None, seed: int) -> list[Span]:
    """Choose the spans to validate on. With no `share`, it is a tenth, up to a limit."""
    if share == 0:
        return []
    if isinstance(examples, Tokens):
        total = len(examples.ids) - 1
        wanted = min(VALIDATION_SHARE * total, VALIDATION_TOKENS) if share is None else share * total
        if share is None and wanted < _FEWEST_TOKENS:
            notice(f"The text has only {total} tokens, too few to hold any out for a validation loss. Add more text.")
            return []
        edges, sizes, groups = _units_of_text(examples, wanted)
    else:
        total = sum(len(turn) for dialogue in examples for turn in dialogue.turns)
        limit = min(VALIDATION_DIALOGUES * total / len(examples), _VALIDATION_CHARACTERS)
        wanted = min(VALIDATION_SHARE * total, limit) if share is None else share * total
        edges, sizes, groups = _units_of_dialogues(examples, wanted)
    different = int(groups.max()) + 1
    # Whoever repeats a few examples wants each of them learned.
    if different == 1 or (share is None and different < _FEW_EXAMPLES and len(groups) >= 2 * different):
        notice(
            f"Leaving aside copies, the data has only {counted(different, 'example')}, too few to hold any out for a "
            "validation loss. Add different ones."
        )
        return []
    return spans_of(_choose(sizes, groups, wanted, seed), edges)


def the_rest(examples: Tokens | Sequence[Dialogue], held_out: Sequence[Span]) -> list[Span]:
    """Return the spans to train on."""
    last = len(examples.ids) - 1 if isinstance(examples, Tokens) else first_turns(examples)[-1]
    edges = [0, *(edge for span in held_out for edge in span), last]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2]) if start < end]


def spans_of(chosen: np.ndarray, edges: Sequence[int] | np.ndarray) -> list[Span]:
    """Join the chosen units into spans. Unit i reaches from edges[i] to edges[i + 1]."""
    changes = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return [(int(edges[first]), int(edges[after])) for first, after in changes.reshape(-1, 2)]


def first_turns(dialogues: Sequence[Dialogue]) -> list[int]:
    """Return the number of each dialogue's first turn, and then the count of all turns."""
    return [0, *accumulate(len(dialogue.turns) for dialogue in dialogues)]


def dialogues_in(dialogues: Sequence[Dialogue], spans: Sequence[Span]) -> Iterator[Dialogue]:
    """Yield the dialogues, or the parts of them, that the spans cover."""
    firsts = first_turns(dialogues)
    for start, end in spans:
        for index in range(bisect_right(firsts, start) - 1, bisect_right(firsts, end - 1)):
            yield from _part(dialogues[index], start - firsts[index], end - firsts[index])


def continues(before: Dialogue, after: Dialogue) -> bool:
    """Return True if a dialogue with one reply goes on from the last two turns of the one before."""
    return len(after.replies) == 1 and before.turns[-2:] in list(pairwise(after.turns[:-1]))


def _part(dialogue: Dialogue, start: int, end: int) -> Iterator[Dialogue]:
    """Yield the turns from `start` to `end` as a dialogue, after the turn that the first answers, if any is a reply."""
    if start <= 0 and end >= len(dialogue.turns):
        yield dialogue
        return
    first = max(start - 1, 0)

    def moved(by_turn: Mapping[int, T]) -> dict[int, T]:
        return {index - first: value for index, value in by_turn.items() if start <= index < end}

    if replies := tuple(index - first for index in dialogue.replies if start <= index < end):
        extras = {name: moved(getattr(dialogue, name)) for name in ("distractors", "reasoning", "tool_steps")}
        yield replace(dialogue, turns=dialogue.turns[first:end], replies=replies, **extras)  # type: ignore[arg-type]


def _units_of_text(tokens: Tokens, wanted: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the edges of the units, their sizes, and for each a number that equal ones share."""
    starts = tokens.starts
    piece = max(int(wanted / _PLACES), min(_SHORTEST_PIECE, int(wanted)), 1)
    longest_whole = min(max(2 * wanted, _SHORTEST_PIECE), _LONGEST_WHOLE_RECORD) if len(starts) > 2 else 0
    long_ones = np.flatnonzero(np.diff(starts) > longest_whole)
    cuts = [np.arange(starts[record] + piece, starts[record + 1] - piece // 2, piece) for record in long_ones]
    edges = np.sort(np.concatenate([starts, *cuts]))
    ids = np.asarray(tokens.ids)
    hashes = np.fromiter((hash(ids[start:end].tobytes()) for start, end in pairwise(edges)), np.int64)
    return edges, np.diff(edges), np.unique(hashes, return_inverse=True)[1]


def _units_of_dialogues(dialogues: Sequence[Dialogue], wanted: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the edges of the units, their sizes, and for each a number that those which must stay together share."""
    edges = [0]
    sizes: list[int] = []
    groups: list[int] = []
    group_of: dict[Hashable, int] = {}
    growing = _growing(dialogues)
    chain = 0  # rows that have each gone on from the one before
    chain_size = 0
    for index, dialogue in enumerate(dialogues):
        is_long = sum(map(len, dialogue.turns)) > wanted and len(dialogue.replies) > _TURNS_A_PIECE
        step = _TURNS_A_PIECE if is_long else len(dialogue.turns)
        for start in range(0, len(dialogue.turns), step):
            turns = dialogue.turns[start : start + step]
            size = sum(map(len, turns))
            # A table that holds one long conversation, a reply a row, is cut into pieces as the conversation would be.
            is_long_chain = chain >= _TURNS_A_PIECE and chain_size > wanted
            goes_on = index > 0 and continues(dialogues[index - 1], dialogue) and not is_long_chain
            chain = chain + 1 if goes_on else 1
            chain_size = chain_size + size if goes_on else size
            first_row = next((beginning for beginning in _beginnings(turns) if beginning in growing), turns)
            if first_row not in group_of:
                group_of[first_row] = groups[-1] if goes_on else len(groups)
            groups.append(group_of[first_row])
            sizes.append(size)
            edges.append(edges[-1] + len(turns))
    return np.array(edges), np.array(sizes), np.unique(groups, return_inverse=True)[1]


def _beginnings(turns: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    return (turns[:end] for end in range(2, min(len(turns), _LONGEST_BEGINNING)))


def _growing(dialogues: Sequence[Dialogue]) -> set[tuple[str, ...]]:
    """Find the dialogues that other rows make longer, as tables do that hold a dialogue once for each of its replies.

    One that others go on from in different ways is a greeting that they share, and does not make them one dialogue.
    """
    whole = {dialogue.turns for dialogue in dialogues}
    continued = {beginning for turns in whole for beginning in _beginnings(turns) if beginning in whole}
    ways: dict[tuple[str, ...], set[tuple[str, ...]]] = {beginning: set() for beginning in continued}
    for turns in whole - continued:
        for beginning in continued.intersection(_beginnings(turns)):
            ways[beginning].add(turns[: _LONGEST_BEGINNING - 1])
    return {beginning for beginning in continued if len(ways[beginning]) <= 1}


def _choose(sizes: np.ndarray, groups: np.ndarray, wanted: float, seed: int) -> np.ndarray:
    """Choose units of about the wanted size in all: a run of neighbours from each of several equal parts of the data.

    They are neighbours because each gap in a text costs a short row. At least one is chosen, and never all.
    """
    group_sizes = np.bincount(groups, sizes)
    chosen = np.zeros(len(group_sizes), bool)
    random = np.random.default_rng(seed)
    places = int(np.clip(wanted // max(np.median(group_sizes), 1), 1, _PLACES))
    part_of_unit = (np.cumsum(sizes) - sizes) * places // max(sizes.sum(), 1)
    taken = 0.0
    for part in range(places):
        units = np.flatnonzero(part_of_unit == part)
        for group in groups[np.roll(units, -random.integers(max(len(units), 1)))]:
            size = float(group_sizes[group])
            if chosen[group] or size > 2 * wanted or taken + size >= sizes.sum():
                continue
            if taken + size / 2 > wanted * (part + 1) / places:
                break
            chosen[group] = True
            taken += size
    if not chosen.any():
        smallest = np.argmin(group_sizes[groups])
        chosen[groups[smallest]] = True
    return chosen[groups]

"""What a set of dialogues has in common, from which it follows how the model that learns them is to be asked."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ..data.turns import Dialogue
from ..tokenizer.reasoning import THINK, Marks, answer_in
from .turn_format import TurnFormat

T = TypeVar("T")

_TOO_FEW_TO_LEARN = 0.02  # of the replies
_LONGEST_LABEL = 80  # characters
_MOST_UNREPEATED = 0.25
"""The share of examples whose reply no other example has. It estimates how often a new question needs a new reply."""


def shared(values: Iterable[T]) -> T | None:
    """Return the value that all are equal to, or None."""
    first, *others = values
    return first if all(each == first for each in others) else None


def are_single_exchanges(dialogues: Iterable[Dialogue]) -> bool:
    """Return True if hardly any reply has more than one turn before it."""
    replies = [index for dialogue in dialogues for index in dialogue.replies]
    return sum(index > 1 for index in replies) <= _TOO_FEW_TO_LEARN * len(replies)


def have_reasoning(dialogues: Sequence[Dialogue], marks: Marks = THINK) -> bool:
    """Return True if any reply has reasoning in a field or a whole block, or if half of them close a block.

    A closing mark alone, in the odd reply, is only something that the reply speaks of.
    """
    if any(index in dialogue.reasoning for dialogue in dialogues for index in dialogue.replies):
        return True
    replies = [dialogue.turns[index] for dialogue in dialogues for index in dialogue.replies]
    for each in {marks, THINK}:
        whole = sum(bool(each.reasoning_in(each.split(text, may_be_open=False)[0])) for text in replies)
        closed = sum(bool(each.reasoning_in(each.split(text)[0])) for text in replies)
        if whole or closed >= max(1, len(replies) / 2):
            return True
    return False


def labels_of(dialogues: Sequence[Dialogue], turns: TurnFormat) -> tuple[str, ...]:
    """Return the different replies, sorted, if they are short and come again and again for different questions."""
    if not are_single_exchanges(dialogues) or any(dialogue.tool_steps for dialogue in dialogues):
        return ()
    exchanges = {dialogue.turns[index - 1 : index + 1] for dialogue in dialogues for index in dialogue.replies}
    counts = Counter(answer_in(turns.as_reply(reply).message["content"]) for _, reply in exchanges)
    are_short = all(0 < len(label) <= _LONGEST_LABEL and "\n" not in label for label in counts)
    unrepeated = sum(count == 1 for count in counts.values())
    are_repeated = unrepeated <= _MOST_UNREPEATED * len(exchanges)
    return tuple(sorted(counts)) if len(counts) > 1 and are_short and are_repeated else ()

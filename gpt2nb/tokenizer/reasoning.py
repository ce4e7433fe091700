"""A reply's reasoning, which a model writes between two marks before its answer. Most use <think> and </think>."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Blank lines before an answer are no part of it, and one space only parts it from what came before.
_BEFORE_AN_ANSWER = re.compile(r"(?:\s*\n)?(?: (?![ \t]))?")
_OPENING_QUOTES = "\"'`“‘„«([*"
_CLOSING_QUOTES = "\"'`”’“»)]*"


def answer_in(text: str) -> str:
    """Return an answer without the white space around it, but with the indentation of its first line."""
    return _from_the_answer(text).rstrip()


def _from_the_answer(text: str) -> str:
    return _BEFORE_AN_ANSWER.sub("", text, count=1)


class Marks(NamedTuple):
    """What stands before and after the reasoning. With them, the reasoning makes a block."""

    opening: str
    closing: str

    def split(self, text: str, may_be_open: bool = True) -> tuple[str, str]:
        """Return the block at the start of a reply, as it was written, and the answer after it.

        If the block `may_be_open` already, since a prompt opened it, then its closing mark is enough.
        """
        before, mark, after = text.partition(self.closing)
        is_whole = before.lstrip().startswith(self.opening)
        closes_an_open_block = may_be_open and self.opening not in before and not _is_quoted(before, after)
        if not mark or not (is_whole or closes_an_open_block):
            return "", text
        answer = _from_the_answer(after)
        return text[: len(text) - len(answer)], answer

    def reasoning_in(self, block: str) -> str:
        """Return the text between the marks of a block."""
        return block.strip().removeprefix(self.opening).removesuffix(self.closing).strip()

    def is_open(self, prompt: str) -> bool:
        """Return True if a prompt ends by opening a block."""
        return prompt.rstrip().endswith(self.opening)

    def block_after(self, prompt: str, block: str) -> str:
        """Return what the model must write after `prompt` for the block to stand there whole and once."""
        rest = block.lstrip().removeprefix(self.opening)
        if self.is_open(prompt):
            return rest.lstrip() or f"{self.closing}\n\n"
        if block and not block.lstrip().startswith(self.opening):
            return f"{self.opening}\n{rest}"
        return block


THINK = Marks("<think>", "</think>")


def _is_quoted(before: str, after: str) -> bool:
    """Return True if a mark between these texts is a word of a sentence: after a space, or in quotes or brackets."""
    in_quotes = before.endswith(tuple(_OPENING_QUOTES)) and after.startswith(tuple(_CLOSING_QUOTES))
    return in_quotes or before.endswith(" ")


class AnswerStream:
    """Passes on the answer in a reply that comes piece by piece, and keeps the reasoning before it.

    `is_open` says that the prompt has opened the block. `lead` is what may come before an answer without reasoning.
    """

    def __init__(self, marks: Marks, is_open: bool, lead: str = "") -> None:
        self._marks = marks
        self._is_open = is_open
        self._lead = lead.strip()
        self.block = ""
        """All that came before the answer, as it was written, if that holds reasoning."""
        self.is_unfinished = False
        """Whether the reply ended within its reasoning."""

    @property
    def reasoning(self) -> str:
        return self._marks.reasoning_in(self.block)

    def answer(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yield what follows the reasoning. If that never ends, yield all that was written."""
        pieces = iter(pieces)
        start = self._after_the_reasoning(pieces)
        while not start.strip() and (piece := next(pieces, None)) is not None:
            start += piece
        answer = _from_the_answer(start)
        if self.block:
            self.block += start.removesuffix(answer)
        if answer.strip():
            yield answer
        yield from pieces

    def _after_the_reasoning(self, pieces: Iterator[str]) -> str:
        """Read pieces until the answer has begun, and return what has come of it."""
        opening, closing = self._marks
        held = ""
        for piece in pieces:
            held += piece
            text = held.lstrip()
            if self._is_open or text.startswith(opening):
                reasoning, mark, rest = held.partition(closing)
                if mark:
                    self.block = reasoning + mark
                    return rest
            elif self._lead and text.startswith(self._lead):
                return text.removeprefix(self._lead)
            elif not opening.startswith(text) and not self._lead.startswith(text):
                return held
        self.is_unfinished = self._is_open or held.lstrip().startswith(opening)
        return held

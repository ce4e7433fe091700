"""A reply's reasoning, which models write between <think> and </think> before their answer."""

import re
from collections.abc import Iterable, Iterator

OPEN = "<think>"
CLOSE = "</think>"

_BLOCK = re.compile(rf"\s*{OPEN}.*?{CLOSE}\s*", re.DOTALL)
# After a space, or between quotation marks or brackets, the tag is a word of a sentence.
_QUOTED = re.compile(rf"""(?<= ){CLOSE}|(?<=["'`“‘„«(\[*]){CLOSE}["'`”’“»)\]*]""")


def split_reply(text: str, may_be_open: bool = True) -> tuple[str, str]:
    """Return the think block at the start of a reply, as it was written, and the answer after it.

    If the block `may_be_open` already, since a prompt opened it, then its closing tag is enough.
    """
    if block := _BLOCK.match(text):
        return block[0], text[block.end() :]
    before, tag, after = text.partition(CLOSE)
    if not tag or not may_be_open or OPEN in before or _QUOTED.match(text, len(before)):
        return "", text
    answer = after.lstrip()
    return text[: len(text) - len(answer)], answer


def reasoning_in(block: str) -> str:
    """Return the text between the tags of a think block."""
    return block.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()


def is_open(prompt: str) -> bool:
    """Return True if a prompt ends by opening a think block."""
    return prompt.rstrip().endswith(OPEN)


def block_after(prompt: str, block: str) -> str:
    """Return what the model must write after `prompt` for the think block to stand there whole and once."""
    rest = block.lstrip().removeprefix(OPEN)
    if is_open(prompt):
        return rest.lstrip() or f"{CLOSE}\n\n"
    if block and not block.lstrip().startswith(OPEN):
        return f"{OPEN}\n{rest}"
    return block


class AnswerStream:
    """Passes on the answer in a reply that comes piece by piece, and keeps the reasoning before it."""

    def __init__(self, prompt: str) -> None:
        self._opened = is_open(prompt)
        self.reasoning = ""
        self.is_unfinished = False
        """Whether the reply ended within its think block."""

    def answer(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yield what follows the think block. If the block never closes, yield all that was written."""
        pieces = iter(pieces)
        held = ""
        for piece in pieces:
            held += piece
            may_be_reasoning = self._opened or OPEN.startswith(held.lstrip()[: len(OPEN)])
            if not may_be_reasoning:
                break
            if CLOSE in held:
                block, _, held = held.partition(CLOSE)
                self.reasoning = reasoning_in(block)
                break
        else:
            self.is_unfinished = self._opened or held.lstrip().startswith(OPEN)
        yield held
        yield from pieces

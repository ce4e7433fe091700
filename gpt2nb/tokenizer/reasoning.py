"""A reply's reasoning, which models write between <think> and </think> before their answer."""

import re
from collections.abc import Iterable, Iterator

OPEN = "<think>"
CLOSE = "</think>"


def split_reply(text: str) -> tuple[str, str]:
    """Return the think block at the start of a reply, as it was written, and the answer after it."""
    # A prompt may have opened the block. After a space, though, the tag is a word of a sentence.
    has_block = text.lstrip().startswith(OPEN) or re.search(f"(?<! ){CLOSE}", text)
    closing = re.search(rf"{CLOSE}\s*", text)
    if not has_block or not closing:
        return "", text
    return text[: closing.end()], text[closing.end() :]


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

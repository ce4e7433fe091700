"""Keeping a marker, such as <|im_end|>, as plain text where the user typed it.

A dialogue is tokenized as one string, in which the format's own markers must become their tokens. So the markers
inside a message are tagged before the dialogue is laid out, and a string that has tags goes to a tokenizer that does
not know them.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from . import Tokenizer

# Unicode reserves both for a program's internal use.
_TYPED = "\ufdd0"
_REAL = "\ufdd1"
_MATCHES_NOTHING = "(?!)"


class OwnMarkers:
    """Takes off the BOS and EOS that a text brings itself, since gpt2nb adds one of each."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._start = tokenizer.decode([tokenizer.start_id])
        self._ends = [tokenizer.decode([each]) for each in end_ids]

    def without_start(self, text: str) -> str:
        while text.lstrip().startswith(self._start):
            text = text.lstrip().removeprefix(self._start)
        return text

    def without_end(self, text: str) -> str:
        for end in self._ends:
            while text.rstrip().endswith(end):
                text = text.rstrip().removesuffix(end)
        return text


class Markers:
    """The added tokens that give a dialogue its structure."""

    def __init__(self, tokenizer: Tokenizer, names: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._names = frozenset(name for name in names if len(name) > 1)
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)

    def as_text(self, value: Any) -> Any:
        """Tag each marker in a text, or in the texts of a list or dict, so that `encode` takes it for plain text."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0][0] + _TYPED + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self.as_text(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(each) for each in value]
        return value

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text. Only the markers that have no tag become their tokens."""
        if not any(_TYPED in text for text in texts):
            return self._tokenizer.encode_batch(texts)
        renamed, own_ids = _with_other_names(self._tokenizer, self._names)
        texts = [self._pattern.sub(lambda found: _REAL + found[0], text).replace(_TYPED, "") for text in texts]
        return [[own_ids.get(each, each) for each in ids] for ids in renamed.encode_batch(texts)]


@lru_cache(maxsize=2)
def _with_other_names(tokenizer: Tokenizer, names: frozenset[str]) -> tuple[Tokenizer, dict[int, int]]:
    """Return a tokenizer that knows the markers only after `_REAL`, and the true id of each of its added tokens."""
    new_names = {name: _REAL + name if name in names else name for name in tokenizer.added_tokens}
    renamed = tokenizer.with_added_tokens_renamed(new_names)
    return renamed, {renamed.added_tokens[new_names[name]]: id_ for name, id_ in tokenizer.added_tokens.items()}

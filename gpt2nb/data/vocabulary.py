"""Making a tokenizer for some data. Every kind has all 256 bytes, so it can also spell what the data never held."""

from collections.abc import Iterator

from ..errors import notice
from ..tokenizer import Tokenizer, spelled
from ..tokenizer.files import END_OF_TEXT
from .corpus import Corpus
from .loading import Data
from .merges import learn_merges

SMALLEST = 257
"""The bytes, and the end of text."""

_PIECE = 2**16  # characters at a time, since the trainer spends hundreds of bytes on each word of a piece


def of_characters(data: Data) -> Tokenizer:
    """Make one token for each character of `data`. Those of several bytes are joined from left to right."""
    characters: set[str] = set()
    for text in _texts(data):
        characters.update(text)
    spellings = [spelled(character) for character in sorted(characters)]
    merges = [(letters[:end], letters[end]) for letters in spellings for end in range(1, len(letters))]
    return Tokenizer.of_bytes(list(dict.fromkeys(merges)))


def learned(data: Data, size: int) -> Tokenizer:
    """Learn a byte-level BPE vocabulary of `size` tokens."""
    tokenizer = Tokenizer.of_bytes(learn_merges(_texts(data), size - SMALLEST))
    if len(tokenizer) < size:
        notice(f"{data.name} repeats too little for {size:,} tokens, so the vocabulary has {len(tokenizer):,}.")
    return tokenizer


def _texts(data: Data) -> Iterator[str]:
    documents = data if isinstance(data, Corpus) else (text for each in data for text in (*each.persona, *each.turns))
    for document in documents:
        for part in document.split(END_OF_TEXT):
            yield from (part[start : start + _PIECE] for start in range(0, len(part), _PIECE))

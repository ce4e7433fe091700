"""A corpus as token ids, in a memory-mapped cache entry that workers share."""

import re
from array import array
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..data import cache
from ..data.corpus import BLOCK, Corpus
from ..tokenizer import Tokenizer
from ..tokenizer.markers import OwnMarkers

CHUNK = 2**15  # characters that one core tokenizes at a time
LONGEST_WORD = 2**20  # a longer run of characters with no space or punctuation is cut wherever it can be

_RULES = 2  # part of an entry's name in the cache: it goes up whenever the same corpus would give other ids
_GROUP = 20_000  # texts at a time, since the tokenizer spends several hundred bytes on even the shortest
# GPT-2 never merges across these places, whatever surrounds them: the end of a word, before a space or punctuation.
_BREAK = re.compile(r"(?<=\S)[ \n\t]|(?<=[^\W_])[!-/:-@\[-`{-~、。，！？]")


class Tokens:
    """The ids of a corpus: EOS, a document, EOS, a document, ..., EOS. It pickles as a reference to its file.

    `starts` has the index of the EOS that opens each document, and then that of the last EOS. For a model that
    expects a BOS, one follows each EOS and stands for the first, and `starts` has their indices.
    """

    segments = None

    def __init__(self, entry: cache.Entry) -> None:
        self._entry = entry
        facts = entry.facts
        offset = entry.size - 8 * facts["starts"]
        with entry.present():
            self.ids = np.memmap(entry.path, facts["dtype"], "r", shape=(facts["ids"],))
            self.starts = np.asarray(np.memmap(entry.path, "<i8", "r", offset, shape=(facts["starts"],)))
        self.labels = self.ids  # all of a text is learned

    def __reduce__(self) -> tuple[type, tuple[cache.Entry]]:
        return Tokens, (self._entry,)


def tokenize(corpus: Corpus, tokenizer: Tokenizer, progress: Callable[[int, int], None] | None = None) -> Tokens:
    """Tokenize on all cores, or find it done. `progress(done, total)` counts bytes, and only if there is work."""
    name = cache.entry_name("tokens", _RULES, corpus._digest, tokenizer.fingerprint, *tokenizer.peculiarities)
    if entry := cache.fetch(name):
        return Tokens(entry)
    dtype = np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")
    starts = array("q")
    report = progress or (lambda done, total: None)

    def payload() -> Iterator[bytes]:
        count = 0
        for done, (ids, ends) in enumerate(_batches(corpus, tokenizer)):
            starts.extend(count + end for end in ends)
            count += len(ids)
            yield ids.astype(dtype).tobytes()
            report(min(done * BLOCK, corpus._bytes), corpus._bytes)
        yield bytes(-count * dtype.itemsize % 8)  # which aligns the starts
        yield np.asarray(starts, "<i8").tobytes()

    def describe() -> tuple[str, dict[str, Any]]:
        return name, {"dtype": dtype.str, "ids": starts[-1] + 1, "starts": len(starts)}

    return Tokens(cache.store(payload(), describe))


def encode_long(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """Return the ids of a text of any length. At once, the tokenizer would take hundreds of bytes for each."""
    return np.concatenate([np.array(tokenizer.encode(chunk), "<u4") for chunk in _chunks(text, tokenizer)])


def _batches(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yield the first id, then the ids of each block; each with the places of those that open documents."""
    yield np.array([tokenizer.start_id], "<u4"), [0]
    separator = list(dict.fromkeys([tokenizer.eos_id, tokenizer.start_id]))
    own_markers = OwnMarkers(tokenizer, [tokenizer.eos_id])
    held = ""  # the last chunk of a block, whose document goes on in the next
    held_opens = True  # whether it is the start of that document
    for parts in corpus._parts():
        parts[0] = held + parts[0]
        chunks: list[str] = []
        closing = set()
        for index, part in enumerate(parts):
            opens = held_opens or index > 0
            if opens:
                part = own_markers.without_start(part)
            if index < len(parts) - 1:
                part = own_markers.without_end(part)
            pieces = list(_chunks(part, tokenizer)) if len(part) > CHUNK else [part]
            chunks += pieces
            closing.add(len(chunks) - 1)
        held = chunks.pop()
        held_opens = opens and len(pieces) == 1
        ids: list[int] = []
        ends = []
        for index, encoded in enumerate(_encoded(chunks, tokenizer)):
            ids += encoded
            if index in closing:
                ids += separator
                ends.append(len(ids) - 1)
        yield np.array(ids, "<u4"), ends


def _encoded(chunks: list[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    for start in range(0, len(chunks), _GROUP):
        yield from tokenizer.encode_batch(chunks[start : start + _GROUP])


def _chunks(text: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield pieces whose ids join to those of the whole, even if the text goes on."""
    margin = 32 + max(map(len, tokenizer.added_tokens), default=0)

    def is_clean(cut: int) -> bool:
        """Try a cut, since added tokens hold breaks, and some tokenizers put a space before every text."""
        before = text[max(cut - margin, 0) : cut]
        after = text[cut : cut + margin]
        first, second, both = tokenizer.encode_batch([before, after, before + after])
        return first + second == both

    start = 0
    last = len(text) - margin
    while True:
        limit = start + LONGEST_WORD
        breaks = (found.start() for found in _BREAK.finditer(text, start + CHUNK, max(min(limit, last), 0)))
        cut = next(filter(is_clean, islice(breaks, 100)), None)
        if cut is None and limit + margin <= last:
            cut = next(filter(is_clean, range(limit, limit + margin)), limit)
        if cut is None:
            yield text[start:]
            return
        yield text[start:cut]
        start = cut

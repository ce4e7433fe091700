"""`read`, and the `Corpus` that it gives.

A source is read once, into a stream of clean documents that stays in memory if it is small and goes to the cache if
not. So a corpus does not change when its files do, and a generator can be gone through again.
"""

import codecs
import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from ..display import Card, MiB, Shown, counted, size
from ..errors import Error
from ..files import file_content
from . import cache
from .copying import MIN_WORDS, Copying, find_copies
from .decoding import unreadable
from .documents import END, Reader
from .notes import Notes, announce, excerpt, listed
from .sources import Files, find_files, in_memory, settled

BLOCK = MiB
IN_MEMORY = 16 * MiB
"""The most bytes of documents that a corpus keeps in memory."""


class Corpus(Shown):
    """Documents to train on. Iterating gives each as a string.

    `name` is a short word for it. `records` says whether the documents are separate records, and not one long text.
    """

    def __init__(self, name: str, stream: bytes | cache.Entry, facts: dict[str, Any]) -> None:
        self.name = name
        self.records: bool = facts["records"]
        self._stream, self._facts = stream, facts
        self._digest: str = facts["digest"]
        self._bytes: int = facts["bytes"]

    def __len__(self) -> int:
        return int(self._facts["documents"])

    def __iter__(self) -> Iterator[str]:
        held: list[str] = []
        for first, *others in self._parts():
            held.append(first)
            for part in others:
                yield "".join(held)
                held = [part]

    def copied(self, text: str, min_words: int = MIN_WORDS) -> Copying:
        """What of `text` stands here verbatim: runs of `min_words` words or more, and whole shorter records."""
        return find_copies(text, self._blocks(), min_words)

    def _blocks(self) -> Iterator[bytes]:
        stream = self._stream
        if isinstance(stream, cache.Entry):
            return stream.blocks(BLOCK)
        return (stream[start : start + BLOCK] for start in range(0, len(stream), BLOCK))

    def _parts(self) -> Iterator[list[str]]:
        """Each block as text, split where documents end. Its first part continues the last of the block before."""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        end = END.decode("utf-8", "surrogateescape")
        return (decoder.decode(block).split(end) for block in self._blocks())

    def _card(self) -> Card:
        facts = self._facts
        amount = counted(len(self), "record") if self.records else "one continuous text"
        rows = [("size", f"{amount}, {size(self._bytes - len(self))}")]
        rows += [("files", f"{facts['files']:,}")] if facts["files"] > 1 else []
        rows += [("column", listed(facts["columns"]))] if facts["columns"] else []
        rows += [("" if index else "starts", text) for index, text in enumerate(facts["preview"])]
        return Card(f"Corpus: {self.name}", rows, facts["notes"])


def read(
    source: Any, column: str | int | None = None, separator: str | None = None, encoding: str | None = None
) -> Corpus:
    """Read a file, folder, glob, DataFrame or iterable of strings. A string is always a path or a glob.

    `column` names the text in a table or in JSON records, if that is not obvious. `separator` splits text into
    records: "\\n" for one a line, "\\n---\\n" for several lines each. `encoding` overrides what is detected.
    Guesses and skips come as one `Notice` warning, and show when the corpus is displayed.
    """
    if isinstance(source, Corpus) and column is separator is encoding is None:
        return source
    if separator is not None and not (isinstance(separator, str) and separator):
        raise Error(f'The separator must be the text between records, such as "\\n" or "\\n---\\n", not {separator!r}.')
    if isinstance(column, bool) or not isinstance(column, str | int | None):
        raise Error(f"column takes the name or number of one column, not {column!r}. Join several in a DataFrame.")
    source, notes, reader = settled(source), Notes(), Reader(column, separator)
    if files := find_files(source, notes):
        key = _key(files, column, separator, str(encoding), notes.lines())
        if entry := cache.fetch(key):
            corpus = Corpus(files.name, entry, entry.facts)
        else:
            documents = (reader.file(file, len(files.paths) == 1) for file in files.open(encoding, notes))
            corpus = _gather(chain.from_iterable(documents), reader, notes, files, key)
    else:
        corpus = _gather(reader.items(in_memory(source), notes), reader, notes)
        corpus.name = source.name if isinstance(source, Corpus) else corpus.name
    if not len(corpus):
        problem = f"{files.label if files else 'The data'} is empty: it has no text to train on."
        raise Error(" ".join([problem, *notes.lines()]))
    announce(corpus._facts["notes"])
    return corpus


def _key(files: Files, *options: object) -> str:
    """The cache's name for these bytes, read in this way."""
    digests = {}
    for place, path in files.paths.items():
        digest = hashlib.sha256()
        try:
            for block in file_content(path):
                digest.update(block)
        except OSError as error:
            raise unreadable(place, error) from error
        digests[place] = digest.hexdigest()
    return cache.entry_name("text", digests, *options)


def _gather(stream: Iterable[bytes], reader: Reader, notes: Notes, files: Files | None = None, key: str = "") -> Corpus:
    """Go through the documents once, and keep them with what was learned on the way."""
    digest, counts, start = hashlib.sha256(), {"documents": 0, "bytes": 0}, bytearray()

    def blocks() -> Iterator[bytes]:
        for block in _joined(stream):
            digest.update(block)
            counts["documents"] += block.count(END)
            counts["bytes"] += len(block)
            yield block

    def describe() -> tuple[str, dict[str, Any]]:
        count = len(files.paths) if files else 0
        previews = [text.decode("utf-8", "ignore").strip("\n") for text in start[:8192].split(END)[:3]]
        facts = {
            **counts,
            "digest": digest.hexdigest(),
            "records": reader.records or counts["documents"] > 1,
            "files": count,
            "columns": list(reader.columns),
            "preview": [excerpt("\n".join(text.split("\n")[:4]), 200) for text in previews if text],
            "notes": notes.lines(),
        }
        return key or cache.entry_name("text", facts), facts

    name, rest = files.name if files else "text", blocks()
    for block in rest:
        start += block
        if len(start) > IN_MEMORY:
            entry = cache.store(chain([bytes(start)], rest), describe)
            return Corpus(name, entry, entry.facts)
    return Corpus(name, bytes(start), describe()[1])


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= BLOCK:
            yield bytes(block)
            block.clear()
    yield bytes(block)

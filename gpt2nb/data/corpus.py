"""`read`, and the `Corpus` that it gives.

A source is read once, into a stream of clean documents that stays in memory if it is small and goes to the cache if
not. So a corpus does not change when its files do, and a generator can be gone through again.
"""

import codecs
import hashlib
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from ..display import Card, MiB, Shown, counted, shortened, size
from ..errors import Error, stoppable
from ..tokenizer.files import END_OF_TEXT
from . import cache
from .copying import MIN_WORDS, Copying, find_copies
from .dialogues import read_messages
from .dialogues.transcripts import FIRST_LINES, people_in_export
from .notes import Notes, Preview, announce, example_rows, learned, listed, unknown_markers
from .read import columns, decoding
from .read.decoding import END
from .read.documents import DocumentReader
from .read.formats import DIALOGUE_FORMATS, TEXT_FORMATS
from .read.sources import Source, find

BLOCK = MiB
IN_MEMORY = 16 * MiB  # the most bytes of documents that a corpus keeps in memory

_RULES = 5  # part of a large file's name in the cache: it goes up whenever the same file would read differently


class Corpus(Shown):
    """Documents to train on. Iterating gives each as a string.

    `name` is a short word for it. `records` says whether the documents are separate records, and not one long text.
    """

    reading: Mapping[str, Any] = {}
    """The options with which `read` reads more data in the same way."""

    def __init__(self, name: str, stream: bytes | cache.Entry, facts: dict[str, Any]) -> None:
        self.name = name
        self.records: bool = facts["records"]
        self._stream = stream
        self._facts = facts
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
        """Find what of `text` stands here verbatim: runs of `min_words` words or more, and whole shorter records."""
        return find_copies(text, self._blocks, min_words, titled=self.records)

    def _blocks(self) -> Iterator[bytes]:
        stream = self._stream
        if isinstance(stream, cache.Entry):
            return stream.blocks(BLOCK)
        return (stream[start : start + BLOCK] for start in range(0, len(stream), BLOCK))

    def _parts(self) -> Iterator[list[str]]:
        """Yield each block as text, split where documents end. Its first part continues the block before."""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        end = END.decode("utf-8", "surrogateescape")
        return (decoder.decode(block).split(end) for block in self._blocks())

    def _examples(self, count: int, opening: str = END_OF_TEXT, ending: str = END_OF_TEXT) -> list[str]:
        *whole, start = next(self._parts())
        return [opening + learned(shortened(text + ending, 400)) for text in (whole or [start])[:count]]

    def _card(self) -> Card:
        amount = counted(len(self), "record") if self.records else "one continuous text"
        rows = [("size", f"{amount}, {size(self._bytes - len(self))}")]
        if self._facts["files"] > 1:
            rows.append(("files", f"{self._facts['files']:,}"))
        if self._facts["columns"]:
            rows.append(("column", listed(self._facts["columns"])))
        return Preview(f"Corpus: {self.name}", rows + example_rows(self._examples(2)), self._facts["notes"])


@stoppable()
def read(
    source: Any,
    column: str | int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    template: str | None = None,
    *,
    sheet: str | None = None,
    speaker: str | None = None,
) -> Corpus:
    """Read a file, folder, glob, DataFrame, dataset or iterable of strings. A string is always a path or a glob.

    `column` names the text in a table or in JSON records, if that is not obvious, and `template` builds it from
    several: "{title}: {lyrics}". `separator` splits text into records: "\\n" for one a line, "\\n---\\n" for several
    lines each. `encoding` overrides what is detected, and `sheet` names one of a workbook's sheets. `speaker` takes one
    person's messages from a chat export or a transcript. Guesses and skips come as one `Notice` warning.
    """
    if isinstance(source, Corpus) and column is separator is encoding is template is sheet is speaker is None:
        return source
    if separator is not None and not (isinstance(separator, str) and separator):
        raise Error(f'The separator must be the text between records, such as "\\n" or "\\n---\\n", not {separator!r}.')
    if isinstance(column, bool) or not isinstance(column, str | int | None):
        raise Error(f"column takes the name or number of one column, not {column!r}. Join several with template=.")
    if template is not None and not (isinstance(template, str) and columns.placeholders(template) and column is None):
        raise Error('template takes a text with columns in braces, such as "{title}: {body}", in place of column=.')
    if speaker is not None and not (column is separator is template is None):
        raise Error(
            "speaker= makes a record of each of that person's messages. Leave out column, separator and template."
        )
    if speaker is None:
        corpus = read_quietly(source, template or column, separator, encoding, sheet)
        hints = _unread_export(corpus)
    else:
        corpus = _messages_of(source, str(speaker), encoding, sheet)
        hints = []
    announce(corpus._facts["notes"] + hints + unknown_markers(corpus._blocks(), [END_OF_TEXT], corpus.name))
    options = {
        "column": column,
        "separator": separator,
        "encoding": encoding,
        "template": template,
        "sheet": sheet,
        "speaker": speaker,
    }
    corpus.reading = {name: value for name, value in options.items() if value is not None}
    return corpus


def python_manual() -> Corpus:
    """Return the prose of the manual that comes with Python: a text to try things on, with no file of your own."""
    from pydoc_data.topics import topics

    paragraphs = [" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")]
    prose = [each for each in dict.fromkeys(paragraphs) if each[:1].isupper() and each.endswith(".")]
    manual = read(["\n".join(prose)])
    manual.name = "python-manual"
    manual.records = False  # it is one continuous text
    return manual


def _messages_of(source: Any, speaker: str, encoding: str | None, sheet: str | None) -> Corpus:
    """Read one person's messages, a record each."""
    notes = Notes()
    found = find(source, DIALOGUE_FORMATS, notes)
    corpus = read_quietly(read_messages(found, speaker, encoding, sheet, notes))
    corpus.name = f"{found.name or 'messages'}-{speaker}"
    corpus._facts["notes"] = notes.lines()
    return corpus


def _unread_export(corpus: Corpus) -> list[str]:
    """Return a note if the text is a chat export, with the time and the sender before each message."""
    start = "\n".join(next(corpus._parts())).split("\n")[:FIRST_LINES]
    people = people_in_export(start)
    if len(people) < 2:
        return []
    return [
        f"{corpus.name} is a chat export, so its times and names would be learned too. To learn just what one person "
        f"wrote, name the speaker: {listed(people)}. Pass that as speaker=, or in a notebook as SPEAKER."
    ]


def read_quietly(
    source: Any,
    wanted: str | int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Corpus:
    """Read without checking the options or giving the notice. `wanted` is a column or a template."""
    notes = Notes()
    found = find(source, TEXT_FORMATS, notes)
    name = source.name if isinstance(source, Corpus) else found.name or "text"
    key = _cache_key(found, _RULES, wanted, separator, str(encoding), str(sheet), notes.lines()) if found.paths else ""
    if key and (entry := cache.fetch(key)):
        return Corpus(name, entry, entry.facts)

    reader = DocumentReader(found, wanted, separator, encoding, sheet)
    digest = hashlib.sha256()
    facts: dict[str, Any] = {"documents": 0, "bytes": 0, "files": len(found.paths)}

    def measured() -> Iterator[bytes]:
        for block in reader.stream(notes):
            digest.update(block)
            facts["documents"] += block.count(END)
            facts["bytes"] += len(block)
            yield block
        facts["digest"] = digest.hexdigest()
        facts["records"] = reader.found_records or facts["documents"] > 1
        facts["columns"] = list(reader.columns)
        facts["notes"] = notes.lines()

    start = bytearray()
    blocks = measured()
    for block in blocks:
        start += block
        if len(start) > IN_MEMORY:
            payload = chain([bytes(start)], blocks)
            return Corpus(name, cache.store(payload, lambda: (key or cache.entry_name("text", facts), facts)), facts)
    if not start:
        raise Error(" ".join([f"{found.label} is empty: it has no text to train on.", *notes.lines()]))
    return Corpus(name, bytes(start), facts)


def _cache_key(source: Source, *options: object) -> str:
    """Return the cache's name for these files' bytes, read with these options."""
    digests = {}
    for place, path in source.paths.items():
        digest = hashlib.sha256()
        for block in decoding.blocks(path, place):
            digest.update(block)
        digests[place] = digest.hexdigest()
    return cache.entry_name("text", digests, *options)

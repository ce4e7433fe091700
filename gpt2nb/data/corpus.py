"""`read`, and the `Corpus` that it gives.

A source is read once, into a stream of clean documents that stays in memory if it is small and goes to the cache if
not. So a corpus does not change when its files do, and a generator can be gone through again.
"""

import codecs
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ..display import Card, MiB, Shown, counted, size
from ..errors import Error
from ..tokenizer_files import END_OF_TEXT
from . import cache, decoding, fields
from .copying import MIN_WORDS, Copying, find_copies
from .decoding import END, cleaned, utf8
from .fields import Row, Template, as_number, as_text, flattened, plain, trimmed
from .formats import FORMATS, Part, Wanted, parts
from .notes import Notes, Preview, announce, example_rows, excerpt, learned, listed, unknown_markers
from .sources import Source, find
from .tables import Headings

_RULES = 3
"""Part of a large file's name in the cache. It goes up whenever the same file would read as other documents."""

_WEIGHTS = ("weight", "sampleweight", "lossweight")
_REMEDY = "To train on it, pass template=, with its name in braces"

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
        return find_copies(text, self._blocks, min_words, titled=self.records)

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

    def _examples(self, count: int, opening: str = END_OF_TEXT, ending: str = END_OF_TEXT) -> list[str]:
        *whole, start = next(self._parts())
        return [opening + learned(excerpt(text + ending, 400)) for text in (whole or [start])[:count]]

    def _card(self) -> Card:
        facts = self._facts
        amount = counted(len(self), "record") if self.records else "one continuous text"
        rows = [("size", f"{amount}, {size(self._bytes - len(self))}")]
        rows += [("files", f"{facts['files']:,}")] if facts["files"] > 1 else []
        rows += [("column", listed(facts["columns"]))] if facts["columns"] else []
        return Preview(f"Corpus: {self.name}", rows + example_rows(self._examples(2)), facts["notes"])


def read(
    source: Any,
    column: str | int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    template: str | None = None,
) -> Corpus:
    """Read a file, folder, glob, DataFrame, dataset or iterable of strings. A string is always a path or a glob.

    `column` names the text in a table or in JSON records, if that is not obvious, and `template` builds it from
    several: "{title}: {lyrics}". `separator` splits text into records: "\\n" for one a line, "\\n---\\n" for several
    lines each. `encoding` overrides what is detected. Guesses and skips come as one `Notice` warning.
    """
    if isinstance(source, Corpus) and column is separator is encoding is template is None:
        return source
    if separator is not None and not (isinstance(separator, str) and separator):
        raise Error(f'The separator must be the text between records, such as "\\n" or "\\n---\\n", not {separator!r}.')
    if isinstance(column, bool) or not isinstance(column, str | int | None):
        raise Error(f"column takes the name or number of one column, not {column!r}. Join several with template=.")
    if template is not None and not (isinstance(template, str) and fields.placeholders(template) and column is None):
        raise Error('template takes a text with columns in braces, such as "{title}: {body}", in place of column=.')
    corpus = read_quietly(source, template or column, separator, encoding)
    announce(corpus._facts["notes"] + unknown_markers(corpus._blocks(), [END_OF_TEXT], corpus.name))
    return corpus


def read_quietly(
    source: Any, wanted: str | int | None = None, separator: str | None = None, encoding: str | None = None
) -> Corpus:
    """`read`, without its checks and its notice. `wanted` is a column or a template."""
    notes, reader = Notes(), _Reader(wanted, separator)
    found = find(source, FORMATS, notes)
    name = source.name if isinstance(source, Corpus) else found.name or "text"
    key = _key(found, _RULES, wanted, separator, str(encoding), notes.lines()) if found.paths else ""
    if key and (entry := cache.fetch(key)):
        return Corpus(name, entry, entry.facts)
    sought = Wanted(Headings(fields.HEADER_NAMES, [] if wanted is None else [wanted]), reader.is_record, encoding)
    documents = (reader.documents(part, len(found.paths)) for part in parts(found, sought, notes))
    corpus = _gather(chain.from_iterable(documents), name, reader, notes, len(found.paths), key)
    if not len(corpus):
        raise Error(" ".join([f"{found.label} is empty: it has no text to train on.", *notes.lines()]))
    return corpus


@dataclass
class _Reader:
    """The options of one reading, and what it has found: whether there were records, and in which columns."""

    wanted: str | int | None
    separator: str | None
    records: bool = False
    columns: tuple[str, ...] = ()

    def documents(self, part: Part, files: int) -> Iterator[bytes]:
        """Yield UTF-8, with `END` after each document. Bare strings that come from no file are taken as given."""
        notes, first = part.notes, part.head.lstrip().partition("\n")[0].strip()
        if part.text and (plain(first) in fields.HEADER_NAMES or re.fullmatch(r"[a-z]+(_[a-z]+)+", first)):
            remedy = f". If that names a column, pass column={first!r}" if files == 1 else ""
            notes.add(f"trains on its first line, {first!r}{remedy}")
        if part.text and self.separator is None:
            yield from (utf8(piece, notes) for piece in part.text)
            yield END
            return
        self.records = True
        texts = self._texts(iter(part.rows), notes, as_given=not files)
        if self.separator is not None:
            groups = [part.text] if part.text else ([cleaned(text, notes)] for text in texts)
            texts = (record for pieces in groups for record in _split(pieces, self.separator, notes))
        yield from (utf8(text, notes) + END for text in texts)

    def is_record(self, value: Mapping[Any, Any]) -> bool:
        flat = flattened(value)
        if found := [key for name in fields.named_in(self.wanted) for key in fields.matching(list(flat), name)]:
            return isinstance(flat[found[0]], str)
        texts = [text for key, text in flat.items() if plain(key) in fields.TEXT_NAMES and isinstance(text, str)]
        wordy = any(text.count(" ") > 1 for text in texts)  # unlike {"message": "OK", "data": [...]}
        return wordy or isinstance(flat.get("text"), str) or "messages" in flat or "utterances" in flat

    def _texts(self, items: Iterator[Any], notes: Notes, as_given: bool) -> Iterator[str]:
        items = fields.unnested(items, fields.named_in(self.wanted), notes)
        template, done = None, 0
        while batch := list(islice(items, fields.SAMPLE_ROWS)):
            if template is None and (rows := [item for item in batch if isinstance(item, Mapping) and item]):
                template = self._template([flattened(row) for row in rows], notes)
            column = template.column if template else None
            if all(type(item) is dict and type(item.get(column)) is str for item in batch):  # the usual, fast case
                fields.leave_out(batch, notes, _REMEDY, used=[column])
                texts = [trimmed(cleaned(item[column], notes)) for item in batch]
            else:
                texts = [_text(item, template, done + at, notes, as_given) for at, item in enumerate(batch, 1)]
            if weight := Row(batch[0]).key(_WEIGHTS):
                texts = [text for text, item in zip(texts, batch) if as_number(Row(item).get(weight), 1) != 0]
                notes.add("skipped {} with a weight of 0", "record", len(batch) - len(texts))
            lengths = list(map(len, texts))
            if max(lengths, default=0) > decoding.RECORD_LIMIT and not as_given:
                raise decoding.too_long(f"Record {done + lengths.index(max(lengths)) + 1:,} of {notes.place}")
            filled = list(filter(str.strip, texts))
            notes.add("skipped {} without text", "record", len(texts) - len(filled))
            yield from filled
            done += len(batch)
        if done and template is None and self.wanted is not None:
            notes.add(f"has no columns, so naming {self.wanted!r} had no effect")

    def _template(self, rows: list[dict[str, Any]], notes: Notes) -> Template:
        wanted = fields.text_column(rows, notes) if self.wanted is None else self.wanted
        if wanted is None:
            columns = dict.fromkeys(key for row in rows for key, cell in row.items() if fields.is_cell(cell))
            choice = f" Pass column= with one of {listed(columns)}, or join several with template=." if columns else ""
            raise Error(
                f"Cannot tell which column of {notes.place} holds the text.{choice} "
                "If the rows are conversations or instructions, use read_dialogues."
            )
        template = Template(wanted, rows, notes.place)
        self.columns = tuple(dict.fromkeys([*self.columns, *template.columns.values()]))
        return template


def _text(item: Any, template: Template | None, number: int, notes: Notes, as_given: bool) -> str:
    """Return the text of any one record."""
    if as_given and isinstance(item, str):
        return item
    where = f"Record {number:,} of {notes.place}"
    if template and isinstance(item, Mapping) and item:
        row = flattened(item)
        item = template.fill(row, where)
        fields.leave_out([row], notes, _REMEDY, used=template.keys_in(row))
    return trimmed(cleaned(as_text(item, where), notes))


def _split(pieces: Iterable[str], separator: str, notes: Notes) -> Iterator[str]:
    """The records between separators. Spaces at the end of a line cannot be seen, so they count for nothing."""
    mark = _without_trailing_spaces(separator.replace("\r\n", "\n").replace("\r", "\n"))
    # A separator that is a line of its own may be the first or last line, or share a line end with the next one.
    own_line = mark.strip() and mark[0] == mark[-1] == "\n"
    pattern = re.compile(re.escape(mark[:-1]) + "(?=\n)" if own_line else re.escape(mark))
    held, records, blanks, found = "\n", 0, 0, False
    for piece in chain(pieces, ["\n", None]):
        texts = [held] if piece is None else pattern.split(_without_trailing_spaces(held + piece))
        if max(map(len, texts)) > decoding.RECORD_LIMIT + 1:
            raise decoding.too_long(f"A record of {notes.place}, split at {separator!r},")
        found = found or len(texts) > 1
        held = "" if piece is None else texts.pop()
        for text in texts:
            if record := trimmed(text):
                if blanks and records:
                    notes.add("skipped {}", "blank record", blanks)
                records, blanks = records + 1, 0
                yield record
            else:
                blanks += 1
    if not found:
        notes.add("kept {} whole", "text", detail=f", since the separator {separator!r} does not occur in it")


def _without_trailing_spaces(text: str) -> str:
    if " \n" not in text and "\t\n" not in text:
        return text
    *lines, last = text.split("\n")
    return "\n".join([*(line.rstrip(" \t") for line in lines), last])


def _key(source: Source, *options: object) -> str:
    """The cache's name for these bytes, read in this way."""
    digests = {}
    for place, path in source.paths.items():
        digest = hashlib.sha256()
        for block in decoding.blocks(path, place):
            digest.update(block)
        digests[place] = digest.hexdigest()
    return cache.entry_name("text", digests, *options)


def _gather(stream: Iterable[bytes], name: str, reader: _Reader, notes: Notes, files: int, key: str) -> Corpus:
    """Go through the documents once, and keep them with what was learned on the way."""
    digest, counts, start = hashlib.sha256(), {"documents": 0, "bytes": 0}, bytearray()

    def blocks() -> Iterator[bytes]:
        for block in _joined(stream):
            digest.update(block)
            counts["documents"] += block.count(END)
            counts["bytes"] += len(block)
            yield block

    def describe() -> tuple[str, dict[str, Any]]:
        facts = {
            **counts,
            "digest": digest.hexdigest(),
            "records": reader.records or counts["documents"] > 1,
            "files": files,
            "columns": list(reader.columns),
            "notes": notes.lines(),
        }
        return key or cache.entry_name("text", facts), facts

    rest = blocks()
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

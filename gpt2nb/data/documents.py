"""From files and objects to one stream of documents: UTF-8, with the byte `END` after each."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from numbers import Number
from typing import Any

from ..errors import Error
from . import decoding
from .columns import HEADER_NAMES, TEXT_NAMES, flattened, matching, plain, text_column
from .decoding import cleaned, utf8
from .jsonfiles import json_values, unwrapped
from .notes import Notes
from .sources import Opened
from .tables import table_rows

END = b"\xff"
"""No UTF-8 text holds this byte."""

_SAMPLE_ROWS = 200


@dataclass
class Reader:
    """The options of one reading, and what it has found: whether there were records, and in which columns."""

    column: str | int | None
    separator: str | None
    records: bool = False
    columns: tuple[str, ...] = ()

    def file(self, file: Opened, alone: bool) -> Iterator[bytes]:
        """A column makes a table of a text file that was given `alone`, and does not concern one in a folder."""
        notes = file.notes
        if file.format == "json":
            yield from self.items(json_values(file.pieces, notes), notes, as_given=False)
        elif file.format == "table" or (self.column is not None and alone):
            names = HEADER_NAMES | {plain(self.column)} if isinstance(self.column, str) else HEADER_NAMES
            yield from self._records(self._texts(table_rows(file.pieces, names, notes), notes, False), notes)
        elif self.separator is not None:
            self.records = True
            yield from (utf8(record, notes) + END for record in _split(file.pieces, self.separator, notes))
        else:
            yield from (utf8(piece, notes) for piece in file.pieces)
            yield END

    def items(self, items: Iterable[Any], notes: Notes, as_given: bool = True) -> Iterator[bytes]:
        """Strings or mappings. Bare strings that the caller holds in memory are taken `as_given`."""
        return self._records(self._texts(unwrapped(items, self._is_record, notes), notes, as_given), notes)

    def _is_record(self, value: Mapping[Any, Any]) -> bool:
        flat = flattened(value)
        if self.column is not None and (found := matching(list(flat), self.column)):
            return isinstance(flat[found[0]], str)
        texts = [text for key, text in flat.items() if plain(key) in TEXT_NAMES and isinstance(text, str)]
        wordy = any(text.count(" ") > 1 for text in texts)  # unlike {"message": "OK", "data": [...]}
        return wordy or isinstance(flat.get("text"), str) or "messages" in flat or "utterances" in flat

    def _records(self, texts: Iterable[str], notes: Notes) -> Iterator[bytes]:
        self.records = True
        for text in texts:
            if not text.strip():
                notes.add("skipped {} without text", "record")
            elif self.separator is None:
                yield utf8(text, notes) + END
            else:
                yield from (utf8(part, notes) + END for part in _split([cleaned(text, notes)], self.separator, notes))

    def _texts(self, items: Iterator[Any], notes: Notes, as_given: bool) -> Iterator[str]:
        sample = list(islice(items, _SAMPLE_ROWS))
        rows = [flattened(item) for item in sample if isinstance(item, Mapping) and item]
        column = text_column(rows, self.column, notes) if rows else None
        if column is not None and column not in self.columns:
            self.columns += (column,)
        if column is None and self.column is not None and sample:
            notes.add(f"has no columns, so column={self.column!r} had no effect")
        for number, item in enumerate(chain(sample, items), 1):
            if as_given and isinstance(item, str):
                yield item
                continue
            if isinstance(item, dict | Mapping) and item:  # the check for dict is much the faster
                column = column or text_column([flattened(item)], self.column, notes)
                item = item[column] if column in item else _cell(flattened(item), column)
                if isinstance(item, list | tuple) and all(isinstance(line, str) for line in item):
                    item = "\n".join(item)
            text = item if isinstance(item, str) else as_text(item, f"Record {number:,} of {notes.place}")
            if len(text) > decoding.RECORD_LIMIT and not as_given:
                raise decoding.too_long(f"Record {number:,} of {notes.place}")
            yield trimmed(cleaned(text, notes))


def as_text(value: Any, where: str) -> str:
    """A cell's text. A gap has none, and a number is the text that a spreadsheet took for one."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value) or (isinstance(value, Mapping) and not value):
        return ""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, bytes):
        remedy = "Decode it first, or pass the file's path."
    elif isinstance(value, os.PathLike):
        remedy = "To read files, pass a list of nothing but Path objects."
    else:
        remedy = "Pass strings, or rows with a text column; for conversations, use read_dialogues."
    raise Error(f"{where} is of type {type(value).__name__}, not text. {remedy}")


def trimmed(text: str) -> str:
    """A record without the white space around it. One of several lines keeps the indentation of its first."""
    body = text.strip()
    if "\n" not in body:
        return body
    return text[: len(text) - len(text.lstrip())].rpartition("\n")[2] + body


def _cell(row: dict[str, Any], column: str) -> Any:
    found = matching(list(row), column)
    return row[found[0]] if found else None


def _split(pieces: Iterable[str], separator: str, notes: Notes) -> Iterator[str]:
    """The records between separators. Spaces at the end of a line cannot be seen, so they count for nothing."""
    mark = _without_trailing_spaces(separator.replace("\r\n", "\n").replace("\r", "\n"))
    # A separator that is a line of its own may be the first or last line, or share a line end with the next one.
    own_line = mark.strip() and mark[0] == mark[-1] == "\n"
    pattern = re.compile(re.escape(mark[:-1]) + "(?=\n)" if own_line else re.escape(mark))
    held, records, blanks, found = "\n", 0, 0, False
    for piece in chain(pieces, ["\n", None]):
        parts = [held] if piece is None else pattern.split(_without_trailing_spaces(held + piece))
        if max(map(len, parts)) > decoding.RECORD_LIMIT + 1:
            raise decoding.too_long(f"A record of {notes.place}, split at {separator!r},")
        found = found or len(parts) > 1
        held = "" if piece is None else parts.pop()
        for part in parts:
            if record := trimmed(part):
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

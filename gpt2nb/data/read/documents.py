"""The documents of a source: each file's running text, the records between its separators, or a column of its rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from ...errors import Error
from ..notes import Notes, listed
from . import columns, decoding
from .columns import Template, as_text, flattened, is_mapping, plain, trimmed
from .decoding import END, cleaned, utf8
from .formats import Part, Wanted, parts
from .sources import Source
from .tables import Headings


@dataclass
class DocumentReader:
    """The options of one reading, and what it has found."""

    source: Source
    wanted: str | int | None  # a column or a template
    separator: str | None
    encoding: str | None
    sheet: str | None
    found_records: bool = False
    columns: dict[str, None] = field(default_factory=dict)

    def stream(self, notes: Notes) -> Iterator[bytes]:
        """Yield UTF-8, with `END` after each document."""
        headings = Headings(columns.HEADER_NAMES, [] if self.wanted is None else [self.wanted])
        for part in parts(self.source, Wanted(headings, self._is_record, self.encoding, self.sheet), notes):
            if part.text:
                self._check_first_line(part)
            if part.text and self.separator is None:
                yield from (utf8(piece, part.notes) for piece in part.text)
                yield END
                continue
            self.found_records = True
            records = self._texts(part.rows, part.notes)
            if self.separator is not None:
                texts = [part.text] if part.text else ([cleaned(record, part.notes)] for record in records)
                records = chain.from_iterable(_split(pieces, self.separator, part.notes) for pieces in texts)
            block = bytearray()
            for record in records:
                block += utf8(record, part.notes) + END
                if len(block) >= decoding.PIECE:
                    yield bytes(block)
                    block.clear()
            yield bytes(block)

    def _check_first_line(self, part: Part) -> None:
        first = part.head.lstrip().partition("\n")[0].strip()
        if plain(first) in columns.HEADER_NAMES or re.fullmatch(r"[a-z]+(_[a-z]+)+", first):
            remedy = f". If that names a column, pass column={first!r}" if len(self.source.paths) == 1 else ""
            part.notes.add(f"trains on its first line, {first!r}{remedy}")

    def _is_record(self, value: Mapping[Any, Any]) -> bool:
        """Tell a lone record from a wrapper such as {"message": "OK", "data": [...]}."""
        flat = flattened(value)
        texts = [text for key, text in flat.items() if plain(key) in columns.TEXT_NAMES and isinstance(text, str)]
        is_wordy = any(text.count(" ") > 1 for text in texts)
        return is_wordy or isinstance(flat.get("text"), str) or "messages" in flat or "utterances" in flat

    def _texts(self, items: Iterable[Any], notes: Notes) -> Iterator[str]:
        """Yield the text of each record that has some."""
        items = columns.unnested(items, [self.wanted], notes)
        template = None
        done = 0
        while batch := list(islice(items, columns.SAMPLE_ROWS)):
            template = template or self._template(batch, notes)
            column = template.column if template else None
            is_plain = all(type(item) is dict and type(item.get(column)) is str for item in batch)
            if template and is_plain:  # the usual, fast case
                columns.leave_out(batch, notes, _remedy(template), used=[column])
                texts = [trimmed(cleaned(item[column], notes)) for item in batch]
            else:
                texts = [self._text(item, template, number, notes) for number, item in enumerate(batch, done + 1)]
            filled = list(filter(str.strip, texts))
            notes.add("skipped {} without text", "record", len(texts) - len(filled))
            yield from filled
            done += len(batch)
        if done and template is None and self.wanted is not None:
            notes.add(f"has no columns, so naming {self.wanted!r} had no effect")

    def _template(self, batch: list[Any], notes: Notes) -> Template | None:
        """Decide what to take from each row, or return None if there are no rows with columns."""
        rows = [flattened(item) for item in batch if is_mapping(item) and item]
        if not rows:
            return None
        wanted = columns.text_column(rows, notes) if self.wanted is None else self.wanted
        if wanted is None:
            names = dict.fromkeys(key for row in rows for key, cell in row.items() if columns.is_cell(cell))
            choice = f" Pass column= with one of {listed(names)}, or join several with template=." if names else ""
            raise Error(
                f"Cannot tell which column of {notes.place} holds the text.{choice} "
                "If the rows are conversations or instructions, use read_dialogues."
            )
        template = Template(wanted, rows, notes.place)
        self.columns |= dict.fromkeys(template.columns.values())
        return template

    def _text(self, item: Any, template: Template | None, number: int, notes: Notes) -> str:
        """Return the text of any one record. A string that comes from no file is taken as given."""
        if isinstance(item, str) and not self.source.paths:
            return item
        where = f"Record {number:,} of {notes.place}"
        if template and is_mapping(item) and item:
            row = flattened(item)
            item = template.fill(row, where)
            columns.leave_out([row], notes, _remedy(template), used=template.keys_in(row))
        return trimmed(cleaned(as_text(item, where), notes))


def _remedy(template: Template) -> str:
    """Return the calls that would use a field that is left out: in the text, or as the answer to it."""
    text = template.as_text()
    longer = text + "\n{}"
    return f"To use one, pass template={longer!r}, or call read_dialogues with prompt={text!r}, response='{{}}'"


def _split(pieces: Iterable[str], separator: str, notes: Notes) -> Iterator[str]:
    """Yield the records between separators, and count the blank ones."""
    blanks = None  # since the last record. Those before the first and after the last are only margins
    for text in _between(pieces, separator, notes):
        if record := trimmed(text):
            notes.add("skipped {}", "blank record", blanks or 0)
            blanks = 0
            yield record
        elif blanks is not None:
            blanks += 1


def _between(pieces: Iterable[str], separator: str, notes: Notes) -> Iterator[str]:
    """Yield the texts between separators. Spaces at the end of a line cannot be seen, so they count for nothing."""
    mark = _without_trailing_spaces(separator.replace("\r\n", "\n").replace("\r", "\n"))
    # A separator that is a line of its own may be the first or last line, or share a line end with the next one.
    is_a_line = mark.strip() and mark.startswith("\n") and mark.endswith("\n")
    pattern = re.compile(re.escape(mark[:-1]) + "(?=\n)" if is_a_line else re.escape(mark))
    unfinished = "\n"
    occurs = False
    for piece in chain(pieces, ["\n"]):
        *whole, unfinished = pattern.split(_without_trailing_spaces(unfinished + piece))
        if len(unfinished) > decoding.RECORD_LIMIT:
            raise decoding.too_long(f"A record of {notes.place}, split at {separator!r},", decoding.RECORD_LIMIT)
        occurs = occurs or bool(whole)
        yield from whole
    yield unfinished
    if not occurs:
        notes.add("kept {} whole", "text", detail=f", since the separator {separator!r} does not occur in it")


def _without_trailing_spaces(text: str) -> str:
    if " \n" not in text and "\t\n" not in text:
        return text
    *lines, last = text.split("\n")
    return "\n".join([*(line.rstrip(" \t") for line in lines), last])

"""From a source to its parts: each file as running text or as rows. Text and dialogues both start here."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ...display import shortened
from ...errors import Error
from ..notes import Notes
from . import arrow, decoding, prose
from .columns import named_in
from .decoding import File, NotData
from .json_records import is_json, json_values, named_records, records_inside
from .sources import Formats, Source, suffix
from .tables import Headings, table_rows
from .workbooks import sheet_as_csv
from .yaml_records import yaml_values

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ""), "text"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".srt", ".vtt"), "subtitles"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    **dict.fromkeys((".html", ".htm"), "html"),
    ".docx": "word",
    ".pdf": "pdf",
}
# Beside files of other formats, YAML is taken for settings, and a document for an attachment to a chat.
TEXT_FORMATS = Formats(FORMATS, side_files=("yaml",))
DIALOGUE_FORMATS = Formats(FORMATS, side_files=("yaml", "workbook", "html", "word", "pdf"))

_ASSIGNMENT = re.compile(r'\s*[\w$. ]{1,200}=\s*[{[]\s*[{["]')
_TIME = r"[ \t]*(?:\d+:)?\d+:\d\d[,.]\d+[ \t]*"
_CUE_NAME = r"[ \t]*\d+[ \t]*\n|(?<!.\n)\d+\s*\n|(?<=\n\n).+\n"
_CUE = re.compile(rf"^(?:{_CUE_NAME})?{_TIME}-->{_TIME}.*$", re.MULTILINE)  # what stands above a subtitle
_STYLE = re.compile(r"</?(?:[biuvc]|font)\b[^<>\n]*>|<[\d:.]+>|\{\\[^{}\n]*\}|\n\n(?:NOTE|STYLE)\b(?:.|\n(?!\n))*")


@dataclass(frozen=True)
class Wanted:
    """What a reader looks for."""

    headings: Headings
    is_record: Callable[[Mapping[Any, Any]], bool]  # whether a lone mapping is one record, and no wrapper around many
    encoding: str | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Part:
    """One file, or the data in memory: running `text` in pieces, or else `rows`. `head` is a file's start."""

    notes: Notes
    head: str = ""
    text: Iterator[str] | None = None
    rows: Iterable[Any] = ()


def parts(source: Source, wanted: Wanted, notes: Notes) -> Iterator[Part]:
    """Open each file of a source in turn."""
    if wanted.sheet is not None and "workbook" not in (FORMATS.get(suffix(path)) for path in source.paths.values()):
        raise Error(f"sheet= names a sheet of an Excel workbook, and {source.label} is none. Leave it out.")
    if not source.paths:
        yield Part(notes, rows=_records(source.items, wanted, notes))
    for place, path in source.paths.items():
        if part := open_part(path, wanted, notes.at(place), alone=len(source.paths) == 1):
            yield part


def open_part(path: File, wanted: Wanted, notes: Notes, alone: bool) -> Part | None:
    """Start reading a file, or return None if it is empty or, among others, is not text."""
    named = FORMATS.get(suffix(path), "text")
    if named in ("parquet", "arrow"):
        return Part(notes, rows=arrow.file_rows(path, named, notes.place))
    try:
        pieces = _text_pieces(path, named, wanted, notes)
        head = "".join(islice(pieces, 2))
    except NotData as error:
        if alone:
            raise
        if named in ("workbook", "pdf"):
            notes.add(f"skipped: {str(error).removeprefix(notes.place).strip(' .')}")
        else:
            notes.add("skipped, not being text")
        return None
    if not head.strip():
        head += next(filter(str.strip, pieces), "")
    if not head.strip():
        notes.add("skipped, being empty", count=not alone)
        return None
    text = chain([head], pieces)
    if named == "workbook":
        return Part(notes, head, rows=table_rows(head, text, wanted.headings, notes, delimiters=","))
    if named == "yaml":
        return Part(notes, head, rows=_records(yaml_values(text, notes.place), wanted, notes))
    kind = _format(path, head, wanted, notes)
    if kind == "json":
        return Part(notes, head, rows=_records(json_values(text, notes.place), wanted, notes))
    if kind == "subtitles":
        return Part(notes, head, rows=_subtitles(text, notes))
    if kind == "table" or (wanted.headings.asked and alone):  # naming columns makes a table of a text file
        return Part(notes, head, rows=table_rows(head, text, wanted.headings, notes))
    return Part(notes, head, text)


def _text_pieces(path: File, named: str, wanted: Wanted, notes: Notes) -> Iterator[str]:
    """Return a file's text in pieces. That of a document is what its library finds, and that of a workbook is CSV."""
    if named == "workbook":
        text = sheet_as_csv(path, wanted.sheet, wanted.headings, notes)
    elif named == "word":
        text = prose.word_text(path, notes)
    elif named == "pdf":
        text = prose.pdf_text(path, notes)
    elif named == "html":
        text = prose.html_text(decoding.text_pieces(path, wanted.encoding, notes), notes)
    else:
        return decoding.text_pieces(path, wanted.encoding, notes)
    return decoding.pieces_of(io.StringIO(text, newline=None), notes)


def _format(path: File, head: str, wanted: Wanted, notes: Notes) -> str:
    """Return the format that the suffix names, unless the first lines plainly say otherwise."""
    named = FORMATS.get(suffix(path), "text")
    top = [line for line in head.strip().split("\n", 20)[:20] if line]
    if named != "json" and re.match(r'\[?\s*[{[]\s*"', top[0]) and is_json(top[0]):
        notes.add("read as JSON, which its first line is")
        return "json"
    if named in ("table", "json", "subtitles"):
        return named
    if suffix(path) in (".js", ".txt") and _ASSIGNMENT.match(head):
        if is_json(head, is_cut=len(head) > decoding.PIECE):
            return "json"
        notes.add("read as plain text, since what follows its first = is not just valid JSON")
    if _CUE.match(head.lstrip()) or head.startswith("WEBVTT"):
        return "subtitles"
    has_pairs = wanted.headings.pairs and all(line.count("\t") == 1 and ":\t" not in line for line in top)
    has_header = "\t" in top[0] and {"text", "response"} & set(top[0].lower().split("\t"))
    if has_pairs or has_header:
        notes.add("read as a table, since its first line has tabs")  # Excel's "Unicode Text"
        return "table"
    return "text"


def _records(values: Iterable[Any], wanted: Wanted, notes: Notes) -> Iterator[Any]:
    """Yield the values or, if they are one mapping that is no record, the records inside that."""
    values = iter(values)
    start = list(islice(values, 2))
    if len(start) != 1 or not isinstance(start[0], Mapping):
        yield from chain(start, values)
    elif (records := named_records(start[0], named_in(*wanted.headings.asked), notes)) is not None:
        yield from records
    elif wanted.is_record(start[0]):
        yield start[0]
    else:
        yield from records_inside(start[0], notes)


def _subtitles(pieces: Iterator[str], notes: Notes) -> list[str]:
    text = "\n".join(line.rstrip() for line in decoding.lines(pieces, notes.place))
    before, *subtitles = _CUE.split(_STYLE.sub("", text))
    notes.add("removed the numbers, times and styles of {}", "subtitle", len(subtitles))
    if before.strip():
        notes.add(f"skipped {shortened(before.strip())!r}, which has no times above it")
    return subtitles

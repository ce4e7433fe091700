"""From a source to its parts: each file as running text or as rows. Text and dialogues both start here."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ...display import MiB, shortened
from ...errors import Error
from ..notes import Notes
from . import decoding
from .columns import named_in
from .decoding import File, NotData
from .json_records import is_json, json_values, named_records, records_inside
from .sources import Source, suffix
from .tables import Headings, table_rows

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ""), "text"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".srt", ".vtt"), "subtitles"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}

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


@dataclass(frozen=True)
class Part:
    """One file, or the data in memory: running `text` in pieces, or else `rows`. `head` is a file's start."""

    notes: Notes
    head: str = ""
    text: Iterator[str] | None = None
    rows: Iterable[Any] = ()


def parts(source: Source, wanted: Wanted, notes: Notes) -> Iterator[Part]:
    """Open each file of a source in turn."""
    if not source.paths:
        yield Part(notes, rows=_records(source.items, wanted, notes))
    for place, path in source.paths.items():
        if part := open_part(path, wanted, notes.at(place), alone=len(source.paths) == 1):
            yield part


def open_part(path: File, wanted: Wanted, notes: Notes, alone: bool) -> Part | None:
    """Start reading a file, or return None if it is empty or, among others, is not text."""
    if FORMATS.get(suffix(path)) == "parquet":
        return Part(notes, rows=_parquet(path, notes))
    pieces = decoding.text_pieces(path, wanted.encoding, notes)
    try:
        head = "".join(islice(pieces, 2))
    except NotData:
        if alone:
            raise
        notes.add("skipped, not being text")
        return None
    if not head.strip():
        head += next(filter(str.strip, pieces), "")
    if not head.strip():
        notes.add("skipped, being empty", count=not alone)
        return None
    text = chain([head], pieces)
    kind = _format(path, head, wanted, notes)
    if kind == "json":
        return Part(notes, head, rows=_records(json_values(text, notes.place), wanted, notes))
    if kind == "subtitles":
        return Part(notes, head, rows=_subtitles(text, notes))
    if kind == "table" or (wanted.headings.asked and alone):  # naming columns makes a table of a text file
        return Part(notes, head, rows=table_rows(head, text, wanted.headings, notes))
    return Part(notes, head, text)


def _format(path: File, head: str, wanted: Wanted, notes: Notes) -> str:
    """Return the format that the suffix names, unless the first lines plainly say otherwise."""
    named = FORMATS.get(suffix(path), "text")
    top = [line for line in head.strip().split("\n", 20)[:20] if line]
    if named != "json" and re.match(r'\[?\s*[{[]\s*"', top[0]) and is_json(top[0]):
        notes.add("read as JSON, which its first line is")
        return "json"
    if named != "text":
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


def _parquet(path: File, notes: Notes) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError:
        raise Error(f"Reading {notes.place} needs pyarrow. Run `pip install pyarrow`, and then this again.") from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=MiB, pre_buffer=False)
            for batch in table.iter_batches(256, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise Error(f"{notes.place} is no Parquet file, or is damaged ({error}). Copy or download it again.") from error

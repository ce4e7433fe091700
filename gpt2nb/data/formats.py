"""From a source to its parts: each file as running text or as rows. Text and dialogues both start here."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ..display import MiB
from ..errors import Error
from . import decoding
from .decoding import File, NotData
from .fields import Numeral
from .notes import Notes, excerpt, listed
from .sources import Source, suffix
from .tables import Headings, table_rows

WRAPPER_LIMIT = 256 * MiB
"""The most characters in an object that is the whole file, such as {"train": [...]}. It is parsed in one go."""

_DECODER = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, parse_constant=lambda _: None)
_FILLER = re.compile(r"(?:[\s,;]+|(?://|```)[^\n]*)+")  # what people leave between records
_ASSIGNMENT = re.compile(r'\s*(?:(?:export )?(?:var|let|const) )?[\w$.]+\s*=\s*(?=[{[]\s*[{["])')
_TIME = r"[ \t]*(?:\d+:)?\d+:\d\d[,.]\d+[ \t]*"
_CUE_NAME = r"[ \t]*\d+[ \t]*\n|(?<!.\n)\d+\s*\n|(?<=\n\n).+\n"
_CUE = re.compile(rf"^(?:{_CUE_NAME})?{_TIME}-->{_TIME}.*$", re.MULTILINE)
_STYLE = re.compile(r"</?(?:[biuvc]|font)\b[^<>\n]*>|<[\d:.]+>|\{\\[^{}\n]*\}|\n\n(?:NOTE|STYLE)\b(?:.|\n(?!\n))*")


@dataclass(frozen=True)
class Wanted:
    """What a reader looks for."""

    headings: Headings
    is_record: Callable[[Mapping[Any, Any]], bool]
    """Whether a lone mapping is one record, and not a wrapper around many."""
    encoding: str | None = None


@dataclass(frozen=True)
class Part:
    """One file, or the data in memory: running `text` in pieces, or else `rows`. `head` is a file's start."""

    notes: Notes
    head: str = ""
    text: Iterator[str] | None = None
    rows: Iterable[Any] = ()


Format = Callable[[Iterator[str], Wanted, Notes], Iterable[Any]]
"""From the pieces of a file's text to its rows."""


def parts(source: Source, wanted: Wanted, notes: Notes) -> Iterator[Part]:
    if not source.paths:
        yield Part(notes, rows=_unwrapped(source.items, wanted, notes))
    for place, path in source.paths.items():
        if part := open_part(path, wanted, notes.at(place), alone=len(source.paths) == 1):
            yield part


def open_part(path: File, wanted: Wanted, notes: Notes, alone: bool) -> Part | None:
    """Start reading a file, or return None if it is empty or, among others, is not text."""
    if suffix(path) in _PARQUET:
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
    parse = _format(path, head, wanted, notes)
    if parse is None and wanted.headings.asked and alone:  # naming columns makes a table of a text file
        parse = _table
    return Part(notes, head, rows=parse(text, wanted, notes)) if parse else Part(notes, head, text)


def _format(path: File, head: str, wanted: Wanted, notes: Notes) -> Format | None:
    """What the suffix says, unless the first lines plainly say otherwise."""
    named = _TEXT_FORMATS.get(suffix(path))
    first, *others = head.strip().split("\n", 20)[:20]
    if named is not _json and re.match(r'\[?\s*[{[]\s*"', first) and _json_length(first) == len(first.rstrip()):
        notes.add("read as JSON, which its first line is")
        return _json
    if named:
        return named
    if suffix(path) in (".js", ".txt") and (assignment := _ASSIGNMENT.match(head)):
        end = assignment.end() + _json_length(head[assignment.end() :])
        is_cut = end == assignment.end() and len(head) > decoding.PIECE
        if is_cut or _past_filler(head, end) == len(head):
            return _json
        notes.add("read as plain text, since what follows its first = is not just valid JSON")
    if _CUE.match(head.lstrip()) or head.startswith("WEBVTT"):
        return _subtitles
    pairs = wanted.headings.pairs and all(
        line.count("\t") == 1 and ":\t" not in line for line in [first, *others] if line
    )
    if pairs or ("\t" in first and {"text", "response"} & set(first.lower().split("\t"))):
        notes.add("read as a table, since its first line has tabs")  # Excel's "Unicode Text"
        return _table
    return None


def _table(text: Iterator[str], wanted: Wanted, notes: Notes) -> Iterable[Any]:
    return table_rows(text, wanted.headings, notes)


def _json(text: Iterator[str], wanted: Wanted, notes: Notes) -> Iterable[Any]:
    yield from _unwrapped(_json_values(text, notes.place), wanted, notes)


def _subtitles(text: Iterator[str], wanted: Wanted, notes: Notes) -> Iterable[str]:
    before, *cues = _CUE.split(_STYLE.sub("", "\n".join(map(str.rstrip, decoding.lines(text, notes.place)))))
    notes.add("removed the numbers, times and styles of {}", "subtitle", len(cues))
    notes.add(f"skipped {excerpt(before.strip())!r}, which has no times above it", count=bool(before.strip()))
    return cues


def _parquet(path: File, notes: Notes) -> Iterable[dict[str, Any]]:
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


_TEXT_FORMATS: dict[str, Format | None] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ""), None),  # running text
    **dict.fromkeys((".csv", ".tsv", ".tab"), _table),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".srt", ".vtt"), _subtitles),
}
_PARQUET = (".parquet", ".pq")
FORMATS = _TEXT_FORMATS | dict.fromkeys(_PARQUET, _parquet)


def _json_values(pieces: Iterator[str], place: str) -> Iterator[Any]:
    """The items of a file that is one array, or else the values that follow one another in it.

    The standard decoder works on a window of the text, which is doubled when a value does not end inside it.
    """
    text, line = _take(pieces, decoding.PIECE), 1
    if not text.startswith("{"):  # the first line must be whole, to tell one array from an array a line
        text += _take(pieces, decoding.RECORD_LIMIT)
    at = assignment.end() if (assignment := _ASSIGNMENT.match(text)) else _past_filler(text, 0)
    in_array = text.startswith("[", at) and not _is_one_of_several_lines(text, at)
    limit = WRAPPER_LIMIT if text.startswith("{", at) else decoding.RECORD_LIMIT
    at += in_array

    def where(index: int) -> str:
        number = line + text.count("\n", 0, index)
        return f"line {number:,} of {place}"

    while True:
        start, fault = _past_filler(text, at), None
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            fault, end = error, len(text) if error.msg.startswith("Unterminated") else error.pos
        except RecursionError:
            raise Error(f"The JSON on {where(start)} nests deeper than Python can follow. Flatten it.") from None
        if end - start > limit:
            raise decoding.too_long(f"The JSON value on {where(start)}", limit)
        if end > len(text) - 16 and (more := _take(pieces, len(text) - start)):  # even a number may go on
            text, at, line = text[start:] + more, 0, line + text.count("\n", 0, start)
        elif fault:
            break
        else:
            at, limit = end, decoding.RECORD_LIMIT
            yield value
    if in_array and text.startswith("]", start):
        text += _take(pieces, limit)
        if (after := _past_filler(text, start + 1)) < len(text):
            raise Error(f"More follows the JSON array, on {where(after)}. Keep one array, or one record a line.")
    elif start < len(text):
        raise Error(
            f"The JSON on {where(fault.pos)} is not valid: {fault.msg.removesuffix(' at')} at "
            f"{text[fault.pos : fault.pos + 30]!r}. Look there for a stray comma or quote, or if the file is cut "
            "short copy it again."
        )
    elif in_array:
        raise Error(f"{place} ends before its closing ], so it is cut short. Copy or export it again.")


def _take(pieces: Iterator[str], count: int) -> str:
    """More than `count` characters, or all that are left."""
    taken = []
    while count >= 0 and (piece := next(pieces, "")):
        taken.append(piece)
        count -= len(piece)
    return "".join(taken)


def _past_filler(text: str, at: int) -> int:
    filler = _FILLER.match(text, at)
    return filler.end() if filler else at


def _is_one_of_several_lines(text: str, at: int) -> bool:
    end = text.find("\n", at)
    return end >= 0 and _past_filler(text, end) < len(text) and _json_length(text[at:end]) > 0


def _json_length(text: str) -> int:
    """The length of the JSON value that `text` starts with, or 0."""
    try:
        return _DECODER.raw_decode(text)[1]
    except (ValueError, RecursionError):
        return 0


def _unwrapped(values: Iterable[Any], wanted: Wanted, notes: Notes) -> Iterable[Any]:
    """The values, unless they are one mapping that is no record: then the records inside that."""
    values = iter(values)
    start = list(islice(values, 2))
    if len(start) == 1 and isinstance(start[0], Mapping) and not wanted.is_record(start[0]):
        return _inside(start[0], notes)
    return chain(start, values)


def _inside(wrapper: Mapping[Any, Any], notes: Notes) -> Iterable[Any]:
    members = list(wrapper.values())
    lists = {key: member for key, member in wrapper.items() if isinstance(member, list | tuple) and member}
    if {"columns", "data"} <= lists.keys() and isinstance(lists["data"][0], list):  # pandas' orient="split"
        return (dict(zip(map(str, lists["columns"]), row)) for row in lists["data"])
    if members and all(isinstance(member, Mapping) for member in members):
        if all(str(key).isdigit() for member in members for key in member):  # pandas' default: {column: {row: value}}
            rows = dict.fromkeys(row for member in members for row in member)
            return ({key: member.get(row) for key, member in wrapper.items()} for row in rows)
        return _inside(members[0], notes) if len(members) == 1 else members
    nested = {key: member for key, member in lists.items() if isinstance(member[0], Mapping | list | tuple)}
    columns = len(lists) == len(members) and len({len(member) for member in members}) == 1
    if columns and len(nested) < len(lists) and "train" not in lists:
        return (dict(zip(wrapper, row)) for row in zip(*members))
    choices = nested or lists
    if len(choices) > 1 and "train" not in choices:
        raise NotData(f"{notes.place} holds several lists: {listed(choices)}. Load it, and pass the one that you want.")
    if not choices:
        return [wrapper]
    key = "train" if "train" in choices else next(iter(choices))
    if others := [other for other in wrapper if other != key]:
        notes.add(f"read the list {key!r}, and left out {listed(others)}")
    return choices[key]

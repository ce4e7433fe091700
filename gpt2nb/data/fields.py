"""Picking the text from a row: among the columns of a table, or the keys of a JSON record."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from ..errors import Error, did_you_mean
from .notes import Notes, listed

TEXT_NAMES = {"text", "texts", "fulltext", "content", "contents", "body", "document", "article", "sentence", "line"}
TEXT_NAMES |= {"tweet", "tweets", "poem", "poems", "lyrics", "message", "review", "comment", "quote", "story", "joke"}
HEADER_NAMES = TEXT_NAMES | {"title", "titles", "headline", "headlines", "name", "names", "description", "id"}
"""A row with one of these is probably a header."""


def plain(name: object) -> str:
    """A column's name without its case, spaces, hyphens and underscores."""
    return "".join(str(name).split()).replace("_", "").replace("-", "").casefold()


def flattened(row: Mapping[Any, Any], levels: int = 4) -> dict[str, Any]:
    """A record with the keys of inner objects brought up, as in "tweet.full_text"."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if levels and not isinstance(value, str) and isinstance(value, Mapping) and value:
            flat |= {f"{key}.{inner}": each for inner, each in flattened(value, levels - 1).items()}
        else:
            flat[str(key)] = value
    return flat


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


def text_column(rows: Sequence[Mapping[str, Any]], wanted: str | int | None, notes: Notes) -> str:
    """The column that was asked for, or else the one that plainly holds the text of these first rows."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    if wanted is not None:
        if matches := matching(columns, wanted):
            return matches[0]
        if isinstance(wanted, int) and -len(columns) <= wanted < len(columns):
            return columns[wanted]
        hint = did_you_mean(str(wanted), columns)
        raise Error(f"{notes.place} has no column {wanted!r}.{hint} Its columns are {listed(columns)}.")
    texts = {column: [row[column] for row in rows if isinstance(row.get(column), str)] for column in columns}
    if named := [column for column in columns if plain(column) == "text"]:
        return named[0]
    if len(columns) == 1 and texts[columns[0]]:
        return columns[0]
    if column := _obvious({column: _mean_words(values) for column, values in texts.items()}):
        notes.add(f"took the text from column {column!r}", detail=f" of {listed(columns)}. Pass column= for another")
        return column
    raise Error(
        f"Cannot tell which column of {notes.place} holds the text. Pass column= with one of {listed(columns)}. "
        "If the rows are conversations, use read_dialogues."
    )


def matching(columns: Sequence[str], wanted: str | int) -> list[str]:
    """The columns that a name can mean, best first."""
    exact = [column for column in columns if column == str(wanted)]
    loose = [column for column in columns if plain(column) == plain(wanted)]
    inner = [column for column in columns if plain(column.rpartition(".")[2]) == plain(wanted)]
    return exact or loose or (inner if len(inner) == 1 else [])


def _obvious(words: dict[str, float]) -> str | None:
    """The wordiest column, if it has a telling name or no rival."""
    ranked = sorted((column for column in words if words[column]), key=words.__getitem__, reverse=True)
    named = [column for column in ranked if plain(column.rpartition(".")[2]) in TEXT_NAMES]
    rivals = [column for column in ranked if words[column] >= 3]
    if len(named) == 1 and (named[0] == ranked[0] or not rivals):
        return named[0]
    if len(ranked) == 1 or (len(rivals) == 1 and words[ranked[0]] >= 2 * words[ranked[1]]):
        return ranked[0]
    return None


def _mean_words(values: list[str]) -> float:
    """Numbers, dates and addresses count as none; two characters of a script without spaces count as one."""
    starts = [value[:2000] for value in values if value.strip()]
    words = sum(len(re.findall(r"(?<!\S)(?!\w+://)[^\w\s]*[^\W\d_]|[\u3040-\u9fff]{2}", start)) for start in starts)
    return words / len(starts) if starts else 0.0

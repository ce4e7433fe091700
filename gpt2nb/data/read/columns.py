"""Picking the text from a row: among the columns of a table, or the keys of a JSON record."""

import json
import os
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from numbers import Number
from typing import Any

from ...errors import Error, did_you_mean
from ..notes import Notes, listed

TEXT_NAMES = {"text", "texts", "fulltext", "content", "contents", "body", "document", "article", "sentence", "line"}
TEXT_NAMES |= {"tweet", "tweets", "poem", "poems", "lyrics", "message", "review", "comment", "quote", "story", "joke"}
HEADER_NAMES = TEXT_NAMES | {"title", "titles", "headline", "headlines", "name", "names", "description", "id"}
SAMPLE_ROWS = 200  # so many tell which columns there are
MOST_LEVELS = 4  # of objects within a record whose keys count as columns
REJECTED = re.compile(r"(response|answer)?(rejected|(non|dis|un)preferred)(response|answer|output|reply|completion)?")

_PROSE_WORDS = 3  # in an average cell of a column that may be the text
_TITLE_WORDS = 8  # a longer text is more than the title of the records beside it
_WORD = re.compile(r"(?<!\S)(?!\w+://)[^\w\s]*[^\W\d_]|[\u3040-\u9fff]{2}")
_ROW_NUMBER = re.compile(r"id|idx|index|unnamed:?0|indexlevel0")  # the last two are pandas' index
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Numeral(str):
    """A number in JSON, kept as it was typed, so that a title such as 1984 or 3.10 is text."""


class Row(dict[str, Any]):
    """A record's values by `plain` name, or none if it is no mapping. `rest` has the fields not yet taken."""

    __slots__ = ("_names", "rest")

    def __init__(self, record: Any) -> None:
        self.rest = dict(record) if is_mapping(record) else {}
        self._names = _plain_names(tuple(self.rest))
        for key, name in self._names.items():
            self[key] = record[name]

    def key(self, keys: Iterable[str]) -> str:
        """Return the first of these keys that the row has."""
        for key in keys:
            if key in self:
                return key
        return ""

    def name(self, key: str) -> str:
        """Return a key as the record spells it."""
        return str(self._names[key])

    def key_like(self, pattern: re.Pattern[str]) -> str:
        return next(filter(pattern.fullmatch, self), "")

    def take(self, *keys: str) -> Any:
        """Return the value of the first of these keys that the row has, and count that field as used."""
        for key in keys:
            if key in self:
                self.rest.pop(self._names[key], None)
                return self[key]
        return None


@lru_cache(256)
def _plain_names(names: tuple[Any, ...]) -> dict[str, Any]:
    return {plain(name): name for name in names}


class Template:
    """What to take from each row: a column, by name or position, or a text such as "{title}: {body}"."""

    def __init__(
        self, wanted: str | int, sample: Sequence[Mapping[str, Any]], place: str, positions: Sequence[str] = ()
    ) -> None:
        """Find the columns in the `sample`. A position counts among the `positions`, or else among them all."""
        columns = list(dict.fromkeys(key for row in sample for key in row))
        self.text = str(wanted) if placeholders(wanted) and wanted not in columns else None
        names = placeholders(wanted) if self.text else [str(wanted)]
        self.columns = {name: _column(columns, positions or columns, name, place) for name in names}
        self.column = None if self.text else self.columns[str(wanted)]

    def as_text(self) -> str:
        """Return the template that would take the same."""
        return self.text or f"{{{self.column}}}"

    def keys_in(self, row: Mapping[str, Any]) -> set[str]:
        """Return the keys of a row that `fill` uses."""
        return {_key(row, column) for column in self.columns.values()}

    def fill(self, row: Mapping[str, Any], where: str) -> Any:
        """Return the cell, or the text with its cells filled in. A list of strings is lines, and other data is JSON."""
        cells = {}
        for name, column in self.columns.items():
            cell: Any = row.get(_key(row, column))
            cells[name] = "\n".join(cell) if _is_lines(cell) else cell
        if self.text is None:
            return cells.popitem()[1]
        texts = {}
        for name, cell in cells.items():
            texts[name] = trimmed(as_text(cell, where)) if is_scalar(cell) else json_text(cell)
        filled = _PLACEHOLDER.sub(lambda found: texts[found[1]] if found[1] else found[0][0], self.text)
        return filled if any(texts.values()) else ""


def placeholders(template: object) -> list[str]:
    return list(filter(None, _PLACEHOLDER.findall(str(template))))


def named_in(*options: str | int | None) -> list[str]:
    """Return the names of columns in these templates, names and positions."""
    names = [name for option in options if isinstance(option, str) for name in placeholders(option) or [option]]
    return [plain(name) for name in names if not name.isdigit()]


def leave_out(rows: Sequence[Mapping[Any, Any]], notes: Notes, remedy: str = "", used: Container[Any] = ()) -> None:
    """Report each field that holds something and was not `used`, with the `remedy` that would use it."""
    for key in dict.fromkeys(chain.from_iterable(rows)):
        if key in used or str(key) in notes.left_out:
            continue
        values = [row.get(key) for row in rows]
        if _are_ids(key, values):
            continue
        for value in filter(has_content, values):
            for name, cell in flattened({key: value}).items():
                is_empty = not has_content(cell) or (is_mapping(cell) and not cell)
                if not is_empty and not _are_ids(name, [cell]):
                    notes.left_out.setdefault(name, (notes.place, remedy))


def _are_ids(column: object, cells: list[Any]) -> bool:
    return numbers_rows(column) and " " not in "".join(map(str, cells))


@lru_cache(1024)
def numbers_rows(column: object) -> bool:
    """Return True for a column such as "id", which only tells the rows apart."""
    return bool(_ROW_NUMBER.fullmatch(_innermost(str(column))))


def has_few_values(cells: Sequence[str]) -> bool:
    """Return True if the cells differ, but each value comes twice or more on average, as labels do."""
    return 1 < len(set(cells)) <= len(cells) / 2


def has_prose(value: Any) -> bool:
    """Return True if there are two words or more in a text, or in any text inside a list or mapping."""
    return any(isinstance(each, str) and _words(each) > 1 for each in _contents(value))


def _contents(value: Any) -> list[Any]:
    """Return a value, and all that lies within it at any depth."""
    found = [value]
    for item in found:
        if not is_scalar(item):
            found.extend(item.values() if is_mapping(item) else item)
    return found


def unnested(records: Iterable[Any], options: Sequence[str | int | None], notes: Notes) -> Iterator[Any]:
    """Return the records. Those that lack the columns in `options`, or any text, give way to records within them."""
    records = iter(records)
    names = named_in(*options)
    if not names and any(option is not None for option in options):  # every record has positions
        return records
    sample = list(islice(records, SAMPLE_ROWS))
    key = _inner_key([flattened(record) for record in sample if is_mapping(record)], names)
    if key is None:
        return chain(sample, records)
    notes.add(f"read the records inside {key!r}")
    return unnested((each for record in chain(sample, records) for each in _within(record, key)), options, notes)


def _inner_key(rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> str | None:
    """Return the field whose list of records has what the rows themselves lack: a named column, or else any text."""
    cells = [cell for row in rows for cell in row.items()]
    columns = list(dict(cells))
    lists = [(key, value) for key, value in cells if is_list(value) and len(value) and Row(value[0])]
    if names:
        outermost = {plain(column.partition(".")[0]) for column in columns}
        missing = [name for name in names if name.partition(".")[0] not in outermost and not matching(columns, name)]
        for key, value in lists if missing else ():
            if any(_innermost(missing[0]) in Row(each) for each in _contents(value)):
                return key
        return None
    if any(_innermost(column) in TEXT_NAMES for column in columns):
        return None
    if any(isinstance(value, str) and _words(value) > _TITLE_WORDS for _, value in cells):
        return None
    return next((key for key, value in lists if has_prose(value) and not Row(value[0]).key(("role", "from"))), None)


def _within(record: Any, key: str) -> list[Any]:
    """Return the records that one holds under `key`, with its other fields added to theirs."""
    outer = flattened(record) if is_mapping(record) else {}
    if not is_list(outer.get(key)):
        return [record]
    inner = outer.pop(key)
    return [{**outer, **each} if is_mapping(each) else each for each in inner]


def is_cell(value: Any) -> bool:
    """Return True if `column=` can take this value."""
    return isinstance(value, str | Number) or _is_lines(value)


def is_list(value: Any) -> bool:
    """Return True for a list, a tuple, or the numpy array that a DataFrame from Parquet has in their place."""
    return type(value) is not str and (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) == 1)


def is_mapping(value: Any) -> bool:
    """Return True for a `Mapping`. That check is slow, so the usual answers come first."""
    return type(value) is dict or (type(value) is not str and value is not None and isinstance(value, Mapping))


def is_scalar(value: Any) -> bool:
    return not is_list(value) and not is_mapping(value)


def has_content(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str) or is_list(value) else value is not None


@lru_cache(4096, typed=True)
def plain(name: object) -> str:
    """Return a column's name without its case, character width, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def _innermost(column: str) -> str:
    return plain(column.rpartition(".")[2])


def flattened(row: Mapping[Any, Any], levels: int = MOST_LEVELS) -> dict[str, Any]:
    """Return a record with the keys of inner objects brought up, as in "tweet.full_text"."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if levels and is_mapping(value) and value:
            flat |= {f"{key}.{inner}": each for inner, each in flattened(value, levels - 1).items()}
        else:
            flat[str(key)] = value
    return flat


def as_text(value: Any, where: str) -> str:
    """Return a cell's text. A gap has none, and a number is the text that a spreadsheet took for one."""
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


def json_text(value: Any) -> str:
    """Return a list or an object, whole, as one line of JSON."""
    return json.dumps(_as_data(value), ensure_ascii=False, default=str)


def _as_data(value: Any) -> Any:
    if is_mapping(value):
        return {str(key): _as_data(inner) for key, inner in value.items()}
    if is_list(value):
        return [_as_data(inner) for inner in value]
    if isinstance(value, Numeral):
        return json.loads(value)
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's numbers


def as_number(value: Any, default: float) -> float:
    """Return a cell's number, which may have a decimal comma. False counts as 0."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return default


def trimmed(text: str) -> str:
    """Return a record without the white space around it. One of several lines keeps its first indentation."""
    body = text.strip()
    if "\n" not in body:
        return body
    return text[: len(text) - len(text.lstrip())].rpartition("\n")[2] + body


def text_column(rows: Sequence[Mapping[str, Any]], notes: Notes) -> str | None:
    """Return the column that plainly holds the text of these first rows, if one does."""
    keys = dict.fromkeys(chain.from_iterable(rows))
    columns = [key for key in keys if not REJECTED.fullmatch(plain(key))]
    words = {}  # in an average cell
    for column in columns:
        counts = [_words(row[column]) for row in rows if isinstance(row.get(column), str) and row[column].strip()]
        if plain(column) == "text" or (counts and len(columns) == 1):
            return column
        if any(counts):
            words[column] = sum(counts) / len(counts)
    ranked = sorted(words, key=words.__getitem__, reverse=True)
    prose = [column for column in ranked if words[column] >= _PROSE_WORDS]
    named = [column for column in ranked if _innermost(column) in TEXT_NAMES]
    if len(named) == 1 and (named[0] == ranked[0] or not prose):
        chosen = named[0]
    elif len(ranked) == 1 or (len(prose) == 1 and words[ranked[0]] >= 2 * words[ranked[1]]):
        chosen = ranked[0]
    else:
        return None
    notes.add(f"took the text from column {chosen!r}", detail=f" of {listed(columns)}. Pass column= for another")
    return chosen


def _key(row: Mapping[str, Any], column: str) -> str:
    """Return a column's key as this row spells it."""
    return column if column in row else next((key for key in row if plain(key) == plain(column)), column)


def _is_lines(value: Any) -> bool:
    return is_list(value) and all(isinstance(line, str) for line in value)


def _column(columns: Sequence[str], positions: Sequence[str], wanted: str, place: str) -> str:
    if matches := matching(columns, wanted):
        return matches[0]
    if re.fullmatch(r"-?\d+", wanted) and -len(positions) <= int(wanted) < len(positions):
        return positions[int(wanted)]
    raise Error(f"{place} has no column {wanted!r}.{did_you_mean(wanted, columns)} Its columns are {listed(columns)}.")


def matching(columns: Sequence[str], wanted: str) -> list[str]:
    """Return the columns that a name can mean, best first."""
    exact = [column for column in columns if column == wanted]
    loose = [column for column in columns if plain(column) == plain(wanted)]
    inner = [column for column in columns if _innermost(column) == plain(wanted)]
    return exact or loose or (inner if len(inner) == 1 else [])


def _words(text: str) -> int:
    """Count words, but no numbers, dates or addresses. Two characters of a script without spaces count as one."""
    return len(_WORD.findall(text, 0, 2000))

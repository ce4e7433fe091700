"""The rows of a CSV or TSV file as people and spreadsheets save it: finds the delimiter and the header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from ..errors import Error
from . import decoding
from .fields import named_in, plain
from .notes import Notes, excerpt, listed

_DELIMITERS = "\t;,|"
_WHOLE_LINE = "\udfff"  # the delimiter of a table with one column: decoded text cannot hold it
_SAMPLE_LINES, _MOST_TITLE_ROWS = 1000, 20
_NUMBER = re.compile(r"[-+$€£]?\d[\d\s.,:/%TZ+-]*")


@dataclass(frozen=True)
class Headings:
    """What tells a table's header from its data."""

    known: Collection[str]  # the usual names of columns, in plain form
    asked: Sequence[str | int] = ()  # the columns or templates that the user gave
    pairs: bool = False  # two columns need no header

    @cached_property
    def asked_names(self) -> list[str]:
        return named_in(*self.asked)

    def has(self, cell: str) -> bool:
        return plain(cell) in self.known or plain(cell) in self.asked_names


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: int | None  # among the rows that are not blank
    width: int
    prose: int = 0  # the column with the most text


def table_rows(pieces: Iterable[str], headings: Headings, notes: Notes) -> Iterator[dict[str, str]]:
    """Yield each row by column name."""
    csv.field_size_limit(max(csv.field_size_limit(), decoding.RECORD_LIMIT))
    lines = decoding.lines(pieces, notes.place)
    sample, delimiters, first_line = _first_lines(lines), _DELIMITERS, 1
    lines = chain(sample, lines)
    if sample[0].startswith("```"):  # copied from a chat or a README
        lines = (line for line in lines if not line.startswith("```"))
        sample = [line for line in sample if not line.startswith("```")]
        first_line = 2
    elif declared := re.fullmatch(r'"?sep=([^"])"?[,;\t ]*', sample[0]):  # Excel's hint
        lines, sample = islice(lines, 1, None), sample[1:]
        delimiters, first_line = declared[1], 2
    layout = _layout(sample, delimiters, headings)
    rows = _rows(lines, layout, first_line, notes)
    if layout.header is None:
        header, keys = None, [str(index) for index in range(layout.width)]
        first = excerpt(next((line for line in sample if line.strip()), ""))
        notes.add("found no header, so every row is data", detail=f". If {first!r} is one, name a column of it")
    else:
        header = _header([cells for _, cells, _ in islice(rows, layout.header + 1)], headings, notes)
        keys = _keys(header, notes)
    for line, cells, source in rows:
        if len(cells) != len(keys):
            cells = _fitted(cells, source, len(keys), layout, line, notes)
        if header and len(keys) > 1 and cells[0] == header[0] and cells == header[: len(keys)]:
            notes.add("skipped {}", "repeated header")
        else:
            yield dict(zip(keys, cells))


def _header(top_rows: list[list[str]], headings: Headings, notes: Notes) -> list[str]:
    """Return the last of the top rows, and report the titles above it and any doubt that it is a header."""
    *titles, header = top_rows
    for title in titles:
        notes.add("skipped {} above the header", "row", detail=f", such as {excerpt(' '.join(title).strip())!r}")
    names = _filled(header)
    if headings.asked:  # by position, a column says nothing about the header
        is_sure = any(plain(name) in headings.asked_names for name in names) or all(map(headings.has, names))
    else:
        is_sure = any(map(headings.has, names))
    if not is_sure and not _is_numbering(names):
        notes.add(
            f"took {listed(names)} as the header", detail=". If that row is data, put names above it and use those"
        )
    return header


def _fitted(cells: list[str], source: list[str], count: int, layout: _Layout, line: int, notes: Notes) -> list[str]:
    """Return `count` cells. Text that spilled under the header's empty cells goes back to the wordiest column."""
    extra = max(at + 1 for at, cell in enumerate(cells) if cell.strip()) - count
    if count + extra > layout.width:
        raise Error(
            f"Line {line:,} of {notes.place} has {len(cells)} cells, but the table has {layout.width} columns. "
            f"Put text that holds {layout.delimiter!r} in double quotes; or, to take each line whole, name the "
            'file .txt and pass separator="\\n".'
        )
    if extra > 0:
        notes.add("rejoined text that spilled into unnamed columns in {}", "row", detail=f"; check line {line:,}")
        spaced = next(csv.reader((text + "\n" for text in source), delimiter=layout.delimiter))
        end = layout.prose + extra + 1
        spill = (spaced if len(spaced) == len(cells) else cells)[layout.prose : end]
        cells = [*cells[: layout.prose], layout.delimiter.join(spill), *cells[end:]]
    elif not count <= len(cells) <= layout.width:
        notes.add("found {} with too few or too many cells", "row", detail=f"; check line {line:,}")
    return (cells + [""] * count)[:count]


def _first_lines(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > decoding.RECORD_LIMIT // 8:
            break
    return sample


def _keys(header: list[str], notes: Notes) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    keys: dict[str, None] = {}
    for index, name in enumerate(names):
        if name in keys:
            notes.add(f"has more than one column {name!r}; a later one is called '{name}.{index}'")
        keys[f"{name}.{index}" if name in keys else name or f"unnamed {index}"] = None
    return list(keys)


def _rows(lines: Iterator[str], layout: _Layout, line: int, notes: Notes) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each row that is not blank as the number of its first line, its cells, and its lines."""
    taken: list[str] = []  # the lines of the row being parsed
    returned: list[str] = []  # lines to parse again, last first

    def feed() -> Iterator[str]:
        again = (returned.pop() for _ in range(len(returned)))
        for text in chain(again, lines):
            taken.append(text)
            yield text + "\n"

    reader = _reader(feed(), layout.delimiter, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise decoding.too_long(f"The row on line {line:,} of {notes.place}") from None
            # Many programs write tabs, or one column, with no quoting at all: then a quote is just a character.
            cells = taken[0].split(layout.delimiter)
            unquoted = layout.delimiter in ("\t", _WHOLE_LINE) or (len(taken) == 1 and "end of data" not in str(error))
            if not unquoted or len(cells) > layout.width:
                raise Error(
                    f"The quotes in the row on line {line:,} of {notes.place} do not pair up. Close the quoted text, "
                    'and double each quote inside it ("").'
                ) from None
            notes.add(
                "kept the quotes as typed in {}", "row", detail=f" where they enclose no cell, as on line {line:,}"
            )
            returned += reversed(taken[1:])
            del taken[1:]
            reader = _reader(feed(), layout.delimiter, strict=True)
        if cells is None:
            return
        if "".join(cells).strip():
            yield line, cells, taken
        else:
            notes.add("skipped {}", "blank row")
        line += len(taken)
        taken.clear()


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)


def _layout(sample: list[str], delimiters: str, headings: Headings) -> _Layout:
    """Choose the best reading of the first lines: a header with a known name, any header, columns, or whole lines."""
    whole_lines = (0, 0.0, 0), _Layout(_WHOLE_LINE, None, 1)
    readings = (each for delimiter in delimiters for each in _readings(sample, delimiter, headings))
    return max([whole_lines, *readings], key=lambda reading: reading[0])[1]


def _readings(
    sample: list[str], delimiter: str, headings: Headings
) -> Iterator[tuple[tuple[int, float, int], _Layout]]:
    """Yield each plausible layout with its score: how sure its header is, how many rows fit, and how wide it is."""
    rows = _sample_rows(sample, delimiter)
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if not _is_header(rows[:index], row, rows[index + 1 :], headings):
            continue
        names, below = _filled(row), rows[index + 1 :]
        is_known = any(map(headings.has, names))
        if len(row) == 1:
            if is_known or _is_numbering(names):
                yield (2 if plain(row[0]) == "text" else 1, 0.5, 1), _Layout(_WHOLE_LINE, index, 1)
            continue
        width = len(row)
        if below and not any(cells[-1] for cells in below):  # each row ends in a delimiter
            width = max(width, min(map(len, below)))
        fit = sum(len(cells) == width for cells in below) / len(below) if below else float(index == 0)
        is_likely = (is_known or index == 0 or fit > 0.5) and not _is_prose(sample, delimiter, below)
        if is_likely or (is_known and index == 0):
            yield (3 if is_known else 1, fit, len(names)), _Layout(delimiter, index, width, _wordiest(row, below))
    for width, count in Counter(map(len, rows)).most_common(1):
        titles = sum(len(row) == 1 for row in rows) if headings.pairs and width == 2 else 0
        if width > 1 and count + titles >= 0.8 * len(rows) and not _is_prose(sample, delimiter, rows):
            yield (0, count / len(rows), width), _Layout(delimiter, None, width)


def _wordiest(header: list[str], rows: list[list[str]]) -> int:
    """Return the named column with the most spaces, in the rows that have no more cells than names if there are any."""
    count = max(at + 1 for at, name in enumerate(header) if name.strip())
    whole = [row for row in rows if not _filled(row[count:])] or rows
    return max(range(count), key=lambda at: (sum(row[at].count(" ") for row in whole if at < len(row)), at))


def _sample_rows(sample: list[str], delimiter: str) -> list[list[str]]:
    rows = []
    try:
        for row in _reader((line + "\n" for line in sample), delimiter):
            if _filled(row):
                rows.append(row)
    except csv.Error:  # the real pass meets it too, and names the line
        pass
    return rows


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _is_header(above: list[list[str]], row: list[str], below: list[list[str]], headings: Headings) -> bool:
    names = _filled(row)
    is_known = any(map(headings.has, names))
    if not all(_is_title(each, names, is_known) for each in above):
        return False
    if _is_numbering(names):
        return True
    if headings.pairs and len(names) <= 2:  # below other pairs, one known name may be a short reply
        is_first = all(len(_filled(each)) < 2 for each in above)
        if not (is_known if is_first else all(map(headings.has, names))):
            return False
    if not above and _heads_numbers(row, below):
        return True
    if is_known:
        return not _NUMBER.fullmatch(names[0]) or any(plain(name) in ("text", *headings.asked_names) for name in names)
    return not any(
        _NUMBER.fullmatch(name) or len(name) > 40 or name.count(" ") > 3 or name[-1] in "!?" for name in names
    )


def _is_numbering(names: list[str]) -> bool:
    """Return True for 0, 1, 2, ..., as pandas heads columns that have no names."""
    return names == [str(index) for index in range(len(names))]


def _heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Whether a word stands over a column of numbers, which makes a header even of a survey's long questions."""
    columns = zip(row, zip(*below))
    return any(name and not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, cells)) for name, cells in columns)


def _is_title(row: list[str], header: list[str], named: bool) -> bool:
    """Whether a row can stand above this header: it is narrower, or a label with its value above a sure header."""
    sure = named and (len(header) > 1 or plain(header[0]) == "text")
    return len(_filled(row)) < len(header) or (sure and len(_filled(row)) <= 2)


def _is_prose(sample: list[str], delimiter: str, rows: list[list[str]]) -> bool:
    """Whether the delimiter is punctuation here: a space mostly follows it, and no column is all numbers."""
    text = "\n".join(line[:1000] for line in sample)
    bare = re.sub(r'"[^"]*"|(?<=\d),(?=\d{3}\b)', "", text)
    numbers = any(all(_NUMBER.fullmatch(cell) for cell in column) for column in zip(*rows))
    return delimiter != "\t" and not numbers and bare.count(delimiter + " ") >= 0.8 * bare.count(delimiter)

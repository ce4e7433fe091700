"""The rows of a CSV or TSV file as people and spreadsheets save it."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from ...display import shortened
from ...errors import Error
from ..notes import Notes, listed
from . import decoding
from .columns import has_few_values, named_in, plain

_DELIMITERS = "\t;,|"
_WHOLE_LINE = "\udfff"  # the delimiter of a table with one column: decoded text cannot hold it
_SAMPLE_LINES = 1000
MOST_TITLE_ROWS = 20
_LEAST_FIT = 0.8  # the share of rows that a delimiter must split alike, if no header vouches for it
_FENCE = "```"  # around a table that was copied from a chat or a README
_PREAMBLE = re.compile(rf'{_FENCE}.*|"?sep=(?P<delimiter>[^"])"?[,;\t ]*')  # the second is Excel's
_NUMBER = re.compile(r"[-+$€£]?\d[\d\s.,:/%TZ+-]*")
_SENTENCE = re.compile(r".{41,}|(.* ){4}.*|.*[!?]", re.DOTALL)


@dataclass(frozen=True)
class Headings:
    """What tells a table's header from its data."""

    known: Collection[str]  # the usual names of columns, in plain form
    asked: Sequence[str | int] = ()  # the columns or templates that the user gave
    pairs: bool = False  # two columns need no header

    def has(self, cell: str) -> bool:
        return plain(cell) in self.known or self.names(cell)

    def names(self, cell: str) -> bool:
        """Return True if the user asked for this column by name."""
        return plain(cell) in named_in(*self.asked)

    def is_decisive(self, cell: str) -> bool:
        """Return True if this name makes its row the header, whatever else the row holds."""
        return self.names(cell) or plain(cell) == "text"


@dataclass(frozen=True)
class _Layout:
    """One way to read a table."""

    delimiter: str
    titles: int = 0  # rows above the table
    has_header: bool = False
    width: int = 1  # cells in its first row, empty ones too
    columns: int = 1  # those of them that have a name, or text in every row
    wordiest: int = 0  # the column with the most text
    is_named: bool = False  # the header has a known name
    fit: float = 0.0  # the share of rows with as many cells as there are columns
    names: int = 0
    asked: int = 0  # the names that the user gave, which its header has


def table_rows(
    head: str, pieces: Iterable[str], headings: Headings, notes: Notes, delimiters: str = _DELIMITERS
) -> Iterator[dict[str, str]]:
    """Yield each row of the text in `pieces` by column name. Its start, `head`, decides how the table is laid out."""
    csv.field_size_limit(max(csv.field_size_limit(), decoding.RECORD_LIMIT))
    sample = head.split("\n")[:_SAMPLE_LINES]
    lines = decoding.lines(pieces, notes.place)
    preamble = _PREAMBLE.fullmatch(sample[0])
    if preamble:
        sample = [line for line in sample[1:] if line != _FENCE]
        lines = (line for line in islice(lines, 1, None) if line != _FENCE)
    layout = _best_layout(sample, (preamble and preamble["delimiter"]) or delimiters, headings)
    rows = _rows(lines, 2 if preamble else 1, layout, notes)
    for _, cells, _ in islice(rows, layout.titles):
        notes.add("skipped {} above the header", "row", detail=f", such as {shortened(' '.join(_filled(cells)))!r}")
    keys = [str(index) for index in range(layout.width)]
    header = None
    if layout.has_header:
        _, header, _ = next(rows)
        keys = _keys(header[: layout.columns], headings, notes)
    else:
        first = shortened(next(islice(filter(str.strip, sample), layout.titles, None), ""))
        notes.add("found no header, so every row is data", detail=f". If {first!r} is one, name a column of it")
    is_aligned = any(layout.delimiter + " " in line for line in list(filter(str.strip, sample))[: layout.titles + 1])
    for line, cells, source in rows:
        if cells == header and len(keys) > 1:
            notes.add("skipped {}", "repeated header")
            continue
        if len(cells) != len(keys):
            cells = _fitted(cells, source, len(keys), layout, line, notes)
        elif not is_aligned and "  " in "".join(source):
            cells = _indented(cells, source, layout.delimiter)
        yield dict(zip(keys, cells))


def _best_layout(sample: list[str], delimiters: str, headings: Headings) -> _Layout:
    """Try each delimiter with each top row as the table's first, and return the most convincing layout."""
    layouts = [_Layout(_WHOLE_LINE)]
    for delimiter in (*delimiters, _WHOLE_LINE):
        try:
            rows = [row for row in _reader(sample, delimiter, strict=False) if _used(row)]
        except csv.Error:  # the real pass meets it too, and names the line
            continue
        is_prose = _is_punctuation(delimiter, sample, rows[1:])
        for start in range(min(len(rows), MOST_TITLE_ROWS)):
            layout = _layout(delimiter, rows[:start], rows[start:], headings)
            if layout and (not is_prose or (start == 0 and layout.is_named)):
                layouts.append(layout)
    return max(layouts, key=_merit)


def _merit(layout: _Layout) -> tuple[float, ...]:
    return layout.asked, layout.is_named, layout.fit, layout.has_header, layout.names


def _layout(delimiter: str, titles: list[list[str]], rows: list[list[str]], headings: Headings) -> _Layout | None:
    """Score `rows` as a table below `titles`, or return None if that is no plausible reading."""
    first = rows[0]
    names = _filled(first)
    has_header = _is_header(rows, headings)
    is_named = has_header and any(map(headings.has, names))
    is_sure = any(map(headings.is_decisive, names))
    asked = len({plain(name) for name in names if headings.names(name)})
    if titles and not is_sure and (len(rows) == 1 or (len(names) == 1 and not is_named)):
        return None
    if delimiter == _WHOLE_LINE:  # any line can be a row here, so only a telling name is a header
        if is_sure or (not titles and (is_named or names == ["0"])):
            return _Layout(delimiter, len(titles), True, is_named=is_sure, fit=0.5, asked=asked)
        return None
    # A title is one cell, or is narrower than the header. Above known names it can also be a label with its value.
    widest_title = max(len(names) - 1, 1) if has_header else 1
    if is_sure or (is_named and len(names) > 1 and (not headings.pairs or all(map(headings.has, names)))):
        widest_title = max(widest_title, 2)
    if len(first) == 1 or any(len(_filled(title)) > widest_title for title in titles):
        return None
    count = len(_used(first)) if has_header else len(first)
    fit = sum(len(_used(row)) <= count <= len(row) for row in rows) / len(rows)
    is_regular = fit >= _LEAST_FIT and len(rows) >= len(titles)
    if not (is_named or is_regular or (has_header and not titles)):
        return None
    whole_rows = [row for row in rows[1:] if len(_used(row)) <= count] or rows[1:]
    spaces = [sum(row[at].count(" ") for row in whole_rows if at < len(row)) for at in range(count)]
    wordiest = max(reversed(range(count)), key=spaces.__getitem__)
    columns = max(count, min((len(_used(row)) for row in rows[1:]), default=0))
    return _Layout(delimiter, len(titles), has_header, len(first), columns, wordiest, is_named, fit, len(names), asked)


def _is_header(rows: list[list[str]], headings: Headings) -> bool:
    """Return True if the first row names its columns."""
    names = _filled(rows[0])
    if _is_numbering(names) or any(map(headings.is_decisive, names)):
        return True
    if any(map(headings.has, names)):
        return not _NUMBER.fullmatch(names[0])
    are_words = not any(_NUMBER.fullmatch(name) or _SENTENCE.fullmatch(name) for name in names)
    has_index = not rows[0][0] and len(rows) > 1 and all(row[0].isdigit() for row in rows[1:])  # as pandas writes one
    if (
        headings.pairs and len(names) <= 2 and not has_index
    ):  # above labels, a name is the one value that never comes again
        below = zip(rows[0], zip(*rows[1:]))
        return are_words and any(has_few_values(cells) and name not in cells for name, cells in below)
    for name, cells in zip(rows[0], zip(*rows[1:])):
        if not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, cells)):
            return True  # it is no number above numbers, so even a survey's long question beside it is a name
    return are_words


def _is_punctuation(delimiter: str, sample: list[str], rows: list[list[str]]) -> bool:
    """Return True if a space mostly follows the delimiter, as in prose, and no column is all numbers."""
    if delimiter in ("\t", _WHOLE_LINE) or any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows)):
        return False
    text = "\n".join(line[:1000] for line in sample)
    unquoted = re.sub(r'"[^"]*"|(?<=\d),(?=\d{3}\b)', "", text)  # also without the comma of 1,000
    return unquoted.count(delimiter + " ") >= _LEAST_FIT * unquoted.count(delimiter)


def _is_numbering(names: list[str]) -> bool:
    """Return True for 0, 1, 2, ..., as pandas heads columns that have no names."""
    return names == [str(index) for index in range(len(names))]


def _keys(header: list[str], headings: Headings, notes: Notes) -> list[str]:
    """Return a name of its own for each column, and report any doubt that the row is a header."""
    names = _filled(header)
    is_sure = any(map(headings.names if headings.asked else headings.has, names)) or all(map(headings.has, names))
    if not is_sure and not _is_numbering(names):
        remedy = ". If that row is data, put names above it and use those"
        notes.add(f"took {listed(names)} as the header", detail=remedy)
    keys = []
    for index, cell in enumerate(header):
        name = cell.strip() or f"unnamed {index}"
        if name in keys:
            notes.add(f"has more than one column {name!r}; a later one is called '{name}.{index}'")
            name = f"{name}.{index}"
        keys.append(name)
    return keys


def _rows(lines: Iterator[str], line: int, layout: _Layout, notes: Notes) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each row that is not blank as the number of its first line, its cells, and its lines."""
    source: list[str] = []  # the lines of the row being parsed
    again: deque[str] = deque()  # lines that an unclosed quote swallowed

    def feed() -> Iterator[str]:
        for text in chain((again.popleft() for _ in range(len(again))), lines):
            source.append(text)
            yield text

    reader = _reader(feed(), layout.delimiter)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write tabs, or one column, with no quoting at all: then a quote is just a character.
            cells = source[0].split(layout.delimiter)
            is_unclosed = len(source) > 1 or "end of data" in str(error)
            if "limit" in str(error):
                raise decoding.too_long(f"The row on line {line:,} of {notes.place}", decoding.RECORD_LIMIT) from None
            if len(cells) > layout.width or (is_unclosed and layout.delimiter not in ("\t", _WHOLE_LINE)):
                raise Error(
                    f"The quotes in the row on line {line:,} of {notes.place} do not pair up. Close the quoted text, "
                    'and double each quote inside it ("").'
                ) from None
            notes.add("kept the quotes as typed in {}", "row", detail=f", as on line {line:,}")
            again.extendleft(reversed(source[1:]))
            del source[1:]
            reader = _reader(feed(), layout.delimiter)
        if "".join(cells).strip():
            yield line, cells, source
        else:
            notes.add("skipped {}", "blank row")
        line += len(source)
        source.clear()


def _fitted(cells: list[str], source: list[str], count: int, layout: _Layout, line: int, notes: Notes) -> list[str]:
    """Return `count` cells. Text that spilled under the header's empty cells goes back to the wordiest column."""
    spilled = len(_used(cells)) - count
    if count + spilled > layout.width:
        raise Error(
            f"Line {line:,} of {notes.place} has {len(cells)} cells, but the table has {layout.width} columns. "
            f"Put text that holds {layout.delimiter!r} in double quotes; or, to take each line whole, name the "
            'file .txt and pass separator="\\n".'
        )
    if spilled > 0:
        notes.add("rejoined text that spilled into unnamed columns in {}", "row", detail=f"; check line {line:,}")
        spaced = next(csv.reader((text + "\n" for text in source), delimiter=layout.delimiter))
        span = slice(layout.wordiest, layout.wordiest + spilled + 1)
        cells[span] = [layout.delimiter.join((spaced if len(spaced) == len(cells) else cells)[span])]
    elif len(cells) < count or len(cells) > layout.width:
        notes.add("found {} with too few or too many cells", "row", detail=f"; check line {line:,}")
    return (cells + [""] * count)[:count]


def _indented(cells: list[str], source: list[str], delimiter: str) -> list[str]:
    """Return the cells with the spaces before them, which `to_csv` does not quote and `_reader` skips."""
    spaced = next(csv.reader((line + "\n" for line in source), delimiter=delimiter))
    return spaced if [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells] else cells


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Iterator[list[str]]:
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _used(row: list[str]) -> list[str]:
    """Return a row without the empty cells at its end."""
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]

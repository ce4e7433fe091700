"""The rows of a CSV or TSV file as people and spreadsheets save it: finds the delimiter and the header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat

from ..errors import Error
from . import decoding
from .fields import has_prose, plain
from .notes import Notes, excerpt, listed

_DELIMITERS = "\t;,|"
_WHOLE_LINE = "\udfff"  # the delimiter of a table with one column: decoded text cannot hold it
_SAMPLE_LINES, _MOST_TITLE_ROWS = 1000, 20
_NUMBER = re.compile(r"[-+$€£]?\d[\d\s.,:/%TZ+-]*")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: int | None  # among the rows that are not blank
    width: int


def table_rows(pieces: Iterable[str], names: Collection[str], pairs: bool, notes: Notes) -> Iterator[dict[str, str]]:
    """Each row by column name. A header is recognised by `names`; among `pairs` of short texts, by nothing else."""
    csv.field_size_limit(max(csv.field_size_limit(), decoding.RECORD_LIMIT))
    lines = decoding.lines(pieces, notes.place)
    sample, delimiters, first_line = _first_lines(lines), _DELIMITERS, 1
    lines = chain(sample, lines)
    if sample[0].startswith("```"):  # copied from a chat or a README
        lines = (line for line in lines if not line.startswith("```"))
        sample, first_line = [line for line in sample if not line.startswith("```")], 2
    elif declared := re.fullmatch(r'"?sep=([^"])"?[,;\t ]*', sample[0]):  # Excel's hint
        lines, sample, delimiters, first_line = islice(lines, 1, None), sample[1:], declared[1], 2
    layout = _layout(sample, delimiters, names, pairs)
    rows = _rows(lines, layout, first_line, notes)
    if layout.header is None:
        header = [str(index) for index in range(layout.width)]
        first = excerpt(next((line for line in sample if line.strip()), ""))
        notes.add("found no header, so every row is data", detail=f". If {first!r} is one, name a column of it")
    else:
        *titles, header = (cells for _, cells in islice(rows, layout.header + 1))
        for title in titles:
            notes.add("skipped {} above the header", "row", detail=f", such as {excerpt(' '.join(title).strip())!r}")
        if has_prose(header) and not any(plain(cell) in names for cell in header):
            notes.add(f"took {listed(header)} as the header")
    keys = _keys(header, notes)
    for line, cells in rows:
        if len(cells) > len(keys) and any(cell.strip() for cell in cells[len(keys) :]):
            raise Error(
                f"Line {line:,} of {notes.place} has {len(cells)} cells, but the table has {len(keys)} columns. "
                f"Put text that holds {layout.delimiter!r} in double quotes; or, to take each line whole, name the "
                'file .txt and pass separator="\\n".'
            )
        if not len(keys) <= len(cells) <= layout.width:
            notes.add("found {} with too few or too many cells", "row", detail=f"; check line {line:,}")
        if cells == header and layout.header is not None and len(keys) > 1:
            notes.add("skipped {}", "repeated header")
        else:
            yield dict(zip(keys, chain(cells, repeat(""))))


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


def _rows(lines: Iterator[str], layout: _Layout, line: int, notes: Notes) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    taken: list[str] = []  # the lines of the row being parsed
    returned: list[str] = []  # lines to parse again, last first

    def feed() -> Iterator[str]:
        while (text := returned.pop() if returned else next(lines, None)) is not None:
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
            yield line, cells
        else:
            notes.add("skipped {}", "blank row")
        line += len(taken)
        taken.clear()


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)


def _layout(sample: list[str], delimiters: str, names: Collection[str], pairs: bool) -> _Layout:
    """The best reading of the first lines: a header with a known name, any header, bare columns, or whole lines."""
    best, best_score = _Layout(_WHOLE_LINE, None, 1), (0, 0.0, 0)
    for delimiter in delimiters:
        rows = _sample_rows(sample, delimiter)
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
            filled, below = _filled(row), rows[index + 1 :]
            named = any(plain(cell) in names for cell in filled)
            is_header = _is_header(filled, named) or (index == 0 and _heads_numbers(row, below))
            if pairs and len(filled) <= 2 and filled != ["0", "1"]:  # below other pairs, one name may be a short reply
                is_first = all(len(_filled(above)) < 2 for above in rows[:index])
                is_header = is_header and (named if is_first else all(plain(cell) in names for cell in filled))
            if not is_header or not all(_is_title(above, filled, named) for above in rows[:index]):
                continue
            width = max(len(row), min(map(len, below), default=0) if not any(cells[-1] for cells in below) else 0)
            fit = sum(len(cells) == width for cells in below) / len(below) if below else float(index == 0)
            if len(row) == 1:
                layout, fit = _Layout(_WHOLE_LINE, index, 1), 0.5
                plausible, rank = named or filled == ["0"], 2 if plain(row[0]) == "text" else 1
            else:
                layout, rank = _Layout(delimiter, index, width), 3 if named else 1
                likely = (named or index == 0 or fit > 0.5) and not _is_prose(sample, delimiter, below)
                plausible = likely or (named and index == 0)
            if plausible and (score := (rank, fit, len(filled))) > best_score:
                best, best_score = layout, score
        widths = Counter(map(len, rows)).most_common(1)
        if widths and widths[0][0] > 1 and not _is_prose(sample, delimiter, rows):
            (width, count), score = widths[0], (0, widths[0][1] / len(rows), widths[0][0])
            count += sum(len(row) == 1 for row in rows) if pairs and width == 2 else 0  # titles
            if count >= 0.8 * len(rows) and score > best_score:
                best, best_score = _Layout(delimiter, None, width), score
    return best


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


def _is_header(cells: list[str], named: bool) -> bool:
    if cells == [str(index) for index in range(len(cells))]:  # pandas, for columns without names
        return True
    if named:
        return not _NUMBER.fullmatch(cells[0]) or "text" in map(plain, cells)
    return not any(
        _NUMBER.fullmatch(cell) or len(cell) > 40 or cell.count(" ") > 3 or cell[-1] in "!?" for cell in cells
    )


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

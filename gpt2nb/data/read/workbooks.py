"""One sheet of an Excel workbook, as the CSV file that Excel would save of it."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from typing import Any

from ...errors import Error, did_you_mean
from ..notes import Notes, listed
from .columns import named_in, plain
from .decoding import File, NotData
from .libraries import UNPACKED_LIMIT, check_size, imported, parsing, whole_zip
from .tables import MOST_TITLE_ROWS, Headings

Texts = dict[int, dict[int, str | None]]
"""The cells that hold something, by the numbers of their row and column. None stands for a formula."""

_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # Excel writes a carriage return as _x000D_
_PERCENT = re.compile(r"0(?:\.(0+))?%")


def sheet_as_csv(path: File, asked_for: str | None, headings: Headings, notes: Notes) -> str:
    """Return the sheet that was `asked_for`, or else the only one that can be meant."""
    openpyxl = imported("openpyxl", "openpyxl", notes.place)
    with parsing(notes.place, "Excel workbook (.xlsx)"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and the like that it could not save again
        file = whole_zip(path, notes.place)
        book = openpyxl.load_workbook(file, read_only=True)
        name = _chosen(book, asked_for, headings, notes)
        if name is None:
            return ""
        rows = _texts(book[name], notes)
        if any(text is None for row in rows.values() for text in row.values()):
            results = openpyxl.load_workbook(file, read_only=True, data_only=True)
            rows = _with_results(rows, results[name], notes)
    columns = sorted({column for row in rows.values() for column in row})
    check_size(len(rows) * len(columns), UNPACKED_LIMIT, notes.place)
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([row.get(column, "") for column in columns] for row in rows.values())
    return table.getvalue()


def _chosen(book: Any, asked_for: str | None, headings: Headings, notes: Notes) -> str | None:
    """Return the name of the sheet to read, or None if all are empty."""
    names = [sheet.title for sheet in book.worksheets]
    if asked_for is not None:
        if asked_for not in names:
            hint = did_you_mean(str(asked_for), names)
            raise Error(f"{notes.place} has no sheet {asked_for!r}.{hint} Its sheets are {listed(names)}.")
        return asked_for
    tops = {sheet.title: list(islice(_filled_rows(sheet), MOST_TITLE_ROWS)) for sheet in book.worksheets}
    filled = [name for name in names if tops[name]]
    visible = [name for name in filled if book[name].sheet_state == "visible"] or filled
    candidates = [name for name in visible if _has_columns(tops[name], headings)] or visible
    if any(headings.has(str(cell.value)) for name in candidates for row in tops[name] for cell in row):
        candidates = [name for name in candidates if not _is_a_note(tops[name], headings)]
    if len(candidates) > 1:
        raise NotData(
            f"{notes.place} has several sheets that could be meant: {listed(candidates)}. "
            f"Name one, as in sheet={candidates[0]!r}."
        )
    if others := [name for name in filled if name not in candidates]:
        notes.add(
            f"read the sheet {candidates[0]!r}, and left out {listed(others)}", detail=". Pass sheet= for another"
        )
    return candidates[0] if candidates else None


def _has_columns(top: list[list[Any]], headings: Headings) -> bool:
    """Return True if one of a sheet's top rows has all the names that the user gave."""
    wanted = set(named_in(*headings.asked))
    return any(wanted <= {plain(cell.value) for cell in row} for row in top)


def _is_a_note(top: list[list[Any]], headings: Headings) -> bool:
    """Return True for a few lines that no column's name heads, such as a "Read me" beside the table."""
    return len(top) < MOST_TITLE_ROWS and all(len(row) == 1 and not headings.has(str(row[0].value)) for row in top)


def _filled_rows(sheet: Any) -> Iterator[list[Any]]:
    """Yield the cells that hold something, row by row."""
    sheet.reset_dimensions()  # some programs declare a wrong size, which would cut the sheet short
    for row in sheet.iter_rows():
        if cells := [cell for cell in row if cell.value is not None]:
            yield cells


def _texts(sheet: Any, notes: Notes) -> Texts:
    texts: Texts = {}
    for cells in _filled_rows(sheet):
        texts[cells[0].row] = {cell.column: None if cell.data_type == "f" else _text(cell, notes) for cell in cells}
    return texts


def _with_results(texts: Texts, results: Any, notes: Notes) -> Texts:
    """Put the result that was saved with each formula in its place."""
    results.reset_dimensions()
    for number, cells in enumerate(results.iter_rows(), 1):
        formulas = [column for column, text in texts.get(number, {}).items() if text is None]
        for column in formulas:
            cell = cells[column - 1]
            is_missing = cell.value is None and cell.data_type == "n"  # an empty text has a type of its own
            remedy = f", such as {cell.coordinate}. To work them out, open the file in a spreadsheet and save it"
            notes.add("took {} with no saved result as empty", "formula", is_missing, remedy)
            texts[number][column] = _text(cell, notes)
    return texts


def _text(cell: Any, notes: Notes) -> str:
    """Return a cell's text. A whole number stays whole, and a date is written year first."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        notes.add("took {} with an error as empty", "cell", detail=f", such as {value} in {cell.coordinate}")
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        return _number(value, cell, notes)
    return str(value)


def _number(value: float, cell: Any, notes: Notes) -> str:
    """Return a number with the 15 digits that Excel keeps, or as a percentage or a code where it is shown as one."""
    shown_as = cell.number_format
    if percent := _PERCENT.fullmatch(shown_as):
        return f"{value:.{len(percent[1] or '')}%}"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    if set(shown_as) == {"0"} and text.isdigit():
        return text.zfill(len(shown_as))
    if shown_as not in ("General", "@"):
        remedy = f", such as {text} in {cell.coordinate}. To keep them as shown, save the sheet as CSV"
        notes.add("read {} without their format", "number", detail=remedy)
    return text

"""A table of texts and their labels, read as questions and their answers."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from ...errors import Error
from ..notes import Notes, listed
from ..read import columns
from ..read.columns import flattened, has_content, has_few_values, is_mapping, is_scalar, plain

LABEL_NAMES = ("label", "labels", "class", "category", "intent", "sentiment")


def text_and_label(records: Sequence[Any], notes: Notes) -> tuple[str, str] | None:
    """Return the column of texts and the one of labels, or None if the records have no such two."""
    rows = [flattened(record) for record in records if is_mapping(record)]
    names = [name for name in dict.fromkeys(chain.from_iterable(rows)) if not columns.numbers_rows(name)]
    candidates = [name for name in names if _may_be_labels(name, rows)]
    sample = rows[: columns.SAMPLE_ROWS]
    without_labels = [{name: row.get(name) for name in names if name not in candidates} for row in sample]
    text = columns.text_column(without_labels, Notes()) or columns.text_column(sample, Notes())
    candidates = [name for name in candidates if name != text]
    labels = [name for name in candidates if plain(name) == "label"] or candidates
    if text is None or not labels:
        return None
    if len(labels) > 1:
        raise Error(
            f"Cannot tell which of {listed(labels)} holds the labels of {notes.place}. "
            f"Name it, as in prompt={text!r}, response={labels[0]!r}."
        )
    remedy = ". Pass prompt= and response= for other columns"
    notes.add(f"took {text!r} as the questions and {labels[0]!r} as their labels", detail=remedy)
    return text, labels[0]


def _may_be_labels(name: str, rows: Sequence[Mapping[str, Any]]) -> bool:
    cells = [row[name] for row in rows if has_content(row.get(name))]
    if not cells or not all(map(is_scalar, cells)):
        return False
    return plain(name) in LABEL_NAMES or has_few_values([str(cell).strip() for cell in cells])

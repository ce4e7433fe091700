"""Dialogues from the columns that the user named. No other column decides anything."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from ...errors import Error
from ..read import columns
from ..read.columns import Row, Template, flattened, is_list, is_mapping, is_scalar, leave_out
from ..turns import Dialogue, Reader, make_dialogue
from . import answers, pairs
from .cells import with_messages
from .messages import LISTS
from .schemas import numbered, take_setting


class _Choice:
    """The column or template that the user gave for one side of a dialogue."""

    def __init__(self, wanted: str | int, sample: Sequence[Mapping[str, Any]], place: str, is_prompt: bool) -> None:
        self.is_prompt = is_prompt
        positions = list(dict.fromkeys(chain.from_iterable(sample)))
        self.template = Template(wanted, [self._with_best_answers(_cells(row)) for row in sample], place, positions)
        self.column = self.template.column or ""

    def take(self, cells: dict[str, Any], used: set[str], reader: Reader) -> Any:
        """Return the column's value as it is, or the template's text. Add the keys that it took to `used`."""
        if self.column in cells:
            used.add(self.column)
            return cells[self.column]
        single = self._with_best_answers(cells)
        keys = self.template.keys_in(single)
        used.update(keys)
        for key, cell in cells.items():
            is_whole = key in keys and single[key] is cell
            if is_list(cell) and _overlaps(key, keys) and not is_whole:
                answers.count_rivals(key, cell, reader)
        if self.column:
            return single.get(keys.pop())
        return self.template.fill(single, reader.where)

    def _with_best_answers(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Return the cells as a template sees them: the best of several answers stands for all."""
        single = dict(cells)
        for key, cell in cells.items():
            if is_list(cell) and answers.may_be_rivals(key):
                best = answers.best(cell)
                are_options = self.is_prompt and "." not in key  # for the model to choose among
                if not is_scalar(best):  # objects stay whole, but their keys are those of the best
                    single = flattened({key: best}) | single
                elif not are_options:
                    single[key] = best
        return single


def from_columns(
    records: Iterable[Any], prompt: str | int | None, response: str | int, reader: Reader
) -> Iterator[Dialogue]:
    """Read the columns that the user named. Without a `prompt`, that is found as usual, with its persona and tools."""
    rows = columns.unnested(map(_as_row, records), [prompt, response], reader.notes)
    sample = list(islice(rows, columns.SAMPLE_ROWS))
    if not sample:
        return
    place = reader.notes.place
    asking = None if prompt is None else _Choice(prompt, sample, place, is_prompt=True)
    answering = _Choice(response, sample, place, is_prompt=False)
    remedy = pairs.remedy(asking.template.as_text(), response) if asking else ""
    reader.formats["pairs"] = None

    for record in numbered(chain(sample, rows), reader):
        cells = _cells(record)
        used: set[str] = set()
        asked = asking.take(cells, used, reader) if asking else None
        answer = answering.take(cells, used, reader)
        rest = Row({key: cell for key, cell in flattened(record).items() if not _overlaps(key, used)})
        if asking:
            alternatives = pairs.alternatives(asking.column, asked, answer, reader)
            prompts = [pairs.said_by("user", alternative, reader) for alternative in alternatives]
        elif rest.key((*LISTS, *pairs.ANY_PROMPTS)):
            prompts = pairs.take_any_prompts(rest, answer, reader)
        else:
            raise Error(f"Cannot tell which column of {place} holds the prompt. Pass prompt= too.")
        setting = take_setting(Row(None) if asking else rest, reader)
        key = rest.key_like(columns.REJECTED) if pairs.is_chosen(answering.column) else ""
        rejected = pairs.said_by("bot", rest.take(key), reader) if key else []
        for conversation in pairs.exchanges(prompts, answers.chosen(answering.column, answer, reader), reader):
            for dialogue in make_dialogue(conversation, reader):
                yield setting.apply(pairs.with_rejected(dialogue, rejected))
        leave_out([rest.rest], reader.notes, remedy if is_scalar(asked) else "")


def _as_row(record: Any) -> dict[str, Any]:
    """Return a record by the names of its columns. Those of a list are its positions."""
    fields = dict(enumerate(record)) if is_list(record) else Row(record).rest
    return {str(name): value for name, value in with_messages(fields).items()}


def _cells(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that a name can mean: each column, and each inner key at any depth, such as "answer.city"."""
    cells = dict(record)
    if any(map(is_mapping, record.values())):
        for levels in range(1, columns.MOST_LEVELS + 1):
            cells = flattened(record, levels) | cells
    return cells


def _overlaps(key: str, others: Iterable[str]) -> bool:
    """Return True if a key is one of the others, lies within one, or holds one."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)

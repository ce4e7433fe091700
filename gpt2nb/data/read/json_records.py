"""The records in JSON: one a line, in an array, or inside an object that wraps them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...display import MiB
from ...errors import Error
from ..notes import Notes, listed
from . import decoding
from .columns import Numeral, Row, flattened, is_list, is_mapping, is_scalar, leave_out, matching
from .decoding import NotData, too_long

VALUE_LIMIT = 256 * MiB  # characters in one value, such as {"train": [...]}, which is parsed in one go

_DECODER = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, parse_constant=lambda _: None)
# What people leave around records: punctuation, comment lines, code fences, and JavaScript's "const name =".
_FILLER = re.compile(r"(?:[\s,;]+|(?://|```).*|(?:(?:export )?(?:var|let|const) )?[\w$.]{1,200}\s*=)*")
_LONGEST_WORD = 16  # a value or fault this near the end of what was read may only be cut off, as in "-Infin"


def is_json(text: str, is_cut: bool = False) -> bool:
    """Return True if a text is one JSON array or object with only filler around it, or if it `is_cut` may be one."""
    try:
        value, end = _DECODER.raw_decode(text, _past_filler(text, 0))
    except (ValueError, RecursionError):
        return is_cut
    return isinstance(value, list | dict) and _past_filler(text, end) == len(text)


def json_values(pieces: Iterator[str], place: str) -> Iterator[Any]:
    """Yield the items of a file that is one array, or else the values that follow one another in it.

    The standard decoder works on a window of the text, which is doubled when a value does not end inside it.
    """
    text = _take(pieces, decoding.PIECE)
    if not text.startswith("{"):  # the first line must be whole, to tell one array from an array a line
        text += _take(pieces, decoding.RECORD_LIMIT)
    line = 1  # on which the window starts
    at = _past_filler(text, 0)
    first_line, _, others = text[at:].partition("\n")
    in_array = text.startswith("[", at) and not (is_json(first_line) and _past_filler(others, 0) < len(others))
    if in_array:
        at += 1

    def where(index: int) -> str:
        number = line + text.count("\n", 0, index)
        return f"line {number:,} of {place}"

    while True:
        at = _past_filler(text, at)
        fault = None
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            fault = error
            end = len(text) if error.msg.startswith("Unterminated") else error.pos
        except RecursionError:
            raise Error(f"The JSON on {where(at)} nests deeper than Python can follow. Flatten it.") from None
        if end - at > VALUE_LIMIT:
            raise too_long(f"The JSON value on {where(at)}", VALUE_LIMIT)
        if end > len(text) - _LONGEST_WORD and (more := _take(pieces, len(text) - at)):
            line += text.count("\n", 0, at)
            text = text[at:] + more
            at = 0
        elif not fault:
            at = end
            yield value
        elif in_array and text.startswith("]", at):
            rest = text[at + 1 :] + _take(pieces, decoding.PIECE)
            if _past_filler(rest, 0) < len(rest):
                raise Error(f"More follows the array that ends on {where(at)}. Keep one array, or one record a line.")
            return
        elif at < len(text):
            raise Error(
                f"The JSON on {where(fault.pos)} is not valid: {fault.msg.removesuffix(' at')} at "
                f"{text[fault.pos : fault.pos + 30]!r}. Look there for a stray comma or quote, or if the file is cut "
                "short copy it again."
            )
        elif in_array:
            raise Error(f"{place} ends before its closing ], so it is cut short. Copy or export it again.")
        else:
            return


def _take(pieces: Iterator[str], count: int) -> str:
    """Return more than `count` characters, or all that are left."""
    taken = []
    while count >= 0 and (piece := next(pieces, "")):
        taken.append(piece)
        count -= len(piece)
    return "".join(taken)


def _past_filler(text: str, at: int) -> int:
    filler = _FILLER.match(text, at)
    return filler.end() if filler else at


def named_records(value: Mapping[Any, Any], names: Sequence[str], notes: Notes) -> Iterable[Any] | None:
    """Return the records of a lone object, going by the named columns alone, or None if they do not tell."""
    flat = flattened(value)
    found = [[flat[key] for key in matching(list(flat), name)] for name in names]
    if any(is_scalar(cells[0]) for cells in found if cells):
        return [value]
    outermost = [key for key in value if isinstance(key, str)]
    keys = [key for name in names for key in matching(outermost, name)[:1]]
    if not names or len(keys) < len(names) or all(_is_pandas_column(value[key]) for key in keys):
        return None
    if not all(is_list(value[key]) for key in keys):
        return [value]
    lengths = {len(value[key]) for key in keys}
    has_messages = any(Row(cell).key(("role", "from")) for key in keys for cell in value[key][:1])
    if has_messages or len(lengths) > 1:
        return [value]
    table = {key: column for key, column in value.items() if is_list(column) and len(column) in lengths}
    leave_out([value], notes, used=table)
    return (dict(zip(table, row)) for row in zip(*table.values()))


def _is_pandas_column(value: Any) -> bool:
    return is_mapping(value) and all(str(row).isdigit() for row in value)


def records_inside(wrapper: Mapping[Any, Any], notes: Notes) -> Iterable[Any]:
    """Return the records that an object holds: as columns, by their ids, or in a list."""
    members = list(wrapper.values())
    lists = {key: member for key, member in wrapper.items() if isinstance(member, list | tuple) and member}
    nested = {key: member for key, member in lists.items() if isinstance(member[0], Mapping | list | tuple)}
    if "columns" in lists and "data" in nested and not is_mapping(lists["data"][0]):  # pandas' orient="split"
        return (dict(zip(map(str, lists["columns"]), row)) for row in lists["data"])
    if members and all(map(is_mapping, members)):
        keys = dict.fromkeys(key for member in members for key in member)
        if all(str(key).isdigit() for key in keys):  # pandas' default: {column: {row: cell}}
            return ({name: column.get(row) for name, column in wrapper.items()} for row in keys)
        return records_inside(members[0], notes) if len(members) == 1 else members
    if len(nested) < len(lists) == len(members) and len(set(map(len, members))) == 1 and "train" not in lists:
        return (dict(zip(wrapper, row)) for row in zip(*members))  # {column: [cell, ...]}
    choices = nested or lists
    if not choices:
        return [wrapper]
    if len(choices) > 1 and "train" not in choices:
        raise NotData(f"{notes.place} holds several lists: {listed(choices)}. Load it, and pass the one that you want.")
    key = "train" if "train" in choices else next(iter(choices))
    if others := [other for other in wrapper if other != key]:
        notes.add(f"read the list {key!r}, and left out {listed(others)}")
    return choices[key]

"""The records of a JSON or JSON Lines file, one at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from ..display import MiB
from ..errors import Error
from . import decoding
from .notes import Notes, listed

DEPTH_LIMIT = 100
WRAPPER_LIMIT = 256 * MiB
"""The most characters in an object that is the whole file, such as {"train": [...]}. It is parsed in one go."""

# Numbers stay as they were typed, so that a title such as 1984 or 3.10 is text.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_FILLER = re.compile(r"(?:[\s,]+|(?://|```)[^\n]*)+")  # what people leave between records


class _Scanner:
    """A window on the text, which grows only until it holds the next value."""

    def __init__(self, pieces: Iterable[str], place: str) -> None:
        self.pieces, self.place = iter(pieces), place
        self.text, self.at, self.lines_gone = "", 0, 0

    def grow(self) -> bool:
        """Double the unread part, so that parsing a long value again and again stays linear."""
        parts = [self.text[self.at :]]
        wanted = len(parts[0])
        for piece in self.pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        self.lines_gone += self.text.count("\n", 0, self.at)
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def line(self, at: int) -> str:
        number = self.lines_gone + self.text.count("\n", 0, at) + 1
        return f"line {number:,} of {self.place}"

    def past_filler(self, at: int) -> int:
        filler = _FILLER.match(self.text, at)
        return filler.end() if filler else at

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        more = True
        while (end := self.past_filler(self.at)) > len(self.text) - 3 and more:
            self.at = max(self.at, self.text.rfind("\n", self.at, end))
            more = self.grow()
        self.at = end
        return self.text[end : end + 1]

    def value(self, limit: int) -> Any:
        more = True
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise self.too_deep() from None
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and more):
                    raise Error(
                        f"The JSON on {self.line(error.pos)} is not valid: {error.msg.removesuffix(' at')} at "
                        f"{self.text[error.pos : error.pos + 30]!r}. Mend it, or if the file is cut short copy it "
                        "again. If it is plain text, name it .txt."
                    ) from None
                value, end = None, len(self.text)
            if end - self.at > limit:
                raise decoding.too_long(f"The JSON value on {self.line(self.at)}", limit)
            if end > len(self.text) - 3 and more:  # even a number may go on in the next piece
                more = self.grow()
                continue
            brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
            if brackets > DEPTH_LIMIT and _too_deep(value):
                raise self.too_deep()
            self.at = end
            return value

    def too_deep(self) -> Error:
        return Error(f"The JSON on {self.line(self.at)} nests deeper than the limit of {DEPTH_LIMIT}. Flatten it.")

    def has_lines(self) -> bool:
        """Whether the first line is a whole value, with more after it."""
        while (end := self.text.find("\n", self.at)) < 0 or len(self.text[end:].strip()) < 4:
            if len(self.text) > decoding.RECORD_LIMIT or not self.grow():
                break
        end = self.text.find("\n", self.at)
        try:
            _DECODER.raw_decode(self.text[self.at : max(end, 0)])
        except (ValueError, RecursionError):
            return False
        return self.past_filler(end) < len(self.text)


def json_values(pieces: Iterable[str], notes: Notes) -> Iterator[Any]:
    """The items of a file that is one array, or else the values that follow one another in it."""
    scanner = _Scanner(pieces, notes.place)
    first = scanner.peek()
    if not first or scanner.has_lines():
        pass
    elif first != "[":
        yield scanner.value(WRAPPER_LIMIT if first == "{" else decoding.RECORD_LIMIT)
    else:
        scanner.at += 1
        while (following := scanner.peek()) != "]":
            if not following:
                raise Error(f"{notes.place} ends before its closing ], so it is cut short. Copy or export it again.")
            yield scanner.value(decoding.RECORD_LIMIT)
        scanner.at += 1
        if scanner.peek():
            raise Error(
                f"More follows the JSON array, on {scanner.line(scanner.at)}. Keep one array, or one record a line."
            )
    while scanner.peek():
        yield scanner.value(decoding.RECORD_LIMIT)


def unwrapped(values: Iterable[Any], is_record: Callable[[Any], bool], notes: Notes) -> Iterator[Any]:
    """The values, unless they are one mapping for which `is_record` is false: then the records inside that."""
    values = iter(values)
    start = list(islice(values, 2))
    if len(start) == 1 and isinstance(start[0], Mapping) and not is_record(start[0]):
        return iter(_inside(start[0], notes))
    return chain(start, values)


def _inside(wrapper: Mapping[Any, Any], notes: Notes) -> Iterable[Any]:
    parts = list(wrapper.values())
    lists = {key: part for key, part in wrapper.items() if isinstance(part, list | tuple) and part}
    if {"columns", "data"} <= lists.keys() and isinstance(lists["data"][0], list):  # pandas' orient="split"
        return (dict(zip(map(str, lists["columns"]), row)) for row in lists["data"])
    if parts and all(isinstance(part, Mapping) for part in parts):
        if all(str(key).isdigit() for part in parts for key in part):  # pandas' default: {column: {row: value}}
            rows = dict.fromkeys(row for part in parts for row in part)
            return ({key: part.get(row) for key, part in wrapper.items()} for row in rows)
        return _inside(parts[0], notes) if len(parts) == 1 else parts
    nested = {key: part for key, part in lists.items() if isinstance(part[0], Mapping | list | tuple)}
    columns = len(lists) == len(parts) and len({len(part) for part in parts}) == 1
    if columns and len(nested) < len(lists) and "train" not in lists:
        return (dict(zip(wrapper, row)) for row in zip(*parts))
    choices = nested or lists
    if len(choices) > 1 and "train" not in choices:
        raise Error(f"{notes.place} holds several lists: {listed(choices)}. Load it, and pass the one that you want.")
    if not choices:
        return [wrapper]
    key = "train" if "train" in choices else next(iter(choices))
    if others := [other for other in wrapper if other != key]:
        notes.add(f"read the list {key!r}, and left out {listed(others)}")
    return choices[key]


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEPTH_LIMIT):
        children = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)

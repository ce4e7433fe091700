"""Lists and objects that a table's cell holds as text: as JSON, or as pandas' `to_csv` prints them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from ..read.columns import Row, is_list, is_mapping, plain
from ..turns import ROLES

# These may name a role, the type of a part, or a field.
CALLS = ("toolcalls", "toolcall", "functioncall", "tooluse")
RESULTS = ["tool", "function", "observation", "ipython", "toolresult", "toolresponse", "functionresponse"]
RESULTS += ["functionresult", "functioncalloutput"]

_OPENING = re.compile(r"""\s*(\[\s*[{"']|\{\s*["'}])""")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A column from Parquet holds numpy's arrays, which print without commas, or within another value as array([...]).
_NUMPY = re.compile(rf"""(?P<item>{_STRING}|[]}}])(?P<gap>\s+(?=[{{['"]))?|array(?=\()|,\s*dtype=\w+(?=\))""")
_SAID = ("content", "value", "text", "parts", "message", *CALLS)


def unpacked(value: Any) -> Any:
    """Parse the list or object that a string holds. Leave anything else as it is."""
    if not isinstance(value, str) or not _OPENING.match(value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        parsed = ast.literal_eval(_NUMPY.sub(_as_python, value.strip()))
        if isinstance(parsed, list | dict):
            return parsed
    return value


def with_messages(record: Any) -> Any:
    """Return a record in which each cell that holds a list of messages is that list."""
    if not is_mapping(record):
        return record
    lists = {}
    for key, cell in record.items():
        if isinstance(cell, str) and _LIST_OF_OBJECTS.match(cell) and are_messages(parsed := unpacked(cell)):
            lists[key] = parsed
    return {**record, **lists} if lists else record


def are_messages(value: Any) -> bool:
    """Return True for a list of messages. A list of other objects is data, even if they have a `text`."""
    return is_list(value) and len(value) > 0 and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    """Return True for an object that has a known role and something said, or the type of a text or a tool's step."""
    row = Row(value)
    speaker = row.get(row.key(("role", "from", "speaker", "author")))
    role = plain(str(Row(speaker).get("role", speaker)))
    kind = plain(str(row.get("type")))
    is_said = bool(row.key(_SAID))
    if role in ROLES or role in CALLS or role in RESULTS:
        return is_said
    is_text_part = kind in ("text", "inputtext", "outputtext") and "text" in row
    return is_text_part or (kind in (*CALLS, *RESULTS) and bool(row.key(("callid", "tooluseid", "id"))))


def _as_python(found: re.Match[str]) -> str:
    return (found["item"] or "") + (", " if found["gap"] else "")

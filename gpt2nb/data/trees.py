"""Messages that name their parent form a tree, of which a dialogue follows one path."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .fields import Row, as_number, is_list, is_mapping, plain
from .messages import TEXTS, is_unwanted
from .notes import Notes

# The names of fields, in plain form.
_NODE = r"(message|msg|node|leaf|turn|comment|post)*(id|uuid|key|ref)?"
PARENT = re.compile(rf"(parent|prev|previous){_NODE}")
CURRENT = re.compile(rf"(current|active|selected|head)(?=.){_NODE}")
_QUOTE = re.compile(r"(in)?repl(y|ies)to(id)?")  # in a chat, only the odd message has one
_ID = re.compile(r".*(id|key|ref|node|no|number|index)")
_CHILDREN = ("replies", "children")


def paths(messages: Sequence[Any], current: Any, notes: Notes) -> list[list[Any]] | None:
    """Return one path through each tree, or None if the messages form none. A path leads to `current` if it can."""
    if not any(map(_is_link, {name for message in messages if is_mapping(message) for name in message})):
        return None
    rows = [Row(message) for message in messages]
    parents, index_of = _parents(rows)
    if not parents:
        return None
    children = defaultdict(list)
    for index, parent in parents.items():
        children[parent].append(index)
    chosen: set[int] = set()
    end = node = index_of.get(_as_id(current))
    while node is not None and node not in chosen:
        chosen.add(node)
        node = parents.get(node)

    def merit(index: int) -> tuple[object, ...]:
        """Without a verdict, a reply that was answered wins, and then the last, since it replaced the others."""
        return index in chosen, *rating(rows[index]), index in children, index

    found = []
    for root in (index for index in range(len(rows)) if index not in parents):
        path = [root]
        while path[-1] in children and path[-1] != end:
            path.append(max(children[path[-1]], key=merit))
        found.append([rows[index].rest for index in path])
    notes.add("followed one path through each tree, and left out {}", "rival message", len(rows) - sum(map(len, found)))
    return [[each for each in path if each.get("message", "") is not None] for path in found]  # a root may be empty


def rating(row: Row) -> tuple[bool, float, float]:
    """Return what the file says of one of several rival replies. Higher is better."""
    rank = as_number(row.get("rank"), math.inf)
    score = as_number(row.get(row.key(("score", "rating", "votes", "upvotes"))), -math.inf)
    return not is_unwanted(row), -rank, score


@lru_cache(1024)
def _is_link(name: object) -> bool:
    return bool(PARENT.fullmatch(plain(name)) or _QUOTE.fullmatch(plain(name)) or plain(name) in _CHILDREN)


def _parents(rows: list[Row]) -> tuple[dict[int, int], dict[str, int]]:
    """Return each message's parent and each id's message, as indices. Replies within a message are added to `rows`."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    columns = {key: [_as_id(row.get(key)) for row in rows] for key in keys if _is_link(key) or _ID.fullmatch(key)}
    links = [columns[key] for key in filter(PARENT.fullmatch, keys)]
    links += [columns[key] for key in filter(_QUOTE.fullmatch, keys) if columns[key].count("") <= len(rows) / 2]
    named = links[0] if links else [""] * len(rows)
    # The ids are in the column that holds most of the parents' names, and of those the one that repeats least.
    candidates = [column for key, column in columns.items() if not _is_link(key)]
    ids = max(
        candidates, key=lambda column: (len(set(column).intersection(named) - {""}), len(set(column))), default=[]
    )
    index_of = {each: index for index, each in enumerate(ids) if each}
    parents = {}
    for index, (own, parent) in enumerate(zip(ids, named)):
        if own:
            index_of[own] = index  # ids may start again in each conversation
        if parent in index_of:
            parents[index] = index_of[parent]
    for index, row in enumerate(rows):
        key = row.key(_CHILDREN)
        if is_list(row.get(key)) and all(Row(reply).key(TEXTS) for reply in row[key]):
            for reply in row.take(key):
                parents[len(rows)] = index
                rows.append(Row(reply))
    return parents, index_of


def _as_id(value: Any) -> str:
    return "" if value is None else str(value).removesuffix(".0")  # pandas makes floats of a column with gaps

"""Messages that name their parent form a tree, of which a dialogue follows one path."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .fields import Row, as_number, is_list, is_mapping, plain
from .messages import TEXTS, is_unwanted
from .notes import Notes

_IDS = ("messageid", "msgid", "nodeid", "commentid", "postid", "id", "uuid")
PARENTS = ("parentid", "parent", "parentmessageid", "parentmsgid", "parentuuid", "parentmessageuuid", "parentnode")
_QUOTES = ("replyto", "replytoid", "inreplyto", "inreplytoid")  # in a chat, only the odd message has one
_LINKS = frozenset({*PARENTS, *_QUOTES, "replies", "children"})
CURRENT = ("currentnode", "currentid", "currentmessageid", "currentleafmessageuuid", "currentleaf")


def paths(messages: Sequence[Any], current: Any, notes: Notes) -> list[list[Any]] | None:
    """Return one path through each tree, or None if the messages form none. A path leads to `current` if it can."""
    names = {name for message in messages if is_mapping(message) for name in message}
    if _LINKS.isdisjoint(map(plain, names)):
        return None
    rows = [Row(message) for message in messages]
    parents = _parents(rows)
    if not parents:
        return None
    children = defaultdict(list)
    for index, parent in parents.items():
        children[parent].append(index)
    chosen: set[int] = set()
    node = next((index for index, row in enumerate(rows) if current and _id(row, _IDS) == str(current)), None)
    while node is not None and node not in chosen:
        chosen.add(node)
        node = parents.get(node)

    def merit(index: int) -> tuple[object, ...]:
        """Without a verdict, a reply that was answered wins, and then the last, since it replaced the others."""
        return index in chosen, *rating(rows[index]), index in children, index

    found = []
    for root in (index for index in range(len(rows)) if index not in parents):
        path = [root]
        while path[-1] in children and (not current or _id(rows[path[-1]], _IDS) != str(current)):
            path.append(max(children[path[-1]], key=merit))
        found.append([rows[index].rest for index in path])
    notes.add("followed one path through each tree, and left out {}", "rival message", len(rows) - sum(map(len, found)))
    return [[each for each in path if each.get("message", "") is not None] for path in found]  # a root may be empty


def rating(row: Row) -> tuple[bool, float, float]:
    """Return what the file says of one of several rival replies. Higher is better."""
    rank = as_number(row.get("rank"), math.inf)
    score = as_number(row.get(row.key(("score", "rating", "votes", "upvotes"))), -math.inf)
    return not is_unwanted(row), -rank, score


def _parents(rows: list[Row]) -> dict[int, int]:
    """Return the index of each message's parent. Replies that a message holds within itself are added to `rows`."""
    quoting = sum(bool(_id(row, _QUOTES)) for row in rows)
    keys = (*PARENTS, *_QUOTES) if 2 * quoting >= len(rows) else PARENTS
    index_of = {_id(row, _IDS): index for index, row in enumerate(rows)}
    parents, latest = {}, dict[str, int]()
    for index, row in enumerate(rows):
        parent = _id(row, keys)
        if parent and parent in index_of and index not in parents:
            parents[index] = latest.get(parent, index_of[parent])  # ids may start again in each conversation
        latest[_id(row, _IDS)] = index
        key = row.key(("replies", "children"))
        if is_list(row.get(key)) and all(Row(reply).key(TEXTS) for reply in row[key]):
            for reply in row.take(key):
                parents[len(rows)] = index
                rows.append(Row(reply))
    return parents


def _id(row: Row, keys: Sequence[str]) -> str:
    value = row.get(row.key(keys))
    return "" if value is None else str(value).removesuffix(".0")  # pandas makes floats of a column with gaps

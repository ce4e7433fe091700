"""Messages that name their parent form a tree, of which a dialogue follows one path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from ..notes import Notes
from ..read.columns import Row, is_list, is_mapping, plain
from .answers import rating
from .messages import TEXTS

# The names of fields, in plain form.
_NODE = r"(message|msg|node|leaf|turn|comment|post)*(id|uuid|key|ref)?"
PARENT = re.compile(rf"(parent|prev|previous){_NODE}")
CURRENT = re.compile(rf"(current|active|selected|head)(?=.){_NODE}")
_QUOTE = re.compile(r"(in)?repl(y|ies)to(id)?")  # in a chat, only the odd message has one
_ID = re.compile(r".*(id|key|ref|node|no|number|index)")
_CHILDREN = ("replies", "children")


def is_tree(value: Any) -> bool:
    """Return True for a mapping from ids to messages that name their parents."""
    return is_mapping(value) and any(Row(node).key_like(PARENT) for node in islice(value.values(), 2))


def paths(messages: Sequence[Any], current: Any, notes: Notes) -> list[list[Any]]:
    """Return one path through each tree, or none if the messages form no tree. A path leads to `current` if it can."""
    if not any(_is_link(name) for message in messages if is_mapping(message) for name in message):
        return []
    rows = [Row(message) for message in messages]
    ids, parents = _links(rows)
    _add_inner_replies(rows, parents)
    if not parents:
        return []
    children = defaultdict(list)
    for child, parent in parents.items():
        children[parent].append(child)
    end = ids.get(_as_id(current))
    chosen = set()
    node = end
    while node is not None and node not in chosen:
        chosen.add(node)
        node = parents.get(node)

    def merit(node: int) -> tuple[object, ...]:
        """Without a verdict, a reply that was answered wins, and then the last, since it replaced the others."""
        return node in chosen, *rating(rows[node]), node in children, node

    found = [[root] for root in range(len(rows)) if root not in parents]
    for path in found:
        while path[-1] in children and path[-1] != end:
            path.append(max(children[path[-1]], key=merit))
    notes.add("followed one path through each tree, and left out {}", "rival message", len(rows) - sum(map(len, found)))
    # A root may be an empty envelope.
    return [[rows[node].rest for node in path if rows[node].get("message", "") is not None] for path in found]


@lru_cache(1024)
def _is_link(name: object) -> bool:
    return bool(PARENT.fullmatch(plain(name)) or _QUOTE.fullmatch(plain(name)) or plain(name) in _CHILDREN)


def _links(rows: list[Row]) -> tuple[dict[str, int], dict[int, int]]:
    """Return each id's message and each message's parent, as indices."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [_as_id(row.get(key)) for row in rows] for key in keys if _is_link(key) or _ID.fullmatch(key)}
    links = [columns[key] for key in filter(PARENT.fullmatch, keys)]
    links += [columns[key] for key in filter(_QUOTE.fullmatch, keys) if columns[key].count("") <= len(rows) / 2]
    parent_ids = links[0] if links else [""] * len(rows)

    def likelihood(column: list[str]) -> tuple[int, int]:
        """The ids are in the column that holds most of the parents' ids, and of those the one that repeats least."""
        return len(set(column).intersection(parent_ids) - {""}), len(set(column))

    own_ids = max((column for key, column in columns.items() if not _is_link(key)), key=likelihood, default=[])
    ids = {own: index for index, own in enumerate(own_ids) if own}
    parents = {}
    for index, (own, parent) in enumerate(zip(own_ids, parent_ids)):
        if own:
            ids[own] = index  # ids may start again in each conversation
        if parent in ids:
            parents[index] = ids[parent]
    return ids, parents


def _add_inner_replies(rows: list[Row], parents: dict[int, int]) -> None:
    """Add the replies that messages hold within themselves, and so on down."""
    for index, row in enumerate(rows):
        key = row.key(_CHILDREN)
        if is_list(row.get(key)) and all(Row(reply).key(TEXTS) for reply in row[key]):
            for reply in row.take(key):
                parents[len(rows)] = index
                rows.append(Row(reply))


def _as_id(value: Any) -> str:
    return "" if value is None else str(value).removesuffix(".0")  # pandas makes floats of a column with gaps

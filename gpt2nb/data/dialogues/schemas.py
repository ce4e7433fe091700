"""The shapes in which records hold dialogues. Each is recognised by its fields, and read into lists of messages."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

from ...errors import Error
from ..notes import listed
from ..read.columns import REJECTED, Row, as_number, has_content, is_list, is_mapping, is_scalar, leave_out, plain
from ..read.decoding import NotData
from ..turns import Dialogue, Message, Reader, make_dialogue
from . import exports, messages, pairs, trees
from .cells import unpacked, with_messages
from .labels import LABEL_NAMES
from .messages import LISTS, SPEAKERS, TEXTS, TIMES, as_list, read_messages, take_turns

HEADER_NAMES = frozenset({"context", "chosen", *LISTS, *SPEAKERS, *TEXTS, *LABEL_NAMES, *chain(*pairs.NAMES)})
TURN = "one turn a row"

_PERSONAS = ("personality", "persona", "system", "systemprompt", "systeminstruction")
_BODIES = ("text", "body", "content")
_GROUP = re.compile(r"(dialog(ue)?|conv(ersation)?|chat|thread|episode|scene)(id|no\.?|number)?")
_MOST_LEVELS = 6  # of records within records
_TOOLS = ("tools", "functions")


class Setting(NamedTuple):
    """What holds for all the dialogues of a record."""

    persona: tuple[str, ...]
    tools: tuple[dict[str, Any], ...]

    def apply(self, dialogue: Dialogue) -> Dialogue:
        if not self.persona and not self.tools:
            return dialogue
        return replace(dialogue, persona=(*self.persona, *dialogue.persona), tools=self.tools)


def shape(record: Any) -> str | None:
    """Return the name of the format that a record is in, if it is a known one."""
    if is_list(record):
        return "messages" if messages.is_message_list(record) else "lists of turns"
    row = Row(record)
    pair = pairs.keys_of(row)
    if pairs.chosen_key(row) and (not pair or row.key_like(REJECTED)):
        return "preferences"
    if (turns := take_turns(row)) is not None:
        keys = {key for turn in turns if is_mapping(turn) for key in turn}
        return "PersonaChat" if "history" in map(plain, keys) else shape(turns)
    if "response" in row and "context" in row and not row.key(pairs.ASKS):
        return "DialoGPT's table"
    if pair:
        return "pairs"
    signs = [row.key(SPEAKERS), row.key(TEXTS), row.key(TIMES), row.key_like(trees.PARENT)]
    return TURN if sum(map(bool, signs)) > 1 else None


def inner_records(record: Any, levels: int = _MOST_LEVELS) -> list[dict[str, Any]]:
    """Return the dialogues within a record that is none itself. Each gets the other fields of those around it."""
    if not is_mapping(record) or not levels:
        return []
    found: list[dict[str, Any]] = []
    outer = {}
    for key, value in record.items():
        inner = [] if plain(key) in (*_PERSONAS, *_TOOLS) else _records_in(value, levels)
        found += inner
        if not inner:
            is_passage = plain(key) in _BODIES and is_scalar(value)  # above questions, a text is what they ask about
            outer["passage" if is_passage else key] = value
    return [outer | inner for inner in found]


def _records_in(value: Any, levels: int) -> list[dict[str, Any]]:
    """Return the dialogues that one field holds."""
    members = as_list(value)
    if trees.is_tree(value):
        return [{"messages": [{"id": key, **Row(node).rest} for key, node in value.items()]}]
    if members and _is_turn(members[0]):
        return [{"messages": members}]
    found: list[dict[str, Any]] = []
    for member in filter(is_mapping, members):
        found += inner_records(member, levels - 1) if shape(member) in (None, TURN) else [dict(member)]
    return found


def from_records(records: Iterable[Any], reader: Reader) -> Iterator[Dialogue]:
    """Read JSON values or table rows of any known shape."""
    for kind, group in groupby(_shaped(records, reader), key=lambda pair: pair[0]):
        reader.formats[kind] = None
        if kind == TURN:
            for conversation in _read_turn_rows([record for _, record in group], reader):
                yield from make_dialogue(conversation, reader)
            continue
        for _, record in group:
            row = Row({"turns": record} if is_list(record) else record)
            if _take_verdict(row, kind):
                yield from _dialogues(kind, row, reader)
            else:
                reader.skip("record", "that it marks as unwanted")


def numbered(records: Iterable[Any], reader: Reader) -> Iterator[Any]:
    """Yield the records, and tell the reader which one it is at."""
    for number, record in enumerate(records, 1):
        reader.record = number
        yield record


def _shaped(records: Iterable[Any], reader: Reader) -> Iterator[tuple[str, Any]]:
    """Yield each record with its shape, and in place of a nested record those within it."""
    found_any = False
    for record in numbered(map(with_messages, records), reader):
        kind = shape(record)
        may_nest = kind is None or (kind == TURN and not Row(record).key(TEXTS))
        inner = inner_records(record) if may_nest else []
        if inner:
            yield from ((shape(each) or TURN, each) for each in inner)
        elif kind:
            yield kind, record
        else:
            _skip_or_refuse(record, found_any, reader)
        found_any = found_any or bool(inner or kind)


def _skip_or_refuse(record: Any, follows_dialogues: bool, reader: Reader) -> None:
    """Count a record of no known shape if it is just empty, and otherwise raise an error."""
    row = Row(record)
    has_no_turns = row.key(LISTS) and not any(has_content(row.get(key)) for key in LISTS)
    has_empty_list = any(is_list(value) and not has_content(value) for value in row.values())
    if record is None or (is_mapping(record) and not any(map(has_content, row.values()))):
        reader.skip("record", "without text")
    elif has_no_turns or (follows_dialogues and has_empty_list):
        reader.skip("record", "that lacked turns")
    else:
        has = f"has {listed(record)}" if row else f"is of type {type(record).__name__}"
        raise (Error if follows_dialogues else NotData)(
            f"{reader.where} is not a dialogue: it {has}. Name its columns with prompt= and response=. Known are "
            "lists of turns; 'messages' with 'role' and 'content'; 'instruction' and 'output'; 'speaker' and "
            "'text'; and 'response', 'context', 'context/0', ... For text that is no conversation, use read."
        )


def _take_verdict(row: Row, kind: str) -> bool:
    """Return False for an unpaired preference whose `label` is false. In any other record, a label is only data."""
    label = str(row.get("label")).strip().lower()
    verdict = {"true": True, "false": False}.get(label)
    if kind == "pairs" and pairs.keys_of(row) == ("prompt", "completion"):  # trl's, in which 0 is false
        verdict = {1.0: True, 0.0: False}.get(as_number(label, -1), verdict)
    elif kind != "messages":
        return True
    if verdict is not None:
        row.take("label")
    return verdict is not False


def _dialogues(kind: str, row: Row, reader: Reader) -> Iterator[Dialogue]:
    """Make a record's dialogues, with the fields that any record may have: a persona, tools and reasoning."""
    conversations = list(_READERS[kind](row, reader))
    rejected = pairs.take_rejected(row, reader) if kind == "preferences" else []
    for key in filter(REJECTED.fullmatch, row):
        reader.notes.add("does not learn {}", "rejected answer", has_content(row.take(key)) and not rejected)
    setting = take_setting(row, reader)
    thought = messages.take_reasoning(row, reader)
    for conversation in conversations:
        for dialogue in make_dialogue(conversation, reader):
            dialogue = pairs.with_rejected(dialogue, rejected)
            yield setting.apply(_with_reasoning(dialogue, thought) if thought else dialogue)
    if row.rest:
        leave_out([row.rest], reader.notes, pairs.pair_remedy(row) if kind == "pairs" else "")


def _with_reasoning(dialogue: Dialogue, thought: str) -> Dialogue:
    """Give a record's reasoning to its last reply."""
    return replace(dialogue, reasoning={dialogue.replies[-1]: thought, **dialogue.reasoning})


def take_setting(row: Row, reader: Reader) -> Setting:
    instructions = read_messages(as_list(row.take(*_PERSONAS)), reader, ["system"])
    return Setting(tuple(message.text for message in instructions if message.text), _take_tools(row))


def _take_tools(row: Row) -> tuple[dict[str, Any], ...]:
    key = row.key(_TOOLS)
    tools = as_tools(messages.as_json(unpacked(row[key]))) if key else None
    if tools is None:
        return ()
    row.take(key)
    return tools


def as_tools(schemas: object) -> tuple[dict[str, Any], ...] | None:
    """Return a list of tools' schemas in the form that templates take, or None if it is no such list."""
    if not isinstance(schemas, list | tuple) or not all(isinstance(schema, dict) for schema in schemas):
        return None
    declared = [Row(schema).get("functiondeclarations") or [schema] for schema in schemas]  # Gemini groups them
    schemas = list(chain.from_iterable(declared))
    return tuple(each if "function" in each else {"type": "function", "function": each} for each in schemas)


def _read_turns(row: Row, reader: Reader) -> Iterator[list[Message]]:
    """Read a record's list of turns or messages."""
    turns = take_turns(row) or []
    paths = trees.paths(turns, row.take(row.key_like(trees.CURRENT)), reader.notes)
    for path in paths or [turns]:
        yield from exports.conversations(read_messages(path, reader), reader.notes, in_order=bool(paths))


def _read_turn_rows(records: list[Any], reader: Reader) -> Iterator[list[Message]]:
    """Read rows of one turn each. A conversation lasts until its id changes, and a thread is one of its own."""

    def take_conversation_id(row: Row) -> list[Any]:
        return [row.take(key) for key in row if _GROUP.fullmatch(key) and key != row.key(TEXTS)]

    paths = trees.paths(records, None, reader.notes)
    for rows in paths or (rows for _, rows in groupby(records, lambda record: take_conversation_id(Row(record)))):
        threads: dict[str, list[Message]] = defaultdict(list)
        for record in rows:
            row = Row(record)
            take_conversation_id(row)
            threads[str(record.get("thread_ts"))] += read_messages([row.rest], reader)
        for thread in filter(None, threads.values()):
            yield from exports.conversations(thread, reader.notes, in_order=bool(paths))


def _read_persona_chat(record: Row, reader: Reader) -> list[list[Message]]:
    """Read histories and their candidates, the true reply last. Growing histories are one conversation."""
    conversations: list[list[Message]] = []
    for row in map(Row, take_turns(record) or []):
        history = [reader.text(turn) for turn in as_list(row.take("history"))]
        *wrong, reply = [reader.text(candidate) for candidate in as_list(row.take("candidates"))] or [""]
        leave_out([row.rest], reader.notes)
        if not (history and all(history) and reply):
            reader.skip("utterance", "with a missing or empty history, turn or reply")
            continue
        so_far = [message.text for message in conversations[-1]] if conversations else []
        if not so_far or history[: len(so_far)] != so_far:
            conversations.append([])
        said = conversations[-1]
        for turn in history[len(said) :]:
            said.append(Message(str(len(said) % 2), turn, is_history=True))
        distractors = tuple(text for text in wrong if text and text != reply)
        said.append(Message(str(len(said) % 2), reply, distractors=distractors))
    return conversations


def _is_turn(value: Any) -> bool:
    row = Row(value)
    return bool(row.key(SPEAKERS) and row.key(TEXTS)) and shape(value) == TURN


_READERS: dict[str, Callable[[Row, Reader], Iterable[list[Message]]]] = {
    "lists of turns": _read_turns,
    "messages": _read_turns,
    "PersonaChat": _read_persona_chat,
    "DialoGPT's table": pairs.read_table_row,
    "preferences": pairs.read_preference,
    "pairs": pairs.read_pair,
}

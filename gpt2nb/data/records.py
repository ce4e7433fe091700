"""The shapes in which records hold dialogues, and how each is read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, groupby, islice
from typing import Any

from ..errors import Error
from . import fields, messages, pairs, trees
from .decoding import NotData
from .fields import REJECTED, Row, Template, has_content, is_list, is_mapping, is_scalar, leave_out, plain
from .messages import LISTS, SPEAKERS, TEXTS, TIMES, read_message, take_turns
from .notes import listed
from .transcripts import role_messages
from .turns import BOTS, Dialogue, Message, TurnReader

_PERSONAS = ("personality", "persona", "system", "systemprompt", "systeminstruction")
_BODIES = ("text", "body", "content")
_TOOLS = ("tools", "functions")
_GROUP = re.compile(r"(dialog(ue)?|conv(ersation)?|chat|thread|episode|scene)(id|no\.?|number)?")
HEADER_NAMES = frozenset({"context", "chosen", *LISTS, *SPEAKERS, *TEXTS, *chain(*pairs.NAMES)})

TURN = "one turn a row"
_MOST_LEVELS = 6  # of records within records
_REMEDY = "To train on it, pass prompt= and response=, with its name in braces in one of them"


def shape(record: Any) -> str | None:
    """Return the name of the format that a record is in, if it is a known one."""
    if is_list(record):
        return "messages" if messages.is_message_list(record) else "lists of turns"
    row = Row(record)
    turns = take_turns(row)
    pair = pairs.keys_of(row)
    if pairs.chosen_key(row) and (not pair or row.key_like(REJECTED)):
        return "preferences"
    if turns is not None:
        keys = {key for turn in turns[:20] if is_mapping(turn) for key in turn}
        return "PersonaChat" if "history" in map(plain, keys) else shape(turns)
    if "response" in row and "context" in row and not row.key(pairs.ASKS):
        return "DialoGPT's table"
    if pair:
        return "pairs"
    known = [row.key(SPEAKERS), row.key(TEXTS), row.key(TIMES), row.key_like(trees.PARENT)]
    return TURN if sum(map(bool, known)) > 1 else None


def inner_records(record: Any, levels: int = _MOST_LEVELS) -> list[dict[str, Any]]:
    """Return the dialogues within a record that is none itself. Each gets the plain fields of those around it."""
    if not isinstance(record, Mapping) or not levels:
        return []
    found: list[dict[str, Any]] = []
    for value in record.values():
        members = list(value) if is_list(value) else [value]
        if is_tree(value):
            found.append({"messages": [{"id": key, **node} for key, node in value.items()]})
        elif members and _is_turn(members[0]):
            found.append({"messages": members})
        else:
            for member in (each for each in members if isinstance(each, Mapping)):
                found += inner_records(member, levels - 1) if shape(member) in (None, TURN) else [dict(member)]
    # Above questions, a text is the passage that they ask about.
    outer = {"passage" if plain(key) in _BODIES else key: value for key, value in record.items() if is_scalar(value)}
    return [outer | inner for inner in found]


def is_tree(value: Any) -> bool:
    """Return True for messages by their ids, which name their parents."""
    return is_mapping(value) and any(Row(node).key_like(trees.PARENT) for node in islice(value.values(), 2))


def from_records(records: Iterable[Any], reader: TurnReader) -> Iterator[Dialogue]:
    """Read JSON values or table rows of any known shape."""
    for kind, group in groupby(_shaped(records, reader), key=lambda pair: pair[0]):
        if kind == TURN:
            yield from _from_turn_rows([record for _, record in group], reader)
        else:
            for _, record in group:
                yield from _from_record(record, kind, reader)


def from_columns(
    records: Iterable[Any], prompt: str | int | None, response: str | int, reader: TurnReader
) -> Iterator[Dialogue]:
    """Read the columns that the user named. Without a `prompt`, that is found as usual."""
    mappings = (dict(enumerate(each)) if is_list(each) else Row(each).rest for each in _numbered(records, reader))
    rows = fields.unnested(mappings, fields.named_in(prompt, response), reader.notes)
    sample = list(islice(rows, fields.SAMPLE_ROWS))
    template_of = cache(lambda wanted: Template(wanted, list(map(pairs.columns, sample)), reader.notes.place))
    reader.formats["pairs"] = None

    def take(wanted: str | int, row: Row, cells: dict[str, Any], used: set[str]) -> Any:
        if isinstance(wanted, str) and not is_scalar(row.get(plain(wanted))):  # messages, or several answers
            used.update(key for key in cells if plain(key.partition(".")[0]) == plain(wanted))
            return pairs.take_response(row, plain(wanted), reader)
        used.update(template_of(wanted).keys_in(cells))
        return template_of(wanted).fill(cells, reader.where)

    for record in chain(sample, rows):
        row, cells, used = Row(record), pairs.columns(record), set[str]()
        asked = None if prompt is None else take(prompt, row, cells, used)
        answer = take(response, row, cells, used)
        rest = Row({key: cell for key, cell in cells.items() if key not in used})
        if prompt is None:
            if not rest.key((*LISTS, *pairs.ASKS, "input")):
                raise Error(f"Cannot tell which column of {reader.notes.place} holds the prompt. Pass prompt= too.")
            asked = _take_any_prompt(rest, reader)
        remedy = _REMEDY if is_scalar(asked) else ""
        yield from _finished(pairs.exchange(asked, answer, reader), rest, reader, remedy)


def _numbered(records: Iterable[Any], reader: TurnReader) -> Iterator[Any]:
    for number, record in enumerate(records, 1):
        reader.where = f"Record {number:,} of {reader.notes.place}"
        yield record


def _shaped(records: Iterable[Any], reader: TurnReader) -> Iterator[tuple[str, Any]]:
    """Yield each record with its shape, and in place of a nested record those within it."""
    found_any = False
    for record in _numbered(records, reader):
        kind = shape(record)
        may_nest = kind is None or (kind == TURN and not Row(record).key(TEXTS))
        inner = [(shape(each) or TURN, each) for each in inner_records(record)] if may_nest else []
        if shaped := inner or ([(kind, record)] if kind else []):
            found_any = True
            reader.formats[shaped[0][0]] = None
            yield from shaped
            continue
        row = Row(record)
        has_no_turns = row.key(LISTS) and not any(has_content(row.get(key)) for key in LISTS)
        has_empty_list = any(is_list(value) and not has_content(value) for value in row.values())
        if record is None or (is_mapping(record) and not any(map(has_content, row.values()))):
            reader.notes.add("skipped {} without text", "record")
        elif has_no_turns or (found_any and has_empty_list):
            reader.notes.add("skipped {} that lacked turns", "record")
        else:
            has = f"has {listed(record)}" if row else f"is of type {type(record).__name__}"
            raise (Error if found_any else NotData)(
                f"{reader.where} is not a dialogue: it {has}. Name its columns with prompt= and response=. Known are "
                "lists of turns; 'messages' with 'role' and 'content'; 'instruction' and 'output'; 'speaker' and "
                "'text'; and 'response', 'context', 'context/0', ... For text that is no conversation, use read."
            )


def _from_turn_rows(records: list[Any], reader: TurnReader) -> Iterator[Dialogue]:
    def group(record: Any) -> list[Any]:
        row = Row(record)
        return [value for key, value in row.items() if _GROUP.fullmatch(key) and key != row.key(TEXTS)]

    paths = trees.paths(records, None, reader.notes)
    for rows in paths if paths is not None else (rows for _, rows in groupby(records, group)):
        threads: dict[str, list[Message]] = defaultdict(list)
        for record in rows:
            threads[str(record.get("thread_ts"))] += read_message(record, 0, reader)
        for thread in filter(None, threads.values()):
            yield from reader.chat(thread, in_order=paths is not None)


def _from_record(record: Any, kind: str, reader: TurnReader) -> Iterator[Dialogue]:
    row = Row(record)
    remedy = ""
    if kind == "PersonaChat":
        dialogues = _persona_chat(take_turns(row), reader)
    elif kind == "DialoGPT's table":
        dialogues = _table_row(row, reader)
    elif kind == "preferences":
        dialogues = _preference(row, reader)
    elif kind == "pairs":
        ask, answer = pairs.keys_of(row)
        response = pairs.take_response(row, answer, reader)
        remedy = _REMEDY if is_scalar(row[ask]) else ""
        dialogues = pairs.exchange(pairs.take_prompt(row, ask, reader), response, reader)
    else:
        dialogues = _conversation(take_turns(row) if row else record, row.get(row.key_like(trees.CURRENT)), reader)
    yield from _finished(dialogues, row, reader, remedy)


def _finished(dialogues: Iterator[Dialogue], row: Row, reader: TurnReader, remedy: str) -> Iterator[Dialogue]:
    """Apply the fields that any record may have beside its turns: marks, a persona, tools and reasoning."""
    if not _has_extras(tuple(row)):
        yield from dialogues
        leave_out([row.rest], reader.notes, remedy)
        return
    if messages.is_unwanted(row):
        reader.notes.add("skipped {} that it marks as unwanted", "record")
        return
    if str(row.get("label")) == "0":
        reader.notes.add("learns {} with the label 0", "record", detail=". To leave one out, make its label false")
    system = row.take(*_PERSONAS)
    if is_mapping(system):  # it has parts, like a message
        system = read_message({"role": "system", **system}, 0, reader)[-1].text
    persona = reader.texts(system)
    tools = _take_tools(row)
    thought = messages.take_reasoning(row, reader)
    for key in filter(REJECTED.fullmatch, row):
        reader.notes.add("does not learn {}", "rejected answer", has_content(row.take(key)))
    for dialogue in dialogues:
        if thought:
            dialogue = replace(dialogue, reasoning={dialogue.replies[-1]: thought, **dialogue.reasoning})
        if persona or tools:
            dialogue = replace(dialogue, persona=(*filter(None, persona), *dialogue.persona), tools=tools)
        yield dialogue
    leave_out([row.rest], reader.notes, remedy)


@lru_cache(256)
def _has_extras(keys: tuple[str, ...]) -> bool:
    extras = (*_PERSONAS, *_TOOLS, *messages.REASONING)
    return any(key in extras or messages.is_mark(key) or REJECTED.fullmatch(key) for key in keys)


def _conversation(turns: Sequence[Any], current: Any, reader: TurnReader) -> Iterator[Dialogue]:
    paths = trees.paths(turns, current, reader.notes)
    for path in [turns] if paths is None else paths:
        yield from reader.chat(messages.read_messages(path, reader), in_order=paths is not None)


def _preference(row: Row, reader: TurnReader) -> Iterator[Dialogue]:
    chosen = row.take(pairs.chosen_key(row))
    prompt = _take_any_prompt(row, reader)
    if isinstance(chosen, str) and not has_content(prompt):  # it is the whole transcript
        chosen = role_messages(chosen)
    if messages.is_message_list(prompt) and plain(messages.speaker_of(Row(prompt[-1]))) in BOTS:
        return _conversation(prompt, None, reader)  # the messages end in the chosen reply already
    return pairs.exchange(prompt, chosen, reader)


def _take_any_prompt(row: Row, reader: TurnReader) -> Any:
    turns = take_turns(row)
    if turns is None:
        return pairs.take_prompt(row, row.key((*pairs.ASKS, "input")), reader)
    return messages.alternating(turns, first="user" if len(turns) % 2 else "bot")


def _table_row(row: Row, reader: TurnReader) -> Iterator[Dialogue]:
    """Read DialoGPT's columns, which run from newest to oldest: response, context, context/0, context/1, ..."""
    older = {int(found[1]): key for key in row if (found := re.fullmatch(r"context[/.]?(\d+)", key))}
    turns = [reader.text(row.take(older[number])) for number in sorted(older, reverse=True)]
    turns += [*reader.texts(row.take("context")), reader.text(row.take("response"))]
    while turns and not turns[0]:  # a short history leaves the oldest columns empty
        del turns[0]
    last = len(turns) - 1
    return reader.dialogue([Message(str(at % 2), turn, is_history=at < last) for at, turn in enumerate(turns)])


def _persona_chat(utterances: Sequence[Any], reader: TurnReader) -> Iterator[Dialogue]:
    """Read histories and their candidates, the true reply last. Growing histories are one dialogue."""
    found: list[tuple[list[str], dict[int, tuple[str, ...]]]] = []
    for row in map(Row, utterances):
        history, candidates = reader.texts(row.take("history")), reader.texts(row.take("candidates"))
        leave_out([row.rest], reader.notes)
        if not (history and candidates and all(history) and candidates[-1]):
            reader.notes.add("skipped {} with a missing or empty history, turn or reply", "utterance")
            continue
        if not found or history[: len(found[-1][0])] != found[-1][0]:
            found.append(([], {}))
        turns, wrong = found[-1]
        turns[:] = [*history, candidates[-1]]
        wrong[len(history)] = tuple(each for each in candidates if each and each != candidates[-1])
    for turns, wrong in found:
        yield Dialogue(tuple(turns), (), tuple(wrong), {at: each for at, each in wrong.items() if each})


def _take_tools(row: Row) -> tuple[dict[str, Any], ...]:
    key = row.key(_TOOLS)
    schemas = key and messages.json_value(row[key])
    if not isinstance(schemas, list) or not all(isinstance(schema, dict) for schema in schemas):
        return ()
    row.take(key)
    return tuple(each if "function" in each else {"type": "function", "function": each} for each in schemas)


def _is_turn(value: Any) -> bool:
    row = Row(value)
    return bool(row.key(SPEAKERS) and row.key(TEXTS)) and shape(value) == TURN

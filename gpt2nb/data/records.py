"""The shapes in which records hold dialogues, and how each is read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby, islice, product
from typing import Any

from ..errors import Error
from . import trees
from .decoding import NotData
from .fields import (
    REJECTED,
    SAMPLE_ROWS,
    Row,
    Template,
    as_text,
    flattened,
    is_list,
    is_mapping,
    leave_out,
    named_in,
    plain,
    trimmed,
    unnested,
)
from .messages import (
    REASONING,
    SPEAKERS,
    TEXTS,
    TIMES,
    is_mark,
    is_unwanted,
    json_value,
    read_message,
    speaker_of,
    take_reasoning,
)
from .notes import listed
from .transcripts import role_messages
from .turns import BOTS, Dialogue, Message, TurnReader

# The names of fields, in plain form and best first.
_LISTS = ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "utterances", "chat")
_PERSONAS = ("personality", "persona", "system", "systemprompt", "systeminstruction")
_TOOLS = ("tools", "functions")
PASSAGES = ("context", "passage", "paragraph", "story", "article", "document")
_ASKS = ("prompt", "question", "instruction", "query")
_RIVALS = ("answer", "answers", "responses", "completions", "outputs")  # a list of these holds alternatives
_PAIRS = [("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("user", "assistant")]
_PAIRS += [("user", "bot"), ("human", "assistant"), ("message", "reply"), ("q", "a")]
_PAIRS += product((*_ASKS, "input"), ("response", "completion", "answer", "output"))
_PAIRS += product((*_ASKS, "input"), _RIVALS)
_CHOSEN = re.compile(r"(response|answer)?(chosen|preferred|accepted)(response|answer|output|reply|completion)?")
_GROUP = re.compile(r"(dialog(ue)?|conv(ersation)?|chat|thread|episode|scene)(id|no\.?|number)?")
HEADER_NAMES = frozenset({"context", "chosen", *_LISTS, *SPEAKERS, *TEXTS, *chain(*_PAIRS)})

TURN = "one turn a row"
_MOST_LEVELS = 6  # of records within records
_REMEDY = "To train on it, pass prompt= and response=, with its name in braces in one of them"


def shape(record: Any) -> str | None:
    """Return the name of the format that a record is in, if it is a known one."""
    if is_list(record):
        return "messages" if any(is_mapping(turn) for turn in record) else "lists of turns"
    row = Row(record)
    turns = _take_turns(row)
    pair = _pair(row)
    if not pair and _chosen_key(row):
        return "preferences"
    if turns is not None:
        keys = {key for turn in turns[:20] if is_mapping(turn) for key in turn}
        return "PersonaChat" if "history" in map(plain, keys) else shape(turns)
    if "response" in row and "context" in row and not row.key(_ASKS):
        return "DialoGPT's table"
    if pair:
        return "pairs"
    known = [names for names in (SPEAKERS, TEXTS, TIMES, trees.PARENTS) if row.key(names)]
    return TURN if len(known) > 1 else None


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
    outer = {key: value for key, value in record.items() if _is_text(value)}
    if "text" in outer:  # above questions, it is what they ask about
        outer["passage"] = outer.pop("text")
    return [outer | inner for inner in found]


def is_tree(value: Any) -> bool:
    """Return True for messages by their ids, which name their parents."""
    return is_mapping(value) and any(Row(node).key(trees.PARENTS) for node in islice(value.values(), 2))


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
    rows = unnested(mappings, named_in(prompt, response), reader.notes)
    sample = list(islice(rows, SAMPLE_ROWS))
    flat_sample = [_cells(row) for row in sample]
    templates: dict[str | int, Template] = {}
    reader.formats["pairs"] = None
    for record in chain(sample, rows):
        row, flat = Row(record), _cells(record)
        sides, used = {}, set()
        for side, wanted in ("prompt", prompt), ("chosen", response):
            if isinstance(wanted, str) and not _is_text(row.get(plain(wanted))):  # messages, or several answers
                sides[side] = _take_response(row, plain(wanted), reader)
                used |= flat.keys() - _cells(row.rest).keys()
            elif wanted is not None:
                if wanted not in templates:
                    templates[wanted] = Template(wanted, flat_sample, reader.notes.place)
                sides[side] = templates[wanted].fill(flat, reader.where)
                used |= templates[wanted].keys_in(flat)
        rest = Row({key: value for key, value in flat.items() if key not in used})
        asked = sides["prompt"] if prompt is not None else _take_prompt(rest, rest.key((*_ASKS, "input")), reader)
        yield from _finished(
            _exchange(asked, sides["chosen"], reader), rest, reader, _REMEDY if _is_text(asked) else ""
        )


def _cells(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a record's columns, with the best of several answers in the place of all."""
    cells = flattened(record)
    for key, value in cells.items():
        if is_list(value) and any(plain(name) in _RIVALS for name in key.split(".")):
            cells[key] = max(value, key=lambda each: trees.rating(Row(each)), default=None)
    return flattened(cells)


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
        if record is None or (isinstance(record, Mapping) and not any(map(_has_content, row.values()))):
            reader.notes.add("skipped {} without text", "record")
        elif row.key(_LISTS) and not any(_has_content(row.get(key)) for key in _LISTS):
            reader.notes.add("skipped {} that lacked turns", "record")
        elif not found_any or not any(is_list(value) and not len(value) for value in row.values()):
            has = f"has {listed(record)}" if row else f"is of type {type(record).__name__}"
            raise (Error if found_any else NotData)(
                f"{reader.where} is not a dialogue: it {has}. Name its columns with prompt= and response=. Known are "
                "lists of turns; 'messages' with 'role' and 'content'; 'instruction' and 'output'; 'speaker' and "
                "'text'; and 'response', 'context', 'context/0', ... For text that is no conversation, use read."
            )
        else:
            reader.notes.add("skipped {} that lacked turns", "record")


def _from_turn_rows(records: list[Any], reader: TurnReader) -> Iterator[Dialogue]:
    def group(record: Any) -> list[Any]:
        row = Row(record)
        return [value for key, value in row.items() if _GROUP.fullmatch(key) and key != row.key(TEXTS)]

    paths = trees.paths(records, None, reader.notes)
    for rows in paths if paths is not None else (rows for _, rows in groupby(records, group)):
        threads: dict[str, list[Message]] = defaultdict(list)
        for record in rows:
            threads[str(record.get("thread_ts"))] += read_message(record, 0, reader)
        for messages in filter(None, threads.values()):
            yield from reader.chat(messages, in_order=paths is not None)


def _from_record(record: Any, kind: str, reader: TurnReader) -> Iterator[Dialogue]:
    row = Row(record)
    remedy = ""
    if kind == "PersonaChat":
        dialogues = _persona_chat(_take_turns(row), reader)
    elif kind == "DialoGPT's table":
        dialogues = _table_row(row, reader)
    elif kind == "preferences":
        dialogues = _preference(row, reader)
    elif kind == "pairs":
        ask, answer = _pair(row)
        response = _take_response(row, answer, reader)
        remedy = _REMEDY if _is_text(row[ask]) else ""
        dialogues = _exchange(_take_prompt(row, ask, reader), response, reader)
    else:
        dialogues = _conversation(_take_turns(row) if row else record, row.take(*trees.CURRENT), reader)
    yield from _finished(dialogues, row, reader, remedy)


def _finished(dialogues: Iterator[Dialogue], row: Row, reader: TurnReader, remedy: str) -> Iterator[Dialogue]:
    """Apply the fields that any record may have beside its turns: marks, a persona, tools and reasoning."""
    if not _has_extras(tuple(row)):
        yield from dialogues
        leave_out([row.rest], reader.notes, remedy)
        return
    if is_unwanted(row):
        reader.notes.add("skipped {} that it marks as unwanted", "record")
        return
    if str(row.get("label")) == "0":
        reader.notes.add("learns {} with the label 0", "record", detail=". To leave one out, make its label false")
    system = row.take(*_PERSONAS)
    persona = (
        [read_message({"role": "system", **system}, 0, reader)[-1].text] if is_mapping(system) else reader.texts(system)
    )
    tools = _take_tools(row)
    thought = take_reasoning(row, reader)
    for key in filter(REJECTED.fullmatch, row):
        reader.notes.add("does not learn {}", "rejected answer", _has_content(row.take(key)))
    for dialogue in dialogues:
        if thought:
            dialogue = replace(dialogue, reasoning={dialogue.replies[-1]: thought, **dialogue.reasoning})
        if persona or tools:
            dialogue = replace(dialogue, persona=(*filter(None, persona), *dialogue.persona), tools=tools)
        yield dialogue
    leave_out([row.rest], reader.notes, remedy)


@lru_cache(256)
def _has_extras(keys: tuple[str, ...]) -> bool:
    return any(key in (*_PERSONAS, *_TOOLS, *REASONING) or is_mark(key) or REJECTED.fullmatch(key) for key in keys)


def _conversation(turns: Sequence[Any], current: Any, reader: TurnReader) -> Iterator[Dialogue]:
    paths = trees.paths(turns, current, reader.notes)
    for path in [turns] if paths is None else paths:
        yield from reader.chat(_messages(path, reader), in_order=paths is not None)


def _exchange(prompt: Any, response: Any, reader: TurnReader) -> Iterator[Dialogue]:
    """Read a prompt and its response, each a text or messages. Only the response is learned."""
    if isinstance(prompt, str) and isinstance(response, str) and reader.bot is None:  # the usual, fast case
        turns = reader.text(prompt), reader.text(response)
        if all(turns):
            yield Dialogue(turns, (), (1,))
        else:
            reader.notes.add("skipped {} without a reply or a prompt", "dialogue")
        return
    before, after = _side(prompt, "user", reader), _side(response, "bot", reader)
    if len(after) > 1 and plain(after[0].speaker) not in BOTS:  # the response repeats the whole conversation
        system = [message for message in before if message.speaker == "system" != after[0].speaker]
        last_ask = max(at for at, each in enumerate(after) if not each.step and plain(each.speaker) not in BOTS)
        repeats = {each.text for each in after} >= {each.text for each in before[-1:] if each.text}
        if repeats:
            before, after = system + after[: last_ask + 1], after[last_ask + 1 :]
    if not any(message.text for message in before) or not any(message.text for message in after):
        reader.notes.add("skipped {} without a reply or a prompt", "dialogue")
        return
    for message in before:
        message.is_history = True
    yield from reader.dialogue(before + after)


def _preference(row: Row, reader: TurnReader) -> Iterator[Dialogue]:
    chosen = row.take(_chosen_key(row))
    prompt = _take_prompt(row, row.key((*_ASKS, "input")), reader, required=False)
    if not _has_content(prompt) and isinstance(chosen, str):  # it is the whole transcript
        chosen = role_messages(chosen)
    if is_list(prompt) and shape(prompt) == "messages" and plain(speaker_of(Row(prompt[-1]))) in BOTS:
        return _conversation(prompt, None, reader)  # the messages end in the chosen reply already
    return _exchange(prompt, chosen, reader)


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


def _messages(turns: Iterable[Any], reader: TurnReader) -> list[Message]:
    return [message for index, turn in enumerate(turns) for message in read_message(turn, index, reader)]


def _side(value: Any, speaker: str, reader: TurnReader) -> list[Message]:
    """Read a prompt or a response, which is the `speaker`'s unless it names its own."""
    if is_mapping(value) and value:
        value = _take_turns(Row(value)) or [value]
    if not (is_list(value) and shape(value) == "messages"):
        return [Message(speaker, "\n".join(reader.texts(value)))]
    named = [each if Row(each).key(SPEAKERS) or not Row(each) else {"role": speaker, **each} for each in value]
    return _messages(named, reader)


def _take_prompt(row: Row, key: str, reader: TurnReader, required: bool = True) -> Any:
    """Take the prompt, with the instruction, passage, input and history that belong to it."""
    if not key or (row.key(_LISTS) and _chosen_key(row)):
        turns = _take_turns(row)
        if turns is not None:
            speakers = ("user", "bot") if len(turns) % 2 else ("bot", "user")
            return [each if Row(each) else {"role": speakers[at % 2], "text": each} for at, each in enumerate(turns)]
        if required and not key:
            raise Error(f"Cannot tell which column of {reader.notes.place} holds the prompt. Pass prompt= too.")
    prompt = row.take(key)
    if _is_text(prompt):
        passage = row.key(PASSAGES) if key in ("question", "query") else "context"
        keys = dict.fromkeys(("instruction", passage, key, "input"))
        texts = [trimmed(as_text(row.take(each), reader.where)) for each in keys if each in row and _is_text(row[each])]
        prompt = "\n\n".join(filter(None, texts))
    history: Any = row.get("history")
    if not (is_list(history) and len(history) and all(is_list(pair) and len(pair) == 2 for pair in history)):
        return prompt
    earlier = [
        {"role": role, "text": text} for pair in row.take("history") for role, text in zip(("user", "bot"), pair)
    ]
    return [*earlier, *prompt] if shape(prompt) == "messages" else [*earlier, {"role": "user", "text": prompt}]


def _take_response(row: Row, key: str, reader: TurnReader) -> Any:
    value = row.take(key)
    return _best(value, reader) if key in _RIVALS else value


def _best(answers: Any, reader: TurnReader) -> Any:
    """Return the best of several answers, or the first if the file does not say which that is."""
    if isinstance(answers, str) and answers.startswith(('["', '{"text"', '[{"text"')):  # JSON in the cell of a table
        answers = json_value(answers)
    if isinstance(answers, Mapping) and not Row(answers).key(SPEAKERS):
        return _best(Row(answers).take(*TEXTS, "answer"), reader)
    if not is_list(answers) or any(Row(each).key(("role",)) for each in answers):
        return answers
    wanted = [each for each in answers if _has_content(each) and not is_unwanted(Row(each))]
    reader.notes.add("learns one answer to each question, and left out {}", "other", max(len(answers) - 1, 0))
    best = max(wanted, key=lambda each: trees.rating(Row(each)), default=None)
    return Row(best).take(*TEXTS, "answer") if isinstance(best, Mapping) else best


def _take_tools(row: Row) -> tuple[dict[str, Any], ...]:
    key = row.key(_TOOLS)
    schemas = key and json_value(row[key])
    if not isinstance(schemas, list) or not all(isinstance(schema, dict) for schema in schemas):
        return ()
    row.take(key)
    return tuple(each if "function" in each else {"type": "function", "function": each} for each in schemas)


def _take_turns(row: Row) -> Any:
    for key in filter(row.__contains__, _LISTS):
        turns = row[key]
        if isinstance(turns, str) and re.match(r'\s*\[\s*[{"]', turns):  # JSON in the cell of a table
            turns = json_value(turns)
        if is_list(turns):
            row.take(key)
            return list(turns)
    return None


def _pair(row: Row) -> tuple[str, ...]:
    """Return the keys of a row's prompt and response, if it has both."""
    if "0" in row and "1" in row and not any(_has_content(row[key]) for key in row.keys() - {"0", "1"}):
        return "0", "1"  # two columns without a header
    return _named_pair(tuple(row))


@lru_cache(256)
def _named_pair(keys: tuple[str, ...]) -> tuple[str, ...]:
    return next((pair for pair in _PAIRS if pair[0] in keys and pair[1] in keys), ())


def _chosen_key(row: Row) -> str:
    """Return the key of the preferred answer. A value such as true or 1 is a mark, not an answer."""
    for key in filter(_CHOSEN.fullmatch, row):
        is_verdict = re.fullmatch(r"(?i)true|false|yes|no|\d+", str(row[key])) and not any(map(REJECTED.fullmatch, row))
        if _has_content(row[key]) and not is_verdict:
            return key
    return ""


def _is_turn(value: Any) -> bool:
    row = Row(value)
    return bool(row.key(SPEAKERS) and row.key(TEXTS)) and shape(value) == TURN


def _is_text(value: Any) -> bool:
    return not is_list(value) and not is_mapping(value)


def _has_content(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str) or is_list(value) else value is not None

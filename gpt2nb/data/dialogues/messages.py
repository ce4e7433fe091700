"""Reading the messages in a record: their speakers, typed parts, tool calls and marks."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

from ...errors import Error
from ..notes import listed
from ..read.columns import Numeral, Row, as_number, as_text, is_list, is_mapping, json_text, leave_out, plain, trimmed
from ..turns import BOTS, ROLES, SYSTEMS, USERS, Message, Reader, identity
from . import exports
from .cells import CALLS, RESULTS, unpacked

# The names of fields, in plain form and best first.
LISTS = ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "utterances", "chat")
SPEAKERS = ["role", "from", "speaker", "author", "character", "sender", "name", "sendername", "username", "user"]
SPEAKERS += ["senderid", "authorid", "userid"]
TEXTS = ("content", "value", "text", "utterance", "message", "line", "dialogue", "body", "parts")
TIMES = ("timestamp", "timestampms", "ts", "datetime", "createdat", "sentat", "date", "time")

# These may name a role, the type of a part, or a field.
_REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "thoughts", "chainofthought", "cot", "complexcot")
_TYPES = ("type", "contenttype", "kind")
# These say what a message is and where it belongs, so they are used even though they are not learned.
_STRUCTURE = re.compile(r"(sub)?type|kind|weight|rank|score|threadts|(parent|prev|children|(in)?replyto).*|.*id")


def read_messages(turns: Iterable[Any], reader: Reader, speakers: Sequence[str] = ("0", "1")) -> list[Message]:
    """Read a list of texts or messages. Those that name no speaker go to each of the `speakers` in turn."""
    messages = []
    for turn, speaker in zip(turns, cycle(speakers)):
        if not is_mapping(turn):
            messages.append(Message(speaker, text_of(speaker, turn, reader)))
        elif _is_bare(turn):  # a short cut, which reads the usual files four times as fast
            role, text = turn.values()
            messages.append(Message(role, text_of(role, text, reader), has_role="role" in turn))
        else:
            messages += _read_message(turn, speaker, reader)
    return messages


def text_of(speaker: str, value: Any, reader: Reader) -> str:
    """Return the clean text of a turn. Any but the user's and the system's may be a reply."""
    name = identity(speaker)
    return reader.text(value) if name in USERS or name in SYSTEMS else reader.reply(value)


def take_turns(row: Row) -> list[Any] | None:
    """Take a record's list of turns, if it has one."""
    for key in LISTS:
        if key in row and is_list(turns := unpacked(row[key])):
            row.take(key)
            return list(turns)
    return None


def take_speaker(row: Row) -> str:
    speaker = row.take(*SPEAKERS)
    if is_mapping(speaker):
        return take_speaker(Row(speaker))
    return "" if speaker is None else str(speaker).strip()


def take_reasoning(row: Row, reader: Reader) -> str:
    keys = [key for key in _REASONING if key in row and isinstance(row[key], str)]
    return reader.text(row.take(*keys)) if keys else ""


def is_message_list(value: Any) -> bool:
    return is_list(value) and any(map(is_mapping, value))


def is_chat_message(row: Row) -> bool:
    """Return True if a row is a turn of a chat. Quotations, plays and emails have speakers too."""
    has_sender = row.key(SPEAKERS) in ("from", "sender", "sendername") or row.get("type") == "message"
    was_sent = has_sender and bool(row.key(TIMES)) and "subject" not in row
    return was_sent or plain(take_speaker(row)) in ROLES


def is_unwanted(message: Row) -> bool:
    """Return True if a message has a `weight` of 0, which marks it as not to be learned."""
    return as_number(message.get("weight"), 1) == 0


def as_json(value: Any) -> Any:
    """Return a value as plain JSON data, without the gaps that Parquet adds for the keys of other records."""
    if is_mapping(value):
        return {key: as_json(inner) for key, inner in value.items() if inner is not None}
    if is_list(value):
        return [as_json(inner) for inner in (value.tolist() if hasattr(value, "tolist") else value)]
    return json.loads(value) if isinstance(value, Numeral) else value


def as_list(value: Any) -> list[Any]:
    """Return a list's items, one value in a list, or an empty list for a gap."""
    if is_list(value):
        return list(value)
    return [] if value is None or value == "" else [value]


def _is_bare(message: Mapping[Any, Any]) -> bool:
    """Return True for a message that has nothing but a known role and a text."""
    if tuple(message) not in (("role", "content"), ("from", "value")):
        return False
    role, text = message.values()
    return str(role) in ROLES and isinstance(text, str)


def _read_message(record: Mapping[Any, Any], default_speaker: str, reader: Reader) -> list[Message]:
    """Return a message, after any tool results that it carries."""
    row = Row(record)
    if "message" in row and Row(row["message"]).key(SPEAKERS):  # an envelope around the message
        inner = row.take("message")
        row = Row({**row.rest, **inner})
    speaker = take_speaker(row)
    time_keys = ("date", "time") if ":" in str(row.get("time")) else (row.key(TIMES),)
    time = " ".join(str(row.take(key) or "") for key in time_keys).strip()
    has_sender = bool(time) and row.key(SPEAKERS) != "role"
    is_exported = has_sender and plain(speaker) not in ROLES
    is_automatic = has_sender and exports.is_automatic(row, speaker, reader)
    if is_exported and is_automatic:
        exports.count_automatic(reader.notes)
        return []

    kind = plain(str(row.get("type", speaker)) if row.key(SPEAKERS) in ("", "name") else speaker)
    if kind in RESULTS and not is_exported:
        return [_result(row, reader)]
    if kind in CALLS:
        parts = _parts(None)
        parts["calls"] += as_list(unpacked(row.take(*TEXTS) or row.take(*CALLS) or record))
        row.take("name")
        row.take("arguments", "args", "input", "parameters")
    elif row.key((*TEXTS, *CALLS, *_REASONING)) or time or row.keys() <= set(SPEAKERS):
        content = row.take(*TEXTS)
        is_data = plain(speaker) in BOTS and row.key(TEXTS) != "parts" and _is_data(content)
        parts = _parts(json_text(content) if is_data else content)
        parts["calls"] += [call for key in CALLS if key in row for call in as_list(unpacked(row.take(key)))]
    else:
        raise Error(f"{reader.where} has a message with {listed(record)}. Each needs 'role' and 'content'.")

    text = _text(parts, reader)
    if time:
        speaker, text = exports.as_typed(row, speaker, text, reader)
    name = speaker or default_speaker
    text = reader.text(text) if is_exported else text_of(name, text, reader)
    message = Message(name, text, time, has_role="role" in row, is_automatic=is_automatic)
    thoughts = [reader.text(_text(_parts(thought), reader)) for thought in parts["thoughts"]]
    message.reasoning = "\n".join(filter(None, [*thoughts, take_reasoning(row, reader)]))
    message.is_unwanted = is_unwanted(row)
    if parts["calls"]:
        _add_calls(message, parts["calls"], reader)
    reader.notes.add(
        "found no speaker for {}", "turn", bool(message.text) and not speaker and default_speaker not in ROLES
    )
    leave_out([row.rest], reader.notes, used=[key for key, value in row.rest.items() if _is_structure(key, value)])
    results = [_result(Row(result), reader) for result in parts["results"]]
    return results if results and not message.text else [*results, message]


def _is_structure(key: object, value: Any) -> bool:
    is_prose = isinstance(value, str) and " " in value
    return bool(_STRUCTURE.fullmatch(plain(key))) and not is_prose


def _is_data(content: Any) -> bool:
    """Return True if a message's content is an object, or a list of objects, and no typed part."""
    items = as_list(content)
    return bool(items) and all(is_mapping(item) and not _is_part(Row(item)) for item in items)


def _is_part(item: Row) -> bool:
    """Return True for an object that names its type, or whose only field does. A text's type may be just a label."""
    if "type" in item and "text" in item:
        kind = plain(str(item["type"]))
        return "text" in kind or kind in (*CALLS, *RESULTS, *_REASONING)
    is_named_by_field = len(item) == 1 and bool(item.key(("text", *CALLS, *RESULTS, *_REASONING)))
    return is_named_by_field or bool(item.key((*_TYPES, "parts")))


def _parts(content: Any) -> defaultdict[str, list[Any]]:
    """Sort a message's content into "texts", "styles", "thoughts", "calls", "results" and "others"."""
    parts = defaultdict(list)
    pending = as_list(content)
    while pending:
        item = pending.pop(0)
        if not is_mapping(item):
            parts["texts"].append(item)
            continue
        part = Row(item)
        named_by_field = part.key(key for key in (*CALLS, *RESULTS, *_REASONING) if part.get(key))
        kind = plain(str(part.take(*_TYPES) or named_by_field or "text"))
        text_key = part.key(key for key in ("text", *TEXTS) if part.get(key) is not None)
        if kind in CALLS or kind in RESULTS:
            body = part[kind] if is_mapping(part.get(kind)) else item
            parts["calls" if kind in CALLS else "results"].append(body)
        elif kind in _REASONING:
            parts["thoughts"].append(part.take("text", kind, *TEXTS))
        elif text_key in ("text", "parts") or (text_key and "text" in kind):
            pending[:0] = as_list(part[text_key])
            if not kind.endswith("text") and text_key != "parts":
                parts["styles"].append(kind)
        else:
            parts["others"].append(item)
    return parts


def _text(parts: defaultdict[str, list[Any]], reader: Reader) -> str:
    """Join the texts into one line if they are styled or bring their own spaces, and otherwise as a line each."""
    reader.notes.add("skipped {} other than text", "message part", len(parts["others"]))
    texts = [as_text(each, reader.where) for each in parts["texts"]]
    if len(texts) == 1 or parts["styles"] or any(text != text.strip(" ") for text in texts):
        return "".join(texts)
    return "\n".join(filter(None, map(trimmed, texts)))


def _add_calls(message: Message, calls: list[Any], reader: Reader) -> None:
    """Make a message the step in which the bot calls tools."""
    step: dict[str, Any] = {"role": "assistant", "content": message.text, "tool_calls": []}
    if message.reasoning:
        step["reasoning_content"] = message.reasoning
    for call in map(Row, as_json(calls)):
        function = Row(call["function"]) if is_mapping(call.get("function")) else call
        name = function.take("name", "toolname", "tool", "function") or ""
        arguments = unpacked(function.take("arguments", "args", "input", "parameters") or {})
        if not name or not isinstance(arguments, dict):
            reader.notes.add("could not read {}, so the reply to each is not learned", "tool call")
            message.is_unwanted = True
            arguments = {}
        clean_arguments = json.loads(reader.text(json.dumps(arguments, ensure_ascii=False, default=str)))
        entry = {"type": "function", "function": {"name": str(name), "arguments": clean_arguments}}
        if call_id := call.take("callid", "toolcallid", "id"):
            entry["id"] = str(call_id)
        step["tool_calls"].append(entry)
    message.steps = (step,)


def _result(row: Row, reader: Reader) -> Message:
    """Return the step in which a tool answers. Its content is text, typed parts, or data that becomes JSON."""
    content = row.take(*TEXTS, "output", "response", "result")
    is_typed = is_list(content) and all({"type", "text"} <= Row(part).keys() for part in content)
    if is_typed or "contenttype" in Row(content):
        content = _text(_parts(content), reader)
    elif is_list(content) or is_mapping(content):
        content = json.dumps(as_json(content), ensure_ascii=False, default=str)
    step = {"role": "tool", "content": reader.text(content)}
    if name := row.take("name", "toolname"):
        step["name"] = str(name)
    if call_id := row.take("toolcallid", "tooluseid", "callid"):
        step["tool_call_id"] = str(call_id)
    return Message("tool", steps=(step,))

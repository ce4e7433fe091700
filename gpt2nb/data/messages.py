"""Reading one message of a record: its speaker, its typed parts, its tool calls and its marks."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from typing import Any

from ..errors import Error
from . import exports
from .fields import Numeral, Row, as_number, as_text, is_list, is_mapping, leave_out, plain, trimmed
from .notes import listed
from .turns import ROLES, Message, TurnReader

# The names of fields, in plain form and best first.
LISTS = ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "utterances", "chat")
SPEAKERS = ["role", "from", "speaker", "author", "character", "sender", "name", "sendername", "username", "user"]
SPEAKERS += ["senderid", "authorid", "userid"]
TEXTS = ("content", "value", "text", "utterance", "message", "line", "dialogue", "body", "parts")
TIMES = ("timestamp", "timestampms", "ts", "datetime", "createdat", "sentat", "date", "time")
REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "thoughts", "chainofthought", "cot", "complexcot")

# These may name a role, the type of a part, or a field.
_CALLS = ("toolcalls", "toolcall", "functioncall", "tooluse")
_RESULTS = ["tool", "function", "observation", "ipython", "toolresult", "toolresponse", "functionresponse"]
_RESULTS += ["functionresult", "functioncalloutput"]

_KEEP_MARK = re.compile(
    r"(is)?((loss|sample)?weight|train(able)?|learn|loss(mask)?|ktotag|thumbs(up)?|liked|good|correct|helpful"
    r"|chosen|accepted|approved|preferred|desirable)"
)
_DROP_MARK = re.compile(r"(is)?(rejected|masked|deleted|thumbsdown|disliked)")
_VERDICTS = ("label", "rating", "feedback", "vote")
_NO = ("false", "thumbsdown", "down", "bad", "rejected", "dislike")


def speaker_of(row: Row) -> str:
    speaker = row.take(*SPEAKERS)
    if isinstance(speaker, Mapping):
        return speaker_of(Row(speaker))
    return "" if speaker is None else str(speaker).strip()


def is_chat_message(row: Row) -> bool:
    """Return True if a row is a turn of a chat. Quotations, plays and emails have speakers too."""
    has_sender = row.key(SPEAKERS) in ("from", "sender", "sendername") or row.get("type") == "message"
    was_sent = has_sender and bool(row.key(TIMES)) and "subject" not in row
    return was_sent or plain(speaker_of(row)) in ROLES


@lru_cache(1024)
def is_mark(key: str) -> bool:
    return key in _VERDICTS or bool(_KEEP_MARK.fullmatch(key) or _DROP_MARK.fullmatch(key))


def is_unwanted(row: Row) -> bool:
    """Return True if a record or message is marked as not to be learned, as by a weight of 0 or a false label."""
    for key in filter(is_mark, row):
        value = plain(str(row[key]))
        if _DROP_MARK.fullmatch(key):
            unwanted = value == "true"
        elif key in _VERDICTS:  # here a 0 may be a class
            unwanted = value in _NO
        else:
            unwanted = value in (*_NO, "no") or as_number(value, 1) == 0
        if unwanted:
            return True
    return False


def is_message_list(value: Any) -> bool:
    return is_list(value) and any(map(is_mapping, value))


def take_turns(row: Row) -> Any:
    """Take a record's list of turns, if it has one."""
    for key in filter(row.__contains__, LISTS):
        turns = row[key]
        if isinstance(turns, str) and re.match(r'\s*\[\s*[{"]', turns):  # JSON in the cell of a table
            turns = json_value(turns)
        if is_list(turns):
            row.take(key)
            return list(turns)
    return None


def alternating(turns: Sequence[Any], first: str) -> list[Any]:
    """Give bare turns the roles of a user and a bot."""
    roles = cycle(("user", "bot") if first == "user" else ("bot", "user"))
    return [turn if is_mapping(turn) else {"role": role, "text": turn} for turn, role in zip(turns, roles)]


def read_messages(turns: Sequence[Any], reader: TurnReader) -> list[Message]:
    return [message for index, turn in enumerate(turns) for message in read_message(turn, index, reader)]


def read_message(record: Any, index: int, reader: TurnReader) -> list[Message]:
    """Return the message, after any tool results that it carries. Those that name no speaker alternate."""
    if not is_mapping(record):
        return [Message(str(index % 2), reader.text(record))]
    for role, content in ("role", "content"), ("from", "value"):  # the usual cases, which must be fast
        if len(record) == 2 and type(record.get(content)) is str and str(record.get(role)) in ROLES:
            return [Message(record[role], reader.text(record[content]), has_role=role == "role")]
    row = Row(record)
    if "message" in row and Row(row["message"]).key(SPEAKERS):  # an envelope around the message
        inner = row.take("message")
        row = Row({**row.rest, **inner})
    speaker = speaker_of(row)
    clock = ("date", "time") if ":" in str(row.get("time")) else (row.key(TIMES),)
    time = " ".join(str(row.take(key) or "") for key in clock).strip()
    is_role = plain(speaker) in ROLES or row.key(SPEAKERS) == "role"
    kind = plain(speaker if row.key(SPEAKERS) not in ("", "name") else str(row.get("type", speaker)))
    if kind in _RESULTS and (is_role or not time):
        return [_result(row, reader)]
    if time and not is_role and exports.is_automatic(row, speaker, reader):
        reader.notes.add("skipped {} that no person wrote, such as joins, calls and those of bots", "message")
        return []
    if kind in _CALLS:
        text, thoughts, _, results = _sorted_parts(None, reader)
        calls = _as_list(json_value(row.take(*TEXTS) or row.take(*_CALLS) or record))
    elif row.key((*TEXTS, *_CALLS, *REASONING)) or time or row.keys() <= set(SPEAKERS):
        text, thoughts, calls, results = _sorted_parts(row.take(*TEXTS), reader)
        calls += [call for key in _CALLS if key in row for call in _as_list(json_value(row.take(key)))]
    else:
        raise Error(f"{reader.where} has a message with {listed(record)}. Each needs 'role' and 'content'.")
    if time:
        speaker, text = exports.as_typed(row, speaker, text, reader)
    message = Message(speaker or str(index % 2), reader.text(text), time, has_role="role" in row)
    message.reasoning = "\n".join(filter(None, [*thoughts, take_reasoning(row, reader)]))
    message.unwanted = is_unwanted(row)
    if calls:
        _add_calls(message, calls, reader)
    reader.notes.add("found no speaker for {}", "turn", bool(message.text) and not speaker)
    leave_out([row.rest], reader.notes)
    return results if results and not message.text else [*results, message]


def take_reasoning(row: Row, reader: TurnReader) -> str:
    key = row.key(key for key in REASONING if key in row and isinstance(row[key], str))
    return reader.text(row.take(key)) if key else ""


def json_value(value: Any) -> Any:
    """Return a value as plain JSON data, parsing it if it is JSON in a string, as in the cell of a table."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return _restored(value)


def _restored(value: Any) -> Any:
    if isinstance(value, Mapping):  # Parquet gives each record the keys of all the others, as None
        return {key: _restored(inner) for key, inner in value.items() if inner is not None}
    if is_list(value):
        return [_restored(inner) for inner in (value.tolist() if hasattr(value, "tolist") else value)]
    return json.loads(value) if isinstance(value, Numeral) else value


def _as_list(value: Any) -> list[Any]:
    if is_list(value):
        return list(value)
    return [] if value is None or value == "" else [value]


def _sorted_parts(content: Any, reader: TurnReader) -> tuple[str, list[str], list[Any], list[Message]]:
    """Split a message's content into its text, its reasoning, its tool calls and its tools' results."""
    if isinstance(content, Mapping):
        content = content.get("parts", [content])
    if not is_list(content):
        return as_text(content, reader.where), [], [], []
    texts, thoughts, calls, results, styled = [], [], [], [], False
    for each in content:
        part = Row(each if isinstance(each, Mapping) else {"text": each})
        kind = plain(str(part.take("type", "contenttype", "kind") or ""))
        if not kind:  # it may be named by its one field, as in {"functionCall": {...}}
            kind = part.key(key for key in (*_CALLS, *_RESULTS, *REASONING) if part.get(key)) or "text"
        body = part[kind] if isinstance(part.get(kind), Mapping) else each
        if kind in _CALLS:
            calls.append(_restored(body))
        elif kind in _RESULTS:
            results.append(_result(Row(body), reader))
        elif kind in REASONING:
            thought = part.take("text", kind, *TEXTS)
            thoughts.append(reader.text(_sorted_parts(thought, reader)[0]))
        elif part.get("text") is not None or ("text" in kind and part.key(TEXTS)):
            text = next((part[key] for key in ("text", *TEXTS) if part.get(key) is not None), None)
            texts.append(_sorted_parts(text, reader)[0])
            styled = styled or not kind.endswith("text")
        else:
            reader.notes.add("skipped {} other than text", "message part")
    return _joined(texts, styled), thoughts, calls, results


def _joined(texts: Sequence[str], styled: bool) -> str:
    """Join parts into one line if they are styled or bring their own spaces, and otherwise as a line each."""
    if styled or any(text != text.strip(" ") for text in texts):
        return "".join(texts)
    return "\n".join(filter(None, map(trimmed, texts)))


def _add_calls(message: Message, calls: list[Any], reader: TurnReader) -> None:
    message.step = {"role": "assistant", "content": message.text, "tool_calls": []}
    if message.reasoning:
        message.step["reasoning_content"] = message.reasoning
    for call in map(Row, calls):
        function = Row(call["function"]) if isinstance(call.get("function"), Mapping) else call
        name = function.take("name", "toolname", "tool", "function")
        arguments = json_value(function.take("arguments", "args", "input", "parameters") or {})
        if not name or not isinstance(arguments, dict):
            reader.notes.add("could not read {}, so the reply to each is not learned", "tool call")
            message.unwanted, arguments = True, {}
        arguments = json.loads(reader.text(json.dumps(arguments, ensure_ascii=False, default=str)))  # clean its text
        entry = {"type": "function", "function": {"name": str(name or ""), "arguments": arguments}}
        if call_id := call.take("callid", "toolcallid", "id"):
            entry["id"] = str(call_id)
        message.step["tool_calls"].append(entry)


def _result(row: Row, reader: TurnReader) -> Message:
    content = row.take(*TEXTS, "output", "response", "result")
    is_parts = is_list(content) and all(Row(part).key(("type",)) and "text" in Row(part) for part in content)
    if is_parts or "contenttype" in Row(content):
        content = _sorted_parts(content, reader)[0]
    elif is_list(content) or isinstance(content, Mapping):
        content = json.dumps(_restored(content), ensure_ascii=False, default=str)
    step = {"role": "tool", "content": reader.text(content)}
    if name := row.take("name", "toolname"):
        step["name"] = str(name)
    if call_id := row.take("toolcallid", "tooluseid", "callid"):
        step["tool_call_id"] = str(call_id)
    return Message("tool", step=step)

"""Records of a prompt and its response, as messages: instructions, questions, preferences and DialoGPT's table."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any

from ..read.columns import (
    REJECTED,
    Row,
    as_text,
    flattened,
    has_content,
    is_list,
    is_mapping,
    is_scalar,
    plain,
    trimmed,
)
from ..turns import BOTS, Message, Reader
from .messages import TEXTS, as_list, is_message_list, is_unwanted, read_messages, take_turns, unpacked
from .transcripts import role_messages
from .trees import rating

# The names of fields, in plain form and best first.
ASKS = ("prompt", "question", "instruction", "query")
PROMPTS = (*ASKS, "input")
PASSAGES = ("context", "passage", "paragraph", "story", "article", "document")
_RIVALS = ("answer", "answers", "responses", "completions", "outputs")  # a list under these holds alternatives
NAMES = [("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("user", "assistant")]
NAMES += [("user", "bot"), ("human", "assistant"), ("message", "reply"), ("q", "a")]
NAMES += product(PROMPTS, ("response", "completion", "answer", "output"))
NAMES += product(PROMPTS, _RIVALS)
_CHOSEN = re.compile(r"(response|answer)?(chosen|preferred|accepted)(response|answer|output|reply|completion)?")
_VERDICT = re.compile(r"true|false|yes|no|\d+", re.IGNORECASE)


def keys_of(row: Row) -> tuple[str, ...]:
    """Return the keys of a row's prompt and response, if it has both."""
    if "0" in row and "1" in row and not any(has_content(row[key]) for key in row.keys() - {"0", "1"}):
        return "0", "1"  # two columns without a header
    return _named_keys(tuple(row))


@lru_cache(256)
def _named_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    return next((pair for pair in NAMES if pair[0] in keys and pair[1] in keys), ())


def chosen_key(row: Row) -> str:
    """Return the key of the preferred answer. Without a rejected one, a value such as true is a mark, not an answer."""
    for key in filter(_CHOSEN.fullmatch, row):
        if has_content(row[key]) and (row.key_like(REJECTED) or not _VERDICT.fullmatch(str(row[key]))):
            return key
    return ""


def read_pair(row: Row, reader: Reader) -> list[list[Message]]:
    prompt_key, response_key = keys_of(row)
    response = take_response(row, response_key, reader)
    return exchange(_take_prompt(row, prompt_key, reader), response, reader)


def read_preference(row: Row, reader: Reader) -> list[list[Message]]:
    chosen = row.take(chosen_key(row))
    has_turns = take_turns(row) is not None
    prompt = take_any_prompt(row, reader)
    if has_turns and prompt and prompt[-1].name in BOTS:  # they end in the chosen reply already
        return [prompt]
    if isinstance(chosen, str) and not any(message.text for message in prompt):  # it is the whole transcript
        chosen = role_messages(chosen)
    return exchange(prompt, chosen, reader)


def read_table_row(row: Row, reader: Reader) -> list[list[Message]]:
    """Read DialoGPT's columns, which run from newest to oldest: response, context, context/0, context/1, ..."""
    numbered = {int(found[1]): key for key in row if (found := re.fullmatch(r"context[/.]?(\d+)", key))}
    turns = [row.take(numbered[number]) for number in sorted(numbered, reverse=True)]
    turns += as_list(row.take("context"))
    prompt = _ending_with_the_user(turns, reader)
    while prompt and not prompt[0].text:  # a short history leaves the oldest columns empty
        del prompt[0]
    return exchange(prompt, row.take("response"), reader)


def exchange(prompt: list[Message], response: Any, reader: Reader) -> list[list[Message]]:
    """Return a prompt and its response as one conversation, of which only the response is learned, or else as none."""
    reply = said_by("bot", response, reader)
    asks = [at for at, message in enumerate(reply) if not message.steps and message.name not in BOTS]
    last_ask = prompt[-1].text if prompt else ""
    if asks[:1] == [0] and last_ask in ("", *(message.text for message in reply)):  # the response repeats the prompt
        system = [] if reply[0].name == "system" else [message for message in prompt if message.name == "system"]
        prompt = system + reply[: asks[-1] + 1]
        reply = reply[asks[-1] + 1 :]
    if not any(message.text for message in prompt) or not any(message.text for message in reply):
        reader.notes.add("skipped {} without a reply or a prompt", "dialogue")
        return []
    for message in prompt:
        message.is_history = True
    return [prompt + reply]


def said_by(speaker: str, value: Any, reader: Reader) -> list[Message]:
    """Read a text, its lines, a message or several. They are the `speaker`'s unless they name their own."""
    if is_scalar(value):
        return [Message(speaker, reader.text(value))]
    if is_mapping(value) and value:
        value = take_turns(Row(value)) or [value]
    if is_message_list(value):
        return read_messages(value, reader, [speaker])
    return [Message(speaker, "\n".join(map(reader.text, value)))]


def take_any_prompt(row: Row, reader: Reader) -> list[Message]:
    """Take a record's turns, or else the field that is named like a prompt."""
    turns = take_turns(row)
    return _take_prompt(row, row.key(PROMPTS), reader) if turns is None else _ending_with_the_user(turns, reader)


def take_response(row: Row, key: str, reader: Reader) -> Any:
    """Take the response, or of several answers the best."""
    response = row.take(key)
    if key not in _RIVALS:
        return response
    if key != "answer":  # one answer may be JSON that the model is to write
        response = unpacked(response)
    answers = _answer_in(response)  # as in {"text": [...], "answer_start": [...]}
    if not is_list(answers) or any("role" in Row(answer) for answer in answers):
        return answers
    reader.notes.add("learns one answer to each question, and left out {}", "other", max(len(answers) - 1, 0))
    return _answer_in(_best(answers))


def columns(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a record as a template sees it, with the best of several answers in the place of all."""
    cells = flattened(record)
    for key, value in cells.items():
        if is_list(value) and any(plain(name) in _RIVALS for name in key.split(".")):
            cells[key] = _best(value)
    return flattened(cells)


def _take_prompt(row: Row, key: str, reader: Reader) -> list[Message]:
    """Take the prompt, with the history, instruction, passage and input that belong to it."""
    prompt = row.take(key)
    if is_scalar(prompt):
        passage = row.key(PASSAGES) if key in ("question", "query") else "context"
        keys = [each for each in dict.fromkeys(("instruction", passage, key, "input")) if each in row]
        texts = [trimmed(as_text(row.take(each), reader.where)) for each in keys if is_scalar(row[each])]
        prompt = "\n\n".join(filter(None, texts))
    history = []
    if "history" in row and all(is_list(pair) and len(pair) == 2 for pair in as_list(row["history"])):
        history = [turn for pair in as_list(row.take("history")) for turn in pair]
    return read_messages(history, reader, ("user", "bot")) + said_by("user", prompt, reader)


def _ending_with_the_user(turns: list[Any], reader: Reader) -> list[Message]:
    return read_messages(turns, reader, ("user", "bot") if len(turns) % 2 else ("bot", "user"))


def _answer_in(value: Any) -> Any:
    return Row(value).take(*TEXTS, "answer") if is_mapping(value) else value


def _best(answers: Any) -> Any:
    """Return the answer that the file rates highest, or else the first."""
    wanted = [answer for answer in answers if has_content(answer) and not is_unwanted(Row(answer))]
    return max(wanted, key=lambda answer: rating(Row(answer)), default=None)

"""Records of a prompt and its response, as messages: instructions, questions, preferences and DialoGPT's table."""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from ...errors import Error
from ...tokenizer.reasoning import THINK
from ..notes import Notes
from ..read.columns import (
    REJECTED,
    Row,
    as_text,
    has_content,
    is_list,
    is_mapping,
    is_scalar,
    json_text,
    plain,
    trimmed,
)
from ..turns import BOTS, Dialogue, Message, Reader
from . import answers
from .cells import are_messages, unpacked
from .messages import LISTS, SPEAKERS, TEXTS, as_list, is_message_list, read_messages, take_turns, text_of
from .transcripts import role_messages

# The names of fields, in plain form and best first.
ASKS = ("prompt", "question", "instruction", "query")
PROMPTS = (*ASKS, "input")
PASSAGES = ("context", "passage", "paragraph", "story", "article", "document")
_PLURALS = ("prompts", "questions", "instructions", "queries", "inputs", "patterns")
ANY_PROMPTS = (*PROMPTS, *_PLURALS)
_RESPONSES = ("response", "completion", "answer", "output")
NAMES = [("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("user", "assistant")]
NAMES += [("user", "bot"), ("human", "assistant"), ("message", "reply"), ("q", "a")]
NAMES += product(PROMPTS, _RESPONSES)
NAMES += product(PROMPTS, answers.PLURALS)
NAMES += product(_PLURALS, (*_RESPONSES, *answers.PLURALS))
_CHOSEN = re.compile(r"(response|answer)?(chosen|preferred|accepted)(response|answer|output|reply|completion)?")
_VERDICT = re.compile(r"true|false|yes|no|\d+", re.IGNORECASE)


def keys_of(row: Row) -> tuple[str, ...]:
    """Return the keys of a row's prompt and response, if it has both."""
    if "0" in row and "1" in row and not any(has_content(row[key]) for key in row.keys() - {"0", "1"}):
        return "0", "1"  # two columns without a header
    keys = _named_keys(tuple(row))
    holds_records = keys and keys[0] in _PLURALS and is_message_list(row[keys[0]])
    return () if holds_records else keys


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
    response = row.take(response_key)
    prompts = _take_prompts(row, prompt_key, response, reader)
    return exchanges(prompts, answers.chosen(row.name(response_key), response, reader), reader)


def pair_remedy(row: Row) -> str:
    """Return the call that would put one more field into a pair's prompt, if a template can build that."""
    prompt_key, response_key = keys_of(row)
    if not is_scalar(row[prompt_key]):
        return ""
    fields = [f"{{{row.name(key)}}}" for key in _prompt_keys(row, prompt_key)]
    return remedy("\n\n".join(fields), row.name(response_key))


def remedy(prompt: str, response: str | int) -> str:
    longer = prompt + "\n\n{}"
    return f"To use one, pass prompt={longer!r}, response={response!r}"


def read_preference(row: Row, reader: Reader) -> list[list[Message]]:
    chosen = row.take(chosen_key(row))
    has_turns = take_turns(row) is not None
    prompts = take_any_prompts(row, chosen, reader)
    if has_turns and prompts[0] and prompts[0][-1].name in BOTS:  # they end in the chosen reply already
        return prompts
    if isinstance(chosen, str) and not any(message.text for message in prompts[0]):  # it is the whole transcript
        chosen = role_messages(chosen)
    return exchanges(prompts, chosen, reader)


def take_rejected(row: Row, reader: Reader) -> list[Message]:
    """Take the rejected answer, after any turns that it repeats."""
    values = [row.take(key) for key in filter(REJECTED.fullmatch, row)]
    value = next(filter(has_content, values), None)
    if value is None:
        return []
    if isinstance(value, str) and not row.key((*LISTS, *ANY_PROMPTS)):  # it is the whole transcript
        value = role_messages(value)
    return said_by("bot", value, replace(reader, notes=Notes()))  # its chosen twin has been reported on


def with_rejected(dialogue: Dialogue, rejected: list[Message]) -> Dialogue:
    """Give a dialogue its rejected answer, unless that answers something else."""
    if not rejected or (rejected[:-1] and not dialogue.turns[-2].endswith(rejected[-2].text)):
        return dialogue
    last = rejected[-1]
    block = f"{THINK.opening}\n{last.reasoning}\n{THINK.closing}\n\n" if last.reasoning else ""
    return replace(dialogue, rejected=block + last.text)


def is_chosen(column: str) -> bool:
    return bool(_CHOSEN.fullmatch(plain(column)))


def read_table_row(row: Row, reader: Reader) -> list[list[Message]]:
    """Read DialoGPT's columns, which run from newest to oldest: response, context, context/0, context/1, ..."""
    numbered = {int(found[1]): key for key in row if (found := re.fullmatch(r"context[/.]?(\d+)", key))}
    turns = [row.take(numbered[number]) for number in sorted(numbered, reverse=True)]
    turns += as_list(row.take("context"))
    prompt = _ending_with_the_user(turns, reader)
    while prompt and not prompt[0].text:  # a short history leaves the oldest columns empty
        del prompt[0]
    return exchanges([prompt], row.take("response"), reader)


def exchanges(prompts: list[list[Message]], response: Any, reader: Reader) -> list[list[Message]]:
    """Return a conversation for each prompt, in which only the response is learned."""
    is_chat = any(message.has_role for prompt in prompts for message in prompt)
    is_missing = is_chat and is_list(response) and len(response) == 0  # elsewhere, [] is an answer like any other
    reply = [] if is_missing else said_by("bot", response, reader)
    return [conversation for prompt in prompts for conversation in _exchange(prompt, reply, reader)]


def _exchange(prompt: list[Message], reply: list[Message], reader: Reader) -> list[list[Message]]:
    """Return a prompt and its reply as one conversation, or as none if either is empty."""
    asks = [at for at, message in enumerate(reply) if not message.steps and message.name not in BOTS]
    last_ask = prompt[-1].text if prompt else ""
    if asks[:1] == [0] and last_ask in ("", *(message.text for message in reply)):  # the response repeats the prompt
        system = [] if reply[0].name == "system" else [message for message in prompt if message.name == "system"]
        prompt = system + reply[: asks[-1] + 1]
        reply = reply[asks[-1] + 1 :]
    if not any(message.text for message in prompt) or not any(message.text or message.steps for message in reply):
        reader.skip("dialogue", "without a reply or a prompt")
        return []
    for message in prompt:
        message.is_history = True
    return [prompt + reply]


def said_by(speaker: str, value: Any, reader: Reader) -> list[Message]:
    """Read a text, its lines, messages, or data as JSON. They are the `speaker`'s unless they name their own."""
    if is_scalar(value):
        return [Message(speaker, text_of(speaker, value, reader))]
    if (turns := _turns_in(value, of_anyone=speaker == "user")) is not None:
        return read_messages(turns, reader, [speaker])
    if is_list(value) and len(value) and all(map(is_scalar, value)):
        return [Message(speaker, "\n".join(text_of(speaker, line, reader) for line in value))]
    is_missing = speaker == "user" and len(value) == 0
    return [Message(speaker, "" if is_missing else reader.text(json_text(value)))]


def _holds_turns(prompt: Any) -> bool:
    return not is_scalar(prompt) and _turns_in(prompt, of_anyone=True) is not None


def _turns_in(value: Any, of_anyone: bool) -> list[Any] | None:
    """Return the messages that a list or object is or wraps. Speakers need a known role, unless it is `of_anyone`."""
    turns = (take_turns(Row(value)) or [value]) if is_mapping(value) else list(value)
    have_speakers = is_list(value) and any(Row(turn).key(SPEAKERS) and Row(turn).key(TEXTS) for turn in turns)
    return turns if are_messages(turns) or (of_anyone and have_speakers) else None


def alternatives(column: str, prompt: Any, response: Any, reader: Reader) -> list[Any]:
    """Return each prompt of a list of texts, or else the one prompt."""
    if plain(column) in _PLURALS:
        prompt = unpacked(prompt)
    if not is_list(prompt) or len(prompt) == 0 or not all(map(is_scalar, prompt)):
        return [prompt]
    responses = unpacked(response)
    may_be_parallel = is_list(responses) and len(responses) == len(prompt) > 1 and all(map(is_scalar, responses))
    if may_be_parallel and plain(column) != "patterns":  # any response of an intent suits any of its patterns
        raise Error(
            f"{reader.where} has {len(prompt)} prompts beside {len(prompt)} answers, which may or may not pair up. "
            "Give each answer a record of its own, with its prompt or a list of its prompts."
        )
    if len(prompt) > 1 and plain(column) not in _PLURALS:
        remedy = f". If they are the lines of one, pass prompt='{{{column}}}' with response="
        reader.notes.add("made a dialogue for each of {} in lists", "prompt", len(prompt), remedy)
    return list(prompt)


def take_any_prompts(row: Row, response: Any, reader: Reader) -> list[list[Message]]:
    """Take a record's turns, or else the field that is named like a prompt."""
    turns = take_turns(row)
    if turns is None:
        return _take_prompts(row, row.key(ANY_PROMPTS), response, reader)
    return [_ending_with_the_user(turns, reader)]


def _take_prompts(row: Row, key: str, response: Any, reader: Reader) -> list[list[Message]]:
    """Take each prompt, with the history, instruction, passage and input that belong to it."""
    history = []
    if "history" in row and all(is_list(pair) and len(pair) == 2 for pair in as_list(row["history"])):
        history = [turn for pair in as_list(row.take("history")) for turn in pair]
    prompts = []
    for prompt in alternatives(key, row.take(key), response, reader):
        if not _holds_turns(prompt):
            parts = [prompt if part == key else row.take(part) for part in _prompt_keys(row, key)]
            texts = [_as_paragraph(part, reader) for part in parts]
            prompt = "\n\n".join(filter(None, texts))
        prompts.append(read_messages(history, reader, ("user", "bot")) + said_by("user", prompt, reader))
    return prompts


def _as_paragraph(part: Any, reader: Reader) -> str:
    if is_scalar(part):
        return trimmed(as_text(part, reader.where))
    return json_text(part) if len(part) else ""


def _prompt_keys(row: Row, key: str) -> list[str]:
    """Return the keys of the fields that make up a prompt, in their order."""
    if key == "patterns":  # an intent's context is a state of the bot, and no passage
        return [key]
    passage = row.key(PASSAGES) if key in ("question", "query", "questions", "queries") else "context"
    keys = [part for part in dict.fromkeys(("instruction", passage, key, "input")) if part in row]
    return [part for part in keys if part == key or is_scalar(row[part])]


def _ending_with_the_user(turns: list[Any], reader: Reader) -> list[Message]:
    return read_messages(turns, reader, ("user", "bot") if len(turns) % 2 else ("bot", "user"))

"""Records of a prompt and its response: instructions, questions with several answers, and preferences."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Any

from . import messages, trees
from .fields import REJECTED, Row, as_text, flattened, has_content, is_list, is_mapping, is_scalar, plain, trimmed
from .turns import BOTS, Dialogue, Message, TurnReader

# The names of fields, in plain form and best first.
ASKS = ("prompt", "question", "instruction", "query")
PASSAGES = ("context", "passage", "paragraph", "story", "article", "document")
_RIVALS = ("answer", "answers", "responses", "completions", "outputs")  # a list under these holds alternatives
NAMES = [("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("user", "assistant")]
NAMES += [("user", "bot"), ("human", "assistant"), ("message", "reply"), ("q", "a")]
NAMES += product((*ASKS, "input"), ("response", "completion", "answer", "output"))
NAMES += product((*ASKS, "input"), _RIVALS)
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


def take_prompt(row: Row, key: str, reader: TurnReader) -> Any:
    """Take the prompt, with the instruction, passage, input and history that belong to it."""
    prompt = row.take(key)
    if is_scalar(prompt):
        passage = row.key(PASSAGES) if key in ("question", "query") else "context"
        keys = [each for each in dict.fromkeys(("instruction", passage, key, "input")) if each in row]
        texts = [trimmed(as_text(row.take(each), reader.where)) for each in keys if is_scalar(row[each])]
        prompt = "\n\n".join(filter(None, texts))
    history: Any = row.get("history")
    if not (is_list(history) and len(history) and all(is_list(pair) and len(pair) == 2 for pair in history)):
        return prompt
    earlier = messages.alternating([turn for pair in row.take("history") for turn in pair], first="user")
    return [*earlier, *prompt] if messages.is_message_list(prompt) else [*earlier, {"role": "user", "text": prompt}]


def take_response(row: Row, key: str, reader: TurnReader) -> Any:
    """Take the response, or of several answers the best."""
    response = row.take(key)
    if key not in _RIVALS:
        return response
    if isinstance(response, str) and response.startswith(('["', '{"text"', '[{"text"')):  # JSON in a table's cell
        response = messages.json_value(response)
    if is_mapping(response):  # as in {"text": [...], "answer_start": [...]}
        response = Row(response).take(*messages.TEXTS, "answer")
    if not is_list(response) or any("role" in Row(each) for each in response):
        return response
    reader.notes.add("learns one answer to each question, and left out {}", "other", max(len(response) - 1, 0))
    best = _best(response)
    return Row(best).take(*messages.TEXTS, "answer") if is_mapping(best) else best


def columns(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a record as a template sees it, with the best of several answers in the place of all."""
    cells = flattened(record)
    for key, value in cells.items():
        if is_list(value) and any(plain(name) in _RIVALS for name in key.split(".")):
            cells[key] = _best(value)
    return flattened(cells)


def exchange(prompt: Any, response: Any, reader: TurnReader) -> Iterator[Dialogue]:
    """Read a prompt and its response, each a text or messages. Only the response is learned."""
    before, after = _side(prompt, "user", reader), _side(response, "bot", reader)
    asks = [at for at, each in enumerate(after) if not each.step and plain(each.speaker) not in BOTS]
    last_ask = before[-1].text if before else ""
    if asks and asks[0] == 0 and last_ask in ("", *(each.text for each in after)):  # the response repeats the prompt
        system = [] if after[0].speaker == "system" else [each for each in before if each.speaker == "system"]
        before, after = system + after[: asks[-1] + 1], after[asks[-1] + 1 :]
    if not any(message.text for message in before) or not any(message.text for message in after):
        reader.notes.add("skipped {} without a reply or a prompt", "dialogue")
    elif isinstance(prompt, str) and isinstance(response, str) and reader.bot is None:  # the usual, fast case
        yield Dialogue((before[0].text, after[0].text), (), (1,))
    else:
        for message in before:
            message.is_history = True
        yield from reader.dialogue(before + after)


def _side(value: Any, speaker: str, reader: TurnReader) -> list[Message]:
    """Read a prompt or a response, which is the `speaker`'s unless it names its own."""
    if isinstance(value, str):
        return [Message(speaker, reader.text(value))]
    if is_mapping(value) and value:
        value = messages.take_turns(Row(value)) or [value]
    if not messages.is_message_list(value):
        return [Message(speaker, "\n".join(reader.texts(value)))]
    named = [each if Row(each).key(messages.SPEAKERS) or not Row(each) else {"role": speaker, **each} for each in value]
    return messages.read_messages(named, reader)


def _best(answers: Any) -> Any:
    """Return the answer that the file rates highest, or else the first."""
    wanted = [each for each in answers if has_content(each) and not messages.is_unwanted(Row(each))]
    return max(wanted, key=lambda each: trees.rating(Row(each)), default=None)

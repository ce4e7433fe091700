"""`Dialogue`, and how each shape of record becomes one: lists of turns, messages, tables and PersonaChat."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ..errors import Error
from .decoding import cleaned, utf8
from .fields import as_text, plain, trimmed
from .notes import Notes, listed

BOTS = frozenset({"assistant", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "agent"})
USERS = frozenset({"user", "human", "customer", "prompter"})
SYSTEMS = frozenset({"system", "developer", "persona"})
_TOOLS = frozenset({"tool", "function", "functioncall", "observation", "ipython"})

# Keys, in plain form and best first.
_LISTS = ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "utterances", "chat")
_PERSONAS = ("personality", "persona", "system")
_SPEAKERS = ("role", "from", "speaker", "author", "character", "sender", "name")
_TEXTS = ("content", "value", "text", "utterance", "message", "line", "dialogue")
_GROUPS = re.compile(r"(dialog(ue)?|conv(ersation)?|chat|thread|episode|scene)(id|no\.?|number)?")
_PAIRS = [("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("user", "assistant")]
_PAIRS += [("user", "bot"), ("human", "assistant"), ("input", "response"), ("message", "reply")]
HEADER_NAMES = frozenset({"context", *_SPEAKERS, *_TEXTS, *(name for pair in _PAIRS for name in pair)})

Said = tuple[str, str]
"""A speaker and their words."""


@dataclass(frozen=True)
class Dialogue:
    """A conversation in which the speaker changes with every turn.

    `replies` are the indices of the turns that the bot is to learn. `persona` holds its personality or system
    messages, and `distractors` the wrong candidates that were given for a reply, by the reply's index.
    """

    turns: tuple[str, ...]
    persona: tuple[str, ...] = ()
    replies: tuple[int, ...] = ()
    distractors: Mapping[int, tuple[str, ...]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.replies:
            object.__setattr__(self, "replies", tuple(range(1, len(self.turns))))


def shape(record: Any) -> str | None:
    """Which of the known formats a record is in."""
    if _is_list(record):
        return "messages" if any(isinstance(turn, Mapping) for turn in record) else "lists of turns"
    if not isinstance(record, Mapping):
        return None
    row = _by_plain_key(record)
    if (turns := _turn_list(row)) is not None:
        nested = any(isinstance(turn, Mapping) and "history" in _by_plain_key(turn) for turn in turns)
        return "PersonaChat" if nested else shape(turns)
    if "response" in row and "context" in row and not {"instruction", "prompt", "question"} & row.keys():
        return "DialoGPT's table"
    if _pair(row):
        return "pairs"
    return "one turn a row" if _key(row, _SPEAKERS) and _key(row, _TEXTS) else None


def from_records(records: Iterable[Any], formats: dict[str, None], notes: Notes) -> Iterator[Dialogue]:
    """The dialogues in JSON values or table rows. The formats that were met go into `formats`."""
    for (kind, _), group in groupby(enumerate(records, 1), lambda numbered: _grouping(numbered[1])):
        formats.update({kind: None} if kind else {})
        if kind == "one turn a row":
            said = [_said(record, 0, f"Record {number:,} of {notes.place}", notes) for number, record in group]
            yield from from_speakers(said, (), notes)
            continue
        for number, record in group:
            yield from _from_record(record, kind, f"Record {number:,} of {notes.place}", notes)


def from_speakers(said: Sequence[Said], persona: Sequence[str], notes: Notes) -> Iterator[Dialogue]:
    """One dialogue, or none if there is no reply in it. Turns of one speaker in a row become one."""
    said = [(plain(speaker), text) for speaker, text in said]
    speakers = [speaker for speaker, _ in said]
    bots = BOTS.intersection(speakers)
    if not bots and "system" in speakers[1:] and USERS.intersection(speakers):
        bots = frozenset({"system"})  # as in task-oriented corpora
    persona, spoken = list(persona), []
    for speaker, text in said:
        if speaker in _TOOLS and bots:
            notes.add("skipped {} from tools", "message")
        elif not text:
            notes.add("skipped {} without text", "turn")
        elif speaker in SYSTEMS and speaker not in bots:
            persona.append(text)
        else:
            spoken.append((speaker, text))
    merged = [(speaker, [text for _, text in run]) for speaker, run in groupby(spoken, lambda each: each[0])]
    notes.add("joined {} to the same speaker's turn before", "turn", len(spoken) - len(merged))
    replies = tuple(index for index, (speaker, _) in enumerate(merged) if index and (speaker in bots or not bots))
    if replies:
        yield Dialogue(tuple("\n".join(texts) for _, texts in merged), tuple(persona), replies)
    else:
        notes.add("skipped {} without a reply", "dialogue")


def speaker_of(record: Mapping[Any, Any]) -> str:
    row = _by_plain_key(record)
    speaker = row.get(_key(row, _SPEAKERS))
    return speaker_of(speaker) if isinstance(speaker, Mapping) else "" if speaker is None else str(speaker)


def _from_record(record: Any, kind: str | None, where: str, notes: Notes) -> Iterator[Dialogue]:
    row = _by_plain_key(record) if isinstance(record, Mapping) else {}
    persona = _texts(row.get(_key(row, _PERSONAS)), where, notes)
    persona = [line for line in persona if line]
    if kind in ("messages", "lists of turns"):
        turns = _turn_list(row) if row else record
        yield from from_speakers([_said(turn, index, where, notes) for index, turn in enumerate(turns)], persona, notes)
    elif kind == "PersonaChat":
        yield from _persona_chat(_turn_list(row) or [], tuple(persona), where, notes)
    elif kind == "DialoGPT's table":
        yield from _table_row(row, persona, where, notes)
    elif pair := _pair(row):
        prompt, reply = (_text(row[key], where, notes) for key in pair)
        yield from from_speakers([("user", prompt), ("bot", reply)], persona, notes)
    elif record is None or (isinstance(record, Mapping) and not any(map(_has_content, row.values()))):
        notes.add("skipped {} without text", "record")
    elif row.keys() & set(_LISTS) and not any(_has_content(row.get(key)) for key in _LISTS):
        notes.add("skipped {} that lacked turns", "record")
    else:
        found = f"has {listed(record)}" if row else f"is of type {type(record).__name__}"
        raise Error(
            f"{where} is not a dialogue: it {found}. Expected a list of turns; 'messages', each with 'role' and "
            "'content'; the columns 'response', 'context', 'context/0', ...; 'prompt' and 'response'; 'speaker' and "
            "'text'; or PersonaChat's 'utterances'. For text that is no conversation, use read."
        )


def _table_row(row: dict[str, Any], persona: list[str], where: str, notes: Notes) -> Iterator[Dialogue]:
    """The columns run from newest to oldest: response, context, context/0, context/1, ..."""
    older = {int(found[1]): key for key in row if (found := re.fullmatch(r"context[/.]?(\d+)", key))}
    turns = [_text(row[older[number]], where, notes) for number in sorted(older, reverse=True)]
    turns += [*_texts(row["context"], where, notes), _text(row["response"], where, notes)]
    while turns and not turns[0]:  # a short history leaves the oldest columns empty
        del turns[0]
    if len(turns) < 2 or not turns[-1]:
        notes.add("skipped {} without a reply", "dialogue")
        return
    for dialogue in from_speakers([(str(index % 2), turn) for index, turn in enumerate(turns)], persona, notes):
        yield Dialogue(dialogue.turns, dialogue.persona, (len(dialogue.turns) - 1,))


def _persona_chat(utterances: Sequence[Any], persona: tuple[str, ...], where: str, notes: Notes) -> Iterator[Dialogue]:
    """Each utterance has the history so far and candidates, the true reply last. Growing histories are one dialogue."""
    turns: list[str] = []
    wrong: dict[int, tuple[str, ...]] = {}

    def finished() -> Iterator[Dialogue]:
        if wrong:
            yield Dialogue(tuple(turns), persona, tuple(wrong), {at: each for at, each in wrong.items() if each})

    for utterance in utterances:
        row = _by_plain_key(utterance) if isinstance(utterance, Mapping) else {}
        history, candidates = (_texts(row.get(key), where, notes) for key in ("history", "candidates"))
        if not (history and candidates and all(history) and candidates[-1]):
            notes.add("skipped {} with a missing or empty history, turn or reply", "utterance")
            continue
        if history[: len(turns)] != turns:
            yield from finished()
            wrong = {}
        turns = [*history, candidates[-1]]
        wrong[len(history)] = tuple(each for each in candidates if each and each != candidates[-1])
    yield from finished()


def _grouping(record: Any) -> tuple[str | None, tuple[Any, ...]]:
    """A record's format, and for a row that is one turn, what tells its dialogue from the next."""
    kind = shape(record)
    if kind != "one turn a row":
        return kind, ()
    row = _by_plain_key(record)
    return kind, tuple(value for key, value in row.items() if _GROUPS.fullmatch(key) and key != _key(row, _TEXTS))


def _said(turn: Any, index: int, where: str, notes: Notes) -> Said:
    """Turns that name no speaker alternate between two."""
    if not isinstance(turn, Mapping):
        return str(index % 2), _text(turn, f"Turn {index + 1} in {where[0].lower()}{where[1:]}", notes)
    row = _by_plain_key(turn)
    key, speaker = _key(row, _TEXTS), speaker_of(turn)
    if not key and not row.keys() <= {*_SPEAKERS, "toolcalls", "functioncall"}:
        raise Error(f"{where} has a message with {listed(turn)}. Each needs 'role' and 'content'.")
    if not speaker.strip():
        notes.add("found no speaker for {}", "turn")
    parts: Any = row.get(key)
    if _is_list(parts):  # [{"type": "text", "text": ...}, {"type": "image", ...}]
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        notes.add("skipped {} other than text", "message part", texts.count(None))
        parts = "\n".join(filter(None, _texts(texts, where, notes)))
    return speaker.strip() or str(index % 2), _text(parts, where, notes)


def _text(value: Any, where: str, notes: Notes) -> str:
    if _is_list(value) or (isinstance(value, Mapping) and value):
        raise Error(f"{where} has a {type(value).__name__} where a turn's text should be. Make each turn a string.")
    return utf8(trimmed(cleaned(as_text(value, where), notes)), notes).decode()


def _texts(value: Any, where: str, notes: Notes) -> list[str]:
    return [_text(each, where, notes) for each in (value if _is_list(value) else [] if value is None else [value])]


def _turn_list(row: dict[str, Any]) -> Any:
    for value in (row[key] for key in _LISTS if key in row):
        if _is_list(value):
            return value
        if isinstance(value, str) and re.match(r'\s*\[\s*[{"]', value):  # JSON in the cell of a table
            try:
                return json.loads(value)
            except (ValueError, RecursionError):
                continue
    return None


def _is_list(value: Any) -> bool:
    """Lists in a DataFrame that came from Parquet are numpy arrays."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1


def _has_content(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str) or _is_list(value) else value is not None


def _by_plain_key(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in record.items()}


def _key(row: dict[str, Any], names: Iterable[str]) -> str:
    return next((name for name in names if name in row), "")


def _pair(row: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in _PAIRS if pair[0] in row and pair[1] in row), None)

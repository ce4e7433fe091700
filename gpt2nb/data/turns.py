"""`Dialogue`, and how each shape of record becomes one: lists of turns, messages, tables and PersonaChat."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from typing import Any, NamedTuple

from ..errors import Error
from .decoding import cleaned, utf8
from .fields import Row, as_text, is_list, leave_out, plain, trimmed
from .notes import Notes, listed
from .times import SILENCE, in_seconds

BOTS = frozenset({"assistant", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "agent"})
USERS = frozenset({"user", "human", "customer", "prompter"})
SYSTEMS = frozenset({"system", "developer", "persona"})
_TOOLS = frozenset({"tool", "function", "functioncall", "observation", "ipython"})

# Keys, in plain form and best first.
_LISTS = ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "utterances", "chat")
PERSONAS = ("personality", "persona", "system", "systemprompt")
_SPEAKERS = ("role", "from", "speaker", "author", "character", "sender", "name", "sendername", "username", "user")
_TEXTS = ("content", "value", "text", "utterance", "message", "line", "dialogue", "body")
_TIMES = ("timestamp", "timestampms", "ts", "datetime", "createdat", "sentat", "date", "time")
_GROUPS = re.compile(r"(dialog(ue)?|conv(ersation)?|chat|thread|episode|scene)(id|no\.?|number)?")
_ASKS = ("prompt", "question", "instruction", "query")
_PAIRS = [("prompt", "response"), ("prompt", "completion"), ("question", "answer"), ("user", "assistant")]
_PAIRS += [("user", "bot"), ("human", "assistant"), ("message", "reply"), ("q", "a")]
_PAIRS += product((*_ASKS, "input"), ("response", "completion", "answer", "output"))
HEADER_NAMES = frozenset({"context", *_LISTS, *_SPEAKERS, *_TEXTS, *(name for pair in _PAIRS for name in pair)})


@dataclass(frozen=True)
class Dialogue:
    """A conversation in which the speaker changes with every turn.

    `replies` are the indices of the turns that the bot is to learn. `persona` holds its personality or system
    messages, and `distractors` the wrong candidates that were given for a reply, by the reply's index.

    The rest serves models whose chat template has a place for it, and has the form that transformers gives a template.
    `reasoning` is what the bot thought before a turn, and `tool_steps` the messages in which it called tools and got
    their results before a turn, each by the turn's index. `tools` describes the tools that it may call.
    """

    turns: tuple[str, ...]
    persona: tuple[str, ...] = ()
    replies: tuple[int, ...] = ()
    distractors: Mapping[int, tuple[str, ...]] = field(default_factory=dict, hash=False)
    reasoning: Mapping[int, str] = field(default_factory=dict, hash=False)
    tool_steps: Mapping[int, tuple[dict[str, Any], ...]] = field(default_factory=dict, hash=False)
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        if not self.replies:
            object.__setattr__(self, "replies", tuple(range(1, len(self.turns))))


class Said(NamedTuple):
    speaker: str
    text: str
    time: str = ""


def shape(record: Any) -> str | None:
    """Which of the known formats a record is in."""
    if is_list(record):
        return "messages" if any(isinstance(turn, Mapping) for turn in record) else "lists of turns"
    row = Row(record)
    if (turns := _turn_list(row)) is not None:
        return "PersonaChat" if any("history" in Row(turn) for turn in turns[:20]) else shape(turns)
    if "response" in row and "context" in row and not row.key(_ASKS):
        return "DialoGPT's table"
    if _pair(row):
        return "pairs"
    known = [names for names in (_SPEAKERS, _TEXTS, _TIMES) if row.key(names)]
    return "one turn a row" if len(known) > 1 else None


def speaker_of(row: Row) -> str:
    speaker = row.take(*_SPEAKERS)
    return speaker_of(Row(speaker)) if isinstance(speaker, Mapping) else "" if speaker is None else str(speaker)


def is_message(row: Row) -> bool:
    """Whether a row is a turn of a chat. Quotations, plays and emails have speakers too."""
    sent = row.key(_SPEAKERS) in ("from", "sender", "sendername") and row.key(_TIMES) and "subject" not in row
    return bool(sent) or plain(speaker_of(row)) in USERS | BOTS | SYSTEMS


@dataclass
class TurnReader:
    """Makes dialogues, and remembers the formats and the speakers that it met. `where` is the record being read."""

    notes: Notes
    bot: str | None = None
    where: str = ""
    formats: dict[str, None] = field(default_factory=dict)
    speakers: dict[str, None] = field(default_factory=dict)

    def records(self, records: Iterable[Any]) -> Iterator[Dialogue]:
        """The dialogues in JSON values or table rows."""
        for (kind, _), group in groupby(self.numbered(records), _grouping):
            self.formats.update({kind: None} if kind else {})
            if kind == "one turn a row":
                yield from self.chat([self._said(record, 0) for record in group])
            else:
                yield from (dialogue for record in group for dialogue in self._record(record, kind))

    def numbered(self, records: Iterable[Any]) -> Iterator[Any]:
        for number, record in enumerate(records, 1):
            self.where = f"Record {number:,} of {self.notes.place}"
            yield record

    def chat(self, said: list[Said], persona: Sequence[str] = (), in_order: bool = False) -> Iterator[Dialogue]:
        """Messages that have times are put in order, and between people a silence starts a new dialogue."""
        stamps = [each.time for each in said if each.time]
        if not (seconds := stamps and in_seconds(stamps, fuzzy=in_order)):
            self.notes.add("could not read the times, so the messages stay in their order", count=len(stamps))
            yield from self.dialogue(said, persona)
            return
        times, time, timed = iter(seconds), seconds[0], []
        for each in said:
            time = next(times) if each.time else time
            timed.append((time, each))
        people = BOTS.isdisjoint(plain(each.speaker) for each in said)  # a bot's log has its own order, or the reverse
        if not in_order and seconds != sorted(seconds) and (people or seconds == sorted(seconds, reverse=True)):
            self.notes.add("put the messages in the order of their times")
            timed = sorted(timed[::-1] if seconds[0] > seconds[-1] else timed, key=lambda pair: pair[0])
        starts = [at for at in range(1, len(timed)) if people and abs(timed[at][0] - timed[at - 1][0]) > SILENCE]
        if len(starts) == len(timed) - 1:  # as in letters, where every reply takes that long
            starts = []
        for start, end in zip([0, *starts], [*starts, len(timed)]):
            yield from self.dialogue([each for _, each in timed[start:end]], persona)

    def dialogue(self, said: Sequence[Said], persona: Sequence[str] = ()) -> Iterator[Dialogue]:
        """One dialogue, or none if there is no reply in it. Turns of one speaker in a row become one."""
        self.speakers |= {each.speaker: None for each in said if each.text}
        speakers = [plain(each.speaker) for each in said]
        bots = BOTS.intersection(speakers) if self.bot is None else frozenset({plain(self.bot)})
        if not bots and "system" in speakers[1:] and USERS.intersection(speakers):
            bots = frozenset({"system"})  # as in task-oriented corpora
        persona, spoken = list(persona), []
        for speaker, (_, text, _) in zip(speakers, said):
            if speaker in _TOOLS and bots:
                self.notes.add("skipped {} from tools", "message")
            elif not text:
                self.notes.add("skipped {} without text", "turn")
            elif speaker in SYSTEMS and speaker not in bots:
                persona.append(text)
            else:
                spoken.append((speaker, text))
        merged = [(speaker, [text for _, text in run]) for speaker, run in groupby(spoken, lambda each: each[0])]
        self.notes.add("joined {} to the same speaker's turn before", "turn", len(spoken) - len(merged))
        replies = tuple(index for index, (speaker, _) in enumerate(merged) if index and (speaker in bots or not bots))
        if replies:
            yield Dialogue(tuple("\n".join(texts) for _, texts in merged), tuple(persona), replies)
        else:
            self.notes.add("skipped {} without a reply", "dialogue")

    def exchange(self, prompt: Any, response: Any, persona: Sequence[str], history: Any = ()) -> Iterator[Dialogue]:
        """A prompt and its response, each a text or a list of messages. Only the response is learned."""
        before, after = self._side(prompt, "user"), self._side(response, "bot")
        earlier = [Said(name, text) for pair in history for name, text in zip(("user", "bot"), self.texts(pair))]
        if not any(each.text for each in before) or not any(each.text for each in after):
            self.notes.add("skipped {} without a reply or a prompt", "dialogue")
            return
        learned = (len(list(groupby(each.speaker for each in after))) + 1) // 2
        for dialogue in self.dialogue(earlier + before + after, persona):
            yield replace(dialogue, replies=dialogue.replies[-learned:])

    def text(self, value: Any) -> str:
        if is_list(value) or (isinstance(value, Mapping) and value):
            problem = f"{self.where} has a {type(value).__name__} where a turn's text should be."
            raise Error(f"{problem} Make each turn a string.")
        return utf8(trimmed(cleaned(as_text(value, self.where), self.notes)), self.notes).decode()

    def texts(self, value: Any) -> list[str]:
        return [self.text(each) for each in (value if is_list(value) else [] if value is None else [value])]

    def _record(self, record: Any, kind: str | None) -> Iterator[Dialogue]:
        row = Row(record)
        persona = tuple(filter(None, self.texts(row.take(*PERSONAS))))
        if kind in ("messages", "lists of turns"):
            turns = _turn_list(row) if row else record
            yield from self.chat([self._said(turn, index) for index, turn in enumerate(turns)], persona)
        elif kind == "PersonaChat":
            yield from self._persona_chat(_turn_list(row), persona)
        elif kind == "DialoGPT's table":
            yield from self._table_row(row, persona)
        elif pair := _pair(row):
            prompt, response = map(row.take, pair)
            if not is_list(prompt):
                keys = dict.fromkeys(("instruction", "context", pair[0], "input"))
                texts = [as_text(row.take(key), self.where) for key in keys if _is_text(row.get(key))]
                prompt = "\n\n".join(filter(None, map(trimmed, texts)))
            has_history = is_list(row.get("history")) and all(is_list(old) and len(old) == 2 for old in row["history"])
            yield from self.exchange(prompt, response, persona, row.take("history") if has_history else ())
        elif record is None or (isinstance(record, Mapping) and not any(map(_has_content, row.values()))):
            self.notes.add("skipped {} without text", "record")
        elif row.key(_LISTS) and not any(_has_content(row.get(key)) for key in _LISTS):
            self.notes.add("skipped {} that lacked turns", "record")
        else:
            found = f"has {listed(record)}" if row else f"is of type {type(record).__name__}"
            raise Error(
                f"{self.where} is not a dialogue: it {found}. Name its columns with prompt= and response=. Known are "
                "lists of turns; 'messages' with 'role' and 'content'; 'instruction' and 'output'; 'speaker' and "
                "'text'; and 'response', 'context', 'context/0', ... For text that is no conversation, use read."
            )
        leave_out(row.rest, self.notes)

    def _table_row(self, row: Row, persona: Sequence[str]) -> Iterator[Dialogue]:
        """The columns run from newest to oldest: response, context, context/0, context/1, ..."""
        older = {int(found[1]): key for key in row if (found := re.fullmatch(r"context[/.]?(\d+)", key))}
        turns = [self.text(row.take(older[number])) for number in sorted(older, reverse=True)]
        turns += [*self.texts(row.take("context")), self.text(row.take("response"))]
        while turns and not turns[0]:  # a short history leaves the oldest columns empty
            del turns[0]
        if len(turns) < 2 or not turns[-1]:
            self.notes.add("skipped {} without a reply", "dialogue")
            return
        for dialogue in self.dialogue([Said(str(index % 2), turn) for index, turn in enumerate(turns)], persona):
            yield replace(dialogue, replies=(len(dialogue.turns) - 1,))

    def _persona_chat(self, utterances: Sequence[Any], persona: tuple[str, ...]) -> Iterator[Dialogue]:
        """Each has the history so far and candidates, the true reply last. Growing histories are one dialogue."""
        found: list[tuple[list[str], dict[int, tuple[str, ...]]]] = []
        for row in map(Row, utterances):
            history, candidates = self.texts(row.take("history")), self.texts(row.take("candidates"))
            leave_out(row.rest, self.notes)
            if not (history and candidates and all(history) and candidates[-1]):
                self.notes.add("skipped {} with a missing or empty history, turn or reply", "utterance")
                continue
            if not found or history[: len(found[-1][0])] != found[-1][0]:
                found.append(([], {}))
            turns, wrong = found[-1]
            turns[:] = [*history, candidates[-1]]
            wrong[len(history)] = tuple(each for each in candidates if each and each != candidates[-1])
        for turns, wrong in found:
            yield Dialogue(tuple(turns), persona, tuple(wrong), {at: each for at, each in wrong.items() if each})

    def _side(self, value: Any, speaker: str) -> list[Said]:
        if is_list(value) and shape(value) == "messages":
            return [self._said(message, 0) for message in value]
        return [Said(speaker, "\n".join(self.texts(value)))]

    def _said(self, turn: Any, index: int) -> Said:
        """Turns that name no speaker alternate between two."""
        if not isinstance(turn, Mapping):
            return Said(str(index % 2), self.text(turn))
        row = Row(turn)
        speaker, text = speaker_of(row).strip(), row.take(*_TEXTS)
        clock = ("date", "time") if ":" in str(row.get("time")) else (row.key(_TIMES),)
        time = " ".join(str(row.take(key) or "") for key in clock).strip()
        if not (row.key(_TEXTS) or time or row.keys() <= {*_SPEAKERS, "toolcalls", "functioncall"}):
            raise Error(f"{self.where} has a message with {listed(turn)}. Each needs 'role' and 'content'.")
        text = self._joined(text) if is_list(text) else text
        if time and isinstance(text, str) and not (speaker + text).isascii():
            with suppress(UnicodeError):  # some apps write each byte of UTF-8 as a character
                speaker, text = speaker.encode("latin-1").decode(), text.encode("latin-1").decode()
                self.notes.add("mended the garbled accents or emoji of {}", "message")
        text = self.text(text)
        self.notes.add("found no speaker for {}", "turn", bool(text) and not speaker)
        leave_out(row.rest, self.notes)
        return Said(speaker or str(index % 2), text, time)

    def _joined(self, parts: Sequence[Any]) -> str:
        """Parts that are styled, or that bring their own spaces, are pieces of one line. Others are a line each."""
        rows = [part if isinstance(part, Mapping) else {"text": part} for part in parts]
        rows = [row for row in rows if row.get("text") is not None]
        self.notes.add("skipped {} other than text", "message part", len(parts) - len(rows))
        texts = [as_text(row["text"], self.where) for row in rows]
        styled = any(not str(row.get("type", "text")).endswith("text") for row in rows)
        if styled or any(text != text.strip(" ") for text in texts):
            return "".join(texts)
        return "\n".join(filter(None, map(trimmed, texts)))


def _grouping(record: Any) -> tuple[str | None, tuple[Any, ...]]:
    """A record's format, and for a row that is one turn, what tells its dialogue from the next."""
    if (kind := shape(record)) != "one turn a row":
        return kind, ()
    row = Row(record)
    return kind, tuple(value for key, value in row.items() if _GROUPS.fullmatch(key) and key != row.key(_TEXTS))


def _turn_list(row: Row) -> Any:
    for key in filter(row.__contains__, _LISTS):
        if is_list(row[key]):
            return row.take(key)
        if isinstance(row[key], str) and re.match(r'\s*\[\s*[{"]', row[key]):  # JSON in the cell of a table
            with suppress(ValueError, RecursionError):
                return json.loads(row.take(key))
    return None


def _pair(row: Row) -> tuple[str, ...] | None:
    if (
        "0" in row and "1" in row and not any(_has_content(row[key]) for key in row.keys() - {"0", "1"})
    ):  # two columns without a header
        return "0", "1"
    return next((pair for pair in _PAIRS if pair[0] in row and pair[1] in row), None)


def _is_text(value: Any) -> bool:
    return not is_list(value) and not isinstance(value, Mapping)


def _has_content(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str) or is_list(value) else value is not None

"""`Dialogue`, and the rules that turn a list of messages into one, whatever format they came from."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import dropwhile, groupby
from typing import Any

from ..errors import Error
from .notes import Notes
from .read.columns import Row, as_text, is_scalar, trimmed
from .read.decoding import cleaned, utf8

BOTS = frozenset({"assistant", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "agent"})
USERS = frozenset({"user", "human", "customer", "prompter"})
SYSTEMS = frozenset({"system", "developer", "persona"})
ROLES = BOTS | USERS | SYSTEMS

# One space before a line only parts it from its prompt, and spaces on both sides are padding.
_INDENTED_LINE = re.compile(r"(?:\s*\n)?((?:\t| [ \t])[ \t]*)\S(?:.*\S)?(?:\r?\n\s*)?")


@dataclass(frozen=True)
class Dialogue:
    """A conversation in which the speaker changes with every turn.

    `replies` are the indices of the turns that the bot is to learn; if they are not given, all but the first.
    `persona` holds its personality or system messages, and `distractors` the wrong candidates that were given for a
    reply, by the reply's index.

    The rest serves models whose chat template has a place for it, and has the form that transformers gives a template.
    `reasoning` is what the bot thought before a turn, and `tool_steps` the messages in which it called tools and got
    their results before a turn, each by the turn's index. `tools` describes the tools that it may call. A last
    turn that only calls tools has no text.

    `rejected` is a worse reply than the last turn, if the data gives one.
    """

    turns: tuple[str, ...]
    persona: tuple[str, ...] = ()
    replies: tuple[int, ...] = None  # type: ignore[assignment]
    distractors: Mapping[int, tuple[str, ...]] = field(default_factory=dict, hash=False)
    reasoning: Mapping[int, str] = field(default_factory=dict, hash=False)
    tool_steps: Mapping[int, tuple[dict[str, Any], ...]] = field(default_factory=dict, hash=False)
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    rejected: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if self.replies is None:
            object.__setattr__(self, "replies", tuple(range(1, len(self.turns))))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, also from a release that had fewer fields."""
        self.__dict__.update(vars(Dialogue(())) | state)


@dataclass(slots=True)
class Message:
    """What one speaker said at one time. Every format is read into lists of these."""

    speaker: str
    text: str = ""
    time: str = ""
    reasoning: str = ""
    steps: tuple[dict[str, Any], ...] = ()  # calls of tools, or their results, in transformers' form
    distractors: tuple[str, ...] = ()
    has_role: bool = False  # the speaker comes from a field called "role"
    is_unwanted: bool = False  # the file marks it as not to be learned
    is_history: bool = False  # it belongs to the prompt
    is_automatic: bool = False  # if its speaker is a person, then an app wrote it in their name

    @property
    def name(self) -> str:
        return identity(self.speaker)


@dataclass
class Reader:
    """The state of one call of `read_dialogues`: its options, its place, and the formats and speakers that it met."""

    notes: Notes
    bot: str | None
    people: Mapping[str, Row]  # of an export, by their ids
    record: int = 0  # the number of the one being read
    formats: dict[str, None] = field(default_factory=dict)
    speakers: dict[str, None] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)  # that it took for the prompt and the response
    monologue: list[str] | None = None  # if it is a list, the bot's messages go there, and no dialogues are made

    @property
    def where(self) -> str:
        return f"Record {self.record:,} of {self.notes.place}" if self.record else ""

    def skip(self, noun: str, reason: str) -> None:
        """Count something in this record that is left out. The note names the first such record."""
        self.notes.add("skipped {} " + reason, noun, detail=f", first in record {self.record:,}" if self.record else "")

    def text(self, value: Any) -> str:
        """Return a value as the clean text of a turn."""
        if type(value) is str and value.isascii() and value.isprintable():  # there is nothing to clean
            return value.strip()
        if not is_scalar(value) and len(value):
            kind = type(value).__name__
            raise Error(f"{self.where} has a {kind} where a turn's text should be. Make each turn a string.")
        text = cleaned(as_text(value, self.where), self.notes)
        return utf8(trimmed(text), self.notes).decode()

    def reply(self, value: Any) -> str:
        """Return a value as the clean text of a reply, which keeps its indentation even if it is one line."""
        indented = _INDENTED_LINE.fullmatch(value) if isinstance(value, str) else None
        return (indented[1] if indented else "") + self.text(value)


@lru_cache(1024)
def identity(speaker: str) -> str:
    """Return a speaker's name without its case. Its words stay apart, so that "Ann A" is not "Anna"."""
    return " ".join(speaker.replace("_", " ").replace("-", " ").casefold().split())


def has_roles(names: Collection[str]) -> bool:
    """Return True if both a user and a bot are among the names."""
    return not USERS.isdisjoint(names) and not BOTS.isdisjoint(names)


def are_people(messages: Sequence[Message]) -> bool:
    """Return True for a chat export, whose names are people's even if one is Ai: it has times, and no user's role."""
    has_times = any(message.time for message in messages)
    return has_times and not any(message.has_role or message.name in USERS for message in messages)


def make_dialogue(messages: list[Message], reader: Reader) -> list[Dialogue]:
    """Return the dialogue of these messages in a list, which is empty if there is no reply to learn."""
    reader.speakers |= {message.speaker: None for message in messages if message.text}
    if reader.monologue is not None and reader.bot is not None:
        reader.monologue += [each.text for each in messages if each.text and each.name == identity(reader.bot)]
        return []
    names = [message.name for message in messages]
    roles = [] if are_people(messages) else names
    bots = _bots(roles, reader.bot)
    instructors = _instructors(roles, bots, any(message.has_role for message in messages))
    persona = [each.text for each, name in zip(messages, names) if name in instructors and each.text]
    spoken = _spoken([each for each, name in zip(messages, names) if name not in instructors], bots, reader.notes)
    turns = [_joined(list(run), reader.notes) for _, run in groupby(spoken, lambda message: message.name)]

    candidates = [at for at, turn in enumerate(turns) if at and not turn.is_history and (turn.name in bots or not bots)]
    replies = tuple(at for at in candidates if not turns[at].is_unwanted)
    reader.notes.add("does not learn {} that it marks as unwanted", "turn", len(candidates) - len(replies))
    if not replies:
        reader.notes.add("skipped {} without a reply", "dialogue")
        return []
    distractors = {at: turn.distractors for at, turn in enumerate(turns) if turn.distractors}
    reasoning = {at: turn.reasoning for at, turn in enumerate(turns) if turn.reasoning}
    steps = {at: turn.steps for at, turn in enumerate(turns) if turn.steps}
    return [Dialogue(tuple(turn.text for turn in turns), tuple(persona), replies, distractors, reasoning, steps)]


def _bots(names: list[str], asked_for: str | None) -> frozenset[str]:
    """Return the names whose turns are learned. If there are none, everyone's are."""
    if asked_for is not None:
        return frozenset({identity(asked_for)})
    if BOTS.isdisjoint(names) and "system" in names[1:] and USERS.intersection(names):
        return frozenset({"system"})  # as in task-oriented corpora
    return BOTS.intersection(names)


def _instructors(names: list[str], bots: frozenset[str], has_role_field: bool) -> frozenset[str]:
    """Return the names whose messages are a system prompt. Among people, Developer or System is one more person."""
    if SYSTEMS.isdisjoint(names):
        return frozenset()
    if has_role_field and BOTS.intersection(names):
        return SYSTEMS - bots
    found = {"persona", "system"} if has_roles(names) else {"persona"}
    is_bot_chat = has_role_field or bots or USERS.intersection(names)
    if is_bot_chat and len(set(names) - SYSTEMS) > 1:
        after_opening = dropwhile(lambda name: name in SYSTEMS, names)
        found |= SYSTEMS.difference(after_opening)
    return frozenset(found - bots)


def _spoken(messages: list[Message], bots: frozenset[str], notes: Notes) -> list[Message]:
    """Drop empty messages, and give tool steps and bare reasoning to the speaker of the reply that they lead to.

    A call with which the dialogue ends is a reply itself.
    """
    spoken: list[Message] = []
    replier = None
    for message in reversed(messages):
        if not spoken and message.steps and "tool_calls" in message.steps[0]:
            replier = _caller(message, bots)
        if message.text and not message.steps:
            replier = message.speaker if not bots or message.name in bots else None
            spoken.append(message)
        elif not message.steps and not message.reasoning:
            notes.add("skipped {} without text", "turn")
        elif replier is None:
            notes.add("skipped {} of tool use or reasoning that no reply follows", "message")
        else:
            message.speaker = replier
            spoken.append(message)
    return spoken[::-1]


def _caller(call: Message, bots: frozenset[str]) -> str | None:
    """Return the bot that makes a call. Some formats give the call a role of its own."""
    if call.name in bots:
        return call.speaker
    return min(bots, default="assistant") if bots <= BOTS else None


def _joined(run: list[Message], notes: Notes) -> Message:
    """Join one speaker's messages into a turn. Whatever comes before the last tool step is a step too."""
    if len(run) == 1 and not run[0].steps:
        return run[0]
    end = max((at + 1 for at, message in enumerate(run) if message.steps), default=0)
    steps: list[dict[str, Any]] = []
    for message in run[:end]:
        if message.steps or message.text:
            steps += message.steps or [{"role": "assistant", "content": message.text}]
    texts = [message.text for message in run[end:] if message.text]
    reasoning = "\n".join(message.reasoning for message in run[end:] if message.reasoning)
    is_unwanted = any(message.is_unwanted for message in run)
    notes.add("joined {} to the same speaker's turn before", "turn", max(len(texts) - 1, 0))
    return replace(run[-1], text="\n".join(texts), reasoning=reasoning, steps=tuple(steps), is_unwanted=is_unwanted)

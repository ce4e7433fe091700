"""`Dialogue`, and how the messages of a conversation become its turns."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from ..errors import Error
from .decoding import cleaned, utf8
from .fields import as_text, is_list, trimmed
from .notes import Notes
from .times import in_seconds

BOTS = frozenset({"assistant", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "agent"})
USERS = frozenset({"user", "human", "customer", "prompter"})
SYSTEMS = frozenset({"system", "developer", "persona"})
ROLES = BOTS | USERS | SYSTEMS

SILENCE = 3 * 3600
"""Seconds without a message, past which a new dialogue starts."""


@dataclass(frozen=True)
class Dialogue:
    """A conversation in which the speaker changes with every turn.

    `replies` are the indices of the turns that the bot is to learn; if they are not given, all but the first.
    `persona` holds its personality or system messages, and `distractors` the wrong candidates that were given for a
    reply, by the reply's index.

    The rest serves models whose chat template has a place for it, and has the form that transformers gives a template.
    `reasoning` is what the bot thought before a turn, and `tool_steps` the messages in which it called tools and got
    their results before a turn, each by the turn's index. `tools` describes the tools that it may call.
    """

    turns: tuple[str, ...]
    persona: tuple[str, ...] = ()
    replies: tuple[int, ...] = None  # type: ignore[assignment]
    distractors: Mapping[int, tuple[str, ...]] = field(default_factory=dict, hash=False)
    reasoning: Mapping[int, str] = field(default_factory=dict, hash=False)
    tool_steps: Mapping[int, tuple[dict[str, Any], ...]] = field(default_factory=dict, hash=False)
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        if self.replies is None:
            object.__setattr__(self, "replies", tuple(range(1, len(self.turns))))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, also from a release that had fewer fields."""
        self.__dict__.update(vars(Dialogue(())) | state)


@dataclass(slots=True)
class Message:
    speaker: str
    text: str = ""
    time: str = ""
    reasoning: str = ""
    step: dict[str, Any] | None = None  # a tool's call or result, in transformers' form
    has_role: bool = False  # the speaker comes from a field called "role"
    unwanted: bool = False  # the file marks it as not to be learned
    is_history: bool = False  # it belongs to the prompt


@lru_cache(1024)
def identity(speaker: str) -> str:
    """Return a speaker's name without its case. Its words stay apart, so that "Ann A" is not "Anna"."""
    return " ".join(speaker.replace("_", " ").replace("-", " ").casefold().split())


def has_roles(names: Collection[str]) -> bool:
    return not USERS.isdisjoint(names) and not BOTS.isdisjoint(names)


@dataclass
class TurnReader:
    """Makes dialogues, and remembers the formats and the speakers that it met."""

    notes: Notes
    bot: str | None = None
    where: str = ""  # the record being read
    people: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of an export, by their ids
    formats: dict[str, None] = field(default_factory=dict)
    speakers: dict[str, None] = field(default_factory=dict)

    def text(self, value: Any) -> str:
        if type(value) is str and value.isascii() and value.isprintable():  # there is nothing to clean
            return value.strip()
        if is_list(value) or (isinstance(value, Mapping) and value):
            problem = f"{self.where} has a {type(value).__name__} where a turn's text should be."
            raise Error(f"{problem} Make each turn a string.")
        text = cleaned(as_text(value, self.where), self.notes)
        return utf8(trimmed(text), self.notes).decode()

    def texts(self, value: Any) -> list[str]:
        if value is None:
            return []
        return [self.text(each) for each in value] if is_list(value) else [self.text(value)]

    def chat(self, messages: list[Message], in_order: bool = False) -> Iterator[Dialogue]:
        """Put messages in the order of their times, and start a new dialogue at each silence between people."""
        stamps = [message.time for message in messages if message.time]
        seconds = in_seconds(stamps, fuzzy=in_order) if stamps else None
        if seconds is None:
            self.notes.add("could not read the times, so the messages stay in their order", count=len(stamps))
            yield from self.dialogue(messages)
            return
        second_of = dict(zip(stamps, seconds))
        timed, second = [], seconds[0]
        for message in messages:
            second = second_of.get(message.time, second)
            timed.append((second, message))
        between_people = BOTS.isdisjoint(identity(message.speaker) for message in messages)
        newest_first = seconds == sorted(seconds, reverse=True)
        if not in_order and seconds != sorted(seconds) and (between_people or newest_first):
            self.notes.add("put the messages in the order of their times")
            if seconds[0] > seconds[-1]:  # so that messages of the same minute turn round too
                timed.reverse()
            timed.sort(key=lambda pair: pair[0])
        starts = [at for at in range(1, len(timed)) if abs(timed[at][0] - timed[at - 1][0]) > SILENCE]
        if not between_people or len(starts) == len(timed) - 1:  # in letters, every reply takes that long
            starts = []
        for start, end in pairwise([0, *starts, len(timed)]):
            yield from self.dialogue([message for _, message in timed[start:end]])

    def dialogue(self, messages: Sequence[Message]) -> Iterator[Dialogue]:
        """Make one dialogue, or none if it has nothing to learn. Messages of one speaker in a row are one turn."""
        self.speakers |= {message.speaker: None for message in messages if message.text}
        names = [identity(message.speaker) for message in messages]
        bots = BOTS.intersection(names) if self.bot is None else frozenset({identity(self.bot)})
        if not bots and "system" in names[1:] and USERS.intersection(names):
            bots = frozenset({"system"})  # as in task-oriented corpora
        named, persona = list(zip(names, messages)), []
        if not SYSTEMS.isdisjoint(names):
            instructors = _instructors(names, bots, any(message.has_role for message in messages))
            persona = [message.text for name, message in named if name in instructors and message.text]
            named = [(name, message) for name, message in named if name not in instructors]
        turns, replies, reasoning, tool_steps = [], [], {}, {}
        for index, (name, pairs) in enumerate(groupby(self._spoken(named, bots), key=itemgetter(0))):
            run = [message for _, message in pairs]
            text, thought, steps = self._turn(run)
            turns.append(text)
            if thought:
                reasoning[index] = thought
            if steps:
                tool_steps[index] = steps
            is_reply = index > 0 and (name in bots or not bots) and not run[-1].is_history
            if is_reply and any(message.unwanted for message in run):
                self.notes.add("does not learn {} that it marks as unwanted", "turn")
            elif is_reply:
                replies.append(index)
        if replies:
            yield Dialogue(tuple(turns), tuple(persona), tuple(replies), reasoning=reasoning, tool_steps=tool_steps)
        else:
            self.notes.add("skipped {} without a reply", "dialogue")

    def _turn(self, run: list[Message]) -> tuple[str, str, tuple[dict[str, Any], ...]]:
        """Return the text, reasoning and tool steps of one speaker's messages. All up to the last step are steps."""
        if len(run) == 1:
            return run[0].text, run[0].reasoning, ()
        end = max((at + 1 for at, message in enumerate(run) if message.step), default=0)
        steps = [
            each.step or {"role": "assistant", "content": each.text} for each in run[:end] if each.step or each.text
        ]
        texts = [message.text for message in run[end:] if message.text]
        thoughts = [message.reasoning for message in run[end:] if message.reasoning]
        self.notes.add("joined {} to the same speaker's turn before", "turn", len(texts) - 1)
        return "\n".join(texts), "\n".join(thoughts), tuple(steps)

    def _spoken(self, named: list[tuple[str, Message]], bots: Collection[str]) -> list[tuple[str, Message]]:
        """Drop empty messages, and give tool steps and bare reasoning the name of the reply that they lead to."""
        spoken, replier = [], None
        for name, message in reversed(named):
            if message.text and not message.step:
                replier = name if name in bots or not bots else None
                spoken.append((name, message))
            elif not (message.step or message.reasoning):
                self.notes.add("skipped {} without text", "turn")
            elif replier is None:
                self.notes.add("skipped {} of tool use or reasoning that no reply follows", "message")
            else:
                spoken.append((replier, message))
        return spoken[::-1]


def _instructors(names: list[str], bots: Collection[str], has_role_field: bool) -> set[str]:
    """Return the names whose messages are a system prompt. Among people, Developer or System is one more person."""
    others = [name for name in names if name not in SYSTEMS]
    is_bot_chat = bool(bots) or not USERS.isdisjoint(others)
    after_opening = names[names.index(others[0]) :] if others else []
    found = {"persona"}
    if has_roles(names):
        found.add("system")
    if has_role_field and not BOTS.isdisjoint(names):
        found |= SYSTEMS
    if len(set(others)) > 1 and (is_bot_chat or has_role_field):
        found |= SYSTEMS.difference(after_opening)
    return found.difference(bots)

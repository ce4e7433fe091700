"""How a dialogue's messages become tokens. Training, chat and ranking all ask the same `TurnFormat`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

from ..tokenizer import Tokenizer
from ..tokenizer.markers import Markers
from ..tokenizer.reasoning import THINK, Marks

PERSONA, USER, BOT = range(3)
SEGMENT_TOKENS = ("<|persona|>", "<|user|>", "<|bot|>")

_CACHED_TURNS = 4096

ChatMessage = dict[str, Any]
"""As a chat template takes it: "role" and "content", and perhaps "tool_calls"."""


class TokenSpan(NamedTuple):
    """Tokens, and whose they are."""

    ids: list[int]
    role: int


class Reply(NamedTuple):
    """A message that the model is to write."""

    message: ChatMessage
    block: str = ""
    """The think block that its text began with."""
    reasoning: str = ""
    """Reasoning without marks, such as the data has in a field of its own."""


class ChatHistory(NamedTuple):
    """What the model reads before it replies."""

    persona: str
    messages: list[ChatMessage]
    tools: tuple[dict[str, Any], ...] = ()

    @classmethod
    def of(cls, persona: Sequence[str], turns: Sequence[str]) -> "ChatHistory":
        """Make the history of turns that alternate, and end with the user's."""
        roles = ("assistant", "user")
        messages = [{"role": roles[(len(turns) - index) % 2], "content": text} for index, text in enumerate(turns)]
        return cls(" ".join(persona), messages)

    def since(self, start: int) -> "ChatHistory":
        return self._replace(messages=self.messages[start:])

    def without_middles(self, characters: int) -> "ChatHistory":
        """Cut the persona and each message down to so many characters."""
        messages = [{**each, "content": _without_middle(each["content"], characters)} for each in self.messages]
        return ChatHistory(_without_middle(self.persona, characters), messages, self.tools)


def length(parts: Sequence[TokenSpan]) -> int:
    return sum(len(part.ids) for part in parts)


@dataclass(frozen=True)
class TurnFormat:
    """The persona, then each turn, each ended by EOS. With no speakers and no segments, this is DialoGPT's format."""

    tokenizer: Tokenizer
    speakers: tuple[str, ...] = ()
    segments: tuple[int, ...] = ()
    thinking: bool | None = None
    """Whether the model is to reason, which a template is told. None leaves that to it."""

    turns_stand_alone: ClassVar[bool] = True
    """Whether a turn has the same tokens wherever it stands, so that a prompt or a reply can start with any."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it without its caches."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def tells_speakers_apart(self) -> bool:
        return bool(self.speakers or self.segments)

    def takes_tools(self, steps: Sequence[ChatMessage]) -> bool:
        """Return True if there is a place for these calls of tools, and their results."""
        return False

    @property
    def takes_reasoning(self) -> bool:
        """Whether there is a place for reasoning that the data has in a field of its own."""
        return False

    @property
    def marks(self) -> Marks:
        """What the model writes around its reasoning."""
        return THINK

    @property
    def lead(self) -> TokenSpan:
        """What the model writes before an answer that has no reasoning, such as an empty think block."""
        return TokenSpan([], BOT)

    def as_reply(self, text: str, role: str = "assistant") -> Reply:
        """Return a text as a reply, with any reasoning at its start set apart. <think> counts in every format."""
        for marks in (self.marks, THINK):
            block, answer = marks.split(text, may_be_open=bool(self.thinking))
            if block:
                break
        message = {"role": role, "content": answer}
        if self.marks == THINK:
            return Reply(message, block)
        return Reply(message, reasoning=marks.reasoning_in(block))  # the template puts its own marks around that

    def prompt(self, history: ChatHistory) -> list[TokenSpan]:
        """Lay out all of `history`."""
        start = self.tokenizer.opened(self._turn(history.persona, PERSONA) if history.persona else [])
        parts = [TokenSpan(start, PERSONA)] if start else []
        for message in history.messages:
            role = _role_of(message)
            parts.append(TokenSpan(self._turn(message["content"], role), role))
        return parts or [TokenSpan([self.tokenizer.eos_id], USER)]

    def reply(self, history: ChatHistory, reply: Reply) -> TokenSpan:
        """Lay out what the model should write after `history`, up to the token that ends it."""
        role = _role_of(reply.message)
        return TokenSpan(self._turn(reply.block + reply.message["content"], role), role)

    def opening(self, role: int) -> list[int]:
        """Return the ids of the label that a speaker's turns start with."""
        return self.tokenizer.encode(self._label(role).rstrip(" ")) if self._label(role) else []

    def flatten(self, parts: Sequence[TokenSpan]) -> tuple[list[int], list[int] | None]:
        """Return the ids, and the segment of each if this format has segments."""
        ids = [each for part in parts for each in part.ids]
        segments = [self.segments[part.role] for part in parts for _ in part.ids] if self.segments else None
        return ids, segments

    # Making a history fit

    def fitted(self, history: ChatHistory, room: int) -> list[TokenSpan]:
        """Lay out as much of `history` as fits in `room` tokens."""
        return self.shortened(history.since(self.oldest_kept(history, room)), room)

    def oldest_kept(self, history: ChatHistory, room: int) -> int:
        """Return the index of the oldest message from which the prompt fits. The last turn is always kept."""
        messages = history.messages
        newest_first = range(len(messages) - 1, -1, -1)
        starts = [index for index in newest_first if self.turns_stand_alone or messages[index]["role"] == "user"]
        starts = starts[: max(room, 1)]  # each has a token at least
        fitting = bisect_left(starts, True, key=lambda start: length(self.prompt(history.since(start))) > room)
        return starts[max(fitting - 1, 0)] if starts else 0

    def shortened(self, history: ChatHistory, room: int) -> list[TokenSpan]:
        """Lay out `history`. If that takes more than `room` tokens, its longest texts lose their middles."""
        if length(parts := self.prompt(history)) <= room:
            return parts

        def within(characters: int) -> list[TokenSpan]:
            return self.prompt(history.without_middles(characters))

        longest = max(len(text) for text in (history.persona, *(message["content"] for message in history.messages)))
        if characters := bisect_left(range(1, longest), True, key=lambda each: length(within(each)) > room):
            return within(characters)
        # Not even the format's own tokens fit.
        ids, _ = self.flatten(parts)
        head = room // 2
        return [TokenSpan(ids[:head] + ids[head - room :], USER)]

    # Markers

    @cached_property
    def markers(self) -> Markers:
        """The tokens that are plain text when a message holds them: the special ones, and those of the format."""
        tokenizer, own_text = self.tokenizer, self._own_text()
        ids = {*tokenizer.end_ids, tokenizer.start_id, *self.segments}
        names = {name for name, id_ in tokenizer.added_tokens.items() if id_ in ids or name in own_text}
        names |= tokenizer.special_tokens
        return Markers(tokenizer, {name for name in names if name.strip()} - set(THINK))

    def _own_text(self) -> str:
        """Return a text that holds all that the format puts around messages."""
        return "".join(self.speakers)

    @cached_property
    def _turn(self) -> Callable[[str, int], list[int]]:
        """Encodes a turn. Every later reply of a dialogue asks for it again."""

        def encode(text: str, role: int) -> list[int]:
            space = " " if self._label(role).endswith(" ") else ""  # GPT-2 joins a space to the word after it
            (ids,) = self.markers.encode([space + self.markers.as_text(text)])
            return [*self.opening(role), *ids, self.tokenizer.eos_id]

        return lru_cache(_CACHED_TURNS)(encode)

    def _label(self, role: int) -> str:
        return self.speakers[role - USER] if self.speakers and role != PERSONA else ""


def _role_of(message: ChatMessage) -> int:
    return BOT if message["role"] == "assistant" else USER


def _without_middle(text: str, characters: int) -> str:
    """Keep the start and the end of a text. Its first paragraph, often the instruction, stays whole if it can."""
    if len(text) <= characters:
        return text
    head = characters // 2
    first_paragraph = text.find("\n\n") + 2
    if head < first_paragraph <= characters:
        head = first_paragraph
    return text[:head] + text[len(text) - (characters - head) :]

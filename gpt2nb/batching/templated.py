"""The turn format of a model that has a chat template of its own.

A template may fold the persona into the first turn, or rewrite earlier replies. So it is never taken apart: each reply
is learned after exactly the tokens that chat would give the model at that point.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import ClassVar

from ..errors import Error
from ..tokenizer import Tokenizer, shared_length
from ..tokenizer.chat_template import ChatTemplate, template_of
from ..tokenizer.reasoning import THINK, Marks
from .turn_format import BOT, USER, ChatHistory, ChatMessage, Reply, TokenSpan, TurnFormat

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names by which templates look for a message's reasoning."""

_ANSWER_SLOT, _THOUGHT_SLOT = "\ufdd2", "\ufdd3"  # Unicode reserves them for a program's internal use

# A template is known by what it makes of these.
_PROBE = "probe-text"
_QUESTION = ChatHistory.of((), ["Question"])
_ANSWER = {"role": "assistant", "content": "Answer"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_tool", "arguments": {}}}
_TOOL_STEPS: list[ChatMessage] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _PROBE, "tool_call_id": _CALL["id"]},
]


def _in_fields(message: ChatMessage, thought: str) -> ChatMessage:
    return message | dict.fromkeys(_REASONING_FIELDS, thought)


def _in_parts(message: ChatMessage, thought: str) -> ChatMessage:
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}


def turn_format(
    tokenizer: Tokenizer,
    speakers: tuple[str, ...],
    segments: tuple[int, ...],
    thinking: bool | None = None,
    today: date | None = None,
) -> TurnFormat:
    """Choose the model's own template, unless it was trained on our speakers or segments, or that is our format."""
    ours = TurnFormat(tokenizer, speakers, segments, thinking)
    template = tokenizer.chat_template
    if template is None or ours.tells_speakers_apart:
        return ours
    messages = [{"role": "system", "content": "a"}, *ChatHistory.of((), "bcd").messages]
    with suppress(Error):
        if template.render(messages) == ChatTemplate(template_for(ours), {}).render(messages):
            return ours
    return TemplateFormat(tokenizer, template=template, thinking=thinking, today=today)


def template_for(turns: TurnFormat) -> str:
    """Write the template with which transformers lays out a dialogue as `turns` does."""
    tokenizer = turns.tokenizer
    return template_of(tokenizer.decode(tokenizer.opened([])), turns.speakers, tokenizer.decode([tokenizer.eos_id]))


@dataclass(frozen=True, kw_only=True)
class TemplateFormat(TurnFormat):
    template: ChatTemplate
    today: date | None = None
    """For a template that writes the date."""

    turns_stand_alone: ClassVar[bool] = False

    @property
    def tells_speakers_apart(self) -> bool:
        return True

    def takes_tools(self, steps: Sequence[ChatMessage]) -> bool:
        return self._shows_tools and bool(self._tried(*steps))  # it may refuse these, as some do two calls at once

    @cached_property
    def takes_reasoning(self) -> bool:
        return self._uses_think_blocks or self._with_reasoning is not None

    @cached_property
    def marks(self) -> Marks:
        """What the template writes around reasoning, as a reply with marked texts shows."""
        if self._uses_think_blocks or self._with_reasoning is None:
            return THINK
        question = ChatHistory.of((), [_PROBE])
        answer = _ANSWER | {"content": _ANSWER_SLOT}
        reasoned = self._with_reasoning(answer, _THOUGHT_SLOT)

        def after_the_question(thinking: bool | None, *more: ChatMessage) -> str:
            return replace(self, thinking=thinking)._tried(*more, after=question).rpartition(_PROBE)[2]

        before, _, after = after_the_question(True, reasoned).partition(_THOUGHT_SLOT)
        # All replies start alike, with or without reasoning. The opening mark is what follows that.
        starts = [before, after_the_question(False), after_the_question(True)]
        starts.append(after_the_question(None, answer, *_QUESTION.messages))
        encoded = self.tokenizer.encode_batch([each for each in starts if each] or [""])
        opening = encoded[0][shared_length(encoded) :]
        marks = Marks(self.tokenizer.continuation(opening).strip(), after.partition(_ANSWER_SLOT)[0].strip())
        return marks if all(marks) and _ANSWER_SLOT in after else THINK

    @cached_property
    def lead(self) -> TokenSpan:
        before = self._tried()
        if not before or not self._tried(_ANSWER):
            return TokenSpan([], BOT)
        written = self._written(_QUESTION, before, Reply(_ANSWER | {"content": _PROBE}))
        text = written.partition(_PROBE)[0].rstrip(" ")  # a space belongs to the word after it
        return TokenSpan(self._ids_after(before, text) if text.strip() else [], BOT)

    def prompt(self, history: ChatHistory) -> list[TokenSpan]:
        (ids,) = self.markers.encode([self._render(ChatHistory(*self.markers.as_text(history)))])
        return [TokenSpan(ids, USER)]

    def reply(self, history: ChatHistory, reply: Reply) -> TokenSpan:
        history = ChatHistory(*self.markers.as_text(history))
        before = self._render(history)
        written = self._written(history, before, Reply(*self.markers.as_text(reply)))
        ids = self._ids_after(before, written)
        ends = [index for index, each in enumerate(ids) if each in self.tokenizer.end_ids]
        return TokenSpan(ids[: ends[-1] + 1] if ends else [*ids, self.tokenizer.eos_id], BOT)

    def _ids_after(self, before: str, written: str) -> list[int]:
        """Return the ids that a text has when it follows the prompt `before`."""
        prompt, joined, alone = self.markers.encode([before, before + written, written])
        return joined[len(prompt) :] if joined[: len(prompt)] == prompt else alone

    def _written(self, history: ChatHistory, before: str, reply: Reply) -> str:
        """Return the text of a reply that follows the prompt `before`.

        The template gives the frame, and never sees the texts: many would drop or double a think block in them.
        """
        answer, block, thought = reply.message["content"], reply.block, reply.reasoning
        message = {**reply.message, "content": _ANSWER_SLOT if answer else ""}
        if thought:
            message = (self._with_reasoning or _in_fields)(message, _THOUGHT_SLOT)
        prompt, whole = before, self._render(history, message)
        if not whole.startswith(prompt):  # some templates write the persona only into the last message
            history = history._replace(persona="")
            prompt, whole = self._render(history), self._render(history, message)
        has_slots = (_ANSWER_SLOT in whole or not answer) and (_THOUGHT_SLOT in whole or not thought)
        if whole.startswith(prompt) and has_slots and not block:
            return whole[len(prompt) :].replace(_THOUGHT_SLOT, thought).replace(_ANSWER_SLOT, answer)

        if thought and not block:
            block = f"{self.marks.opening}\n{thought}\n{self.marks.closing}\n\n"
        if "tool_calls" in message:  # which only the template can spell
            rest = _after_shared_start(prompt, whole, self.marks)
            rest = rest.replace(_THOUGHT_SLOT, "").replace(_ANSWER_SLOT, answer)
        else:
            rest = answer + self._render(_QUESTION, _ANSWER).rpartition(_ANSWER["content"])[2]
        return self.marks.block_after(before, block) + rest

    @cached_property
    def _shows_tools(self) -> bool:
        text = self._tried(*_TOOL_STEPS)
        return "probe_tool" in text and _PROBE in text

    @cached_property
    def _with_reasoning(self) -> Callable[[ChatMessage, str], ChatMessage] | None:
        """Puts reasoning into a message in the form that the template looks for, if it looks for any."""
        reasoning_on = replace(self, thinking=True)
        for form in (_in_fields, _in_parts):
            text = reasoning_on._tried(form(_ANSWER, _PROBE))
            if _PROBE in text and repr(_PROBE) not in text:  # a template that knows no parts prints their list
                return form
        return None

    @property
    def _uses_think_blocks(self) -> bool:
        return any(mark in self.template.source for mark in THINK)

    def _own_text(self) -> str:
        return self._tried(_ANSWER, *_QUESTION.messages)

    def _tried(self, *more: ChatMessage, after: ChatHistory = _QUESTION) -> str:
        """Render a question and `more` messages. A template that refuses them gives ""."""
        with suppress(Error):
            return self._render(after, *more)
        return ""

    def _render(self, history: ChatHistory, *more: ChatMessage) -> str:
        system = [{"role": "system", "content": history.persona}] if history.persona else []
        return self.template.render([*system, *history.messages, *more], history.tools, self.thinking, self.today)


def _after_shared_start(prompt: str, whole: str, marks: Marks) -> str:
    """Return `whole` from where it differs from `prompt`, or from where that opens a think block."""
    differs_at = next((index for index, (a, b) in enumerate(zip(prompt, whole)) if a != b), len(prompt))
    if marks.is_open(prompt):
        differs_at = min(differs_at, prompt.rindex(marks.opening))
    return whole[differs_at:]

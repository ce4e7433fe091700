"""How a model is asked. Training, `chat`, `ask`, `evaluate` and `save` all take that from an `Asker`.

What the model was taught with is in its config: see `as_taught`. A call's options go before that.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from ..batching import survey
from ..batching.templated import turn_format
from ..batching.turn_format import BOT, ChatHistory, TokenSpan, TurnFormat, length
from ..data.dialogues.schemas import as_tools
from ..data.turns import Dialogue
from ..display import counted
from ..errors import Error, notice
from ..model.config import Config
from ..settings import checked, flag
from ..tokenizer import Tokenizer
from ..tokenizer.reasoning import AnswerStream, answer_in
from .decode import Prompt
from .sampling import Sampling
from .window import longest_exchange

Tools = tuple[dict[str, Any], ...]

_ROOM_TO_REASON = 1024  # tokens
_ROOM_TO_SPARE = 1.25  # times the longest reply that was learned
_GREETING = ChatHistory.of((), ["Hello"])


def as_taught(config: Config, tokenizer: Tokenizer, dialogues: Sequence[Dialogue]) -> Config:
    """Return the config of a model that has learned these dialogues. It keeps a persona or tools that they lack."""
    turns = turn_format(tokenizer, config.speakers, config.segments)
    thinking = survey.have_reasoning(dialogues, turns.marks)
    could_chat = (tokenizer.chat_template is not None or config.longest_reply > 0) and not config.single_turn
    tools = survey.shared(each.tools for each in dialogues)
    return replace(
        config,
        single_turn=survey.are_single_exchanges(dialogues) and not could_chat,
        thinking=thinking,
        answers_at_once=not thinking,
        persona=survey.shared(" ".join(each.persona) for each in dialogues) or config.persona,
        tools=json.dumps(tools) if tools else config.tools,
        labels=survey.labels_of(dialogues, replace(turns, thinking=thinking)),
    )


def sentences(value: str | Sequence[str] | None, name: str) -> list[str]:
    """Return the argument `name`, which is one string or several, as a list."""
    if value is None:
        return []
    if isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names"):
        raise Error(
            f"{name} must be a string or a list of strings, not a whole {type(value).__name__}. "
            "Pass the part that holds the text, such as table['text']."
        )
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for index, item in enumerate(items):
        if not isinstance(item, str):
            place = "" if item is value else f" at index {index}"
            remedy = (
                " That is an empty cell: drop those, as with .dropna()."
                if isinstance(item, float) and math.isnan(item)
                else ""
            )
            raise Error(f"{name} must be a string or a list of strings, not {item!r:.80}{place}.{remedy}")
    return items


@dataclass(frozen=True)
class Asker:
    """Turns questions into a model's prompts, and what it writes into answers."""

    turns: TurnFormat
    sampling: Sampling
    window: int
    persona: str
    tools: Tools
    """This and `persona` are for a dialogue that has none of its own."""
    keeps_history: bool
    reasons: bool
    """Whether a reply may begin with reasoning."""

    @classmethod
    def of(
        cls,
        config: Config,
        tokenizer: Tokenizer,
        options: Mapping[str, Any] | None = None,
        *,
        greedy: bool = False,
        day: date | None = None,
    ) -> "Asker":
        """Check a call's `options`: `thinking`, `tools`, `history`, and those for sampling."""
        given = dict(options or {})
        if "enable_thinking" in given:
            raise Error("There is no option 'enable_thinking'. Here it is 'thinking'.")
        thinking = _switch(given, "thinking")
        history = _switch(given, "history")
        tools = given.pop("tools", None)

        switch = (config.thinking or None) if thinking is None else thinking
        turns = turn_format(tokenizer, config.speakers, config.segments, switch, day)
        may_reason = config.thinking or turns.takes_reasoning
        wants_reasoning = not config.answers_at_once if thinking is None else thinking
        reasons = may_reason and wants_reasoning

        if given.get("temperature") is None and (greedy or config.labels):
            given["temperature"] = 0
        if given.get("max_new_tokens") is None:
            usual = _ROOM_TO_REASON if reasons else Sampling.max_new_tokens
            given["max_new_tokens"] = max(usual, math.ceil(_ROOM_TO_SPARE * config.longest_reply))
        sampling = Sampling.of(given)
        asker = cls(
            turns=turns,
            sampling=replace(sampling, max_new_tokens=min(sampling.max_new_tokens, config.n_positions // 2)),
            window=config.n_positions,
            persona=config.persona,
            tools=tuple(json.loads(config.tools or "[]")) if tools is None else _checked_tools(tools, turns),
            keeps_history=not config.single_turn if history is None else history,
            reasons=reasons,
        )
        if thinking is not None and not asker._obeys(thinking):
            notice(f"thinking={thinking} has no effect, since this model's turn format has no such switch.")
        return asker

    def _obeys(self, thinking: bool) -> bool:
        has_switch = self.turns.prompt(_GREETING) != replace(self.turns, thinking=not thinking).prompt(_GREETING)
        return has_switch or thinking == self.turns.takes_reasoning or bool(self.lead)

    def with_room(self, tokens: int) -> "Asker":
        """Return an asker whose replies may take at least so many tokens, up to half the window."""
        room = min(max(self.sampling.max_new_tokens, tokens), self.window // 2)
        return replace(self, sampling=replace(self.sampling, max_new_tokens=room))

    # What the model reads

    def history(self, persona: Sequence[str], turns: Sequence[str], tools: Tools = ()) -> ChatHistory:
        """Return what the model reads of a conversation that ends with the user's turn."""
        history = ChatHistory.of(persona or [self.persona], turns if self.keeps_history else turns[-1:])
        return history._replace(tools=tools or self.tools)

    def completed(self, dialogue: Dialogue) -> Dialogue:
        """Return a dialogue with the persona and tools that it would be asked with."""
        persona = dialogue.persona or ((self.persona,) if self.persona else ())
        return replace(dialogue, persona=persona, tools=dialogue.tools or self.tools)

    def exchanges(self, dialogues: Iterable[Dialogue]) -> Iterator[tuple[ChatHistory, Dialogue, int]]:
        """Yield what comes before each reply that can be asked for, with its dialogue and its index there."""
        for dialogue in dialogues:
            for index in dialogue.replies:
                if index not in dialogue.tool_steps:  # that reply needs a tool's result, which no model can know
                    yield self.history(dialogue.persona, dialogue.turns[:index], dialogue.tools), dialogue, index

    @cached_property
    def lead(self) -> list[int]:
        """The start of the reply that is written for a model that is not to reason, so that it cannot."""
        return [] if self.reasons else self.turns.lead.ids

    def given_start(self, history: ChatHistory) -> list[int]:
        """Return the start of the reply that the prompt holds. A call of a tool may need another lead."""
        return self.turns.opening(BOT) + ([] if history.tools else self.lead)

    def prompts(self, histories: Sequence[ChatHistory]) -> list[Prompt]:
        """Lay out as much of each history as fits. The reply's room is set aside first, so it is always the same."""
        starts = [TokenSpan(self.given_start(each), BOT) for each in histories]
        longest_start = max((len(each.ids) for each in starts), default=0)
        room = longest_exchange(self.window) - self.sampling.max_new_tokens - longest_start
        fitted = self.fitted(histories, max(1, room))
        return [Prompt(*self.turns.flatten([*parts, start])) for parts, start in zip(fitted, starts)]

    def fitted(self, histories: Sequence[ChatHistory], room: int) -> list[list[TokenSpan]]:
        """Lay out each history in at most `room` tokens, and say so if a question itself had to be cut."""
        laid_out = []
        cut = 0
        for history in histories:
            kept = history.since(self.turns.oldest_kept(history, room)) if history.messages[1:] else history
            parts = self.turns.prompt(kept)
            if length(parts) > room:
                parts = self.turns.shortened(kept, room)
                cut += 1
            laid_out.append(parts)
        if cut:
            notice(
                f"The middle of {counted(cut, 'question')} is left out: beside the room for a reply, the model reads "
                f"only {room:,} tokens. Shorten the question, or lower max_new_tokens."
            )
        return laid_out

    # What it writes

    @property
    def segment(self) -> int | None:
        return self.turns.segments[BOT] if self.turns.segments else None

    def stream(self, prompt: Prompt) -> AnswerStream:
        """Return what tells the reasoning from the answer in the text that follows `prompt`."""
        tokenizer = self.turns.tokenizer
        marks = self.turns.marks
        return AnswerStream(marks, marks.is_open(tokenizer.decode(prompt.ids)), tokenizer.decode(self.turns.lead.ids))

    def without_label_space(self, pieces: Iterable[str]) -> Iterator[str]:
        """Leave out the space after a speaker's label, which the model writes as a part of its first token."""
        pieces = iter(pieces)
        has_space = bool(self.turns.speakers) and self.turns.speakers[-1].endswith(" ")
        if has_space:
            yield next(pieces, "").removeprefix(" ")
        yield from pieces

    def read(self, prompt: Prompt, written: str) -> tuple[str, AnswerStream]:
        """Return the answer in a whole reply, and the stream that has its reasoning."""
        stream = self.stream(prompt)
        return "".join(stream.answer(self.without_label_space([written]))).rstrip(), stream

    def expected(self, reply: str) -> str | None:
        """Return the answer in a reply of the data, or None if the data leaves that reply open."""
        return answer_in(self.turns.as_reply(reply).message["content"]) if reply else None


def report_unfinished(count: int) -> None:
    """Say that the reasoning of so many replies did not end."""
    if count:
        where = "" if count == 1 else f" in {count:,} replies"
        notice(
            f"The model's reasoning did not end{where}, so it stands in the place of the answer. Raise max_new_tokens."
        )


def _switch(options: dict[str, Any], name: str) -> bool | None:
    """Take an option that is True, False or left out."""
    value = options.pop(name, None)
    return None if value is None else checked(name, value, flag)


def _checked_tools(given: object, turns: TurnFormat) -> Tools:
    tools = as_tools(given)
    if tools is None:
        raise Error(
            f"tools must be a list of JSON schemas, each with a 'name' and 'parameters', not {given!r:.80}. "
            "transformers.utils.get_json_schema(function) writes one."
        )
    if tools and turns.prompt(_GREETING._replace(tools=tools)) == turns.prompt(_GREETING):
        notice("tools has no effect, since this model's turn format does not show them to it.")
    return tools

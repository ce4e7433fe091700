"""A conversation with a model."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace

from ..batching.turn_format import BOT, ChatHistory, TokenSpan, TurnFormat
from ..display import Card, Shown
from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer.reasoning import AnswerStream
from .decode import Prompt, joined, write
from .kv_cache import Prefix
from .sampling import Sampling
from .scoring import reply_score


def sentences(value: str | Sequence[str] | None, name: str) -> list[str]:
    """Return the argument `name`, which is one string or several, as a list."""
    if value is None:
        return []
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str) for each in items):
        raise Error(f"{name} must be a string or a list of strings, not {value!r:.80}.")
    return items


class Conversation(Shown):
    """A persona, and `turns` that alternate between the user and the bot. All are kept; the model reads the newest."""

    reasoning = ""
    """What the model thought before its latest reply."""

    def __init__(self, persona: str | Sequence[str] | None = None) -> None:
        self.persona = sentences(persona, "persona")
        self.turns: list[str] = []

    def reset(self) -> None:
        """Forget the turns, and keep the persona."""
        self.turns = []
        self.reasoning = ""

    def _card(self) -> Card:
        rows = [("persona", " ".join(self.persona))] if self.persona else []
        return Card("Conversation", rows + [("bot" if i % 2 else "you", turn) for i, turn in enumerate(self.turns)])


def with_room_for_history(sampling: Sampling, module: CausalModel) -> Sampling:
    """Let a reply take half of the model's window at most."""
    return replace(sampling, max_new_tokens=min(sampling.max_new_tokens, module.window // 2))


def reply_prompt(module: CausalModel, turn_format: TurnFormat, history: ChatHistory, sampling: Sampling) -> Prompt:
    """Lay out as much history as fits. The reply's room is set aside first, so it is the same at every turn."""
    opening = turn_format.opening(BOT)
    room = max(1, module.window - sampling.max_new_tokens - len(opening))
    return Prompt(*turn_format.flatten([*turn_format.fitted(history, room), TokenSpan(opening, BOT)]))


def answer(
    module: CausalModel,
    turn_format: TurnFormat,
    conversation: Conversation,
    message: str,
    sampling: Sampling,
    best_of: int,
    sync: Callable[[], None] | None = None,
    prefix: Prefix | None = None,
) -> Generator[str, None, bool]:
    """Yield the reply piece by piece, without its reasoning, and return False if the reasoning never ended.

    Both turns join the conversation once the reply is whole.
    """
    earlier = [] if module.config.single_turn else conversation.turns
    history = ChatHistory.of(conversation.persona, [*earlier, message])
    sampling = with_room_for_history(sampling, module)
    laid_out = reply_prompt(module, turn_format, history, sampling)
    segment = turn_format.segments[BOT] if turn_format.segments else None
    pieces = write(module, turn_format.tokenizer, [laid_out] * best_of, sampling, segment, sync, prefix)
    prompt = turn_format.tokenizer.decode(laid_out.ids)

    def score(draft: str) -> tuple[bool, float]:
        """Rank a draft by its answer. An empty answer comes last."""
        text = "".join(AnswerStream(prompt).answer([draft])).strip()
        return bool(text), reply_score(module, turn_format, history, text)

    written: Iterable[str] = (text for _, text in pieces)
    if best_of > 1:
        drafts = dict.fromkeys(joined(pieces, best_of))
        written = [max(drafts, key=score)]
    stream = AnswerStream(prompt)
    reply = ""
    for piece in stream.answer(written):
        if not reply:
            piece = piece.lstrip()
        if piece:
            reply += piece
            yield piece
    conversation.turns = [*conversation.turns, message, reply.rstrip()]
    conversation.reasoning = stream.reasoning
    return not stream.is_unfinished

"""A conversation with a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..data.conversations import BOT, TurnFormat
from ..display import Card, Shown
from ..errors import Error
from ..model.base import CausalModel
from .cache import Prefix
from .decode import Prompt, joined, write
from .sampling import Sampling
from .scoring import reply_score


def sentences(value: str | Sequence[str] | None, name: str) -> list[str]:
    """One string or several, as a list."""
    try:
        items = [] if value is None else [value] if isinstance(value, str) else list(value)
    except TypeError:
        items = [value]  # type: ignore[list-item]
    if not all(isinstance(each, str) for each in items):
        raise Error(f"{name} must be a string or a list of strings, not {value!r:.80}.")
    return items


class Conversation(Shown):
    """`turns` alternate between the user and the bot, oldest first. All are kept; the model reads the newest."""

    def __init__(self, persona: str | Sequence[str] | None = None) -> None:
        self.persona = sentences(persona, "persona")
        self.turns: list[str] = []

    def reset(self) -> None:
        """Forget the turns, and keep the persona."""
        self.turns = []

    def _card(self) -> Card:
        rows = [("persona", " ".join(self.persona))] if self.persona else []
        return Card("Conversation", rows + [("bot" if i % 2 else "you", turn) for i, turn in enumerate(self.turns)])


def answer(
    module: CausalModel,
    turn_format: TurnFormat,
    conversation: Conversation,
    message: str,
    sampling: Sampling,
    best_of: int,
    sync: Callable[[], None] | None = None,
    prefix: Prefix | None = None,
) -> Iterator[str]:
    """The reply, piece by piece. Both turns join the conversation once it is whole."""
    history = [*conversation.turns, message]
    # The reply's room is set aside first, so it is the same at every turn.
    opening, window = turn_format.opening(BOT), module.window
    sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, window // 2))
    room = max(1, window - sampling.max_new_tokens - len(opening))
    prompt = turn_format.flatten([*turn_format.history(conversation.persona, history, room), (opening, BOT)])
    segment = turn_format.segments[BOT] if turn_format.segments else None
    pieces = write(module, turn_format.tokenizer, [Prompt(*prompt)] * best_of, sampling, segment, sync, prefix)
    reply = ""
    if best_of > 1:
        drafts = dict.fromkeys(text.strip() for text in joined(pieces, best_of))
        reply = max(drafts, key=lambda d: (bool(d), reply_score(module, turn_format, conversation.persona, history, d)))
        yield reply
    for _, piece in pieces:
        if piece := piece if reply else piece.lstrip():
            reply += piece
            yield piece
    conversation.turns = [*history, reply.rstrip()]

"""A conversation with a model."""

from collections.abc import Callable, Generator, Iterable, Sequence

from ..display import Card, Shown
from ..model.base import CausalModel
from .asker import Asker, sentences
from .decode import joined, write
from .kv_cache import Prefix
from .scoring import reply_score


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


def answer(
    module: CausalModel,
    asker: Asker,
    conversation: Conversation,
    message: str,
    best_of: int = 1,
    sync: Callable[[], None] | None = None,
    prefix: Prefix | None = None,
) -> Generator[str, None, bool]:
    """Yield the reply piece by piece, without its reasoning, and return False if the reasoning never ended.

    Both turns join the conversation once the reply is whole.
    """
    history = asker.history(conversation.persona, [*conversation.turns, message])
    (prompt,) = asker.prompts([history])
    pieces = write(module, asker.turns.tokenizer, [prompt] * best_of, asker.sampling, asker.segment, sync, prefix)

    def score(draft: str) -> tuple[bool, float]:
        """Rank a draft by its answer. An empty answer comes last."""
        text, _ = asker.read(prompt, draft)
        return bool(text), reply_score(module, asker.turns, history, text)

    written: Iterable[str] = (text for _, text in pieces)
    if best_of > 1:
        drafts = dict.fromkeys(joined(pieces, best_of))
        written = [max(drafts, key=score)]
    stream = asker.stream(prompt)
    reply = ""
    for piece in stream.answer(asker.without_label_space(written)):
        reply += piece
        yield piece
    conversation.turns = [*conversation.turns, message, reply.rstrip()]
    conversation.reasoning = stream.reasoning
    return not stream.is_unfinished

"""Answering many independent questions: freely, in batches, or with the likeliest of some choices."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.turn_format import BOT, ChatHistory, Reply, TokenSpan, TurnFormat
from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer.reasoning import AnswerStream
from .chat import reply_prompt, with_room_for_history
from .decode import ROWS_AT_ONCE, joined, write
from .sampling import Sampling

_CHOICE_TOKENS_AT_ONCE = 256
_ROUND_WIDTH = 64  # where each shape is compiled

Sync = Callable[[], None] | None
"""The `sync` of a worker whose device compiles."""


def answers(
    module: CausalModel, turns: TurnFormat, histories: Sequence[ChatHistory], sampling: Sampling, sync: Sync = None
) -> Iterator[tuple[int, str]]:
    """Yield the index of each history with the reply that `chat` would give, as batches of like length finish."""
    sampling = with_room_for_history(sampling, module)
    prompts = [reply_prompt(module, turns, history, sampling) for history in histories]
    segment = turns.segments[BOT] if turns.segments else None
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    for start in range(0, len(prompts), ROWS_AT_ONCE):
        indices = by_length[start : start + ROWS_AT_ONCE]
        batch = [prompts[index] for index in indices]
        pieces = write(module, turns.tokenizer, batch, sampling, segment, sync, each_alone=True)
        for index, text in zip(indices, joined(pieces, len(batch))):
            stream = AnswerStream(turns.tokenizer.decode(prompts[index].ids))
            yield index, "".join(stream.answer([text])).strip()


def likeliest_choices(
    module: CausalModel, turns: TurnFormat, histories: Sequence[ChatHistory], choices: Sequence[str], sync: Sync = None
) -> Iterator[tuple[int, str]]:
    """Yield the index of each history with the choice that the model is likeliest to give as its whole reply."""
    for index, history in enumerate(histories):
        losses = choice_losses(module, turns, history, choices, sync)
        yield index, choices[losses.index(min(losses))]


@torch.no_grad()
def choice_losses(
    module: CausalModel, turns: TurnFormat, history: ChatHistory, choices: Sequence[str], sync: Sync = None
) -> list[float]:
    """Return the summed loss of each choice as the reply, with the token that ends it."""
    last_turn = history.since(turns.oldest_kept(history, 0))
    replies = [turns.reply(last_turn, Reply({"role": "assistant", "content": each})) for each in choices]
    longest = max(len(reply.ids) for reply in replies)
    if longest > module.window // 2:
        raise Error(f"A choice has {longest:,} tokens, and the most is {module.window // 2:,}. Shorten it.")
    prompt = turns.fitted(history, module.window - longest)
    at_once = max(1, _CHOICE_TOKENS_AT_ONCE // longest) if module.takes_masks else 1
    losses = []
    for start in range(0, len(replies), at_once):
        found = _branch_losses(module, turns, prompt, replies[start : start + at_once], fixed=sync is not None)
        if sync:
            sync()
        losses += found.cpu().tolist()
    return losses


def _branch_losses(
    module: CausalModel, turns: TurnFormat, prompt: list[TokenSpan], replies: list[TokenSpan], fixed: bool
) -> Tensor:
    """Read a prompt once, with all replies after it in one row. A reply sees only the prompt and itself."""
    ids, segments = turns.flatten([*prompt, *replies])
    fork = len(ids) - sum(len(reply.ids) for reply in replies)
    branches = [0] * fork
    positions = list(range(fork))
    predictors: list[int] = []  # for each token of a reply, the place of the token before it
    for number, reply in enumerate(replies, 1):
        predictors += [fork - 1, *range(len(branches), len(branches) + len(reply.ids) - 1)]
        branches += [number] * len(reply.ids)
        positions += range(fork, fork + len(reply.ids))

    def as_row(values: list[int]) -> Tensor:
        padding = -len(values) % _ROUND_WIDTH if fixed else 0  # it comes last, so nothing sees it
        return torch.tensor([values + [0] * padding])

    branch = as_row(branches)[0]
    is_visible = ((branch == 0) | (branch == branch[:, None])).tril()
    mask = is_visible[None, None] if len(replies) > 1 else None
    inputs = as_row(ids), as_row(positions), as_row(segments) if segments else None, mask
    device = module.device
    hidden = module.hidden_states(*(None if each is None else each.to(device) for each in inputs))[0]  # type: ignore[arg-type]
    logits = module.logits(hidden[torch.tensor(predictors).to(device)]).float()
    losses = F.cross_entropy(logits, torch.tensor(ids[fork:]).to(device), reduction="none")
    return torch.stack([each.sum() for each in losses.split([len(reply.ids) for reply in replies])])

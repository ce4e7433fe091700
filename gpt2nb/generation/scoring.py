"""How likely a model finds a text, or a reply."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.conversations import BOT, TurnFormat
from ..errors import Error
from ..model.gpt2 import GPT2
from ..model.loss import chunked_loss

_CHUNK = 512


def _hidden(module: GPT2, ids: Sequence[int], segments: Sequence[int] | None) -> Tensor:
    row = torch.tensor([ids], device=module.transformer.wte.weight.device)
    return module.transformer(row, segments=row.new_tensor([segments]) if segments else None)[0]


def _summed_loss(module: GPT2, ids: Sequence[int], count: int, segments: Sequence[int] | None = None) -> float:
    """Of the last `count` ids, given those before them."""
    hidden, weight = _hidden(module, ids, segments)[-count - 1 : -1], module.transformer.wte.weight
    return float(chunked_loss(hidden, weight, torch.tensor(ids[-count:], device=weight.device), _CHUNK))


@torch.no_grad()
def perplexity(module: GPT2, ids: Sequence[int], stride: int | None) -> float:
    """Windows start `stride` tokens apart, and each scores the tokens that none before it reached."""
    window = module.config.n_positions
    stride = window if stride is None else stride
    if not isinstance(stride, int) or not 1 <= stride <= window:
        raise Error(f"stride must be a whole number from 1 to the model's window of {window:,}, not {stride!r}.")
    if len(ids) < 2:
        raise Error("Perplexity needs at least two tokens, as the first is not predicted. Give a longer text.")
    total, predicted, reached = 0.0, 0, 0
    for start in range(0, len(ids), stride):
        end = min(start + window, len(ids))
        if (count := end - max(reached, start + 1)) > 0:
            total, predicted = total + _summed_loss(module, ids[start:end], count), predicted + count
        reached = end
    return math.exp(total / predicted)


@torch.no_grad()
def reply_score(module: GPT2, turns: TurnFormat, persona: Sequence[str], history: Sequence[str], reply: str) -> float:
    """The ranking head's logit or, without that head, the reply's mean log-probability a token."""
    window = module.config.n_positions
    answer = turns.turn(reply, BOT)[0][: window * 3 // 4]
    ids, segments = turns.flatten([*turns.history(persona, history, window - len(answer)), (answer, BOT)])
    if module.multiple_choice_head is None:
        return -_summed_loss(module, ids, len(answer), segments) / len(answer)
    return float(module.multiple_choice_head(_hidden(module, ids, segments)[-1]))

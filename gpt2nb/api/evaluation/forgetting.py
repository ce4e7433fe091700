"""What training made a model forget, measured on what the base model wrote itself."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from ...batching.replay import OwnRows
from ...generation.own_text import EXCHANGE_TOKENS, own_rows
from ...model.base import CausalModel
from ...model.loss import chunked_loss
from ...tokenizer import IGNORED, Tokenizer
from ..computing import computed

_ROWS = 8
_NEW_TOKENS = 32  # in each
_SEED = -1  # which no run can have, so that this text was never replayed


class Forgetting(NamedTuple):
    loss: float
    """How much higher the result's loss is than the base model's, on the base model's own text."""
    questions: list[str]
    """A chat model's own questions, first those whose answers have changed the most."""


def forgetting(before: CausalModel, after: CausalModel, tokenizer: Tokenizer) -> Forgetting:
    """Compare both models' losses on rows that `before` writes."""
    width = min(EXCHANGE_TOKENS, before.window)
    write = partial(
        own_rows, tokenizer=tokenizer, count=_ROWS, length=_NEW_TOKENS, width=width, seed=_SEED, at_once=_ROWS
    )
    written = computed(before, write, _ROWS, None, "The base model's own text", _ROWS, _NEW_TOKENS)
    score = partial(_losses, rows=[each.row for each in written])
    rises = [new - old for old, new in zip(computed(before, score, _ROWS, None), computed(after, score, _ROWS, None))]
    counts = [int((each.row.targets != IGNORED).sum()) for each in written]
    worst_first = sorted(range(_ROWS), key=lambda index: -rises[index] / counts[index])
    questions = [written[index].question for index in worst_first]
    return Forgetting(math.fsum(rises) / sum(counts), list(filter(None, dict.fromkeys(questions))))


@torch.no_grad()
def _losses(module: CausalModel, rows: list[OwnRows]) -> Iterator[tuple[int, float]]:
    """Yield each row's summed loss against the probabilities of the model that wrote it."""
    for index, row in enumerate(rows):
        ids, targets, soft_ids, shares = (each[0].to(module.device) for each in row)
        hidden = module.hidden_states(ids[None])[0]
        yield index, float(chunked_loss(hidden, module.head, targets, len(ids), soft=(soft_ids, shares)))

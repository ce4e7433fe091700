"""Training on a part of the vocabulary. Scoring all of it is half of a step of distilgpt2.

The softmax divides by a sum over all tokens. Here that sum is estimated from a sample, in which a token that is drawn
one time in ten stands for ten. The sample depends only on the data, the seed and the step, so it is the same for any
number of workers and after resuming.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.batches import Examples
from ..tokenizer import IGNORED

SIZE = 4096  # tokens in a draw
_COUNTED_ROWS = 512
_RANK_OFFSET = 1000  # flattens Zipf's law, by which a token is as common as 1 / its rank


class Draw(NamedTuple):
    """The tokens that one step scores."""

    ids: Tensor
    boosts: Tensor
    """What their logits are raised by: the log of how many tokens each stands for."""


class Shortlist:
    """Draws each step's tokens. The commonest are in every draw, and each of the others has a chance."""

    def __init__(self, examples: Examples, vocabulary: int) -> None:
        in_the_data = _counts(examples, vocabulary)
        # What the model expects must be scored too, or it is never unlearned. BPE gives common tokens the low ids.
        in_the_model = 1 / (np.arange(vocabulary) + _RANK_OFFSET)
        weights = in_the_data / max(in_the_data.sum(), 1) + in_the_model / in_the_model.sum()
        self.probabilities = _probabilities(weights, SIZE)

    def draw(self, seed: int, step: int) -> Draw:
        """Sample systematically: lay the probabilities end to end, and take the tokens under evenly spaced marks."""
        random = np.random.default_rng([seed, step])
        order = random.permutation(len(self.probabilities))
        ends = self.probabilities[order].cumsum()
        marks = (random.random() + np.arange(SIZE)) * (ends[-1] / SIZE)
        ids = np.sort(order[ends.searchsorted(marks)])
        boosts = -np.log(self.probabilities[ids])
        return Draw(torch.from_numpy(ids), torch.from_numpy(boosts).float())


def sampled_loss(hidden: Tensor, targets: Tensor, draw: Draw, rows_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Estimate `chunked_loss` from the draw and each position's own target. `rows_of` gives their output weights."""
    wanted = targets.clamp(min=0)
    drawn = rows_of(draw.ids)  # (SIZE, width)
    own = rows_of(wanted)  # (positions, width)
    mean = drawn.detach().mean(0)  # subtracting it changes no softmax, and keeps half precision accurate
    own_scores = (hidden * (own - mean)).sum(1)
    scores = F.linear(hidden, drawn - mean).float() + draw.boosts
    others = scores.masked_fill_(draw.ids == wanted[:, None], -torch.inf).logsumexp(1)
    # The cross-entropy is log(exp(own) + exp(others)) - own, which is softplus(others - own).
    return (F.softplus(others - own_scores) * (targets != IGNORED)).sum()


def _counts(examples: Examples, vocabulary: int) -> np.ndarray:
    """Count how often each token is a target, in evenly spaced rows."""
    rows = range(0, len(examples), max(1, len(examples) // _COUNTED_ROWS))
    targets = np.concatenate([examples.batch([row], [row], False).targets.flatten().numpy() for row in rows])
    return np.bincount(targets[targets != IGNORED], minlength=vocabulary)


def _probabilities(weights: np.ndarray, total: int) -> np.ndarray:
    """Return probabilities that add up to `total`. Each is in proportion to its weight, but at most 1."""
    certain = np.zeros(len(weights), bool)
    while True:
        probabilities = np.where(certain, 1, weights * (total - certain.sum()) / weights[~certain].sum())
        if probabilities.max() <= 1:
            return probabilities
        certain = probabilities >= 1

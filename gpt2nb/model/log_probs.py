"""The log-probability of each target token, a few positions at a time, so that no logits are held whole.

`chunked_loss` sums its tokens at once. Preferences and rewards weigh each by a factor that is known only once all are
scored. So here the forward pass keeps, for each position, the direction in which its hidden state should move.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..tokenizer import IGNORED
from .lora import NewRows
from .loss import _add_product, _gradient_of, _log_softmax
from .output import OutputLayer, output_layer
from .quantize import LONGEST_SUM, compute_dtype, without_autocast

_AGAINST_UNDERFLOW = 256.0  # in fp16, small probabilities would vanish


def token_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, new: NewRows | None = None) -> Tensor:
    """Return the log-probability (N,) of each target under `hidden @ weight.T`, and 0 where it is IGNORED.

    The gradient of `weight`, or of the `new` rows of a frozen one, goes straight into its `.grad`.
    """
    if torch.is_grad_enabled() and hidden.requires_grad:
        return _TokenLogProbs.apply(hidden, weight, targets.clamp(min=0), chunk, new) * (targets != IGNORED)
    return log_probs_and_guesses(hidden, weight, targets, chunk)[0]


@torch.no_grad()
def log_probs_and_guesses(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Return what `token_log_probs` does, and the likeliest token at each position."""
    dtype = compute_dtype(hidden)
    found = []
    guesses = []
    with without_autocast(hidden):
        for _, wanted, scores in _chunks(output_layer(weight, dtype), hidden, targets.clamp(min=0), chunk):
            found.append(scores.gather(1, wanted)[:, 0])
            guesses.append(scores.argmax(1))
            del scores
    return torch.cat(found) * (targets != IGNORED), torch.cat(guesses)


def _chunks(layer: OutputLayer, hidden: Tensor, targets: Tensor, chunk: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each chunk's hidden states, targets (n, 1) and log-probabilities. Delete those before the next comes."""
    size = min(chunk, LONGEST_SUM)
    for rows, wanted in zip(hidden.to(layer.dtype).split(size), targets[:, None].split(size)):
        yield rows, wanted, _log_softmax(layer.scores(rows))


def _into_gradient(scores: Tensor, wanted: Tensor) -> Tensor:
    """Turn log-probabilities, in place, into the gradient of the wanted one by the logits: its one-hot - softmax."""
    return scores.exp_().neg_().scatter_add_(1, wanted, torch.ones_like(wanted, dtype=scores.dtype))


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, new: NewRows | None) -> Tensor:
        dtype = compute_dtype(hidden)
        found = []
        directions = []
        with without_autocast(hidden):
            layer = output_layer(weight, dtype)
            for _, wanted, scores in _chunks(layer, hidden, targets, chunk):
                found.append(scores.gather(1, wanted)[:, 0])
                directions.append(layer.backward(_into_gradient(scores, wanted).mul_(_AGAINST_UNDERFLOW).to(dtype)))
                del scores
        ctx.options = weight, new, dtype, chunk
        ctx.save_for_backward(torch.cat(directions) / _AGAINST_UNDERFLOW, hidden, targets)
        return torch.cat(found)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        directions, hidden, targets = ctx.saved_tensors
        weight, new, dtype, chunk = ctx.options
        if new is not None or weight.requires_grad:  # which needs the logits once more
            gradient = _gradient_of(weight if new is None else new.rows)
            first = 0 if new is None else new.first
            factors = incoming[:, None].split(min(chunk, LONGEST_SUM))
            with without_autocast(hidden):
                chunks = _chunks(output_layer(weight, dtype), hidden, targets, chunk)
                for factor in factors:
                    rows, wanted, scores = next(chunks)
                    scores = _into_gradient(scores, wanted).mul_(factor).to(dtype)
                    _add_product(gradient, scores.t()[first:], rows)
                    del scores
        return (directions * incoming[:, None]).to(hidden.dtype), None, None, None, None

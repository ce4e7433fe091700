"""The log-probability of each target token, a few positions at a time, so that no logits are held whole.

`chunked_loss` sums its tokens at once. Preferences and rewards weigh each by a factor that is known only once all are
scored. So here the forward pass keeps, for each position, the direction in which its hidden state should move.
"""

from typing import Any

import torch
from torch import Tensor

from ..tokenizer import IGNORED
from .lora import NewRows
from .loss import _gradient_of, _in_fp32, _sum_chunks
from .output import Head, output_layer
from .quantize import LONGEST_SUM, compute_dtype, without_autocast

_AGAINST_UNDERFLOW = 256.0  # in fp16, small probabilities would vanish


def token_log_probs(hidden: Tensor, head: Head, targets: Tensor, chunk: int, new: NewRows | None = None) -> Tensor:
    """Return the log-probability (N,) of each target under the head's logits, and 0 where it is IGNORED.

    The gradient of the head's weight, or of the `new` rows of a frozen one, goes straight into its `.grad`.
    """
    if not (torch.is_grad_enabled() and hidden.requires_grad):
        return log_probs_and_guesses(hidden, head, targets, chunk, guess=False)[0]
    ids = targets[:, None].clamp(min=0)
    return _TokenLogProbs.apply(hidden, head.bias, head, ids, chunk, new) * (targets != IGNORED)


@torch.no_grad()
def log_probs_and_guesses(
    hidden: Tensor, head: Head, targets: Tensor, chunk: int, guess: bool = True
) -> tuple[Tensor, Tensor]:
    """Return what `token_log_probs` does and, if it is to `guess`, the likeliest token at each position."""
    dtype = head.dtype or compute_dtype(hidden)
    size = min(chunk, LONGEST_SUM)
    found = []
    guesses = []
    with without_autocast(hidden):
        layer = output_layer(head, dtype)
        for rows, wanted in zip(hidden.to(dtype).split(size), targets.clamp(min=0).split(size)):
            scores = _in_fp32(torch.log_softmax, head.capped(layer.scores(rows)))
            found.append(scores.gather(1, wanted[:, None])[:, 0])
            guesses.append(scores.argmax(1) if guess else wanted)
            del scores  # or it would still be alive beside the next chunk's
    return torch.cat(found) * (targets != IGNORED), torch.cat(guesses)


def _with_directions(hidden: Tensor, head: Head, ids: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each of `ids` (N, 1), and its gradient (N, C) by the hidden state."""
    dtype = head.dtype or compute_dtype(hidden)
    size = min(chunk, LONGEST_SUM)
    found = []
    directions = []
    with without_autocast(hidden):
        layer = output_layer(head, dtype)
        for rows, wanted in zip(hidden.to(dtype).split(size), ids.split(size)):
            scores = _in_fp32(torch.log_softmax, layer.scores(rows))
            found.append(scores.gather(1, wanted)[:, 0])
            # By the logits, the gradient is the target's one-hot minus the softmax.
            scores.exp_().scatter_add_(1, wanted, torch.full_like(found[-1], -1)[:, None]).mul_(-_AGAINST_UNDERFLOW)
            directions.append(layer.backward(scores.to(dtype)))
            del scores
    return torch.cat(found), torch.cat(directions) / _AGAINST_UNDERFLOW


class _TokenLogProbs(torch.autograd.Function):
    """Where the head learns too, or caps its logits, the backward pass computes them again, as a weighted loss."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, bias: Tensor | None, head: Head, ids: Tensor, chunk: int, new: NewRows | None
    ) -> Tensor:
        head_learns = new is not None or head.weight.requires_grad or ctx.needs_input_grad[1]
        ctx.again = None
        if head_learns or head.cap:
            ctx.again = head._replace(dtype=head.dtype or compute_dtype(hidden)), chunk, new
            ctx.save_for_backward(hidden, ids)
            return log_probs_and_guesses(hidden, head, ids[:, 0], chunk, guess=False)[0]
        found, directions = _with_directions(hidden, head, ids, chunk)
        ctx.save_for_backward(directions.to(hidden.dtype))
        return found

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.again is None:
            return ctx.saved_tensors[0] * incoming[:, None], *[None] * 5
        hidden, ids = ctx.saved_tensors
        head, chunk, new = ctx.again
        learning = head.weight if new is None else new.rows
        of_weight = _gradient_of(learning) if learning.requires_grad else None
        of_bias = torch.zeros_like(head.bias) if ctx.needs_input_grad[1] else None
        first = 0 if new is None else new.first
        _, of_chunks = _sum_chunks(hidden, head, ids, -incoming[:, None], chunk, 1.0, of_weight, first, of_bias)
        return torch.cat(of_chunks).to(hidden.dtype), of_bias, *[None] * 4

"""The output layer and cross-entropy in one, a few positions at a time.

Full logits are (tokens, vocabulary): 196 MiB for 1,024 tokens, and autograd keeps several such tensors. Here each
chunk's logits become its gradient in place and are used at once, so there is one chunk alive and no second forward
pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tokenizer import IGNORED
from .lora import NewRows
from .output import output_layer
from .quantize import LONGEST_SUM, compute_dtype, without_autocast


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk: int,
    scale: float = 1.0,
    *,
    in_place: bool = False,
    new: NewRows | None = None,
    soft: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return the cross-entropy of `hidden @ weight.T` (N, vocabulary), summed over the targets that are not IGNORED.

    The gradient is computed now, times `scale`, without which it would underflow in fp16. With `in_place`, the weight's
    part goes straight into `weight.grad`. That saves a tensor of its size, but the caller must then run exactly
    `(loss * scale).backward()`. The gradient of the `new` rows of a frozen weight always goes in place.

    `soft` stands in for `targets`: several ids (N, k) for each position, and their shares, which add up to 1 or 0.
    """
    ids, shares = soft or (targets[:, None].clamp(min=0), (targets[:, None] != IGNORED).float())
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _ChunkedLoss.apply(hidden, weight, ids, shares, chunk, scale, in_place, new)
    return _sum_chunks(hidden, weight, ids, shares, chunk)[0]


def lookup(weight: Tensor, ids: Tensor) -> Tensor:
    """Return `weight[ids]`. Its backward pass adds to the rows of `weight.grad`, and makes no dense gradient."""
    return _Lookup.apply(weight, ids)


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


@torch.no_grad()
def _sum_chunks(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    shares: Tensor,
    chunk: int,
    scale: float | None = None,
    weight_gradient: Tensor | None = None,
    first: int = 0,
) -> tuple[Tensor, list[Tensor]]:
    """Return the summed loss and, given a `scale`, each chunk's gradient of `hidden`.

    It adds to `weight_gradient`, which is the gradient of the weight's rows from `first` on.
    """
    dtype = compute_dtype(hidden)
    chunk = min(chunk, LONGEST_SUM)
    total = torch.zeros((), device=hidden.device)
    hidden_gradients = []
    with without_autocast(hidden):
        layer = output_layer(weight, dtype)
        for rows, wanted, share in zip(hidden.to(dtype).split(chunk), ids.split(chunk), shares.split(chunk)):
            scores = _log_softmax(layer.scores(rows))
            total -= (scores.gather(1, wanted) * share).sum()
            if scale is not None:
                scores.exp_().scatter_add_(1, wanted, -share)  # d loss / d logits = softmax - target
                scores = scores.mul_(share.sum(1, keepdim=True) * scale).to(dtype)
                hidden_gradients.append(layer.backward(scores))
                if weight_gradient is not None:
                    _add_product(weight_gradient, scores.t()[first:], rows)
            del scores  # or it would still be alive beside the next chunk's
    return total, hidden_gradients


def _log_softmax(scores: Tensor) -> Tensor:
    if scores.device.type != "cpu":
        return scores.log_softmax(1, dtype=torch.float32)
    scores = scores.float()
    return torch.log_softmax(scores, 1, out=scores)  # the CPU's kernel finishes reading a row before it writes that row


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, without the rows that pad `left`."""
    if total.dtype == left.dtype:
        total.addmm_(left[: len(total)], right)
    else:
        total.add_((left @ right)[: len(total)])


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        shares: Tensor,
        chunk: int,
        scale: float,
        in_place: bool,
        new: NewRows | None,
    ) -> Tensor:
        weight_gradient = None
        first = 0
        if new is not None:
            weight_gradient = _gradient_of(new.rows)
            first = new.first
            in_place = True
        elif weight.requires_grad:
            weight_gradient = _gradient_of(weight) if in_place else torch.zeros_like(weight)
        total, hidden_gradients = _sum_chunks(hidden, weight, ids, shares, chunk, scale, weight_gradient, first)
        ctx.scale = scale
        ctx.save_for_backward(torch.cat(hidden_gradients).to(hidden.dtype), None if in_place else weight_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        factor = incoming / ctx.scale
        of_hidden, of_weight = (None if each is None else each * factor for each in ctx.saved_tensors)
        return of_hidden, of_weight, None, None, None, None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.ids = ids
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        _gradient_of(ctx.weight).index_add_(0, ctx.ids.flatten(), gradient.flatten(0, -2))
        return None, None

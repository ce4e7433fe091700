"""The output layer and cross-entropy in one, a few positions at a time.

Full logits are (tokens, vocabulary): 196 MiB for 1,024 tokens, and autograd keeps several such tensors. Here each
chunk's logits become its gradient in place and are used at once, so there is one chunk alive and no second forward
pass.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tokenizer import IGNORED
from .fusing import fused
from .lora import NewRows
from .output import Head, output_layer
from .quantize import LONGEST_SUM, compute_dtype, without_autocast


def chunked_loss(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    chunk: int,
    scale: float = 1.0,
    *,
    in_place: bool = False,
    new: NewRows | None = None,
    soft: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return the cross-entropy of the head's logits (N, vocabulary), summed over the targets that are not IGNORED.

    The gradient is computed now, times `scale`, without which it would underflow in fp16. With `in_place`, the weight's
    part goes straight into `weight.grad`. That saves a tensor of its size, but the caller must then run exactly
    `(loss * scale).backward()`. The gradient of the `new` rows of a frozen weight always goes in place.

    `soft` stands in for `targets`: several ids (N, k) for each position, and their shares, which add up to 1 or 0.
    """
    ids, shares = soft or (targets[:, None].clamp(min=0), (targets[:, None] != IGNORED).float())
    if torch.is_grad_enabled() and (hidden.requires_grad or head.weight.requires_grad):
        return _ChunkedLoss.apply(hidden, head.weight, head.bias, head, ids, shares, chunk, scale, in_place, new)
    return _sum_chunks(hidden, head, ids, shares, chunk)[0]


def lookup(weight: Tensor, ids: Tensor) -> Tensor:
    """Return `weight[ids]` on the device of `ids`. Its backward pass adds to those rows of `weight.grad` alone."""
    return _Lookup.apply(weight, ids)


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


@torch.no_grad()
def _sum_chunks(
    hidden: Tensor,
    head: Head,
    ids: Tensor,
    shares: Tensor,
    chunk: int,
    scale: float | None = None,
    weight_gradient: Tensor | None = None,
    first: int = 0,
    bias_gradient: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the summed loss and, given a `scale`, each chunk's gradient of `hidden`.

    It adds to `bias_gradient`, and to `weight_gradient`, which is the gradient of the weight's rows from `first` on.
    """
    dtype = head.dtype or compute_dtype(hidden)
    chunk = min(chunk, LONGEST_SUM)
    total = torch.zeros((), device=hidden.device)
    hidden_gradients = []
    with without_autocast(hidden):
        layer = output_layer(head, dtype)
        for rows, wanted, share in zip(hidden.to(dtype).split(chunk), ids.split(chunk), shares.split(chunk)):
            if scale is None:
                found = _in_fp32(torch.log_softmax, head.capped(layer.scores(rows))).gather(1, wanted)
                total -= (found * share).sum()
                continue
            loss, gradient = fused(_loss_and_gradient, layer.scores(rows), wanted, share * scale, head.cap)
            total += loss / scale
            hidden_gradients.append(layer.backward(gradient))
            if weight_gradient is not None:
                _add_product(weight_gradient, gradient.t()[first:], rows)
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0, dtype=torch.float32)[: len(bias_gradient)]
            del gradient  # or it would still be alive beside the next chunk's
    return total, hidden_gradients


def _loss_and_gradient(scores: Tensor, ids: Tensor, shares: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """Return one chunk's cross-entropy and its gradient, which takes the place of the `scores`."""
    logits = scores if cap is None else (scores.float() / cap).tanh_().mul_(cap)
    slopes = None if cap is None else (logits / cap).square_().neg_().add_(1)  # of the tanh
    below_the_top = logits.amax(1, keepdim=True).float() - logits.gather(1, ids)
    probabilities = _in_fp32(torch.softmax, logits)
    # A target's own probability may underflow to 0, but the largest never does.
    losses = below_the_top - probabilities.amax(1, keepdim=True).log()

    # d loss / d logits = softmax - target. At the targets the two nearly cancel, so there it is worked out in fp32.
    row_shares = shares.sum(1, keepdim=True)
    shares_by_id = ((ids[:, :, None] == ids[:, None]) * shares[:, None]).sum(2)  # since an id may be named twice
    at_targets = probabilities.gather(1, ids) * row_shares - shares_by_id
    if slopes is not None:
        probabilities.mul_(slopes)
        at_targets *= slopes.gather(1, ids)
    if scores.is_cuda and not torch.compiler.is_compiling():  # which multiplies and rounds in one pass
        torch.mul(probabilities, row_shares, out=scores)
    elif probabilities is scores:
        scores.mul_(row_shares)
    else:
        scores.copy_(probabilities.mul_(row_shares))
    return (losses * shares).sum(), scores.scatter_(1, ids, at_targets.to(scores.dtype))


def _in_fp32(softmax: Callable[..., Tensor], scores: Tensor) -> Tensor:
    """Apply `torch.softmax` or `torch.log_softmax` to each row. It may overwrite `scores`."""
    if not scores.is_cpu or torch.compiler.is_compiling():
        return softmax(scores, 1, dtype=torch.float32)
    scores = scores.float()
    return softmax(scores, 1, out=scores)  # the CPU's kernel finishes reading a row before it writes that row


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
        bias: Tensor | None,
        head: Head,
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
        of_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        total, of_chunks = _sum_chunks(hidden, head, ids, shares, chunk, scale, weight_gradient, first, of_bias)
        ctx.scale = scale
        ctx.save_for_backward(torch.cat(of_chunks).to(hidden.dtype), None if in_place else weight_gradient, of_bias)
        return total

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        factor = incoming / ctx.scale
        gradients = [None if each is None else each * factor for each in ctx.saved_tensors]
        return *gradients, *[None] * 7


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.ids = ids
        return F.embedding(ids.to(weight.device), weight).to(ids.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        _gradient_of(ctx.weight).index_add_(0, ctx.ids.flatten(), gradient.flatten(0, -2))
        return None, None

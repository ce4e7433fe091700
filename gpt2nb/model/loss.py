"""The output layer and cross-entropy in one, a few positions at a time.

Full logits are (tokens, vocabulary): 196 MiB for 1,024 tokens, and autograd keeps several such tensors. Here each
chunk's logits become its gradient in place and are used at once, so there is one chunk alive and no second forward
pass. The embedding's gradient, from both the output layer and the look-up, goes straight into its `.grad`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tokenizer import IGNORED

_TILE = 256  # ids a thread


def chunked_loss(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, scale: Tensor | float = 1.0) -> Tensor:
    """The cross-entropy of `hidden @ weight.T` (N, vocabulary), summed over the targets (N) that are not IGNORED.

    Where gradients are on, the caller must then run `(loss * scale).backward()`. The scale is needed this early
    because the gradient is computed now, and in fp16 it would underflow without it.
    """
    if torch.is_grad_enabled() and hidden.requires_grad:
        return _ChunkedLoss.apply(hidden, weight, targets, chunk, scale)
    return _sum_chunks(hidden, weight, targets, chunk, None)[0]


def lookup(weight: Tensor, ids: Tensor) -> Tensor:
    """`weight[ids]`, whose backward pass adds to the rows of `weight.grad` and makes no dense gradient."""
    return _Lookup.apply(weight, ids)


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _sum_chunks(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, scale: Tensor | float | None
) -> tuple[Tensor, list[Tensor]]:
    """The summed loss and, given a scale, each chunk's part of the scaled gradient of `hidden`."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    total = torch.zeros((), device=hidden.device)
    gradients = []
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        matrix = weight.to(dtype)
        for rows, wanted in zip(hidden.split(chunk), targets[:, None].split(chunk)):
            rows, labelled, wanted = rows.to(dtype), (wanted != IGNORED).float(), wanted.clamp(min=0)
            scores = _log_softmax(_logits(rows, matrix).float())
            total -= (scores.gather(1, wanted) * labelled).sum()
            if scale is not None:
                # d loss / d logits = softmax - one-hot
                scores = scores.exp_().scatter_add_(1, wanted, -labelled).mul_(labelled * scale).to(dtype)
                gradients.append(scores @ matrix)
                if weight.requires_grad and dtype == weight.dtype:
                    _gradient_of(weight).addmm_(scores.t(), rows)
                elif weight.requires_grad:
                    _gradient_of(weight).add_(scores.t() @ rows)
            del scores  # or it would still be alive beside the next chunk's
    return total, gradients


def _logits(rows: Tensor, matrix: Tensor) -> Tensor:
    if rows.device.type != "cpu" or rows.dtype != torch.float32:
        return rows @ matrix.t()
    logits = rows.new_empty(len(rows), len(matrix))
    tile = _TILE * torch.get_num_threads()  # MKL is a third slower on the whole vocabulary at once
    for part, place in zip(matrix.split(tile), logits.split(tile, 1)):
        torch.mm(rows, part.t(), out=place)
    return logits


def _log_softmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":  # whose kernel finishes reading a row before it writes that row
        return torch.log_softmax(logits, 1, out=logits)
    return logits.log_softmax(1)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, scale: Tensor | float) -> Tensor:
        total, gradients = _sum_chunks(hidden, weight, targets, chunk, scale)
        ctx.save_for_backward(torch.cat(gradients).to(hidden.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, _scale: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight, ctx.ids = weight, ids
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        _gradient_of(ctx.weight).index_add_(0, ctx.ids.flatten(), gradient.flatten(0, -2))
        return None, None

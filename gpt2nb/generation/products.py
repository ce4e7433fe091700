"""Faster matrix products for a few rows on a CPU.

Decoding reads every weight for each token, so memory sets its pace. torch's default library reads with one thread
on many processors, and copies the matrix first when there are several rows.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.gpt2 import GPT2, Projection

_FEW_ROWS = 32
_PACK_FROM_ROWS, _PACK_FROM_TOKENS = 3, 24  # packing takes as long as it saves in about so many tokens
_SMALL = 2**17  # weights in a matrix


def for_decoding(module: GPT2, rows: int, tokens: int, spare: int) -> GPT2:
    """A stand-in that shares `module`'s weights and gives the same results up to rounding, or else `module` itself.

    With `spare` bytes to spend, it may hold a repacked copy of them.
    """
    embedding = module.transformer.wte.weight
    plain_cpu = embedding.device.type == "cpu" and embedding.dtype == torch.float32
    if not plain_cpu or module.config.n_embd**2 < _SMALL or torch.is_autocast_enabled("cpu") or not has_onednn():
        return module
    room = spare > 2 * sum(each.nbytes for each in module.parameters())
    pack = room and rows >= _PACK_FROM_ROWS and tokens >= _PACK_FROM_TOKENS
    memo: dict[int, object] = {id(each): each for each in module.parameters()}
    for each in module.modules():
        if type(each) is Projection and not (each._forward_hooks or each._forward_pre_hooks):
            memo[id(each)] = _Product(each.weight.t(), each.bias, rows, pack)
    twin = copy.deepcopy(module, memo)
    twin.logits = _Product(embedding, None, rows, pack).forward  # type: ignore[assignment, method-assign]
    return twin


class _Product(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int, pack: bool) -> None:
        """`weight` is (outputs, inputs)."""
        super().__init__()
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self._few: Callable[[Tensor], Tensor]
        strips = next(n for n in (16, 8, 4, 2, 1) if n <= torch.get_num_threads() and weight.shape[1] % n == 0)
        if rows == 1 and bias is not None and weight.t().is_contiguous():
            self._few = _in_strips(self._weight.t().unflatten(0, (strips, -1)), bias.detach())
        else:
            self._few = _onednn(self._weight, self._bias, rows if pack else None)

    def forward(self, x: Tensor) -> Tensor:
        return self._few(x) if x.numel() <= _FEW_ROWS * x.shape[-1] else F.linear(x, self._weight, self._bias)


def _in_strips(strips: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Each thread reads its own strip of the matrix."""
    count, height, width = strips.shape

    def product(x: Tensor) -> Tensor:
        parts = torch.bmm(x.reshape(-1, count, height).transpose(0, 1), strips)
        return parts.sum(0).add_(bias).view(*x.shape[:-1], width)

    return product


def _onednn(weight: Tensor, bias: Tensor | None, pack_for_rows: int | None) -> Callable[[Tensor], Tensor]:
    if pack_for_rows:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, pack_for_rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, weight, bias, "none", [], "")


@cache
def has_onednn() -> bool:
    """These operators are private to torch and missing from some builds, so they must prove themselves first."""
    weight, x = torch.arange(12.0).view(3, 4), torch.ones(2, 4)
    with suppress(Exception):
        return all(torch.equal(_onednn(weight, x[0, :3], rows)(x), x @ weight.t() + 1) for rows in (None, 2))
    return False

"""Faster matrix products for a few rows on a CPU.

Decoding reads every weight for each token, so memory sets its pace. torch's default library reads with one thread
on many processors, and copies the matrix first when there are several rows.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.base import CausalModel
from ..model.gpt2 import MLP, Attention, Projection

_FEW_ROWS = 32
_PACK_FROM_ROWS, _PACK_FROM_TOKENS = 3, 24  # packing takes as long as it saves in about so many tokens
_SMALL = 2**17  # weights in a matrix


@contextmanager
def decoding(module: CausalModel, rows: int, tokens: int, spare: int) -> Iterator[CausalModel]:
    """A stand-in that shares `module`'s weights and gives the same results up to rounding, or else `module` itself.

    With `spare` bytes to spend, it may hold a repacked copy of them.
    """
    embedding = module.output_weight
    plain_cpu = embedding.device.type == "cpu" and embedding.dtype == torch.float32
    if not plain_cpu or embedding.shape[1] ** 2 < _SMALL or torch.is_autocast_enabled("cpu") or not has_onednn():
        yield module
        return
    room = spare > 2 * sum(each.nbytes for each in module.parameters())
    pack = room and rows >= _PACK_FROM_ROWS and tokens >= _PACK_FROM_TOKENS
    twin = copy.deepcopy(module, {id(each): each for each in module.parameters()})
    in_blocks = {each for block in twin.blocks for each in block.modules()}
    for parent in twin.modules():
        # Plain functions stand in front of the modules, since calling one costs as much as a small operator.
        for name, child in parent.named_children():
            if child._forward_hooks or child._forward_pre_hooks:
                continue
            if type(child) is Projection:
                vars(parent)[name] = _product(child.weight.detach().t(), child.bias.detach(), rows, pack)
            elif type(child) is nn.Linear and child in in_blocks:
                vars(parent)[name] = _product(child.weight.detach(), child.bias, rows, pack)
            elif isinstance(child, Attention | MLP | nn.LayerNorm | nn.GELU | nn.Dropout):
                vars(parent)[name] = _unchanged if isinstance(child, nn.Dropout) else child.forward
        if isinstance(parent, Attention) and rows > 1:
            vars(parent)["attention"] = partial(_attention, parent.attention, parent.scale)
    vars(twin)["logits"] = _product(embedding.detach(), None, rows, pack)
    try:
        yield twin
    finally:  # its modules point at each other, so the copies would wait for the garbage collector
        for each in list(twin.modules()):
            vars(each).clear()


def _unchanged(x: Tensor) -> Tensor:
    return x


def _attention(
    plain: Callable[..., Tensor], scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """For one query a row, two batched products beat the fused kernel."""
    if q.shape[2] > 1:
        return plain(q, k, v, mask)
    scores = (q @ k.transpose(2, 3)).mul_(scale)
    return (scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(-1) @ v


def _product(weight: Tensor, bias: Tensor | None, rows: int, pack: bool) -> Callable[[Tensor], Tensor]:
    """`F.linear`, for a `weight` of (outputs, inputs)."""
    if pack:
        return _onednn(weight, bias, rows)
    in_strips = rows == 1 and bias is not None and weight.t().is_contiguous()
    few = _in_strips(weight.t(), bias) if in_strips and bias is not None else _onednn(weight, bias, None)
    most = weight.shape[1] * (1 if in_strips else _FEW_ROWS)
    return lambda x: few(x) if x.numel() <= most else F.linear(x, weight, bias)


def _in_strips(matrix: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """For one row. Each thread reads its own strip of the matrix."""
    count = next(n for n in (16, 8, 4, 2, 1) if n <= torch.get_num_threads() and len(matrix) % n == 0)
    strips, shares = matrix.unflatten(0, (count, -1)), (bias / count).expand(count, 1, -1)
    return lambda x: torch.baddbmm(shares, x.view(count, 1, -1), strips).sum(0, keepdim=True)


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

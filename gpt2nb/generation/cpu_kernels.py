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
from ..runtime import kept

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]
"""From a weight of (outputs, inputs) and a bias to their `F.linear`, on a copy in the order that a kernel reads."""

_FEW_ROWS, _USUAL_ROWS = 32, 8
_PACK_FROM_ROWS, _PACK_FROM_TOKENS = 3, 24  # packing takes as long as it saves in about so many tokens
_SMALL = 2**17  # weights in a matrix


@contextmanager
def decoding(module: CausalModel, rows: int, tokens: int, spare: int, precision: str = "fp32") -> Iterator[CausalModel]:
    """A stand-in that gives `module`'s results up to the rounding of `precision`, or else `module` itself.

    With `spare` bytes to spend, it may use a repacked copy of the weights, which is kept for the next call.
    """
    embedding = module.output_weight
    plain_cpu = embedding.device.type == "cpu" and embedding.dtype == torch.float32
    if not plain_cpu or embedding.shape[1] ** 2 < _SMALL or torch.is_autocast_enabled("cpu"):
        yield module
        return
    pack = _choose_packer(module, rows, tokens, spare, precision)
    if not pack and not works(_onednn):
        yield module
        return
    packed: dict[str, Product] = kept.with_weights_of(module).setdefault(pack, {}) if pack else {}

    def product(name: str, weight: Tensor, bias: Tensor | None) -> Product:
        weight, bias = weight.detach(), None if bias is None else bias.detach()
        if pack and name not in packed:
            packed[name] = pack(weight, bias)
        return packed[name] if pack else _unpacked(weight, bias, rows)

    twin = copy.deepcopy(module, {id(each): each for each in module.parameters()})
    in_blocks = {each for block in twin.blocks for each in block.modules()}
    for path, parent in twin.named_modules():
        # Plain functions stand in front of the modules, since calling one costs as much as a small operator.
        for name, child in parent.named_children():
            if child._forward_hooks or child._forward_pre_hooks:
                continue
            if type(child) is Projection:
                vars(parent)[name] = product(f"{path}.{name}", child.weight.t(), child.bias)
            elif type(child) is nn.Linear and child in in_blocks:
                vars(parent)[name] = product(f"{path}.{name}", child.weight, child.bias)
            elif isinstance(child, Attention | MLP | nn.LayerNorm | nn.GELU | nn.Dropout):
                vars(parent)[name] = _unchanged if isinstance(child, nn.Dropout) else child.forward
        if isinstance(parent, Attention) and rows > 1:
            vars(parent)["attention"] = partial(_attention, parent.attention, parent.scale)
    vars(twin)["logits"] = product("logits", embedding, None)
    try:
        yield twin
    finally:  # its modules point at each other, so the copies would wait for the garbage collector
        for each in list(twin.modules()):
            vars(each).clear()


def _choose_packer(module: CausalModel, rows: int, tokens: int, spare: int, precision: str) -> Packer | None:
    packers = [_fbgemm_fp16] if precision == "fp16" else []
    if rows >= _PACK_FROM_ROWS and tokens >= _PACK_FROM_TOKENS:
        packers.append(_onednn_packed)
    room = spare > 2 * sum(each.nbytes for each in module.parameters())
    return next((each for each in packers if (room or kept.holds(module, each)) and works(each)), None)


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


def _unpacked(weight: Tensor, bias: Tensor | None, rows: int) -> Product:
    in_strips = rows == 1 and bias is not None and weight.t().is_contiguous()
    few = _in_strips(weight.t(), bias) if in_strips and bias is not None else _onednn(weight, bias)
    most = weight.shape[1] * (1 if in_strips else _FEW_ROWS)
    return lambda x: few(x) if x.numel() <= most else F.linear(x, weight, bias)


def _in_strips(matrix: Tensor, bias: Tensor) -> Product:
    """For one row. Each thread reads its own strip of the matrix."""
    count = next(n for n in (16, 8, 4, 2, 1) if n <= torch.get_num_threads() and len(matrix) % n == 0)
    strips, shares = matrix.unflatten(0, (count, -1)), (bias / count).expand(count, 1, -1)
    return lambda x: torch.baddbmm(shares, x.view(count, 1, -1), strips).sum(0, keepdim=True)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, weight, bias, "none", [], "")


def _onednn_packed(weight: Tensor, bias: Tensor | None) -> Product:
    return _onednn(torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias)


def _fbgemm_fp16(weight: Tensor, bias: Tensor | None) -> Product:
    """Half the bytes to read. The inputs and the sums stay in fp32."""
    own = weight.clone(memory_format=torch.contiguous_format)  # packing clips what fp16 cannot hold, in place
    packed = torch.ops.quantized.linear_prepack_fp16(own, bias)
    linear = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: linear(x, packed)


@cache
def works(kernel: Packer) -> bool:
    """These operators are private to torch and missing from some builds, so each must prove itself first."""
    weight, x = torch.arange(12.0).view(3, 4), torch.ones(2, 4)
    with suppress(Exception):
        return torch.equal(kernel(weight, x[0, :3])(x), x @ weight.t() + 1)
    return False

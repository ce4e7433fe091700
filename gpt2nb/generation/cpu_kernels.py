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
from ..runtime import weight_cache
from .few_bits import in_few_bits

Product = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Product]
"""Copies a weight (outputs, inputs) into the order that a kernel reads, and returns `F.linear` with it and a bias."""

_FEW_ROWS = 32  # beyond so many, torch's default kernel is used
_USUAL_ROWS = 8  # what oneDNN packs a weight for
_PACK_FROM_ROWS = 3
_PACK_FROM_TOKENS = 24  # packing takes as long as it saves in about so many tokens
_ROOM_TO_PACK = 2  # times the weights
_SMALL_MATRIX = 2**17  # weights, below which torch's default kernel is used
_STRIP_COUNTS = (16, 8, 4, 2, 1)


@contextmanager
def decoding(module: CausalModel, rows: int, tokens: int, spare: int, precision: str = "fp32") -> Iterator[CausalModel]:
    """Yield a faster stand-in for `module`, whose results differ only by the rounding of `precision`.

    Where nothing is faster, it is `module` itself. With enough `spare` bytes, the stand-in may use a repacked copy of
    the weights, which is kept for the next call.
    """
    embedding = module.output_weight
    if not embedding.is_cpu or embedding.shape[1] ** 2 < _SMALL_MATRIX or torch.is_autocast_enabled("cpu"):
        yield module
        return
    if module.config.is_low_precision:
        with in_few_bits(module, tokens, spare) as twin:
            yield twin
        return
    if embedding.dtype != torch.float32:
        yield module
        return
    pack = _choose_packer(module, rows, tokens, spare, precision)
    if not pack and not works(_onednn):
        yield module
        return
    packed: dict[str, Product] = weight_cache.with_weights_of(module).setdefault(pack, {}) if pack else {}

    def product(name: str, weight: Tensor, bias: Tensor | None) -> Product:
        weight = weight.detach()
        bias = None if bias is None else bias.detach()
        if not pack:
            return _unpacked(weight, bias, rows)
        if name not in packed:
            packed[name] = pack(weight, bias)
        return packed[name]

    twin = copy.deepcopy(module, {id(each): each for each in module.parameters()})  # which shares the weights
    in_blocks = {each for block in twin.blocks for each in block.modules()} - twin.exact_layers
    for path, parent in twin.named_modules():
        # A plain function in `vars(parent)` hides a child module, whose call costs as much as a small operator.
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
    scores = product("logits", embedding, module.head.bias)
    capped = module.head.capped
    vars(twin)["logits"] = lambda hidden: capped(scores(hidden))
    try:
        yield twin
    finally:  # its modules point at each other, so the copies would wait for the garbage collector
        for layer in list(twin.modules()):
            vars(layer).clear()


def _choose_packer(module: CausalModel, rows: int, tokens: int, spare: int, precision: str) -> Packer | None:
    """Return the fastest packer that works here, repays its cost and has room for its copy."""
    packers = [_fbgemm_fp16] if precision == "fp16" else []
    if rows >= _PACK_FROM_ROWS and tokens >= _PACK_FROM_TOKENS:
        packers.append(_onednn_packed)
    has_room = spare > _ROOM_TO_PACK * sum(each.nbytes for each in module.parameters())
    return next((each for each in packers if (has_room or weight_cache.holds(module, each)) and works(each)), None)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _attention(
    plain: Callable[..., Tensor], scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """Compute attention. For one query a row, two batched products are faster than the `plain` fused kernel."""
    if q.shape[2] > 1:
        return plain(q, k, v, mask)
    scores = (q @ k.transpose(2, 3)).mul_(scale)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    return scores.softmax(-1) @ v


def _unpacked(weight: Tensor, bias: Tensor | None, rows: int) -> Product:
    """Return a product that reads `weight` where it is, with a faster kernel for inputs of few rows."""
    if rows == 1 and bias is not None and weight.t().is_contiguous():
        fast = _in_strips(weight.t(), bias)
        most_rows = 1
    else:
        fast = _onednn(weight, bias)
        most_rows = _FEW_ROWS
    most_values = most_rows * weight.shape[1]
    return lambda x: fast(x) if x.numel() <= most_values else F.linear(x, weight, bias)


def _in_strips(matrix: Tensor, bias: Tensor) -> Product:
    """Return a product for one row, in which each thread reads its own strip of the matrix."""
    count = next(n for n in _STRIP_COUNTS if n <= torch.get_num_threads() and len(matrix) % n == 0)
    strips = matrix.unflatten(0, (count, -1))
    shares = (bias / count).expand(count, 1, -1)
    return lambda x: torch.baddbmm(shares, x.view(count, 1, -1), strips).sum(0, keepdim=True)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, weight, bias, "none", [], "")


def _onednn_packed(weight: Tensor, bias: Tensor | None) -> Product:
    return _onednn(torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias)


def _fbgemm_fp16(weight: Tensor, bias: Tensor | None) -> Product:
    """Pack a weight in fp16, so that there are half the bytes to read. The inputs and the sums stay in fp32."""
    own = weight.clone(memory_format=torch.contiguous_format)  # packing clips what fp16 cannot hold, in place
    packed = torch.ops.quantized.linear_prepack_fp16(own, bias)
    linear = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: linear(x, packed)


@cache
def works(kernel: Packer) -> bool:
    """Return True if a kernel gets a small product right. These operators are private, and some builds lack them."""
    weight = torch.arange(12.0).view(3, 4)
    x = torch.ones(2, 4)
    with suppress(Exception):
        return torch.equal(kernel(weight, x[0, :3])(x), x @ weight.t() + 1)
    return False

"""Decoding on a CPU with weights of few bits, which torch multiplies by as they are once the activations have 16."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.base import CausalModel
from ..model.frozen import Frozen, matrices
from ..model.output import output_layer
from ..model.quantize import ALIGNMENT, Matrix
from ..runtime import weight_cache
from ..runtime.hardware.host import has_bf16

Product = Callable[[Tensor], Tensor]

_FEW_ROWS = 16  # beyond so many, widening the weights costs little beside the product
_FEW_ROWS_WITHOUT_BF16 = 1
_TOKENS_TO_REPACK = 16  # which repay a copy in int8
_INT8_MOST = 127
_ROOM = 2  # times that copy


@contextmanager
def in_few_bits(module: CausalModel, tokens: int, spare: int) -> Iterator[CausalModel]:
    """Yield a stand-in for a low-precision `module` that widens no weight for a few rows.

    Quantised matrices are copied to int8 with a scale for each row, if that has room and so many `tokens` repay it.
    """
    twin = copy.deepcopy(module, {id(each): each for each in module.parameters()})  # which shares the weights
    layers = {name: each for name, each in matrices(twin).items() if isinstance(each, Frozen)}
    copies = sum(torch.Size(each.matrix.shape).numel() for each in layers.values())
    repacks = weight_cache.holds(module, _int8_rows) or (tokens >= _TOKENS_TO_REPACK and spare > _ROOM * copies)
    packed = weight_cache.with_weights_of(module).setdefault(_int8_rows, {}) if repacks else {}
    most_rows = _FEW_ROWS if has_bf16() else _FEW_ROWS_WITHOUT_BF16
    for name, layer in layers.items():
        matrix = layer.matrix
        if matrix.scales is None and matrix.weight.itemsize == 2:
            product: Product = partial(_in_16_bits, matrix.weight)
        elif matrix.scales is not None and repacks and not any(size % ALIGNMENT for size in matrix.shape):
            product = packed[name] = packed.get(name) or _int8_rows(matrix)
        else:
            continue
        vars(layer)["forward"] = partial(_forward, layer, product, most_rows)
    if twin.output_weight.itemsize == 2:
        vars(twin)["logits"] = partial(
            _logits, twin.logits, output_layer(twin.head, twin.output_weight.dtype).logits, most_rows
        )
    try:
        yield twin
    finally:  # its modules point at themselves, so they would wait for the garbage collector
        for part in list(twin.modules()):
            vars(part).clear()


def _forward(layer: Frozen, product: Product, most_rows: int, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > most_rows:
        return Frozen.forward(layer, x)
    y = product(rows).float()
    if pair := layer.low_rank():
        a, b = pair
        y.addmm_(rows @ a, b)
    if layer.bias is not None:
        y += layer.bias
    return y.view(*x.shape[:-1], -1)


def _logits(plain: Product, fast: Product, most_rows: int, hidden: Tensor) -> Tensor:
    return fast(hidden) if hidden.dim() == 2 and len(hidden) <= most_rows else plain(hidden)


def _in_16_bits(weight: Tensor, x: Tensor) -> Tensor:
    return F.linear(x.to(weight.dtype), weight)


def _int8_rows(matrix: Matrix) -> Product:
    """Copy a quantised matrix for torch's int8 product. Any scales of its columns go onto the activations."""
    codes = torch.empty(matrix.shape, dtype=torch.int8)
    scales = torch.empty(len(codes), dtype=torch.bfloat16)
    for rows, tile in matrix._replace(columns=None).wide_tiles(torch.float32):
        scales[rows] = tile.abs().amax(1).clamp(min=1e-20) / _INT8_MOST
        codes[rows] = tile.div_(scales[rows, None]).round_().clamp_(-_INT8_MOST, _INT8_MOST)
    columns = 1 if matrix.columns is None else matrix.columns.detach()
    return lambda x: torch._weight_int8pack_mm((x * columns).bfloat16(), codes, scales)

"""Products with a frozen matrix that is held in few bits: 16 as it was published, or quantised to 8 or 4.

The matrix is widened a tile of rows at a time, at the moment of use, and again in the backward pass. So no wide copy
of it is ever kept. Only weights are quantised, never activations.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Error

LONGEST_SUM = 16384
"""The greatest inner size of a matrix product. From 32,767 on, Apple's M1 and M2 get them wrong (pytorch#195163)."""

_GROUP = 64  # neighbouring weights that share a scale
_INT8_MOST = 127
_GRID = 4096  # points from 0 to 1, for each of which NF4's nearest level is looked up
_SCALES_AN_OCTAVE = 8  # a scale is one byte, which counts such steps up from 2 ** -16
_LEAST_OCTAVE = -16
_TILE = 2**24  # weights that are wide at once
_CPU_TILE = 2**20  # the same on a CPU, where a tile is best used while it is still in the cache
_FP16_ROW_MOST = 64  # leaves a factor of 1,000 up to fp16's largest number, and of a million down to its smallest
_NF4_LAST_QUANTILE = 1 - (1 / 32 + 1 / 30) / 2  # from the QLoRA paper, by Dettmers and others (2023)
_own_thread = threading.local()


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which products with `tensor` are made: autocast's if that is on, and else its own."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if _autocasts(kind) else tensor.dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if _autocasts(kind) else nullcontext()


def _autocasts(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def is_in_host_memory(tensor: Tensor) -> bool:
    """Return False for a tensor on another device, and for a fake one, whose many small tiles would slow a trace."""
    return tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)


class Matrix(NamedTuple):
    """A matrix of (outputs, inputs), as floats or as codes."""

    weight: Tensor
    """Floats, or int8 codes, or bytes that each hold two NF4 codes: one for each half of the row."""
    scales: Tensor | None = None
    """The size of the largest weight in each group of codes, as (outputs, groups), in bytes that `_sizes` reads."""
    levels: Tensor | None = None
    """The 16 numbers that NF4's codes stand for."""
    fits_fp16: bool = False
    """Whether its model's activations are known to stay within the range of fp16, as GPT-2's do."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.weight.shape
        return outputs, columns if self.levels is None else 2 * columns

    def tiles(self, most: int) -> list[slice]:
        """Cut the rows into tiles of at most so many weights."""
        outputs, inputs = self.shape
        step = min(max(1, most // inputs), LONGEST_SUM)
        return [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]

    def widened(self, rows: slice, dtype: torch.dtype = torch.float32, into: Tensor | None = None) -> Tensor:
        """Return some rows as floats. They are written at the start of `into`, if that is given."""
        values = self.weight[rows]
        if self.levels is not None:
            codes = torch.cat([values >> 4, values & 15], 1).int()
            place = None if into is None else into[: codes.numel()]
            values = torch.index_select(self.levels.to(dtype), 0, codes.flatten(), out=place).view_as(codes)
        elif into is None:
            values = values.to(dtype)
        else:
            values = into[: values.numel()].view_as(values).copy_(values)
        if self.scales is None:
            return values
        sizes = _sizes(self.scales[rows]) / (_INT8_MOST if self.levels is None else 1)
        return values.view(*sizes.shape, -1).mul_(sizes[..., None].to(dtype)).flatten(1)

    def wide_tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield each tile as floats, with its rows. Use one before asking for the next, which may overwrite it."""
        if self.weight.dtype == dtype and len(self.weight) <= LONGEST_SUM:
            yield slice(None), self.weight
            return
        has_memory = is_in_host_memory(self.weight)
        into = _cpu_buffer(max(_CPU_TILE, self.shape[1]), dtype) if has_memory else None
        for rows in self.tiles(_CPU_TILE if has_memory else _TILE):
            yield rows, self.widened(rows, dtype, into)

    def mean_row(self) -> Tensor:
        """Return the mean of the rows, in fp32."""
        sums = [tile.sum(0) for _, tile in Matrix(self.weight.detach()).wide_tiles(torch.float32)]
        return torch.stack(sums).sum(0) / len(self.weight)

    def quantized(self, kind: str) -> "Matrix":
        """Return the matrix as "int8" or "nf4". The largest weight of each group decides that group's scale."""
        outputs, inputs = self.shape
        if kind == "nf4" and inputs % 2:  # its codes come in pairs
            kind = "int8"
        group = math.gcd(inputs, _GROUP)
        levels = nf4_levels().to(self.weight.device) if kind == "nf4" else None
        columns, dtype = (inputs, torch.int8) if levels is None else (inputs // 2, torch.uint8)
        weight = self.weight.new_empty(outputs, columns, dtype=dtype)
        scales = self.weight.new_empty(outputs, inputs // group, dtype=torch.uint8)
        for rows in [] if weight.is_meta else self.tiles(_CPU_TILE):
            groups = self.widened(rows).detach().unflatten(1, (-1, group))
            steps = (groups.abs().amax(2).log2() - _LEAST_OCTAVE) * _SCALES_AN_OCTAVE
            if not steps.max() <= 255:
                raise Error("The model has weights that are NaN or huge, so they are damaged. Download it again.")
            # NF4's outermost levels are far apart, so it loses less by cutting a weight short than by a wider scale.
            scales[rows] = (steps.ceil() if levels is None else steps.round()).clamp(min=0)
            weight[rows] = _codes((groups / _sizes(scales[rows])[..., None]).flatten(1), levels)
        return Matrix(weight, scales, levels)


def _cpu_buffer(count: int, dtype: torch.dtype) -> Tensor:
    """Return this thread's room for a tile. A new tensor for each would leave the heap full of holes."""
    buffers = vars(_own_thread)
    key = f"{count} of {dtype}"
    if key not in buffers:
        with torch.inference_mode(False):
            buffers[key] = torch.empty(count, dtype=dtype, device="cpu")
    return buffers[key]


def _sizes(scales: Tensor) -> Tensor:
    return torch.exp2(scales.float() / _SCALES_AN_OCTAVE + _LEAST_OCTAVE)


def nf4_levels() -> Tensor:
    """Return 16 numbers from -1 to 1, with 0 among them, that normally distributed weights use about equally often."""

    def quantiles(count: int) -> Tensor:
        return torch.special.ndtri(torch.linspace(0.5, _NF4_LAST_QUANTILE, count + 1, device="cpu"))[1:]

    levels = torch.cat([-quantiles(7).flip(0), torch.zeros(1, device="cpu"), quantiles(8)])
    return levels / levels.max()


def _codes(scaled: Tensor, levels: Tensor | None) -> Tensor:
    """Round numbers from -1 to 1 to int8 codes or, given `levels`, to the nearest of those, two to a byte."""
    if levels is None:
        return scaled.mul_(_INT8_MOST).round_().clamp_(-_INT8_MOST, _INT8_MOST)
    midpoints = (levels[:-1] + levels[1:]) / 2
    nearest = torch.bucketize(torch.linspace(-1, 1, 2 * _GRID + 1), midpoints).to(torch.uint8)
    places = scaled.clamp_(-1, 1).add_(1).mul_(_GRID).round_().int()  # a table is ten times as fast as a search
    high, low = nearest.index_select(0, places.flatten()).view_as(places).chunk(2, 1)
    return 16 * high + low


def frozen_product(x: Tensor, matrix: Matrix, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    """Return `x @ matrix.T + x @ a @ b` for `x` of (N, inputs), in the current precision. `matrix` gets no gradient.

    The low-rank term is added in place in both passes, where autograd would make a second tensor of the result's size.
    """
    return _FrozenProduct.apply(x, matrix, a, b)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, a: Tensor | None, b: Tensor | None) -> Tensor:
        ctx.matrix = matrix
        ctx.dtype = compute_dtype(x)
        with without_autocast(x):
            y = _times_transposed(x, matrix, ctx.dtype)
            if a is None or b is None:
                return y
            x = x.to(y.dtype)
            low = x @ a.to(y.dtype)
            ctx.save_for_backward(x, low, a, b)
            return y.addmm_(low, b.to(y.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # a recomputed block gives them only once
        with without_autocast(gradient):
            of_x = _times(gradient, ctx.matrix, ctx.dtype) if ctx.needs_input_grad[0] else None
            if not saved:
                return of_x, None, None, None
            x, low, a, b = saved
            of_low = gradient @ b.t().to(gradient.dtype)
            if of_x is not None:
                of_x.addmm_(of_low.to(of_x.dtype), a.t().to(of_x.dtype))
            return of_x, None, x.t() @ of_low, low.t() @ gradient


def _times_transposed(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    x, factors = _in_range(x, matrix, dtype)
    return _restored(side_by_side(x, matrix.wide_tiles(dtype), matrix.shape[0]), factors)


def side_by_side(x: Tensor, tiles: Iterator[tuple[slice, Tensor]], outputs: int) -> Tensor:
    """Return the product of `x` with the transpose of the matrix that the tiles make up."""
    if not x.is_cpu:
        parts = [torch.mm(x, tile.t()) for _, tile in tiles]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    product = x.new_empty(len(x), outputs)
    for rows, tile in tiles:
        torch.mm(x, tile.t(), out=product[:, rows])
    return product


def _times(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    x, factors = _in_range(x, matrix, dtype)
    total = None
    for rows, tile in matrix.wide_tiles(dtype):
        total = torch.mm(x[:, rows], tile) if total is None else total.addmm_(x[:, rows], tile)
    assert total is not None
    del x, tile  # before the result is widened
    return _restored(total, factors)


def _in_range(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Convert `x` to `dtype`. For fp16, first divide each row by a factor that keeps it in range, and return those.

    Models that were trained in bf16 have activations far beyond 65,504, which is the largest number in fp16.
    """
    if dtype != torch.float16 or matrix.fits_fp16:
        return x.to(dtype), None
    largest = torch.linalg.vector_norm(x, math.inf, dim=1, keepdim=True).float()
    factors = (largest / _FP16_ROW_MOST).clamp(min=torch.finfo().tiny)
    return (x / factors).to(dtype), factors


def _restored(product: Tensor, factors: Tensor | None) -> Tensor:
    """Undo `_in_range`. What was scaled comes back in fp32, since fp16 may not hold it."""
    return product if factors is None else product.float().mul_(factors)

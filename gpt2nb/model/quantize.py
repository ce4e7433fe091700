"""A frozen matrix that is held in few bits: 16 as it was published, or quantised to 8 or 4.

It is widened a tile of rows at a time, at the moment of use, so no wide copy of it is ever kept. Only weights are
quantised, never activations. products.py multiplies by it.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from .fusing import fused, is_fusing

LONGEST_SUM = 16384
"""The greatest inner size of a matrix product. From 32,767 on, Apple's M1 and M2 get them wrong (pytorch#195163)."""
ALIGNMENT = 64
"""Tensor cores need sizes that are multiples of 8, and do best with multiples of this."""
PLAIN_NF4 = "nf4-plain"
"""NF4 with no scale for each column and no search, on which the adapters of earlier releases were trained."""

_GROUP = 64  # neighbouring weights that share a scale
_INT8_MOST = 127
_GRID = 4096  # points from 0 to 1, for each of which NF4's nearest level is looked up
_SCALES_AN_OCTAVE = 8  # a scale is one byte, which counts such steps up from 2 ** -16
_LEAST_OCTAVE = -16
_SEARCHED_STEPS = (0, -1, 1)  # away from the scale of a group's largest weight
_COLUMN_RANGE = (1 / 32, 8)  # times the mean column's scale
_TILE = 2**25  # weights that are wide at once
_CPU_TILE = 2**20  # the same on a CPU, where a tile is best used while it is still in the cache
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
    has_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(kind)
    return has_autocast and torch.is_autocast_enabled(kind)


def is_in_host_memory(tensor: Tensor) -> bool:
    """Return False for a tensor on another device, and for a fake one, whose many small tiles would slow a trace."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter)


class Matrix(NamedTuple):
    """A matrix of (outputs, inputs), as floats or as codes."""

    weight: Tensor
    """Floats, or int8 codes, or bytes that each hold two NF4 codes: one for each half of the row."""
    scales: Tensor | None = None
    """The size of each group of codes, as (outputs, groups): floats, or bytes that `_sizes` reads."""
    levels: Tensor | None = None
    """The 16 numbers that NF4's codes stand for."""
    columns: Tensor | None = None
    """A further scale for each column. Small columns tend to meet large activations, so they need finer steps."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.weight.shape
        return outputs, columns if self.levels is None else 2 * columns

    def tiles(self, most: int) -> list[slice]:
        """Cut the rows into aligned tiles of about so many weights."""
        outputs, inputs = self.shape
        step = min(max(1, most // inputs), LONGEST_SUM)
        if step > ALIGNMENT:
            step -= step % ALIGNMENT
        return [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]

    def widened(self, rows: slice, dtype: torch.dtype = torch.float32, into: Tensor | None = None) -> Tensor:
        """Return some rows as floats. They are written at the start of `into`, if that is given."""
        values = self.weight[rows]
        if self.scales is None:
            return _converted(values, dtype, into)
        values = fused(dequantized, values, self.scales[rows], self.levels, dtype, into, kind=values.shape)
        return values if self.columns is None else values.mul_(self.columns)

    def wide_tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield each tile as floats, with its rows. Use one before asking for the next, which may overwrite it."""
        if self.weight.dtype == dtype:
            yield slice(None), self.weight
            return
        has_memory = is_in_host_memory(self.weight) and not is_fusing()
        into = _cpu_buffer(max(_CPU_TILE, self.shape[1]), dtype) if has_memory else None
        for rows in self.tiles(_CPU_TILE if has_memory else _TILE):
            yield rows, self.widened(rows, dtype, into)

    def mean_row(self) -> Tensor:
        """Return the mean of the rows, in fp32."""
        sums = [tile.sum(0) for _, tile in Matrix(self.weight.detach()).wide_tiles(torch.float32)]
        return torch.stack(sums).sum(0) / len(self.weight)

    def quantized(self, kind: str, device: torch.device | None = None) -> "Matrix":
        """Return the matrix as "int8" or "nf4". The rounding is worked out on `device`, if that is given."""
        outputs, inputs = self.shape
        is_int8 = kind == "int8" or inputs % 2  # NF4's codes come in pairs
        like = self.weight
        scales = like.new_empty(outputs, inputs // math.gcd(inputs, _GROUP), dtype=torch.uint8)
        if is_int8:
            held = Matrix(like.new_empty(outputs, inputs, dtype=torch.int8), scales)
        else:
            columns = None if kind == PLAIN_NF4 else like.new_empty(inputs, dtype=torch.float16)
            codes = like.new_empty(outputs, inputs // 2, dtype=torch.uint8)
            held = Matrix(codes, scales, nf4_levels().to(like.device), columns)
        if not like.is_meta:
            _round_into(held, Matrix(like.detach().to(device), *self[1:]))
        return held

    def is_rounding_of(self, exact: "Matrix") -> bool:
        """Return True if these codes are what the `exact` matrix rounds to, with these scales."""
        assert self.scales is not None
        if exact.shape != self.shape:
            return False
        for rows in self.tiles(_CPU_TILE):
            groups = _groups(exact.widened(rows), self)
            codes = _packed(_codes(groups, self.scales[rows], self.levels), self.levels)
            # Another device may have decided a tie the other way.
            if (codes != self.weight[rows]).sum() > codes.numel() // _GRID:
                return False
        return True


def _converted(values: Tensor, dtype: torch.dtype, into: Tensor | None) -> Tensor:
    """Return `values` in `dtype`, with their layout in memory, since a transposing copy is many times slower."""
    if into is None:
        return values.to(dtype)
    place = into[: values.numel()]
    is_transposed = values.stride(1) > 1
    place = place.view(values.t().shape).t() if is_transposed else place.view_as(values)
    return place.copy_(values)


def dequantized(
    codes: Tensor, scales: Tensor, levels: Tensor | None, dtype: torch.dtype, into: Tensor | None = None
) -> Tensor:
    """Return the floats that some rows of codes stand for."""
    if torch.compiler.is_compiling():  # a model has few shapes of matrix, and kernels are faster with fixed ones
        torch._dynamo.mark_static(codes)
        torch._dynamo.mark_static(scales)
    sizes = _sizes(scales)
    if levels is None:
        values = _converted(codes, dtype, into)
        sizes = sizes / _INT8_MOST
    elif into is not None:  # a CPU is fastest with the small table
        halves = torch.cat([codes >> 4, codes & 15], 1).int().flatten()
        values = torch.index_select(levels.to(dtype), 0, halves, out=into[: len(halves)])
    else:  # a GPU moves half the bytes if it looks each whole byte up twice, once for each half of the row
        levels = levels.to(dtype)
        tables = torch.stack([levels[:, None].expand(16, 16), levels.expand(16, 16)]).flatten(1)
        index = codes.long() if codes.device.type == "mps" else codes.int()
        values = tables.expand(len(codes), 2, -1).gather(2, index[:, None].expand(-1, 2, -1))
    return values.view(*sizes.shape, -1).mul_(sizes[..., None].to(dtype)).flatten(1)


def _cpu_buffer(count: int, dtype: torch.dtype) -> Tensor:
    """Return this thread's room for a tile. A new tensor for each would leave the heap full of holes."""
    buffers = vars(_own_thread)
    key = f"{count} of {dtype}"
    if key not in buffers:
        with torch.inference_mode(False):
            buffers[key] = torch.empty(count, dtype=dtype, device="cpu")
    return buffers[key]


def _sizes(scales: Tensor) -> Tensor:
    if scales.is_floating_point():
        return scales.float()
    octaves = scales.float() / _SCALES_AN_OCTAVE + _LEAST_OCTAVE
    return torch.exp(octaves * math.log(2))  # for exp2, torch-xla would leave the device


def nf4_levels() -> Tensor:
    """Return 16 numbers from -1 to 1, with 0 among them, that normally distributed weights use about equally often."""

    def quantiles(count: int) -> Tensor:
        return torch.special.ndtri(torch.linspace(0.5, _NF4_LAST_QUANTILE, count + 1, device="cpu"))[1:]

    levels = torch.cat([-quantiles(7).flip(0), torch.zeros(1, device="cpu"), quantiles(8)])
    return levels / levels.max()


def _round_into(held: Matrix, exact: Matrix) -> None:
    """Fill in the codes and scales of `held`."""
    assert held.scales is not None
    tiles = exact.tiles(_CPU_TILE if exact.weight.is_cpu else _TILE)
    levels = None if held.levels is None else held.levels.to(exact.weight.device)
    if held.columns is not None:
        held.columns.copy_(_column_scales(exact, tiles))
    for rows in tiles:
        groups = _groups(exact.widened(rows), held)
        steps = (groups.abs().amax(2).log2() - _LEAST_OCTAVE) * _SCALES_AN_OCTAVE
        if not steps.max() < 254:
            raise Error("The model has weights that are NaN or huge, so they are damaged. Download it again.")
        # NF4's outermost levels are far apart, so it loses less by cutting a weight short than by a wider scale.
        steps = steps.ceil() if levels is None else steps.round()
        if levels is not None and held.columns is not None:
            steps = _best_steps(groups, steps, levels)
        scales = steps.clamp(min=0).to(torch.uint8)
        held.scales[rows] = scales
        held.weight[rows] = _packed(_codes(groups, scales, levels), levels)


def _column_scales(exact: Matrix, tiles: list[slice]) -> Tensor:
    """Return each column's mean size beside that of the others, with every row counting alike."""
    total = torch.zeros(exact.shape[1], device=exact.weight.device)
    for rows in tiles:
        sizes = exact.widened(rows).abs()
        total += sizes.norm(dim=1).clamp(min=1e-20).reciprocal() @ sizes
    return (total / total.mean().clamp(min=1e-20)).clamp(*_COLUMN_RANGE)


def _groups(rows: Tensor, held: Matrix) -> Tensor:
    """Return exact rows as (rows, groups, weights), divided by any scale of their columns."""
    assert held.scales is not None
    if held.columns is not None:
        rows = rows / held.columns.to(rows.device)
    return rows.contiguous().unflatten(1, (held.scales.shape[1], -1))


def _best_steps(groups: Tensor, steps: Tensor, levels: Tensor) -> Tensor:
    """Try a few scales for each group, and return those with the least squared error."""
    nearest = levels[_nearest_codes(levels).long()]
    errors = []
    for offset in _SEARCHED_STEPS:
        sizes = _sizes((steps + offset).clamp(min=0).to(torch.uint8))[..., None]
        rounded = _looked_up(nearest, groups / sizes)
        errors.append(rounded.mul_(sizes).sub_(groups).norm(dim=2))
    return steps + steps.new_tensor(_SEARCHED_STEPS)[torch.stack(errors, 2).argmin(2)]


def _codes(groups: Tensor, scales: Tensor, levels: Tensor | None) -> Tensor:
    """Round groups of weights to rows of int8 codes or, given `levels`, of the numbers of the nearest levels."""
    scaled = (groups / _sizes(scales)[..., None]).flatten(1)
    if levels is None:
        return scaled.mul_(_INT8_MOST).round_().clamp_(-_INT8_MOST, _INT8_MOST).to(torch.int8)
    return _looked_up(_nearest_codes(levels), scaled)


def _nearest_codes(levels: Tensor) -> Tensor:
    """Return the nearest level's number for each point of a grid from -1 to 1. A table is far faster than a search."""
    midpoints = (levels[:-1] + levels[1:]) / 2
    return torch.bucketize(torch.linspace(-1, 1, 2 * _GRID + 1, device=levels.device), midpoints).to(torch.uint8)


def _looked_up(table: Tensor, scaled: Tensor) -> Tensor:
    """Return the table's entry for the nearest point of that grid. It overwrites `scaled`."""
    places = scaled.clamp_(-1, 1).add_(1).mul_(_GRID).round_().int()
    return table.index_select(0, places.flatten()).view_as(places)


def _packed(codes: Tensor, levels: Tensor | None) -> Tensor:
    return codes if levels is None else two_to_a_byte(codes)


def two_to_a_byte(codes: Tensor) -> Tensor:
    """Pack rows of NF4 codes as a `Matrix` holds them."""
    high, low = codes.chunk(2, 1)
    return 16 * high + low

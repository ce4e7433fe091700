"""Products with a frozen `Matrix`, with a low-rank correction, in both passes."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fusing import fused, is_fusing
from .quantize import LONGEST_SUM, Matrix, compute_dtype, dequantized, without_autocast

_FP16_ROW_MOST = 64  # leaves a factor of 1,000 up to fp16's largest number, and of a million down to its smallest


class _Kept(NamedTuple):
    """A product's result from a block's first pass."""

    result: Tensor
    version: int
    """Which tells whether the model has since changed it in place."""


class _Mode(threading.local):
    """How this thread makes its products."""

    def __init__(self) -> None:
        self.in_range = False
        self.keeping: deque[_Kept] | None = None
        self.reusing: deque[_Kept] | None = None


_mode = _Mode()


@contextmanager
def _with_mode(name: str, value: object) -> Iterator[None]:
    before = getattr(_mode, name)
    setattr(_mode, name, value)
    try:
        yield
    finally:
        setattr(_mode, name, before)


@contextmanager
def guarded_from_overflow(tensor: Tensor) -> Iterator[None]:
    """Compute in fp32 on the device of `tensor`, but for frozen products, whose rows are scaled into fp16's range.

    Models that were trained in bf16 can have activations far beyond 65,504, which is the largest number in fp16.
    """
    with without_autocast(tensor), _with_mode("in_range", True):
        yield


def keeping_products() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts of a block's first pass and of its recomputing, which then repeats only what is cheap."""
    kept: deque[_Kept] = deque()
    return _with_mode("keeping", kept), _with_mode("reusing", kept)


def narrowed(x: Tensor) -> Tensor:
    """Return `x` in the type of the products. Layers that read one tensor, as q, k and v do, share one copy of it."""
    dtype = compute_dtype(x)
    if x.dtype == dtype or torch.compiler.is_compiling() or x.is_inference() or (x.is_leaf and x.requires_grad):
        return x.to(dtype)
    state = dtype, x._version, torch.is_grad_enabled()
    copied_in, copy = vars(x).get("_narrowed", (None, None))
    if copied_in != state:
        copy = x.to(dtype)
        vars(x)["_narrowed"] = state, copy
    return copy


def frozen_product(
    x: Tensor, matrix: Matrix, a: Tensor | None = None, b: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Return `x @ matrix.T + x @ a @ b + bias` for `x` of (N, inputs), in the current precision.

    `matrix` and `bias` get no gradient. The low-rank term is added in place in both passes, where autograd would make a
    second tensor of the result's size.
    """
    return _FrozenProduct.apply(x.to(compute_dtype(x)), matrix, a, b, bias, _mode.in_range)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Matrix, a: Tensor | None, b: Tensor | None, bias: Tensor | None, in_range: bool
    ) -> Tensor:
        ctx.matrix = matrix
        ctx.in_range = in_range
        with without_autocast(x):
            if a is not None and b is not None:
                a = a.to(x.dtype)
                b = b.to(x.dtype)
                low = x @ a
                ctx.save_for_backward(x, low, a, b)
            if _mode.reusing:
                kept = _mode.reusing.popleft()
                if kept.result._version == kept.version:
                    return kept.result
            y = _product(x, matrix, in_range, backward=False)
            if a is not None and b is not None:
                y.addmm_(low, b)
            if bias is not None:
                y.add_(bias)
        if _mode.keeping is not None:
            _mode.keeping.append(_Kept(y.detach(), y._version))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # a recomputed block gives them only once
        with without_autocast(gradient):
            of_x = _product(gradient, ctx.matrix, ctx.in_range, backward=True) if ctx.needs_input_grad[0] else None
            if not saved:
                return of_x, None, None, None, None, None
            x, low, a, b = saved
            of_low = gradient @ b.t()
            if of_x is not None:
                of_x.addmm_(of_low, a.t())
            return of_x, None, x.t() @ of_low, low.t() @ gradient, None, None


def _product(x: Tensor, matrix: Matrix, in_range: bool, backward: bool) -> Tensor:
    """Return `x @ matrix.T` or, for the backward pass, `x @ matrix`."""
    weight, scales, levels, columns = matrix
    if columns is not None and not backward:  # the activations are fewer numbers than the matrix
        x = x * columns.to(x.dtype)
    if in_range:
        largest = torch.linalg.vector_norm(x, math.inf, dim=1, keepdim=True).float()
        factors = (largest / _FP16_ROW_MOST).clamp(min=torch.finfo().tiny)
        x = (x / factors).half()
    is_widened_in_a_graph = weight.dtype != x.dtype and torch.compiler.is_compiling()
    multiply = _as_one_operator if is_widened_in_a_graph else widening_product
    y = multiply(x, weight, scales, levels, backward)
    if in_range:
        y = y * factors  # in fp32, since fp16 may not hold it
    return y.mul_(columns.to(y.dtype)) if columns is not None and backward else y


def widening_product(x: Tensor, weight: Tensor, scales: Tensor | None, levels: Tensor | None, backward: bool) -> Tensor:
    """Multiply by a matrix, a wide tile at a time."""
    matrix = Matrix(weight, scales, levels)
    if backward:
        return summed_over_tiles(x, matrix.wide_tiles(x.dtype))
    if scales is not None and len(x) == 1 and is_fusing():
        return fused(_one_row, x, weight, scales, levels, kind=weight.shape)
    return side_by_side(x, matrix.wide_tiles(x.dtype), len(weight))


# The compiler does not look into an operator, so it cannot keep the wide matrix for the backward pass.
_as_one_operator = torch.library.custom_op("gpt2nb::widening_product", widening_product, mutates_args=())


@_as_one_operator.register_fake
def _(x: Tensor, weight: Tensor, scales: Tensor | None, levels: Tensor | None, backward: bool) -> Tensor:
    outputs, inputs = Matrix(weight, scales, levels).shape
    return x.new_empty(x.shape[0], inputs if backward else outputs)


def _one_row(x: Tensor, codes: Tensor, scales: Tensor, levels: Tensor | None) -> Tensor:
    """Multiply one row by codes. Compiled, this is one kernel, which reads the codes and writes no wide matrix."""
    if torch.compiler.is_compiling():
        return (dequantized(codes, scales, levels, torch.float32) * x).sum(1).to(x.dtype)[None]
    return x @ dequantized(codes, scales, levels, x.dtype).t()


def side_by_side(x: Tensor, tiles: Iterable[tuple[slice, Tensor]], outputs: int) -> Tensor:
    """Return the product of `x` with the transpose of the matrix that the tiles make up."""
    is_lazy = not x.is_cpu and not x.is_cuda  # where writing into a part of a tensor would copy it all
    if is_lazy or torch.compiler.is_compiling():
        parts = [x @ tile.t() for _, tile in tiles]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    product = x.new_empty(len(x), outputs)
    for rows, tile in tiles:
        torch.mm(x, tile.t(), out=product[:, rows])
    return product


def summed_over_tiles(x: Tensor, tiles: Iterable[tuple[slice, Tensor]]) -> Tensor:
    """Return the product of `x` with the matrix that the tiles make up, in sums of a bounded length."""
    total = None
    for rows, tile in tiles:
        for left, right in zip(x[:, rows].split(LONGEST_SUM, 1), tile.split(LONGEST_SUM)):
            total = left @ right if total is None else total.addmm_(left, right)
    assert total is not None
    return total

"""The work in a training step, counted operator by operator in a few kinds."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..measure.tracker import tensors_in

# Words in the names of operators.
_TRANSCENDENTAL = ("gelu", "softmax", "tanh", "sigmoid", "silu", "exp", "erf", "elu", "log", "pool2d")
_RANDOM = ("bernoulli", "dropout", "normal", "uniform", "rand")
_LOOKUPS = ("embedding.", "index", "gather", "scatter")
_OVERWRITING = ("copy_.", "zero_.", "fill_.", "_foreach_zero_.")  # which do not read their first argument
_MATRIX_PRODUCTS = ("mm.", "addmm.", "addmm_.")

_THIN = 128  # a side up to which a product takes longer to read than to compute
_TENSOR_CORE = 8  # numbers, of which a row must have a multiple

# The shares of the bytes and of the operators that compiling leaves, as counted by benchmarks/t4.py.
_LEFT_UNDER_LORA = (0.45, 0.75)
_LEFT_IF_ALL_LEARNS = (0.85, 0.85)  # since the update is not compiled


class Cost(NamedTuple):
    """An amount of each kind of work."""

    products: float = 0
    """Floating-point operations in matrix products, convolutions and attention."""
    operands: float = 0
    """Bytes that those read and write. A CPU first copies them into the order that its kernel wants."""
    moved: float = 0
    """Bytes that other operators read or write."""
    fresh: float = 0
    """Bytes of new tensors, which cost page faults if the allocator returns freed memory to the system."""
    transcendental: float = 0
    """Numbers that go through a function such as exp."""
    serial: float = 0
    """Numbers that a CPU handles one at a time: random numbers, and those in the norms of a matrix's columns."""
    operators: float = 0
    fp32_products: float = 0
    """Those of `products` that are in fp32 whatever the step's precision, such as the optimizer's."""
    attention: float = 0
    """Those of the rest that are in fused attention, which 16 bits make no faster on a CPU."""
    thin: float = 0
    """Those of `operands` that are in thin products, such as LoRA's, which on a GPU wait for the memory alone."""
    misaligned: float = 0
    """Those of `products` that are in 16 bits, with rows that do not suit a GPU's tensor cores."""

    def compiled(self, under_lora: bool) -> "Cost":
        """Return about what is left of a step's work once torch.compile has fused it."""
        moved, operators = _LEFT_UNDER_LORA if under_lora else _LEFT_IF_ALL_LEARNS
        return self._replace(moved=moved * self.moved, operators=operators * self.operators)


def work_of(operator: Any, args: Any, kwargs: Any, result: Any) -> Iterator[tuple[str, int]]:
    """Yield an operator's work as pairs of a field of `Cost` and an amount. Each tensor gets a pair of its own."""
    name = operator.__name__
    if operator.is_view or "view" in name or "empty" in name:
        return
    yield "operators", 1
    inputs = tensors_in([*args, *(value for key, value in kwargs.items() if key != "out")])
    if name.startswith(_OVERWRITING):
        inputs = tensors_in(args[1:])
    outputs = tensors_in([result])
    changed = changed_in_place(operator, args, kwargs)
    fresh = [] if changed else outputs
    for tensor in fresh:
        yield "fresh", tensor.nbytes

    products = _products(operator, args, kwargs, result)
    if products:
        yield "products", products
        if inputs[0].dtype == torch.float32:
            yield "fp32_products", products
        elif "attention" in name:
            yield "attention", products
    touched = [*inputs, *changed, *fresh]
    if name.startswith(_LOOKUPS):  # which touch only some rows of their first argument
        touched = [*inputs[1:], *(inputs[1:][-1:] if changed else fresh)]
    for tensor in touched:
        yield "operands" if products else "moved", _bytes_in_memory(tensor)
    if name.startswith(_MATRIX_PRODUCTS):
        left, right = inputs[-2:]
        if min(*left.shape, right.shape[1]) <= _THIN:
            yield from (("thin", _bytes_in_memory(tensor)) for tensor in touched)
        elif left.itemsize == 2 and not all(map(_is_aligned, (left, right, outputs[0]))):
            yield "misaligned", products

    for tensor in outputs[:1]:
        if any(word in name for word in _TRANSCENDENTAL):
            yield "transcendental", tensor.numel()
        if any(word in name for word in _RANDOM) and "backward" not in name:
            yield "serial", tensor.numel()
    if name.startswith("linalg_vector_norm") and args[2:3] == ([-2],):
        yield "serial", args[0].numel()


def _bytes_in_memory(tensor: Tensor) -> int:
    """Return a tensor's bytes, without the repeats of an expanded one."""
    if tensor.layout != torch.strided:
        return tensor.nbytes
    return tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride)


def _is_aligned(matrix: Tensor) -> bool:
    """Return True if each row of a matrix, as it lies in memory, begins and ends where tensor cores want it."""
    along = 1 if matrix.stride(1) == 1 else 0
    edges = matrix.shape[along], matrix.stride(1 - along), matrix.storage_offset()
    return all(each % _TENSOR_CORE == 0 for each in edges)


def changed_in_place(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the arguments that an operator writes to."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args)) | kwargs
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


def _products(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Count an operator's floating-point operations as torch does, and add the operators that it has no count for."""
    from torch.utils.flop_counter import flop_registry

    name = operator.__name__
    is_backward = "backward" in name
    if operator.overloadpacket in flop_registry:
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        return int(flop_registry[operator.overloadpacket](*args, **kwargs, out_val=result))
    if name.startswith("addmm_."):
        _, left, right = args
        return 2 * left.numel() * right.shape[1]
    if name.startswith("mkldnn_rnn_layer"):
        inputs, input_weights, hidden_weights = args[:3]
        forward = 2 * inputs.shape[:2].numel() * (input_weights.numel() + hidden_weights.numel())
        return 2 * forward if is_backward else forward
    if "attention_for_cpu" in name:
        queries, keys = args[1:3] if is_backward else args[:2]
        one_product = 2 * queries.numel() * keys.shape[-2]
        return 5 * one_product if is_backward else 2 * one_product
    return 0

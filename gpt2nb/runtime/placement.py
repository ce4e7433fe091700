"""Putting nested data and modules on a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import Error

M = TypeVar("M", bound=nn.Module)


def move(obj: object, device: torch.device) -> Any:
    """`obj` with its tensors and modules on `device`. Containers are copied; modules move in place and stay tied."""
    moved: dict[int, tuple[Tensor, Tensor]] = {}  # holds each original too, so that its id is not reused

    def once(original: Tensor, result: Tensor) -> Tensor:
        return moved.setdefault(id(original), (original, result))[1]

    def visit(item: object) -> object:
        if isinstance(item, Tensor):
            return once(item, item.to(device))
        if not isinstance(item, nn.Module):
            return _rebuilt(item, visit)
        tables: list[dict[str, Any]] = [table for part in item.modules() for table in (part._parameters, part._buffers)]
        before = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
        item.to(device)  # to XLA, this makes a separate copy for each use of a shared weight
        for table, name, original in before:
            table[name] = once(original, table[name])
        return item

    return visit(obj)


def copy_on_cpu(module: M) -> M:
    """A deep copy that never has a second set of weights on the device."""
    memo: dict[int, Tensor] = {id(each): each.detach().to("cpu", copy=True) for each in module.buffers()}
    for each in module.parameters():
        memo[id(each)] = nn.Parameter(each.detach().to("cpu", copy=True), each.requires_grad)
    for part in module.modules():
        for each in vars(part).values():
            if isinstance(each, Tensor) and not each.is_leaf:  # such as weight norm's result, which deepcopy refuses
                memo[id(each)] = each.detach().to("cpu", copy=True)
    return copy.deepcopy(module, memo)


def as_tensors(data: object, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """`data` with its numbers, lists of numbers and arrays as tensors on `device`."""
    if isinstance(data, str | bytes):
        raise Error("A string cannot become a tensor. Turn it into ids first, with model.tokenizer.encode(text).")

    def visit(item: object) -> object:
        if isinstance(item, nn.Module):
            return move(item, device)
        if isinstance(item, Tensor):
            return item.to(device, dtype)
        if _shape_of_numbers(item) is None:
            return _rebuilt(item, visit)
        tensor = torch.from_numpy(np.array(item))
        # Python's and NumPy's floats are 64-bit, which models, TPUs and MPS do not want.
        return tensor.to(device, dtype or (torch.get_default_dtype() if tensor.dtype == torch.float64 else None))

    return visit(data)


def _shape_of_numbers(item: Any) -> tuple[int, ...] | None:
    """The shape of a number or a rectangular nest of them, else None."""
    if isinstance(item, np.ndarray | np.generic):
        return item.shape if item.dtype.kind in "biufc" else None
    if isinstance(item, Number):
        return ()
    if type(item) not in (list, tuple, range):
        return None
    inner = {_shape_of_numbers(each) for each in item} or {()}
    shape = inner.pop()
    return None if inner or shape is None else (len(item), *shape)


def _rebuilt(item: Any, visit: Callable[[object], Any]) -> object:
    """A container of the same type with `visit` applied to its contents. Anything else comes back as it is."""
    if isinstance(item, MutableMapping):
        twin = copy.copy(item)
        for key in item:
            twin[key] = visit(item[key])
        return twin
    if isinstance(item, Mapping):
        return {key: visit(value) for key, value in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(visit, item))
    if isinstance(item, list | tuple):
        return type(item)(map(visit, item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, visit(getattr(item, field.name)))  # frozen ones too
        return record
    return item

"""Putting nested data and modules on a device."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import Error

M = TypeVar("M", bound=nn.Module)


def move(obj: object, device: torch.device) -> Any:
    """Put the tensors and modules in `obj` on `device`. Containers are copied; modules move in place and stay tied.

    A layer that is marked `stays_on_host` keeps its weight where it is.
    """
    moved: dict[int, tuple[Tensor, Tensor]] = {}  # holds each original too, so that its id is not reused

    def once(original: Tensor, result: Tensor) -> Tensor:
        """Return what `original` became when it was first seen, so that a shared tensor stays shared."""
        _, first_result = moved.setdefault(id(original), (original, result))
        return first_result

    def visit(item: object) -> object:
        if isinstance(item, Tensor):
            return once(item, item.to(device))
        if not isinstance(item, nn.Module):
            return _rebuilt(item, visit)
        staying = {part: part.weight for part in item.modules() if getattr(part, "stays_on_host", False)}
        for part in staying:
            part._parameters["weight"] = None
        tables: list[dict[str, Any]] = [table for part in item.modules() for table in (part._parameters, part._buffers)]
        before = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
        item.to(device)  # to XLA, this makes a separate copy for each use of a shared weight
        for table, name, original in before:
            table[name] = once(original, table[name])
        for part, weight in staying.items():
            part.weight = weight
        return item

    return visit(obj)


def copy_on_cpu(module: M, shared: Iterable[Tensor] = ()) -> M:
    """Return a deep copy of `module` on the CPU, without ever making a second set of weights on the device.

    The `shared` parameters keep their memory, if that is on the CPU.
    """
    uncopied = {id(each) for each in shared}
    memo: dict[int, Tensor] = {id(each): each.detach().to("cpu", copy=True) for each in module.buffers()}
    for weight in module.parameters():
        memo[id(weight)] = nn.Parameter(
            weight.detach().to("cpu", copy=id(weight) not in uncopied), weight.requires_grad
        )
    for part in module.modules():
        for attribute in vars(part).values():
            if (
                isinstance(attribute, Tensor) and not attribute.is_leaf
            ):  # such as weight norm's result, which deepcopy refuses
                memo[id(attribute)] = attribute.detach().to("cpu", copy=True)
    return copy.deepcopy(module, memo)


def as_tensors(data: object, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Turn the numbers, lists of numbers and arrays in `data` into tensors on `device`."""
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
        if dtype is None and tensor.dtype == torch.float64:  # as Python's floats are, but not a model's or a TPU's
            return tensor.to(device, torch.get_default_dtype())
        return tensor.to(device, dtype)

    return visit(data)


def _shape_of_numbers(item: Any) -> tuple[int, ...] | None:
    """Return the shape of a number or of a rectangular nest of numbers, and None for anything else."""
    if isinstance(item, np.ndarray | np.generic):
        return item.shape if item.dtype.kind in "biufc" else None  # bool, int, unsigned, float, complex
    if isinstance(item, Number):
        return ()
    if type(item) not in (list, tuple, range):
        return None
    shapes = {_shape_of_numbers(each) for each in item}
    if len(shapes) > 1:
        return None
    inner = shapes.pop() if shapes else ()
    return None if inner is None else (len(item), *inner)


def _rebuilt(item: Any, visit: Callable[[object], Any]) -> object:
    """Copy a container, with `visit` applied to its contents. Anything else comes back as it is."""
    if isinstance(item, MutableMapping):
        mapping = copy.copy(item)
        for key in item:
            mapping[key] = visit(item[key])
        return mapping
    if isinstance(item, Mapping):
        return {key: visit(value) for key, value in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_fields"):  # a named tuple
        return type(item)(*map(visit, item))
    if isinstance(item, list | tuple):
        return type(item)(map(visit, item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, visit(getattr(item, field.name)))  # frozen ones too
        return record
    return item

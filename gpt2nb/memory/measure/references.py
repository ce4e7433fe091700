"""Following Python's references from a value to the tensors that it keeps alive, without running the user's code."""

import gc
import inspect
import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ...display import shortened
from .allocations import Allocation
from .graphs import saved_tensors
from .lines import ipython

UNKNOWN_KEY = "[…]"
"""A path's step into a dictionary by a key that is no string or integer."""

_LONGEST_KEY = 30  # characters
_NOT_FOLLOWED = {"IPython", "ipykernel", "comm", "logging"}  # their objects lead to the kernel, and so to everything
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")

DIRECTLY, AS_OPTIMIZED, IN_A_GRAPH = range(3)
"""The ways in which a value can hold a tensor, the plainest first."""


class Reference(NamedTuple):
    """An object, and how the search came to it."""

    value: Any
    path: str
    way: int
    depth: int


class Search:
    """Goes through all that a value refers to, each object once and by its shortest path.

    It ends after `most` objects. With `graphs` it also reads what autograd has saved.
    """

    def __init__(self, value: object, name: str, graphs: bool, most: int | None = None) -> None:
        self.referents: dict[int, list[int]] = {}
        """The ids of what each object refers to, by its own id."""
        self._start = Reference(value, name, DIRECTLY, 0)
        self._graphs = graphs
        self._most = most

    def __iter__(self) -> Iterator[Reference]:
        seen = {id(self._start.value): self._start.value}  # it keeps them alive, so that no id is used twice
        queue = deque([self._start])
        while queue:
            value, path, way, depth = queue.popleft()
            yield Reference(value, path, way, depth)
            if issubclass(type(value), torch.optim.Optimizer):
                way = max(way, AS_OPTIMIZED)
            if _is_node(value):
                way = IN_A_GRAPH
            referents = self.referents[id(value)] = []
            for step, child in self._children(value, len(seen)):
                if not _is_node(value):  # which shows its saved result as referring back to it, though that does not
                    referents.append(id(child))
                if id(child) not in seen:
                    seen[id(child)] = child
                    queue.append(Reference(child, path if way == IN_A_GRAPH else path + step, way, depth + 1))

    def _children(self, value: object, seen: int) -> Iterator[tuple[str, object]]:
        is_node = _is_node(value)
        if is_node and not self._graphs:
            return
        room = None if self._most is None else max(0, self._most - seen)
        for step, child in islice(_children_of_node(value) if is_node else _children(value), room):
            if _may_hold_tensors(child):
                yield step, child


def variables_of(frame: FrameType) -> dict[str, object]:
    """Return the variables that a frame's code can name, without built-in ones such as `__loader__` and `Out`."""
    shell = ipython()
    hidden = shell.user_ns_hidden if shell else {}
    variables = (shell.user_ns if shell else frame.f_globals) | locals_of(frame)
    variables = {name: value for name, value in variables.items() if not re.fullmatch(r"__\w+__", name)}
    return {name: value for name, value in variables.items() if name not in hidden or hidden[name] is not value}


def locals_of(frame: FrameType) -> dict[str, object]:
    """Return a function's local variables. A cell or a module has none."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    variables = frame.f_locals
    copied = dict(variables)
    if isinstance(variables, dict):  # before Python 3.13 the frame keeps this copy, which would hold every tensor
        variables.clear()
    return copied


def _is_node(value: object) -> bool:
    return hasattr(type(value), "next_functions") and issubclass(type(value), Node)


def _may_hold_tensors(value: object) -> bool:
    if type(value) in (dict, OrderedDict, set):  # of which each module has a dozen empty ones
        return bool(value)
    return gc.is_tracked(value) or issubclass(type(value), Tensor | np.ndarray | dict | tuple) or _is_node(value)


def _children_of_node(node: Any) -> Iterator[tuple[str, object]]:
    for tensor in saved_tensors(node):
        yield "", tensor
    for earlier, _ in node.next_functions:
        yield "", earlier
    yield "", getattr(node, "variable", None)  # the weight, at the end of a graph
    yield "", getattr(node, "__dict__", None)


def _children(value: Any) -> Iterator[tuple[str, object]]:
    """Yield what an object refers to, each with the Python that leads there. It runs none of the user's code."""
    kind = type(value)
    if issubclass(kind, type | ModuleType) or str(kind.__module__).partition(".")[0] in _NOT_FOLLOWED:
        return
    if kind is Allocation:  # of which a profile has thousands, and none holds a tensor
        return
    if issubclass(kind, Tensor):
        yield ".grad_fn", value.grad_fn
        yield ".grad", value.grad if value.is_leaf or value.retains_grad else None
    elif issubclass(kind, dict):
        if "__builtins__" in dict.keys(value):  # a module's globals, whose variables are roots or a library's own
            return
        for key, child in list(dict.items(value)):
            if _may_hold_tensors(child):
                yield f"[{shortened(repr(key), _LONGEST_KEY)}]" if type(key) in (str, int) else UNKNOWN_KEY, child
            yield "", key
    elif kind in (list, tuple, deque):
        yield from (
            (f"[{index}]" if _may_hold_tensors(child) else "", child) for index, child in enumerate(tuple(value))
        )
    elif issubclass(kind, np.ndarray):
        yield "", value.base
    elif kind is FrameType:
        yield from ((f", in {value.f_code.co_name}: {name}", child) for name, child in locals_of(value).items())
    elif kind is FunctionType:
        yield from (("", each) for each in (value.__closure__, value.__defaults__, value.__kwdefaults__))
    else:
        yield from _attributes(value)
        yield from (("", child) for child in gc.get_referents(value))


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return
    if issubclass(type(value), nn.Module):
        for name in _MODULE_DICTS:
            attributes |= attributes.pop(name, {})
    for name, child in attributes.items():
        yield f"[{name}]" if str(name).isdigit() else f".{name}", child

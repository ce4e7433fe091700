"""Who holds it? Finding the tensors that are alive, by following references from the names that the user can type."""

import gc
import inspect
import re
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...display import Card, Shown, shortened, size
from ...errors import stoppable
from ...runtime.backends import LAZY_DEVICE_TYPES
from .graphs import saved_tensors
from .lines import ipython

_TRACEBACK = "the last traceback"
_MOST_SHOWN = 12
_LONGEST_KEY = 30  # characters
_NOT_FOLLOWED = {"IPython", "ipykernel", "comm", "logging"}  # their objects lead to the kernel, and so to everything
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")

# The ways in which a name can hold a tensor. A tensor is listed under the name that holds it in the first of these.
_AS_VARIABLE, _AS_OPTIMIZED, _IN_A_GRAPH, _AS_OUTPUT, _IN_TRACEBACK = range(5)


@dataclass(frozen=True)
class Holder:
    """A name, and the tensors that it keeps alive."""

    name: str
    bytes: int
    largest: str
    """The way to the largest of them, such as "history['val'][3]"."""
    statement: str
    """What to run to free them. It also drops any other names that hold the same tensors."""


class Held(Shown, list[Holder]):
    """A list of `Holder`s, largest first."""

    def _card(self) -> Card:
        rows = []
        for holder in self[:_MOST_SHOWN]:
            largest = holder.largest.removeprefix(f"{_TRACEBACK}, in ")
            way = "" if largest == holder.name else f", the largest in {largest}"
            rows.append((holder.name, f"{size(holder.bytes)}{way}\nto free it: {holder.statement}"))
        rest = self[_MOST_SHOWN:]
        notes = [f"{len(rest):,} more hold {size(sum(each.bytes for each in rest))}."] if rest else []
        return Card(f"Tensors that a name holds: {size(sum(each.bytes for each in self))}", rows, notes)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # or IPython would print it as a list


class _Root(NamedTuple):
    name: str
    value: object
    way: int
    statement: str = ""
    """What lets go of the value, if `del` does not."""


class _Hold(NamedTuple):
    """How one name holds one storage. The least is the name that the storage is listed under."""

    way: int
    depth: int
    root: str
    path: str
    bytes: int
    statement: str


def held() -> Held:
    """List the tensors that are alive, by the variable, the cell's output or the traceback that holds them."""
    holds: dict[object, list[_Hold]] = defaultdict(list)
    with stoppable(), _disable_current_modes(), _ReadOnly():
        for root in _roots(sys._getframe(1)):
            for storage, hold in _search(root).items():
                holds[storage].append(hold)

    by_name: dict[str, list[list[_Hold]]] = defaultdict(list)
    for of_storage in holds.values():
        by_name[min(of_storage).root].append(of_storage)
    holders = [_holder(name, storages) for name, storages in by_name.items()]
    return Held(sorted(holders, key=lambda each: -each.bytes))


def variables_of(frame: FrameType) -> dict[str, object]:
    """Return the variables that a frame's code can name, without built-in ones such as `__loader__` and `Out`."""
    shell = ipython()
    hidden = shell.user_ns_hidden if shell else {}
    variables = (shell.user_ns if shell else frame.f_globals) | _locals_of(frame)
    variables = {name: value for name, value in variables.items() if not re.fullmatch(r"__\w+__", name)}
    return {name: value for name, value in variables.items() if name not in hidden or hidden[name] is not value}


def clear_traceback() -> None:
    """Drop the local variables of the functions in the last traceback, and so free the tensors that they hold."""
    for frame in _failed_frames():
        try:
            frame.clear()
        except RuntimeError:  # it is still running
            continue
        _locals_of(frame)  # which empties any copy of them that the frame has kept
    gc.collect()


def _holder(name: str, storages: Sequence[Sequence[_Hold]]) -> Holder:
    own = [min(holds) for holds in storages]
    every = sorted(hold for holds in storages for hold in holds)
    variables = dict.fromkeys(hold.root for hold in every if not hold.statement)
    statements = [f"del {', '.join(variables)}"] if variables else []
    statements += dict.fromkeys(hold.statement for hold in every if hold.statement)
    largest = max(own, key=lambda hold: hold.bytes)
    return Holder(name, sum(hold.bytes for hold in own), largest.path, "\n".join(statements))


# Where the search starts


def _roots(caller: FrameType) -> Iterator[_Root]:
    """Yield the caller's variables, a notebook's outputs, and the frames of the last traceback."""
    for name, value in variables_of(caller).items():
        yield _Root(name, value, _AS_VARIABLE)
    shell = ipython()
    if shell:
        yield from _outputs(shell)
    for frame in _failed_frames():
        yield _Root(_TRACEBACK, frame, _IN_TRACEBACK, "gpt2nb.clear_traceback()")


def _outputs(shell: Any) -> Iterable[_Root]:
    """Return each value that a cell has shown. IPython has several names for one, and `%xdel` drops them all."""
    roots: dict[int, _Root] = {}
    for number, value in shell.user_ns.get("_oh", {}).items():
        roots.setdefault(id(value), _Root(f"Out[{number}]", value, _AS_OUTPUT, f"%xdel _{number}"))
    for name, value in shell.user_ns_hidden.items():
        if re.fullmatch(r"_\d+|_{1,3}", name) and shell.user_ns.get(name) is value:
            roots.setdefault(id(value), _Root(name, value, _AS_OUTPUT, f"%xdel {name}"))
    return roots.values()


def _failed_frames() -> list[FrameType]:
    """List the frames of the last exception that nothing caught, and of those that led to it."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    errors = [getattr(sys, "last_value", None)]
    for error in errors:
        if error is not None:
            frames += [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            errors += [each for each in (error.__cause__, error.__context__) if each not in errors]
    return list(dict.fromkeys(frames))


def _locals_of(frame: FrameType) -> dict[str, object]:
    """Return a function's local variables. A cell or a module has none."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    variables = frame.f_locals
    copied = dict(variables)
    if isinstance(variables, dict):  # before Python 3.13 the frame keeps this copy, which would hold every tensor
        variables.clear()
    return copied


# The search


class _ReadOnly(TorchDispatchMode):
    """Refuses all computing, as reading what `checkpoint` has saved would run a forward pass."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.namespace != "prim":
            raise RuntimeError(f"{func} would compute")
        return func(*args, **(kwargs or {}))


def _search(root: _Root) -> dict[object, _Hold]:
    """Find the storages that a root holds, each by its shortest path."""
    found: dict[object, _Hold] = {}
    seen = {id(root.value): root.value}  # it keeps them alive, as torch makes a new object for each saved tensor
    queue = deque([(root.value, root.name, root.way, 0)])
    while queue:
        value, path, way, depth = queue.popleft()
        if issubclass(type(value), Tensor):
            for storage, count in _storages_of(value):
                hold = _Hold(way, depth, root.name, path, count, root.statement)
                found[storage] = min(hold, found.get(storage, hold))
        if issubclass(type(value), torch.optim.Optimizer):
            way = max(way, _AS_OPTIMIZED)
        is_node = _is_node(value)
        if is_node:
            way = max(way, _IN_A_GRAPH)
        for step, child in _children_of_node(value) if is_node else _children(value):
            if id(child) not in seen and _may_hold_tensors(child):
                seen[id(child)] = child
                queue.append((child, path if way == _IN_A_GRAPH else path + step, way, depth + 1))
    return found


def _storages_of(tensor: Any) -> Iterator[tuple[object, int]]:
    """Yield a key and the bytes of the memory behind a tensor."""
    if tensor.device.type in LAZY_DEVICE_TYPES:  # whose storage may not exist yet, and must not be asked for
        yield id(tensor), tensor.nbytes
    elif tensor.layout == torch.sparse_coo:
        yield from _storages_of(tensor._indices())
        yield from _storages_of(tensor._values())
    elif tensor.layout == torch.strided and torch._C._has_storage(tensor):
        storage = tensor.untyped_storage()
        if storage.device.type != "meta" and storage.nbytes():
            yield (storage.device, storage.data_ptr()), storage.nbytes()


def _is_node(value: object) -> bool:
    return hasattr(type(value), "next_functions") and issubclass(type(value), Node)


def _may_hold_tensors(value: object) -> bool:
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
    if issubclass(kind, Tensor):
        yield ".grad_fn", value.grad_fn
        yield ".grad", value.grad if value.is_leaf or value.retains_grad else None
    elif issubclass(kind, dict):
        if "__builtins__" in dict.keys(value):  # a module's globals, whose variables are roots or a library's own
            return
        for key, child in list(dict.items(value)):
            if _may_hold_tensors(child):
                yield f"[{shortened(repr(key), _LONGEST_KEY) if type(key) in (str, int) else '…'}]", child
            yield "", key
    elif kind in (list, tuple, deque):
        yield from ((f"[{index}]", child) for index, child in enumerate(value) if _may_hold_tensors(child))
    elif issubclass(kind, np.ndarray):
        yield "", value.base
    elif kind is FrameType:
        yield from ((f", in {value.f_code.co_name}: {name}", child) for name, child in _locals_of(value).items())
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

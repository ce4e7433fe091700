"""Who holds it? Finding the tensors that are alive, by following references from the names that the user can type."""

import gc
import graphlib
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...display import Card, Shown, size
from ...errors import stoppable
from ...runtime.backends import LAZY_DEVICE_TYPES
from .cuda import CudaMemory
from .lines import ipython
from .references import DIRECTLY, IN_A_GRAPH, Search, locals_of, variables_of
from .storages import dense_parts

_TRACEBACK = "the last traceback"
_GARBAGE = "garbage, not yet collected"
_COLLECT = "import gc; gc.collect()"
_MOST_SHOWN = 12

# More ways of holding a tensor. A tensor is listed under the name that holds it in the earliest way.
_AS_OUTPUT, _IN_TRACEBACK, _AS_GARBAGE = range(IN_A_GRAPH + 1, IN_A_GRAPH + 4)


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

    unexplained: int = 0
    """The bytes of live tensors that no name leads to, such as those in a library's cache."""
    _cuda: CudaMemory | None = None

    def _card(self) -> Card:
        rows = []
        for holder in self[:_MOST_SHOWN]:
            largest = holder.largest.removeprefix(f"{_TRACEBACK}, in ")
            way = "" if largest == holder.name or holder.name == _GARBAGE else f", the largest in {largest}"
            rows.append((holder.name, f"{size(holder.bytes)}{way}\nto free it: {holder.statement}"))
        rest = self[_MOST_SHOWN:]
        notes = [f"{len(rest):,} more hold {size(sum(each.bytes for each in rest))}."] if rest else []
        if self.unexplained:
            notes.append(f"No name explains {size(self.unexplained)} more. A library or a class holds that.")
        else:
            notes.append("No other tensors are alive.")
        if self._cuda:
            notes.append(self._cuda.note())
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
    in_a_cycle: bool
    """Whether the name leads to objects that refer to each other, which only the garbage collector frees."""


def held() -> Held:
    """List the tensors that are alive, by the variable, output, traceback or garbage that holds them."""
    holds: dict[object, list[_Hold]] = defaultdict(list)
    with stoppable(), _disable_current_modes(), torch._C.DisableTorchFunction(), _ReadOnly():
        for root in list(_roots(sys._getframe(1))):
            for storage, hold in _search(root).items():
                holds[storage].append(hold)
        everything = _search(_Root("", _all_tensors(), DIRECTLY))

    by_name: dict[str, list[list[_Hold]]] = defaultdict(list)
    for of_storage in holds.values():
        by_name[min(of_storage).root].append(of_storage)
    holders = [_holder(name, storages) for name, storages in by_name.items()]
    found = Held(sorted(holders, key=lambda each: -each.bytes))
    found.unexplained = sum(hold.bytes for storage, hold in everything.items() if storage not in holds)
    found._cuda = CudaMemory.now()
    return found


def clear_traceback() -> None:
    """Drop the local variables of the functions in the last traceback, and so free the tensors that they hold."""
    for frame in _failed_frames():
        try:
            frame.clear()
        except RuntimeError:  # it is still running
            continue
        locals_of(frame)  # which empties any copy of them that the frame has kept
    gc.collect()


def _holder(name: str, storages: Sequence[Sequence[_Hold]]) -> Holder:
    own = [min(holds) for holds in storages]
    every = sorted(hold for holds in storages for hold in holds)
    variables = dict.fromkeys(hold.root for hold in every if not hold.statement)
    statements = [f"del {', '.join(variables)}"] if variables else []
    statements += dict.fromkeys(hold.statement for hold in every if hold.statement)
    if any(hold.in_a_cycle for hold in every) and _COLLECT not in statements:
        statements.append(_COLLECT)
    largest = max(own, key=lambda hold: hold.bytes)
    return Holder(name, sum(hold.bytes for hold in own), largest.path, "\n".join(statements))


# Where the search starts


def _roots(caller: FrameType) -> Iterator[_Root]:
    """Yield the caller's variables, a notebook's outputs, the frames of the last traceback, and the garbage."""
    yield _Root(_GARBAGE, _garbage(), _AS_GARBAGE, _COLLECT)
    for name, value in variables_of(caller).items():
        yield _Root(name, value, DIRECTLY)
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


def _garbage() -> list[object]:
    """List the objects that only wait for the garbage collector, and leave them waiting."""
    flags = gc.get_debug()
    earlier = len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
    finally:
        gc.set_debug(flags)
    found = gc.garbage[earlier:]
    del gc.garbage[earlier:]
    return found


def _all_tensors() -> list[object]:
    objects = gc.get_objects()  # perhaps a million, so their types are sifted first
    kinds = {kind for kind in set(map(type, objects)) if Tensor in kind.__mro__}
    return [each for each in objects if type(each) in kinds]


# The search


class _ReadOnly(TorchDispatchMode):
    """Refuses all computing, as reading what `checkpoint` has saved would run a forward pass."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.namespace != "prim":
            raise RuntimeError(f"{func} would compute")
        return func(*args, **(kwargs or {}))


def _search(root: _Root) -> dict[object, _Hold]:
    """Find the storages that a root holds, each by its shortest path."""
    search = Search(root.value, root.name, graphs=True)
    tensors = [each for each in search if issubclass(type(each.value), Tensor)]
    in_a_cycle = bool(tensors) and not root.statement and _has_cycle(search.referents)
    found: dict[object, _Hold] = {}
    for tensor, path, way, depth in tensors:
        for storage, count in _storages_of(tensor):
            hold = _Hold(max(way, root.way), depth, root.name, path, count, root.statement, in_a_cycle)
            found[storage] = min(hold, found.get(storage, hold))
    return found


def _has_cycle(referents: dict[int, list[int]]) -> bool:
    try:
        graphlib.TopologicalSorter(referents).prepare()
    except graphlib.CycleError:
        return True
    return False


def _storages_of(tensor: Tensor) -> Iterator[tuple[object, int]]:
    """Yield a key and the bytes of the memory behind a tensor."""
    if tensor.device.type in LAZY_DEVICE_TYPES:  # whose storage may not exist yet, and must not be asked for
        yield id(tensor), tensor.nbytes
        return
    for dense in dense_parts(tensor):
        if dense.layout == torch.strided and torch._C._has_storage(dense):
            storage = dense.untyped_storage()
            with suppress(RuntimeError):  # a wrapper, such as torch.compile leaves behind, has no memory of its own
                if storage.device.type != "meta" and storage.nbytes():
                    yield (storage.device, storage.data_ptr()), storage.nbytes()

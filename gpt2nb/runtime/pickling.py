"""Sending functions and their data to another process: code by cloudpickle, tensors in a file beside it."""

import inspect
import io
import linecache
import marshal
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..errors import Error
from ..tensorfile import DTYPES, TensorFile, tensor_content

_loading = threading.Lock()  # replicas that are threads would rebuild the same classes at once


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], known: Sequence[type] = ()) -> None:
        super().__init__(file)
        self.tensors: dict[str, Tensor] = {}
        self.classes: list[type] = []
        self.sources: dict[str, list[str]] = {}
        self._known = {each: index for index, each in enumerate(known)}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, nn.Module) and is_parametrized(obj):  # torch refuses it, as plain pickle lacks its class
            return object.__new__, (type(obj),), vars(obj)
        if not isinstance(obj, CodeType):
            return super().reducer_override(obj)
        # A cell's text exists only in this process. With it and the code's own file name, tracebacks show the lines.
        self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
        return marshal.loads, (marshal.dumps(obj),)

    def persistent_id(self, obj: Any) -> tuple[object, ...] | None:
        if isinstance(obj, type):
            if obj in self._known:
                return "class", self._known[obj]
            if (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__) and obj not in self.classes:
                self.classes.append(obj)
        elif type(obj) in (Tensor, nn.Parameter) and obj.layout == torch.strided and obj.dtype in DTYPES:
            if obj.is_meta:
                return None
            self.tensors[str(id(obj))] = obj
            return "tensor", str(id(obj)), type(obj) is nn.Parameter, obj.requires_grad, obj.__dict__
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], tensors: Mapping[str, Tensor], known: Sequence[type] = ()) -> None:
        super().__init__(file)
        self._stored, self._known = tensors, known
        self._loaded: dict[str, Tensor] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == "class":
            return self._known[reference[1]]
        _, key, is_parameter, requires_grad, attributes = reference
        if key not in self._loaded:
            tensor = self._stored[key]
            tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
            tensor.__dict__.update(attributes)
            self._loaded[key] = tensor
        return self._loaded[key]


def dump(parts: Mapping[str, object], path: Path, known: Sequence[type] = ()) -> list[type]:
    """Store `parts`, whose keys say what each is in an error. Returns the classes that went by value.

    An answer should name those as `known`, on both sides. Sent back by value, they would overwrite the methods of
    the caller's own classes with copies that no longer see the notebook's variables.
    """
    with path.open("wb") as file:
        pickler = _Pickler(file, known)
        try:
            pickler.dump(list(parts.values()))
        except OSError:
            raise
        except Exception as error:
            raise Error(
                f"{_culprit(parts) or 'Something'} cannot be pickled ({error}), so it cannot cross between processes. "
                "Make it inside the function that needs it, or pass workers=0 to run in this process."
            ) from error
        classes = list(pickler.classes)
        pickler.dump((classes, pickler.sources))
    with path.with_suffix(".safetensors").open("wb") as file:
        file.writelines(tensor_content(pickler.tensors))
    return classes


def load(path: Path, known: Sequence[type] = ()) -> tuple[list[Any], list[type]]:
    """The values that `dump` stored, with tensors on the CPU, and the classes that came by value."""
    with _loading, path.open("rb") as file:
        unpickler = _Unpickler(file, TensorFile(path.with_suffix(".safetensors")), known)
        values, (classes, sources) = unpickler.load(), unpickler.load()
    for name, lines in sources.items():
        linecache.cache.setdefault(name, (0, None, lines, name))
    return values, classes


def to_bytes(obj: object) -> bytes:
    """A small object as one message, with its tensors on the CPU."""
    return pickle.dumps(_pickled(obj))


def from_bytes(message: bytes) -> Any:
    code, tensors = pickle.loads(message)
    with _loading:
        return _Unpickler(io.BytesIO(code), tensors).load()


def copied(obj: object) -> Any:
    """Copy `obj` as for a worker, with the variables that its functions read. Classes stay the same objects."""
    survey = _Pickler(io.BytesIO())
    survey.dump(obj)
    code, tensors = _pickled(obj, survey.classes)
    return _Unpickler(io.BytesIO(code), tensors, survey.classes).load()


def _pickled(obj: object, known: Sequence[type] = ()) -> tuple[bytes, dict[str, Tensor]]:
    """Pickle `obj` in memory. Return the pickle, and CPU copies of the tensors that it refers to."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, known)
    pickler.dump(obj)
    return buffer.getvalue(), {key: tensor.detach().to("cpu", copy=True) for key, tensor in pickler.tensors.items()}


def _culprit(parts: Mapping[str, object]) -> str | None:
    """Follow the failure down to the innermost object that causes it."""
    seen: set[int] = set()
    trail: list[str] = []
    candidates = iter(parts.items())
    while found := next(((name, obj) for name, obj in candidates if id(obj) not in seen and _fails(obj)), None):
        seen.add(id(found[1]))
        trail.append(found[0])
        candidates = _contents(found[1])
    return "".join(trail).replace("._modules", "") or None


def _fails(obj: object) -> bool:
    try:
        _Pickler(io.BytesIO()).dump(obj)
    except Exception:
        return True
    return False


def _contents(obj: object) -> Iterator[tuple[str, object]]:
    if inspect.isfunction(obj):
        used = inspect.getclosurevars(obj)
        yield from ((f" -> its variable {name}", value) for name, value in {**used.globals, **used.nonlocals}.items())
    elif isinstance(obj, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    else:
        yield from ((f".{name}", value) for name, value in getattr(obj, "__dict__", {}).items())

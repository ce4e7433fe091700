"""Sending functions and their data to another process: code by cloudpickle, tensors in a file beside it."""

import inspect
import io
import linecache
import marshal
import pickle
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..display import MiB
from ..errors import Error
from ..tensorfile import DTYPES, TensorFile, tensor_content

_loading = threading.Lock()  # replicas that are threads would rebuild the same classes at once


class _Pickler(cloudpickle.Pickler):
    """Sets tensors aside, and notes the source of functions and the classes that go by value.

    A class in `known` goes as its index there, since the other side has it already.
    """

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
        """Return a reference to write in the place of `obj`, or None to pickle it as usual."""
        if isinstance(obj, type):
            if obj in self._known:
                return "class", self._known[obj]
            by_value = obj.__module__ == "__main__" or "<locals>" in obj.__qualname__
            if by_value and obj not in self.classes:
                self.classes.append(obj)
        elif type(obj) in (Tensor, nn.Parameter) and _fits_safetensors(obj):
            key = str(id(obj))
            self.tensors[key] = obj
            return "tensor", key, type(obj) is nn.Parameter, obj.requires_grad, obj.__dict__
        return None


def _fits_safetensors(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dtype in DTYPES and not tensor.is_meta


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], tensors: Mapping[str, Tensor], known: Sequence[type] = ()) -> None:
        super().__init__(file)
        self._stored = tensors
        self._known = known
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
    """Store `parts`, whose keys say what each is in an error. Return the classes that went by value.

    A reply should name those as `known`, on both sides. Sent back by value, they would overwrite the methods of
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


class _FrozenStayMapped(TensorFile):
    """Leaves large tensors of few bits in the file, so that a worker adds no copy of a large model to the caller's."""

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.mapped(name)
        is_low_precision = tensor.itemsize < torch.float32.itemsize
        return tensor if is_low_precision and tensor.nbytes >= MiB else super().__getitem__(name)


def load(path: Path, known: Sequence[type] = (), file_stays: bool = False) -> tuple[list[Any], list[type]]:
    """Return the values that `dump` stored, with tensors on the CPU, and the classes that came by value."""
    kind = _FrozenStayMapped if file_stays else TensorFile
    with _loading, path.open("rb") as file:
        unpickler = _Unpickler(file, kind(path.with_suffix(".safetensors")), known)
        values = unpickler.load()
        classes, sources = unpickler.load()
    for name, lines in sources.items():
        linecache.cache.setdefault(name, (0, None, lines, name))
    return values, classes


def to_bytes(obj: object) -> bytes:
    """Pickle a small object as one message, with its tensors on the CPU."""
    return pickle.dumps(_pickled(obj))


def from_bytes(message: bytes) -> Any:
    code, tensors = pickle.loads(message)
    with _loading:
        return _Unpickler(io.BytesIO(code), tensors).load()


def copied(obj: object) -> Any:
    """Copy `obj` as for a worker, with the variables that its functions read. Classes stay the same objects."""
    survey = _Pickler(io.BytesIO())  # a first pass, to find the classes
    survey.dump(obj)
    code, tensors = _pickled(obj, survey.classes)
    return _Unpickler(io.BytesIO(code), tensors, survey.classes).load()


def _pickled(obj: object, known: Sequence[type] = ()) -> tuple[bytes, dict[str, Tensor]]:
    """Pickle `obj` in memory. Return the pickle, and CPU copies of the tensors that it refers to."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, known)
    pickler.dump(obj)
    return buffer.getvalue(), {key: tensor.detach().to("cpu", copy=True) for key, tensor in pickler.tensors.items()}


def _culprit(parts: Mapping[str, object]) -> str:
    """Return the path to the innermost object that cannot be pickled, such as "The argument net.lock"."""
    seen: set[int] = set()
    path = ""
    while True:
        name = next((name for name, obj in parts.items() if id(obj) not in seen and _fails(obj)), None)
        if name is None:
            return path.replace("._modules", "")
        path += name
        seen.add(id(parts[name]))
        parts = _contents(parts[name])


def _fails(obj: object) -> bool:
    try:
        _Pickler(io.BytesIO()).dump(obj)
    except Exception:
        return True
    return False


def _contents(obj: object) -> dict[str, object]:
    """Return the objects that `obj` refers to, each under the words that lead to it from `obj`."""
    if inspect.isfunction(obj):
        used = inspect.getclosurevars(obj)
        return {f" -> its variable {name}": value for name, value in {**used.globals, **used.nonlocals}.items()}
    if isinstance(obj, Mapping):
        return {f"[{key!r}]": value for key, value in obj.items()}
    if isinstance(obj, list | tuple):
        return {f"[{index}]": value for index, value in enumerate(obj)}
    return {f".{name}": value for name, value in getattr(obj, "__dict__", {}).items()}

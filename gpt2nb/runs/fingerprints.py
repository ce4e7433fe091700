"""Fingerprints of what a run is made from. They are part of the stored format: a change here loses users their runs."""

import hashlib
import inspect
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from ..files import Content, checksum, file_content
from ..tensorfile import tensor_content

_ITEMS_COMPARED = 64
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")


def of_weights(weights: Mapping[str, Tensor]) -> int:
    return checksum(tensor_content(weights))["crc32"]


def of_weight_files(folder: Path) -> str:
    files = sorted(each for each in folder.iterdir() if each.suffix in (".safetensors", ".bin"))
    return "-".join(f"{checksum(file_content(each))['crc32']:08x}" for each in files)


def of_tokenizer_files(folder: Path) -> str:
    return digest([(folder / name).read_bytes() for name in _TOKENIZER_FILES if (folder / name).is_file()])


def of_dataset(dataset: Any) -> str:
    """Data that is in memory counts whole. Of a dataset that may have to load its items, an even sample does."""
    if isinstance(dataset, list | tuple | Tensor | np.ndarray | TensorDataset):
        return digest(getattr(dataset, "tensors", dataset))
    places = np.unique(np.linspace(0, len(dataset) - 1, _ITEMS_COMPARED).astype(int)).tolist()
    chance = torch.get_rng_state()
    first, second = (digest([dataset[place] for place in places]) for _ in range(2))
    torch.set_rng_state(chance)
    return f"{len(dataset)} {first if first == second else 'drawn at random'}"


def digest(value: object) -> str:
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        hashed.update(piece)
    return hashed.hexdigest()


def _pieces(value: object) -> Content:
    """Bytes that are the same in every process. Of an unknown object, that is only its type's name."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield from tensor_content({"": value})
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        for each in value:
            yield from _pieces(each)
        yield b";"
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        numbers = {k: v for k, v in {**used.globals, **used.nonlocals}.items() if isinstance(v, int | float | str)}
        yield from _pieces([value.__code__, value.__defaults__, sorted(numbers.items())])
    elif inspect.iscode(value):
        yield from _pieces([value.co_code, value.co_names, value.co_consts])
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _pieces(getattr(value, "__dict__", None))
    else:
        yield ascii(value if isinstance(value, int | float | str | bytes) else type(value).__name__).encode() + b","


def of_code(*functions: object) -> str:
    """Covers all that the functions read: partials, closures, defaults, attributes, globals and the user's helpers."""
    return digest(_expanded(functions, seen={}))


def _expanded(value: object, seen: dict[int, object]) -> object:
    """`value` as nested lists of what `digest` knows. A library's code and objects count by name alone."""
    if isinstance(value, int | float | str | bytes | Tensor | np.ndarray | np.generic | CodeType | None):
        return value
    if id(value) in seen:
        return "seen before"
    seen[id(value)] = value  # kept, so that its id is not reused
    return [_expanded(each, seen) for each in _parts(value)]


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(digest(each) for each in value)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, cells)
        yield from _globals_read(value) if _is_the_users(value) else ()
    elif inspect.isclass(value) and _is_the_users(value):
        yield from (value.__bases__, {name: each for name, each in vars(value).items() if _is_own_member(name)})
    elif inspect.isclass(value) or inspect.ismodule(value) or inspect.isbuiltin(value):
        yield value.__name__
    elif isinstance(value, nn.Module):
        options = {name: each for name, each in vars(value).items() if not name.startswith("_") and name != "training"}
        yield from (type(value), options, value._parameters, value._buffers, value._modules)
    elif isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value) or _is_the_users(type(value)):
        yield from (type(value), getattr(value, "__dict__", None))
    else:
        yield type(value).__name__


def _is_own_member(name: str) -> bool:
    return name == "__call__" or not name.startswith(("__", "_abc"))


def _globals_read(function: FunctionType) -> Iterator[object]:
    codes = [function.__code__]
    for code in codes:  # those of its comprehensions and inner functions too
        codes += filter(inspect.iscode, code.co_consts)
        yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)


def _is_the_users(definition: object) -> bool:
    module = inspect.getmodule(definition)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None) or sysconfig.get_path("stdlib")
    return not file.startswith(sysconfig.get_path("stdlib")) and not {"site-packages", "dist-packages"} & {
        *Path(file).parts
    }

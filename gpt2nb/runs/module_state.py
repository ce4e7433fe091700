"""Storing and loading all that training can change in any module: weights, buffers and extra state."""

import json
import logging
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import Error
from ..tensorfile import DTYPES, TensorFile

_EXTRA = "_extra_state"  # how torch names what `get_extra_state` gives
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "dict": dict}


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(each, _BatchNorm) for each in module.modules())


def has_own_format(module: nn.Module) -> bool:
    """Return True if a module saves and loads itself, as transformers' models do."""
    return hasattr(module, "save_pretrained") and hasattr(type(module), "from_pretrained")


def is_writable(buffer: Tensor) -> bool:
    """Return False for a sparse or expanded buffer, which is a constant, such as a graph's edges or the positions."""
    return buffer.layout == torch.strided and 0 not in buffer.stride()


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the state dict, a tied one under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            first_names.setdefault(id(value), (name, value))
    return dict(first_names.values())


def stored_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the weights, the buffers that the state dict leaves out, and any extra state as JSON in a tensor."""
    tensors = weights_of(module)
    tensors |= {name: each for name, each in module.named_buffers() if is_writable(each)}
    for name, value in module.state_dict().items():
        if name.endswith(_EXTRA) and not isinstance(value, Tensor):
            text = json.dumps(_encoded(value, f"{name}.json", tensors))
            tensors[f"{name}.json"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.dtype not in DTYPES:
            raise Error(
                f"{name} is {tensor.dtype}, {tensor.layout}, which a checkpoint cannot hold. Make it a dense tensor "
                "of a usual type or, if it is sparse and constant, a buffer with persistent=False."
            )
    return tensors


def load_state(module: nn.Module, stored: TensorFile, passed_over: Container[str] = ()) -> None:
    """Load the tensors that `stored_state` gave into a module on the CPU, but for those `passed_over`."""
    weights = {name: each for name, each in weights_of(module).items() if name not in passed_over}
    missing = [name for name in weights if name not in stored and not name.endswith(_EXTRA)]
    if missing:
        raise _another_kind(missing[0], stored)
    owners = dict(module.named_modules(remove_duplicate=False))
    for name in stored:
        if name in passed_over or f"{_EXTRA}.json." in name:  # a tensor within extra state is loaded with that
            continue
        path, _, attribute = name.removesuffix(".json").rpartition(".")
        owner = owners.get(path)
        if owner is not None and attribute == _EXTRA:
            owner.set_extra_state(_extra_state(name, stored))
        elif owner is not None and attribute in owner._buffers:
            _load_buffer(owner, attribute, stored[name])
        elif name in weights:
            stored.read_into(name, weights[name])
        else:
            raise _another_kind(name, stored)


def _load_buffer(owner: nn.Module, name: str, value: Tensor) -> None:
    buffer = getattr(owner, name)
    if buffer is not None and is_writable(buffer) and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
        buffer.detach().copy_(value)  # in place, as another layer may share it
    else:  # training gave it its first value, or another shape
        setattr(owner, name, value)


def _another_kind(name: str, stored: TensorFile) -> Error:
    return Error(f"{name} is in only one of this module and {stored.path}. Pass the kind of module that was trained.")


def _encoded(value: Any, name: str, tensors: dict[str, Tensor]) -> object:
    """Return `value` in a form that JSON keeps exactly. Its tensors are added to `tensors`."""
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor):
        place = f"{name}.{len(tensors)}"
        tensors[place] = value
        return {"tensor": place}
    if type(value) not in _CONTAINERS.values():
        raise Error(
            f"The module's extra state holds a {type(value).__name__}, which cannot be stored safely. "
            "Use tensors, numbers, strings, lists, tuples and dicts."
        )
    items = value.items() if isinstance(value, dict) else value
    return {type(value).__name__: [_encoded(each, name, tensors) for each in items]}


def _extra_state(name: str, stored: TensorFile) -> object:
    """Read the extra state `name`, undoing `_encoded`."""

    def decoded(tagged: dict[str, Any]) -> object:
        ((kind, content),) = tagged.items()
        return stored[content] if kind == "tensor" else _CONTAINERS[kind](content)

    if not name.endswith(".json"):
        return stored[name]
    return json.loads(stored[name].numpy().tobytes(), object_hook=decoded)


def loaded_by_its_class(like: nn.Module | type | None, folder: Path, stored: TensorFile) -> nn.Module | None:
    """Return what the class's `from_pretrained` makes of `folder`, if that is the trained module, and else None."""
    kind: Any = like if isinstance(like, type) else type(like)
    if not folder.is_dir():
        return None
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # a loader's complaints would be about a module that is then not used
    try:
        module = kind.from_pretrained(str(folder))
        state = stored_state(module)
    except Exception:
        return None
    finally:
        logging.disable(level)
    if isinstance(like, nn.Module) and not _structure(like).items() <= _structure(module).items():
        return None
    return module if _holds(state, stored) else None


def _holds(state: Mapping[str, Tensor], stored: TensorFile) -> bool:
    """Return True if `state` has every tensor of `stored`, with the same type and values."""
    for name in stored:
        tensor = stored[name]
        if name not in state or state[name].dtype != tensor.dtype or not torch.equal(state[name].cpu(), tensor):
            return False
    return True


def _structure(module: nn.Module) -> dict[tuple[str, str], object]:
    """Return what a loader may rebuild differently: each layer's class, hooks, plain options and frozen weights."""
    found: dict[tuple[str, str], object] = {("", "trainable"): list(trainable(module))}
    for path, layer in module.named_modules():
        found[path, "class"] = type(layer)
        found[path, "hooks"] = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
        for name, value in vars(layer).items():
            if name != "training" and not name.startswith("_"):
                found[path, name] = repr(value)
    return found

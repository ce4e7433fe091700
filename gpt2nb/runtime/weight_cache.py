"""Generation's cache of what it makes from a module's weights, such as a copy on the GPU.

An entry lasts until the weights change, or until training needs the room.
"""

import copy
import weakref
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BLOCK_BYTES = 256  # a fingerprint sums each such block, and takes the checksum of the sums


@dataclass
class _Kept:
    fingerprint: list[object]
    originals: list[Tensor]
    """Their memory, which is held so that no other tensor gets an address that a fingerprint names."""
    things: dict[object, Any] = field(default_factory=dict)


class Upload(NamedTuple):
    """How to make a weight's copy for a device."""

    form: Hashable
    """What tells this copy from others of the same weight."""
    make: Callable[[], Tensor | None]


_kept: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()
_uploaded: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()
"""Every copy that some module keeps. So a model and its base share those of the weights that they share."""


def with_weights_of(module: nn.Module) -> dict[object, Any]:
    """Return a dict for caching what follows from the weights. It is empty again once they have changed."""
    return _entry(module).things


def _entry(module: nn.Module) -> _Kept:
    tensors = [*module.parameters(), *module.buffers()]
    fingerprint: list[object] = [_fingerprint(each) for each in tensors]
    if module not in _kept or _kept[module].fingerprint != fingerprint:
        _kept[module] = _Kept(fingerprint, [each.detach() for each in tensors])
    return _kept[module]


def copy_on(module: M, device: torch.device, special: Mapping[Tensor, Upload] | None = None) -> M:
    """Return a copy of `module` on `device`. Weights are uploaded only if they have changed since the last call.

    Those that are not `special` go as they are.
    """
    entry = _entry(module)
    copies = {}
    for original, fingerprint in zip([*module.parameters(), *module.buffers()], entry.fingerprint):
        form, make = (special or {}).get(original) or Upload(None, partial(original.detach().to, device))
        key = device, form, original.data_ptr(), fingerprint
        uploaded = _uploaded.get(key)
        if uploaded is None and (made := make()) is not None:
            uploaded = _uploaded[key] = nn.Parameter(made, requires_grad=False)
        copies[id(original)] = uploaded
    entry.things[device] = list(copies.values())
    return copy.deepcopy(module, copies)


def bytes_on(module: nn.Module, device: torch.device) -> int:
    """Return how much `device` already holds of this module's weights."""
    addresses = {each.data_ptr() for each in module.parameters()}
    return sum(each.nbytes for key, each in _uploaded.items() if key[0] == device and key[2] in addresses)


def holds(module: nn.Module, key: object) -> bool:
    """Return True if `key` is cached for `module`, without checking whether its weights have changed."""
    return module in _kept and key in _kept[module].things


def release() -> None:
    """Give back all the memory that generation has kept."""
    used_mps = any(torch.device("mps") in each.things for each in _kept.values())
    _kept.clear()
    _uploaded.clear()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if used_mps:
        torch.mps.empty_cache()


def _fingerprint(tensor: Tensor) -> object:
    """Summarise a tensor's bytes, since writing through `.data` or NumPy leaves no other trace.

    Frozen weights of few bits may take gigabytes, and are changed only by gpt2nb. They are not read.
    """
    if tensor.itemsize < torch.float32.itemsize and not tensor.requires_grad:
        return tensor.shape, tensor.dtype, tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    word = torch.int64.itemsize
    if len(data) % _BLOCK_BYTES == 0 and data.storage_offset() % word == 0:
        data = data.view(torch.int64).view(-1, _BLOCK_BYTES // word).sum(1)
    return tensor.shape, tensor.dtype, zlib.crc32(data.cpu().numpy().data)

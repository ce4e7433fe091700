"""Generation's cache of what it makes from a module's weights, such as a copy on the GPU.

An entry lasts until the weights change, or until training needs the room.
"""

import copy
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BLOCK_BYTES = 256  # a fingerprint sums each such block, and takes the checksum of the sums


@dataclass
class _Kept:
    fingerprint: list[object]
    things: dict[object, Any] = field(default_factory=dict)


_kept: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()


def with_weights_of(module: nn.Module) -> dict[object, Any]:
    """Return a dict for caching what follows from the weights. It is empty again once they have changed."""
    fingerprint: list[object] = [_fingerprint(each) for each in (*module.parameters(), *module.buffers())]
    if module not in _kept or _kept[module].fingerprint != fingerprint:
        _kept[module] = _Kept(fingerprint)
    return _kept[module].things


def copy_on(module: M, device: torch.device) -> M:
    """Return a copy of `module` on `device`. Weights are uploaded only if they have changed since the last call."""
    originals = [*module.parameters(), *module.buffers()]
    things = with_weights_of(module)
    if device not in things:
        things[device] = [nn.Parameter(each.detach().to(device), requires_grad=False) for each in originals]
    return copy.deepcopy(module, {id(original): uploaded for original, uploaded in zip(originals, things[device])})


def holds(module: nn.Module, key: object) -> bool:
    """Return True if `key` is cached for `module`, without checking whether its weights have changed."""
    return module in _kept and key in _kept[module].things


def release() -> None:
    """Give back all the memory that generation has kept."""
    used_mps = any(torch.device("mps") in each.things for each in _kept.values())
    _kept.clear()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if used_mps:
        torch.mps.empty_cache()


def _fingerprint(tensor: Tensor) -> object:
    """Summarise a tensor's bytes, since writing through `.data` or NumPy leaves no other trace."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    word = torch.int64.itemsize
    if len(data) % _BLOCK_BYTES == 0 and data.storage_offset() % word == 0:
        data = data.view(torch.int64).view(-1, _BLOCK_BYTES // word).sum(1)
    return tensor.shape, tensor.dtype, zlib.crc32(data.cpu().numpy().data)

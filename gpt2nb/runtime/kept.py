"""What generation makes of a module's weights and keeps for the next call, until training needs the room."""

import copy
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_SUMMED = 256  # bytes


@dataclass
class _Kept:
    signature: list[object]
    things: dict[object, Any] = field(default_factory=dict)


_kept: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()


def with_weights_of(module: nn.Module) -> dict[object, Any]:
    """A place for anything that follows from the weights. It is empty again once they have changed."""
    signature: list[object] = [_signature(each) for each in (*module.parameters(), *module.buffers())]
    if module not in _kept or _kept[module].signature != signature:
        _kept[module] = _Kept(signature)
    return _kept[module].things


def copy_on(module: M, device: torch.device) -> M:
    """A copy of `module` as it is now. Its weights are uploaded only if they have changed since the last call."""
    originals, things = [*module.parameters(), *module.buffers()], with_weights_of(module)
    if device not in things:
        things[device] = [nn.Parameter(each.detach().to(device), requires_grad=False) for each in originals]
    return copy.deepcopy(module, {id(original): uploaded for original, uploaded in zip(originals, things[device])})


def holds(module: nn.Module, key: object) -> bool:
    return module in _kept and key in _kept[module].things


def release() -> None:
    """Give back all the memory that generation has kept."""
    used_mps = any(torch.device("mps") in each.things for each in _kept.values())
    _kept.clear()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if used_mps:
        torch.mps.empty_cache()


def _signature(tensor: Tensor) -> object:
    """Writing through `.data` or NumPy leaves no trace but the bytes. Short sums of them are quicker than an upload."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    if len(data) % _SUMMED == 0 and data.storage_offset() % 8 == 0:
        data = data.view(torch.int64).view(-1, _SUMMED // 8).sum(1)
    return tensor.shape, tensor.dtype, zlib.crc32(data.cpu().numpy().data)

"""Copies of modules on a GPU, kept from one generation to the next until training needs the room."""

import copy
import weakref
import zlib
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_SUMMED = 256  # bytes


@dataclass
class _Weights:
    device: torch.device
    signature: list[object]
    tensors: list[Tensor]


_kept: weakref.WeakKeyDictionary[nn.Module, _Weights] = weakref.WeakKeyDictionary()


def copy_on(module: M, device: torch.device) -> M:
    """A copy of `module` as it is now. Its weights are uploaded only if they have changed since the last call."""
    originals = [*module.parameters(), *module.buffers()]
    signature: list[object] = [_signature(each) for each in originals]
    if not holds(module, device) or _kept[module].signature != signature:
        _kept.pop(module, None)
        uploaded: list[Tensor] = [nn.Parameter(each.detach().to(device), requires_grad=False) for each in originals]
        _kept[module] = _Weights(device, signature, uploaded)
    return copy.deepcopy(module, {id(original): kept for original, kept in zip(originals, _kept[module].tensors)})


def holds(module: nn.Module, device: torch.device) -> bool:
    return module in _kept and _kept[module].device == device


def release() -> None:
    """Give back all that generation has taken from the GPU."""
    used_mps = any(each.device.type == "mps" for each in _kept.values())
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

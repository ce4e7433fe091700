"""Copies of modules on a GPU, kept from one generation to the next until training needs the room."""

import copy
import weakref
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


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
    """Writing through `.data` or NumPy leaves no other trace, so every byte is added up. It beats an upload."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    words = data.view(torch.int64) if len(data) % 8 == 0 and data.storage_offset() % 8 == 0 else data
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.shape, tensor.dtype, tensor.data_ptr(), version, int(words.sum())

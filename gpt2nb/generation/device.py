"""Choosing where a model generates in the caller's process: on the GPU if that has room, and else on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from ..errors import Error, notice
from ..model.base import CausalModel
from ..runtime import weight_cache
from ..runtime.backends import needs_worker
from ..runtime.hardware.choice import choose_runtime
from ..runtime.hardware.detect import detect
from ..runtime.hardware.host import inspect_host
from ..runtime.hardware.machine import Runtime
from .cpu_kernels import decoding
from .cuda_graph import has_hooks
from .kv_cache import Prefix

_GPU_ROOM = 1.3  # times the weights, which leaves some for the cache
_noticed: set[str] = set()


@contextmanager
def placed(
    module: CausalModel, device: str | None, rows: int = 0, tokens: int = 0, precision: str = "fp32"
) -> Iterator[CausalModel]:
    """Yield the module to compute with: in eval mode, on the device and, given `rows` to decode, ready for that."""
    place = _choose_device(module, device)
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        ready = module if place.type == module.device.type else weight_cache.copy_on(module, place)
        if rows and place.type == "cpu":
            spare = inspect_host(Path("/"), os.environ).free
            with decoding(ready, rows, tokens, spare, precision) as faster:
                yield faster
        else:
            yield ready
    finally:
        for layer, training in modes:
            layer.training = training


def last_read(module: CausalModel, precision: str) -> Prefix | None:
    """Return the last prompt's keys and values for a chat to reuse, or None if hooks or autocast may change them."""
    if has_hooks(module) or torch.is_autocast_enabled("cpu"):
        return None
    return weight_cache.with_weights_of(module).setdefault((Prefix, precision), Prefix())


@cache
def _hardware(visible_gpus: str | None) -> Runtime:
    """Detect the hardware once for each set of visible GPUs. nvidia-smi is too slow for every turn of a chat."""
    return detect()


def _choose_device(module: CausalModel, device: str | None) -> torch.device:
    """Return the device that the user named or else a GPU with room for the model, and failing that its own."""
    if needs_worker(device):
        raise Error(f"Only `generate`, `ask` and `evaluate` run on device={device!r}. Leave `device` out.")
    found = _hardware(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if device:
        return torch.device(choose_runtime(device, found).kind)
    if module.device.type != "cpu" or found.kind not in ("cuda", "mps"):
        return module.device
    if found.fix:  # there is a GPU, but torch cannot use it
        if found.reason not in _noticed:
            _noticed.add(found.reason)
            notice(f"Generating on the CPU. {found.reason}")
        return module.device
    gpu = torch.device(found.kind)
    if weight_cache.holds(module, gpu) or _has_room(module):
        return gpu
    weight_cache.release()  # the copies of other models

    return gpu if _has_room(module) else module.device


def _has_room(module: CausalModel) -> bool:
    free = torch.cuda.mem_get_info()[0] if torch.cuda.is_initialized() else detect().free
    return _GPU_ROOM * sum(each.nbytes for each in module.parameters()) < free

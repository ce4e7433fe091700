"""Choosing where a model generates in the caller's process: on the GPU if that has room, and else on the CPU."""

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import torch

from ..display import size
from ..errors import Error, notice
from ..model.base import CausalModel
from ..runtime import weight_cache
from ..runtime.backends import needs_worker
from ..runtime.hardware.choice import choose_runtime
from ..runtime.hardware.detect import detect
from ..runtime.hardware.host import inspect_host
from ..runtime.hardware.machine import Runtime
from ..runtime.worker import HALF_TYPES
from .cpu_kernels import decoding
from .cuda_graph import has_hooks
from .kv_cache import Prefix
from .uploading import Form, forms, uploaded

_forms: weakref.WeakKeyDictionary[CausalModel, Form] = weakref.WeakKeyDictionary()
_noticed: set[str] = set()


@contextmanager
def placed(
    module: CausalModel, device: str | None, rows: int = 0, tokens: int = 0, precision: str = "fp32"
) -> Iterator[CausalModel]:
    """Yield the module to compute with: in eval mode, on the device and, given `rows` to decode, ready for that."""
    place, form = _choose_device(module, device)
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        ready: AbstractContextManager[CausalModel] = nullcontext(module)
        if place.type != module.device.type:
            ready = uploaded(module, place, form, tokens)
        elif rows and place.type == "cpu":
            ready = decoding(module, rows, tokens, inspect_host(Path("/"), os.environ).free, precision)
        with ready as faster:
            yield faster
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


def memory_to_generate_in() -> int:
    """Return the bytes that decide whether a model is widened as it is loaded: the host's, or half of a GPU's."""
    host = inspect_host(Path("/"), os.environ).memory
    found = _hardware(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return min(host, found.memory // 2) if found.kind == "cuda" and not found.fix else host


def _choose_device(module: CausalModel, device: str | None) -> tuple[torch.device, Form]:
    """Return the device that the user named or else a GPU with room for the model, and failing that its own."""
    if needs_worker(device):
        raise Error(f"Only `generate`, `ask` and `evaluate` run on device={device!r}. Leave `device` out.")
    found = _hardware(os.environ.get("CUDA_VISIBLE_DEVICES"))
    kind = choose_runtime(device, found).kind if device else found.kind
    if kind not in ("cuda", "mps") or module.device.type != "cpu":
        return torch.device(kind) if device else module.device, Form()
    if found.fix and not device:  # there is a GPU, but torch cannot use it
        _say_once(f"Generating on the CPU. {found.reason}")
        return module.device, Form()

    gpu = torch.device(kind)
    options = forms(module, HALF_TYPES.get(found.precision))
    form = _first_with_room(module, gpu, options)
    if form is None:
        weight_cache.release()  # the copies of other models
        form = _first_with_room(module, gpu, options)
    if form or device:
        return gpu, form or options[-1]
    remedy = "" if module.config.quantize else " To use the GPU, load the model with quantize='int8' or 'nf4'."
    needed = size(options[-1].room_for(module))
    notice(f"Generating on the CPU, since the model needs {needed} and the GPU has {size(_free())} free.{remedy}")
    return module.device, Form()


def _say_once(text: str) -> None:
    if text not in _noticed:
        _noticed.add(text)
        notice(text)


def _first_with_room(module: CausalModel, gpu: torch.device, options: list[Form]) -> Form | None:
    """Return the form in which the GPU holds the module already, or else the first that it has room for."""
    if weight_cache.holds(module, gpu) and module in _forms:
        return _forms[module]
    room = _free() + weight_cache.bytes_on(module, gpu)
    form = next((each for each in options if each.room_for(module) < room), None)
    if form:
        _forms[module] = form
    return form


def _free() -> int:
    if not torch.cuda.is_initialized():
        return detect().free
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

"""Whether `finetune` is faster in bf16 on this CPU."""

import contextvars
import hashlib
import platform
import time
from contextlib import suppress
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..files import cache_folder, json_content, replace_file
from .forecast import Workload

_LEAST_WIDTH, _LEAST_TOKENS = 512, 256  # below these, converting the weights costs what the products save
_LEAST_GAIN = 1.4
_TRIES = 8


def bf16_pays(work: Workload) -> bool:
    backend, tokens = work.backend, work.settings.micro_batch * work.width
    on_this_cpu = backend.runtime.kind == "cpu" and backend.runtime.present and not backend.compiles
    large = work.config.n_embd >= _LEAST_WIDTH and tokens >= _LEAST_TOKENS
    return on_this_cpu and large and has_bf16() and _gain() >= _LEAST_GAIN


def has_bf16() -> bool:
    """Whether the CPU has instructions for it. Others emulate it, up to a hundred times more slowly."""
    checks = (getattr(torch.cpu, name, None) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))
    return any(check() for check in checks if check)


@cache
def _gain() -> float:
    """It is stored for good, so that a resumed run takes the precision that it began with."""
    machine = hashlib.sha256(f"{platform.node()} {torch.__version__}".encode()).hexdigest()[:16]
    path = cache_folder() / "rates" / f"bf16-{machine}.json"
    with suppress(OSError, ValueError):
        return float(path.read_bytes())
    with _disable_current_modes(), torch.autocast("cpu", enabled=False):  # so that `track` sees nothing
        gain = contextvars.Context().run(lambda: _seconds(torch.float32) / _seconds(torch.bfloat16))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json_content(gain))
    return gain


def _seconds(dtype: torch.dtype) -> float:
    """The best of a few tries at a layer's three products: forward, and the two gradients."""
    x, weight = (torch.ones(rows, 768, dtype=dtype, device="cpu") for rows in (512, 768))
    tries = []
    for _ in range(_TRIES):
        began = time.perf_counter()
        for left, right in ((x, weight), (x, weight.t()), (x.t(), x)):
            torch.mm(left, right)
        tries.append(time.perf_counter() - began)
    return min(tries)

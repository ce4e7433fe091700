"""From a step's work to its time: this machine's rates, measured once, or a named machine's published ones."""

import contextvars
import hashlib
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from ...display import MiB, duration
from ...errors import Error
from ...files import MALFORMED, cache_folder, json_content, replace_file
from ...runtime.backends import Backend
from ...runtime.hardware.host import has_bf16, keep_freed_memory
from ...runtime.launch import run_on
from ...runtime.worker import HALF_TYPES, Worker, own_random_state
from ...training.job import Job
from .costs import Cost

_FORMAT = 4
_KEPT_SECONDS = 7 * 24 * 3600
_PROBE_SECONDS = 0.15  # for each kind of work
_LEAST_TRIES = 3
_PRECISIONS = {"fp32": torch.float32, **HALF_TYPES}

_CPU_OPERAND_SWEEPS = 3  # a CPU reads an operand, writes it in its kernel's order, and reads that
_OPERATOR_OVERHEAD = 3  # times a bare operator's, with its module and its place in the graph

# Below these sizes, converting the weights to bf16 costs what the products save.
_BF16_LEAST_WIDTH = 512
_BF16_LEAST_TOKENS = 256
_BF16_LEAST_GAIN = 1.4

# The shares of a published rate and bandwidth that training is taken to reach.
_RATE_REACHED = 0.45
_BANDWIDTH_REACHED = 0.7
_GPU_GAP_SECONDS = 5e-6  # on the device, between two kernels
_GPU_LAUNCH_SECONDS = 12e-6  # on Colab's processor, which runs ahead of the device


class _Published(NamedTuple):
    half: float
    """Operations a second, as is the next."""
    fp32: float
    bandwidth: float
    """Bytes a second."""


_PUBLISHED = {
    "T4": _Published(65e12, 8.1e12, 320e9),
    "L4": _Published(121e12, 30.3e12, 300e9),
    "A100": _Published(312e12, 19.5e12, 1555e9),
    "v5e": _Published(197e12, 197e12 / 6, 819e9),  # an exact product takes six passes
}
_CORE = _Published(80e9, 80e9, 12e9)  # AVX2 at 2.5 GHz


class Rates(NamedTuple):
    """The seconds that one unit of work takes."""

    product: dict[str, float]
    """One operation of a matrix product, by precision."""
    others: Cost
    measured: bool
    launch: float | None = None
    """On a GPU, the host's time for each operator. None means a device that does one thing at a time."""

    def seconds(self, cost: Cost, precision: str) -> float:
        usual = self.product[precision]
        # These kinds are among the products, so their rates are what they take on top.
        rates = self.others._replace(
            products=usual,
            fp32_products=self.product["fp32"] - usual,
            attention=max(0.0, self.others.attention - usual),
            misaligned=0 if self.launch is None else usual,
        )
        seconds = Cost(*(amount * rate for amount, rate in zip(cost, rates)))
        if self.launch is None:
            return sum(seconds)
        # A GPU reads a large product's operands while it computes, and the host launches while it works.
        computing = seconds.products + seconds.fp32_products + seconds.misaligned
        reading = (cost.operands - cost.thin) * rates.operands
        return max(sum(seconds) - min(computing, reading), cost.operators * self.launch)


def rates_of(backend: Backend) -> Rates | None:
    """Return a device's rates, or None if they are neither published nor quick to measure."""
    if not backend.runtime.present or backend.compiles:  # compiling would take longer than the estimate is worth
        return published_rates_of(backend)
    if backend.joined:  # under torchrun only one rank plans, so it measures alone
        backend = replace(backend, workers=1)
    threads = torch.get_num_threads() if backend.inline else os.environ.get("OMP_NUM_THREADS")
    facts = [_FORMAT, platform.node(), torch.__version__, backend.label, backend.workers, threads]
    path = cache_folder() / "rates" / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}.json"
    if path not in _rates:
        _rates[path] = _stored(path) or _measured(backend, path) or published_rates_of(backend)
    return _rates[path]


_rates: dict[Path, Rates | None] = {}


def may_take_bf16(job: Job) -> bool:
    """Return True if the planner chooses between fp32 and bf16: for a large language model, on a CPU with bf16."""
    sizes = job.architecture
    if sizes is None or sizes.config.from_fp16:
        return False
    backend = job.backend
    on_this_cpu = backend.runtime.kind == "cpu" and backend.runtime.present and not backend.compiles
    is_large = sizes.config.n_embd >= _BF16_LEAST_WIDTH and job.settings.micro_batch * sizes.width >= _BF16_LEAST_TOKENS
    return on_this_cpu and is_large and has_bf16()


def bf16_pays(job: Job) -> bool:
    """Return True if the job may take bf16, and this CPU's products are much faster in it."""
    rates = rates_of(job.backend) if may_take_bf16(job) else None
    return rates is not None and rates.product["fp32"] >= _BF16_LEAST_GAIN * rates.product["bf16"]


def _stored(path: Path) -> Rates | None:
    """Read rates that were measured within the last week."""
    with suppress(OSError, *MALFORMED):
        if time.time() - path.stat().st_mtime < _KEPT_SECONDS:
            product, others, launch = json.loads(path.read_bytes())
            products = {name: float(product[name]) for name in _PRECISIONS}
            return Rates(products, Cost(*map(float, others)), True, launch and float(launch))
    return None


def _measured(backend: Backend, path: Path) -> Rates | None:
    """Measure the rates in a worker, and store them."""
    try:
        with own_random_state(), _disable_current_modes():  # and in a context of its own, so `track` sees nothing
            rates = contextvars.Context().run(run_on, backend, _measure, ())[0]
    except Error:  # the device is taken or full, which training will report
        return None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json_content([rates.product, rates.others, rates.launch]))
    return rates


def published_rates_of(backend: Backend) -> Rates | None:
    """Return the rates that follow from a device's name, or None if that is unknown."""
    if backend.runtime.kind == "cpu":
        cores = max(1, backend.runtime.host.cores // backend.workers)
        byte = 1 / _CORE.bandwidth
        product = 1 / (_CORE.fp32 * _RATE_REACHED * cores)
        others = Cost(
            operands=_CPU_OPERAND_SWEEPS * byte,
            moved=byte,
            fresh=3 * byte,
            transcendental=3e-9 / cores,
            serial=1e-8,
            operators=1e-5,
        )
        return Rates(dict.fromkeys(_PRECISIONS, product), others, measured=False)

    words = backend.runtime.name.replace("-", " ").split()
    card = next((word for word in words if word in _PUBLISHED), None)
    return published_rates(card, backend.compiles) if card else None


def published_rates(name: str, compiles: bool = False) -> Rates:
    """Return the rates of a named card. One that `compiles` whole steps launches no single operators."""
    card = _PUBLISHED[name]
    products = {name: 1 / (_RATE_REACHED * (card.fp32 if name == "fp32" else card.half)) for name in _PRECISIONS}
    byte = 1 / (_BANDWIDTH_REACHED * card.bandwidth)
    if compiles:
        return Rates(products, Cost(operands=byte, moved=byte), measured=False)
    others = Cost(operands=byte, moved=byte, operators=_GPU_GAP_SECONDS)
    return Rates(products, others, measured=False, launch=_GPU_LAUNCH_SECONDS)


@torch.no_grad()
def _measure(worker: Worker) -> Rates:
    """Time a little of each kind of work."""
    device = worker.device
    on_cpu = device.type == "cpu"
    own_allocator = on_cpu and not worker.in_caller
    keep_freed_memory(True if own_allocator else None)

    large = torch.ones(48 * MiB, device=device)  # numbers, which are more than any cache holds
    first, second = large.chunk(2)
    byte = _seconds(lambda: first.add_(second), device) / (3 * first.nbytes)  # two are read, and one is written
    numbers = torch.randn(2**20 if on_cpu else 2**24, device=device)
    few = torch.ones(8, device=device)
    others = Cost(
        operands=byte * (_CPU_OPERAND_SWEEPS if on_cpu else 1),
        moved=byte,
        transcendental=_seconds(lambda: F.gelu(numbers, approximate="tanh"), device) / len(numbers),
        serial=_seconds(lambda: numbers.bernoulli_(0.9), device) / len(numbers),
        operators=_OPERATOR_OVERHEAD * _seconds(lambda: few + few, device, repeats=100),
    )
    products = {name: _product_seconds(name, device) for name in _PRECISIONS}
    if not on_cpu:
        return Rates(products, others._replace(operators=_GPU_GAP_SECONDS), measured=True, launch=others.operators)
    keep_freed_memory(False if own_allocator else None)
    fresh_byte = _seconds(lambda: torch.ones(40 * MiB, dtype=torch.uint8), device) / (40 * MiB)
    others = others._replace(fresh=max(0.0, fresh_byte - byte), attention=products["fp32"])
    return Rates(products, others, measured=True)


def _product_seconds(precision: str, device: torch.device) -> float:
    """Time one operation of a matrix product."""
    rows = 4096
    width = 2048
    if device.type == "cpu":
        is_native = precision == "fp32" or (precision == "bf16" and has_bf16())
        rows = 512 if is_native else 8
        width = 768
    left = torch.randn(rows, width, device=device).to(_PRECISIONS[precision])
    right = torch.randn(width, 2 * width, device=device).to(_PRECISIONS[precision])
    with torch.autocast(device.type, enabled=False):
        return _seconds(lambda: left @ right, device) / (2 * rows * right.numel())


def _seconds(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the median time of a few tries."""
    # A thread's own time leaves out that of other programs. On Windows it is too coarse.
    clock = time.thread_time if device.type == "cpu" and sys.platform != "win32" else time.perf_counter
    marker = torch.ones((), device=device)
    tries: list[float] = []
    deadline = time.perf_counter() + _PROBE_SECONDS
    while len(tries) < _LEAST_TRIES or time.perf_counter() < deadline:
        began = clock()
        for _ in range(repeats):
            action()
        marker.item()  # which waits for the device
        tries.append((clock() - began) / repeats)
    return statistics.median(tries)


def about(seconds: float) -> str:
    """Write an estimated time, with no more digits than it deserves."""
    rounded = float(f"{seconds:.2g}")
    if rounded >= 120:
        return duration(round(rounded / 60) * 60).removesuffix(" 0 s")
    return f"{rounded:g} s" if rounded >= 0.1 else f"{1000 * rounded:g} ms"

"""From a step's work to its time: this machine's rates, measured once, or a named machine's published ones."""

import contextvars
import hashlib
import json
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from ..display import MiB, counted, duration
from ..errors import Error
from ..files import cache_folder, json_content, replace_file
from ..runtime.backends import Backend
from ..runtime.host import keep_freed_memory
from ..runtime.launch import run_on
from ..runtime.worker import HALF_TYPES, Worker, own_random_state
from ..training.job import Job
from ..training.text_job import TextJob
from .bf16 import has_bf16
from .costs import Cost, text_step_cost
from .forecast import Workload

_FORMAT, _KEPT_SECONDS = 1, 7 * 24 * 3600
_PROBE_SECONDS = 0.15  # for each kind of work
_REACHED = 0.45, 0.7  # the shares of a published rate and bandwidth that training is taken to reach


class _Published(NamedTuple):
    """In 10^12 operations and 10^9 bytes a second."""

    half: float
    fp32: float
    bandwidth: float


_PUBLISHED = {
    "T4": _Published(65, 8.1, 320),
    "L4": _Published(121, 30.3, 300),
    "A100": _Published(312, 19.5, 1555),
    "v5e": _Published(197, 197 / 6, 819),  # an exact product takes six passes
}
_CORE = _Published(0.08, 0.08, 12)  # AVX2 at 2.5 GHz


class Rates(NamedTuple):
    each: Cost
    """The seconds for one unit of each kind of work."""
    measured: bool

    def seconds(self, cost: Cost) -> float:
        return sum(amount * seconds for amount, seconds in zip(cost, self.each))


_rates: dict[object, Rates | None] = {}


def rates_of(backend: Backend, precision: str) -> Rates | None:
    """Compiling would take longer than the estimate is worth, and ranks of a group cannot measure on their own."""
    if not backend.runtime.present or backend.compiles or backend.joined:
        return _published(backend, precision)
    threads = torch.get_num_threads() if backend.inline else os.environ.get("OMP_NUM_THREADS")
    facts = [_FORMAT, platform.node(), torch.__version__, backend.label, backend.workers, threads, precision]
    path = cache_folder() / "rates" / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}.json"
    if path not in _rates:
        with suppress(OSError, ValueError, TypeError):
            if time.time() - path.stat().st_mtime < _KEPT_SECONDS:
                _rates[path] = Rates(Cost(*map(float, json.loads(path.read_bytes()))), measured=True)
    if path not in _rates:
        try:
            with own_random_state(), _disable_current_modes():  # and in a context of its own, so `track` sees nothing
                each = contextvars.Context().run(run_on, backend, _measure, (precision,))[0]
        except Error:  # the device is taken or full, which training will report
            return _rates.setdefault(path, _published(backend, precision))
        _rates[path] = Rates(each, measured=True)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, json_content(each))
    return _rates[path]


def _published(backend: Backend, precision: str) -> Rates | None:
    runtime = backend.runtime
    if runtime.kind == "cpu":
        cores = max(1, runtime.host.cores // backend.workers)
        product, byte = 1e-12 / (_CORE.fp32 * _REACHED[0] * cores), 1e-9 / _CORE.bandwidth
        return Rates(Cost(product, byte, 3 * byte, 3e-9 / cores, 1e-8, 1e-5), measured=False)
    words = runtime.name.replace("-", " ").split()
    if not (card := next((each for name, each in _PUBLISHED.items() if name in words), None)):
        return None
    rate = card.fp32 if precision == "fp32" else card.half
    launch = 0 if backend.compiles else 5e-6
    return Rates(Cost(1e-12 / (rate * _REACHED[0]), 1e-9 / (card.bandwidth * _REACHED[1]), operators=launch), False)


@torch.no_grad()
def _measure(worker: Worker, precision: str) -> Cost:
    """Time a little of each kind of work."""
    device, on_cpu = worker.device, worker.device.type == "cpu"
    own_allocator = on_cpu and not worker.in_caller
    rows, width, count = (256, 768, 2**20) if on_cpu else (4096, 2048, 2**24)
    if on_cpu and precision != "fp32" and not (precision == "bf16" and has_bf16()):
        rows = 32
    # A thread's own time leaves out that of other programs. On Windows it is too coarse.
    clock = time.thread_time if on_cpu and sys.platform != "win32" else time.perf_counter
    keep_freed_memory(True if own_allocator else None)

    def seconds(action: Callable[[], object], repeats: int = 1) -> float:
        """The median of a few tries."""
        tries: list[float] = []
        deadline = time.perf_counter() + _PROBE_SECONDS
        while len(tries) < 3 or time.perf_counter() < deadline:
            began = clock()
            for _ in range(repeats):
                action()
            few[0].item()  # which waits for the device
            tries.append((clock() - began) / repeats)
        return statistics.median(tries)

    few, some, large = (torch.ones(each, device=device) for each in (8, count, 48 * MiB))  # past any cache
    numbers, dtype = torch.randn(count, device=device), HALF_TYPES.get(precision, torch.float32)
    left, right = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, width), (width, 2 * width)))
    first, second = large.chunk(2)
    byte = seconds(lambda: first.add_(second)) / (3 * first.nbytes)
    product = seconds(lambda: left @ right) / (4 * rows * width**2)
    curve = seconds(lambda: F.gelu(numbers, approximate="tanh")) / count
    draw = seconds(lambda: some.bernoulli_(0.9)) / count
    operator = 3 * seconds(lambda: few + few, repeats=100)  # with its module and its place in the graph
    fault = 0.0
    if on_cpu:
        keep_freed_memory(False if own_allocator else None)
        fault = max(0.0, seconds(lambda: torch.ones(10 * MiB)) / (40 * MiB) - byte)
    return Cost(product, byte, fault, curve, draw, operator)


def step_seconds(job: Job) -> float | None:
    """For a step of `finetune` on its rows, which are batched with others of like length."""
    if not isinstance(job, TextJob):
        return None
    rows, backend = job.training, job.backend
    width = rows.width if rows.lengths is None or backend.compiles else math.ceil(np.mean(rows.lengths))
    work = Workload(job.config, job.settings, backend, width, keep_freed=bool(job.memory.keep_freed))
    rates = rates_of(backend, job.settings.precision)
    return rates.seconds(text_step_cost(work)) if rates else None


def about(seconds: float) -> str:
    """An estimated time, with no more digits than it deserves."""
    rounded = float(f"{seconds:.2g}")
    if rounded >= 120:
        return duration(round(rounded / 60) * 60).removesuffix(" 0 s")
    return f"{rounded:g} s" if rounded >= 0.1 else f"{1000 * rounded:g} ms"


@dataclass(frozen=True, repr=False)
class Expectation:
    """What a run says before its first step."""

    steps: int
    step_seconds: float

    def __repr__(self) -> str:
        whole = about(self.steps * self.step_seconds)
        return f"Expect about {whole} for {counted(self.steps, 'step')}, plus the time to load, validate and save."

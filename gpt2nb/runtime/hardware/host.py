"""The memory and cores that this process may really use, and what it is using."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from ...display import MiB

_M_TRIM_THRESHOLD = -1  # glibc's option: free memory at the top of the heap goes back to the system above this size
_M_MMAP_THRESHOLD = -3  # and this one: a larger block bypasses the heap, and goes back as soon as it is freed


@dataclass(frozen=True)
class Host:
    """The machine's RAM in bytes, and its physical cores."""

    memory: int
    free: int
    cores: int
    limited: bool = True
    """Whether `memory` is a container's, past which a process is killed."""


def inspect_host(root: Path, environ: Mapping[str, str]) -> Host:
    """Return the machine's memory and cores, cut down to the limits of its container."""
    machine = psutil.virtual_memory()
    memory = machine.total
    free = machine.available
    cores = min(psutil.cpu_count(logical=False) or math.inf, os.cpu_count() or 1)
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups(root):
        limits = _numbers(group, "memory.max", "memory.limit_in_bytes")
        if limits:
            memory = min(memory, limits[0])
            free = min(free, limits[0] - _memory_used(group))
        cpu_limit = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(cpu_limit) == 2:
            quota, period = cpu_limit
            cores = min(cores, math.ceil(quota / period))
    stated = environ.get("MEM_LIMIT", "")  # by JupyterHub and Binder
    if stated.isdigit() and 0 < int(stated) < memory:
        memory = int(stated)
        kernel = psutil.Process()  # it and its server both count against the limit
        used = sum(process.memory_info().rss for process in (kernel, kernel.parent()) if process)
        free = min(free, memory - used)
    return Host(memory, max(free, 0), int(cores), limited=memory < machine.total)


def _control_groups(root: Path) -> Iterator[Path]:
    """Yield every cgroup folder, version 1 or 2, whose limits bind this process."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield root / "sys/fs/cgroup" / controllers / group


def _memory_used(group: Path) -> int:
    """Return the bytes that a cgroup uses, without the page cache, which gives way when memory is needed."""
    stat = dict(line.split()[:2] for line in _text(group / "memory.stat").splitlines())
    cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
    used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
    return max(used - cache, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _numbers(group: Path, *files: str) -> list[int]:
    """Return the numbers in these files. No limit is written "max" or "-1", and so is left out."""
    return [int(word) for file in files for word in _text(group / file).split() if word.isdigit()]


def resident_peak() -> int:
    """Return the most memory that this process has had resident, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:
        # On Linux, getrusage would report the parent's peak if that was higher.
        for line in _text(Path("/proc/self/status")).splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def tunable_allocator() -> bool:
    """Return True if `keep_freed_memory` has any effect here."""
    return platform.libc_ver()[0] == "glibc"


def return_holes_above(resident: int) -> None:
    """Give the heap's holes back once the process is larger than `resident` bytes. Varying shapes leave ever more."""
    if psutil.Process().memory_info().rss > resident:
        keep_freed_memory(True)


@contextmanager
def returning_freed_memory(then_keep: bool | None) -> Iterator[None]:
    """Return freed memory at once within this block, then call `keep_freed_memory(then_keep)`. None changes nothing.

    This is for work between training steps, whose tensors do not fit the holes that steps leave in the heap.
    """
    keep_freed_memory(None if then_keep is None else False)
    yield
    keep_freed_memory(then_keep)


def keep_freed_memory(keep: bool | None) -> None:
    """Choose what glibc does with a freed tensor. None leaves it as it is. Otherwise, what is free now goes back.

    Keeping it saves the page faults of getting it back, a sixth of a CPU step, but leaves holes in the heap.
    Returning it makes resident memory follow the live tensors.
    """
    if keep is not None and tunable_allocator():
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 1024 * MiB if keep else MiB // 4)
            libc.mallopt(_M_TRIM_THRESHOLD, 2047 * MiB if keep else MiB)
            libc.malloc_trim(0)


@cache
def has_bf16() -> bool:
    """Return True if the CPU has instructions for bf16. Others emulate it, up to a hundred times more slowly."""
    import torch

    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())

"""The memory and cores that this process may really use, and what it is using."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..display import MiB


@dataclass(frozen=True)
class Host:
    memory: int
    free: int
    cores: int
    limited: bool = True
    """Whether `memory` is a container's, past which a process is killed."""


def inspect_host(root: Path, environ: Mapping[str, str]) -> Host:
    """The machine's figures, cut down to the limits of its container."""
    machine = psutil.virtual_memory()
    memory, free = machine.total, machine.available
    cores = min(psutil.cpu_count(logical=False) or math.inf, os.cpu_count() or 1)
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups(root):
        if limit := _numbers(group, "memory.max", "memory.limit_in_bytes"):
            stat = dict(line.split()[:2] for line in _text(group / "memory.stat").splitlines())
            # The page cache counts as used, but gives way.
            cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cache
            memory, free = min(memory, limit[0]), min(free, limit[0] - max(used, 0))
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    if (stated := environ.get("MEM_LIMIT", "")).isdigit() and 0 < int(stated) < memory:
        # JupyterHub and Binder state their limit here. The kernel and its server count against it.
        me = psutil.Process()
        used = sum(process.memory_info().rss for process in (me, me.parent()) if process)
        memory, free = int(stated), min(free, int(stated) - used)
    return Host(memory, max(free, 0), int(cores), limited=memory < machine.total)


def _control_groups(root: Path) -> Iterator[Path]:
    """Every cgroup folder, version 1 or 2, whose limits bind this process."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield root / "sys/fs/cgroup" / controllers / group


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in these files. No limit is written "max" or "-1", and so is left out."""
    return [int(word) for file in files for word in _text(group / file).split() if word.isdigit()]


def resident_peak() -> int:
    """The most memory that this process has had resident, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:
        # On Linux, getrusage would report the parent's peak if that was higher.
        for line in _text(Path("/proc/self/status")).splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def tunable_allocator() -> bool:
    return platform.libc_ver()[0] == "glibc"


def return_holes_above(resident: int) -> None:
    """Shapes that vary leave ever more holes in a heap that keeps what is freed."""
    if psutil.Process().memory_info().rss > resident:
        keep_freed_memory(True)


@contextmanager
def returning_freed_memory(then_keep: bool | None) -> Iterator[None]:
    """For work that is no training step: its tensors do not fit the holes that steps leave, and would grow the heap."""
    keep_freed_memory(None if then_keep is None else False)
    yield
    keep_freed_memory(then_keep)


def keep_freed_memory(keep: bool | None) -> None:
    """Choose what glibc does with a freed tensor. None leaves it as it is. Otherwise, what is free now goes back.

    Keeping it saves the page faults of getting it back, a sixth of a CPU step, but leaves holes in the heap.
    Returning it makes resident memory follow the live tensors.
    """
    if keep is not None and tunable_allocator():
        trim_threshold, mmap_threshold = -1, -3
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(mmap_threshold, 1024 * MiB if keep else MiB // 4)
            libc.mallopt(trim_threshold, 2047 * MiB if keep else MiB)
            libc.malloc_trim(0)

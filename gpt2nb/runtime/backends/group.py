"""What back ends share when their ranks meet through torch.distributed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

import psutil
import torch.distributed as distributed

TIMEOUT = timedelta(hours=6)
"""Long, since the other ranks wait while rank 0 saves to a slow disk. gloo sees a dead peer at once all the same."""

NCCL_TIMEOUT = timedelta(minutes=5)
"""For our own sums through NCCL, which learns of a dead peer only by waiting for it."""

_groups_of_one: list[object] = []
_groups_for_sums: WeakKeyDictionary[distributed.ProcessGroup, distributed.ProcessGroup] = WeakKeyDictionary()


def on_loopback() -> dict[str, str]:
    """Return the variables that keep gloo and NCCL off the network."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "NCCL_IB_DISABLE": "1"}
    return {}


def join(transport: str, rank: int, size: int, folder: Path | None) -> None:
    """Join the process group. Our own ranks meet through a file in `folder`; torchrun's meet by its variables."""
    # Optimizers import this module, and it keeps a reference to any group that exists by then. See `leave`.
    import_module("torch.distributed.nn")
    if folder is None:
        distributed.init_process_group(transport, timeout=TIMEOUT)
    else:
        store = distributed.FileStore(str(folder / "meeting"), size)
        distributed.init_process_group(transport, timeout=TIMEOUT, store=store, rank=rank, world_size=size)


def group_for_sums() -> distributed.ProcessGroup | None:
    """Return a group of the same ranks with a short timeout, for sums that all start together. Every rank must call it.

    gloo needs no such group, and gets None, which to torch means the default group.
    """
    world = cast(distributed.ProcessGroup, distributed.group.WORLD)
    if distributed.get_backend() != "gloo" and world not in _groups_for_sums:
        group: Any = distributed.new_group(timeout=NCCL_TIMEOUT)  # whose type differs between torch's releases
        _groups_for_sums[world] = group
    return _groups_for_sums.get(world)


def leave() -> None:
    """Leave the process group, so that gloo's threads end before Python shuts down.

    A thread that is still freeing a tensor by then aborts the process. They end only with the last reference to their
    group, so nothing may keep one.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def group_of_one(folder: Path) -> Iterator[None]:
    """Give a lone worker a process group, so that code written for several, with a DistributedSampler say, runs.

    If that code makes a group of its own, this one is destroyed first.
    """
    original = distributed.init_process_group

    def install(function: Callable[..., None]) -> None:
        distributed.init_process_group = function
        distributed.distributed_c10d.init_process_group = function

    def replacing(*args: Any, **kwargs: Any) -> None:
        install(original)
        leave()
        original(*args, **kwargs)

    with suppress(RuntimeError):  # most code needs no group
        join("gloo", 0, 1, folder)
        _groups_of_one.append(distributed.group.WORLD)
    install(replacing)
    try:
        yield
    finally:
        install(original)


def in_group() -> bool:
    """Return True inside a process group. `group_of_one` does not count, so a lone worker can start workers."""
    if not distributed.is_available() or not distributed.is_initialized():
        return False
    return distributed.group.WORLD not in _groups_of_one


def group_size() -> int | None:
    """Return the size of the process group that the caller is in, or that torchrun started it for."""
    if in_group():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None

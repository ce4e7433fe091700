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

PATIENCE = timedelta(hours=6)
"""The others wait while rank 0 saves to a slow disk. gloo sees a dead peer at once all the same."""

DEVICE_PATIENCE = timedelta(minutes=5)
"""For our own sums through NCCL, which learns of a dead peer only by waiting for it."""

_stand_ins: list[object] = []
_impatient: WeakKeyDictionary[distributed.ProcessGroup, distributed.ProcessGroup] = WeakKeyDictionary()


def on_loopback() -> dict[str, str]:
    """The variables that keep gloo and NCCL off the network."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "NCCL_IB_DISABLE": "1"}
    return {}


def join(transport: str, rank: int, size: int, folder: Path | None) -> None:
    """Our own ranks meet through a file. With no `folder` they are torchrun's, which meet by its variables."""
    import_module("torch.distributed.nn")  # optimizers import it, and it keeps for good any group that exists by then
    if folder is None:
        distributed.init_process_group(transport, timeout=PATIENCE)
    else:
        store = distributed.FileStore(str(folder / "meeting"), size)
        distributed.init_process_group(transport, timeout=PATIENCE, store=store, rank=rank, world_size=size)


def impatient() -> distributed.ProcessGroup | None:
    """The same ranks, for sums that follow at once on waiting for each other. Every rank must call this.

    For gloo it is None, which to torch means the default group.
    """
    world = cast(distributed.ProcessGroup, distributed.group.WORLD)
    if distributed.get_backend() != "gloo" and world not in _impatient:
        _impatient[world] = distributed.new_group(timeout=DEVICE_PATIENCE)
    return _impatient.get(world)


def leave() -> None:
    """gloo's threads end only with the last reference to their group, so keep none.

    A thread that is still letting go of a tensor when Python shuts down aborts the process.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def group_of_one(folder: Path) -> Iterator[None]:
    """So that code written for several workers, with a DistributedSampler say, also runs on one.

    It gives way to a group that the code makes for itself.
    """
    plain = distributed.init_process_group

    def install(function: Callable[..., None]) -> None:
        distributed.init_process_group = distributed.distributed_c10d.init_process_group = function

    def replacing(*args: Any, **kwargs: Any) -> None:
        install(plain)
        leave()
        plain(*args, **kwargs)

    with suppress(RuntimeError):  # most code needs no group
        join("gloo", 0, 1, folder)
        _stand_ins.append(distributed.group.WORLD)
    install(replacing)
    try:
        yield
    finally:
        install(plain)


def in_group() -> bool:
    """The group of one does not count, so a lone worker can still start workers of its own."""
    return distributed.is_available() and distributed.is_initialized() and distributed.group.WORLD not in _stand_ins


def group_size() -> int | None:
    """The size of the process group that the caller is in, or that torchrun started it for."""
    if in_group():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None

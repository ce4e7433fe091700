"""The back end for CPUs, CUDA and MPS: one process a worker, joined by torch.distributed."""

import atexit
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as distributed
from torch import Tensor

from .target import Target
from .worker import Worker

_SMALL = 2**14
_PATIENCE = timedelta(hours=6)  # the others wait while rank 0 saves to a slow disk


class GroupWorker(Worker):
    def add_up(self, tensors: Sequence[Tensor]) -> None:
        # Small tensors travel together, as each collective has a fixed cost. Large ones are not worth a copy.
        small = [each for each in tensors if each.numel() < _SMALL and each.dtype == torch.float32]
        bundle = [torch.cat([each.reshape(-1) for each in small])] if small else []
        large = [each for each in tensors if each.numel() >= _SMALL or each.dtype != torch.float32]
        for pending in [distributed.all_reduce(each, async_op=True) for each in (*bundle, *large)]:
            pending.wait()
        for each, total in zip(small, bundle[0].split([each.numel() for each in small]) if small else ()):
            each.copy_(total.view_as(each))

    def exchange(self, data: bytes) -> list[bytes]:
        gathered = [b""] * self.size
        distributed.all_gather_object(gathered, data)
        return gathered


def environment(target: Target, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that a worker process starts with."""
    result = dict(environ)
    if target.workers > 1:
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == "127.0.0.1" for each in addresses):
                result |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "NCCL_IB_DISABLE": "1"}
    if target.runtime.kind == "cuda":
        result.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # nvidia-smi's order, which `detect` went by
    return result


def processes(target: Target) -> int:
    return target.workers


def run(target: Target, index: int, folder: Path | None, work: Callable[[Worker], None]) -> None:
    """Call `work` as the worker of process `index`. With no `folder`, the caller itself is the worker."""
    kind = target.runtime.kind
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(
            kind, int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if target.inline else index
        )
        torch.cuda.set_device(device)
    if target.workers == 1:
        return work(Worker(0, 1, device))
    if not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if kind == "cuda" and distributed.is_nccl_available() else "gloo"
        meeting: dict[str, Any] = {}  # torchrun's is in the environment
        if folder:
            store = distributed.FileStore(str(folder / "meeting"), target.workers)
            meeting = {"store": store, "rank": index, "world_size": target.workers}
        distributed.init_process_group(backend, timeout=_PATIENCE, **meeting)
        atexit.register(_leave)
    return work(GroupWorker(distributed.get_rank(), target.workers, device))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()

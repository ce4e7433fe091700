"""The back end for torch-xla: TPUs, and XLA's own CPU devices.

Importing torch_xla changes global state and can query the network, so that happens only inside a worker.
"""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .target import Target
from .threads import ThreadRandom, keep_lines_whole
from .worker import Worker


def environment(target: Target, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that a worker process starts with."""
    result = dict(environ)
    if target.runtime.kind != "tpu":
        result |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(target.workers), "TPU_SKIP_MDS_QUERY": "1"}
        if target.workers > 1:  # with fewer threads, replicas starve each other inside a collective and XLA aborts
            threads = max(8, 2 * target.workers)
            result |= {
                "PJRT_CPU_ASYNC_CLIENT": "false",
                "XLA_THREAD_POOL_SIZE": str(2 * threads),
                "NPROC": str(threads),
            }
        return result
    result["PJRT_DEVICE"] = "TPU"
    if target.runtime.platform == "kaggle":  # these describe one process, and torch_xla would not overwrite them
        result.pop("TPU_PROCESS_ADDRESSES", None)
        result.pop("CLOUD_TPU_TASK_ID", None)
    return result


def processes(target: Target) -> int:
    return 1  # xmp.spawn starts the rest


def run(target: Target, index: int, folder: Path | None, work: Callable[[Worker], None]) -> None:
    import torch_xla.distributed.xla_multiprocessing as xmp

    # Colab's single chip advertises the bounds of four, so one worker must be asked for by number.
    xmp.spawn(_replica, args=(target, folder, work), nprocs=1 if target.workers == 1 else None)


def _replica(rank: int, target: Target, folder: Path | None, work: Callable[[Worker], None]) -> None:
    import torch_xla
    import torch_xla.runtime as xr

    threaded = target.workers > 1 and xr.addressable_runtime_device_count() > 1
    if threaded:
        keep_lines_whole()
    worker = XlaWorker(rank, target.workers, torch_xla.device(), target.runtime.kind == "tpu", folder, threaded)
    # The current device belongs to this thread, so the backward pass must not leave it.
    with torch.autograd.set_multithreading_enabled(False), worker.random or nullcontext():
        work(worker)


class XlaWorker(Worker):
    compiles = True

    def __init__(self, rank: int, size: int, device: torch.device, tpu: bool, folder: Path | None, threaded: bool):
        super().__init__(rank, size, device)
        self.tpu, self.folder = tpu, folder
        self.random = ThreadRandom() if threaded else None
        self._rounds = itertools.count()

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        import torch_xla.core.xla_model as xm

        if self.size == 1 or not tensors:
            return
        self.sync()  # so that the graph with the collective is the same on every replica, whatever came before
        if self.tpu:
            xm.all_reduce(xm.REDUCE_SUM, list(tensors))
            return
        # On XLA's CPU devices all_reduce aborts: each thread compiles its own module, and their ids differ.
        # An all_gather with a channel meets by that channel.
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            self.sync()
            self.barrier()  # XLA gives up on a replica that is a few seconds late
            everyone = [list(range(self.size))]
            rows = xm.all_gather(
                flat[None], groups=everyone, pin_layout=False, channel_id=1, use_global_device_ids=True
            )
            total = rows.sum(0, dtype=dtype)
            self.sync()
            for tensor, part in zip(alike, total.split([tensor.numel() for tensor in alike])):
                tensor.copy_(part.view_as(tensor))

    def exchange(self, data: bytes) -> list[bytes]:
        """Through files, which compiles nothing."""
        if self.size == 1 or self.folder is None:
            return [data]
        folder, now = self.folder, next(self._rounds)
        aside = folder / f"exchange-{self.rank}"
        aside.write_bytes(data)
        aside.replace(folder / f"exchange-{now}-{self.rank}")
        paths = [folder / f"exchange-{now}-{rank}" for rank in range(self.size)]
        while not all(path.exists() for path in paths):
            time.sleep(0.001)
        (folder / f"exchange-{now - 1}-{self.rank}").unlink(missing_ok=True)  # everyone has read it by now
        return [path.read_bytes() for path in paths]

    def sync(self) -> None:
        import torch_xla

        torch_xla.sync()

    def scalar(self, value: float) -> Tensor:
        # A lone 0 or 1 would become a constant of the graph, and two equal numbers one input.
        return torch.tensor([value, 0.0]).to(self.device)[0]

    def recomputed(self, block: nn.Module) -> Callable[..., Tensor]:
        from torch_xla.utils.checkpoint import checkpoint

        def call(x: Tensor, *rest: Any) -> Tensor:
            # This checkpoint is reentrant, so it reaches the block's weights only if an input needs a gradient.
            # From a bound method it finds those weights, to keep XLA from merging the two passes again.
            return checkpoint(block.__call__, x if x.requires_grad else x.requires_grad_(), *rest)

        return call

    def seed(self, seed: int) -> None:
        import torch_xla.core.xla_model as xm

        xm.set_rng_state(seed)
        if self.random:
            self.random.generator.manual_seed(seed)
        else:
            self.seed_host(seed)

    def peak_memory(self) -> int:
        import torch_xla.core.xla_model as xm

        return int(xm.get_memory_info(self.device)["peak_bytes_used"]) if self.tpu else super().peak_memory()

"""The back end for CPUs, CUDA and MPS: one process a worker, joined by torch.distributed."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from ...display import counted
from ...errors import Error, notice
from ..gradients import GradientSum
from ..hardware.machine import Runtime
from ..worker import Worker
from . import group
from .base import Backend, Environment, Work, release_of

_SMALL_TENSOR = 2**14  # a tensor with fewer numbers is not worth a collective of its own
_BROKEN_GLOO = "Workers cannot talk to each other on Windows with torch 2.8. `pip install --upgrade torch` mends that."


class EagerBackend(Backend):
    name = "eager"
    out_of_memory_signs = (*Backend.out_of_memory_signs, "CUBLAS_STATUS_ALLOC_FAILED")

    @classmethod
    def default_workers(cls, runtime: Runtime) -> int:
        if runtime.devices > 1 and _gloo_is_broken():
            notice(f"Only one GPU is used. {_BROKEN_GLOO}")
            return 1
        return runtime.devices

    def check(self) -> None:
        if self.joined or self.workers == 1:
            return
        if self.runtime.kind != "cpu" and self.workers > self.runtime.devices:
            raise Error(
                f"workers={self.workers} needs a GPU for each, and there is {counted(self.runtime.devices, 'GPU')}. "
                "Use fewer workers, or device='cpu'."
            )
        if _gloo_is_broken():
            raise Error(f"{_BROKEN_GLOO} Or pass workers=1.")

    def environments(self, environ: Mapping[str, str]) -> list[Environment]:
        environment = dict(environ)
        if not self.inline:
            environment |= group.on_loopback()
        if self.runtime.kind == "cuda":
            environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # nvidia-smi's order, which `detect` went by
        if release_of("torch-tpu") and not self.inline:  # `import torch` would load it, and these workers use no TPU
            environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        return [environment] * self.workers

    def run(self, index: int, folder: Path | None, work: Work) -> None:
        device = self._take_gpu(index) if self.runtime.kind == "cuda" else torch.device(self.runtime.kind)
        if self.workers == 1:
            return work(Worker(0, 1, device))
        if not distributed.is_initialized():
            nccl = device.type == "cuda" and distributed.is_nccl_available()
            group.join("cpu:gloo,cuda:nccl" if nccl else "gloo", index, self.workers, folder)
            atexit.register(group.leave)
        return work(GroupWorker(distributed.get_rank(), self.workers, device))

    def running_user_code(self, folder: Path) -> AbstractContextManager[object]:
        if self.workers == 1 and distributed.is_available() and not _gloo_is_broken():
            return group.group_of_one(folder)
        return nullcontext()

    def _take_gpu(self, index: int) -> torch.device:
        if self.inline:
            index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        torch.cuda.set_device(index)
        if sys.platform == "win32" and not self.inline:
            # When the GPU is full, Windows' driver spills into RAM and crawls. With a cap, it raises an error.
            free, total = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction(free / total)
        return torch.device("cuda", index)

    def fuses_attention(self, dropout: bool) -> bool:
        return self.runtime.kind == "cuda" or (self.runtime.kind == "cpu" and not dropout)

    @property
    def uses_host_allocator(self) -> bool:
        return self.runtime.kind == "cpu"

    @property
    def forecast_caveat(self) -> str:
        return "" if self.runtime.kind == "cpu" else super().forecast_caveat


def _gloo_is_broken() -> bool:
    return sys.platform == "win32" and release_of("torch") == (2, 8)


class GroupWorker(Worker):
    """One of several workers in a torch.distributed process group."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank, size, device)
        self._group = group.group_for_sums()

    def _start_sum(self, tensor: Tensor) -> distributed.Work:
        return distributed.all_reduce(tensor, group=self._group, async_op=True)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        # Small tensors travel together, as each collective has a fixed cost. Large ones are not worth a copy.
        small = [each for each in tensors if _is_small(each)]
        pending = [self._start_sum(each) for each in tensors if not _is_small(each)]
        if small:
            bundle = torch.cat([each.reshape(-1) for each in small])
            self._start_sum(bundle).wait()
            parts = bundle.split([each.numel() for each in small])
            torch._foreach_copy_(small, [part.view_as(each) for part, each in zip(parts, small)])
        for transfer in pending:
            transfer.wait()

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        gathered = [b""] * self.size
        distributed.all_gather_object(gathered, data)
        return gathered

    def gradient_sum(self, parameters: Mapping[str, Tensor], one_backward: bool) -> GradientSum:
        if one_backward:
            return OverlappedSum(parameters, self.all_reduce, self._start_sum)
        return GradientSum(parameters, self.all_reduce)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() < _SMALL_TENSOR and tensor.dtype == torch.float32


class OverlappedSum(GradientSum):
    """Sends each large gradient off as soon as the last backward pass is done with it.

    All ranks must send in one order, even a rank that had no rows. So a gradient waits for those ahead in the queue.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        all_reduce: Callable[[Sequence[Tensor]], None],
        start_sum: Callable[[Any], distributed.Work],
    ) -> None:
        super().__init__(parameters, all_reduce)
        self._start_sum = start_sum
        self._large = [each for each in parameters.values() if not _is_small(each)]
        self._in_last_pass = False
        for parameter in self._large:
            parameter.register_post_accumulate_grad_hook(self._send_ready)

    def begin(self, totals: Tensor) -> None:
        super().begin(totals)
        self._queue = list(self._large)  # its end goes first, as the backward pass starts from there
        self._ready: set[Tensor] = set()
        self._pending: list[distributed.Work] = []

    def backward(self, loss: Tensor, figures: Tensor, last: bool) -> None:
        self._in_last_pass = last
        super().backward(loss, figures, last)

    def _send_ready(self, parameter: Tensor) -> None:
        if self._in_last_pass:
            self._ready.add(parameter)
            while self._queue and self._queue[-1] in self._ready:
                self._send_next()

    def _send_next(self) -> None:
        self._pending.append(self._start_sum(self._queue.pop().grad))

    def reduce(self, signals: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        while self._queue:
            self._send_next()
        gradients = self._gradients()
        totals = torch.cat([self._totals, signals])
        self._all_reduce([*filter(_is_small, gradients.values()), totals])
        for transfer in self._pending:
            transfer.wait()
        return gradients, totals

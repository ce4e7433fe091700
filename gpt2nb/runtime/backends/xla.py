"""The back end for torch-xla, which Kaggle and older Colab images have.

Importing torch_xla changes global state and can query the network, so that happens only inside a worker.
"""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from ...errors import Error
from ..hardware.machine import Trouble
from .base import Environment, Work, release_of
from .threads import ThreadRandom, keep_lines_whole
from .tpu import TpuBackend, TpuWorker

_RELEASES = ((2, 8), (2, 9))  # each works only with the torch of the same number
_POLL_SECONDS = 0.05
_SECONDS_TO_FIND_THE_DEAD_RANK = 5


class XlaBackend(TpuBackend):
    name = "xla"
    title = "XLA"
    device_type = "xla"

    @classmethod
    def suits_torch(cls) -> bool:
        return release_of("torch") in _RELEASES

    @classmethod
    def trouble(cls, kind: str) -> Trouble | None:
        torch_release = release_of("torch")
        xla_release = release_of("torch-xla")
        if xla_release and xla_release == torch_release:
            return None
        problem = "torch-xla is not installed"
        if xla_release:
            problem = f"torch-xla {_dotted(xla_release)} does not work with torch {_dotted(torch_release)}"
        package = "torch-xla[tpu]" if kind == "tpu" else "torch-xla"
        if cls.suits_torch():
            return Trouble(problem, f'pip install "{package}=={_dotted(torch_release)}.*"')
        if release_of("torch-tpu"):
            return Trouble(problem, "device='torchtpu', for the runtime that is installed")
        last = _dotted(_RELEASES[-1])
        return Trouble(problem, f'pip install "torch=={last}.*" "{package}=={last}.*", in an environment of its own')

    @staticmethod
    def caller_holds_chip() -> bool:
        torch_xla = sys.modules.get("torch_xla")
        return bool(torch_xla and torch_xla._XLAC._xla_runtime_is_initialized())

    def environments(self, environ: Mapping[str, str]) -> list[Environment]:
        environment = self.base_environment(environ)
        if self.on_tpu:
            environment["PJRT_DEVICE"] = "TPU"
        else:
            environment |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(self.workers)}
        if not self.on_tpu and self.workers > 1:  # with fewer threads, replicas starve inside a collective and abort
            threads = max(8, 2 * self.workers)
            environment["PJRT_CPU_ASYNC_CLIENT"] = "false"
            environment |= {"XLA_THREAD_POOL_SIZE": str(2 * threads), "NPROC": str(threads)}
        return [environment]  # xmp.spawn starts the rest

    def run(self, index: int, folder: Path | None, work: Work) -> None:
        import torch_xla.distributed.xla_multiprocessing as xmp

        if self.workers == 1:  # Colab's single chip advertises the bounds of four, so one must be asked for by number
            xmp.spawn(_replica, args=(self, folder, work), nprocs=1)
            return
        if callable(signal.getsignal(signal.SIGTERM)):  # the ranks inherit this, and are told to save by a file
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        watcher = threading.Thread(target=_end_as_the_first_failing_child, daemon=True)
        watcher.start()
        try:
            xmp.spawn(_replica, args=(self, folder, work))
        except BrokenProcessPool:
            watcher.join(_SECONDS_TO_FIND_THE_DEAD_RANK)
            raise

    @property
    def gradient_copies(self) -> int:
        return 0 if self.on_tpu else 2 + self.workers  # a TPU updates in place, and has a real all_reduce


def _dotted(release: tuple[int, ...] | None) -> str:
    return ".".join(map(str, release or ()))


def _end_as_the_first_failing_child() -> None:
    """Wait until a rank dies, and end this process with the same signal or exit code.

    The caller sees only this process, and xmp.spawn's pool neither says how a rank died nor always stops waiting.
    """
    children: set[multiprocessing.process.BaseProcess] = set()
    codes: list[int] = []
    while not codes:
        children.update(multiprocessing.active_children())
        time.sleep(_POLL_SECONDS)
        codes = [child.exitcode for child in children if child.exitcode]
    # The pool ends the other ranks with SIGTERM, so any other code is the cause.
    code = next((each for each in codes if each != -signal.SIGTERM), -signal.SIGTERM)
    if code < 0:
        faulthandler.disable()
        signal.raise_signal(-code)
    os._exit(abs(code))


def _replica(rank: int, backend: XlaBackend, folder: Path | None, work: Work) -> None:
    """Make the worker of one rank, and call `work` with it. xmp.spawn calls this in each of its replicas."""
    import torch_xla
    import torch_xla.runtime as xr

    if backend.on_tpu and "XLA_PERSISTENT_CACHE_PATH" not in os.environ:  # XLA's CPU devices cannot store programs
        with suppress(OSError, AssertionError):  # it is too late where the caller has computed, under workers=0
            cache = backend.compile_cache() / f"rank-{rank}"
            cache.mkdir(parents=True, exist_ok=True)
            xr.initialize_cache(str(cache))
    worker = XlaWorker(rank, backend.workers, torch_xla.device(), backend.on_tpu, folder)
    if backend.workers > 1 and xr.addressable_runtime_device_count() > 1:  # the replicas are threads
        keep_lines_whole()
        worker.random = ThreadRandom()
    # The current device belongs to this thread, so the backward pass must not leave it.
    with torch.autograd.set_multithreading_enabled(False), worker.random or nullcontext():
        work(worker)


class XlaWorker(TpuWorker):
    lag = 1
    random: ThreadRandom | None = None

    @property
    def fused_optimizer(self) -> bool:
        return False

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        import torch_xla.core.xla_model as xm

        if self.size == 1 or not tensors:
            return
        if not self.in_lockstep:
            self.sync()  # so that the graph with the collective is the same on every replica, whatever came before
        if self.on_tpu:
            xm.all_reduce(xm.REDUCE_SUM, list(tensors))
            return
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            self._sum_by_gathering([tensor for tensor in tensors if tensor.dtype == dtype])

    def _sum_by_gathering(self, tensors: list[Tensor]) -> None:
        """Sum by all_gather. On XLA's CPU devices all_reduce aborts, as each thread's module has another id."""
        import torch_xla.core.xla_model as xm

        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self.sync()
        self.barrier()  # XLA gives up on a replica that is a few seconds late
        everyone = [list(range(self.size))]
        rows = xm.all_gather(flat[None], groups=everyone, pin_layout=False, channel_id=1, use_global_device_ids=True)
        total = rows.sum(0, dtype=flat.dtype)
        self.sync()
        for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(part.view_as(tensor))

    def sync(self) -> None:
        import torch_xla

        torch_xla.sync()

    def compilations(self) -> int:
        import torch_xla.debug.metrics as metrics

        timings = metrics.metric_data("CompileTime")  # their count comes first
        return int(timings[0]) if timings else 0

    def set_precision(self, precision: str) -> None:
        import torch_xla

        # A TPU multiplies fp32 in bf16 by default. The public setter would log a warning that it may change.
        torch_xla._XLAC._xla_set_mat_mul_precision("highest" if precision == "fp32" else "default")

    def recomputed(self, block: nn.Module, contexts: object = None) -> Callable[..., Tensor]:
        from torch_xla.utils.checkpoint import checkpoint

        def call(x: Tensor, *rest: object) -> Tensor:
            # This checkpoint is reentrant, so it reaches the block's weights only if an input needs a gradient.
            # From a bound method it finds those weights, to keep XLA from merging the two passes again.
            if any(getattr(each, "carries_gradients", False) for each in rest):
                raise Error(
                    "This model's blocks share keys or have embeddings of their own, and torch-xla's recomputing would "
                    "lose their gradients. Pass recompute=0, or use TorchTPU."
                )
            if not x.requires_grad:
                x.requires_grad_()
            return checkpoint(block.__call__, x, *rest)

        return call

    def seed(self, seed: int) -> None:
        import torch_xla.core.xla_model as xm

        xm.set_rng_state(seed)
        if self.random:  # the replicas are threads, which share the process's RNGs
            self.random.generator.manual_seed(seed)
        else:
            self.seed_host(seed)

    def peak_memory(self) -> int:
        import torch_xla.core.xla_model as xm

        return int(xm.get_memory_info(self.device)["peak_bytes_used"]) if self.on_tpu else super().peak_memory()

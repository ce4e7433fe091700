"""The back end for TorchTPU, which Colab's TPU image has: one process a chip, joined by torch.distributed."""

import io
import json
import socket
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout, suppress
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import Error
from ..gradients import GradientSum
from ..hardware.machine import Trouble
from . import group
from .base import Environment, Work, release_of
from .tpu import TpuBackend, TpuWorker

_FIRST_TORCH = (2, 11)
_LAST_TORCH = (2, 15)  # torch_tpu 0.3 ships one library for each torch, and fails to load with 2.16
_PLUGIN = "xla-cpu-pjrt"  # XLA's CPU plugin, which takes libtpu's place where there is no TPU
_PLUGIN_FILE = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
_ASK_FOR_LAUNCH_VARIABLES = (
    "import json, os, sys, torch; torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=int(sys.argv[1]));"
    "print(json.dumps({name: value for name, value in os.environ.items() if name.startswith('TORCH_TPU_')}))"
)


class TorchTpuBackend(TpuBackend):
    name = "torchtpu"
    title = "TorchTPU"
    device_type = "tpu"
    noise = ("<TorchTpu/", "//TorchTpu/")  # as its versions 0.2 and 0.3 begin a warning

    @classmethod
    def suits_torch(cls) -> bool:
        return _FIRST_TORCH <= (release_of("torch") or ()) <= _LAST_TORCH

    @classmethod
    def trouble(cls, kind: str) -> Trouble | None:
        if not release_of("torch-tpu"):
            if release_of("torch-xla") == release_of("torch"):
                return Trouble("TorchTPU is not installed", "device='xla', for the runtime that is installed")
            where = "" if sys.version_info >= (3, 13) else ", on Python 3.13 or later"
            return Trouble("TorchTPU is not installed", f"pip install torch-tpu{where}")
        if kind != "tpu" and not release_of(_PLUGIN):
            return Trouble("there is no TPU, and XLA's CPU plugin is not installed", f"pip install --no-deps {_PLUGIN}")
        return None

    @staticmethod
    def caller_holds_chip() -> bool:
        tpu = getattr(torch, "tpu", None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchTPU calls this function experimental
            return bool(tpu and tpu.is_initialized())

    def environments(self, environ: Mapping[str, str]) -> list[Environment]:
        environment = self.base_environment(environ)
        environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # `run` loads it, quietly
        environment.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # or it logs the statistics of its cache
        # By default each operation is a program. It would also cut a fused step wherever it sees operations repeat.
        environment.setdefault("TORCH_TPU_DEFER_AND_FUSE", "1")
        environment.setdefault("TORCH_TPU_INTERNAL_DETECT_REPEATED_OPS", "none")
        with suppress(OSError):
            self.compile_cache().mkdir(parents=True, exist_ok=True)
            environment.setdefault("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", str(self.compile_cache()))
        if not self.on_tpu:
            environment["TPU_LIBRARY_PATH"] = str(metadata.distribution(_PLUGIN).locate_file(_PLUGIN_FILE))
        if self.workers == 1:
            return [environment]
        environment |= group.on_loopback()
        if not self.on_tpu:
            return [environment] * self.workers
        environment |= self._launch_variables(environment)
        return [environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(self.workers)]

    def _launch_variables(self, environment: Environment) -> Environment:
        """Get the variables by which several chips meet. TorchTPU sets them once a process, so a new one asks."""
        command = [sys.executable, "-P", "-c", _ASK_FOR_LAUNCH_VARIABLES, str(self.workers)]
        loading = environment | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
        done = subprocess.run(command, env=loading, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise Error(f"TorchTPU cannot start {self.workers} chips: {reason}. Pass workers=1 to use one.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        sizes = {"WORLD_SIZE": str(self.workers), "LOCAL_WORLD_SIZE": str(self.workers)}
        return json.loads(done.stdout.splitlines()[-1]) | meeting | sizes

    def run(self, index: int, folder: Path | None, work: Work) -> None:
        warnings.filterwarnings("ignore", "(<|//)TorchTpu/")  # it calls most of its own interface experimental
        # Under autocast it reads `.grad` of what is no leaf, and the warning names whoever called the operator.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor", module="gpt2nb|torch|transformers")
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            from torch_tpu import _loader

            _loader.load()
            if not self.on_tpu:
                _loader._init_device("tpu")  # which it does by itself only where it sees a chip
        if self.workers > 1:  # tpu_dist does not start on the CPU plugin
            group.join("tpu_dist" if self.on_tpu else "gloo", index, self.workers, folder)
        # Its fused attention is a call that only a TPU has.
        with nullcontext() if self.on_tpu else sdpa_kernel(SDPBackend.MATH):
            device = torch.empty(0, device="tpu").device
            work(TorchTpuWorker(index, self.workers, device, self.on_tpu, folder))

    @property
    def gradient_copies(self) -> int:
        return 1 if self.on_tpu else 3


class TorchTpuWorker(TpuWorker):
    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        if self.size == 1:
            return
        self.sync()  # so that the program with the collective is the same on every rank, whatever came before
        for tensor in tensors:
            if self.on_tpu:
                distributed.all_reduce(tensor)
            else:
                on_host = tensor.cpu()
                distributed.all_reduce(on_host)
                tensor.copy_(on_host)

    def gradient_sum(self, parameters: Mapping[str, Tensor], one_backward: bool) -> GradientSum:
        return FlatSum(parameters, self.all_reduce, self.sync)

    def sync(self) -> None:
        torch.accelerator.synchronize()

    def compilations(self) -> int:
        from torch_tpu._internal.device._device_module import TpuDeviceModule

        return int(TpuDeviceModule._get_cache_misses())

    def set_precision(self, precision: str) -> None:
        torch.set_float32_matmul_precision("highest" if precision == "fp32" else "medium")

    def peak_memory(self) -> int:
        return torch.accelerator.max_memory_allocated() if self.on_tpu else super().peak_memory()


class FlatSum(GradientSum):
    """Keeps the totals and all gradients in one tensor.

    TorchTPU ends a program at each tensor that is still alive. With one result, the forward and backward pass are one
    program; with a `.grad` for each weight, they are about twenty for each block.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], all_reduce: Callable[[Sequence[Tensor]], None], sync: Callable[[], None]
    ) -> None:
        super().__init__(parameters, all_reduce)
        self._sync = sync
        self._flat: Tensor | None = None

    def _allocate(self) -> None:
        """Keep no `.grad`, since the flat tensor takes their place."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def backward(self, loss: Tensor, figures: Tensor, last: bool) -> None:
        loss.backward()
        self._add(figures)

    def _add(self, figures: Tensor) -> None:
        """Move each `.grad`, and `figures`, into the flat tensor."""
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters.values()]
        flat = torch.cat([*(each.flatten().float() for each in gradients), figures])
        self._flat = flat if self._flat is None else self._flat + flat
        self._allocate()

    def reduce(self, signals: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        if self._flat is None:  # this worker had no rows
            self._add(self._totals)
        assert self._flat is not None
        self._sync()
        self._all_reduce([self._flat, signals])
        sizes = [each.numel() for each in self.parameters.values()]
        *parts, totals = self._flat.split([*sizes, len(self._totals)])
        gradients = {}
        for (name, parameter), part in zip(self.parameters.items(), parts):
            gradients[name] = part.view_as(parameter).to(parameter.dtype)
        return gradients, torch.cat([totals, signals])

    def clear(self) -> None:
        self._flat = None

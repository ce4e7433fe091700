"""What torch-xla and TorchTPU share. Both compile with XLA, for a TPU or, to be tested without one, for the CPU."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import torch

from ...errors import Error
from ...files import cache_folder
from ..hardware.machine import Trouble
from ..worker import Worker
from .base import Backend, Environment

_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"
_POLL_SECONDS = 0.001
_ACTIVATION_SHARE = 0.6  # docs/benchmarks.md has the compiler's figures


class TpuBackend(Backend):
    compiles = True
    out_of_memory_signs = (
        *Backend.out_of_memory_signs,
        "RESOURCE_EXHAUSTED",
        "Error loading program",
        "Error allocating device buffer",
    )
    title: ClassVar[str]
    """The runtime's name in messages."""
    device_type: ClassVar[str]
    """The `device.type` of its tensors."""

    @classmethod
    @abstractmethod
    def trouble(cls, kind: str) -> Trouble | None:
        """Say why the installed packages cannot run it on this kind of hardware, or return None if they can."""

    @classmethod
    @abstractmethod
    def suits_torch(cls) -> bool:
        """Return True if some release of the runtime works with the torch that is installed."""

    @staticmethod
    @abstractmethod
    def caller_holds_chip() -> bool:
        """Return True if this process has started the runtime, without starting it."""

    @property
    def on_tpu(self) -> bool:
        return self.runtime.kind == "tpu"

    def check(self) -> None:
        if self.joined:
            raise Error(f"{self.title} starts its own workers. Run this script with python, not torchrun.")
        if self.on_tpu and self.workers not in (1, self.runtime.devices):
            choices = " or ".join(f"workers={each}" for each in sorted({1, self.runtime.devices}))
            raise Error(
                f"{self.title} runs on one TPU device or on all {self.runtime.devices}, not on {self.workers}. "
                f"Use {choices}."
            )

    def check_device_is_free(self) -> None:
        if self.on_tpu and self.caller_holds_chip():
            raise Error(
                "This process has claimed the TPU, which serves one process at a time. Moving a tensor to it does "
                "that. With TorchTPU, so does any backward pass, even on the CPU, and torch.manual_seed. Restart the "
                "kernel, seed with torch.default_generator.manual_seed, and leave the rest to the functions that you "
                "launch. Or pass workers=0 to train in this process."
            )

    def base_environment(self, environ: Mapping[str, str]) -> Environment:
        """Return `environ` with the variables that both runtimes need."""
        environment = dict(environ)
        if not self.on_tpu:
            # XNNPACK keeps a packed matrix by its address, and uses it again for the next one that lies there.
            xla_flags = f"{environ.get('XLA_FLAGS', '')} --xla_cpu_use_xnnpack=false"
            return environment | {"TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": xla_flags.strip()}
        # `import jax` turns this barrier on. It makes ranks run the same programs, but only rank 0 samples.
        flags = [each for each in environ.get("LIBTPU_INIT_ARGS", "").split() if not each.startswith(_LAUNCH_BARRIER)]
        environment["LIBTPU_INIT_ARGS"] = " ".join([*flags, f"{_LAUNCH_BARRIER}=false"])
        if self.runtime.platform == "kaggle":  # these describe one process, and the runtime would not overwrite them
            environment.pop("TPU_PROCESS_ADDRESSES", None)
            environment.pop("CLOUD_TPU_TASK_ID", None)
        return environment

    def compile_cache(self) -> Path:
        return cache_folder() / "compiled" / f"{self.name}-{self.runtime.kind}-torch-{torch.__version__}"

    @property
    def label(self) -> str:
        return self.runtime.name if self.on_tpu else f"{self.runtime.name} through {self.title}"

    @property
    def precisions(self) -> tuple[str, ...]:
        return self.runtime.precision, "fp32", "bf16"

    @property
    def activation_share(self) -> float:
        return _ACTIVATION_SHARE if self.on_tpu else 1.0

    @property
    def forecast_caveat(self) -> str:
        if self.on_tpu:
            return "This forecast follows two figures from the TPU's compiler, and has not been measured on a TPU."
        return super().forecast_caveat

    @property
    def gauge_misses_activations(self) -> bool:
        return self.on_tpu  # the runtime counts buffers, and not the room that a running program reserves


class TpuWorker(Worker):
    compiles = True

    def __init__(self, rank: int, size: int, device: torch.device, on_tpu: bool, folder: Path | None) -> None:
        super().__init__(rank, size, device)
        self.on_tpu = on_tpu
        self.fixed_shapes = True
        self._folder = folder
        self._rounds = itertools.count()

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Exchange bytes through files, since a collective on the device would compile a program."""
        if self.size == 1 or self._folder is None:
            return [data]
        number = next(self._rounds)
        paths = [self._folder / f"exchange-{number}-{rank}" for rank in range(self.size)]
        unfinished = self._folder / f"exchange-{self.rank}"
        unfinished.write_bytes(data)
        unfinished.replace(paths[self.rank])
        while not all(path.exists() for path in paths):
            time.sleep(_POLL_SECONDS)
        previous = self._folder / f"exchange-{number - 1}-{self.rank}"
        previous.unlink(missing_ok=True)  # everyone has read it by now
        return [path.read_bytes() for path in paths]

"""From the `device` and `workers` that a user asked for to where the work will run."""

import importlib
import math
import os
import sys
from dataclasses import dataclass
from typing import Any

from ..display import counted
from ..errors import Error, notice
from ..settings import Settings
from .detect import Runtime, detect, xla_trouble


@dataclass(frozen=True)
class Target:
    runtime: Runtime
    backend: str
    """The name of a module in this package that has `environment`, `processes` and `run`."""
    workers: int
    inline: bool = False
    """Whether the caller is itself a worker, under `workers=0` or torchrun."""

    @property
    def module(self) -> Any:
        return importlib.import_module(f"{__package__}.{self.backend}")

    @property
    def joined(self) -> bool:
        return self.inline and self.workers > 1

    @property
    def name(self) -> str:
        return self.runtime.name + " through XLA" * (self.backend == "xla" and self.runtime.kind != "tpu")

    @property
    def leads(self) -> bool:
        """Whether this process is the one that hears from rank 0."""
        if self.joined and (group := _existing_group()):
            return bool(group.get_rank() == 0)
        return not self.joined or os.environ.get("RANK") == "0"

    @property
    def allocator_is_ours(self) -> bool:
        """Whether tensors come from the C library's heap, in a process that does nothing else."""
        return self.runtime.kind == "cpu" and self.backend == "eager" and not self.inline

    @property
    def local_workers(self) -> int:
        """How many workers share this machine."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.workers)) if self.joined else self.workers

    @property
    def free(self) -> int:
        """The bytes that are free for each worker. Those on a CPU share its memory."""
        return self.runtime.free // (self.local_workers if self.runtime.kind == "cpu" else 1)

    def share(self, batch_size: int | None) -> int:
        """The most rows of a batch that one worker gets."""
        return math.ceil((batch_size or 1) / self.workers)


def choose_target(device: str | None, workers: int | None, runtime: Runtime | None = None) -> Target:
    """`runtime` describes another machine, for planning."""
    device = device or (None if runtime else os.environ.get("GPT2NB_DEVICE") or None)
    Settings(device=device, workers=workers)
    group = None if runtime else _existing_group_size()
    if device == "xla" and runtime is None and (trouble := xla_trouble()):
        raise Error("device='xla' cannot work, as {}. Fix it with: {}".format(*trouble))
    runtime = _hardware(device, runtime or detect())
    backend = "xla" if device == "xla" or runtime.kind == "tpu" else "eager"
    if group is not None:
        if backend == "xla":
            raise Error("XLA starts its own workers. Run this script with python, not torchrun.")
        if workers not in (None, group):
            raise Error(f"workers={workers}, but this process is one of a group of {group}. Leave `workers` out.")
        return Target(runtime, backend, group, inline=True)
    count = runtime.devices if workers is None else max(workers, 1)
    if runtime.kind == "tpu" and count not in (1, runtime.devices):
        choices = " or ".join(f"workers={each}" for each in sorted({1, runtime.devices}))
        raise Error(f"XLA runs on one TPU device or on all {runtime.devices}, not on {count}. Use {choices}.")
    if runtime.kind in ("cuda", "mps") and count > runtime.devices:
        raise Error(
            f"workers={count} needs a GPU for each, and there is {counted(runtime.devices, 'GPU')}. "
            "Use fewer workers, or device='cpu'."
        )
    return Target(runtime, backend, count, inline=workers == 0)


def _hardware(device: str | None, found: Runtime) -> Runtime:
    if device == "cpu" or (device == "xla" and found.kind != "tpu"):
        return found.on_cpu()
    if device not in (None, "xla", found.kind):
        raise Error(f"device={device!r} was asked for, but this is: {found.name}. {found.reason} Leave `device` out.")
    if found.fix and device:
        raise Error(f"device={device!r} cannot work. {found.reason}")
    if found.fix:
        notice(f"Running on the CPU, far more slowly than need be. {found.reason}")
        return found.on_cpu()
    return found


def _existing_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _existing_group_size() -> int | None:
    if group := _existing_group():
        return int(group.get_world_size())
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None

"""The interface of a back end. `Backend` is the caller's half; `Worker`, in worker.py, is the half on the device."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import ClassVar

import torch.distributed as distributed

from ...display import counted
from ..hardware.machine import Runtime
from ..worker import Worker
from .group import in_group

Environment = dict[str, str]
Work = Callable[[Worker], None]

_ROWS_FOR_A_BUSY_DEVICE = 8


@dataclass(frozen=True)
class Backend(ABC):
    """A number of workers on some hardware, and how to run them there."""

    runtime: Runtime
    workers: int
    inline: bool = False
    """Whether the caller is itself a worker, under `workers=0` or torchrun."""

    name: ClassVar[str]
    compiles: ClassVar[bool] = False
    """Whether it records operations and compiles them, once for each new shape."""
    out_of_memory_signs: ClassVar[tuple[str, ...]] = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "std::bad_alloc",
        "MemoryError",
    )
    noise: ClassVar[tuple[str, ...]] = ()
    """Printed lines that hold one of these are not passed on to the caller."""

    # Whether it can run

    @classmethod
    def default_workers(cls, runtime: Runtime) -> int:
        return runtime.devices

    @abstractmethod
    def check(self) -> None:
        """Refuse a number of workers that cannot run."""

    def check_device_is_free(self) -> None:  # noqa: B027 - most devices can be shared
        """Refuse to start workers if the caller holds what they need."""

    def is_out_of_memory(self, error: str) -> bool:
        return any(sign in error for sign in self.out_of_memory_signs)

    # Starting ranks

    @abstractmethod
    def environments(self, environ: Mapping[str, str]) -> list[Environment]:
        """Return the variables of each process to start: one for each worker, or one that starts the rest."""

    @abstractmethod
    def run(self, index: int, folder: Path | None, work: Work) -> None:
        """Call `work` with each worker of process number `index`. With no `folder`, that process is the caller."""

    def running_user_code(self, folder: Path) -> AbstractContextManager[object]:
        """Return the context in which a worker process calls a launched function. Training does without it."""
        return nullcontext()

    # What the planner asks

    @property
    def precisions(self) -> tuple[str, ...]:
        """The precisions that it can train in, with the default first."""
        return self.runtime.precision, "fp32", "bf16", "fp16"

    def fuses_attention(self, dropout: bool) -> bool:
        """Return True if attention is one fused kernel, which never stores the whole attention matrix."""
        return False

    @property
    def gradient_copies(self) -> int:
        """How many more tensors of each weight's size the update needs."""
        return 0

    @property
    def activation_share(self) -> float:
        """The share of the memory of the activations and the loss that is left once a compiler has fused them."""
        return 1.0

    @property
    def uses_host_allocator(self) -> bool:
        """Whether tensors come straight from the C library's heap."""
        return False

    @property
    def gauge_misses_activations(self) -> bool:
        """Whether `Worker.peak_memory` leaves out what lives only within a step."""
        return False

    @property
    def forecast_caveat(self) -> str:
        """What a plan says of its forecast, if that was never compared with a measurement."""
        return "This forecast has not been measured on such hardware."

    # The same for all

    @property
    def label(self) -> str:
        return self.runtime.name

    @property
    def joined(self) -> bool:
        """Whether every rank runs the user's script, as under torchrun."""
        return self.inline and self.workers > 1

    @property
    def leads(self) -> bool:
        """Whether this process is the one that hears from rank 0."""
        if not self.joined:
            return True
        return distributed.get_rank() == 0 if in_group() else os.environ.get("RANK") == "0"

    @property
    def local_workers(self) -> int:
        """How many workers share this machine."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.workers)) if self.joined else self.workers

    @property
    def free(self) -> int:
        """The bytes that are free for each worker. Those on a CPU share its memory."""
        sharers = self.local_workers if self.runtime.kind == "cpu" else 1
        return self.runtime.free // sharers

    def share(self, batch_size: int) -> int:
        """Return the most rows of a batch that one worker gets."""
        return math.ceil(batch_size / self.workers)

    def batch_advice(self, batch_size: int) -> str:
        """Return advice if the default batch leaves the devices nearly idle, and otherwise an empty string."""
        if self.runtime.kind == "cpu" or self.workers == 1 or self.share(batch_size) > 1:
            return ""
        busy = _ROWS_FOR_A_BUSY_DEVICE * self.workers
        return (
            f"The default batch of {counted(batch_size, 'row')} gives each of {self.workers} devices one row at most. "
            f"batch_size={busy} would keep them busy, but changes what is learned, so the choice is yours."
        )


def release_of(package: str) -> tuple[int, ...] | None:
    """Return the first two numbers of a package's version, or None if it is not installed."""
    try:
        return tuple(int(each) for each in metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return None

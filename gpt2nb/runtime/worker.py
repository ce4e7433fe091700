"""What a launched function is given. This class is one ordinary device; back ends override what differs."""

import os
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, Subset

from ..errors import Error
from . import placement
from .gradients import GradientSum
from .host import resident_peak
from .pickling import from_bytes, to_bytes

T = TypeVar("T")
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Link:
    """A worker's line to whoever started it."""

    send: Callable[[Any], None]
    stop_requested: Callable[[], bool]


@contextmanager
def own_random_state() -> Iterator[None]:
    """Training seeds every step. In the caller's process, that must not decide what the caller draws next."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)


class Worker:
    """One of `size` copies of a function, each with its own `device`.

    Every worker must make the same calls to `sum`, `gather`, `barrier` and `step`, in the same order.
    """

    link: Link
    in_caller = False
    """Whether its arguments are the caller's own objects, and not copies."""
    in_lockstep = False
    """Whether all ranks are known to run the same operations, as they do in a training step."""
    compiles = False
    """Whether it only records operations until `sync`, and compiles each new shape."""
    lag = 0
    """How many steps late their results are best read, so that the device works while the host records the next."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.fixed_shapes = device.type == "mps"  # which keeps a graph for each shape that it has seen
        self._aligned: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"Worker(rank={self.rank}, size={self.size}, device='{self.device}')"

    def tensor(self, data: object, dtype: torch.dtype | None = None) -> Any:
        """Numbers, lists or arrays as a tensor on this device, also inside containers. Integers stay integers."""
        return placement.as_tensors(data, self.device, dtype)

    def move(self, obj: T) -> T:
        """A tensor, a module or any nest of them, on this device. Tied weights stay tied."""
        return placement.move(obj, self.device)

    def sum(self, tensor: object) -> Tensor:
        """The sum of every worker's tensor, as a new one."""
        total: Tensor = self.tensor(tensor).detach().clone(memory_format=torch.contiguous_format)
        total = total.long() if total.dtype == torch.bool else total
        self.barrier()  # a device's own collective would not wait long for a worker that is busy
        self.all_reduce([total])
        return total

    def gather(self, obj: T) -> list[T]:
        """Every worker's object, by rank, with tensors on the CPU."""
        return [from_bytes(each) for each in self.all_gather_bytes(to_bytes(obj))]

    def shard(self, items: Iterable[T]) -> Sequence[T]:
        """This worker's part of a sequence, tensor or dataset: every `size`th item, so that none is repeated or lost.

        Parts can differ in length by one, so do not call `step` once an item.
        """
        if isinstance(items, Dataset) and isinstance(items, Sized) and not isinstance(items, IterableDataset):
            return cast(Sequence[T], Subset(items, range(self.rank, len(items), self.size)))
        if isinstance(items, list | tuple | range | Tensor | np.ndarray):
            return cast(Sequence[T], items[self.rank :: self.size])
        return list(islice(items, self.rank, None, self.size))

    def barrier(self) -> None:
        """Wait until every worker has come this far."""
        self.all_gather_bytes(b"")

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Average the gradients over the workers, step, and sync. The first call also hands out rank 0's weights."""
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        if any(each.device.type != self.device.type for each in parameters):
            raise Error(
                f"The optimizer holds weights that are not on {self.device}. "
                "Call model = worker.move(model) first, and make the optimizer after that."
            )
        if self.size > 1:
            with torch.no_grad():
                if optimizer not in self._aligned:
                    self._aligned.add(optimizer)
                    self.barrier()
                    self.all_reduce([each.detach().mul_(float(self.rank == 0)) for each in parameters])
                self._average_gradients(parameters)
        optimizer.step()
        self.sync()

    def _average_gradients(self, parameters: list[Tensor]) -> None:
        # A weight that only some workers used still needs a gradient on all of them.
        used = self.all_gather_bytes(bytes(each.grad is not None for each in parameters))
        gradients = []
        for parameter, *users in zip(parameters, *used):
            if any(users):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(parameter.grad.div_(self.size))
        self.all_reduce(gradients)

    # The rest is what a back end gives the training loop, and is not public.

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the workers."""

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return [data]

    def gradient_sum(self, parameters: Mapping[str, Tensor], one_backward: bool) -> GradientSum:
        """`one_backward` promises that a backward pass reaches each weight once at most."""
        return GradientSum(parameters, self.all_reduce)

    def sync(self) -> None:
        """Run whatever the device has only recorded so far."""

    def compilations(self) -> int:
        """How many programs it has compiled."""
        return 0

    def numbers(self, values: Sequence[float]) -> Tensor:
        """Values that change from step to step, as a tensor. Give two or more: XLA compiles a lone 0 or 1 in."""
        return torch.tensor(values, dtype=torch.float32).to(self.device, non_blocking=self.device.type == "cuda")

    def scalar(self, value: float) -> Tensor | float:
        """One such value, in the form that this device takes without compiling again."""
        return self.numbers([value, 0.0])[0] if self.compiles else value

    @property
    def fused_optimizer(self) -> bool:
        """Whether torch's fused AdamW runs here, and can be told on the device to skip a step."""
        return self.device.type != "mps"

    def set_precision(self, precision: str) -> None:
        """Before the first product. On a device where fp32 products are not exact by default, "fp32" makes them so."""
        if precision != "fp32" and self.device.type == "cpu" and not self.in_caller:
            # oneDNN keeps half a MiB for each shape of product, up to 1,024 of them, and dialogues have many shapes.
            for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(name, "64")

    def autocast(self, precision: str) -> AbstractContextManager[object]:
        if precision == "fp32":
            return nullcontext()
        # Each weight is cast once a pass, so the cache would only keep copies alive.
        return torch.autocast(self.device.type, HALF_TYPES[precision], cache_enabled=False)

    def recomputed(self, block: nn.Module) -> Callable[..., Tensor]:
        """`block`, keeping only its input and running again in the backward pass."""
        from torch.utils.checkpoint import checkpoint

        return partial(checkpoint, block, use_reentrant=False)

    def seed(self, seed: int) -> None:
        self.seed_host(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def seed_host(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)

    def peak_memory(self) -> int:
        """The most bytes that this worker has taken from its device."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return torch.mps.driver_allocated_memory() if self.device.type == "mps" else resident_peak()

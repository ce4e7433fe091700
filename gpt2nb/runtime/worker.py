"""The `Worker` that a launched function is given. It stands for one plain device; back ends override what differs."""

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
from .hardware.host import resident_peak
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
    """Restore the RNG state after this block, so that training's seeds do not decide what the caller draws next."""
    python = random.getstate()
    numpy = np.random.get_state()
    cpu = torch.get_rng_state()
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
        self.rank = rank
        self.size = size
        self.device = device
        self.fixed_shapes = device.type == "mps"  # which keeps a graph for each shape that it has seen
        self._has_stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"Worker(rank={self.rank}, size={self.size}, device='{self.device}')"

    def tensor(self, data: object, dtype: torch.dtype | None = None) -> Any:
        """Turn numbers, lists or arrays into tensors on this device, also inside containers. Integers stay integers."""
        return placement.as_tensors(data, self.device, dtype)

    def move(self, obj: T) -> T:
        """Put a tensor, a module or any nest of them on this device. Tied weights stay tied."""
        return placement.move(obj, self.device)

    def sum(self, tensor: object) -> Tensor:
        """Return the sum of every worker's tensor, as a new tensor."""
        total: Tensor = self.tensor(tensor).detach().clone(memory_format=torch.contiguous_format)
        if total.dtype == torch.bool:
            total = total.long()
        self.barrier()  # a device's own collective would not wait long for a worker that is busy
        self.all_reduce([total])
        return total

    def gather(self, obj: T) -> list[T]:
        """Return every worker's object, by rank, with tensors on the CPU."""
        return [from_bytes(each) for each in self.all_gather_bytes(to_bytes(obj))]

    def shard(self, items: Iterable[T]) -> Sequence[T]:
        """Return this worker's part of a sequence, tensor or dataset: every `size`th item, none repeated or lost.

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
        """Average the gradients over the workers, step, and sync. The first call also hands out rank 0's weights.

        This is for a user's own loop under `launch`. `finetune` and `train` step in training/updates.py.
        """
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        if any(each.device.type != self.device.type for each in parameters):
            raise Error(
                f"The optimizer holds weights that are not on {self.device}. "
                "Call model = worker.move(model) first, and make the optimizer after that."
            )
        if self.size > 1:
            with torch.no_grad():
                if optimizer not in self._has_stepped:
                    self._has_stepped.add(optimizer)
                    self._copy_from_rank_zero(parameters)
                self._average_gradients(parameters)
        optimizer.step()
        self.sync()

    def _copy_from_rank_zero(self, parameters: list[Tensor]) -> None:
        """Give every worker rank 0's weights, by a sum to which the others add zeros."""
        self.barrier()
        self.all_reduce([each.detach().mul_(float(self.rank == 0)) for each in parameters])

    def _average_gradients(self, parameters: list[Tensor]) -> None:
        # A weight that only some workers used still needs a gradient on all of them.
        used_by_rank = self.all_gather_bytes(bytes(each.grad is not None for each in parameters))
        gradients = []
        for index, parameter in enumerate(parameters):
            if any(used[index] for used in used_by_rank):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad.div_(self.size))
        self.all_reduce(gradients)

    # The rest is what a back end gives the training loop, and is not public.

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the workers."""

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Return every worker's bytes, by rank."""
        return [data]

    def gradient_sum(self, parameters: Mapping[str, Tensor], one_backward: bool) -> GradientSum:
        """Return what adds up a step's gradients. `one_backward` promises that a pass reaches no weight twice."""
        return GradientSum(parameters, self.all_reduce)

    def sync(self) -> None:
        """Run whatever the device has only recorded so far."""

    def compilations(self) -> int:
        """Count the programs that it has compiled."""
        return 0

    def numbers(self, values: Sequence[float]) -> Tensor:
        """Put values that change every step on the device. Give two or more: XLA makes a lone 0 or 1 a constant."""
        return torch.tensor(values, dtype=torch.float32).to(self.device, non_blocking=self.device.type == "cuda")

    def scalar(self, value: float) -> Tensor | float:
        """Return a value that changes every step, in the form that this device takes without compiling again."""
        return self.numbers([value, 0.0])[0] if self.compiles else value

    @property
    def fused_optimizer(self) -> bool:
        """Whether torch's fused AdamW runs here, and can be told on the device to skip a step."""
        return self.device.type != "mps"

    def set_precision(self, precision: str) -> None:
        """Prepare the device for `precision`, before the first matrix product. "fp32" makes a TPU's products exact."""
        if precision != "fp32" and self.device.type == "cpu" and not self.in_caller:
            # oneDNN keeps half a MiB for each shape of product, up to 1,024 of them, and dialogues have many shapes.
            for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(name, "64")

    def autocast(self, precision: str) -> AbstractContextManager[object]:
        if precision == "fp32":
            return nullcontext()
        # Each weight is cast once a pass, so the cache would only keep copies alive.
        return torch.autocast(self.device.type, HALF_TYPES[precision], cache_enabled=False)

    def recomputed(self, block: nn.Module, contexts: Callable[[], Any] | None = None) -> Callable[..., Tensor]:
        """Wrap `block` so that it keeps only its input, and runs again in the backward pass.

        `contexts` gives one for each of those two passes, by which they may share work.
        """
        from torch.utils.checkpoint import checkpoint, noop_context_fn

        return partial(checkpoint, block, use_reentrant=False, context_fn=contexts or noop_context_fn)

    def seed(self, seed: int) -> None:
        """Seed the RNGs of Python, NumPy, the CPU and this device."""
        self.seed_host(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def seed_host(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would claim a TPU

    def peak_memory(self) -> int:
        """Return the most bytes that this worker has taken from its device."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        return resident_peak()

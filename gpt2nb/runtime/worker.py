"""What a launched function is given. This class is one ordinary device; back ends override what differs."""

import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import Error
from . import placement
from .host import resident_peak
from .pickling import from_bytes, to_bytes

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Link(Protocol):
    """A worker's line to whoever started it."""

    def send(self, message: Any) -> None: ...

    def stop_requested(self) -> bool: ...


@contextmanager
def own_random_state() -> Iterator[None]:
    """Training seeds every step. In the caller's process, that must not decide what the caller draws next."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Worker:
    """One of `size` copies of a function, each with its own `device`.

    Every worker must make the same calls to `sum`, `gather`, `barrier` and `step`, in the same order.
    """

    link: Link
    in_caller = False
    """Whether its arguments are the caller's own objects, and not copies."""
    compiles = False
    """Whether each new shape costs a compilation, and the optimizer must do without fused kernels."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._aligned: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"Worker(rank={self.rank}, size={self.size}, device='{self.device}')"

    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> Any:
        """Numbers, lists or arrays as a tensor on this device, also inside containers. Integers stay integers."""
        return placement.as_tensors(data, self.device, dtype)

    def move(self, obj: Any) -> Any:
        """A tensor, a module or any nest of them, on this device. Tied weights stay tied."""
        return placement.move(obj, self.device)

    def sum(self, tensor: Any) -> Tensor:
        """The sum of every worker's tensor, as a new one."""
        total: Tensor = self.tensor(tensor).detach().clone(memory_format=torch.contiguous_format)
        total = total.long() if total.dtype == torch.bool else total
        self.add_up([total])
        return total

    def gather(self, obj: Any) -> list[Any]:
        """Every worker's object, by rank, with tensors on the CPU."""
        return [from_bytes(each) for each in self.exchange(to_bytes(obj))]

    def barrier(self) -> None:
        """Wait until every worker has come this far."""
        self.exchange(b"")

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
                    self.add_up([each.detach().mul_(float(self.rank == 0)) for each in parameters])
                self._average_gradients(parameters)
        optimizer.step()
        self.sync()

    def _average_gradients(self, parameters: list[Tensor]) -> None:
        # A weight that only some workers used still needs a gradient on all of them.
        used = self.exchange(bytes(each.grad is not None for each in parameters))
        gradients = []
        for parameter, *users in zip(parameters, *used):
            if any(users):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(parameter.grad.div_(self.size))
        self.add_up(gradients)

    # The rest is what a back end gives the training loop. It is not public.

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the workers."""

    def exchange(self, data: bytes) -> list[bytes]:
        return [data]

    def sync(self) -> None:
        """Run whatever the device has only recorded so far."""

    def scalar(self, value: float) -> Tensor | float:
        """A number that changes from step to step, in the form that this device takes without compiling again."""
        return value

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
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

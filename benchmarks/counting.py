"""Counting a GPU's work on fake tensors, with the planner's own rules."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpt2nb.memory.forecast.costs import Cost, work_of
from gpt2nb.memory.forecast.recording import AsOnAccelerator
from gpt2nb.memory.measure.tracker import tensors_in

FIELDS = (*Cost._fields, "reads", "peak")
"""Beside the planner's kinds of work: the times that the host waits for a value, and the most bytes of new tensors."""


class Counter(TorchDispatchMode):
    """Adds up the work of every operator. A value that is read back is 0, which says that all was finite."""

    def __init__(self) -> None:
        super().__init__()
        self.totals = dict.fromkeys(FIELDS, 0.0)
        self.as_on_device = AsOnAccelerator(is_cuda=True)
        self._alive: dict[int, int] = {}
        self._operators_at_last_read = -1.0

    def add(self, **amounts: float) -> None:
        for kind, amount in amounts.items():
            self.totals[kind] += amount

    @contextmanager
    def counting(self) -> Iterator[np.ndarray]:
        """Yield an array that gets the `FIELDS` of the block's work."""
        counts = np.zeros(len(FIELDS))
        self.totals = dict.fromkeys(FIELDS, 0.0)
        with self, self.as_on_device:
            yield counts
        counts[:] = list(self.totals.values())

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func is torch.ops.aten._local_scalar_dense.default:
            self.totals["reads"] += self.totals["operators"] != self._operators_at_last_read
            self._operators_at_last_read = self.totals["operators"]
            return 0
        # These have no fake form, and give nothing back.
        result = None if "_amp_" in func.__name__ else func(*args, **kwargs)
        for kind, amount in work_of(func, args, kwargs, result):
            self.totals[kind] += amount
        self._note_new(tensors_in([result]), tensors_in([*args, *kwargs.values()]))
        return args[0] if "_amp_update_scale_" in func.__name__ else result

    def _note_new(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        known = {id(each.untyped_storage()) for each in inputs}
        for storage in (each.untyped_storage() for each in outputs):
            if id(storage) not in known and id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
                self.totals["peak"] = max(self.totals["peak"], sum(self._alive.values()))


def cost_of(counts: np.ndarray) -> Cost:
    return Cost(*counts[: len(Cost._fields)])


def field(counts: np.ndarray, name: str) -> float:
    return counts[FIELDS.index(name)]

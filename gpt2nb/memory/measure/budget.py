"""A budget for tensors: the size of an operator's results before it runs, and when to raise `OutOfMemory`."""

import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import OutOfMemory
from ...runtime.hardware.host import inspect_host
from ..parts import sizes_apart
from .allocations import Place
from .lines import Line
from .tracker import tensors_in

# How far code may go on past its budget, so that the advice knows the rest of it.
_MOST_BUDGETS = 8
_SHARE_OF_FREE = 0.5
_MOST_UPDATES = 4
_MOST_BACKWARD_PASSES = 32
_MOST_SECONDS = 30


class Progress(NamedTuple):
    """How far the code has come."""

    updates: int
    backward_passes: int


class Overrun(NamedTuple):
    """The first operator that took the tensors past the budget."""

    place: Place | None
    bytes: int
    progress: Progress
    time: float
    ceiling: float
    """The bytes at which the code is stopped."""


class Budget:
    """Decides what becomes of an operator that takes the tensors past `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.overrun: Overrun | None = None

    def let_pass(self, live: int, wanted: int, place: Place | None, progress: Progress, device: str) -> None:
        """Note that the tensors go from `live` to `wanted` bytes, past the limit. Raise if that is too far past it."""
        if self.overrun is None:
            ceiling = min(_MOST_BUDGETS * self.limit, live + _SHARE_OF_FREE * free_memory(device))
            self.overrun = Overrun(place, wanted, progress, time.monotonic(), ceiling)
        if wanted > self.overrun.ceiling:
            raise self.error(self.overrun.bytes, self.overrun.place)

    def stop_if_seen_enough(self, progress: Progress) -> None:
        """Raise once the code has gone on past the budget for a few steps, or for too long."""
        if self.overrun is None:
            return
        updates = progress.updates - self.overrun.progress.updates
        backward_passes = progress.backward_passes - self.overrun.progress.backward_passes
        seconds = time.monotonic() - self.overrun.time
        if updates >= _MOST_UPDATES or backward_passes >= _MOST_BACKWARD_PASSES or seconds >= _MOST_SECONDS:
            raise self.error(self.overrun.bytes, self.overrun.place)

    def error(self, wanted: int, place: Place | None) -> OutOfMemory:
        taken, limit = sizes_apart(wanted, self.limit)
        where = f"at {Line.at(place).place}" if place else "here"
        return OutOfMemory(
            f"Tensors take {taken} {where}, and the budget is {limit}. "
            "The profile's lines and advice say where that went, and what to change."
        )


def free_memory(device: str) -> int:
    """Return the bytes that are really free on a type of device."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    return inspect_host(Path("/"), os.environ).free


class _Valueless(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def results_of(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the new tensors that an operator would make, on the "meta" device, or none if that cannot be known."""
    if operator.is_view or operator._schema.is_mutable or operator.namespace != "aten":
        return []
    try:
        return _results_on_meta(operator, _without_values(args), _without_values(list(kwargs.items())))
    except (RuntimeError, TypeError):  # its inputs are sparse, or of a kind that cannot be a key
        return []


@lru_cache(maxsize=4096)
def _results_on_meta(operator: Any, args: Any, keywords: Any) -> list[Tensor]:
    options = dict(_on_meta(keywords))
    takes_device = any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments)
    if takes_device:
        options["device"] = torch.device("meta")
    inputs = _on_meta(args)
    if not takes_device and not tensors_in(inputs):
        return []
    try:
        results = tensors_in([operator(*inputs, **options)])
    except Exception:  # the size depends on the values, or the call is wrong, which the real one will say
        return []
    # Some operators give views without saying so.
    taken = [each.untyped_storage() for each in tensors_in(inputs)]
    strided = [each for each in results if each.layout == torch.strided]
    return [each for each in strided if not any(each.untyped_storage() is storage for storage in taken)]


def _without_values(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Valueless(tuple(value.shape), value.stride(), value.dtype)
    return tuple(map(_without_values, value)) if isinstance(value, list | tuple) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Valueless):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value

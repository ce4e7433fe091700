"""The list of all storages that were seen, each with the times of its birth and its death."""

import math
import time
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ...runtime.backends import LAZY_DEVICE_TYPES
from ..parts import TENSOR_PARTS
from .allocations import Allocation, levels_of

_MOST_RECORDS = 40_000
_MOST_SAVES = 200  # times of saving and letting go that are kept for one tensor, which must be an even number
_LEAST_TICK = 1e-9  # seconds


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that hold a tensor's memory: itself, or a sparse one's indices and values."""
    if tensor.layout == torch.sparse_coo:
        with _disable_current_modes():
            return [tensor._indices(), tensor._values()]
    return [tensor]


class Timestamps:
    """Counts seconds, but never gives the same twice, as some clocks tick slowly and order matters."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._origin = time.perf_counter()
        self._last = 0.0

    def now(self) -> float:
        self._last = max(time.perf_counter() - self._origin, self._last + _LEAST_TICK)
        return self._last


class Storages:
    """Keeps one `Allocation` for each storage. Tensors that have a size but no memory count only if `fakes` do."""

    def __init__(self, fakes: bool) -> None:
        self.clock = Timestamps()
        self.records: list[Allocation] = []
        self.live_bytes = 0
        self.devices: set[str] = set()
        self._fakes = fakes
        self._live: dict[int, tuple[Allocation, weakref.ref[Any]]] = {}

    def find(self, tensor: object) -> Allocation | None:
        """Return the record of a tensor's storage, if it has one."""
        known = self._live.get(id(self._storage_of(tensor)))
        return known[0] if known else None

    def record(self, tensor: object, born: bool, part: str, owner: str = "") -> tuple[Allocation | None, bool]:
        """Return the record of a tensor's storage, and whether it is new. One not `born` now counts from the start."""
        if isinstance(tensor, Tensor):
            self.devices.add(tensor.device.type)
        storage = self._storage_of(tensor)
        if storage is None:
            return None, False
        key = id(storage)
        if key in self._live:
            record, _ = self._live[key]
            growth = max(0, storage.nbytes() - record.bytes)
            record.bytes += growth
            self.live_bytes += growth
            return record, False
        assert isinstance(tensor, Tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        record = Allocation(
            storage.nbytes(), tuple(tensor.shape), dtype, part, owner, self.clock.now() if born else 0.0
        )
        self._live[key] = (record, weakref.ref(storage, partial(self._freed, key)))
        self.records.append(record)
        self.live_bytes += record.bytes
        return record, True

    def close(self, seconds: float) -> None:
        """Stop listening. Whatever was freed after that time has outlived the code."""
        self._live.clear()
        for record in self.records:
            if record.died > seconds:
                record.died = math.inf
            record.saved = [each for each in record.saved if each <= seconds]

    def is_crowded(self) -> bool:
        return len(self.records) > _MOST_RECORDS + 2 * len(self._live)

    def forget_small(self) -> None:
        """Drop small dead records outside the peak so far, so that a long loop does not fill the memory."""
        times, levels = levels_of(self.records, TENSOR_PARTS, [0.0])
        peak_time = times[levels.sum(axis=1).argmax()]

        def is_needed(record: Allocation) -> bool:
            return record.died == math.inf or record.born <= peak_time < record.died

        needed = [each for each in self.records if is_needed(each)]
        others = sorted((each for each in self.records if not is_needed(each)), key=lambda each: -each.bytes)
        self.records = needed + others[: _MOST_RECORDS // 2]
        for record in needed:  # such as a dataset that every step saves
            if len(record.saved) > _MOST_SAVES:
                at_peak = [peak_time, math.nextafter(peak_time, math.inf)] if record.is_saved_at(peak_time) else []
                recent = record.saved[-(_MOST_SAVES + len(record.saved) % 2) :]
                record.saved = at_peak + recent if peak_time < recent[0] else recent

    def _storage_of(self, tensor: object) -> torch.UntypedStorage | None:
        """Return a tensor's storage, or None if it has no memory that can be counted."""
        if not isinstance(tensor, Tensor):
            return None
        if tensor.layout != torch.strided or tensor.device.type in LAZY_DEVICE_TYPES:
            return None
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # a wrapper, such as vmap's, has no storage of its own
            return None
        return storage if self._fakes or storage.device.type != "meta" else None

    def _freed(self, key: int, _: object) -> None:
        if key in self._live:
            record, _ = self._live.pop(key)
            record.died = self.clock.now()
            self.live_bytes -= record.bytes

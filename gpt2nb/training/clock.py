"""The time that counts against `minutes`."""

import time
from collections.abc import Callable

_MOST_PAUSES = 20  # or a run whose shapes never repeat would never end


class TrainingClock:
    """Counts a run's seconds. It leaves out any stretch in which the device compiled, which can outlast the run."""

    def __init__(self, seconds: float, compilations: Callable[[], int]) -> None:
        self._seconds = seconds
        self._compilations = compilations
        self._read_at = time.monotonic()
        self._compiled = compilations()
        self._pauses = 0

    def read(self) -> float:
        now = time.monotonic()
        compiled = self._compilations()
        if compiled > self._compiled and self._pauses < _MOST_PAUSES:
            self._pauses += 1
        else:
            self._seconds += now - self._read_at
        self._read_at = now
        self._compiled = compiled
        return self._seconds

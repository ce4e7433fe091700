"""The time that counts against `minutes`."""

import time
from collections.abc import Callable

_MOST_PAUSES = 20  # or a run whose shapes never repeat would never end


class Clock:
    """It stands still over any stretch in which the device compiled, which can take longer than the whole run."""

    def __init__(self, seconds: float, compilations: Callable[[], int]) -> None:
        self._seconds, self._compilations = seconds, compilations
        self._read_at, self._compiled, self._pauses = time.monotonic(), compilations(), 0

    def read(self) -> float:
        now, compiled = time.monotonic(), self._compilations()
        if compiled > self._compiled and self._pauses < _MOST_PAUSES:
            self._pauses += 1
        else:
            self._seconds += now - self._read_at
        self._read_at, self._compiled = now, compiled
        return self._seconds

"""The course of a run: its learning rate, its clock, and when it validates and saves."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..runs.state import TrainState

_FLOOR = 0.1  # the last learning rate, as a share of the peak

# Without `eval_every`. A gap is the number of steps between two validations.
_VALIDATIONS = 5  # evenly spread over a run
_LEAST_GAP = 10
_MOST_GAP = 200
_LEAST_EARLY_GAP = 4
_GAP_GROWTH = 0.5  # of the steps so far

_RETRY_SECONDS = 30
_TRAINING_PER_SAVING = 15  # seconds for each second, which keeps saving well under a tenth of the time

_MOST_PAUSES = 20  # or a run whose shapes never repeat would never end


def lr_factor(state: TrainState, warmup: float) -> float:
    """Return the next step's share of the peak learning rate: a linear warm-up, then a cosine decay to a tenth."""
    done, one_step = _segment_progress(state, warmup)
    if warmup and done + one_step <= warmup:
        return (done + one_step) / warmup
    angle = math.pi * max(0.0, done - warmup) / (1 - warmup)
    return _FLOOR + (1 - _FLOOR) * (1 + math.cos(angle)) / 2


def _segment_progress(state: TrainState, warmup: float) -> tuple[float, float]:
    """Return the share of the schedule's current segment that is done, and the share that one step takes."""
    taken = state.step - state.segment_step
    if state.steps:
        length = state.steps - state.segment_step
        return taken / length, 1 / length
    done = (state.seconds - state.segment_seconds) / (state.total_seconds - state.segment_seconds)
    if not taken:  # no step has been timed yet, so the first gets the lowest rate
        return done, warmup * _FLOOR
    return done, done / taken


def validation_due(before: TrainState, state: TrainState, last_validated: int, every: int, epoch: float) -> bool:
    """Return True if the step from `before` to `state` is to be followed by a validation. `epoch` is in steps.

    On a short text the best point comes within a few epochs, however long the run. So each of the first epochs is
    validated, and then the gaps grow with the run.
    """
    if state.finished:
        return True
    if every:
        return state.step % every == 0
    gap = state.step - last_validated
    early_gap = max(epoch, _LEAST_EARLY_GAP, last_validated * _GAP_GROWTH)
    if gap >= min(early_gap, _MOST_GAP):
        return True
    passed_a_mark = int(state.progress * _VALIDATIONS) > int(before.progress * _VALIDATIONS)
    return passed_a_mark and gap >= _LEAST_GAP


@dataclass
class SavePolicy:
    """Decides when the next checkpoint is due. All ranks hold the same values here, so they decide alike."""

    every_steps: int
    every_seconds: float
    next_at: float
    """On the run's clock, in seconds."""

    def due(self, state: TrainState) -> bool:
        if self.every_steps and state.step % self.every_steps == 0:
            return True
        return state.seconds >= self.next_at

    def saved(self, began: float, ended: float) -> None:
        """Set the time of the next save. A slow disk gets longer gaps."""
        self.next_at = ended + max(self.every_seconds, _TRAINING_PER_SAVING * (ended - began))

    def failed(self, ended: float) -> None:
        self.next_at = ended + _RETRY_SECONDS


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

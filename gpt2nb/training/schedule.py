"""The learning rate over a run, and when it validates and saves."""

import math
from dataclasses import dataclass

from ..runs.state import TrainState

_FLOOR = 0.1
_VALIDATIONS, _LEAST_GAP, _MOST_GAP = 5, 10, 200  # by default: so many a run, and so many steps apart
_LEAST_EARLY_GAP, _GAP_GROWTH = 4, 0.5
_RETRY_SECONDS = 30
_TRAINING_PER_SAVING = 15  # seconds for each second, which keeps saving well under a tenth of the time


def lr_factor(state: TrainState, warmup: float) -> float:
    """For the next step: a straight rise over the first `warmup` of the leg, then a cosine down to a tenth."""
    taken = state.step - state.leg_step
    if state.steps:
        done, width = taken / (state.steps - state.leg_step), 1 / (state.steps - state.leg_step)
    else:
        done = (state.seconds - state.leg_seconds) / (state.total_seconds - state.leg_seconds)
        width = done / taken if taken else warmup * _FLOOR  # a step's share of the time is not known at first
    if done + width <= warmup and warmup:
        return (done + width) / warmup
    return _FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * max(0.0, done - warmup) / (1 - warmup))) / 2


def validation_due(before: TrainState, state: TrainState, last_validated: int, every: int, epoch: float) -> bool:
    """After the step that led from `before` to `state`. An `epoch` is so many steps.

    On a short text the best point comes within a few epochs, however long the run. So each of the first is validated,
    and then the gaps grow with the run.
    """
    if state.finished:
        return True
    if every:
        return state.step % every == 0
    gap = state.step - last_validated
    if gap >= max(epoch, _LEAST_EARLY_GAP, last_validated * _GAP_GROWTH):
        return True
    passed_a_mark = int(state.progress * _VALIDATIONS) > int(before.progress * _VALIDATIONS)
    return gap >= _MOST_GAP or (passed_a_mark and gap >= _LEAST_GAP)


@dataclass
class SavePolicy:
    """When the next checkpoint is due. All ranks hold the same values here, so they decide alike."""

    every_steps: int
    every_seconds: float
    next_at: float

    def due(self, state: TrainState) -> bool:
        if self.every_steps and state.step % self.every_steps == 0:
            return True
        return state.seconds >= self.next_at

    def saved(self, began: float, ended: float) -> None:
        self.next_at = ended + max(self.every_seconds, _TRAINING_PER_SAVING * (ended - began))

    def failed(self, ended: float) -> None:
        self.next_at = ended + _RETRY_SECONDS

"""Where a run stands, and the learning rate there."""

import math
from dataclasses import dataclass

_FLOOR = 0.1


@dataclass
class Position:
    """A run's length is `steps` or `minutes`. Each change of it starts a new leg, with its own warm-up and decay."""

    steps: int | None
    minutes: float | None
    step: int = 0
    seconds: float = 0.0
    leg_step: int = 0
    leg_seconds: float = 0.0
    stopped_early: bool = False

    def aimed_at(self, steps: int | None, minutes: float | None) -> "Position":
        if (steps, minutes) == (self.steps, self.minutes):
            return self
        return Position(steps, minutes, self.step, self.seconds, self.step, self.seconds)

    @property
    def progress(self) -> float:
        return min(1.0, self.step / self.steps if self.steps else self.seconds / (60 * (self.minutes or 1)))

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.progress >= 1

    def lr_factor(self, warmup: float) -> float:
        """For the next step: a straight rise over the first `warmup` of the leg, then a cosine down to a tenth."""
        taken = self.step - self.leg_step
        if self.steps:
            done, width = taken / (self.steps - self.leg_step), 1 / (self.steps - self.leg_step)
        else:
            done = (self.seconds - self.leg_seconds) / (60 * (self.minutes or 1) - self.leg_seconds)
            width = done / taken if taken else warmup * _FLOOR  # a step's share of the time is not known at first
        if done + width <= warmup and warmup:
            return (done + width) / warmup
        return _FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * max(0.0, done - warmup) / (1 - warmup))) / 2

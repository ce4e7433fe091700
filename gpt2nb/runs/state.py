"""Where a run stands. Each checkpoint stores these fields, under these names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainState:
    """A run's length, in `steps` or in `minutes`, and how much of it is done."""

    steps: int | None
    minutes: float | None
    step: int = 0
    seconds: float = 0.0
    leg_step: int = 0
    """Where the current segment of the schedule began. A new length starts one, with its own warm-up and decay."""
    leg_seconds: float = 0.0
    stopped_early: bool = False

    def with_length(self, steps: int | None, minutes: float | None) -> "TrainState":
        if (steps, minutes) == (self.steps, self.minutes):
            return self
        return TrainState(steps, minutes, self.step, self.seconds, leg_step=self.step, leg_seconds=self.seconds)

    @property
    def total_seconds(self) -> float:
        """Return the length of a run that is given in minutes."""
        return 60 * (self.minutes or 1)

    @property
    def progress(self) -> float:
        done = self.step / self.steps if self.steps else self.seconds / self.total_seconds
        return min(1.0, done)

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.progress >= 1

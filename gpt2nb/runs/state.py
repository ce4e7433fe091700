"""Where a run stands, and how a checkpoint stores that."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class TrainState:
    """A run's length, in `steps` or in `minutes`, and how much of it is done."""

    steps: int | None
    minutes: float | None
    step: int = 0
    seconds: float = 0.0
    segment_step: int = 0
    """Where the current segment of the schedule began. A new length starts one, with its own warm-up and decay."""
    segment_seconds: float = 0.0
    stopped_early: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainState":
        return cls(**{name.replace("leg_", "segment_"): value for name, value in stored.items()})

    def to_json(self) -> dict[str, Any]:
        """Return its fields by their stored names, in which a segment is a "leg"."""
        return {name.replace("segment_", "leg_"): value for name, value in asdict(self).items()}

    def with_length(self, steps: int | None, minutes: float | None) -> "TrainState":
        if (steps, minutes) == (self.steps, self.minutes):
            return self
        return TrainState(steps, minutes, self.step, self.seconds, segment_step=self.step, segment_seconds=self.seconds)

    @property
    def total_seconds(self) -> float:
        """Return the length of a run that is given in minutes."""
        return 60 * (self.minutes or 1)

    @property
    def progress(self) -> float:
        done = self.step / self.steps if self.steps else self.seconds / self.total_seconds
        return min(1.0, done)

    @property
    def expected_steps(self) -> float:
        """The run's length in steps. For a run by the clock, that follows from its pace so far."""
        if self.steps:
            return self.steps
        spent = self.seconds - self.segment_seconds
        pace = (self.step - self.segment_step) / spent if spent > 0 else 0
        return self.step + pace * max(0.0, self.total_seconds - self.seconds)

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.progress >= 1

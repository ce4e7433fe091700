"""What a run tells the caller. The dashboard, the terminal bar, the history and `on_event` all read this one stream."""

import json
import math
from dataclasses import asdict, dataclass, fields
from typing import Any


@dataclass(frozen=True, repr=False)
class Event:
    """Fields that do not apply to its kind are None."""

    kind: str
    """"start", "step", "validation", "sample", "save", "notice" or "end"."""
    step: int
    """The optimizer steps taken so far."""
    loss: float | None = None
    """A step's training loss, which is NaN if the step was skipped, or the validation loss."""
    lr: float | None = None
    grad_norm: float | None = None
    """Before clipping."""
    tokens: int | None = None
    """What the step's loss was averaged over."""
    step_seconds: float | None = None
    seconds: float | None = None
    """The run's time so far, over all sittings."""
    progress: float | None = None
    """From 0 to 1."""
    memory: list[int] | None = None
    """Each worker's peak so far, in bytes."""
    best: bool | None = None
    """Whether this validation is the best so far."""
    reply_loss: float | None = None
    hits_at_1: float | None = None
    text: str | None = None

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def to_json(self) -> str:
        """One line of strict JSON, in which a number that is not finite is null."""
        record = self.record().items()
        return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record})

    @classmethod
    def from_json(cls, line: str) -> "Event":
        known = {field.name for field in fields(cls)}
        record: dict[str, Any] = {k: math.nan if v is None else v for k, v in json.loads(line).items() if k in known}
        return cls(**record)

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={value!r}' for name, value in self.record().items())})"

"""What a run tells the caller. The dashboard, the terminal bar, the history and `on_event` all read this one stream."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any

from .display import counted, duration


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
    """The run's time so far, over all calls."""
    progress: float | None = None
    """From 0 to 1."""
    memory: list[int] | None = None
    """Each worker's peak so far, in bytes."""
    best: bool | None = None
    """Whether this validation is the best so far."""
    reply_loss: float | None = None
    hits_at_1: float | None = None
    prompt: str | None = None
    """What a sample continues."""
    text: str | None = None
    metrics: dict[str, float] | None = None
    """What the `metrics` function of `train` gave, averaged over the validation data."""

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def to_json(self) -> str:
        """One line of strict JSON, in which a number that is not finite is null."""
        return json.dumps(_without_nan(self.record()))

    @classmethod
    def from_json(cls, line: str) -> "Event":
        known = {field.name for field in fields(cls)}
        record = json.loads(line, object_hook=_with_nan)
        return cls(**{name: value for name, value in record.items() if name in known})

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={value!r}' for name, value in self.record().items())})"


def _without_nan(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_nan(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _with_nan(record: dict[str, object]) -> dict[str, object]:
    return {name: math.nan if value is None else value for name, value in record.items()}


class History:
    """A run's events, sorted by kind, and the figures that follow from them."""

    def __init__(self, events: Iterable[Event] = (), kind: str = "finetune") -> None:
        self.of_text = kind == "finetune"
        self.steps: list[Event] = []
        self.validations: list[Event] = []
        self.samples: list[Event] = []
        self.memory: list[int] = []
        self.resumed_from, self.seconds, self.progress, self.ending = 0, 0.0, 0.0, ""
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        kinds = {"step": self.steps, "validation": self.validations, "sample": self.samples}
        if event.kind == "start":  # from a checkpoint, so what came after that is undone
            self.resumed_from, self.memory, self.ending = event.step, [], ""
            for events in kinds.values():
                events[:] = [each for each in events if 0 < event.step >= each.step]
        elif event.kind == "end":
            self.ending = event.text or ""
        kinds.get(event.kind, []).append(event)
        self.memory = list(map(max, zip_longest(self.memory, event.memory or [], fillvalue=0)))
        self.seconds = self.seconds if event.seconds is None else event.seconds
        self.progress = self.progress if event.progress is None else event.progress

    @property
    def best(self) -> Event | None:
        return next((each for each in reversed(self.validations) if each.best), None)

    def tokens_per_second(self, latest: int | None = None) -> float:
        """Within the steps of the latest call, leaving out the first, which warms up."""
        steps = self.steps[max(self.resumed_from, len(self.steps) - (latest or len(self.steps)) - 1) :]
        steps = steps[1:] or steps
        return sum(each.tokens or 0 for each in steps) / (sum(each.step_seconds or 0 for each in steps) or 1)

    def outline(self) -> str:
        resumed = f", resumed from step {self.resumed_from:,}" if self.resumed_from else ""
        return (
            f"{counted(len(self.steps), 'step')} in {duration(self.seconds)}, {self.ending or 'not finished'}{resumed}"
        )

    def summary(self) -> list[tuple[str, str]]:
        rows, unit = [], "tokens" if self.of_text else "items"
        if self.steps:
            rows.append(("training loss", f"{self.steps[0].loss:.3f} at first, {self.steps[-1].loss:.3f} now"))
        if self.validations:
            first, last, best = self.validations[0], self.validations[-1], self.best
            text = f"{first.loss:.3f} before" + (f", {last.loss:.3f} now" if last is not first else "")
            rows.append(("validation loss", text))
            rows += [("best checkpoint", f"step {best.step:,}, {best.loss:.3f}")] if best else []
            rows += [("hits@1", f"{last.hits_at_1:.3f}")] if last.hits_at_1 is not None else []
            rows += [(name, f"{value:.4g}") for name, value in (last.metrics or {}).items()]
        if self.steps:
            rows.append(("speed", f"{self.tokens_per_second(latest=200):,.0f} {unit} a second"))
        if self.ending == "interrupted":
            rows.append(("to carry on", "make the same call again"))
        return rows

"""What a run tells the caller. The dashboard, the terminal bar, the history and `on_event` all read this one stream."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .display import counted, duration, percent
from .files import MALFORMED, Content

_STEPS_FOR_SPEED = 200
_IN_A_NEW_RUN = "with a new `out` if you gave one"  # a run's folder refuses other settings

# The metrics of `finetune`'s objectives
PREFERRED_WINS = "preferred wins"
REWARD = "reward"
ACCURACY = "accuracy"


@dataclass(frozen=True, repr=False)
class Event:
    """One thing that happened in a run. Fields that do not apply to its kind are None."""

    kind: str
    """"start", "step", "validation", "sample", "save", "notice" or "end"."""
    step: int
    """The optimizer steps taken so far."""
    loss: float | None = None
    """A step's training loss, which is NaN if the step was skipped, or the validation loss."""
    lr: float | None = None
    grad_norm: float | None = None
    """The gradient's norm before clipping."""
    tokens: int | None = None
    """What the step's loss was averaged over."""
    step_seconds: float | None = None
    seconds: float | None = None
    """The run's time so far, over all calls."""
    progress: float | None = None
    """The share of the run that is done, from 0 to 1."""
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
    """The objective's own figures, or what the `metrics` function of `train` gave, averaged over the data."""

    def record(self) -> dict[str, Any]:
        """Return the fields that apply, as a dict."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def to_json(self) -> str:
        """Return one line of strict JSON, in which a number that is not finite is null."""
        return json.dumps(_without_nan(self.record()))

    @classmethod
    def from_json(cls, line: str) -> "Event":
        known = {field.name for field in fields(cls)}
        record = json.loads(line, object_hook=_with_nan)
        return cls(**{name: value for name, value in record.items() if name in known})

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={value!r}' for name, value in self.record().items())})"


def read_events(path: Path) -> list[Event]:
    """Read a file of one event a line, up to the first line that was cut short."""
    events = []
    with suppress(OSError, *MALFORMED):
        for line in path.read_bytes().splitlines():
            events.append(Event.from_json(line.decode()))
    return events


def events_content(events: Iterable[Event]) -> Content:
    """Return the content of a file of one event a line."""
    return ["".join(event.to_json() + "\n" for event in events).encode()]


def without_private_text(events: Iterable[Event]) -> list[Event]:
    """Leave out samples, which may recite the data, and notices, which may name paths."""
    return [event for event in events if event.kind not in ("sample", "notice")]


def _without_nan(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_nan(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _with_nan(record: dict[str, object]) -> dict[str, object]:
    return {name: math.nan if value is None else value for name, value in record.items()}


def reward_of(event: Event) -> float:
    return (event.metrics or {}).get(REWARD, math.nan)


class History:
    """A run's events, sorted by kind, and the figures that follow from them."""

    def __init__(
        self, events: Iterable[Event] = (), kind: str = "finetune", could_memorize: bool = False, objective: str = ""
    ) -> None:
        self.of_text = kind == "finetune" and objective != "dpo"
        """Whether a loss is a mean over tokens."""
        self.is_rewarded = objective == "grpo"
        """Whether the reward tells how it goes. The training loss then only supplies a gradient."""
        self._is_finetune = kind == "finetune"
        self.could_memorize = could_memorize
        self.steps: list[Event] = []
        self.validations: list[Event] = []
        self.samples: list[Event] = []
        self.memory: list[int] = []
        self.resumed_from = 0
        self.seconds = 0.0
        self.progress = 0.0
        self.ending = ""
        self.stored: Event | None = None
        """The step and validation loss of the weights that the run's folder gives, once a reader has looked there."""
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        by_kind = {"step": self.steps, "validation": self.validations, "sample": self.samples}
        if event.kind == "start":  # from a checkpoint, so what came after that is undone
            self.resumed_from = event.step
            self.memory = []
            self.ending = ""
            for events in by_kind.values():
                events[:] = [each for each in events if each.step <= event.step] if event.step else []
        elif event.kind == "end":
            self.ending = event.text or ""
        elif event.kind == "validation" and self.validations and event.step <= self.validations[-1].step:
            self.validations = [event if each.step == event.step else each for each in self.validations]  # scored again
        elif event.kind in by_kind:
            by_kind[event.kind].append(event)

        if event.memory:
            self.memory = [max(peaks) for peaks in zip_longest(self.memory, event.memory, fillvalue=0)]
        if event.seconds is not None:
            self.seconds = event.seconds
        if event.progress is not None:
            self.progress = event.progress

    @property
    def best(self) -> Event | None:
        """The validation of the weights that the run returns."""
        stored = self.stored
        if stored is None:
            return next((each for each in reversed(self.validations) if each.best), None)
        if stored.loss is None:
            return None
        for validation in self.validations:
            if validation.step == stored.step and validation.loss == stored.loss:
                return validation  # which has more figures than `stored`
        return stored

    @property
    def is_over(self) -> bool:
        return bool(self.ending) or self.stored is not None

    @property
    def kept_step(self) -> int:
        """The step that reports describe: the latest while the run trains, and then the one that it returns."""
        kept = self.stored or self.best
        if self.is_over and kept:
            return kept.step
        return self.steps[-1].step if self.steps else 0

    @property
    def sample(self) -> Event | None:
        """The latest sample up to `kept_step`."""
        return next((each for each in reversed(self.samples) if each.step <= self.kept_step), None)

    def tokens_per_second(self, latest: int | None = None) -> float:
        """Return the speed of the latest call, or of its `latest` steps. Its first step warms up, and is left out."""
        steps = self.steps[self.resumed_from :]
        if len(steps) > 1:
            steps = steps[1:]
        if latest:
            steps = steps[-latest:]
        tokens = sum(each.tokens or 0 for each in steps)
        seconds = sum(each.step_seconds or 0 for each in steps)
        return tokens / (seconds or 1)

    def overview(self) -> str:
        """Say in one line how long the run was and how it ended."""
        text = f"{counted(len(self.steps), 'step')} in {duration(self.seconds)}, {self.ending or 'not finished'}"
        if self.resumed_from:
            text += f", resumed from step {self.resumed_from:,}"
        return text

    def summary(self) -> list[tuple[str, str]]:
        """Return the figures of `kept_step`, as rows of a name and a text."""
        rows = []
        kept_step = self.kept_step
        steps = [each for each in self.steps if each.step <= kept_step]
        if steps and self.is_rewarded:
            first, last = (reward_of(each) for each in (steps[0], steps[-1]))
            when = f"at step {steps[-1].step:,}" if self.is_over else "now"
            rows.append(("training reward", f"{first:.3f} at first, {last:.3f} {when}"))
        elif steps:
            when = f"at step {steps[-1].step:,}" if self.is_over else "now"
            rows.append(("training loss", f"{steps[0].loss:.3f} at first, {steps[-1].loss:.3f} {when}"))
        if self.validations:
            rows += self._validation_rows()
        if self.steps:
            speed = round(self.tokens_per_second(latest=_STEPS_FOR_SPEED))
            rows.append(("speed", f"{counted(speed, 'token' if self.of_text else 'item')} a second"))
        if self.ending == "interrupted":
            learns_from_a_function = self.is_rewarded or not self._is_finetune
            how = ", with this run's folder as `out` and resume=True" if learns_from_a_function else ""
            rows.append(("to carry on", f"make the same call again{how}"))
        return rows

    def _validation_rows(self) -> list[tuple[str, str]]:
        first = self.validations[0]
        last = self.validations[-1]
        best = self.best
        shown = best if self.is_over else last
        if self.is_rewarded:
            rows = [("held-out reward", self._course(REWARD, shown))]
            rows += [("best checkpoint", f"step {best.step:,}")] if best else []
            return rows + self._remarks() if self.is_over else rows
        text = f"{first.loss:.3f} before"
        if shown and shown is not first:
            text += f", {shown.loss:.3f} {'after' if self.is_over else 'now'}"
        rows = [("validation loss", text)]
        if best:
            later = f" (step {last.step:,} had {last.loss:.3f})" if self.is_over and last is not best else ""
            rows.append(("best checkpoint", f"step {best.step:,}, {best.loss:.3f}{later}"))
        if shown and shown.hits_at_1 is not None:
            rows.append(("hits@1", f"{shown.hits_at_1:.3f}"))
        if shown and shown.metrics and self._is_finetune:
            rows += [(name, self._course(name, shown)) for name in shown.metrics]
        elif shown and shown.metrics:
            rows += [(name, f"{value:.4g}") for name, value in shown.metrics.items()]
        return rows + self._remarks() if self.is_over else rows

    def _course(self, metric: str, shown: Event | None) -> str:
        """Say what a metric was before training, and what it is in the validation that is shown."""
        first = self.validations[0]
        events = {"before": first} | (
            {"after" if self.is_over else "now": shown} if shown and shown is not first else {}
        )
        values = {
            when: each.metrics[metric] for when, each in events.items() if each.metrics and metric in each.metrics
        }
        write = "{:.3f}".format if metric == REWARD else percent
        return ", ".join(f"{write(value)} {when}" for when, value in values.items())

    def _remarks(self) -> list[tuple[str, str]]:
        """Say if no step beat the starting model, and if the validation loss of dialogues turned upward early."""
        losses = {
            each.step: each.loss for each in self.validations if each.loss is not None and math.isfinite(each.loss)
        }
        before = losses.pop(0, math.inf)
        if not losses:
            return []
        rows = []
        lowest = min(losses, key=losses.__getitem__)
        if losses[lowest] >= before:
            what = "held-out reward" if self.is_rewarded else "validation loss"
            advice = f"Try a lower lr, or more data, {_IN_A_NEW_RUN}"
            rows.append(("no gain", f"no step beat the starting model's {what}. {advice}"))
        turned_early = lowest <= max(losses) / 2 or losses[lowest] >= before
        if self.could_memorize and turned_early:
            advice = f"If each reply is to be learned by heart, pass memorize=True, {_IN_A_NEW_RUN}"
            rows.append(("to teach facts", f"validation turned upward early. {advice}"))
        return rows

"""What the dashboard and the terminal's bar have in common."""

import time
from dataclasses import dataclass

from ..data.loading import Data
from ..display import duration
from ..events import Event, History


@dataclass(frozen=True)
class Subject:
    """What is known of a run before its events come."""

    title: str
    limit: int
    """Of one worker's memory."""
    data: Data | None = None
    """What samples may be copied from."""
    compiles: bool = False


class View:
    """Shows nothing. Subclasses draw, on the thread that calls them."""

    def __init__(self, subject: Subject, history: History) -> None:
        self.subject, self.history = subject, history
        self._started = False
        self._began, self.stopping = (time.monotonic(), history.progress), False

    @property
    def heading(self) -> str:
        """For a view that has not heard an event yet."""
        done = len(self.history.steps)
        return f"{self.subject.title}, resumed from step {done:,}" if done else self.subject.title

    def add(self, event: Event) -> None:
        self.history.add(event)
        self._started = True
        if event.kind == "start" or (event.kind == "step" and event.step == self.history.resumed_from + 1):
            self._began = time.monotonic(), self.history.progress  # the first step may compile, so it sets no pace

    def tick(self) -> None:
        """Called often while nothing else happens."""

    def say_stopping(self) -> None:
        self.stopping = True

    def close(self) -> None:
        """Leave what should stay."""

    def status(self) -> str:
        since, progress = self._began
        if self.stopping and not self.history.ending:
            return "saving after this step; interrupt again to stop without saving"
        if self.subject.compiles and self._started and len(self.history.steps) == self.history.resumed_from:
            return self.history.ending or "compiling, which does not count as training time"
        if self.history.ending or self.history.progress <= progress:
            return self.history.ending
        pace = (time.monotonic() - since) / (self.history.progress - progress)
        return f"{duration(pace * (1 - self.history.progress))} left"

"""What the dashboard and the terminal's bar have in common."""

import time
from dataclasses import dataclass

from ..data.loading import Data
from ..display import QUIET_SECONDS, duration
from ..events import Event, History


@dataclass(frozen=True)
class Subject:
    """What is known of a run before its events come."""

    title: str
    limit: int
    """The memory that one worker may use, in bytes."""
    data: Data | None = None
    """What samples may be copied from."""
    compiles: bool = False


class View:
    """Keeps a run's history as its events come. Subclasses also draw it, on the thread that calls them."""

    def __init__(self, subject: Subject, history: History) -> None:
        self.subject = subject
        self.history = history
        self.stopping = False
        self._started = False
        self._last_heard = time.monotonic()
        self._start_timing()

    @property
    def heading(self) -> str:
        """The title, and the step that the run resumes from. Read it before the first event."""
        done = len(self.history.steps)
        return f"{self.subject.title}, resumed from step {done:,}" if done else self.subject.title

    def add(self, event: Event) -> None:
        self.history.add(event)
        self._started = True
        self._last_heard = time.monotonic()
        is_first_step = event.kind == "step" and event.step == self.history.resumed_from + 1
        if event.kind == "start" or is_first_step:  # the first step may compile, so its time must not count
            self._start_timing()

    def tick(self) -> None:
        """Redraw if that is due. The caller calls this often while it waits for events."""

    def say_stopping(self) -> None:
        self.stopping = True

    def close(self) -> None:
        """End the view, and leave what should stay on the screen."""

    def status(self) -> str:
        """Say how the run ended, what it waits for, or how long it has left. During a long silence, also its length."""
        silence = time.monotonic() - self._last_heard
        is_silent = silence >= QUIET_SECONDS and not self.history.ending
        return ", ".join(filter(None, [self._outlook(), f"working for {duration(silence)}" if is_silent else ""]))

    def _outlook(self) -> str:
        history = self.history
        if history.ending:
            return history.ending
        if self.stopping:
            return "saving after this step; interrupt again to stop without saving"
        if self.subject.compiles and self._started and len(history.steps) == history.resumed_from:
            return "compiling, which does not count as training time"
        gained = history.progress - self._timed_from_progress
        if gained <= 0:
            return ""
        seconds_for_all = (time.monotonic() - self._timed_from) / gained
        return f"{duration(seconds_for_all * (1 - history.progress))} left"

    def _start_timing(self) -> None:
        self._timed_from = time.monotonic()
        self._timed_from_progress = self.history.progress

"""Showing a run while it goes: the dashboard in a notebook, a bar in a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ..display import duration
from ..events import Event, Record


class View:
    """Shows nothing. Subclasses draw, on the thread that calls them. `data` is what samples may be copied from."""

    def __init__(self, title: str, record: Record, limit: int, data: Any) -> None:
        self.title, self.record, self.limit, self.data = title, record, limit, data
        self._began, self.stopping = (time.monotonic(), record.progress), False

    def add(self, event: Event) -> None:
        self.record.add(event)
        if event.kind == "start" or (event.kind == "step" and event.step == self.record.resumed_from + 1):
            self._began = time.monotonic(), self.record.progress  # the first step may compile, so it sets no pace

    def tick(self) -> None:
        """Called often while nothing else happens."""

    def say_stopping(self) -> None:
        self.stopping = True

    def close(self) -> None:
        """Leave what should stay."""

    def time_left(self) -> str:
        since, progress = self._began
        if self.stopping and not self.record.ending:
            return "saving after this step; interrupt again to stop without saving"
        if self.record.ending or self.record.progress <= progress:
            return self.record.ending
        pace = (time.monotonic() - since) / (self.record.progress - progress)
        return f"{duration(pace * (1 - self.record.progress))} left"


class TerminalBar(View):
    def __init__(self, title: str, record: Record, limit: int, data: Any) -> None:
        super().__init__(title, record, limit, data)
        print(title, file=sys.stderr)
        layout, gap = "{percentage:3.0f}%|{bar:14}| {desc}", 0.2 if sys.stderr.isatty() else 15
        self._bar = tqdm(desc="starting", total=1.0, bar_format=layout, mininterval=gap, miniters=0)

    def add(self, event: Event) -> None:
        super().add(event)
        record = self.record
        if event.kind in ("step", "end") and record.steps:
            words = [f"step {event.step:,}", f"loss {record.steps[-1].loss:.2f}"]
            words += [f"validation {record.validations[-1].loss:.2f}"] if record.validations else []
            self._bar.set_description_str(", ".join(filter(None, [*words, self.time_left()])), refresh=False)
            self._bar.n = record.progress
            self._bar.update(0)

    def say_stopping(self) -> None:
        super().say_stopping()
        self._bar.set_description_str(self.time_left())

    def close(self) -> None:
        self._bar.close()


@contextmanager
def watching(shown: bool, title: str, record: Record, limit: int, data: Any) -> Iterator[View]:
    kind = TerminalBar if shown else View
    if shown and _in_notebook():
        from .dashboard import Dashboard

        kind = Dashboard
    view = kind(title, record, limit, data)
    try:
        yield view
    finally:
        view.close()


@contextmanager
def tokenizing() -> Iterator[Callable[[int, int], None]]:
    """A function to report bytes done and in all. Its bar appears only if the work takes a while."""
    with tqdm(desc="Tokenizing", unit="B", unit_scale=True, delay=2, leave=False) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))

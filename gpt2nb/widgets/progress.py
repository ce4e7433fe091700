"""Showing a run while it goes: the dashboard in a notebook, a bar in a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

from ..display import Card, in_notebook, stream_for_bars, waiting
from ..events import Event, History
from .view import Subject, View

T = TypeVar("T")

_SECONDS_BETWEEN_BARS = 0.2
_SECONDS_BETWEEN_BARS_IN_A_LOG = 15


class TerminalBar(View):
    def __init__(self, subject: Subject, history: History) -> None:
        super().__init__(subject, history)
        print(self.heading, file=sys.stderr)
        layout = "{percentage:3.0f}%|{bar:14}| {desc}"
        gap = _SECONDS_BETWEEN_BARS if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_LOG
        self._bar = tqdm(desc="starting", total=1.0, bar_format=layout, mininterval=gap, miniters=0)
        self._drawn = "starting"

    def add(self, event: Event) -> None:
        super().add(event)
        if event.kind == "start" and self.status():
            self._bar.set_description_str(self.status())
        if event.kind in ("step", "end"):
            self.tick()

    def tick(self) -> None:
        history = self.history
        words = []
        if history.steps:
            words = [f"step {history.steps[-1].step:,}", f"loss {history.steps[-1].loss:.2f}"]
            words += [f"validation {each.loss:.2f}" for each in history.validations[-1:]]
        text = ", ".join(filter(None, [*words, self.status()])) or "starting"
        if text != self._drawn:
            self._bar.set_description_str(text, refresh=False)
            self._bar.n = history.progress
            if self._bar.update(0):
                self._drawn = text

    def say_stopping(self) -> None:
        super().say_stopping()
        self._bar.set_description_str(self.status())

    def close(self) -> None:
        self._bar.close()


@contextmanager
def watching(shown: bool, subject: Subject, history: History) -> Iterator[View]:
    """Open the view that suits the place, and close it at the end."""
    if not shown:
        view = View(subject, history)
    elif in_notebook():
        from .dashboard import Dashboard

        view = Dashboard(subject, history)
    else:
        view = TerminalBar(subject, history)
    try:
        yield view
    finally:
        view.close()


def show(card: object) -> None:
    """Display a card in a notebook, or print it to a terminal's standard error."""
    if in_notebook():
        from IPython.display import display

        display(card)
    else:
        print(card, file=sys.stderr)


def show_finished(title: str, history: History) -> None:
    """Show what the dashboard left, for a call that finds its run complete."""
    note = "This run was already finished, so nothing was trained. For another run, pass a new `out`."
    card = Card(title, [("training", history.overview()), *history.summary()], [note])
    if not in_notebook():
        show(card.text())
        return
    from IPython.display import display

    from .dashboard import loss_picture

    display(loss_picture(history), raw=True)
    display({"text/plain": card.text(), "text/html": card.html()}, raw=True)


@contextmanager
def tokenizing() -> Iterator[Callable[[int, int], None]]:
    """Give a function that reports the bytes done and the total. Its bar appears only if the work takes a while."""
    with tqdm(desc="Tokenizing", unit="B", unit_scale=True, delay=2, leave=False, file=stream_for_bars()) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


def counting(items: Iterator[T], total: int, label: str) -> Iterator[T]:
    """Yield the items under a bar, which appears only if they take a while."""
    with waiting(label, total=total) as count_one:
        for item in items:
            yield item
            count_one()

"""The training dashboard. When the run ends, a picture and a summary take its place, to stay in the saved notebook."""

import time
from collections.abc import Callable

import ipywidgets
from IPython.display import display

from ..display import Card, html_text, size
from ..events import Event, History
from .charts import FIRST, loss_chart
from .figures import figure
from .pieces import column, hint, text_box, widget_output, wrapping_row
from .svg import svg
from .view import Subject, View

_LEAST_SECONDS_BETWEEN_REDRAWS = 0.5
_RELOAD_HINT = "Training goes on if you reload the page. If this then stands still, run the cell again for the result."


class _Throttled:
    """Redraws a part of the dashboard when it is stale, but takes at most a share of the time from training."""

    def __init__(self, draw: Callable[[], None], share_of_time: float) -> None:
        self._draw = draw
        self._share_of_time = share_of_time
        self._last_cost = 0.0
        self.stale = False
        self.due = 0.0

    def tick(self) -> None:
        if not self.stale or time.monotonic() < self.due:
            return
        began = time.thread_time()
        self._draw()
        cost = time.thread_time() - began
        usual_cost = min(cost, self._last_cost)  # one slow redraw, as with a garbage collection, causes no long pause
        self._last_cost = cost
        self.stale = False
        self.due = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_REDRAWS, usual_cost / self._share_of_time)


class Dashboard(View):
    def __init__(self, subject: Subject, history: History) -> None:
        super().__init__(subject, history)
        heading = ipywidgets.HTML(f"<b>{html_text(self.heading)}</b>")
        self._bar = ipywidgets.FloatProgress(history.progress, max=1.0, style={"bar_color": FIRST})
        self._status = ipywidgets.HTML("Starting the workers…")
        self._chart = ipywidgets.HTML(layout=column(420))
        self._figures = ipywidgets.HTML(layout=column())
        self._sample = ipywidgets.HTML(layout={"max_width": "980px"})
        self._sample_text = ""
        rows = [heading, wrapping_row(self._bar, self._status), wrapping_row(self._chart, self._figures), self._sample]
        self.widget = ipywidgets.VBox(rows)
        self._text_redraw = _Throttled(self._draw_text, share_of_time=0.003)
        self._chart_redraw = _Throttled(self._draw_chart, share_of_time=0.01)
        self._output = display(widget_output(self.widget, "Training..."), raw=True, display_id=True)
        self._below = display(hint(_RELOAD_HINT), raw=True, display_id=True)

    def add(self, event: Event) -> None:
        super().add(event)
        if event.kind == "sample":
            self._show_sample(event)
        self._chart_redraw.stale = True
        self._text_redraw.stale = True
        self.tick()

    def say_stopping(self) -> None:
        super().say_stopping()
        self._text_redraw.stale = True
        self._text_redraw.due = 0.0

    def tick(self) -> None:
        self._text_redraw.tick()
        self._chart_redraw.tick()

    def close(self) -> None:
        history = self.history
        if history.sample:  # of the weights that the run returns, which need not be the last
            self._show_sample(history.sample)
        rows = [("training", history.overview()), *history.summary()]
        if history.memory:
            rows.append(("memory", f"{size(max(history.memory))} of {size(self.subject.limit)}"))
        card = Card(self.subject.title, rows)
        summary = {"text/plain": card.text() + self._sample_text, "text/html": card.html(after=self._sample.value)}
        if history.steps:
            self._below.update(summary, raw=True)
            self._output.update(loss_picture(history), raw=True)
        else:
            self._below.update(hint(""), raw=True)
            self._output.update(summary, raw=True)
        _close_with_children(self.widget)

    def _draw_chart(self) -> None:
        self._chart.value = svg(loss_chart(self.history))

    def _draw_text(self) -> None:
        history = self.history
        step = history.steps[-1].step if history.steps else 0
        self._bar.value = history.progress
        self._status.value = ", ".join(filter(None, [f"step {step:,}", f"{history.progress:.0%}", self.status()]))
        self._figures.value = Card("", history.summary()).table() + self._memory_bars()

    def _memory_bars(self) -> str:
        html = ""
        for rank, used in enumerate(self.history.memory):
            who = "memory" if len(self.history.memory) == 1 else f"worker {rank}"
            share = min(1, used / max(self.subject.limit, 1))
            html += (
                f'<div style="line-height:1.5;margin-top:6px">{who}: {size(used)} of {size(self.subject.limit)}'
                f'<div style="background:#8883"><div style="height:8px;width:{share:.1%};background:{FIRST}"></div>'
                "</div></div>"
            )
        return html

    def _show_sample(self, event: Event) -> None:
        text = event.text or ""
        prompt = event.prompt or ""
        copying = None if self.subject.data is None else self.subject.data.copied(text)
        self._sample.value = f"Sample at step {event.step:,}" + text_box(text, prompt, copying)
        self._sample_text = f"\nSample at step {event.step:,}:\n{prompt}{text}"


def loss_picture(history: History) -> dict[str, object]:
    """Return the output that shows a run's losses as a picture."""
    return {"image/png": figure(loss_chart(history))._repr_png_(), "text/plain": "Loss by step"}


def _close_with_children(widget: ipywidgets.Widget) -> None:
    """Close a widget and its parts, or the kernel and the saved notebook would keep every dashboard's state."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            _close_with_children(part)
    widget.close()

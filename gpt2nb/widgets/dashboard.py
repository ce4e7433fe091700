"""The training dashboard. When the run ends, a picture and a summary take its place, to stay in the saved notebook."""

import time

import ipywidgets
from IPython.display import display

from ..display import Card, html_text, size
from ..events import Event, History
from .charts import FIRST, loss_chart
from .pieces import column, hint, text_box, wrapping_row
from .svg import svg
from .view import Subject, View

_LEAST_GAP, _SHARE_OF_TIME = 0.5, 0.003
_RELOAD_HINT = "Training goes on if you reload the page. If this then stands still, run the cell again for the result."


class Dashboard(View):
    def __init__(self, subject: Subject, history: History) -> None:
        super().__init__(subject, history)
        self._bar = ipywidgets.FloatProgress(history.progress, max=1.0, style={"bar_color": FIRST})
        self._status, self._sample = ipywidgets.HTML("Starting the workers…"), ipywidgets.HTML()
        self._chart, self._figures = ipywidgets.HTML(layout=column(420)), ipywidgets.HTML(layout=column())
        self._sample.layout.max_width = "980px"
        heading = ipywidgets.HTML(f"<b>{html_text(self.heading)}</b>")
        rows = [heading, wrapping_row(self._bar, self._status), wrapping_row(self._chart, self._figures), self._sample]
        self.widget = ipywidgets.VBox(rows)
        self._changed, self._due, self._sample_text = False, 0.0, ""
        self._output = display(_as_output(self.widget), raw=True, display_id=True)
        self._below = display(hint(_RELOAD_HINT), raw=True, display_id=True)

    def add(self, event: Event) -> None:
        super().add(event)
        if event.kind == "sample":
            self._show_sample(event)
        self._changed = True
        self.tick()

    def _show_sample(self, event: Event) -> None:
        text, prompt = event.text or "", event.prompt or ""
        copying = None if self.subject.data is None else self.subject.data.copied(text)
        self._sample.value = f"Sample at step {event.step:,}" + text_box(text, prompt, copying)
        self._sample_text = f"\nSample at step {event.step:,}:\n{prompt}{text}"

    def say_stopping(self) -> None:
        super().say_stopping()
        self._changed, self._due = True, 0.0

    def tick(self) -> None:
        if not self._changed or (began := time.monotonic()) < self._due:
            return
        history, effort = self.history, time.thread_time()
        self._bar.value = history.progress
        step = history.steps[-1].step if history.steps else 0
        self._status.value = ", ".join(filter(None, [f"step {step:,}", f"{history.progress:.0%}", self.status()]))
        self._chart.value = svg(loss_chart(history))
        self._figures.value = Card("", history.summary()).table() + self._memory()
        self._changed, self._due = False, began + max(_LEAST_GAP, (time.thread_time() - effort) / _SHARE_OF_TIME)

    def _memory(self) -> str:
        html = ""
        for rank, used in enumerate(self.history.memory):
            who = "memory" if len(self.history.memory) == 1 else f"worker {rank}"
            share = min(100, 100 * used / max(self.subject.limit, 1))
            html += (
                f'<div style="line-height:1.5;margin-top:6px">{who}: {size(used)} of {size(self.subject.limit)}'
                f'<div style="background:#8883"><div style="height:8px;width:{share:.1f}%;background:{FIRST}"></div>'
                "</div></div>"
            )
        return html

    def close(self) -> None:
        history = self.history
        if history.sample:  # of the weights that the run returns, which need not be the last
            self._show_sample(history.sample)
        rows = [("training", history.outline()), *history.summary()]
        rows += [("memory", f"{size(max(history.memory))} of {size(self.subject.limit)}")] if history.memory else []
        card = Card(self.subject.title, rows)
        summary = {"text/plain": card.text() + self._sample_text, "text/html": card.html(after=self._sample.value)}
        self._below.update(summary if history.steps else hint(""), raw=True)
        self._output.update(loss_picture(history) if history.steps else summary, raw=True)
        _close(self.widget)


def loss_picture(history: History) -> dict[str, object]:
    from .figures import figure

    return {"image/png": figure(loss_chart(history))._repr_png_(), "text/plain": "Loss by step"}


def _as_output(widget: ipywidgets.Widget) -> dict[str, object]:
    """Return the output that shows a widget. ipywidgets 7 would display it with no id, so nothing could replace it."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": "Training..."}


def _close(widget: ipywidgets.Widget) -> None:
    """Or the kernel and the saved notebook would keep the state of every dashboard there ever was."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            _close(part)
    widget.close()

"""Several runs' curves in one chart, and a table of what differs between them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import ipywidgets

from ..display import Cell, duration, html_table, html_text, in_notebook, note_html, size
from ..errors import Error, stoppable
from ..events import History
from ..runs.comparison import ComparedRun, differing_settings, entries, why_incomparable
from .charts import Chart, loss_chart
from .pieces import Panel, control, wrapping_row
from .svg import svg

# Okabe and Ito's, and four more. Each is legible on white and on black.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#888888", "#8c6bd6", "#9a9a1f",
            "#e0407b", "#a0714f")  # fmt: skip


@stoppable()
def compare(*runs: object) -> Panel:
    """Compare runs, given as such or by a folder that holds them, such as compare(first, second) or compare("runs").

    The result's `rows` has the table as data. In a terminal, that table is also printed.
    """
    found = entries(runs)
    if not found:
        raise Error("compare needs one or more runs, or a folder of them, such as compare('runs').")
    panel = ComparePanel(found)
    if not in_notebook():
        print(_as_text(found))
    return panel


class ComparePanel(Panel):
    label = "comparison"

    def __init__(self, runs: list[ComparedRun]) -> None:
        self._runs = runs
        self.rows = [run.record() for run in runs]
        validated = any(run.history.validations for run in runs)
        curves = ["validation", "training"] if validated else ["training"]
        self.curve = control(ipywidgets.Dropdown, "loss", options=curves)
        self.axis = control(ipywidgets.Dropdown, "against", options=["step", "seconds"])
        self.chart = ipywidgets.HTML()
        self.table = ipywidgets.HTML(_table(runs))
        self.messages = ipywidgets.HTML()
        if warning := _warning(runs):
            self.messages.value = note_html(warning)
        super().__init__([self.messages, wrapping_row(self.curve, self.axis), self.chart, self.table])
        for menu in (self.curve, self.axis):
            menu.observe(self._draw, "value")
        self._draw()

    def _draw(self, _change: object = None) -> None:
        chart = Chart(self.axis.value, f"{self.curve.value} loss")
        for number, (run, colour) in enumerate(zip(self._runs, cycle(_COLOURS)), 1):
            for line in loss_chart(run.history).lines:
                if line.name == self.curve.value:
                    x = line.x if self.axis.value == "step" else _seconds_at(line.x, run.history)
                    chart.lines.append(replace(line, name=f"{number}. {run.name}", colour=colour, x=x))
        self.chart.value = svg(chart, width=640, height=280)


def _seconds_at(steps: Sequence[float], history: History) -> list[float]:
    """Return the run's time at each of the steps."""
    seconds = {each.step: each.seconds or 0.0 for each in history.steps}
    return [seconds.get(round(step), 0.0) for step in steps]


def _columns(runs: list[ComparedRun]) -> dict[str, list[str]]:
    histories = [run.history for run in runs]
    return {
        "run": [f"{number}. {run.name}" for number, run in enumerate(runs, 1)],
        "best loss": [_best_loss(each) for each in histories],
        **({"state": [run.state for run in runs]} if any(run.state != "finished" for run in runs) else {}),
        **differing_settings(runs),
        "time": [duration(each.seconds) for each in histories],
        "memory": [size(max(each.memory)) if each.memory else "unknown" for each in histories],
    }


def _as_text(runs: list[ComparedRun]) -> str:
    """Return a plain table with a row for each run, and any reason not to compare their losses."""
    columns = [[name, *cells] for name, cells in _columns(runs).items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(row).rstrip() for row in zip(*padded)]
    return "\n".join(filter(None, [*lines, _warning(runs)]))


def _warning(runs: list[ComparedRun]) -> str:
    reasons = why_incomparable(runs)
    return f"These losses are not comparable: {'; '.join(reasons)}." if reasons else ""


def _table(runs: list[ComparedRun]) -> str:
    """Return an HTML table with a row for each run."""
    columns = _columns(runs)
    style = "padding:2px 12px 2px 0;border-bottom:1px solid #8884"
    names = [Cell(html_text(name), style, tag="th") for name in columns]
    return html_table([names, *([Cell(html_text(text), style) for text in row] for row in zip(*columns.values()))])


def _best_loss(history: History) -> str:
    best = history.best
    return f"{best.loss:.3f} at step {best.step:,}" if best else "none"

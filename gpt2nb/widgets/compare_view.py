"""Several runs' curves in one chart, and a table of what differs between them."""

import colorsys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import ipywidgets
from matplotlib.colors import to_hex

from ..display import PROSE, Cell, duration, html_table, html_text, in_notebook, note_html, size
from ..errors import Error, stoppable
from ..events import History, reward_of
from ..runs.comparison import ComparedRun, differing_settings, entries, why_incomparable
from .charts import Chart, loss_chart
from .pieces import Panel, control, wrapping_row
from .shading import caption
from .svg import svg

# Okabe and Ito's, and four more. Each is legible on white and on black.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#888888", "#8c6bd6", "#9a9a1f",
            "#e0407b", "#a0714f")  # fmt: skip
_STROKES = ("solid", "dashed", "dotted", "dashdot")  # each for one round of so many colours
_GOLDEN_ANGLE = 0.382  # of a turn. Hues that far apart never repeat
_MOST_SETTING_COLUMNS = 4
_NAME = "word-break:break-all;min-width:8em"
_WRAPPING = {"run": _NAME, "model": _NAME, "data": _NAME, "settings": f"{PROSE};min-width:8em"}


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
        print(_as_text(_by_objective(found)))
    return panel


class _Group(NamedTuple):
    """Runs of one objective, which share a chart and a table."""

    title: str
    """The objective, or "" if all the compared runs have the same."""
    numbers: list[int]
    """Each run's place among all, from 1."""
    runs: list[ComparedRun]


def _by_objective(runs: list[ComparedRun]) -> list[_Group]:
    objectives = dict.fromkeys(run.objective for run in runs)
    groups = []
    for objective in objectives:
        numbers = [number for number, run in enumerate(runs, 1) if run.objective == objective]
        title = objective if len(objectives) > 1 else ""
        groups.append(_Group(title, numbers, [runs[number - 1] for number in numbers]))
    return groups


class ComparePanel(Panel):
    label = "comparison"

    def __init__(self, runs: list[ComparedRun]) -> None:
        self._groups = _by_objective(runs)
        self.rows = [run.record() for run in runs]
        validated = any(run.history.validations for run in runs)
        curves = ["validation", "training"] if validated else ["training"]
        self.curve = control(ipywidgets.Dropdown, "loss", options=curves)
        self.axis = control(ipywidgets.Dropdown, "against", options=["step", "seconds"])
        self.chart = ipywidgets.HTML()
        self.table = ipywidgets.HTML("".join(_heading(group) + _table(group) for group in self._groups))
        self.messages = ipywidgets.HTML()
        self.messages.value = "".join(map(note_html, _warnings(self._groups)))
        super().__init__([self.messages, wrapping_row(self.curve, self.axis), self.chart, self.table])
        for menu in (self.curve, self.axis):
            menu.observe(self._draw, "value")
        self._draw()

    def _draw(self, _change: object = None) -> None:
        charts = [_heading(group) + svg(self._chart(group), width=640, height=280) for group in self._groups]
        self.chart.value = "".join(charts)

    def _chart(self, group: _Group) -> Chart:
        chart = Chart(self.axis.value, f"{self.curve.value} {_figure(group)}")
        for index, (number, run) in enumerate(zip(group.numbers, group.runs)):
            colour, stroke = _look(index)
            name = f"{number}. {run.name}" if stroke == "solid" else f"{number}. {run.name} ({stroke})"
            for line in loss_chart(run.history).lines:
                if line.name == self.curve.value:
                    x = line.x if self.axis.value == "step" else _seconds_at(line.x, run.history)
                    chart.lines.append(replace(line, name=name, colour=colour, stroke=stroke, x=x))
        return chart


def _look(index: int) -> tuple[str, str]:
    """Return the colour and the stroke of a run's line. Many colours are hard to tell apart, so strokes differ too."""
    stroke = _STROKES[index // len(_COLOURS) % len(_STROKES)]
    if index < len(_COLOURS):
        return _COLOURS[index], stroke
    return to_hex(colorsys.hsv_to_rgb(index * _GOLDEN_ANGLE % 1, 0.8, 0.75)), stroke


def _figure(group: _Group) -> str:
    return "reward" if group.runs[0].history.is_rewarded else "loss"


def _heading(group: _Group) -> str:
    return f'<div style="margin-top:8px"><b>{group.title}</b></div>' if group.title else ""


def _seconds_at(steps: Sequence[float], history: History) -> list[float]:
    """Return the run's time at each of the steps."""
    seconds = {each.step: each.seconds or 0.0 for each in history.steps}
    return [seconds.get(round(step), 0.0) for step in steps]


def _settings(runs: list[ComparedRun]) -> tuple[dict[str, list[str]], str]:
    """Return the columns of the settings that differ, and any line to go under the table.

    Many columns would run off the page. So those become one, and a value that most runs share goes in that line.
    """
    differing = differing_settings(runs)
    if len(differing) <= _MOST_SETTING_COLUMNS:
        return differing, ""
    usual = []
    by_run: list[list[str]] = [[] for _ in runs]
    for name, values in differing.items():
        shared = [value for value, count in Counter(values).items() if count > len(runs) / 2]
        usual += [f"{name}={value}" for value in shared]
        for own, value in zip(by_run, values):
            if value not in shared:
                own.append(f"{name}={value}")
    footnote = f"The usual settings, unless a row has others: {', '.join(usual)}" if usual else ""
    return {"settings": [", ".join(own) or "the usual" for own in by_run]}, footnote


def _columns(group: _Group, settings: dict[str, list[str]]) -> dict[str, list[str]]:
    runs = group.runs
    histories = [run.history for run in runs]
    return {
        "run": [f"{number}. {run.name}" for number, run in zip(group.numbers, runs)],
        f"best {_figure(group)}": [_best(each) for each in histories],
        **({"state": [run.state for run in runs]} if any(run.state != "finished" for run in runs) else {}),
        **settings,
        "time": [duration(each.seconds) for each in histories],
        "memory": [size(max(each.memory)) if each.memory else "unknown" for each in histories],
    }


def _as_text(groups: list[_Group]) -> str:
    """Return plain tables with a row for each run, and any reason not to compare their losses."""
    lines = []
    for group in groups:
        settings, footnote = _settings(group.runs)
        columns = [[name, *cells] for name, cells in _columns(group, settings).items()]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines += [group.title, *("  ".join(row).rstrip() for row in zip(*padded)), footnote]
    return "\n".join(filter(None, [*lines, *_warnings(groups)]))


def _warnings(groups: list[_Group]) -> list[str]:
    found = []
    if len(groups) > 1:
        found.append("Losses of different objectives are not comparable, so each objective is shown apart.")
    for group in groups:
        if reasons := why_incomparable(group.runs):
            which = f"The losses under {group.title!r}" if group.title else "These losses"
            found.append(f"{which} are not comparable: {'; '.join(reasons)}.")
    return found


def _table(group: _Group) -> str:
    """Return an HTML table with a row for each run."""
    settings, footnote = _settings(group.runs)
    columns = []
    for name, texts in _columns(group, settings).items():
        wrapping = _WRAPPING.get(name, "white-space:nowrap")
        style = f"padding:2px 12px 2px 0;border-bottom:1px solid #8884;{wrapping}"
        heading = Cell(html_text(name), style, tag="th")
        columns.append([heading, *(Cell(html_text(text), style) for text in texts)])
    return html_table(zip(*columns)) + caption(footnote)


def _best(history: History) -> str:
    best = history.best
    if best is None:
        return "none"
    figure = reward_of(best) if history.is_rewarded else best.loss
    return f"{figure:.3f} at step {best.step:,}"

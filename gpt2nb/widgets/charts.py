"""What each chart shows, as plain numbers. `figures` draws them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from ..display import GiB, KiB, MiB, shortened, size
from ..events import Event, History, reward_of
from ..memory.measure.profile import Profile
from ..memory.parts import COLOURS

# The colours of lines. Neither is the colour of a memory part.
FIRST = "#8c6bd6"
SECOND = "#D55E00"

_MOST_POINTS = 300
_MOST_DOTS = 40
_INTERVALS = 200  # of a timeline, so that each is about two pixels wide
_BAR_WIDTH = 0.8
_MOST_LABELS = 14
_LABEL_ROOM = 64  # characters along a chart


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    dots: bool = False
    stroke: str = "solid"
    """A line style of matplotlib."""


@dataclass
class Chart:
    x_label: str
    y_label: str
    lines: list[Series] = field(default_factory=list)
    layers: list[Series] = field(default_factory=list)
    """Areas, stacked from the bottom up. They share their x, and each value holds until the next."""
    bands: list[tuple[float, float, str]] = field(default_factory=list)
    """The start, end and name of each shaded stretch of x."""
    limit: float | None = None
    """The y of a dashed line."""
    cursor: float | None = None
    """The x of an upright line."""
    top: float | None = None
    """If given, the y axis runs from 0 to this."""
    x_ticks: dict[float, str] | None = None
    peak: tuple[float, float, str] | None = None
    """A point to mark, and its label."""


def loss_chart(history: History) -> Chart:
    """Chart a run's losses, or its rewards. A long run's are averaged or thinned out, which bounds the chart's size."""
    chart = Chart("step", "loss (nats a token)" if history.of_text else "loss")
    figure: Callable[[Event], float | None] = attrgetter("loss")
    if history.is_rewarded:
        chart.y_label = "reward"
        figure = reward_of

    points = _finite(history.steps, figure)
    if len(points) > _MOST_POINTS:
        edges = np.linspace(0, len(points), _MOST_POINTS + 1).astype(int)
        points = np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None]  # the mean of each stretch
    if len(points):
        steps, losses = points.T.tolist()
        chart.lines.append(Series("training", FIRST, steps, losses, dots=len(points) == 1))

    points = _finite(history.validations, figure)
    if len(points) > _MOST_POINTS:
        points = points[np.linspace(0, len(points) - 1, _MOST_POINTS).astype(int)]
    if len(points):
        steps, losses = points.T.tolist()
        chart.lines.append(Series("validation", SECOND, steps, losses, dots=len(points) <= _MOST_DOTS))
    return chart


def _finite(events: list[Event], figure: Callable[[Event], float | None]) -> np.ndarray:
    """Return rows of a step and its figure."""
    points = [(each.step, figure(each)) for each in events]
    return np.array([(step, value) for step, value in points if value is not None and math.isfinite(value)])


def unit_for(count: float) -> tuple[str, int]:
    """Return the name and size of the unit that suits a number of bytes."""
    if count >= GiB:
        return "GiB", GiB
    return ("MiB", MiB) if count >= MiB else ("KiB", KiB)


def timeline_chart(profile: Profile, top: int) -> Chart:
    """Chart the live tensors over time, by part, on an axis that ends at `top` bytes."""
    unit_name, unit = unit_for(top)
    chart = Chart("time (s)", f"live tensors ({unit_name})", top=top / unit)
    edges = np.linspace(0, profile.seconds, _INTERVALS + 1).tolist()
    points = _highest_between(profile.timeline, edges)
    for part in profile.parts:
        heights = [point[part] / unit for point in (*points, points[-1])]
        if any(heights):
            chart.layers.append(Series(part, COLOURS[part], edges, heights))
    chart.peak = (profile.peak_time, profile.peak / unit, f"peak {size(profile.peak)}")

    start = 0
    for phase, stretch in groupby(point["phase"] for point in points):
        end = start + len(list(stretch))
        chart.bands.append((edges[start], edges[end], phase))
        start = end
    return chart


def _highest_between(timeline: list[dict[str, Any]], edges: list[float]) -> list[dict[str, Any]]:
    """Return the highest point of each interval. A peak lasts too briefly to be seen if it is drawn to scale."""
    after = np.searchsorted([point["seconds"] for point in timeline], edges, "right")
    return [max(timeline[start - 1 : end], key=lambda point: point["total"]) for start, end in pairwise(after)]


def blocks_chart(profile: Profile, top: int) -> Chart:
    """Chart what each block holds at the peak, as one stacked bar a block."""
    unit_name, unit = unit_for(top)
    chart = Chart("block, at the peak", f"live tensors ({unit_name})", top=top / unit)
    count = len(profile.blocks)
    edges = [index + side * _BAR_WIDTH / 2 for index in range(count) for side in (-1, 1)]
    for part in profile.parts:
        heights: list[float] = []
        for parts in profile.blocks.values():
            heights += [parts[part] / unit, 0]  # the bar, and the gap after it
        if any(heights):
            chart.layers.append(Series(part, COLOURS[part], edges, heights))

    stride = max(1, math.ceil(count / _MOST_LABELS))
    room = _LABEL_ROOM * stride // max(1, count)
    labels = [shortened(block.rpartition(".")[2], room + 1) for block in profile.blocks]
    chart.x_ticks = {index: labels[index] for index in range(count - 1, -1, -stride)}
    return chart

"""What each chart shows. `svg` draws them for live views, and `figures` for pictures that stay in a notebook."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ..display import GiB, KiB, MiB
from ..events import History
from ..memory.measured import Profile
from ..memory.parts import COLOURS, fine_size

FIRST, SECOND = "#8c6bd6", "#D55E00"
"""For lines. Neither is the colour of a memory part."""

_MOST_POINTS = 300
_INTERVALS = 200  # of a timeline, so that each is about two pixels wide
_LABEL_ROOM = 64  # characters along a chart


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    dots: bool = False


@dataclass
class Chart:
    x_label: str
    y_label: str
    lines: list[Series] = field(default_factory=list)
    layers: list[Series] = field(default_factory=list)
    """Stacked from the bottom up. They share their x, and each value holds until the next."""
    bands: list[tuple[float, float, str]] = field(default_factory=list)
    limit: float | None = None
    cursor: float | None = None
    top: float | None = None
    """If given, the y axis runs from 0 to this."""
    x_ticks: dict[float, str] | None = None
    peak: tuple[float, float, str] | None = None
    """A point to mark, and its label."""


def loss_chart(history: History) -> Chart:
    """Long runs are averaged over stretches of steps, so that the chart's size is bounded."""
    chart = Chart("step", "loss (nats a token)" if history.of_text else "loss")
    for name, colour, events in (("training", FIRST, history.steps), ("validation", SECOND, history.validations)):
        points = np.array([(e.step, e.loss) for e in events if e.loss is not None and math.isfinite(e.loss)])
        if len(points) > _MOST_POINTS and name == "training":
            edges = np.linspace(0, len(points), _MOST_POINTS + 1).astype(int)
            points = np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None]
        elif len(points) > _MOST_POINTS:
            points = points[np.linspace(0, len(points) - 1, _MOST_POINTS).astype(int)]
        if len(points):
            dots = len(points) == 1 or (name == "validation" and len(points) <= 40)
            chart.lines.append(Series(name, colour, points[:, 0].tolist(), points[:, 1].tolist(), dots))
    return chart


def unit_for(count: float) -> tuple[str, int]:
    if count >= GiB:
        return "GiB", GiB
    return ("MiB", MiB) if count >= MiB else ("KiB", KiB)


def timeline_chart(profile: Profile, top: int) -> Chart:
    name, unit = unit_for(top)
    chart = Chart("time (s)", f"live tensors ({name})", top=top / unit)
    edges = np.linspace(0, profile.seconds, _INTERVALS + 1).tolist()
    points = _highest_between(profile.timeline, edges)
    for part in profile.parts:
        if any(heights := [point[part] / unit for point in (*points, points[-1])]):
            chart.layers.append(Series(part, COLOURS[part], edges, heights))
    chart.peak = profile.peak_time, profile.peak / unit, f"peak {fine_size(profile.peak)}"
    starts = [(next(run)["seconds"], phase) for phase, run in groupby(profile.timeline, lambda point: point["phase"])]
    ends = [start for start, _ in starts[1:]] + [profile.seconds]
    chart.bands = [(start, end, phase) for (start, phase), end in zip(starts, ends)]
    return chart


def _highest_between(timeline: list[dict[str, Any]], edges: list[float]) -> list[dict[str, Any]]:
    """The highest point of each interval. A peak lasts too briefly to be seen if it is drawn to scale."""
    after = np.searchsorted([point["seconds"] for point in timeline], edges, "right")
    return [max(timeline[start - 1 : end], key=lambda point: point["total"]) for start, end in pairwise(after)]


def blocks_chart(profile: Profile, top: int) -> Chart:
    (name, unit), blocks = unit_for(top), profile.blocks
    chart = Chart("block, at the peak", f"live tensors ({name})", top=top / unit)
    edges = [index + side for index in range(len(blocks)) for side in (-0.4, 0.4)]
    for part in profile.parts:
        if any(heights := [height for parts in blocks.values() for height in (parts[part] / unit, 0)]):
            chart.layers.append(Series(part, COLOURS[part], edges, heights))
    every = max(1, math.ceil(len(blocks) / 14))
    room = _LABEL_ROOM * every // max(1, len(blocks))
    labels = [block.rpartition(".")[2] for block in blocks]
    labels = [label if len(label) <= room + 1 else label[: room - 1] + "…" for label in labels]
    chart.x_ticks = {index: labels[index] for index in range(len(blocks) - 1, -1, -every)}
    return chart

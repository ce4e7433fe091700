"""A chart as inline SVG: a millisecond to draw, and its text takes the page's colour, so it suits any theme."""

import math
from collections.abc import Iterable
from html import escape

import numpy as np

from ..memory.parts import legend
from .charts import Chart

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 20, 38


def svg(chart: Chart, width: int = 520, height: int = 240) -> str:
    series = [*chart.lines, *chart.layers]
    xs, ys = [x for each in series for x in each.x] or [0, 1], [y for each in chart.lines for y in each.y] or [0, 1]
    left, right = min(xs), max(xs) if max(xs) > min(xs) else min(xs) + 1
    margin = (max(ys) - min(ys)) * 0.08 or abs(ys[0]) / 10 or 0.5
    low, high = (
        (min(ys) - margin, max(ys) + margin)
        if chart.top is None
        else (0, (1.1 if chart.peak else 1.04) * chart.top or 1)
    )

    def across(x: float) -> float:
        return round(_LEFT + (x - left) / (right - left) * (width - _LEFT - _RIGHT), 1)

    def up(y: float) -> float:
        return round(height - _BOTTOM - (y - low) / (high - low) * (height - _TOP - _BOTTOM), 1)

    def points(x: Iterable[float], y: Iterable[float]) -> str:
        return " ".join(f"{across(a)},{up(b)}" for a, b in zip(x, y))

    marks = []
    for index, (start, end, name) in enumerate(chart.bands):
        room = across(end) - across(start)
        area = f'x="{across(start)}" width="{room:.1f}" y="0" height="{height - _BOTTOM}"'
        marks.append(f'<rect {area} opacity="{0.11 if index % 2 else 0.03}"><title>{escape(name)}</title></rect>')
        marks.append(_text(across(start) + room / 2, 13, name) if room > 5.6 * len(name) else "")
    for tick in _ticks(low, high, 4):
        marks += [
            _line(_LEFT, up(tick), width - _RIGHT, up(tick), 0.15),
            _text(_LEFT - 6, up(tick) + 4, f"{tick:g}", "end"),
        ]
    whole = chart.x_label == "step"
    x_ticks = chart.x_ticks or {t: f"{t:,g}" for t in _ticks(left, right, 6) if not whole or t == int(t)}
    marks += [_text(across(tick), height - _BOTTOM + 15, label) for tick, label in x_ticks.items()]
    tops = np.cumsum([layer.y for layer in chart.layers], 0)
    for layer, top in reversed(list(zip(chart.layers, tops))):  # the highest first, so each covers those above it
        path = "".join(f"H{across(x)}V{up(y)}" for x, y in zip(layer.x, top.tolist()))
        marks.append(f'<path d="M{_LEFT},{up(0)}{path}V{up(0)}Z" fill="{layer.colour}"/>')
    for line in chart.lines:
        stroke = f'fill="none" stroke="{line.colour}" stroke-width="2"'
        marks.append(f'<polyline points="{points(line.x, line.y)}" {stroke}/>')
        dots = zip(line.x, line.y) if line.dots else ()
        marks += [f'<circle cx="{across(x)}" cy="{up(y)}" r="3.5" fill="{line.colour}"/>' for x, y in dots]
    if chart.limit is not None:
        marks.append(_line(_LEFT, up(chart.limit), width - _RIGHT, up(chart.limit), 1, "5 4"))
        marks.append(_text(_LEFT + 4, up(chart.limit) - 5, "limit", "start"))
    if chart.cursor is not None:
        marks.append(_line(across(chart.cursor), _TOP, across(chart.cursor), height - _BOTTOM, 0.9))
    if chart.peak is not None:
        x, y = across(chart.peak[0]), up(chart.peak[1])
        side, anchor = (-8, "end") if x > width / 2 else (8, "start")
        marks += [f'<circle cx="{x}" cy="{y}" r="3.5"/>', _text(x + side, y - 4, chart.peak[2], anchor)]
    marks.append(_text((_LEFT + width - _RIGHT) / 2, height - 5, chart.x_label))
    marks.append(f'<g transform="rotate(-90)">{_text(-(_TOP + height - _BOTTOM) / 2, 12, chart.y_label)}</g>')
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(chart.y_label)}" fill="currentColor" '
        f'font-size="11" style="display:block;width:100%;max-width:{width}px;overflow:hidden">{"".join(marks)}</svg>'
        + legend({each.name: each.colour for each in series})
    )


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, opacity: float, dashes: str = "none") -> str:
    style = f'stroke="currentColor" opacity="{opacity}" stroke-dasharray="{dashes}"'
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" {style}/>'


def _ticks(low: float, high: float, count: int) -> list[float]:
    """Round numbers between the two."""
    rough = (high - low) / count
    step = min((factor * 10 ** math.floor(math.log10(rough)) for factor in (1, 2, 5, 10)), key=lambda s: abs(s - rough))
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]

"""Drawing a `Chart` with matplotlib. pyplot is never imported, so no back end is chosen and no setting changes."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .charts import Chart, Series

INK = "#808080"
"""The colour of text and grid lines. It is legible on white and on black, as a stored picture has no theme."""

_BAND_OPACITIES = (0.03, 0.11)  # in turn, so that neighbours differ
_BAND_HEIGHT = 1.1  # times that of the axes, so that a band reaches behind its name
_BAND_LABELS_ROOM = 68  # characters along a chart
_HEADROOM = 1.08  # above `Chart.top`, for the peak's label


class Picture(Figure):
    """A figure that a notebook shows without `%matplotlib inline`."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", metadata={"Software": None})
        return buffer.getvalue()


def figure(chart: Chart) -> Picture:
    """Return the chart with its legend, as a picture that can stay in a saved notebook."""
    picture = Picture(figsize=(6, 2.7), dpi=96, layout="constrained", facecolor="none")
    axes = picture.add_subplot()
    draw(chart, axes)
    if chart.lines:
        axes.legend(frameon=False, labelcolor=INK, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return picture


def draw(chart: Chart, axes: Axes) -> None:
    """Draw everything but the legend, on a transparent background."""
    _draw_layers(chart.layers, axes)
    for line in chart.lines:
        marker = "o" if line.dots else ""
        (drawn,) = axes.plot(line.x, line.y, label=line.name, marker=marker, clip_on=False)
        drawn.set(color=line.colour, linestyle=line.stroke, linewidth=2)
    _draw_axes(chart, axes)
    _draw_bands(chart.bands, axes)
    if chart.limit is not None:
        axes.axhline(chart.limit, color=INK, linewidth=1, linestyle="--")
        axes.annotate("limit", (axes.get_xlim()[0], chart.limit), (4, 4), textcoords="offset points", color=INK)
    if chart.cursor is not None:
        axes.axvline(chart.cursor, color=INK, linewidth=1, clip_on=False)
    if chart.peak is not None:
        _mark_peak(*chart.peak, axes)


def _draw_layers(layers: list[Series], axes: Axes) -> None:
    """Stack the layers. The highest is drawn first, and each lower one covers its share of it."""
    tops = np.cumsum([layer.y for layer in layers], axis=0)
    for layer, top in reversed(list(zip(layers, tops))):
        # A value that repeats the one before it needs no point, which keeps the drawing small.
        changes = np.flatnonzero(np.diff(top[:-1], prepend=np.nan))
        edges = [*np.take(layer.x, changes), layer.x[-1]]
        x = np.repeat(edges, 2)
        y = [0, *np.repeat(top[changes], 2), 0]
        outline = np.column_stack([x, y])
        axes.add_collection(PolyCollection([outline], facecolors=layer.colour, linewidths=0))


def _draw_axes(chart: Chart, axes: Axes) -> None:
    axes.set_facecolor("none")
    axes.spines[:].set_visible(False)
    axes.tick_params(colors=INK, length=0)
    axes.grid(axis="y", color=INK, alpha=0.2)
    axes.set_axisbelow(True)
    axes.set_xlabel(chart.x_label, color=INK)
    axes.set_ylabel(chart.y_label, color=INK)

    axes.margins(x=0)
    if chart.x_ticks:
        axes.set_xticks(list(chart.x_ticks), list(chart.x_ticks.values()), parse_math=False)
    else:
        whole = chart.x_label == "step"
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5], integer=whole, min_n_ticks=1))
        axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
    axes.yaxis.set_major_formatter("{x:g}")
    if chart.top:
        axes.set_ylim(0, _HEADROOM * chart.top)


def _draw_bands(bands: list[tuple[float, float, str]], axes: Axes) -> None:
    """Shade the bands, and write each one's name above it if there is room."""
    x_and_share_of_height = axes.get_xaxis_transform()
    left, right = axes.get_xlim()
    for name in dict.fromkeys(name for _, _, name in bands):  # one call for all bands of a name, which is faster
        indices = [index for index, band in enumerate(bands) if band[2] == name]
        spans = [(bands[index][0], bands[index][1] - bands[index][0]) for index in indices]
        colours = [(INK, _BAND_OPACITIES[index % 2]) for index in indices]
        shade = axes.broken_barh(spans, (0, _BAND_HEIGHT), transform=x_and_share_of_height, facecolors=colours)
        shade.set(zorder=0, clip_on=False, gid=f"tooltip:{name}")
    for start, end, name in bands:
        if (end - start) / (right - left) * _BAND_LABELS_ROOM > len(name):
            axes.text((start + end) / 2, 1, name, transform=x_and_share_of_height, ha="center", va="bottom", color=INK)


def _mark_peak(x: float, y: float, label: str, axes: Axes) -> None:
    """Draw a dot, with its label on the side that has more room."""
    axes.plot(x, y, "o", color=INK, clip_on=False)
    on_the_right = x > np.mean(axes.get_xlim())
    offset = (-8, 4) if on_the_right else (8, 4)
    alignment = "right" if on_the_right else "left"
    axes.annotate(label, (x, y), offset, textcoords="offset points", ha=alignment, color=INK, annotation_clip=False)

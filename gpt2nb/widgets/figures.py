"""A line chart as a matplotlib figure. pyplot is never imported, so no back end is chosen and no setting changes."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .charts import Chart

_INK = "#808080"  # legible on white and on black, as a stored picture cannot follow the theme


class Picture(Figure):
    """A figure that a notebook shows without `%matplotlib inline`."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
        return buffer.getvalue()


def figure(chart: Chart) -> Picture:
    picture = Picture(figsize=(6, 2.7), dpi=96, layout="constrained", facecolor="none")
    axes = picture.add_subplot(facecolor="none")
    for line in chart.lines:
        axes.plot(line.x, line.y, color=line.colour, label=line.name, marker="o" if line.dots else "", markersize=5)
    axes.set_xlabel(chart.x_label, color=_INK)
    axes.set_ylabel(chart.y_label, color=_INK)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.tick_params(colors=_INK, length=0)
    axes.grid(axis="y", color=_INK, alpha=0.25)
    axes.spines[:].set_visible(False)
    if chart.lines:
        axes.legend(frameon=False, labelcolor=_INK, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return picture

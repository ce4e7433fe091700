"""A chart for a live view: matplotlib's SVG, changed so that it takes its text colour from the page's theme."""

import io
import re
import warnings
from html import escape

import matplotlib.style
from matplotlib.figure import Figure

from ..memory.parts import legend
from .charts import Chart
from .figures import INK, draw

_STYLE = {
    "svg.fonttype": "none",  # text stays text, and the browser draws it
    "svg.hashsalt": "gpt2nb",  # the same chart gives the same SVG
    "font.sans-serif": ["DejaVu Sans"],
}
_PIXELS_PER_INCH = 72

# The margins, in pixels. They are fixed, because working them out would double the time of a redraw.
_LEFT = 58
_RIGHT = 20
_TOP = 20
_BOTTOM = 38


def svg(chart: Chart, width: int = 520, height: int = 240) -> str:
    """Return the chart and its legend as HTML. The legend is plain HTML, so that long names wrap."""
    document = _render(chart, width, height)
    # Leave out the document's header, whose style sheet would apply to the whole page.
    drawing = document[document.index('<g id="figure_1">') :]
    drawing = re.sub("<[^>]*>", _adapt_tag, drawing)
    opening = (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(chart.y_label)}" '
        f'style="display:block;width:100%;max-width:{width}px;overflow:hidden;stroke-linejoin:round">'
    )
    colours = {each.name: each.colour for each in (*chart.lines, *chart.layers)}
    return opening + drawing + legend(colours)


def _render(chart: Chart, width: int, height: int) -> str:
    """Return an SVG document, whatever style the user has given matplotlib."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from matplotlib's font, which the browser does not need
        figure = Figure(figsize=(width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH), facecolor="none")
        figure.subplots_adjust(_LEFT / width, _BOTTOM / height, 1 - _RIGHT / width, 1 - _TOP / height)
        draw(chart, figure.add_subplot())
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def _adapt_tag(match: re.Match[str]) -> str:
    """Give a tag the page's colour, its tooltip, and coordinates of two decimals. Text between tags is not touched."""
    tag = match[0].replace(INK, "currentColor")
    tag = re.sub(r'<g id="tooltip:(\w+)">', r"<g><title>\1</title>", tag)
    return re.sub(r"(\.\d\d)\d+", r"\1", tag)

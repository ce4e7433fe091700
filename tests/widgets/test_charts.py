"""How matplotlib's drawing is made fit for a page."""

import re
from xml.etree import ElementTree

import matplotlib.style
import pytest

from gpt2nb.widgets.charts import FIRST, SECOND, Chart, Series
from gpt2nb.widgets.svg import svg

pytestmark = pytest.mark.widgets
LABELS = ["$x^$", "<b>&", "0.12345", "#808080", "層"]


def chart_with_every_mark():
    return Chart(
        "across",
        "up",
        lines=[Series("line", FIRST, [0, 4], [1, 2], dots=True)],
        layers=[Series("layer", SECOND, [0, 1, 2, 3, 4], [1, 1, 3, 0, 0])],
        bands=[(0, 3.9, "forward"), (3.9, 4, "update")],
        limit=2.5,
        cursor=1,
        top=3,
        x_ticks=dict(enumerate(LABELS)),
        peak=(2, 3, "peak"),
    )


def test_labels_stay_text_as_typed(recwarn):
    html = svg(chart_with_every_mark())
    drawing = html[: html.index("</svg>")].replace("xlink:", "") + "</svg>"
    tree = ElementTree.fromstring(drawing)
    texts = {each.text for each in tree.iter("text")}
    assert texts >= {*LABELS, "across", "up", "forward", "limit", "peak"}
    assert "update" not in texts and [each.text for each in tree.iter("title")] == ["forward", "update"]
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_all_but_the_series_takes_the_colour_of_the_page():
    tags = "".join(re.findall("<[^>]*>", svg(chart_with_every_mark())))
    assert set(re.findall(r"(?:fill|stroke): (#\w+)", tags)) == {FIRST.lower(), SECOND.lower()}
    assert all("currentColor" in tag for tag in re.findall("<text[^>]*>", tags))
    assert "<style" not in tags


def test_a_style_of_the_user_changes_no_live_chart():
    plain = svg(chart_with_every_mark())
    with matplotlib.style.context(["dark_background", {"savefig.bbox": "tight", "font.size": 30}]):
        assert svg(chart_with_every_mark()) == plain
        assert matplotlib.rcParams["font.size"] == 30

"""The profiler's view: where the memory went, over time and by block, for one or several profiles."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ipywidgets
from torch import nn

from ..display import FIGURE, PROSE, Cell, html_table, html_text, shortened, size
from ..errors import Error
from ..memory.measure.lines import EARLIER
from ..memory.measure.profile import Profile
from ..memory.parts import COLOURS
from ..memory.profiler import profile
from .charts import blocks_chart, timeline_chart
from .pieces import Panel, column, wrapping_row
from .svg import svg

_SLIDER_STOPS = 400
_MOST_CHANGED_LINES = 10
_LEAST_CHANGE = 0.001  # of the higher peak
_LONGEST_TEXT = 120  # characters


def profiler(*profiles: Any, **settings: Any) -> Panel:
    """Move through a step and see which tensors are alive. Several profiles stand side by side, to one scale.

    Two also get a table of what changed from the first to the second, by part and by line.
    Given a module, a dataset and a loss, as `train` is, it profiles those first.
    """
    if profiles and isinstance(profiles[0], nn.Module):
        return ProfilerPanel((profile(*profiles[:3], **settings),))
    if settings:
        raise Error(f"These profiles are already measured. Pass {next(iter(settings))} to gpt2nb.profile.")
    if not profiles or not all(isinstance(each, Profile) for each in profiles):
        raise Error("profiler needs one or more profiles, such as profiler(gpt2nb.profile('distilgpt2')).")
    return ProfilerPanel(profiles)


class ProfilerPanel(Panel):
    label = "profiler"

    def __init__(self, profiles: tuple[Profile, ...]) -> None:
        self.view = ipywidgets.ToggleButtons(options=["Timeline", "Blocks", "Lines"])
        top = max(each.peak for each in profiles)
        block_top = max((sum(parts.values()) for each in profiles for parts in each.blocks.values()), default=0)
        self.columns = [_ProfileColumn(each, self.view, top, block_top) for each in profiles]
        self.changes = ipywidgets.HTML(_changes(*profiles) if len(profiles) == 2 else "")
        super().__init__([self.changes, self.view, wrapping_row(*self.columns)])


class _ProfileColumn(ipywidgets.VBox):
    """One profile's chart, a slider that picks a moment, and the largest tensors at that moment."""

    def __init__(self, profile: Profile, view: ipywidgets.ToggleButtons, top: int, block_top: int) -> None:
        self._profile = profile
        self._view = view
        self._moments = [profile.seconds * stop / _SLIDER_STOPS for stop in range(_SLIDER_STOPS + 1)]
        peak_stop = round(_SLIDER_STOPS * profile.peak_time / (profile.seconds or 1))
        self._moments[peak_stop] = profile.peak_time  # so that the slider can stop exactly on the peak

        heading = ipywidgets.HTML(f"<b>{html_text(profile.title)}</b>: peak {size(profile.peak)}")
        self.chart = ipywidgets.HTML()
        self.slider = ipywidgets.IntSlider(peak_stop, max=_SLIDER_STOPS, readout=False)
        self.slider.layout = ipywidgets.Layout(width="auto", max_width="428px", margin="0 12px 0 50px")
        self.tensors = ipywidgets.HTML()
        self.advice = ipywidgets.HTML(f'<div style="line-height:1.5">{profile.advice_html()}</div>')
        super().__init__([heading, self.chart, self.slider, self.tensors, self.advice], layout=column(400))
        if not profile.timeline:  # as on XLA
            heading.value = profile._repr_html_()
            self.children = [heading]
            return
        if profile.workers:
            heading.value += f" here, and {', '.join(map(size, profile.workers))} in the workers"
        self._timeline = timeline_chart(profile, top)
        self._blocks = blocks_chart(profile, block_top)
        self.slider.observe(self._redraw, "value")
        view.observe(self._redraw, "value")
        self._redraw()

    def _redraw(self, _change: object = None) -> None:
        self.slider.disabled = self._view.value != "Timeline"
        self.slider.layout.display = "none" if self._view.value == "Lines" else None
        if self._view.value == "Lines":
            self.chart.value = self._profile.lines_html()
            self.tensors.value = ""
            return
        by_block = self._view.value == "Blocks"
        now = self._profile.peak_time if by_block else self._moments[self.slider.value]
        self._timeline.cursor = now
        self.chart.value = svg(self._blocks if by_block else self._timeline, 490, 250)
        self.tensors.value = _largest_tensors(self._profile, now)


def _changes(before: Profile, after: Profile) -> str:
    """Return HTML of what each part and each line held at the two peaks, where that differs."""
    least = max(1, _LEAST_CHANGE * max(before.peak, after.peak))
    rows = [[Cell(title, f"{FIGURE};opacity:.7") for title in ("first", "second", "change", "")]]
    rows.append(_change_row("<b>the peak</b>", before.peak, after.peak))
    for part, first, second in _differences(before.parts, after.parts, least):
        rows.append(_change_row(f'<span style="color:{COLOURS[part]}">■</span> {part}', first, second))
    for text, first, second in _differences(_by_text(before), _by_text(after), least)[:_MOST_CHANGED_LINES]:
        code = f'<span style="font-family:monospace">{html_text(shortened(text, _LONGEST_TEXT))}</span>'
        rows.append(_change_row(code, first, second))
    table = html_table(rows, "font-size:.92em")
    return f'<div style="line-height:1.5;margin-bottom:8px"><b>What changed</b>, each at its own peak{table}</div>'


def _by_text(profile: Profile) -> Counter[str]:
    """Return the bytes of each line by its text, since an edited cell has other numbers."""
    counts: Counter[str] = Counter()
    for line in profile.lines:
        counts[line.text.strip() or line.place] += line.bytes
    counts[EARLIER] = profile.peak - counts.total()
    return counts


def _differences(before: Mapping[str, int], after: Mapping[str, int], least: float) -> list[tuple[str, int, int]]:
    """List each name whose bytes differ by at least so much, with both, the largest difference first."""
    rows = [(name, before.get(name, 0), after.get(name, 0)) for name in {**before, **after}]
    rows = [(name, first, second) for name, first, second in rows if abs(second - first) >= least]
    return sorted(rows, key=lambda row: -abs(row[2] - row[1]))


def _change_row(label: str, before: int, after: int) -> list[Cell]:
    change = f"{'−' if after < before else '+'}{size(abs(after - before))}"
    return [Cell(size(before), FIGURE), Cell(size(after), FIGURE), Cell(f"<b>{change}</b>", FIGURE), Cell(label, PROSE)]


def _largest_tensors(profile: Profile, now: float) -> str:
    """Return HTML of the phase, the live bytes and the largest tensors at a moment."""
    phase = profile.phase_at(now)
    alive = sum(each.bytes for each in profile.alive_at(now))
    moment = f"At {now:.3g} s, in {phase}: <b>{size(alive)}</b>"
    table = html_table(map(_row, profile.largest(now)), "font-size:.92em")
    return f'<div style="line-height:1.5">{moment}. The largest tensors:{table}</div>'


def _row(tensor: dict[str, Any]) -> list[Cell]:
    part = tensor["part"]
    shape = " × ".join(map(str, tensor["shape"]))
    name = tensor["name"].removeprefix("transformer.")
    if tensor["owner"] != part:
        name += f" ({part})"
    swatch = Cell("■", f"color:{COLOURS[part]};padding-right:4px", part)
    return [
        swatch,
        Cell(size(tensor["bytes"]), FIGURE),
        Cell(shape, "white-space:nowrap"),
        Cell(html_text(name), PROSE),
    ]

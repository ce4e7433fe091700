"""Where did it go? The timeline of one or several profiles."""

from bisect import bisect_right
from typing import Any

import ipywidgets
from torch import nn

from ..display import html_text
from ..errors import Error
from ..memory.measured import Profile
from ..memory.parts import COLOURS, fine_size
from ..memory.profiler import profile
from .charts import blocks_chart, timeline_chart
from .pieces import Panel, column, wrapping_row
from .svg import svg

_STOPS = 400


def profiler(*profiles: Any, **settings: Any) -> Panel:
    """Move through a step and see which tensors are alive. Several profiles stand side by side, to one scale.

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
        self.view = ipywidgets.ToggleButtons(options=["Timeline", "Blocks"])
        top = max(each.peak for each in profiles)
        block_top = max((sum(parts.values()) for each in profiles for parts in each.blocks.values()), default=0)
        self.columns = [_Column(each, self.view, top, block_top) for each in profiles]
        super().__init__([self.view, wrapping_row(*self.columns)])


class _Column(ipywidgets.VBox):
    def __init__(self, profile: Profile, view: ipywidgets.ToggleButtons, top: int, block_top: int) -> None:
        heading = ipywidgets.HTML(f"<b>{html_text(profile.title)}</b>: peak {fine_size(profile.peak)}")
        self.chart, self.tensors = ipywidgets.HTML(), ipywidgets.HTML()
        self._moments = [profile.seconds * index / _STOPS for index in range(_STOPS + 1)]
        self._moments[nearest := round(_STOPS * profile.peak_time / (profile.seconds or 1))] = profile.peak_time
        self.slider = ipywidgets.IntSlider(nearest, max=_STOPS, readout=False)
        self.slider.layout = ipywidgets.Layout(width="auto", max_width="430px", margin="0 6px 0 44px")
        super().__init__([heading, self.chart, self.slider, self.tensors], layout=column(400))
        if not profile.timeline:  # as on XLA
            heading.value = profile._repr_html_()
            self.children = [heading]
            return
        if profile.workers:
            heading.value += f" here, and {', '.join(map(fine_size, profile.workers))} in the workers"
        self._profile, self._view = profile, view
        self._timeline, self._blocks = timeline_chart(profile, top), blocks_chart(profile, block_top)
        self.slider.observe(self._redraw, "value")
        view.observe(self._redraw, "value")
        self._redraw()

    def _redraw(self, _change: object = None) -> None:
        profile, by_block = self._profile, self._view.value == "Blocks"
        now = self._timeline.cursor = profile.peak_time if by_block else self._moments[self.slider.value]
        self.slider.disabled = by_block
        self.chart.value = svg(self._blocks if by_block else self._timeline, 490, 250)
        phase = profile.timeline[max(0, bisect_right(profile.timeline, now, key=lambda p: p["seconds"]) - 1)]["phase"]
        alive = sum(each.bytes for each in profile.alive_at(now))
        rows = "".join(
            f'<tr><td title="{each["part"]}" style="color:{COLOURS[each["part"]]};padding-right:4px">■</td>'
            f'<td style="text-align:right;white-space:nowrap;padding-right:10px">{fine_size(each["bytes"])}</td>'
            f'<td style="white-space:nowrap;padding-right:10px">{" × ".join(map(str, each["shape"]))}</td>'
            f'<td style="overflow-wrap:anywhere">{html_text(_describe(each))}</td></tr>'
            for each in profile.largest(now)
        )
        self.tensors.value = (
            f'<div style="line-height:1.5">At {now:.3g} s, in {phase}: <b>{fine_size(alive)}</b>. The largest tensors:'
            f'<table style="font-size:.92em">{rows}</table></div>'
        )


def _describe(tensor: dict[str, Any]) -> str:
    name = str(tensor["name"]).removeprefix("transformer.")
    return name if tensor["owner"] == tensor["part"] else f"{name} ({tensor['part']})"

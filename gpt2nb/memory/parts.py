"""The parts that memory is counted in, and the one colour that each has everywhere."""

from collections.abc import Mapping

from ..display import KiB, MiB, html_text, size

COLOURS = {
    "weights": "#0072B2",
    "gradients": "#56B4E9",
    "optimizer": "#009E73",
    "activations": "#E69F00",
    "loss": "#CC79A7",
    "other": "#BBAA88",
    "runtime": "#999999",
}
"""The first five are from Okabe and Ito's palette, which suits the common kinds of colour blindness."""

STEP_PARTS = ("weights", "gradients", "optimizer", "activations", "loss")
"""Every tensor of a training step is one of these."""
TENSOR_PARTS = (*STEP_PARTS, "other")

_ROOM_AFTER_LONGEST_BAR = 1.02


def sizes_apart(first: int, second: int) -> tuple[str, str]:
    """Write two numbers of bytes, in a unit that is small enough to show that they differ."""
    texts = size(first), size(second)
    for name, unit in (("MiB", MiB), ("KiB", KiB), ("B", 1)):
        if first != second and texts[0] == texts[1]:
            texts = f"{first / unit:,.0f} {name}", f"{second / unit:,.0f} {name}"
    return texts


def bars(rows: Mapping[str, Mapping[str, int]], limit: int | None = None) -> str:
    """Return HTML of one stacked bar for each label, all to one scale, against a dashed limit."""
    totals = {label: sum(parts.values()) for label, parts in rows.items()}
    scale = max(*totals.values(), limit or 0, 1) * _ROOM_AFTER_LONGEST_BAR
    mark = ""
    if limit:
        place = f"position:absolute;top:0;bottom:0;left:{100 * limit / scale:.1f}%"
        mark = f'<div style="{place};border-left:2px dashed currentColor"></div>'
    html = ""
    for label, parts in rows.items():
        pieces = "".join(
            f'<div title="{part}: {size(count)}" '
            f'style="width:{100 * count / scale:.2f}%;background:{COLOURS[part]}"></div>'
            for part, count in parts.items()
        )
        html += (
            f"<div>{html_text(label)}{': ' if label else ''}<b>{size(totals[label])}</b></div>"
            f'<div style="position:relative;padding:3px 0"><div style="display:flex;height:18px;background:#8882">'
            f"{pieces}</div>{mark}</div>"
        )
    shown = {part: colour for part, colour in COLOURS.items() if any(part in parts for parts in rows.values())}
    ending = f'<span style="white-space:nowrap">╎ limit {size(limit)}</span>' if limit else ""
    return f'<div style="line-height:1.5;margin-bottom:6px">{html}{legend(shown, ending)}</div>'


def legend(colours: Mapping[str, str], ending: str = "") -> str:
    """Return HTML of each name after a square of its colour. `ending` is trusted HTML."""
    keys = "".join(
        f'<span style="white-space:nowrap;margin-right:10px"><span style="color:{colour}">■</span> {html_text(name)}'
        "</span> "
        for name, colour in colours.items()
    )
    return f'<div style="font-size:.9em;line-height:1.5">{keys}{ending}</div>'

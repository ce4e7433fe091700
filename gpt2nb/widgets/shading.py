"""Tokens and numbers as shaded HTML. Only the strength of one hue tells, and the text keeps the colour of the page."""

from collections.abc import Sequence
from html import escape

from torch import Tensor

from ..display import html_text
from .charts import FIRST

ROW_HEIGHT = 24
"""Of a bar, and of the button beside it, in pixels."""

_DARKEST_LOSS = 10.0
_LONGEST_LABEL = 14
_CELL = "padding:0 4px;border:0;line-height:20px;white-space:nowrap"
_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\t": "⇥"})


def label(piece: str) -> str:
    """A piece with its white space made visible. An empty one is the start of a character."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in piece.translate(_VISIBLE)) or "…"
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def surprise_text(pieces: Sequence[str], losses: dict[int, float]) -> str:
    """Each token is shaded and underlined by its loss, and gives the figure when pointed at."""
    spans = []
    for index, piece in enumerate(pieces):
        share = min(losses.get(index, 0) / _DARKEST_LOSS, 1)
        hint = f"loss {losses[index]:.2f}" if index in losses else "not predicted"
        style = f"{_shade(share)};border-bottom:{round(4 * share)}px solid;margin-right:1px"
        spans.append(f'<span title="{hint}" style="{style}">{html_text(piece or "…")}</span>')
    style = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.9;max-height:220px;overflow-y:auto"
    mean = f"mean loss {sum(losses.values()) / len(losses):.2f}" if losses else "The first token is not predicted."
    return f'<div style="{style}">{"".join(spans)}</div><div style="opacity:.7">{mean}</div>'


def bars(chances: Sequence[float]) -> str:
    rows = []
    for chance in chances:
        bar = f'<div style="height:14px;width:{80 * chance:.1f}%;background:{FIRST}"></div>'
        figure = "cut" if not chance else f"{chance:.1%}" if chance >= 0.001 else "&lt;0.1%"
        rows.append(f'<div style="display:flex;align-items:center;gap:6px;height:{ROW_HEIGHT}px">{bar}{figure}</div>')
    rest = f"all others: {max(0.0, 1 - sum(chances)):.1%}"
    return f'{"".join(rows)}<div style="opacity:.7">{rest}</div>'


def attention_grid(pieces: Sequence[str], weights: Tensor) -> str:
    """`weights` (queries, keys) are those of the last of `pieces`. Keys before the first query share a column."""
    count, seen = weights.shape
    names = [label(piece) for piece in pieces[-count:]]
    columns, rows = names, weights[:, -count:].tolist()
    if seen > count:
        columns = ["(earlier)", *names]
        rows = [[earlier, *row] for earlier, row in zip(weights[:, :-count].sum(1).tolist(), rows)]
    heading = [
        _cell(f'<span style="writing-mode:vertical-rl">{html_text(name)}</span>', "padding:2px 0") for name in columns
    ]
    lines = [[_cell(""), *heading]]
    for name, row in zip(names, rows):
        figures = [f"{100 * weight:.0f}" if weight >= 0.05 else "" for weight in row]
        cells = [_cell(text, f"{_shade(weight)};padding:0;min-width:20px") for text, weight in zip(figures, row)]
        lines.append([_cell(html_text(name), "text-align:right"), *cells])
    return _table(lines, "attention")


def guess_table(pieces: Sequence[str], guesses: Sequence[Sequence[tuple[str, float]]]) -> str:
    lines = [[_cell("after"), *(_cell(f"<b>{html_text(label(each))}</b>") for each in pieces[-len(guesses[0]) :])]]
    for layer, row in enumerate(guesses):
        cells = [_cell(html_text(label(piece)), _shade(chance), f"{chance:.1%}") for piece, chance in row]
        lines.append([_cell(f"layer {layer}", "opacity:.7"), *cells])
    return _table(lines, "best guesses")


def _shade(share: float) -> str:
    return f"background:{FIRST}{round(190 * share):02x}"


def _cell(html: str, style: str = "", hint: str = "") -> str:
    return f'<td title="{escape(hint)}" style="{_CELL};text-align:center;vertical-align:bottom;{style}">{html}</td>'


def _table(lines: Sequence[Sequence[str]], name: str) -> str:
    rows = "".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    style = "border-collapse:collapse;font-size:12px;color:inherit"
    return f'<div style="overflow-x:auto"><table aria-label="{name}" style="{style}">{rows}</table></div>'

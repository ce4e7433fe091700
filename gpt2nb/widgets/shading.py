"""Tokens and numbers as shaded HTML. Shades are strengths of one hue, and text keeps the page's colour."""

from collections.abc import Sequence

from torch import Tensor

from ..display import Cell, counted, html_table, html_text, shortened
from .charts import FIRST
from .pieces import scrolled_to_end

ROW_HEIGHT = 24
"""The height of a bar, and of the button beside it, in pixels."""

_DARKEST_LOSS = 10.0
_DARKEST_ALPHA = 190  # of 255, so that text on it stays legible
_THICKEST_UNDERLINE = 4  # pixels
_LONGEST_BAR = 0.8  # of its row, which leaves room for the figure
_LEAST_WRITTEN_WEIGHT = 0.05
_LONGEST_LABEL = 14
_CELL = "padding:0 4px;line-height:20px;white-space:nowrap;text-align:center;vertical-align:bottom"
_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\t": "⇥"})


def label(piece: str) -> str:
    """Make a token's text visible and short. An empty piece is the start of a character."""
    visible = "".join(each if each.isprintable() else repr(each)[1:-1] for each in piece.translate(_VISIBLE))
    return shortened(visible or "…", _LONGEST_LABEL)


def surprise_text(pieces: Sequence[str], losses: dict[int, float]) -> str:
    """Shade and underline each token by its loss, which it also gives as a tooltip.

    The tokens that share a character are shown as one, with the sum of their losses.
    """
    spans = []
    first = 0  # of the tokens that the next span stands for
    for index, piece in enumerate(pieces):
        if not piece and index < len(pieces) - 1:
            continue
        own = [losses[each] for each in range(first, index + 1) if each in losses]
        share = min(sum(own) / _DARKEST_LOSS, 1)
        hint = f"loss {sum(own):.2f}" if own else "not predicted"
        if index > first:
            hint += f", in {index + 1 - first} tokens"
        style = f"{_shade(share)};border-bottom:{round(_THICKEST_UNDERLINE * share)}px solid;margin-right:1px"
        spans.append(f'<span title="{hint}" style="{style}">{html_text(piece or "…")}</span>')
        first = index + 1
    return scrolled_to_end("".join(spans), "line-height:1.9;max-height:220px") + caption(_mean_losses(pieces, losses))


def _mean_losses(pieces: Sequence[str], losses: dict[int, float]) -> str:
    """Give the mean by the character too, since only that compares models with different tokenizers."""
    if not losses:
        return "The first token is not predicted."
    total = sum(losses.values())
    characters = max(1, sum(len(pieces[index]) for index in losses))
    return (
        f"{counted(len(pieces), 'token')}: mean loss {total / len(losses):.2f}, or {total / characters:.2f} a character"
    )


def caption(text: str) -> str:
    return f'<div style="opacity:.7;line-height:1.4">{html_text(text)}</div>'


def _which_tokens(shown: int, pieces: Sequence[str]) -> str:
    """Say so if a table has only the last tokens, or tokens that are parts of a character."""
    last = f"The last {shown} of {len(pieces):,} tokens. " if shown < len(pieces) else ""
    parts = "" if all(pieces[-shown:]) else "… is a part of the character that follows."
    return caption(last + parts)


def bars(probabilities: Sequence[float]) -> str:
    """Draw a bar for each probability, and say how much is left for all other tokens."""
    rows = ""
    for probability in probabilities:
        bar = f'<div style="height:14px;width:{_LONGEST_BAR * probability:.1%};background:{FIRST}"></div>'
        style = f"display:flex;align-items:center;gap:6px;height:{ROW_HEIGHT}px"
        rows += f'<div style="{style}">{bar}{_percentage(probability)}</div>'
    rest = max(0.0, 1 - sum(probabilities))
    return f'{rows}<div style="opacity:.7">all others: {rest:.1%}</div>'


def _percentage(probability: float) -> str:
    if probability == 0:
        return "cut"
    return f"{probability:.1%}" if probability >= 0.001 else "&lt;0.1%"


def attention_grid(pieces: Sequence[str], weights: Tensor) -> str:
    """Draw one head's `weights` (queries, keys) for the last pieces. Keys before the first query share a column."""
    queries, keys = weights.shape
    names = [label(piece) for piece in pieces[-queries:]]
    columns = names
    rows = weights[:, -queries:].tolist()
    if keys > queries:
        columns = ["(earlier)", *names]
        earlier = weights[:, :-queries].sum(1).tolist()
        rows = [[first, *row] for first, row in zip(earlier, rows)]
    upright = "writing-mode:vertical-rl"
    heading = [_cell(f'<span style="{upright}">{html_text(name)}</span>', "padding:2px 0") for name in columns]
    lines = [[_cell(""), *heading]]
    for name, row in zip(names, rows):
        figures = [f"{100 * weight:.0f}" if weight >= _LEAST_WRITTEN_WEIGHT else "" for weight in row]
        cells = [_cell(text, f"{_shade(weight)};padding:0;min-width:20px") for text, weight in zip(figures, row)]
        lines.append([_cell(html_text(name), "text-align:right"), *cells])
    return html_table(lines, "font-size:12px", "attention") + _which_tokens(queries, pieces)


def guess_table(pieces: Sequence[str], guesses: Sequence[Sequence[tuple[str, float]]]) -> str:
    """Draw each layer's likeliest next token after each of the last pieces, shaded by its probability."""
    last_pieces = pieces[-len(guesses[0]) :]
    heading = [_cell(f"<b>{html_text(label(piece))}</b>") for piece in last_pieces]
    lines = [[_cell("after"), *heading]]
    for layer, row in enumerate(guesses):
        cells = [_cell(html_text(label(piece)), _shade(share), f"{share:.1%}") for piece, share in row]
        lines.append([_cell(f"layer {layer}", "opacity:.7"), *cells])
    return html_table(lines, "font-size:12px", "best guesses") + _which_tokens(len(last_pieces), pieces)


def _shade(share: float) -> str:
    return f"background:{FIRST}{round(_DARKEST_ALPHA * share):02x}"


def _cell(html: str, style: str = "", hint: str = "") -> Cell:
    return Cell(html, f"{_CELL};{style}", hint)

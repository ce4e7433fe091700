"""How sizes, durations and small summaries read, as plain text and as HTML."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TextIO

KiB = 2**10
MiB = 2**20
GiB = 2**30


def size(count: float) -> str:
    """Write a number of bytes in binary units, such as "1.85 GiB"."""
    if abs(count) >= GiB:
        return f"{count / GiB:.2f} GiB"
    if abs(count) >= MiB:
        return f"{count / MiB:.0f} MiB"
    if abs(count) >= KiB:
        return f"{count / KiB:.0f} KiB"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    """Write a span of time, such as "3 min 20 s"."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def counted(count: int, noun: str) -> str:
    """Write a number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """Cut a text to at most `most` characters, of which the last is then an ellipsis."""
    return text if len(text) <= most else text[: most - 1] + "…"


def html_text(text: str) -> str:
    """Return HTML that shows the text as typed.

    MathJax takes a pair of dollar signs or backslashes in one element for a formula, so each gets its own element.
    """
    return escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def note_html(text: str, colour: str = "#56B4E9") -> str:
    """Return HTML of a remark, beside a coloured rule."""
    style = (
        f"white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.45;max-width:760px;border-left:4px solid {colour}"
    )
    return f'<div role="note" style="{style};padding:4px 10px;margin:2px 0">{html_text(text)}</div>'


def stream_for_bars() -> TextIO:
    """Return where a progress bar goes. A notebook shows standard error in red, also that of its workers."""
    return sys.stdout if "JPY_PARENT_PID" in os.environ else sys.stderr


@dataclass(frozen=True)
class Card:
    """A title, labelled values and notes. It takes its colours from the page, so it suits any theme."""

    title: str
    rows: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        width = max((len(label) for label, _ in self.rows), default=0)
        indent = "\n" + " " * (width + 4)
        rows = [f"  {label:<{width}}  {indent.join(value.splitlines())}" for label, value in self.rows]
        return "\n".join([self.title, *rows, *(f"  {note}" for note in self.notes)])

    def table(self) -> str:
        """Return the rows as an HTML table, which keeps its shape where a notebook's styles are stripped."""
        cell = "padding:0 16px 0 0;border:0;text-align:left;vertical-align:top;line-height:1.5"
        rows = "".join(
            f'<tr style="background:none"><td style="{cell};opacity:.7;white-space:nowrap">{html_text(label)}</td>'
            f'<td style="{cell};white-space:pre-wrap;overflow-wrap:anywhere">{html_text(value)}</td></tr>'
            for label, value in self.rows
        )
        return f'<table style="margin:0;border:0;font-size:inherit;color:inherit;table-layout:auto">{rows}</table>'

    def html(self, picture: str = "", after: str = "") -> str:
        """Return the card as HTML. `picture` and `after` are trusted HTML, and go under the title and at the end."""
        notes = [f'<div style="white-space:pre-wrap">{html_text(note)}</div>' for note in self.notes] + [after]
        ending = "".join(f'<div style="margin-top:6px">{each}</div>' for each in notes if each)
        return (
            '<div style="display:inline-block;box-sizing:border-box;max-width:760px;padding:10px 14px;'
            'line-height:1.5;border:1px solid #8886;border-radius:8px">'
            f'<div style="margin-bottom:4px"><b>{html_text(self.title)}</b></div>{picture}{self.table()}{ending}</div>'
        )


class Shown:
    """Gives a class that has `_card` its `repr` and its look in a notebook."""

    def _card(self) -> Card:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()

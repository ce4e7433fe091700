"""How sizes, durations and small summaries read, as plain text and as HTML."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from html import escape
from typing import Any, NamedTuple, TextIO

KiB = 2**10
MiB = 2**20
GiB = 2**30

_MOST_DIGITS = 6
QUIET_SECONDS = 1.5
"""The longest wait that goes without a sign of progress."""

notes_of_this_cell: set[str] = set()
"""The lines of the notices that a notebook's running cell has shown. A card below them does not repeat them."""

# Styles of a table's cells
PROSE = "white-space:pre-wrap;overflow-wrap:anywhere"
FIGURE = "text-align:right;white-space:nowrap"


def size(count: float) -> str:
    """Write a number of bytes in binary units, to three digits or more, such as "1.85 GiB" or "16.5 MiB"."""
    if abs(count) >= GiB:
        return f"{count / GiB:.2f} GiB"
    for name, unit in (("MiB", MiB), ("KiB", KiB)):
        if abs(count) >= 100 * unit:
            return f"{count / unit:.0f} {name}"
        if abs(count) >= unit:
            return f"{count / unit:.3g} {name}"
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


def percent(share: float) -> str:
    """Write a share as a percentage, with as many digits as keep it from looking like all or none."""
    digits = 0
    while 0 < share < 1 and round(100 * share, digits) in (0, 100) and digits < _MOST_DIGITS:
        digits += 1
    return f"{share:.{digits}%}"


def shortened(text: str, most: int = 60) -> str:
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


class Cell(NamedTuple):
    """A table's cell: trusted HTML, its style, a tooltip, and "th" as the tag of a heading."""

    html: str
    style: str = ""
    hint: str = ""
    tag: str = "td"


def html_table(rows: Iterable[Iterable[Cell]], style: str = "", label: str = "") -> str:
    """Return an HTML table that keeps its shape in any notebook, and scrolls if it is too wide."""
    usual = "padding:0 12px 0 0;border:0;text-align:left;vertical-align:top;line-height:1.5"
    body = ""
    for row in rows:
        cells = [f'<{tag} title="{escape(hint)}" style="{usual};{own}">{html}</{tag}>' for html, own, hint, tag in row]
        body += f'<tr style="background:none">{"".join(cells)}</tr>'
    style = f"margin:0;border:0;border-collapse:collapse;font-size:inherit;color:inherit;table-layout:auto;{style}"
    return f'<div style="overflow-x:auto"><table aria-label="{label}" style="{style}">{body}</table></div>'


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))


@contextmanager
def waiting(label: str, shown: bool = True, total: int | None = None) -> Iterator[Callable[[], object]]:
    """Show `label` with a running clock, if this block takes a while. Yield what counts one of a `total` as done."""
    from tqdm import tqdm

    layout = "{desc}: {elapsed}" if total is None else None
    pace: dict[str, Any] = {"delay": QUIET_SECONDS, "mininterval": 1, "miniters": 0, "smoothing": 0}
    done = threading.Event()
    with tqdm(desc=label, total=total, bar_format=layout, leave=False, file=stream_for_bars(), **pace) as clock:

        def tick() -> None:
            while shown and not done.wait(0.5):
                clock.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield clock.update
        finally:
            done.set()
            ticker.join()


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
        """Return the rows as an HTML table."""
        faint = "opacity:.7;white-space:nowrap"
        return html_table([Cell(html_text(label), faint), Cell(html_text(value), PROSE)] for label, value in self.rows)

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

    def _card_to_show(self) -> Card:
        card = self._card()
        return replace(card, notes=[note for note in card.notes if note not in notes_of_this_cell])

    def __repr__(self) -> str:
        return self._card_to_show().text()

    def _repr_html_(self) -> str:
        return self._card_to_show().html()

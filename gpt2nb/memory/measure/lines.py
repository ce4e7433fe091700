"""Which line? Charging memory to the user's own lines, and showing them with a bar beside each."""

import linecache
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from ...display import FIGURE, PROSE, Cell, html_table, html_text, shortened, size
from ...errors import is_the_users
from ..parts import COLOURS
from .allocations import Allocation, Place

EARLIER = "(tensors from before this code ran)"

_LONGEST_CELL = 60  # lines. Of a longer one, only those that hold memory are shown.
_MOST_OTHER_LINES = 8
_LONGEST_TEXT = 200  # characters
_LEAST_SHARE = 0.001  # of the longest bar, for a line to be given a figure


@dataclass(frozen=True)
class Line:
    """A line of the user's code, and the bytes that it had made and that were alive at the peak."""

    text: str
    place: str
    """Such as "cell 3, line 2" or "train.py, line 40"."""
    source: Place = field(repr=False)
    bytes: int = 0
    parts: dict[str, int] = field(default_factory=dict, repr=False)

    @classmethod
    def at(cls, source: Place, parts: dict[str, int] | None = None) -> "Line":
        parts = parts or {}
        text = linecache.getline(*source).rstrip()
        return cls(text, f"{_name_of(source.filename)}, line {source.number}", source, sum(parts.values()), parts)


def ipython() -> Any:
    """Return the notebook's shell, or None outside one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def running_frame(thread: int | None = None) -> FrameType | None:
    """Return the innermost frame of a thread. For this thread, the default, it is that of our caller's caller."""
    is_this_thread = thread in (None, threading.get_ident())
    return sys._getframe(2) if is_this_thread else sys._current_frames().get(thread or 0)


def users_frame(thread: int | None = None) -> FrameType | None:
    """Return the innermost frame of the user's own code."""
    frame = running_frame(thread)
    while frame and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def current_place(thread: int | None = None) -> Place | None:
    """Return the innermost of the user's lines that a thread is running, by default this thread."""
    frame = users_frame(thread)
    return Place(frame.f_code.co_filename, frame.f_lineno or 0) if frame else None


def place_of_error(error: BaseException) -> Place | None:
    """Return the innermost of the user's lines in an exception's traceback."""
    places = [Place(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((each for each in reversed(places) if is_the_users(each.filename)), None)


def lines_of(alive: Iterable[Allocation], seconds: float) -> list[Line]:
    """Add up the tensors that are alive at a time by the lines that made them, largest first."""
    parts: dict[Place, Counter[str]] = defaultdict(Counter)
    for allocation in alive:
        if allocation.born and allocation.place and allocation.bytes:
            parts[allocation.place][allocation.part_at(seconds)] += allocation.bytes
    lines = [Line.at(place, dict(counts)) for place, counts in parts.items()]
    return sorted(lines, key=lambda line: -line.bytes)


def cell_listing(start: Place | None, lines: Sequence[Line]) -> list[Line]:
    """List every line of the cell that was measured, or none if that was a file or is long."""
    if start is None or _cell_number(start.filename) is None:
        return []
    count = len(linecache.getlines(start.filename))
    if count > _LONGEST_CELL:
        return []
    known = {line.source: line for line in lines}
    places = [Place(start.filename, number) for number in range(1, count + 1)]
    return [known.get(place) or Line.at(place) for place in places]


def _cell_number(filename: str) -> int | None:
    """Return the number of the latest cell that has this file's source, as typed or as IPython rewrote it."""
    shell = ipython()
    words = "".join(linecache.getlines(filename)).split()
    if not shell or not words:
        return None
    history = shell.history_manager
    for number, forms in reversed(list(enumerate(zip(history.input_hist_raw, history.input_hist_parsed)))):
        if any(source.split() == words for source in forms):
            return number
    return None


def _name_of(filename: str) -> str:
    number = _cell_number(filename)
    return Path(filename).name if number is None else f"cell {number}"


def listing_html(cell: Sequence[Line], lines: Sequence[Line], earlier: int, failed_at: Line | None, moment: str) -> str:
    """Return HTML of the cell's source, then of the largest lines elsewhere, each with a bar of its parts.

    `earlier` is the bytes of the tensors that were there before the code ran, and `moment` says when the peak was.
    """
    if not lines:
        return ""
    longest = max(lines[0].bytes, earlier)
    in_cell = {line.source for line in cell}
    elsewhere = [line for line in lines if line.source not in in_cell and line.bytes >= _LEAST_SHARE * longest]
    rows = []
    for line in [*cell, *elsewhere[:_MOST_OTHER_LINES]]:
        label = str(line.source.number) if line.source in in_cell else line.place
        text = line.text if line.source in in_cell else line.text.strip()
        failed = failed_at is not None and failed_at.source == line.source
        rows.append(_row(line.parts, longest, label, text, failed))
    if earlier >= _LEAST_SHARE * longest:
        rows.append(_row({"runtime": earlier}, longest, "", EARLIER, failed=False))
    heading = f"<div><b>What each line held at the peak</b>, {html_text(moment)}</div>"
    return heading + html_table(rows, "font-size:.92em")


def _row(parts: dict[str, int], longest: int, label: str, text: str, failed: bool) -> list[Cell]:
    total = sum(parts.values())
    figure = size(total) if total >= _LEAST_SHARE * longest else ""
    bar = "".join(
        f'<div title="{part}" style="width:{100 * parts[part] / longest:.1f}%;background:{colour}"></div>'
        for part, colour in COLOURS.items()
        if part in parts
    )
    mark = '<b style="color:#D55E00;font-family:sans-serif;white-space:nowrap"> ◀ stopped here</b>' if failed else ""
    return [
        Cell(figure, FIGURE),
        Cell(f'<div style="display:flex;width:80px;height:12px;margin-top:3px">{bar}</div>'),
        Cell(html_text(label), f"{FIGURE};opacity:.6"),
        Cell(html_text(shortened(text, _LONGEST_TEXT)) + mark, f"{PROSE};font-family:monospace"),
    ]

"""What a reader guessed, skipped or changed, gathered so that each kind of thing is said once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..display import counted
from ..errors import notice


@dataclass
class _Tally:
    detail: str
    count: int = 0
    places: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Notes:
    """Remarks about `place`, the file or object being read. The views that `at` gives share one record."""

    place: str = "the data"
    _tallies: dict[tuple[str, str], _Tally] = field(default_factory=dict)

    def at(self, place: str) -> "Notes":
        return replace(self, place=place)

    def add(self, message: str, noun: str = "", count: int = 1, detail: str = "") -> None:
        """With a `noun`, the `{}` in `message` becomes the total. Only the first `detail` is kept."""
        if count:
            tally = self._tallies.get((message, noun)) or self._tallies.setdefault((message, noun), _Tally(detail))
            tally.count += count
            tally.places[self.place] = None

    def lines(self) -> list[str]:
        lines = []
        for (message, noun), tally in self._tallies.items():
            first, *others = tally.places
            place = f"{first} and {counted(len(others), 'other file')}" if others else first
            sentence = message.format(counted(tally.count, noun)) if noun else message
            lines.append(f"{place}: {sentence}{tally.detail}.")
        return lines


def announce(lines: Sequence[str]) -> None:
    """Warn once, from the line that called the reader."""
    if lines:
        notice("\n".join(lines))


def excerpt(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def listed(names: Iterable[object], most: int = 20) -> str:
    shown = [repr(excerpt(str(name))) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")

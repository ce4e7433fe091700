"""What a reader tells: each kind of guess, skip or change once, and examples as the model will see them."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from ..display import Card, Shown, counted, shortened
from ..errors import notice

_MARKER = re.compile(rb"<\|[\w-]{1,30}\|>|</?(?:s|(?i:bos|eos|sos|sep|pad|start|end))>|\[/?(?:BOS|EOS|SEP|PAD|INST)\]")
_MOST_FIELDS = 100  # to name. Objects whose keys are ids have no end of them
_OPEN, _CLOSE = "\ud800", "\ud801"  # halves of surrogate pairs, which no text that was read holds
# In HTML, markers are faint, and each turn gets a line of its own where the format gives it none.
_SHOWN_MARKER = re.compile(r"&lt;\|\w+\|&gt;")
_END_OF_A_TURN = re.compile(rf"(?<!>)(&lt;\|endoftext\|&gt;{_CLOSE}?)(?![<{_CLOSE}])")


@dataclass
class _Tally:
    detail: str
    count: int = 0
    places: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Notes:
    """Remarks about `place`, the file or object being read. The views that `at` gives share one record."""

    place: str = "the data"
    left_out: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each field that is not trained on, with where it was first met and any remedy, in which `{}` stands for it."""
    _tallies: dict[tuple[str, str], _Tally] = field(default_factory=dict)

    def at(self, place: str) -> "Notes":
        return replace(self, place=place)

    def add(self, message: str, noun: str = "", count: int = 1, detail: str = "") -> None:
        """Count a remark. With a `noun`, its `{}` becomes the total. Only the first `detail` is kept."""
        if count:
            if (message, noun) not in self._tallies:
                self._tallies[message, noun] = _Tally(detail)
            tally = self._tallies[message, noun]
            tally.count += count
            tally.places[self.place] = None

    def lines(self) -> list[str]:
        lines = []
        for (message, noun), tally in self._tallies.items():
            first, *others = tally.places
            place = f"{first} and {counted(len(others), 'other file')}" if others else first
            sentence = message.format(counted(tally.count, noun)) if noun else message
            lines.append(f"{place}: {sentence}{tally.detail}.")
        for place, remedy in dict.fromkeys(self.left_out.values()):
            names = [name for name, origin in self.left_out.items() if origin == (place, remedy)]
            advice = " " + remedy.replace("{}", "{" + names[0] + "}") + "." if remedy else ""
            lines.append(f"{place}: left out {listed(names, _MOST_FIELDS)}.{advice}")
        return lines


class Preview(Shown, Card):
    """A card whose values may have parts that `learned` marked."""

    def _card(self) -> Card:
        return self

    def text(self) -> str:
        return super().text().replace(_OPEN, "[[").replace(_CLOSE, "]]")

    def table(self) -> str:
        mark = '<mark style="background:#22c55e44;color:inherit;border-radius:2px">'
        html = _END_OF_A_TURN.sub(r"\1<br>", super().table())
        html = _SHOWN_MARKER.sub(r'<span style="opacity:.6;font-size:.85em">\g<0></span>', html)
        return html.replace(_OPEN, mark).replace(_CLOSE, "</mark>")


def learned(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


def example_rows(examples: Iterable[str]) -> list[tuple[str, str]]:
    return [*(("example", text) for text in examples), ("", f"The {learned('marked')} part is learned.")]


def unknown_markers(blocks: Iterable[bytes], known: Container[str], place: str) -> list[str]:
    """Return a note on markers such as <|startoftext|> in the first blocks that are not among the `known` tokens."""
    found = dict.fromkeys(marker.decode() for block in islice(blocks, 4) for marker in _MARKER.findall(block))
    if not (unknown := [marker for marker in found if marker not in known]):
        return []
    return [
        f"{place}: the tokenizer does not know {listed(unknown)}, and will cut each into several tokens. Remove them "
        "and pass separator= to mark where records end, or make each one token with the model's add_tokens."
    ]


def announce(lines: Sequence[str]) -> None:
    """Warn once, from the line that called the reader."""
    if lines:
        notice("\n".join(lines))


def listed(names: Iterable[object], most: int = 20) -> str:
    shown = [repr(shortened(str(name))) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")

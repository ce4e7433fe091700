"""How much of a sample stands verbatim in the training data."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ..display import counted, html_text, shortened
from ..errors import Error
from .read.decoding import END

MIN_WORDS = 8

# Chinese and Japanese have no spaces, so each of their characters is a word. In UTF-8 those start with E3 to E9.
_WORD = re.compile(r"[\u3000-\u9fff]|[^ \t-\r\u3000-\u9fff]+")
_BITS = 18
_STEP = 2**16  # bytes at a time: few enough for the arrays to stay in the CPU's cache

Phrase = tuple[bytes, ...]


@dataclass(frozen=True, repr=False)
class Copying:
    """`share` of the words of `text` are copied. `spans` says where, as (start, end) offsets into `text`."""

    text: str
    share: float
    spans: tuple[tuple[int, int], ...]

    def headline(self) -> str:
        if not self.spans:
            return "Nothing is copied from the training data"
        return f"{max(self.share, 0.01):.0%} is copied from the training data, in {counted(len(self.spans), 'span')}"

    def __repr__(self) -> str:
        spans = [f"  {shortened(self.text[start:end], 100)!r}" for start, end in self.spans]
        return "\n".join([self.headline(), *spans])

    def marked(self) -> str:
        """Return the text as HTML, with its spans highlighted."""
        # A translucent mark under the page's own text colour reads on light and dark themes alike.
        style = "background:#f59e0b55;color:inherit;border-radius:2px"
        html = ""
        done = 0
        for start, end in self.spans:
            html += f'{html_text(self.text[done:start])}<mark style="{style}">{html_text(self.text[start:end])}</mark>'
            done = end
        return html + html_text(self.text[done:])

    def _repr_html_(self) -> str:
        return (
            f'<div style="white-space:pre-wrap;overflow-wrap:anywhere">{self.marked()}</div>'
            f'<div style="opacity:.7;font-size:.9em">{self.headline()}</div>'
        )


def find_copies(text: str, blocks: Callable[[], Iterable[bytes]], min_words: int, titled: bool = False) -> Copying:
    """Compare `text` with a stream of documents, whose first lines may be titles. White space makes no difference."""
    if not isinstance(text, str):
        raise Error(f"copied takes one string, not {type(text).__name__}.")
    if not isinstance(min_words, int) or min_words < 1:
        raise Error(f"min_words must be a whole number from 1 up, not {min_words!r}.")
    places = list(_WORD.finditer(text))
    words = [place[0].encode("utf-8", "surrogatepass") for place in places]
    wanted: dict[Phrase, list[range]] = defaultdict(list)  # the words of the text that each phrase would account for
    for start in range(len(words) - min_words + 1):
        wanted[tuple(words[start : start + min_words])].append(range(start, start + min_words))
    for unit in _units(text, places, min_words):
        wanted[(END, *words[unit.start : unit.stop], END)].append(unit)
    found = set(_occurring(set(wanted), blocks()))
    if titled:
        found.update(_occurring({phrase for phrase in wanted if phrase[0] == END} - found, _without_titles(blocks())))
    copied = {index for phrase in found for run in wanted[phrase] for index in run}
    runs = [list(run) for hit, run in groupby(range(len(words)), copied.__contains__) if hit]
    spans = tuple((places[run[0]].start(), places[run[-1]].end()) for run in runs)
    return Copying(text, len(copied) / len(words) if words else 0.0, spans)


def _units(text: str, places: list[re.Match[str]], min_words: int) -> Iterator[range]:
    """Yield the words that could be a whole short record: those of one line, or of several in a row."""
    breaks = [index for index in range(1, len(places)) if "\n" in text[places[index - 1].end() : places[index].start()]]
    edges = [0, *breaks, len(places)]
    for index, start in enumerate(edges):
        yield from (range(start, end) for end in edges[index : index + min_words] if 0 < end - start < min_words)


def _without_titles(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the documents, each without its first line."""
    in_title = True
    for block in blocks:
        documents = block.split(END)
        bodies = [document.partition(b"\n")[2] for document in documents]
        yield END.join(bodies if in_title else documents[:1] + bodies[1:])
        in_title = (in_title or len(documents) > 1) and b"\n" not in documents[-1]


def _occurring(phrases: set[Phrase], blocks: Iterable[bytes]) -> Iterator[Phrase]:
    """Yield the phrases that occur. Sums of word hashes pick the few places at which to compare the words."""
    if not phrases:
        return
    lengths = {len(phrase) for phrase in phrases}
    longest_word = max(len(word) for phrase in phrases for word in phrase)
    keys = {phrase: _scan(b" ".join(phrase))[2][-1] >> (32 - _BITS) for phrase in phrases}
    sought = np.zeros(2**_BITS, np.int32)  # how many phrases not yet found have each key
    np.add.at(sought, list(keys.values()), 1)
    held = END
    for block in (each[start : start + _STEP] for each in blocks for start in range(0, len(each), _STEP)):
        data = held + block
        starts, ends, sums = _scan(data)
        whole = len(starts) - (len(starts) > 0 and ends[-1] == len(data) and not data.endswith(END))
        for length in (length for length in lengths if length <= whole):
            found = (sums[length : whole + 1] - sums[: whole + 1 - length]) >> (32 - _BITS)
            for first in np.flatnonzero(sought.take(found)).tolist():
                if sought[found[first]]:
                    at = slice(first, first + length)
                    phrase = tuple(data[start:end] for start, end in zip(starts[at].tolist(), ends[at].tolist()))
                    if phrase in keys:
                        sought[keys.pop(phrase)] -= 1
                        yield phrase
        if not keys:
            return
        # A phrase may go on in the next block. Of a word that is too long to match, its start is enough.
        tail = zip(starts[-max(lengths) :].tolist(), ends[-max(lengths) :].tolist())
        held = b" ".join(data[start : min(end, start + longest_word + 3)] for start, end in tail)
        held += b" " if whole == len(starts) else b""


def _scan(data: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where the words start and end, and the running sum of their hashes, from 0. `END` is a word."""
    byte = np.frombuffer(data, np.uint8)
    solid = np.zeros(len(byte) + 2, bool)
    solid[1:-1] = (byte != ord(" ")) & ((byte < ord("\t")) | (byte > ord("\r")))
    edge = solid[1:] != solid[:-1]  # edge[i] lies before byte i
    is_cjk = (byte >= 0xE3) & (byte <= 0xE9)
    for first, width in (byte == END[0], 1), (is_cjk, 3):  # each of these is a word by itself
        edge[:-1] |= first
        edge[width:] |= first[: max(len(edge) - width, 0)]
    starts, ends = np.flatnonzero(edge & solid[1:]), np.flatnonzero(edge & solid[:-1])
    hashes = (ends - starts).astype(np.uint32)
    for at in starts, (starts + ends) // 2, ends - 1:  # a word's length and three of its bytes make its hash
        hashes = (hashes + byte.take(at)) * np.uint32(0x9E3779B1)
        hashes ^= hashes >> 15
    sums = np.zeros(len(hashes) + 1, np.uint32)
    np.cumsum(hashes, out=sums[1:])
    return starts, ends, sums

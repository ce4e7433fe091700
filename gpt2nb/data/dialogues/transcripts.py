"""Dialogues as "Name: text" lines, typed by hand or exported from a chat with the date and time before each."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ...display import shortened
from ..notes import Notes
from ..read.columns import HEADER_NAMES, plain
from ..read.decoding import NotData
from ..turns import ROLES, Message, Reader, has_roles
from . import exports
from .app_lines import EDIT_MARK, PLACEHOLDER, POLL
from .times import HALF_DAY

FIRST_LINES = 500
"""So many lines tell what kind of text it is."""
_MOST_LINES_A_TURN = 20  # on average, in a transcript
_MOST_LINES_A_MESSAGE = 50  # on average, in an export
_DOUBLE_SPACED = 0.6  # of the turns follow a blank line

# "Ana: hi", "Dr. No : hi", "**User:** hi", "### Human: hi", "[9:15] Ana:hi"; but neither "https://..." nor "at 10:30".
_NAME = r"([^\W\d_][\w .'’#-]{0,29}?)"
_COLON = r"\s?[:：](?!//|(?<=\d:)\d)"
_LABEL = re.compile(rf"\s*(?:#+ |[-*] |\[\d[^]]{{0,30}}\] )?(?:\*\*)?{_NAME}(?:\*\*)?{_COLON}(?:\*\*(?=\s|$))?")
_RULE = re.compile(r"\s*(?:[-=*_#~]{3,}|<\|endoftext\|>|```\w*)\s*")

# "03/02/2024, 18:04 - Ana: hi", "[Feb 3, 2024 at 6:04 PM] Ana: hi", "18:04 3.2.24 <ana> hi"
_WORD = r"[^\W\d_]{1,10}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = rf"\d{{1,4}}[-./年] ?\d\d?[-./月] ?\d{{1,4}}[.日]?|(?:{_DAY}[ -]{_WORD}|{_WORD} {_DAY}),?[ -]\d{{2,4}}"
_CLOCK = rf"\d\d?[:.h]\d\d(?:[:.]\d\d(?:\.\d+)?)?{HALF_DAY}(?:Z|[+-]\d\d:?\d\d|UTC)?"
_STAMP = rf"(?:{_WORD},? )?(?:{_DATE})[,\sT]+(?:{_WORD} ?)?{_CLOCK}|{_CLOCK}[,\s]+(?:{_DATE})"
_SENDER = r'[^\s:："“]+(?:[^\S\t][^\s:："“]+){0,4}'  # five words at most, unlike a sentence about the chat
_STAMPED = re.compile(
    rf"\W{{0,4}}?(?P<time>{_STAMP})(?:(?: {_WORD}){{1,3}}(?= - ))?[])]?[-–—:|,\s]*"
    rf"(?:(?:<(?P<nick>[^<>\s]+)>|(?P<name>{_SENDER}) ?(?::(?=\s|$)|：|\t))(?P<text>.*))?"
)
_AROUND_A_NAME = " ~\u202a\u202c\u202f"
_LOG_LEVEL = re.compile(r"\W*(debug|info|notice|warn|error|critical|fatal)")


def from_lines(lines: Sequence[str], reader: Reader) -> Iterator[list[Message]]:
    """Yield conversations. A rule such as --- ends one, and so does a wider gap than usually lies between turns."""
    head = lines[:FIRST_LINES]
    is_export = bool(_senders(head)) and not has_roles(_speakers(head))
    starts = [at for at, line in enumerate(lines) if _STAMPED.match(line)] if is_export else list(_labels(lines))
    if not is_export and len(starts) < max(2, len(_spoken(lines)) / _MOST_LINES_A_TURN):
        raise NotData(
            f'{reader.notes.place} is not a transcript: too few of its lines start with a speaker, as in "Ana: Hello". '
            "For text that is no conversation, use read."
        )
    reader.formats["chat export" if is_export else "transcript"] = None
    read_turn = _exported_turn if is_export else _typed_turn
    usual_gap = _usual_gap(lines, starts)
    _skip(lines[: starts[0]], "no person wrote" if is_export else "no speaker says", reader.notes)
    messages = []
    for start, end in pairwise([*starts, len(lines)]):
        messages += read_turn(lines[start:end], reader)
        is_gap = _blank_lines_before(lines, end) > usual_gap and _LABEL.match(lines[start])
        if messages and (is_gap or end == len(lines) or any(map(_RULE.fullmatch, lines[start:end]))):
            yield from exports.conversations(messages, reader.notes, in_order=True)
            messages = []


def role_messages(text: str) -> list[dict[str, str]] | str:
    """Return the messages of a transcript between a user and a bot, or any other text as it is."""
    _, *parts = re.split(rf"(?im)^({'|'.join(ROLES)}):", text)
    messages = [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2])]
    return messages if has_roles([plain(role) for role in parts[::2]]) else text


def is_chat(lines: Sequence[str]) -> bool:
    """Return True for a chat that can be no play or interview: an export, a user and a bot, or just two voices."""
    if _senders(lines):
        return len(people_in_export(lines)) > 1
    speakers = Counter(plain(label[1]) for label in _labels(lines).values() if label.string[label.end() :].strip())
    if has_roles(speakers):
        return speakers.keys() <= ROLES and speakers.total() >= len(_spoken(lines)) / 2
    if len(speakers) != 2 or HEADER_NAMES & speakers.keys():  # "Title: ..." is nobody's turn
        return False
    return min(speakers.values()) >= 2 and speakers.total() == len(_spoken(lines))


def people_in_export(lines: Sequence[str]) -> list[str]:
    """Return who writes in a chat export. Any other text, a program's log too, has nobody."""
    senders = _senders(lines)
    return [] if any(map(_LOG_LEVEL.match, senders)) else list(senders.values())


def starts_turn(line: str) -> bool:
    return bool(_LABEL.match(line) or _STAMPED.match(line))


def _typed_turn(lines: Sequence[str], reader: Reader) -> list[Message]:
    """Read a line that starts with a name, and those that continue it up to any rule."""
    label = _LABEL.match(lines[0])
    assert label is not None
    end = next((at for at, line in enumerate(lines) if _RULE.fullmatch(line)), len(lines))
    _skip(lines[end:], "no speaker says", reader.notes)
    for line in filter(starts_turn, lines[1:end]):
        reader.notes.add("took {} with a colon as part of the turn before", "line", detail=f": {shortened(line)!r}")
    text = "\n".join([lines[0][label.end() :], *map(str.rstrip, lines[1:end])])
    return [Message(label[1], reader.text(text.strip()))]


def _exported_turn(lines: Sequence[str], reader: Reader) -> list[Message]:
    """Read a line that starts with a time, and those that continue it, without what the app wrote."""
    stamped = _STAMPED.match(lines[0])
    assert stamped is not None
    name = stamped["name"] or stamped["nick"]
    first = (stamped["text"] or "").strip()
    rest = [line.rstrip() for line in lines[1:] if not _RULE.fullmatch(line)]
    if not name or (first.isupper() and POLL.fullmatch("\n".join([first, *rest]))):
        _skip(lines, "no person wrote", reader.notes)
        return []
    if placeholder := PLACEHOLDER.fullmatch(EDIT_MARK.sub("", first).rstrip() or first):
        _skip(lines[:1], "no person wrote", reader.notes)
        first = ""
        if file := placeholder["file"]:  # its name may come again, in the place of a caption
            rest = [line for line in rest if line.strip() not in (file, file.rpartition(".")[0] or file)]
    text = EDIT_MARK.sub("", "\n".join([first, *rest]).strip()).rstrip("\u200e")
    message = Message(name.strip(_AROUND_A_NAME), reader.text(text), stamped["time"])
    return [message] if message.text else []


def _skip(lines: Sequence[str], reason: str, notes: Notes) -> None:
    for line in _spoken(lines):
        notes.add("skipped {} that " + reason, "line", detail=f", such as {shortened(line)!r}")


def _spoken(lines: Sequence[str]) -> list[str]:
    """Return the lines that are neither blank nor rules."""
    return [line for line in lines if line.strip() and not _RULE.fullmatch(line)]


def _senders(lines: Sequence[str]) -> dict[str, str]:
    """Return who speaks, by their plain names, if the messages of these lines start with a date and time."""
    stamped = [found for found in map(_STAMPED.match, lines) if found]
    names = [name.strip(_AROUND_A_NAME) for found in stamped if (name := found["name"] or found["nick"])]
    are_enough = len(names) >= max(2, len(stamped) / 3, len(lines) / _MOST_LINES_A_MESSAGE)
    start_early = any(map(_STAMPED.match, lines[:_MOST_LINES_A_TURN]))
    return {plain(name): name for name in names} if are_enough and start_early else {}


def _speakers(lines: Sequence[str]) -> Counter[str]:
    """Count how often each word or phrase opens a line, with a colon after it."""
    return Counter(plain(label[1]) for label in map(_LABEL.match, lines) if label)


def _labels(lines: Sequence[str]) -> dict[int, re.Match[str]]:
    """Find the lines that open a turn. "Here is your order: a latte" has a colon too, but no name before it."""
    counts = _speakers(lines)
    only_roles = has_roles(counts)

    def is_name(name: str) -> bool:
        if only_roles:
            return plain(name) in ROLES
        words = name.split()
        return len(words) == 1 or not words[-1].islower() or (len(words) == 2 and counts[plain(name)] > 1)

    return {at: label for at, label in enumerate(map(_LABEL.match, lines)) if label and is_name(label[1])}


def _usual_gap(lines: Sequence[str], starts: Sequence[int]) -> int:
    """Return how many blank lines lie between two turns of one dialogue."""
    gaps = [_blank_lines_before(lines, start) for start in starts[1:]]
    spaces = [gap for gap in gaps if gap]
    return min(spaces) if len(spaces) > _DOUBLE_SPACED * len(gaps) else 0


def _blank_lines_before(lines: Sequence[str], index: int) -> int:
    start = index
    while start and not lines[start - 1].strip():
        start -= 1
    return index - start

"""Dialogues as "Name: text" lines, typed by hand or exported from a chat with the date and time before each."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

from ..errors import Error
from .fields import HEADER_NAMES, plain
from .notes import excerpt
from .times import HALF_DAY
from .turns import BOTS, SYSTEMS, USERS, Dialogue, Said, TurnReader

# "Ana: hi", "Dr. No : hi", "**User:** hi", "### Human: hi", "[9:15] Ana:hi"; but neither "https://..." nor "at 10:30".
_NAME, _COLON = r"([^\W\d_][\w .'’#-]{0,29}?)", r"\s?[:：](?!//|(?<=\d:)\d)"
_LABEL = re.compile(rf"\s*(?:#+ |[-*] |\[\d[^]]{{0,30}}\] )?(?:\*\*)?{_NAME}(?:\*\*)?{_COLON}(?:\*\*(?=\s|$))?")
_RULE = re.compile(r"\s*(?:[-=*_#~]{3,}|<\|endoftext\|>|```\w*)\s*")

# "03/02/2024, 18:04 - Ana: hi", "[Feb 3, 2024 at 6:04 PM] Ana: hi", "18:04 3.2.24 <ana> hi"
_WORD = r"[^\W\d_]{1,10}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = rf"\d{{1,4}}[-./年] ?\d\d?[-./月] ?\d{{1,4}}[.日]?|(?:{_DAY}[ -]{_WORD}|{_WORD} {_DAY}),?[ -]\d{{2,4}}"
_CLOCK = rf"\d\d?[:.h]\d\d(?:[:.]\d\d(?:\.\d+)?)?{HALF_DAY}(?:Z|[+-]\d\d:?\d\d|UTC)?"
_STAMP = rf"(?:{_WORD},? )?(?:{_DATE})[,\sT]+(?:{_WORD} ?)?{_CLOCK}|{_CLOCK}[,\s]+(?:{_DATE})"
_STAMPED = re.compile(
    rf"\W{{0,4}}?(?P<time>{_STAMP})[])]?[-–—:|,\s]*"
    r'(?:(?:<(?P<nick>[^<>\s]+)>|(?P<name>(?:[^\s:"“]+[^\S\t]?){1,5}?)(?::(?=\s|$)|：|\t))(?P<text>.*))?'
)
# Some apps put U+200E before what they write themselves.
_PLACEHOLDER = re.compile(
    r"\u200e.*|<[^<>]+>|\w+ omitted|\S+ \(file attached\)|(This message was deleted|You deleted this message)\.?|null"
)
_LOG_LEVEL = re.compile(r"\W*(debug|info|notice|warn|error|critical|fatal)")


def from_lines(lines: Iterable[str], reader: TurnReader) -> Iterator[Dialogue]:
    lines = iter(lines)
    start = list(islice(lines, 500))
    if _exported(start) and not _has_roles({plain(label[1]) for label in _labels(start).values()}):
        reader.formats["chat export"] = None
        return reader.chat(_messages(chain(start, lines), reader), in_order=True)
    reader.formats["transcript"] = None
    return _transcript([*start, *lines], reader)


def _exported(lines: Sequence[str]) -> Counter[str]:
    """Who speaks how often, if the messages of these lines start with a date and time."""
    stamped = [found for found in map(_STAMPED.match, lines) if found]
    names = Counter(plain(name) for found in stamped if (name := found["name"] or found["nick"]))
    enough = names.total() >= max(2, len(stamped) / 3, len(lines) / 50) and any(map(_STAMPED.match, lines[:20]))
    return names if enough else Counter()


def _messages(lines: Iterable[str], reader: TurnReader) -> list[Said]:
    """A line without a date and time continues the message before."""
    said: list[Said] = []
    message: list[str] = []
    opening = None
    for line in chain(lines, [None]):
        found = _STAMPED.match(line or "")
        if opening and (found or line is None) and (text := reader.text("\n".join(message).strip())):
            said.append(Said((opening["name"] or opening["nick"]).strip(" ~\u202a\u202c\u202f"), text, opening["time"]))
        if found:
            opening, message = found if found["text"] is not None else None, []
        text = (found["text"] or "").strip() if found else line or ""
        if (found and (not opening or _PLACEHOLDER.fullmatch(text))) or (not opening and text.strip()):
            reader.notes.add("skipped {} that no person wrote", "line", detail=f", such as {excerpt(line or '')!r}")
        else:
            message.append(text.removesuffix("<This message was edited>").rstrip("\u200e "))
    return said


def _transcript(lines: Sequence[str], reader: TurnReader) -> Iterator[Dialogue]:
    """A rule such as --- ends a dialogue, and so does a wider gap than usually lies between two turns."""
    labels, notes = _labels(lines), reader.notes
    if len(labels) < max(2, sum(bool(line.strip()) for line in lines) / 20):
        raise Error(
            f'{notes.place} is not a transcript: too few of its lines start with a speaker, as in "Ana: Hello". '
            "For text that is no conversation, use read."
        )
    gaps = {index: _blank_lines_before(lines, index) for index in list(labels)[1:]}
    usual = min(gaps.values())
    if usual == 0 and sum(map(bool, gaps.values())) > 0.6 * len(gaps):  # double spacing, with a slip or two
        usual = min(filter(None, gaps.values()))
    dialogues: list[list[tuple[str, list[str]]]] = [[]]
    for index, line in enumerate(lines):
        if _RULE.fullmatch(line) or gaps.get(index, 0) > usual:
            dialogues.append([])
        if index in labels:
            dialogues[-1].append((labels[index][1], [line[labels[index].end() :]]))
        elif dialogues[-1]:
            dialogues[-1][-1][1].append(line.rstrip())
            if starts_turn(line):
                notes.add("took {} with a colon as part of the turn before", "line", detail=f": {excerpt(line)!r}")
        elif line.strip() and not _RULE.fullmatch(line):
            notes.add("skipped {} that no speaker says", "line", detail=f", such as {excerpt(line)!r}")
    for turns in filter(None, dialogues):
        yield from reader.dialogue([Said(speaker, reader.text("\n".join(text).strip())) for speaker, text in turns])


def is_chat(lines: Sequence[str]) -> bool:
    """Whether this can only be a chat, and no play or interview: an export, a user and a bot, or just two voices."""
    if names := _exported(lines):
        return len(names) > 1 and not any(map(_LOG_LEVEL.match, names))
    labels, filled = _labels(lines), sum(bool(line.strip()) and not _RULE.fullmatch(line) for line in lines)
    speakers = Counter(plain(label[1]) for label in labels.values() if label.string[label.end() :].strip())
    if _has_roles(speakers):
        return speakers.keys() <= USERS | BOTS | SYSTEMS and speakers.total() >= filled / 2
    fields = HEADER_NAMES & speakers.keys()  # "Title: ..." is nobody's turn
    return len(speakers) == 2 and min(speakers.values()) >= 2 and speakers.total() == filled and not fields


def starts_turn(line: str) -> bool:
    return bool(_LABEL.match(line) or _STAMPED.match(line))


def _labels(lines: Sequence[str]) -> dict[int, re.Match[str]]:
    """The lines that open a turn. "Here is your order: a latte" has a colon too, but no name before it."""
    found = {index: label for index, line in enumerate(lines) if (label := _LABEL.match(line))}
    counts = Counter(plain(label[1]) for label in found.values())
    with_roles = _has_roles(counts)

    def is_name(name: str) -> bool:
        if with_roles:
            return plain(name) in USERS | BOTS | SYSTEMS
        words = name.split()
        return len(words) == 1 or not words[-1].islower() or (len(words) == 2 and counts[plain(name)] > 1)

    return {index: label for index, label in found.items() if is_name(label[1])}


def _has_roles(names: Collection[str]) -> bool:
    return not USERS.isdisjoint(names) and not BOTS.isdisjoint(names)


def _blank_lines_before(lines: Sequence[str], index: int) -> int:
    start = index
    while start and not lines[start - 1].strip():
        start -= 1
    return index - start

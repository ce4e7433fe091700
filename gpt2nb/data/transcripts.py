"""Dialogues as "Name: text" lines, typed by hand or exported from a chat with the date and time before each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from .decoding import NotData
from .fields import HEADER_NAMES, plain
from .notes import excerpt
from .times import HALF_DAY
from .turns import ROLES, Dialogue, Message, TurnReader, has_roles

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
_SENDER = r'[^\s:："“]+(?:[^\S\t][^\s:："“]+){0,4}'  # five words at most, unlike a sentence about the chat
_STAMPED = re.compile(
    rf"\W{{0,4}}?(?P<time>{_STAMP})(?:(?: {_WORD}){{1,3}}(?= - ))?[])]?[-–—:|,\s]*"
    rf"(?:(?:<(?P<nick>[^<>\s]+)>|(?P<name>{_SENDER}) ?(?::(?=\s|$)|：|\t))(?P<text>.*))?"
)
# What an app writes in a person's name. Some put U+200E before it.
_ATTACHED = "file attached|Datei angehängt|archivo adjunto|fichier joint|arquivo anexado|file allegato"
_PLACEHOLDER = re.compile(
    rf"\u200e.*|.*\u200e<[^<>]+>|<[^<>]+>|\w+( card)? omitted|(?P<file>.+) \((?:{_ATTACHED})\)|null"
    r"|(This message was deleted|You deleted this message|Waiting for this message)\.?"
    r"|(?i:(missed|silenced) (group )?(voice |video )?call|(group )?(voice|video) call)"
    r"([.,] .*(call back|answer|\d.*))?"
    r"|(?i:live location shared|location: (https?://\S+|[-\d., ]+))|\w+: https?://maps\.\S+\?q=[-\d.,]+"
)
_POLL = re.compile(r"\W?[^\W\d_]+:\n(.*\n)+\W?[^\W\d_]+: .*\(\D*\d+\D*\)\s*")  # down to "OPTION: Soup (1 vote)"
_LOG_LEVEL = re.compile(r"\W*(debug|info|notice|warn|error|critical|fatal)")


def from_lines(lines: Iterable[str], reader: TurnReader) -> Iterator[Dialogue]:
    lines = iter(lines)
    start = list(islice(lines, 500))
    if _exported(start) and not has_roles({plain(label[1]) for label in _labels(start).values()}):
        reader.formats["chat export"] = None
        for said in _messages(chain(start, lines), _usual_gap(start, _labels(start)), reader):
            yield from reader.chat(said, in_order=True)
    else:
        yield from _transcript([*start, *lines], reader)
        reader.formats["transcript"] = None


def _exported(lines: Sequence[str]) -> Counter[str]:
    """Who speaks how often, if the messages of these lines start with a date and time."""
    stamped = [found for found in map(_STAMPED.match, lines) if found]
    names = Counter(plain(name) for found in stamped if (name := found["name"] or found["nick"]))
    enough = names.total() >= max(2, len(stamped) / 3, len(lines) / 50) and any(map(_STAMPED.match, lines[:20]))
    return names if enough else Counter()


def _messages(lines: Iterable[str], usual_gap: int, reader: TurnReader) -> Iterator[list[Message]]:
    """The messages of an export, parted where a transcript would be. A line without a time continues the one before."""
    said: list[Message] = []
    for found, rest in _entries(lines):
        first = (found["text"] or "").strip() if found else ""
        name = found and (found["name"] or found["nick"])
        skipped = [] if name else [line for line in rest if line.strip()]
        placeholder = _PLACEHOLDER.fullmatch(first)
        if first.isupper() and _POLL.fullmatch("\n".join([first, *rest])):
            first, rest, skipped = "", [], [first]
        elif found and (placeholder or not name):
            first, skipped = "", [found.string, *skipped]
        if placeholder and placeholder["file"]:  # its name may come again, in the place of a caption
            stem = placeholder["file"].rpartition(".")[0]
            rest = [line for line in rest if line.strip() not in (placeholder["file"], stem or None)]
        for line in skipped:
            reader.notes.add("skipped {} that no person wrote", "line", detail=f", such as {excerpt(line)!r}")
        text = "\n".join([first, *(line.rstrip() for line in rest if not _RULE.fullmatch(line))]).strip()
        if found and name and (text := reader.text(text.removesuffix("<This message was edited>").rstrip("\u200e"))):
            said.append(Message(name.strip(" ~\u202a\u202c\u202f"), text, found["time"]))
        is_gap = _blank_lines_before(rest, len(rest)) > usual_gap and found and _LABEL.match(found.string)
        if said and (is_gap or any(map(_RULE.fullmatch, rest))):
            yield said
            said = []
    yield from filter(None, [said])


def _entries(lines: Iterable[str]) -> Iterator[tuple[re.Match[str] | None, list[str]]]:
    """Each line that starts with a time, and the lines up to the next. At first, those before any."""
    opening, rest = None, list[str]()
    for line in lines:
        if found := _STAMPED.match(line):
            yield opening, rest
            opening, rest = found, []
        else:
            rest.append(line)
    yield opening, rest


def _transcript(lines: Sequence[str], reader: TurnReader) -> Iterator[Dialogue]:
    """A rule such as --- ends a dialogue, and so does a wider gap than usually lies between two turns."""
    labels, notes = _labels(lines), reader.notes
    if len(labels) < max(2, sum(bool(line.strip()) for line in lines) / 20):
        raise NotData(
            f'{notes.place} is not a transcript: too few of its lines start with a speaker, as in "Ana: Hello". '
            "For text that is no conversation, use read."
        )
    usual = _usual_gap(lines, labels)
    dialogues: list[list[tuple[str, list[str]]]] = [[]]
    for index, line in enumerate(lines):
        if _RULE.fullmatch(line) or (index in labels and _blank_lines_before(lines, index) > usual):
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
        yield from reader.dialogue([Message(speaker, reader.text("\n".join(text).strip())) for speaker, text in turns])


def role_messages(text: str) -> list[dict[str, str]] | str:
    """Return the messages of a transcript between a user and a bot, or any other text as it is."""
    _, *parts = re.split(rf"(?im)^({'|'.join(ROLES)}):", text)
    messages = [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2])]
    return messages if has_roles([plain(role) for role in parts[::2]]) else text


def is_chat(lines: Sequence[str]) -> bool:
    """Whether this can only be a chat, and no play or interview: an export, a user and a bot, or just two voices."""
    if names := _exported(lines):
        return len(names) > 1 and not any(map(_LOG_LEVEL.match, names))
    labels, filled = _labels(lines), sum(bool(line.strip()) and not _RULE.fullmatch(line) for line in lines)
    speakers = Counter(plain(label[1]) for label in labels.values() if label.string[label.end() :].strip())
    if has_roles(speakers):
        return speakers.keys() <= ROLES and speakers.total() >= filled / 2
    fields = HEADER_NAMES & speakers.keys()  # "Title: ..." is nobody's turn
    return len(speakers) == 2 and min(speakers.values()) >= 2 and speakers.total() == filled and not fields


def starts_turn(line: str) -> bool:
    return bool(_LABEL.match(line) or _STAMPED.match(line))


def _labels(lines: Sequence[str]) -> dict[int, re.Match[str]]:
    """The lines that open a turn. "Here is your order: a latte" has a colon too, but no name before it."""
    found = {index: label for index, line in enumerate(lines) if (label := _LABEL.match(line))}
    counts = Counter(plain(label[1]) for label in found.values())
    with_roles = has_roles(counts)

    def is_name(name: str) -> bool:
        if with_roles:
            return plain(name) in ROLES
        words = name.split()
        return len(words) == 1 or not words[-1].islower() or (len(words) == 2 and counts[plain(name)] > 1)

    return {index: label for index, label in found.items() if is_name(label[1])}


def _usual_gap(lines: Sequence[str], labels: Iterable[int]) -> int:
    """How many blank lines lie between two turns of one dialogue."""
    gaps = [_blank_lines_before(lines, index) for index in labels][1:]
    is_spaced = sum(map(bool, gaps)) > 0.6 * len(gaps)  # double spacing, with a slip or two
    return min(filter(None, gaps) if is_spaced else gaps, default=0)


def _blank_lines_before(lines: Sequence[str], index: int) -> int:
    start = index
    while start and not lines[start - 1].strip():
        start -= 1
    return index - start

"""Dialogues typed as "Name: text" lines."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ..errors import Error
from .fields import HEADER_NAMES, plain
from .notes import Notes, excerpt
from .turns import BOTS, SYSTEMS, USERS, Dialogue, from_speakers

# "Ana: hi", "Dr. No : hi", "**User:** hi", "### Human: hi", "[9:15] Ana:hi"; but neither "https://..." nor "at 10:30".
_NAME, _COLON = r"([^\W\d_][\w .'’#-]{0,29}?)", r"\s?[:：](?!//|(?<=\d:)\d)"
_LABEL = re.compile(rf"\s*(?:#+ |[-*] |\[\d[^]]{{0,30}}\] )?(?:\*\*)?{_NAME}(?:\*\*)?{_COLON}(?:\*\*(?=\s|$))?")
_RULE = re.compile(r"\s*(?:[-=*_#~]{3,}|<\|endoftext\|>|```\w*)\s*")


def from_transcript(lines: Sequence[str], notes: Notes) -> Iterator[Dialogue]:
    """A rule such as --- ends a dialogue, and so does a wider gap than usually lies between two turns."""
    labels = _labels(lines)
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
        yield from from_speakers([(speaker, "\n".join(text).strip()) for speaker, text in turns], (), notes)


def is_chat(lines: Sequence[str]) -> bool:
    """Whether this can only be a chat, and no play or interview: a user and a bot, or nothing but two voices."""
    labels, filled = _labels(lines), sum(bool(line.strip()) and not _RULE.fullmatch(line) for line in lines)
    speakers = Counter(plain(label[1]) for label in labels.values() if label.string[label.end() :].strip())
    if USERS & speakers.keys() and BOTS & speakers.keys():
        return speakers.keys() <= USERS | BOTS | SYSTEMS and speakers.total() >= filled / 2
    fields = HEADER_NAMES & speakers.keys()  # "Title: ..." is nobody's turn
    return len(speakers) == 2 and min(speakers.values()) >= 2 and speakers.total() == filled and not fields


def starts_turn(line: str) -> bool:
    return bool(_LABEL.match(line))


def _labels(lines: Sequence[str]) -> dict[int, re.Match[str]]:
    """The lines that open a turn. "Here is your order: a latte" has a colon too, but no name before it."""
    found = {index: label for index, line in enumerate(lines) if (label := _LABEL.match(line))}
    counts = Counter(plain(label[1]) for label in found.values())
    with_roles = bool(USERS & counts.keys() and BOTS & counts.keys())

    def is_name(name: str) -> bool:
        if with_roles:
            return plain(name) in USERS | BOTS | SYSTEMS
        words = name.split()
        return len(words) == 1 or not words[-1].islower() or (len(words) == 2 and counts[plain(name)] > 1)

    return {index: label for index, label in found.items() if is_name(label[1])}


def _blank_lines_before(lines: Sequence[str], index: int) -> int:
    start = index
    while start and not lines[start - 1].strip():
        start -= 1
    return index - start

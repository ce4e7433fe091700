"""What messaging apps add to people's words: times, ids, markup, and messages that the app or a bot wrote."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import Any
from xml.sax.saxutils import unescape

from ...errors import Error
from ..notes import Notes
from ..read.columns import Row, plain
from ..read.formats import Part, Wanted, open_part
from ..read.sources import Source
from ..read.tables import Headings
from ..turns import BOTS, Message, Reader, are_people, identity
from .times import in_seconds

SILENCE = 3 * 3600
"""Seconds without a message, past which a new dialogue starts."""

_PEOPLE_FILES = re.compile(r"(users|members|people|participants|contacts)\.(jsonl?|csv|tsv)", re.IGNORECASE)
_DAY_FILE = re.compile(r"\d{4}-\d\d-\d\d\.json")
_NAMES = ("name", "username", "handle", "displayname", "realname", "fullname", "nickname")
_EVENT = re.compile(
    r"join|leave|left|subscribe|add$|remove|call|huddle|poll|location|service|system|event|pin(ned)?(item|message)"
    r"|^(channel|group)(?!message|chat|$)|tombstone|deleted"
)
_MENTION = re.compile(r"<@!?(?P<id>\w+)(?:\|(?P<label>[^<>]*))?>")
_LINK = re.compile(r"<(?P<sign>[#!]|(?=https?:|mailto:))(?P<target>[^<>|]*)(?:\|(?P<label>[^<>]*))?>")


def conversations(messages: list[Message], notes: Notes, in_order: bool) -> list[list[Message]]:
    """Sort messages by their times unless they are `in_order`, and part them at each silence between people."""
    if are_people(messages):
        count_automatic(notes, sum(message.is_automatic for message in messages))
        messages = [message for message in messages if not message.is_automatic]
    stamps = [message.time for message in messages if message.time]
    seconds = in_seconds(stamps, fuzzy=in_order) if stamps else None
    if seconds is None:
        notes.add("could not read the times, so the messages stay in their order", count=len(stamps))
        return [messages]
    second_of = dict(zip(stamps, seconds))
    times: list[float] = []
    for message in messages:
        times.append(second_of.get(message.time, times[-1] if times else seconds[0]))

    between_people = are_people(messages) or BOTS.isdisjoint(message.name for message in messages)
    newest_first = times == sorted(times, reverse=True)
    if not in_order and times != sorted(times) and (between_people or newest_first):
        notes.add("put the messages in the order of their times")
        direction = -1 if times[0] > times[-1] else 1  # so that messages of the same minute turn round too
        order = sorted(range(len(times))[::direction], key=lambda at: times[at])
        messages = [messages[at] for at in order]
        times.sort()
    silences = [at for at in range(1, len(times)) if abs(times[at] - times[at - 1]) > SILENCE]
    if not between_people or len(silences) == len(times) - 1:  # in letters, every reply takes that long
        return [messages]
    return [messages[start:end] for start, end in pairwise([0, *silences, len(messages)])]


def people_of(source: Source, encoding: str | None) -> dict[str, Row]:
    """Return an export's people by their ids. A day's file finds their list above its channel's folder."""
    files = list(source.paths.values())
    if files and isinstance(files[0], Path) and _DAY_FILE.fullmatch(files[0].name):
        files += files[0].resolve().parent.parent.glob("users.json")
    wanted = Wanted(Headings(("id", *_NAMES)), lambda _: False, encoding)
    people = {}
    for file in (file for file in files if _PEOPLE_FILES.fullmatch(file.name)):
        with suppress(Error):  # then the ids stay
            part = open_part(file, wanted, Notes(), alone=True)
            for person in map(Row, part.rows if part else ()):
                if _name_of(person) and (key := person.key(("id", "userid", "memberid", "uid"))):
                    people[str(person[key])] = person
    return people


def days_joined(parts: Iterable[Part]) -> Iterator[Part]:
    """Join the files that hold a channel's days, since a talk can go on past midnight."""

    def channel(part: Part) -> str:
        place = PurePosixPath(part.notes.place)
        return str(place.parent if _DAY_FILE.fullmatch(place.name) else place)

    for _, days in groupby(parts, channel):
        first = next(days)
        later_rows = chain.from_iterable(day.rows for day in days)  # noqa: B031
        yield first if first.text else Part(first.notes, rows=chain(first.rows, later_rows))


def is_automatic(row: Row, speaker: str, reader: Reader) -> bool:
    """Return True if the app or a bot wrote a message. The speaker that `bot=` names is always heard."""
    kinds = [plain(row[key]) for key in ("type", "subtype", "kind") if isinstance(row.get(key), str)]
    if "callduration" in row or any(map(_EVENT.search, kinds)):
        return True
    person = reader.people.get(speaker, Row(None))
    if reader.bot is not None and identity(reader.bot) in (identity(speaker), identity(_name_of(person))):
        return False
    return any("bot" in kind for kind in kinds) or any(map(_is_bot, (row, person, Row(row.get("author")))))


def count_automatic(notes: Notes, count: int = 1) -> None:
    notes.add("skipped {} that no person wrote, such as joins, calls and those of bots", "message", count)


def as_typed(row: Row, speaker: str, text: str, reader: Reader) -> tuple[str, str]:
    """Return the speaker and text as people saw them, with names for ids and without the app's markup."""

    def mention(found: re.Match[str]) -> str:
        return "@" + (_name_of(reader.people.get(found["id"], {})) or found["label"] or found["id"])

    def link(found: re.Match[str]) -> str:
        return found["sign"].replace("!", "@") + (found["label"] or found["target"])

    speaker = _name_of(reader.people.get(speaker) or Row(row.take("userprofile"))) or speaker
    text = _MENTION.sub(mention, text)
    if "ts" in row and row.key(("user", "subtype")):  # Slack
        text = unescape(_LINK.sub(link, text))
    if not (speaker + text).isascii():
        with suppress(UnicodeError):  # some apps write each byte of UTF-8 as a character
            speaker, text = [each.encode("latin-1").decode() for each in (speaker, text)]
            reader.notes.add("mended the garbled accents or emoji of {}", "message")
    return speaker, text


def _name_of(person: Mapping[str, Any]) -> str:
    return next((str(person[key]) for key in _NAMES if person.get(key)), "")


def _is_bot(fields: Row) -> bool:
    return bool(fields.get("botid")) or str(fields.get("isbot", fields.get("bot"))).lower() == "true"

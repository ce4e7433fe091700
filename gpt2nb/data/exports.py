"""What messaging apps add to people's words: ids, markup, and messages that the app or a bot wrote."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path, PurePosixPath
from typing import Any
from xml.sax.saxutils import unescape

from ..errors import Error
from .fields import Row, plain
from .formats import Part, Wanted, open_part
from .notes import Notes
from .sources import Source
from .tables import Headings
from .turns import TurnReader, identity

_PEOPLE_FILES = re.compile(r"(users|members|people|participants|contacts)\.(jsonl?|csv|tsv)", re.IGNORECASE)
_DAY_FILE = re.compile(r"\d{4}-\d\d-\d\d\.json")
_NAMES = ("name", "username", "handle", "displayname", "realname", "fullname", "nickname")
_EVENT = re.compile(
    r"join|leave|left|subscribe|add$|remove|call|huddle|poll|location|service|system|event|pin(ned)?(item|message)"
    r"|^(channel|group)(?!message|chat|$)|tombstone|deleted"
)
_MENTION = re.compile(r"<@!?(\w+)(?:\|([^<>]*))?>")
_LINK = re.compile(r"<([#!]|(?=https?:|mailto:))([^<>|]*)(?:\|([^<>]*))?>")


def people_of(source: Source, encoding: str | None) -> dict[str, Row]:
    """Return an export's people by their ids. A day's file finds their list above its channel's folder."""
    files = list(source.paths.values())
    people = {}
    if files and isinstance(files[0], Path) and _DAY_FILE.fullmatch(files[0].name):
        files += files[0].resolve().parent.parent.glob("users.json")
    wanted = Wanted(Headings(("id", *_NAMES)), lambda _: False, encoding)
    for file in (file for file in files if _PEOPLE_FILES.fullmatch(file.name)):
        with suppress(Error):  # then the ids stay
            part = open_part(file, wanted, Notes(), alone=True)
            for person in map(Row, part.rows if part else ()):
                if name_of(person) and (key := person.key(("id", "userid", "memberid", "uid"))):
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


def name_of(person: Mapping[str, Any]) -> str:
    return next((str(person[key]) for key in _NAMES if person.get(key)), "")


def is_automatic(row: Row, speaker: str, reader: TurnReader) -> bool:
    """Return True if the app or a bot wrote a message. The speaker that `bot=` names is always heard."""
    person = reader.people.get(speaker, {})
    is_heard = reader.bot is not None and identity(reader.bot) in (identity(speaker), identity(name_of(person)))
    kinds = [plain(row[key]) for key in ("type", "subtype", "kind") if isinstance(row.get(key), str)]
    if "callduration" in row or any(map(_EVENT.search, kinds)):
        return True
    author = Row(row["author"]) if "author" in row else {}
    is_bot = any("bot" in kind for kind in kinds) or any(map(_is_bot, (row, person, author)))
    return is_bot and not is_heard


def _is_bot(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("botid")) or str(fields.get("isbot", fields.get("bot"))).lower() == "true"


def as_typed(row: Row, speaker: str, text: str, reader: TurnReader) -> tuple[str, str]:
    """Return the speaker and text as people saw them, with names for ids and without the app's markup."""
    if speaker in reader.people or "userprofile" in row:
        speaker = name_of(reader.people.get(speaker) or Row(row.take("userprofile"))) or speaker
    text = _MENTION.sub(lambda found: "@" + (name_of(reader.people.get(found[1], {})) or found[2] or found[1]), text)
    if "ts" in row and row.key(("user", "subtype")):  # Slack
        text = unescape(_LINK.sub(lambda found: found[1].replace("!", "@") + (found[3] or found[2]), text))
    if not (speaker + text).isascii():
        with suppress(UnicodeError):  # some apps write each byte of UTF-8 as a character
            speaker, text = speaker.encode("latin-1").decode(), text.encode("latin-1").decode()
            reader.notes.add("mended the garbled accents or emoji of {}", "message")
    return speaker, text

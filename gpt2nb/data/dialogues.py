"""`read_dialogues`, and the `Dialogues` that it gives."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any, overload

from ..display import Card, Shown, counted
from ..errors import Error
from .copying import MIN_WORDS, Copying, find_copies
from .decoding import END, cleaned, lines
from .fields import plain
from .formats import FORMATS, Wanted, parts
from .notes import Notes, announce, excerpt
from .sources import find
from .transcripts import from_transcript, is_chat, starts_turn
from .turns import BOTS, HEADER_NAMES, SYSTEMS, USERS, Dialogue, from_records, shape, speaker_of

_GLANCE = 20  # records by which to recognise dialogues
# An object around the records can be too large to parse for a glance.
_WRAPPED = re.compile(r'\s*\{\s*"\w+"\s*:\s*\[\s*\{\s*"(personality|utterances|messages)"')


class Dialogues(Shown):
    """Conversations to train on: a sequence of `Dialogue`, with a short `name`."""

    def __init__(
        self, dialogues: Iterable[Dialogue], name: str, formats: Sequence[str] = (), notes: Sequence[str] = ()
    ) -> None:
        self.name = name
        self._dialogues, self._formats, self._notes = tuple(dialogues), formats, notes

    def __len__(self) -> int:
        return len(self._dialogues)

    def __iter__(self) -> Iterator[Dialogue]:
        return iter(self._dialogues)

    @overload
    def __getitem__(self, index: int) -> Dialogue: ...
    @overload
    def __getitem__(self, index: slice) -> "Dialogues": ...
    def __getitem__(self, index: int | slice) -> "Dialogue | Dialogues":
        if isinstance(index, slice):
            return Dialogues(self._dialogues[index], self.name, self._formats)
        return self._dialogues[index]

    def copied(self, text: str, min_words: int = MIN_WORDS) -> Copying:
        """What of `text` stands here verbatim: runs of `min_words` words or more, and whole shorter turns."""
        return find_copies(text, [self._turns], min_words)

    @cached_property
    def _turns(self) -> bytes:
        turns = dict.fromkeys(turn for dialogue in self for turn in dialogue.turns)
        return b"".join(turn.encode("utf-8", "replace") + END for turn in turns)

    def _card(self) -> Card:
        turns, replies = sum(len(each.turns) for each in self), sum(len(each.replies) for each in self)
        rows = [
            ("size", f"{counted(len(self), 'dialogue')}, {counted(turns, 'turn')}, {replies:,} to learn as replies")
        ]
        rows += [("format", ", ".join(self._formats))] if self._formats else []
        for first in self._dialogues[:1]:
            rows += [("persona", excerpt(" ".join(first.persona), 200))] if first.persona else []
            rows += [("" if index else "starts", excerpt(turn, 200)) for index, turn in enumerate(first.turns[:4])]
        return Card(f"Dialogues: {self.name}", rows, self._notes)


def read_dialogues(source: Any, encoding: str | None = None) -> Dialogues:
    """Read conversations from a file, folder, glob, DataFrame or list.

    They can be lists of turns, `messages` with roles, DialoGPT's table, PersonaChat's JSON, prompt and response
    pairs, a table with one turn a row, or "Name: text" transcripts. Guesses and skips come as one `Notice` warning.
    """
    if isinstance(source, Dialogues):
        return source
    notes = Notes()
    found = find(source, FORMATS, notes)
    formats: dict[str, None] = {}
    dialogues: list[Dialogue] = []
    for part in parts(found, Wanted(HEADER_NAMES, _is_record, encoding), notes):
        if part.text is None:
            dialogues += _from_items(iter(part.rows), formats, part.notes)
        else:
            formats["transcript"] = None
            dialogues += from_transcript(list(lines(part.text, part.notes.place)), part.notes)
    if not dialogues:
        problem = f"{found.label} is empty: it has no dialogue with a turn and a reply to it."
        raise Error(" ".join([problem, *notes.lines()]))
    announce(notes.lines())
    return Dialogues(dialogues, found.name or "dialogues", list(formats), notes.lines())


def holds_dialogues(source: Any) -> bool:
    """Whether the start of a source is plainly conversations. It consumes no iterator, and leaves faults to readers."""
    if not isinstance(source, os.PathLike | Sequence | Set | Mapping) and not hasattr(source, "columns"):
        return isinstance(source, Dialogues)
    rows: list[Any] = []
    with suppress(Error, OSError):  # what came before a fault, or before the end of a file's start, still tells
        found = find(source.head(_GLANCE) if hasattr(source, "head") else source, FORMATS, Notes())
        for part in islice(parts(found, Wanted(HEADER_NAMES, _is_record, glance=True), Notes()), 1):
            if part.text is not None:
                return is_chat(part.head.split("\n", 500)[:500])
            if _WRAPPED.match(part.head):
                return True
            rows.extend(islice(part.rows, _GLANCE))
    return _are_dialogues(rows)


def _are_dialogues(records: list[Any]) -> bool:
    def is_sure(record: Any) -> bool:
        kind = shape(record)
        if kind == "one turn a row":  # quotations and plays have speakers too
            return plain(speaker_of(record)) in USERS | BOTS | SYSTEMS
        if kind == "pairs":
            return "text" not in map(plain, record)
        if kind and not isinstance(record, Mapping):
            return len(record) > 1 and all(isinstance(turn, str) or shape(turn) == "one turn a row" for turn in record)
        return kind is not None or isinstance(record, Dialogue)

    return sum(map(is_sure, records)) > len(records) / 2


def _is_record(value: Mapping[Any, Any]) -> bool:
    """A dict of columns has lists where a record has strings; a wrapper has whole dialogues where it has turns."""
    lists = [part for part in value.values() if isinstance(part, list) and part]
    if shape(value) in ("messages", "lists of turns"):
        return not any(shape(part[0]) not in (None, "one turn a row") for part in lists)
    if shape(value) == "PersonaChat":
        return True
    return shape(value) is not None and any(isinstance(part, str) for part in value.values())


def _from_items(items: Iterator[Any], formats: dict[str, None], notes: Notes) -> Iterator[Dialogue]:
    start = list(islice(items, 1))
    items = chain(start, items)
    if not start or not isinstance(start[0], str | Dialogue):
        yield from from_records(items, formats, notes)
        return
    rest = list(items)
    if all(isinstance(item, Dialogue) for item in rest):
        yield from rest
    elif not all(isinstance(item, str) for item in rest):
        raise Error(f"{notes.place} mixes bare strings or dialogues with other items. Make each a list of turns.")
    elif all(sum(map(starts_turn, item.splitlines())) > 1 for item in rest if item.strip()):
        formats["transcript"] = None
        for item in filter(str.strip, rest):
            yield from from_transcript(cleaned(item, notes).split("\n"), notes)
    elif all(starts_turn(item) for item in rest if item.strip()):
        formats["transcript"] = None
        yield from from_transcript([cleaned(item, notes).rstrip("\n") for item in rest], notes)
    else:
        notes.add("took the strings as the turns of one dialogue")
        yield from from_records([rest], formats, notes)

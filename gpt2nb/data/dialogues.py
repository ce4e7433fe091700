"""`read_dialogues`, and the `Dialogues` that it gives."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any, overload

from ..display import Card, Shown, counted
from ..errors import Error, did_you_mean
from ..tokenizer_files import END_OF_TEXT
from .copying import MIN_WORDS, Copying, find_copies
from .decoding import END, cleaned, lines
from .fields import SAMPLE_ROWS, Row, Template, flattened, is_list, leave_out, named_in, plain, text_column
from .formats import FORMATS, Wanted, parts
from .notes import Notes, Preview, announce, example_rows, excerpt, learned, listed
from .sources import find
from .transcripts import from_lines, is_chat, starts_turn
from .turns import HEADER_NAMES, PERSONAS, Dialogue, TurnReader, is_message, shape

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
        return find_copies(text, lambda: [self._turns], min_words)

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
        return Preview(f"Dialogues: {self.name}", rows + example_rows(map(_as_seen, self[:2])), self._notes)


def _as_seen(dialogue: Dialogue) -> str:
    """The start of a dialogue in GPT-2's default turn format, with the turns that are learned marked."""
    texts = [excerpt(" ".join(dialogue.persona), 400) + END_OF_TEXT] if dialogue.persona else []
    for index, turn in enumerate(dialogue.turns[: max(dialogue.replies, default=0) + 1]):
        text = excerpt(turn, 400) + END_OF_TEXT
        texts.append(learned(text) if index in dialogue.replies else text)
    return "".join(texts[:16]) + ("..." if len(texts) > 16 else "")


def read_dialogues(
    source: Any,
    encoding: str | None = None,
    prompt: str | int | None = None,
    response: str | int | None = None,
    bot: str | None = None,
) -> Dialogues:
    """Read conversations or instruction records from a file, folder, glob, DataFrame, dataset or list.

    They can be lists of turns, `messages` with roles, instructions or prompts with their responses, DialoGPT's table,
    PersonaChat's JSON, one turn a row, chat exports, or "Name: text" transcripts. `prompt` and `response` each take a
    column's name or position, or a template such as "Translate: {english}". `bot` names the speaker whose turns are
    learned. Guesses and skips come as one `Notice` warning.
    """
    if isinstance(source, Dialogues) and prompt is response is bot is None:
        return source
    named = prompt is not None or response is not None
    if named and not (isinstance(prompt, str | int) and isinstance(response, str | int)):
        raise Error("Pass both prompt= and response=, each as a column's name, its position or a template.")
    notes = Notes()
    found, reader = find(source, FORMATS, notes), TurnReader(notes, None if bot is None else str(bot))
    wanted = Wanted(named_in(prompt, response) if named else HEADER_NAMES, _is_record, encoding, named, pairs=not named)
    dialogues: list[Dialogue] = []
    for part in parts(found, wanted, notes):
        reader.notes = part.notes
        if part.text:
            dialogues += from_lines(lines(part.text, part.notes.place), reader)
        elif prompt is not None and response is not None:
            dialogues += _from_columns(iter(part.rows), prompt, response, reader)
        else:
            dialogues += _from_items(iter(part.rows), reader)
    if bot is not None and plain(reader.bot) not in map(plain, reader.speakers):
        known = f"Its speakers are {listed(reader.speakers)}" if reader.speakers else "It names none, so leave out bot="
        raise Error(f"{found.label} has no speaker {bot!r}.{did_you_mean(str(bot), reader.speakers)} {known}.")
    if not dialogues:
        problem = f"{found.label} is empty: it has no dialogue with a turn and a reply to it."
        raise Error(" ".join([problem, *notes.lines()]))
    announce(notes.lines())
    return Dialogues(dialogues, found.name or "dialogues", list(reader.formats), notes.lines())


def holds_dialogues(source: Any, encoding: str | None = None) -> bool:
    """Whether the start of a source is plainly conversations. It consumes no iterator, and leaves faults to readers."""
    is_table = hasattr(source, "columns") or hasattr(source, "column_names")
    if not is_table and not isinstance(source, os.PathLike | Sequence | Set | Mapping):
        return isinstance(source, Dialogues)
    rows: list[Any] = []
    with suppress(Error, OSError):  # what came before a fault still tells
        found = find(source.head(_GLANCE) if hasattr(source, "head") else source, FORMATS, Notes())
        for part in islice(parts(found, Wanted(HEADER_NAMES, _is_record, encoding), Notes()), 1):
            if part.text is not None:
                return is_chat(part.head.split("\n", 500)[:500])
            if _WRAPPED.match(part.head):
                return True
            rows.extend(islice(part.rows, _GLANCE))
    return _are_dialogues(rows)


def _are_dialogues(records: list[Any]) -> bool:
    def is_sure(record: Any) -> bool:
        kind = shape(record)
        if kind == "one turn a row":
            return is_message(Row(record))
        if kind == "pairs" and "0" in Row(record):  # without a header, they might be a text and its label
            return not text_column([Row(each) for each in records], Notes())
        if kind == "pairs":
            return "text" not in Row(record)
        if kind and not isinstance(record, Mapping):
            return len(record) > 1 and all(isinstance(turn, str) or shape(turn) == "one turn a row" for turn in record)
        return kind is not None or isinstance(record, Dialogue)

    return sum(map(is_sure, records)) > len(records) / 2


def _is_record(value: Mapping[Any, Any]) -> bool:
    """A dict of columns has lists where a record has strings; a wrapper has whole dialogues where it has turns."""
    lists = [part for part in value.values() if isinstance(part, list) and part]
    if shape(value) in ("messages", "lists of turns"):
        return not any(shape(part[0]) not in (None, "one turn a row") for part in lists)
    if shape(value) == "PersonaChat" or (shape(value) == "pairs" and "messages" in map(shape, lists)):
        return True
    return shape(value) not in (None, "one turn a row") and any(isinstance(part, str) for part in value.values())


def _from_columns(
    items: Iterator[Any], prompt: str | int, response: str | int, reader: TurnReader
) -> Iterator[Dialogue]:
    rows = (flattened(dict(enumerate(item)) if is_list(item) else Row(item).rest) for item in items)
    sample = list(islice(rows, SAMPLE_ROWS))
    templates = [Template(wanted, sample, reader.notes.place) for wanted in (prompt, response) if sample]
    reader.formats["pairs"] = None
    for row in reader.numbered(chain(sample, rows)):
        unused = dict(row)
        asked, answered = (template.fill(row, unused, reader.where) for template in templates)
        others = Row(unused)
        yield from reader.exchange(asked, answered, list(filter(None, reader.texts(others.take(*PERSONAS)))))
        leave_out(others.rest, reader.notes)


def _from_items(items: Iterator[Any], reader: TurnReader) -> Iterator[Dialogue]:
    start, notes = list(islice(items, 1)), reader.notes
    if not start or not isinstance(start[0], str | Dialogue):
        yield from reader.records(chain(start, items))
        return
    rest = [*start, *items]
    if all(isinstance(item, Dialogue) for item in rest):
        yield from rest
    elif not all(isinstance(item, str) for item in rest):
        raise Error(f"{notes.place} mixes bare strings or dialogues with other items. Make each a list of turns.")
    elif all(sum(map(starts_turn, item.splitlines())) > 1 for item in rest if item.strip()):
        for item in filter(str.strip, rest):
            yield from from_lines(cleaned(item, notes).split("\n"), reader)
    elif all(starts_turn(item) for item in rest if item.strip()):
        yield from from_lines([cleaned(item, notes).rstrip("\n") for item in rest], reader)
    else:
        notes.add("took the strings as the turns of one dialogue")
        yield from reader.records([rest])

"""`read_dialogues`, the `Dialogues` that it gives, and how to tell that a source holds some."""

import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, overload

from ...display import Card, Shown, counted, shortened
from ...errors import Error, did_you_mean, stoppable
from ...tokenizer.files import END_OF_TEXT
from ..copying import MIN_WORDS, Copying, find_copies
from ..notes import Notes, Preview, announce, example_rows, learned, listed
from ..read.columns import SAMPLE_ROWS, TEXT_NAMES, Row, flattened, is_mapping, json_text, text_column
from ..read.decoding import END, NotData, cleaned, lines
from ..read.formats import DIALOGUE_FORMATS, Part, Wanted, parts
from ..read.sources import Source, find
from ..read.tables import Headings
from ..turns import Dialogue, Reader, identity, make_dialogue
from . import exports
from .cells import are_messages, with_messages
from .labels import text_and_label
from .messages import SPEAKERS, TEXTS, is_chat_message
from .named import from_columns
from .pairs import PASSAGES
from .schemas import HEADER_NAMES, TURN, from_records, inner_records, shape
from .transcripts import FIRST_LINES, from_lines, is_chat, starts_turn
from .trees import CURRENT, PARENT, is_tree

_SHOWN_TURNS = 16
_SHOWN_CHARACTERS = 400  # of each turn
_GLANCE = 20  # records, and files, by which to recognise dialogues
# An object around the records can be too large to parse for a glance.
_WRAPPED = re.compile(r'\s*\{\s*"\w+"\s*:\s*\[\s*\{\s*"(personality|utterances|messages)"')


class Dialogues(Shown):
    """Conversations to train on: a sequence of `Dialogue`, with a short `name`."""

    reading: Mapping[str, Any] = {}
    """The options with which `read_dialogues` reads more data in the same way."""

    def __init__(
        self, dialogues: Iterable[Dialogue], name: str, formats: Sequence[str] = (), notes: Sequence[str] = ()
    ) -> None:
        self.name = name
        self._dialogues = tuple(dialogues)
        self._formats = formats
        self._notes = notes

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
            return self._part(self._dialogues[index], self.name)
        return self._dialogues[index]

    def split(self, test: float = 0.2, seed: int = 0) -> tuple["Dialogues", "Dialogues"]:
        """Return a part to train on, and a test that repeats none of its questions.

        `test` is a share of the different questions, or their number. Mending a reply moves no row.
        """
        questions = sorted({_question(each) for each in self})
        is_share = isinstance(test, float) and 0 < test < 1
        count = max(1, round(test * len(questions))) if is_share else test
        if type(count) is not int or count < 1:
            raise Error(f"test takes a share such as 0.2, or a number of questions such as 50, not {test!r}.")
        if count >= len(questions):
            raise Error(
                f"{self.name} has {counted(len(questions), 'different question')}, so a test of {count:,} leaves "
                "none to train on. Add more, or pass a smaller test."
            )
        chosen = set(random.Random(seed).sample(questions, count))
        to_train = [each for each in self if _question(each) not in chosen]
        to_test = [each for each in self if _question(each) in chosen]
        return self._part(to_train, self.name), self._part(to_test, f"the test of {self.name}")

    def _part(self, dialogues: Iterable[Dialogue], name: str) -> "Dialogues":
        part = Dialogues(dialogues, name, self._formats)
        part.reading = self.reading
        return part

    def copied(self, text: str, min_words: int = MIN_WORDS) -> Copying:
        """Find what of `text` stands here verbatim: runs of `min_words` words or more, and whole shorter turns."""
        return find_copies(text, lambda: [self._turns], min_words)

    @cached_property
    def _turns(self) -> bytes:
        turns = dict.fromkeys(turn for dialogue in self for turn in dialogue.turns)
        return b"".join(turn.encode("utf-8", "replace") + END for turn in turns)

    def _card(self) -> Card:
        turns = counted(sum(len(each.turns) for each in self), "turn")
        replies = sum(len(each.replies) for each in self)
        rows = [("size", f"{counted(len(self), 'dialogue')}, {turns}, {replies:,} to learn as replies")]
        if self._formats:
            rows.append(("format", ", ".join(self._formats)))
        return Preview(f"Dialogues: {self.name}", rows + example_rows(map(_as_seen, self[:2])), self._notes)


def _question(dialogue: Dialogue) -> str:
    """Return all that is said before the last reply, without regard to case and spacing."""
    turns = dialogue.turns[: max(dialogue.replies, default=len(dialogue.turns))]
    return " ".join(" ".join(turns).casefold().split())


def _as_seen(dialogue: Dialogue) -> str:
    """Return the start of a dialogue in GPT-2's default turn format, with the turns that are learned marked."""
    texts = [shortened(" ".join(dialogue.persona), _SHOWN_CHARACTERS) + END_OF_TEXT] if dialogue.persona else []
    for index, turn in enumerate(dialogue.turns[: max(dialogue.replies, default=0) + 1]):
        calls = [call["function"] for step in dialogue.tool_steps.get(index, ()) for call in step.get("tool_calls", ())]
        text = shortened(turn or " ".join(map(json_text, calls)), _SHOWN_CHARACTERS) + END_OF_TEXT
        texts.append(learned(text) if index in dialogue.replies else text)
    return "".join(texts[:_SHOWN_TURNS]) + ("..." if len(texts) > _SHOWN_TURNS else "")


@stoppable()
def read_dialogues(
    source: Any,
    encoding: str | None = None,
    prompt: str | int | None = None,
    response: str | int | None = None,
    bot: str | None = None,
    system: str | None = None,
    *,
    sheet: str | None = None,
) -> Dialogues:
    """Read conversations or instruction records from a file, folder, zip, glob, DataFrame, dataset or list.

    They can be lists of turns, `messages` with roles, instructions or prompts with their responses, DialoGPT's table,
    PersonaChat's JSON, one turn a row, chat exports, "Name: text" transcripts, or texts with their labels.
    `prompt` and `response` each take a column's name or position, or a template such as "Translate: {english}"; then
    no other column counts. `bot` names the speaker whose turns are learned. `system` is the system prompt of each
    dialogue that has none. `sheet` names one of a workbook's sheets. Guesses and skips come as one `Notice`.
    """
    if isinstance(source, Dialogues) and all(option is None for option in (prompt, response, bot, system, sheet)):
        return source
    asked = [column for column in (prompt, response) if column is not None]
    if asked and (response is None or not all(isinstance(column, str | int) for column in asked)):
        raise Error("Pass both prompt= and response=, each as a column's name, its position or a template.")
    if system is not None and not isinstance(system, str):
        raise Error(f"system takes the system prompt as one string, not {type(system).__name__}.")

    notes = Notes()
    found = find(source, DIALOGUE_FORMATS, notes)
    reader = Reader(notes, None if bot is None else str(bot), exports.people_of(found, encoding))
    dialogues = _from_source(found, reader, encoding, sheet, prompt, response)
    _require_bot(found, reader, "For the usual replies, leave out bot=.")
    if not dialogues:
        problem = f"{found.label} is empty: it has no dialogue with a turn and a reply to it."
        raise Error(" ".join([problem, *notes.lines()]))
    if persona := reader.text(system):
        notes.add("kept the own system prompt of {}", "dialogue", sum(bool(each.persona) for each in dialogues))
        dialogues = [replace(each, persona=each.persona or (persona,)) for each in dialogues]
    announce(notes.lines())
    name = source.name if isinstance(source, Dialogues) else found.name or "dialogues"
    result = Dialogues(dialogues, name, list(reader.formats), notes.lines())
    options = {
        "encoding": encoding,
        "prompt": prompt,
        "response": response,
        "bot": bot,
        "system": system,
        "sheet": sheet,
    }
    given = {name: value for name, value in options.items() if value is not None}
    result.reading = {**(source.reading if isinstance(source, Dialogues) else reader.columns), **given}
    return result


def read_messages(found: Source, speaker: str, encoding: str | None, sheet: str | None, notes: Notes) -> list[str]:
    """Return every message that one person wrote in a chat export or a transcript."""
    messages: list[str] = []
    reader = Reader(notes, speaker, exports.people_of(found, encoding), monologue=messages)
    try:
        _from_source(found, reader, encoding, sheet)
    except NotData:
        raise Error(
            f"{found.label} is no chat export or transcript, so it has no speaker {speaker!r}. Leave out speaker=."
        ) from None
    _require_bot(found, reader, "For all of its text, leave out speaker=.")
    return messages


def _from_source(
    found: Source,
    reader: Reader,
    encoding: str | None,
    sheet: str | None,
    prompt: str | int | None = None,
    response: str | int | None = None,
) -> list[Dialogue]:
    asked = [column for column in (prompt, response) if column is not None]
    headings = Headings(HEADER_NAMES if prompt is None else (), asked, pairs=not asked)
    all_parts = parts(found, Wanted(headings, _is_record, encoding, sheet), reader.notes)
    return _from_parts(exports.days_joined(all_parts) if reader.people else all_parts, prompt, response, reader)


def _require_bot(found: Source, reader: Reader, remedy: str) -> None:
    """Raise an error if the speaker that the user named never speaks."""
    if reader.bot is not None and identity(reader.bot) not in map(identity, reader.speakers):
        known = f"Its speakers are {listed(reader.speakers)}" if reader.speakers else "It names none"
        hint = did_you_mean(reader.bot, reader.speakers)
        raise Error(f"{found.label} has no speaker {reader.bot!r}.{hint} {known}. {remedy}")


def _from_parts(
    all_parts: Iterable[Part], prompt: str | int | None, response: str | int | None, reader: Reader
) -> list[Dialogue]:
    """Read each file. One that holds no dialogues, beside others that do, is a side file."""
    dialogues: list[Dialogue] = []
    side_files: list[tuple[Part, NotData]] = []
    for part in all_parts:
        reader.notes = part.notes
        rows = iter(part.rows)
        start: list[Any] = []
        try:
            start += islice(rows, SAMPLE_ROWS)
            if part.text:
                dialogues += _from_lines(list(lines(part.text, part.notes.place)), reader)
            elif response is not None:
                dialogues += from_columns(chain(start, rows), prompt, response, reader)
            else:
                _refuse_dated_texts(start, reader)
                dialogues += _from_items(chain(start, rows), reader)
        except NotData as error:
            side_files.append((Part(part.notes, rows=chain(start, rows)), error))
    if side_files and not reader.formats:
        return _from_labels([part for part, _ in side_files], side_files[0][1], reader)
    for part, _ in side_files:
        part.notes.add("skipped, holding no dialogues")
    return dialogues


def _refuse_dated_texts(records: list[Any], reader: Reader) -> None:
    """Raise `NotData` for rows that have a text and a time, as turns do, but never a speaker."""
    for row in map(Row, records):
        has_text = isinstance(row.get(row.key(TEXTS)), str)
        if not has_text or row.key(SPEAKERS) or row.key_like(PARENT) or shape(row) != TURN:
            return
    if records and not reader.people:
        raise NotData(f"{reader.notes.place} names no speakers. Name its columns with prompt= and response=.")


def _from_labels(all_parts: list[Part], refusal: NotData, reader: Reader) -> list[Dialogue]:
    """Read files of texts and their labels. If they have none, raise the `refusal`."""
    tables = [(part.notes, list(part.rows)) for part in all_parts]
    found = text_and_label([row for _, rows in tables for row in rows], all_parts[0].notes)
    if found is None:
        raise refusal
    text, label = found
    reader.columns = {"prompt": text, "response": label}
    dialogues: list[Dialogue] = []
    for notes, rows in tables:
        reader.notes = notes
        if any(text in flattened(row) for row in rows if is_mapping(row)):
            dialogues += from_columns(rows, text, label, reader)
        else:
            notes.add("skipped, holding no dialogues")
    return dialogues


def _from_lines(text: list[str], reader: Reader) -> list[Dialogue]:
    return [dialogue for messages in from_lines(text, reader) for dialogue in make_dialogue(messages, reader)]


def _from_items(items: Iterator[Any], reader: Reader) -> Iterable[Dialogue]:
    """Read records, finished dialogues, or strings: whole transcripts, the lines of one, or the turns of one."""
    notes = reader.notes
    start = list(islice(items, 1))
    if not start or not isinstance(start[0], str | Dialogue):
        return from_records(chain(start, items), reader)
    everything = [*start, *items]
    if all(isinstance(item, Dialogue) for item in everything):
        return everything
    if not all(isinstance(item, str) for item in everything):
        raise Error(f"{notes.place} mixes bare strings or dialogues with other items. Make each a list of turns.")
    texts = [text for text in everything if text.strip()]
    if all(sum(map(starts_turn, text.splitlines())) > 1 for text in texts):
        return [dialogue for text in texts for dialogue in _from_lines(cleaned(text, notes).split("\n"), reader)]
    if all(map(starts_turn, texts)):
        return _from_lines([cleaned(text, notes).rstrip("\n") for text in everything], reader)
    if reader.people:
        raise NotData(f"{notes.place} lists strings, and no messages.")
    notes.add("took the strings as the turns of one dialogue")
    return from_records([everything], reader)


def holds_dialogues(source: Any, encoding: str | None = None, sheet: str | None = None) -> bool:
    """Return True if a source starts plainly as conversations. It consumes no iterator, and raises no error."""
    is_table = hasattr(source, "columns") or hasattr(source, "column_names")
    if not is_table and not isinstance(source, os.PathLike | Sequence | Set | Mapping):
        return isinstance(source, Dialogues)
    with suppress(Error, OSError):
        found = find(source.head(_GLANCE) if hasattr(source, "head") else source, DIALOGUE_FORMATS, Notes())
        in_export = bool(exports.people_of(found, encoding))
        wanted = Wanted(Headings(HEADER_NAMES), _is_record, encoding, sheet)
        for part in islice(parts(found, wanted, Notes()), _GLANCE):
            if part.text is not None:
                return is_chat(part.head.split("\n")[:FIRST_LINES])
            if _WRAPPED.match(part.head):
                return True
            records: list[Any] = []
            with suppress(Error):  # what came before a fault still tells
                records.extend(map(with_messages, islice(part.rows, _GLANCE)))
            if sum(_is_surely_dialogue(record, records, in_export) for record in records) > len(records) / 2:
                return True
            has_text = any(not Row(record) or Row(record).key(TEXT_NAMES) for record in records)
            if has_text and not in_export:  # so it is no side file
                return False
    return False


def _is_surely_dialogue(record: Any, neighbours: list[Any], in_export: bool) -> bool:
    """Return True if a record can hardly be anything but a dialogue, or a turn of one."""
    kind = shape(record)
    row = Row(record)
    has_text = bool(row.key(TEXTS)) and not are_messages(row[row.key(TEXTS)])
    if kind in (None, TURN) and not has_text and (inner := inner_records(record)):
        turns = inner[0].get("messages", [])
        return not turns or is_tree(dict(enumerate(turns))) or is_chat_message(Row(turns[0]))
    if kind == TURN:
        return is_chat_message(row) or (in_export and bool(row.key(TEXTS)))
    if kind == "pairs" and "0" in row:  # without a header, they might be a text and its label
        return not text_column([Row(each) for each in neighbours], Notes())
    if kind == "pairs":
        return "text" not in row
    if kind and not row:
        return len(record) > 1 and all(isinstance(turn, str) or shape(turn) == TURN for turn in record)
    return kind is not None or isinstance(record, Dialogue)


def _is_record(value: Mapping[Any, Any]) -> bool:
    """Tell a lone record from a wrapper. Columns have lists where a record has strings, and so on one level down."""
    kind = shape(value)
    row = Row(value)
    lists = [part for part in value.values() if isinstance(part, list) and part]
    if kind in ("messages", "lists of turns"):
        return all(shape(part[0]) in (None, TURN) for part in lists)
    if are_messages(row.get("contents")):  # Gemini's
        return True
    if kind in (None, TURN):
        text = row.take(*TEXTS) if is_chat_message(row) else row.take(*PASSAGES)
        return isinstance(text, str) or bool(row.key_like(CURRENT)) or any(map(is_tree, value.values()))
    has_text = any(isinstance(part, str | Mapping) for part in value.values()) and not _are_columns(value)
    return kind == "PersonaChat" or "messages" in map(shape, lists) or has_text


def _are_columns(value: Mapping[Any, Any]) -> bool:
    """Return True for what pandas writes by default: {column: {row number: cell}}."""
    return all(isinstance(part, Mapping) and all(str(key).isdigit() for key in part) for part in value.values())

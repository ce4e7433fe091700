"""Prompts for a reward to judge the answers to. Each is a dialogue whose last turn is the expected answer, or empty."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...errors import Error
from ..notes import Notes, announce, listed
from ..read.columns import TEXT_NAMES, Row, has_content, is_list, is_scalar, leave_out
from ..read.decoding import lines
from ..read.formats import DIALOGUE_FORMATS, Wanted, parts
from ..read.sources import find
from ..read.tables import Headings
from ..turns import BOTS, Dialogue, Message, Reader, make_dialogue
from . import Dialogues, holds_dialogues, pairs, read_dialogues
from .cells import are_messages, with_messages
from .messages import LISTS
from .schemas import HEADER_NAMES, numbered, take_setting

_EXPECTED = ("expected", "answer", "solution", "groundtruth", "response", "completion", "output", "target", "label")
_NO_ANSWER = "\ufdd5"  # it stands in while the dialogue is made. Unicode reserves it for a program's internal use


def read_prompts(source: Any) -> Dialogues:
    """Read strings, a file of one prompt a line, conversations, or records with or without an expected answer."""
    if isinstance(source, Dialogues):
        return source
    notes = Notes()
    found = find(source, DIALOGUE_FORMATS, notes)
    reader = Reader(notes, None, {})
    wanted = Wanted(Headings(HEADER_NAMES, pairs=True), lambda value: any(map(is_scalar, value.values())), None, None)
    dialogues: list[Dialogue] = []
    for part in parts(found, wanted, notes):
        if part.text and holds_dialogues(source):  # a transcript, whose replies are the expected ones
            return read_dialogues(source)
        reader.notes = part.notes
        records: list[Any] = list(lines(part.text, part.notes.place) if part.text else part.rows)
        if are_messages(records):  # of one conversation
            records = [records]
        for record in numbered(records, reader):
            dialogues += [record] if isinstance(record, Dialogue) else _dialogues(record, reader)
    if not dialogues:
        raise Error(" ".join([f"{found.label} is empty: it has no prompts.", *notes.lines()]))
    announce(notes.lines())
    return Dialogues(dialogues, found.name or "prompts", ["prompts"], notes.lines())


def _dialogues(record: Any, reader: Reader) -> Iterator[Dialogue]:
    if is_scalar(record):
        record = {"prompt": record}
    row = Row({"turns": record} if is_list(record) else with_messages(record))
    if pair := [key for key in ("0", "1") if key in row]:  # a table without a header
        row = Row(dict(zip(("prompt", "expected"), map(row.get, pair))))
    elif is_list(record) and len(record) % 2 == 0 and all(map(is_scalar, record)):
        row = Row({"turns": record[:-1], "expected": record[-1]})

    expected = row.take(*_EXPECTED)
    if row.key((*LISTS, *pairs.ANY_PROMPTS)):
        prompts = pairs.take_any_prompts(row, expected, reader)
    elif row.key(("problem", *TEXT_NAMES)):
        prompts = [pairs.said_by("user", row.take("problem", *TEXT_NAMES), reader)]
    else:
        raise Error(
            f"{reader.where} has no prompt, only {listed(row.rest) or 'empty fields'}. Call that field 'prompt', or "
            "pass read_dialogues(data, prompt=..., response=...)."
        )
    setting = take_setting(row, reader)
    for messages in prompts:
        if not any(message.text for message in messages):
            reader.skip("prompt", "without text")
            continue
        if messages[-1].name not in BOTS:
            for message in messages:
                message.is_history = True
            messages.append(Message("bot", _answer_text(expected, reader)))
        for dialogue in make_dialogue(messages, reader):
            turns = tuple("" if turn == _NO_ANSWER else turn for turn in dialogue.turns)
            yield setting.apply(replace(dialogue, turns=turns))
    leave_out([row.rest], reader.notes, "An expected answer goes in a field named 'expected'")


def _answer_text(expected: Any, reader: Reader) -> str:
    if not has_content(expected):
        return _NO_ANSWER
    return pairs.said_by("bot", expected, reader)[-1].text or _NO_ANSWER

"""What training asks of its data: reading it, and its fingerprint."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..display import counted
from ..errors import Error, notice
from ..tokenizer import Tokenizer
from .corpus import Corpus, read, read_quietly
from .dialogues import Dialogues, holds_dialogues, read_dialogues
from .dialogues.prompts import read_prompts
from .notes import Notes, announce, unknown_markers
from .read.columns import placeholders
from .read.formats import FORMATS, TEXT_FORMATS
from .read.sources import FolderSplit, find, has_splits

Data = Corpus | Dialogues

_NAMING_COLUMNS = ("prompt", "response", "column", "template")


def load_data(data: Any, validation: Any, *, dialogues: bool) -> tuple[Data, Data | float | None]:
    """Return the data, and the validation data or its share. Unless `dialogues` are needed, the data shows its kind."""
    if validation is None:
        data, validation = with_own_validation(data)
    if not isinstance(data, Data):
        data = read_dialogues(data) if dialogues else _read_as_it_looks(data)
    if not isinstance(validation, float | None):
        validation = read_alike(validation, data.reading, isinstance(data, Dialogues))
    return data, validation


def load_prompts(data: Any, validation: Any) -> tuple[Dialogues, Dialogues | float | None]:
    """Do what `load_data` does, for prompts that need no replies."""
    if validation is None:
        data, validation = with_own_validation(data)
    prompts = read_prompts(list(data) if isinstance(data, Corpus) else data)
    return prompts, validation if isinstance(validation, float | None) else prompts_alike(validation, prompts.reading)


def prompts_alike(source: Any, reading: Mapping[str, Any]) -> Dialogues:
    """Read more prompts as a run's were read. Bare ones get its system prompt from the model."""
    are_strings = isinstance(source, list | tuple) and all(isinstance(each, str) for each in source)
    if reading and not are_strings:
        return read_dialogues(read_alike(source, reading, dialogues=True))
    return read_prompts(source)


def read_alike(source: Any, reading: Mapping[str, Any], dialogues: bool) -> Data:
    """Read more data with the options that a run's data was read with, but for a sheet or columns that it lacks."""
    if isinstance(source, Dialogues if dialogues else Corpus):
        return source
    if not reading:
        return read_dialogues(source) if dialogues else _read(source)
    reader: Callable[..., Data] = read_dialogues if dialogues else read
    if isinstance(source, Iterator):
        source = list(source)  # for a second try
    without_sheet = {name: value for name, value in reading.items() if name != "sheet"}
    if "sheet" in reading:
        with suppress(Error):
            return reader(source, **reading)
    try:
        return reader(source, **without_sheet)
    except Error as error:
        refusal = error
    without_columns = {name: value for name, value in without_sheet.items() if name not in _NAMING_COLUMNS}
    try:
        data = reader(source, **without_columns)
    except Error:
        raise refusal from None
    if template := instruction_of(reading) or reading.get("template"):
        notice(f"{data.name} lacks the columns of the run's template {template!r}, so it is read without that.")
    return data


def instruction_of(reading: Mapping[str, Any]) -> str:
    """Return the template from which the prompts of dialogues were made, or "" if they are a column as it is."""
    return str(reading["prompt"]) if placeholders(reading.get("prompt")) else ""


def with_own_validation(data: Any) -> tuple[Any, Any]:
    """Return a dataset or folder, and apart from it its validation split, or None if it has none."""
    if has_splits(data) and "train" in data:
        data = dict(data)
        if split := next((name for name in ("validation", "valid", "val", "dev") if name in data), None):
            validation = data.pop(split)
            return data, validation
    elif isinstance(data, str | os.PathLike):
        splits = find(data, TEXT_FORMATS, Notes()).splits
        if "train" in splits and "validation" in splits:
            return FolderSplit(os.fsdecode(data), "train"), FolderSplit(os.fsdecode(data), "validation")
    return data, None


def _read_as_it_looks(source: Any) -> Data:
    if not holds_dialogues(source):
        return _read(source)
    data = read_dialogues(source)
    if isinstance(source, str | os.PathLike):
        remedy = " To train on it as plain text, pass gpt2nb.read(path)." if str(source).endswith(".txt") else ""
        notice(f"{Path(source).name} holds {counted(len(data), 'dialogue')}, so the model learns to chat.{remedy}")
    return data


def _read(source: Any) -> Corpus:
    """Read text, but leave markers to `report_markers`, which knows the model's own."""
    if not isinstance(source, Corpus):
        source = read_quietly(source)
        announce(source._facts["notes"])
    return source


def is_a_path(text: str) -> bool:
    """Return True if a string that could be text is meant as a path: it names a file, or looks like a file's name."""
    if os.path.isfile(os.path.expanduser(text)):
        return True
    is_one_word = len(text.split()) == 1
    ending = os.path.splitext(text)[1].lower()
    has_known_ending = ending != "" and ending in (*FORMATS, ".zip", ".gz")
    is_folder = "/" in text and os.path.isdir(os.path.expanduser(text))
    return is_one_word and (has_known_ending or is_folder)


def report_markers(data: Data, tokenizer: Tokenizer) -> None:
    blocks = data._blocks() if isinstance(data, Corpus) else [data._turns]
    announce(unknown_markers(blocks, tokenizer.added_tokens, data.name))


def fingerprint(data: Data) -> str:
    """Return a hash of the content. Stored runs are found by it, so it must never change."""
    if isinstance(data, Corpus):
        return data._digest
    digest = hashlib.sha256()
    for dialogue in data:
        digest.update(
            ascii((dialogue.turns, dialogue.persona, dialogue.replies, sorted(dialogue.distractors.items()))).encode()
        )
        if dialogue.reasoning or dialogue.tool_steps or dialogue.tools:
            digest.update(ascii((dialogue.reasoning, dialogue.tool_steps, dialogue.tools)).encode())
    return digest.hexdigest()


def size_in_bytes(corpus: Corpus) -> int:
    return corpus._bytes

"""What training asks of its data: reading it, and its fingerprint."""

import hashlib
import os
from pathlib import Path
from typing import Any

from ..display import counted
from ..errors import notice
from ..tokenizer import Tokenizer
from .corpus import Corpus, read_quietly
from .dialogues import Dialogues, holds_dialogues, read_dialogues
from .formats import FORMATS
from .notes import announce, unknown_markers
from .sources import has_splits

Data = Corpus | Dialogues


def load_data(data: Any, validation: Any, *, dialogues: bool) -> tuple[Data, Data | float | None]:
    """The data, and the validation data or its share. Unless `dialogues` are needed, the data shows its own kind."""
    split = next((name for name in ("validation", "valid", "val", "dev") if has_splits(data) and name in data), None)
    if split and validation is None and "train" in data:
        data, validation = {name: each for name, each in data.items() if name != split}, data[split]
    if not isinstance(data, Data):
        source, recognised = data, not dialogues and holds_dialogues(data)
        data = read_dialogues(source) if dialogues or recognised else _read(source)
        if recognised and isinstance(source, str | os.PathLike):
            found = f"{Path(source).name} holds {counted(len(data), 'dialogue')}"
            remedy = " To train on it as plain text, pass gpt2nb.read(path)." if str(source).endswith(".txt") else ""
            notice(f"{found}, so the model learns to chat.{remedy}")
    if not isinstance(validation, float | None):
        validation = read_dialogues(validation) if isinstance(data, Dialogues) else _read(validation)
    return data, validation


def _read(source: Any) -> Corpus:
    """`read`, but it leaves markers to `report_markers`, which knows the model's own."""
    if not isinstance(source, Corpus):
        source = read_quietly(source)
        announce(source._facts["notes"])
    return source


def is_a_path(text: str) -> bool:
    """Return True if a string that could be text is meant as a path: it names a file, or looks like a file's name."""
    if os.path.isfile(os.path.expanduser(text)):
        return True
    is_one_word = len(text.split()) == 1
    has_known_ending = (ending := os.path.splitext(text)[1].lower()) and ending in (*FORMATS, ".zip", ".gz")
    return is_one_word and bool(has_known_ending or ("/" in text and os.path.isdir(os.path.expanduser(text))))


def report_markers(data: Data, tokenizer: Tokenizer) -> None:
    blocks = data._blocks() if isinstance(data, Corpus) else [data._turns]
    announce(unknown_markers(blocks, tokenizer.added_tokens, data.name))


def fingerprint(data: Data) -> str:
    """A hash of the content. Stored runs are found by it, so it must never change."""
    if isinstance(data, Corpus):
        return data._digest
    digest = hashlib.sha256()
    for each in data:
        digest.update(ascii((each.turns, each.persona, each.replies, sorted(each.distractors.items()))).encode())
        if each.reasoning or each.tool_steps or each.tools:
            digest.update(ascii((each.reasoning, each.tool_steps, each.tools)).encode())
    return digest.hexdigest()


def size_in_bytes(corpus: Corpus) -> int:
    return corpus._bytes

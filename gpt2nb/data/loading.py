"""What training asks of its data: reading it, an example, its fingerprint, and which dialogues to hold out."""

import hashlib
import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..display import counted
from ..errors import notice
from ..tokenizer import Tokenizer
from .batches import held_out
from .conversations import Conversations
from .corpus import Corpus, read_quietly
from .dialogues import Dialogues, holds_dialogues, read_dialogues
from .notes import Preview, announce, example_rows, excerpt, learned, unknown_markers
from .sources import has_splits
from .turns import Dialogue
from .windows import VALIDATION_SHARE, Windows

Data = Corpus | Dialogues

_MOST_HELD_OUT_DIALOGUES = 100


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
            notice(f"{found}, so the model learns to chat. To train on it as plain text, pass gpt2nb.read(path).")
    if not isinstance(validation, float | None):
        validation = read_dialogues(validation) if isinstance(data, Dialogues) else _read(validation)
    return data, validation


def _read(source: Any) -> Corpus:
    """`read`, but it leaves markers to `report_markers`, which knows the model's own."""
    if not isinstance(source, Corpus):
        source = read_quietly(source)
        announce(source._facts["notes"])
    return source


def report_markers(data: Data, tokenizer: Tokenizer) -> None:
    blocks = data._blocks() if isinstance(data, Corpus) else [data._turns]
    announce(unknown_markers(blocks, tokenizer.added_tokens, data.name))


def example(data: Data, tokenizer: Tokenizer, rows: Windows | Conversations) -> Preview:
    """The first example as the model will see it, with the part that is learned marked."""
    if isinstance(rows, Conversations):
        parts = [(excerpt(text, 400), is_learned) for text, is_learned in rows.example()]
        shown = "".join(learned(text) if is_learned else text for text, is_learned in parts[:16])
        texts = [shown + "..." if len(parts) > 16 else shown]
    else:
        assert isinstance(data, Corpus)
        texts = data._examples(1, tokenizer.decode([tokenizer.start_id]), tokenizer.decode([tokenizer.eos_id]))
    return Preview(f"What the model sees of {data.name}", example_rows(texts))


def fingerprint(data: Data) -> str:
    """A hash of the content. Stored runs are found by it, so it must never change."""
    if isinstance(data, Corpus):
        return data._digest
    digest = hashlib.sha256()
    for each in data:
        digest.update(ascii((each.turns, each.persona, each.replies, sorted(each.distractors.items()))).encode())
    return digest.hexdigest()


def size_in_bytes(corpus: Corpus) -> int:
    return corpus._bytes


def split_dialogues(
    dialogues: Dialogues, validation: Dialogues | float | None, seed: int
) -> tuple[list[Dialogue], list[Dialogue]]:
    """Those to train on, and those to validate on."""
    if isinstance(validation, Dialogues):
        return list(dialogues), list(validation)
    share = min(VALIDATION_SHARE, _MOST_HELD_OUT_DIALOGUES / len(dialogues)) if validation is None else validation
    # Tables often hold each dialogue many times, one turn longer in each row. Such rows must stay together.
    groups = np.cumsum([0, *(not _continues(*pair) for pair in pairwise(dialogues))])
    count = int(groups[-1]) + 1
    if not share or count < 2:
        return list(dialogues), []
    marked = list(zip(dialogues, held_out(count, share * count, seed)[groups]))
    return [each for each, held in marked if not held], [each for each, held in marked if held]


def _continues(before: Dialogue, after: Dialogue) -> bool:
    """Whether a dialogue with one reply goes on from the last two turns of the one before."""
    return len(after.replies) == 1 and before.turns[-2:] in list(pairwise(after.turns[:-1]))

"""The data that `run.evaluate` judges on: read as the run's was, and without what the model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from ...batching.rows import Rows, make_rows, rows_of_ids
from ...batching.tokens import tokenize
from ...data.copying import find_copies
from ...data.corpus import Corpus
from ...data.dialogues import holds_dialogues
from ...data.loading import Data, fingerprint, prompts_alike, read_alike
from ...data.read.decoding import END
from ...data.turns import Dialogue
from ...errors import Error
from ...runs.description import Description
from ...runs.held_out import HeldOut, Stage, exchanges
from ...tokenizer import Tokenizer

_COPIED_WORDS = 12  # in a row, from which a passage counts as one of the training text
_MEMORISED = "so these figures show what was memorised, and not how the model does on new data."


@dataclass
class Exam:
    """Data to judge on: dialogues, or rows of plain text."""

    name: str
    dialogues: Sequence[Dialogue] = ()
    text: Rows | None = None
    is_validation: bool = False
    seen: int = 0
    """How many of the replies or rows that it was given the model was trained on."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_held_out(cls, held_out: HeldOut | None) -> "Exam":
        if held_out is None:
            raise Error(
                "This run's folder does not have its held-out data. Pass data to evaluate, or make the same finetune "
                "call again, which writes it anew."
            )
        if held_out.is_too_large:
            raise Error("This run's validation data was too large to keep. Pass it, or a part of it, to evaluate.")
        if not held_out.dialogues and not held_out.rows:
            raise Error("This run held out no data. Pass some that it has not seen: run.evaluate('test.csv').")
        text = rows_of_ids(held_out.rows) if held_out.rows else None
        return cls("its held-out data", held_out.dialogues, text, is_validation=True)

    @classmethod
    def of_data(cls, given: object, description: Description, tokenizer: Tokenizer, held_out: HeldOut) -> "Exam":
        """Read the user's data with the options of the run's."""
        data = given if isinstance(given, Data) else _read(given, description, held_out)
        sources = description.identity.sources
        exam = cls(data.name, is_validation=fingerprint(data) == sources["validation"].fingerprint)
        if not isinstance(data, Corpus):
            return replace(exam, dialogues=list(data))
        exam.text = make_rows(tokenize(data, tokenizer), description.settings["context"])
        if fingerprint(data) == sources["data"].fingerprint:
            exam.seen = len(exam.text)
            exam.notes.append(f"The run trained on this data, {_MEMORISED}")
        return exam

    def unseen(self, stages: Sequence[Stage], tokenizer: Tokenizer) -> "Exam":
        """Leave out what these runs trained on, and say so. If that is all, it stays, with a warning."""
        if self.seen or not stages:
            return self
        if self.text:
            is_seen = _seen_rows(self.text, stages, tokenizer)
            kept = replace(self, text=replace(self.text, spans=self.text.spans[~np.array(is_seen)]))
        else:
            trained = set(stages[-1].held_out.trained)
            is_seen = [each in trained for each in exchanges(self.dialogues)]
            kept = replace(self, dialogues=[part for each in self.dialogues for part in _without(each, trained)])
        seen = sum(is_seen)
        if not seen:
            return self
        who = "The run or an earlier stage" if stages[-1].held_out.earlier else "The run"
        found = f"{who} trained on {seen:,} of these {len(is_seen):,} {'rows of text' if self.text else 'replies'}"
        if all(is_seen):
            return replace(self, seen=seen, notes=[*self.notes, f"{found}, {_MEMORISED}"])
        note = f"{found}. Those are left out, and the figures are for the other {len(is_seen) - seen:,}."
        return replace(kept, seen=seen, notes=[*self.notes, note])


def _read(source: object, description: Description, held_out: HeldOut) -> Data:
    if description.settings["objective"] == "grpo":
        return prompts_alike(source, held_out.reading)
    chats = description.identity.chats
    if not chats and not held_out.reading and holds_dialogues(source):
        chats = True
    return read_alike(source, held_out.reading, chats)


def _without(dialogue: Dialogue, trained: set[int]) -> list[Dialogue]:
    """Return, in a list, the dialogue with only its unseen replies to be judged. It is empty if there are none."""
    checksums = zip(sorted(dialogue.replies), exchanges([dialogue]))
    replies = tuple(index for index, checksum in checksums if checksum not in trained)
    return [replace(dialogue, replies=replies)] if replies else []


def _seen_rows(rows: Rows, stages: Sequence[Stage], tokenizer: Tokenizer) -> list[bool]:
    """Return for each row whether at least half of it is in the text of a stage, outside what that held out."""
    texts = [_text_of(rows.ids_of(index)[:-1], tokenizer) for index in range(len(rows))]
    whole = "".join(texts)
    is_trained = np.zeros(len(whole), bool)
    for held_out, data in stages:
        if isinstance(data, Corpus):
            is_own = np.zeros(len(whole), bool)
            for start, end in data.copied(whole, _COPIED_WORDS).spans:
                is_own[start:end] = True
            for start, end in _spans_held_out(whole, held_out, tokenizer) if is_own.any() else ():
                is_own[start:end] = False
            is_trained |= is_own
    edges = [0, *accumulate(map(len, texts))]
    return [2 * int(is_trained[start:end].sum()) >= end - start for start, end in pairwise(edges)]


def _spans_held_out(text: str, held_out: HeldOut, tokenizer: Tokenizer) -> Sequence[tuple[int, int]]:
    """Find what of a text is in the part that a run split off from its data."""
    if not held_out.is_split_off:
        return ()
    stream = "".join(_text_of(ids[:-1], tokenizer) for ids in held_out.rows).encode("utf-8", "replace")
    return find_copies(text, lambda: [stream.replace(b"\n\n", END) + END], _COPIED_WORDS).spans


def _text_of(ids: list[int], tokenizer: Tokenizer) -> str:
    """Return a row's text, with blank lines between its records."""
    text = tokenizer.decode(ids)
    for marker in (tokenizer.start_id, tokenizer.eos_id):
        text = text.replace(tokenizer.decode([marker]), "\n\n")
    return text

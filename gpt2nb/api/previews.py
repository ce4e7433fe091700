"""What a run shows of its rows: the first example, a prompt for samples, and what the rows could not keep."""

import re
from collections import Counter

from ..batching.groups import Groups
from ..batching.rows import Rows
from ..data.corpus import Corpus
from ..data.loading import Data
from ..data.notes import Preview, example_rows, learned
from ..display import counted, shortened
from ..tokenizer import Tokenizer
from ..training.reinforcement import Tasks

_SHOWN_PARTS = 16
_SHOWN_CHARACTERS = 400
_PROMPT_WORDS = 4
_PROMPT_CHARACTERS = 40
_LOSSES = {
    "prompt": "context={context} is too short for {prompts}, whose middles are left out. {remedy}",
    "ending": "context={context} is too short for {replies}, whose ends are not learned. {remedy}",
    "history": "context={context} is too short for the oldest turns before {replies}, so those are left out there.",
    "tools": "Did not learn {replies} with tool use, as this model's turn format has no place for the call.",
    "rejected": "Left out {replies} with no different rejected reply to be preferred to.",
    "reasoning": "Left out the reasoning of {replies}, since this model's turn format has no place for it.",
}


def preview(data: Data, rows: Rows | Groups | Tasks, tokenizer: Tokenizer) -> Preview:
    """Show the first example as the model will see it, with the part that is learned marked."""
    parts = rows.first_row()
    last_ids, _ = parts[-1]
    if isinstance(data, Corpus) and tokenizer.eos_id in last_ids:  # the row's other records are left out
        first_end = last_ids.index(tokenizer.eos_id)
        parts[-1] = last_ids[: first_end + 1], True
    text = ""
    for ids, is_learned in parts[:_SHOWN_PARTS]:
        piece = shortened(tokenizer.continuation(ids) if text else tokenizer.decode(ids), _SHOWN_CHARACTERS)
        text += learned(piece) if is_learned else piece
    more = "..." if len(parts) > _SHOWN_PARTS else ""
    if isinstance(rows, Tasks):
        more = learned("the model's own reply")
    return Preview(f"What the model sees of {data.name}", example_rows([text + more]))


def first_words(parts: list[Rows], tokenizer: Tokenizer) -> str:
    """Return a prompt for samples: the first words of a line in a part's first row. A rule such as === has none."""
    lines = [line for rows in parts if rows for line in _lines_of_first_row(rows, tokenizer)]
    starts = [line.split()[:_PROMPT_WORDS] for line in lines if any(map(str.isalpha, line))]
    words = max(starts, key=len, default=" ".join(lines).split()[:_PROMPT_WORDS])
    while len(words) > 1 and len(" ".join(words)) > _PROMPT_CHARACTERS:
        words.pop()
    return " ".join(words)[:_PROMPT_CHARACTERS]  # which cuts only a text without spaces


def _lines_of_first_row(rows: Rows, tokenizer: Tokenizer) -> list[str]:
    """Return the row's lines, without a word that its start or end may cut. One that began earlier comes last."""
    ids = rows.ids_of(0)
    text = tokenizer.decode([each for each in ids if each not in (tokenizer.start_id, tokenizer.eos_id)])
    text = text.strip("\ufffd")  # half a character
    if ids[-1] != tokenizer.eos_id:
        text = re.sub(r"\s\S*\Z", "", text)
    if ids[0] == tokenizer.start_id:
        return text.split("\n")
    first, *others = text.split("\n")
    return [*others, first.partition(" ")[2] or first]


def report_of(lost: Counter[str], context: int, window: int) -> list[str]:
    """Return a sentence for each kind of thing that the rows could not keep."""
    remedy = f"Raise it, up to {window:,}." if context < window else "The model reads no more, so shorten them."
    lines = []
    for kind, sentence in _LOSSES.items():
        if count := lost[kind]:
            replies = "1 reply" if count == 1 else f"{count:,} replies"
            lines.append(
                sentence.format(prompts=counted(count, "prompt"), replies=replies, context=context, remedy=remedy)
            )
    return lines

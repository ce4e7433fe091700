"""Preparing the data for one model: the split, the context, and the rows to train and validate on."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from datetime import date

import numpy as np

from ..data.corpus import Corpus
from ..data.dialogues import Dialogues
from ..data.loading import Data
from ..data.notes import Preview, announce, example_rows, excerpt, learned
from ..data.ranking import Distractors
from ..data.rows import Rows, make_rows, next_power_of_two
from ..data.split import Span, choose_held_out, dialogues_in, the_rest
from ..data.tokens import Tokens, tokenize
from ..data.turn_format import TurnFormat
from ..data.turns import Dialogue
from ..display import counted
from ..errors import Error, notice
from ..runs import format1
from ..settings import CONTEXT, Settings
from ..tokenizer import Tokenizer
from ..widgets.progress import tokenizing

SHORTEST_CONTEXT = 32

_LONGEST_BY_CHOICE = 2048
"""A longer document or dialogue is spread over several rows. Only a prompt and its reply make the context longer."""
_ROWS_OF_SMALL_DATA = 64
_CONTEXT_MULTIPLE = 64
_SHOWN_PARTS, _SHOWN_CHARACTERS = 16, 400
_LOSSES = {
    "prompt": "context={context} is too short for {prompts}, whose middles are left out. {remedy}",
    "ending": "context={context} is too short for {replies}, whose ends are not learned. {remedy}",
    "history": "context={context} is too short for the oldest turns before {replies}, so those are left out there.",
    "tools": "Did not learn {replies} after a tool's result, as this model's turn format has no place for the call.",
    "reasoning": "Left out the reasoning of {replies}, since this model's turn format has no place for it.",
}


@dataclass(frozen=True)
class Examples:
    """The data as rows, and what was chosen on the way."""

    training: Rows
    validation: Rows
    context: int
    held_out: list[Span]
    prompt: str | bool
    """For samples. True is none."""
    prose_tokens: int = 0
    """How many tokens there are, if the data is running text and not short records or dialogues."""

    @property
    def width(self) -> int:
        return max(each.width for each in (self.training, self.validation) if each)


def text_examples(
    data: Corpus,
    validation: Data | float | None,
    tokenizer: Tokenizer,
    window: int,
    settings: Settings,
    stored: dict[str, str] | None,
) -> Examples:
    """Prepare text or records. `stored` is what the run recorded, if it has begun."""
    with tokenizing() as report:
        tokens = tokenize(data, tokenizer, report)
        other = tokenize(validation, tokenizer, report) if isinstance(validation, Corpus) else None
    context = settings.context or min(_text_context(tokens), window)
    too_long = np.diff(tokens.starts) > context
    if 0 < too_long.mean() < 0.5:  # where most are, they are documents to be read in parts
        records = counted(int(too_long.sum()), "record")
        notice(f"context={context} is too short for {records}, whose later parts are learned without their starts.")
    held_out = _held_out(tokens, validation, settings.seed, stored)
    training = make_rows(tokens, context, the_rest(tokens, held_out))
    held = make_rows(other, context) if other else make_rows(tokens, context, held_out)
    # Samples start from nothing where the model sees many beginnings, and else from a passage of the text.
    prompt = True if data.records else _first_words(held or training, tokenizer)
    is_prose = not data.records or len(tokens.ids) / len(data) > CONTEXT
    return Examples(training, held, context, held_out, prompt, len(tokens.ids) if is_prose else 0)


def dialogue_examples(
    data: Dialogues,
    validation: Data | float | None,
    turns: TurnFormat,
    window: int,
    settings: Settings,
    stored: dict[str, str] | None,
) -> Examples:
    """Prepare dialogues. `stored` is what the run recorded, if it has begun."""
    dialogues = list(data)
    held_out = _held_out(dialogues, validation, settings.seed, stored)
    to_train = list(dialogues_in(dialogues, the_rest(dialogues, held_out)))
    to_validate = list(validation if isinstance(validation, Dialogues) else dialogues_in(dialogues, held_out))

    def rows_of(part: list[Dialogue], wrong_replies_from: list[Dialogue], context: int) -> Rows:
        ranks = settings.head == "double"
        distractors = Distractors(wrong_replies_from, settings.candidates - 1, settings.seed) if ranks else None
        return make_rows(part, context, turns=turns, replies_only=settings.replies_only, distractors=distractors)

    def both(context: int) -> tuple[Rows, Rows]:
        """Training never sees a held-out reply, even as a wrong one."""
        return rows_of(to_train, to_train, context), rows_of(to_validate, to_train + to_validate, context)

    context = tried = settings.context or min(_LONGEST_BY_CHOICE, window)
    training, held = both(tried)
    if not settings.context:
        needed = math.ceil(max(training.needed, held.needed) / _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
        context = min(max(needed, CONTEXT), window)
        if context > tried:
            training, held = both(context)

    if held_out and held and not training:  # all that can be learned was held out
        return dialogue_examples(data, 0.0, turns, window, settings, None)
    lines = _report(training.lost + held.lost, context, window)
    if not training:
        raise Error(f"{data.name} has no reply to train on. {' '.join(lines)} Choose another model, or other data.")
    announce(lines)
    return Examples(training, held, context, held_out, (to_validate or to_train)[0].turns[0])


def first_date(stored: dict[str, str] | None) -> date:
    """Return the day on which the run began, for a chat template that writes it."""
    return date.fromisoformat(stored["date"]) if stored and "date" in stored else date.today()


def record(examples: Examples, today: date) -> dict[str, str]:
    """Return what a run must store, to make the same rows when it resumes."""
    return {"held_out": json.dumps(examples.held_out, separators=(",", ":")), "date": today.isoformat()}


def preview(data: Data, rows: Rows, tokenizer: Tokenizer) -> Preview:
    """Show the first example as the model will see it, with the part that is learned marked."""
    parts = rows.first_row()
    if isinstance(data, Corpus) and tokenizer.eos_id in (ids := parts[-1][0]):
        parts[-1] = ids[: ids.index(tokenizer.eos_id) + 1], True  # the row's other records are left out
    text = ""
    for ids, is_learned in parts[:_SHOWN_PARTS]:
        piece = excerpt(tokenizer.continuation(ids) if text else tokenizer.decode(ids), _SHOWN_CHARACTERS)
        text += learned(piece) if is_learned else piece
    more = "..." if len(parts) > _SHOWN_PARTS else ""
    return Preview(f"What the model sees of {data.name}", example_rows([text + more]))


def _report(lost: Counter[str], context: int, window: int) -> list[str]:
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


def _held_out(
    examples: Tokens | list[Dialogue], validation: Data | float | None, seed: int, stored: dict[str, str] | None
) -> list[Span]:
    if isinstance(validation, Data):
        return []
    if stored is None:
        return choose_held_out(examples, validation, seed)
    if "held_out" not in stored:
        return format1.held_out_spans(examples, validation, seed)
    # Where the data has changed, the trainer refuses the call. Until then the spans must lie within it.
    ((_, last),) = the_rest(examples, [])
    return [(start, end) for start, end in json.loads(stored["held_out"]) if end <= last and end - start < last]


def _text_context(tokens: Tokens) -> int:
    """Choose a context that holds nearly all records.

    Few short records get a short one, so that an epoch has several steps. A continuous text never does: a model that is
    tuned on snippets gets worse at reading pages.
    """
    lengths = np.diff(tokens.starts)
    if len(lengths) == 1 or np.median(lengths) > _LONGEST_BY_CHOICE:
        return CONTEXT
    usual = int(np.percentile(lengths[lengths <= _LONGEST_BY_CHOICE], 99, method="higher"))
    for_several_steps = min(math.ceil(len(tokens.ids) / _ROWS_OF_SMALL_DATA), CONTEXT)
    return next_power_of_two(max(usual, for_several_steps, SHORTEST_CONTEXT))


def _first_words(rows: Rows, tokenizer: Tokenizer) -> str:
    """Return the first words of a line in the first row, as a prompt for samples."""
    text = tokenizer.decode(rows.first_row()[-1][0]).replace(tokenizer.decode([tokenizer.eos_id]), "")
    lines = [line for line in text.splitlines() if line.strip()]
    whole_line = "".join(lines[1:2] or lines)
    return " ".join(whole_line.split()[:4])[:40]

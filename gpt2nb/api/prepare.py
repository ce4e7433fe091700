"""Preparing the data for one model: the split, the context, and the rows to train and validate on."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise
from typing import Any

import numpy as np

from ..batching.distractors import Distractors
from ..batching.groups import preference_groups
from ..batching.rows import Rows, make_rows, next_power_of_two
from ..batching.split import Span, choose_held_out, dialogues_in, the_rest
from ..batching.tokens import Tokens, tokenize
from ..batching.turn_format import SEGMENT_TOKENS
from ..data.corpus import Corpus
from ..data.dialogues import Dialogues
from ..data.loading import Data, instruction_of, report_markers, size_in_bytes
from ..data.notes import announce
from ..data.turns import Dialogue
from ..display import counted
from ..errors import Error, notice
from ..generation.asker import Asker, as_taught
from ..model.config import Config
from ..model.grow import untrained_tokens
from ..runs import older_formats
from ..runs.description import SEEN, Description
from ..runs.folder import RunFolder
from ..runs.held_out import MOST_DIALOGUES, MOST_TOKENS, HeldOut, exchanges, sample_of
from ..settings import Settings
from ..tokenizer import Tokenizer
from ..training.defaults import CONTEXT, SHORTEST_CONTEXT
from ..training.reinforcement import Tasks
from ..widgets.progress import tokenizing
from .model_source import ModelSource
from .previews import first_words, report_of

_LONGEST_BY_CHOICE = 2048
"""A longer document or dialogue is spread over several rows. Only a prompt and its reply make the context longer."""
_ROWS_OF_SMALL_DATA = 64
_CONTEXT_MULTIPLE = 64
_SMALL_TEXT_BYTES = 10**5


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """The data as rows, and what was chosen on the way."""

    training: Any
    validation: Any
    """Both are `Rows` or, for preferences and for a reward, `Groups` and `Tasks`."""
    context: int
    held_out: list[Span]
    to_evaluate: HeldOut
    config: Config
    """The model's, with any head and tokens that this data adds."""
    tokenizer: Tokenizer
    prompt: str | bool
    """The prompt for samples. True means samples with no prompt."""
    prose_tokens: int = 0
    """How many tokens there are, if the data is running text and not short records or dialogues."""
    first_date: date
    """The day on which the run began, for a chat template that writes it."""

    def record(self) -> dict[str, str]:
        """Return what a run must store, to make the same rows when it resumes."""
        chosen = {"held_out": json.dumps(self.held_out, separators=(",", ":")), "date": self.first_date.isoformat()}
        trained = set(self.to_evaluate.trained)
        seen = sum(each in trained for each in exchanges(self.to_evaluate.dialogues))
        return chosen | ({SEEN: str(seen)} if seen else {})


def prepare(
    data: Data,
    validation: Data | float | None,
    source: ModelSource,
    settings: Settings,
    folder: RunFolder,
    stored: Description | None,
) -> Prepared:
    """Split the data, choose the context, and make rows. `stored` describes the run in `folder`, if that has begun."""
    assert source.tokenizer is not None, "the source is pinned"
    config = replace(source.config.with_head(settings.head), untrained=False, label_temperature=0.0)
    freezes_embeddings = settings.lora or settings.freeze
    if not freezes_embeddings:  # then new tokens learn as all others do
        config = replace(config, new_tokens=())
    recorded = stored.rows if stored else None

    if isinstance(data, Corpus):
        config = replace(config, labels=(), instruction="")
        prepared = _prepare_text(data, validation, config, source.tokenizer, settings, recorded)
    else:
        config, tokenizer = _for_dialogues(config, source.tokenizer, data, settings)
        prepared = _prepare_dialogues(data, validation, config, tokenizer, settings, recorded)
        # A checkpoint's config has them already, and so may that of an adapter that goes on.
        is_settled = folder.checkpoints.listed() or (source.start_adapter and config.new_tokens)
        if freezes_embeddings and not is_settled:
            prepared = replace(prepared, config=prepared.config.with_new_tokens(_untrained_tokens(source, prepared)))
    if not folder.checkpoints.listed() and not source.start_adapter and _has_idle_tokens(prepared):
        prepared = replace(prepared, config=replace(prepared.config, new_tokens=()))
    report_markers(data, prepared.tokenizer)
    to_evaluate = replace(prepared.to_evaluate, reading=dict(data.reading), is_split_off=bool(prepared.held_out))
    if source.stages:
        to_evaluate = to_evaluate.after(source.stages[-1].held_out)
    elif stored and (kept := HeldOut.read(folder.path)) and kept.earlier:  # the earlier stage's folder is gone
        to_evaluate = replace(to_evaluate, trained=kept.trained, taught=kept.taught, earlier=kept.earlier)
    return replace(prepared, to_evaluate=to_evaluate)


def _has_idle_tokens(prepared: Prepared) -> bool:
    """Return True if the vocabulary grew only by tokens that the data never uses. An adapter then leaves them out."""
    config = prepared.config
    if not config.new_tokens or config.new_tokens[1] != config.vocab_size or config.segments:
        return False
    return bool(prepared.training.token_ids.max() < config.new_tokens[0])


def is_small(data: Data) -> bool:
    """Return True if the data may well make rows that are shorter than the context."""
    return isinstance(data, Dialogues) or size_in_bytes(data) < _SMALL_TEXT_BYTES


def _prepare_text(
    data: Corpus,
    validation: Data | float | None,
    config: Config,
    tokenizer: Tokenizer,
    settings: Settings,
    recorded: dict[str, str] | None,
) -> Prepared:
    with tokenizing() as report:
        tokens = tokenize(data, tokenizer, report)
        own_validation = tokenize(validation, tokenizer, report) if isinstance(validation, Corpus) else None
    context = settings.context or min(_text_context(tokens), config.n_positions)
    too_long = np.diff(tokens.starts) > context
    if 0 < too_long.mean() < 0.5:  # where most are, they are documents to be read in parts
        records = counted(int(too_long.sum()), "record")
        notice(f"context={context} is too short for {records}, whose later parts are learned without their starts.")

    held_out = _held_out(tokens, validation, settings.seed, recorded)
    training = make_rows(tokens, context, the_rest(tokens, held_out))
    held = make_rows(own_validation, context) if own_validation else make_rows(tokens, context, held_out)
    is_prose = not data.records or len(tokens.ids) / len(data) > CONTEXT
    return Prepared(
        training=training,
        validation=held,
        context=context,
        held_out=held_out,
        to_evaluate=_held_out_text(held),
        config=config,
        tokenizer=tokenizer,
        # Samples start from nothing where the model sees many beginnings, and else from a passage of the text.
        prompt=True if data.records else first_words([held, training], tokenizer),
        prose_tokens=len(tokens.ids) if is_prose else 0,
        first_date=_first_date(recorded),
    )


def _held_out_text(rows: Rows) -> HeldOut:
    if len(rows) * rows.width > MOST_TOKENS:
        return HeldOut(is_too_large=True)
    return HeldOut(rows=[rows.ids_of(index) for index in range(len(rows))])


def _prepare_dialogues(
    data: Dialogues,
    validation: Data | float | None,
    config: Config,
    tokenizer: Tokenizer,
    settings: Settings,
    recorded: dict[str, str] | None,
) -> Prepared:
    window = config.n_positions
    most = (settings.context or window) // 2
    if (settings.max_new_tokens or 0) > most:
        raise Error(f"max_new_tokens may be {most:,} at most, which is half of what the model reads. Lower it.")
    first_date = _first_date(recorded)
    asker = Asker.of(config, tokenizer, {"max_new_tokens": settings.max_new_tokens}, day=first_date)
    dialogues = list(data)
    held_out = [] if settings.memorize else _held_out(dialogues, validation, settings.seed, recorded)
    to_train = list(dialogues_in(dialogues, the_rest(dialogues, held_out)))
    to_validate = list(validation if isinstance(validation, Dialogues) else dialogues_in(dialogues, held_out))

    def rows_of(part: list[Dialogue], wrong_replies_from: list[Dialogue], context: int) -> Any:
        if settings.objective == "dpo":
            return preference_groups(asker.exchanges(part), asker.turns, context, config.takes_masks)
        if settings.objective == "grpo":
            return Tasks.of(part, replace(asker, window=context), settings.samples or 0, config.takes_masks)
        ranks = settings.head == "double"
        distractors = Distractors(wrong_replies_from, settings.candidates - 1, settings.seed) if ranks else None
        as_asked = list(map(asker.completed, part))
        return make_rows(as_asked, context, None, asker.turns, settings.replies_only, distractors)

    def both(context: int) -> tuple[Any, Any]:
        """Return the training and the validation rows. Training never sees a held-out reply, even as a wrong one."""
        return rows_of(to_train, to_train, context), rows_of(to_validate, to_train + to_validate, context)

    first_try = settings.context or min(_LONGEST_BY_CHOICE, window)
    training, held = both(first_try)
    needed = math.ceil(max(training.needed, held.needed) / _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
    context = settings.context or min(max(needed, CONTEXT), window)
    if context > first_try:
        training, held = both(context)

    if held_out and held and not training:  # all that can be learned was held out, so hold nothing out
        return _prepare_dialogues(data, 0.0, config, tokenizer, settings, None)
    lines = report_of(training.lost + held.lost, context, window)
    if not training and settings.objective == "dpo":
        raise Error(
            f"objective='dpo' learns from pairs of replies, and {data.name} has none. Give each record a 'prompt', "
            "a 'chosen' reply and a different 'rejected' one."
        )
    if not training:
        raise Error(f"{data.name} has no reply to train on. {' '.join(lines)} Choose another model, or other data.")
    announce(lines)
    with_rejected = sum(bool(each.rejected) for each in dialogues)
    if with_rejected and not settings.objective:
        notice(
            f"{data.name} has {counted(with_rejected, 'rejected answer')}, and only the chosen ones are learned. "
            "To learn from both, pass objective='dpo'."
        )
    if settings.memorize:  # what was taught is what is asked
        held = training
        to_validate = to_train
    return Prepared(
        training=training,
        validation=held,
        context=context,
        held_out=held_out,
        to_evaluate=HeldOut(
            list(map(asker.completed, to_validate)),
            trained=exchanges(to_train[:MOST_DIALOGUES]),
            taught=list(map(asker.completed, sample_of(to_train))),
        ),
        config=replace(config, longest_reply=max(config.longest_reply, training.longest_reply, held.longest_reply)),
        tokenizer=tokenizer,
        prompt=(to_validate or to_train)[0].turns[0],
        first_date=first_date,
    )


def _for_dialogues(config: Config, tokenizer: Tokenizer, data: Dialogues, wanted: Settings) -> tuple[Config, Tokenizer]:
    """Add the tokens that a ranking head needs, and note how the model is trained, so that it can be asked alike."""
    if wanted.head == "double" and not config.segments:
        tokenizer = tokenizer.with_tokens(SEGMENT_TOKENS)
        segments = tuple(tokenizer.encode(token)[0] for token in SEGMENT_TOKENS)
        if wanted.freeze:
            config = config.with_new_tokens(range(config.vocab_size, len(tokenizer)))
        config = replace(config, segments=segments, vocab_size=max(config.vocab_size, len(tokenizer)))
    if wanted.speakers is not None:
        config = replace(config, speakers=wanted.speakers)
    taught = replace(as_taught(config, tokenizer, list(data)), instruction=instruction_of(data.reading))
    if wanted.objective:  # which ranks replies, and gives no set of them to choose among
        taught = replace(taught, labels=config.labels)
    if wanted.objective == "grpo":  # the replies are the model's own, in the form that they had
        taught = replace(taught, thinking=config.thinking, answers_at_once=config.answers_at_once)
    _warn_of_labels_alike(taught.labels)
    return taught, tokenizer


def _warn_of_labels_alike(labels: Sequence[str]) -> None:
    for first, second in pairwise(sorted(labels, key=str.casefold)):
        if first.casefold() == second.casefold():
            notice(f"{first!r} and {second!r} are learned as two labels. If they are one, spell them alike.")


def _untrained_tokens(source: ModelSource, prepared: Prepared) -> range:
    """Find the added tokens in the rows that the model has never learned. Frozen, they keep it from ending a reply."""
    if source.weights is None:
        return range(0)
    added = np.array(list(prepared.tokenizer.added_tokens.values()))
    used = added[np.isin(added, prepared.training.token_ids)].tolist()
    return untrained_tokens(source.fetched(), prepared.tokenizer, used)


def _first_date(recorded: dict[str, str] | None) -> date:
    if recorded and "date" in recorded:
        return date.fromisoformat(recorded["date"])
    return date.today()


def _held_out(
    examples: Tokens | list[Dialogue], validation: Data | float | None, seed: int, stored: dict[str, str] | None
) -> list[Span]:
    """Return the spans to validate on. A run that has begun keeps those that it chose then."""
    if isinstance(validation, Data):
        return []
    if stored is None:
        return choose_held_out(examples, validation, seed)
    if "held_out" in stored:
        spans = json.loads(stored["held_out"])
    else:
        spans = older_formats.held_out_spans(examples, validation, seed)
    # Where the data has changed, the call is refused later. Until then the spans must lie within it.
    ((_, last),) = the_rest(examples, [])
    return [(start, end) for start, end in spans if end <= last and end - start < last]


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

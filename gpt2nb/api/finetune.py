"""`finetune`: a language model on text or dialogues. It builds a `Recipe`, and hands that to the `Trainer`."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.conversations import are_single_exchanges, have_reasoning
from ..data.corpus import Corpus
from ..data.dialogues import Dialogues
from ..data.loading import Data, fingerprint, load_data, report_markers, size_in_bytes
from ..data.rows import Rows
from ..data.templated import turn_format
from ..data.turn_format import SEGMENT_TOKENS
from ..errors import Error, notice
from ..files import Name
from ..memory import retreat
from ..memory.forecast import sizes
from ..memory.planner import checked_context, make_plan, with_head
from ..memory.timing import text_step_seconds
from ..model.base import CausalModel
from ..model.config import Config
from ..model.hub import fetch, local_folder
from ..model.untrained import untrained_tokens
from ..runs.description import Description, Source
from ..runtime.backends import Backend
from ..runtime.choice import choose_backend
from ..settings import DIALOGUE, Settings, announce_unread, for_prose, for_untrained, resolve
from ..tokenizer import Tokenizer
from ..training.tasks import TextTask
from .examples import SHORTEST_CONTEXT, dialogue_examples, first_date, preview, record, text_examples
from .language_model import LanguageModel
from .recipe import FoundRun, Recipe
from .run import Run
from .start import Start, find_start
from .trainer import OnEvent, Trainer

_SMALL_TEXT = 10**5  # bytes


def finetune(
    model: Name | LanguageModel | Run,
    data: object,
    out: Name | None = None,
    *,
    on_event: OnEvent | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Fine-tune a copy of `model` on `data`, in worker processes, and keep the run in the folder `out`.

    `data` is a path, a list of strings, or what `read` or `read_dialogues` gave. The same call again resumes.
    The usual settings are `steps`, `epochs` or `minutes`, `batch_size`, `context`, `lr`, `lora` and `memory`;
    docs/api.md lists them all.
    """
    recipe = _recipe(model, data, out, Settings.of(settings))
    return Trainer(recipe, on_event, progress).run()


def _recipe(model: Name | LanguageModel | Run, raw_data: object, out: Name | None, given: Settings) -> Recipe:
    backend = choose_backend(given.device, given.workers)
    if isinstance(model, str | os.PathLike) and Path(model).is_file():
        local_folder(model)  # which says that the model comes first, before the data is found wanting
    data, held_out = load_data(raw_data, given.validation, dialogues=given.head != "lm")
    if isinstance(data, Corpus) and (odd := [name for name in DIALOGUE if name in given.changed()]):
        raise Error(f"{odd[0]} is for dialogues, and this is plain text. Pass what gpt2nb.read_dialogues gives.")

    sources = {"data": _source(data), "validation": _source(held_out)}
    start = find_start(model, sources, out, given)
    checked_context(given.context or 1, start.config)
    found = FoundRun.find(out, start.identity(sources), given, backend)
    wanted = found.with_stored_defaults(given, "finetune")
    if start.config.untrained:
        wanted = _with_whole_window(wanted, start.config)
    if not found.stored:
        _refuse_what_cannot_fit(start, data, wanted, backend)

    start, tokenizer = start.settled(found)
    identity = replace(start.identity(sources), chats=isinstance(data, Dialogues))
    new_tokens = start.config.new_tokens if wanted.lora or wanted.freeze else ()  # or else all embeddings learn alike
    config = replace(with_head(start.config, wanted.head), untrained=False, new_tokens=new_tokens)
    stored = found.stored.rows if found.stored else None
    today = first_date(stored)
    if isinstance(data, Corpus):
        examples = text_examples(data, held_out, tokenizer, config.n_positions, wanted, stored)
    else:
        config, tokenizer = _for_dialogues(config, tokenizer, data, wanted)
        turns = turn_format(tokenizer, config.speakers, config.segments, config.thinking or None, today)
        examples = dialogue_examples(data, held_out, turns, config.n_positions, wanted, stored)
        if (wanted.lora or wanted.freeze) and not found.folder.checkpoints.listed():  # or else its config has them
            config = config.with_new_tokens(_untrained_tokens(start, tokenizer, examples.training))
    report_markers(data, tokenizer)

    prompt = examples.prompt if wanted.prompt is True else wanted.prompt
    wanted = replace(wanted, context=examples.context, prompt=prompt)
    if start.config.untrained:
        wanted = for_untrained(wanted, config.n_embd, len(examples.training))
    elif examples.prose_tokens:
        wanted = for_prose(wanted, examples.prose_tokens)
    settings = resolve(wanted, len(examples.training), backend.workers, backend.precisions)
    if not found.stored:
        announce_unread(given, settings, len(examples.training))
    name = start.source.name
    return Recipe(
        found=found,
        description=replace(Description.of(identity, given, wanted, settings), rows=record(examples, today)),
        backend=backend,
        given=given,
        settings=settings,
        task=TextTask(start.weights, config, tokenizer, isinstance(data, Dialogues), start.frozen),
        training=examples.training,
        validation=examples.validation or None,
        plans=retreat.by_forecast(name, config, examples.width, wanted, settings, backend, found.stored_plan),
        sizes=sizes(config, settings),
        data=data,
        example=preview(data, examples.training, tokenizer),
        step_seconds=partial(text_step_seconds, config, examples.training, backend),
    )


def _source(data: Data | float | None) -> Source:
    return Source(data.name, fingerprint(data)) if isinstance(data, Data) else Source(str(data), str(data))


def _with_whole_window(wanted: Settings, config: Config) -> Settings:
    """An untrained model learns only the positions that it is trained at."""
    for name in wanted.changed().keys() & {"lora", "freeze"}:
        raise Error(f"{name} builds on what a model already knows, and this one is untrained. Leave `{name}` out.")
    if wanted.context and wanted.context < config.n_positions:
        notice(
            f"The model reads {config.n_positions:,} tokens, but will learn only the first {wanted.context:,} "
            f"positions, and write badly beyond them. Make it with gpt2nb.new(..., context={wanted.context})."
        )
    return replace(wanted, context=wanted.context or config.n_positions)


def _refuse_what_cannot_fit(start: Start, data: Data, wanted: Settings, backend: Backend) -> None:
    """Before anything slow. Small data gets a short context and a small batch, so those count as their least."""
    shortest = min(SHORTEST_CONTEXT, start.config.n_positions)
    least = replace(wanted, context=wanted.context or shortest, batch_size=wanted.batch_size or 1)
    width = shortest if isinstance(data, Dialogues) or size_in_bytes(data) < _SMALL_TEXT else None
    leanest = make_plan(start.source.name, start.config, least, backend, width=width)
    if not leanest.fits and not leanest.fits_by_swapping:
        make_plan(start.source.name, start.config, wanted, backend).require_fit()


def _for_dialogues(config: Config, tokenizer: Tokenizer, data: Dialogues, wanted: Settings) -> tuple[Config, Tokenizer]:
    """Add the tokens that a ranking head needs, and note how the model is trained, so that `chat` can ask alike."""
    if wanted.head == "double" and not config.segments:
        tokenizer = tokenizer.with_tokens(SEGMENT_TOKENS)
        segments = tuple(tokenizer.encode(token)[0] for token in SEGMENT_TOKENS)
        if wanted.freeze:
            config = config.with_new_tokens(range(config.vocab_size, len(tokenizer)))
        config = replace(config, segments=segments, vocab_size=max(config.vocab_size, len(tokenizer)))
    if wanted.speakers is not None:
        config = replace(config, speakers=wanted.speakers)
    return replace(config, single_turn=are_single_exchanges(data), thinking=have_reasoning(data)), tokenizer


def _untrained_tokens(start: Start, tokenizer: Tokenizer, rows: Rows) -> range:
    """Find the added tokens in the rows that the model has never learned. Frozen, they keep it from ending a reply."""
    if start.weights is None:
        return range(0)
    added = np.array(list(tokenizer.added_tokens.values()))
    used = added[np.isin(added, rows.stream.ids)].tolist()
    weights = start.weights if isinstance(start.weights, CausalModel) else fetch(start.weights)
    return untrained_tokens(weights, tokenizer, used)

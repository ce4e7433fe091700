"""`finetune`: a language model on text or dialogues. It builds a `Recipe`, and hands that to the `Trainer`."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..data.conversations import SEGMENT_TOKENS, Conversations, Distractors
from ..data.corpus import Corpus
from ..data.dialogues import Dialogues
from ..data.loading import Data, example, fingerprint, load_data, report_markers, size_in_bytes, split_dialogues
from ..data.templated import conversations, turn_format
from ..data.tokens import tokenize
from ..data.turns import Dialogue
from ..data.windows import Windows, default_context, opening, split, whole
from ..display import counted
from ..errors import Error, notice
from ..files import Name
from ..memory import retreat
from ..memory.forecast import sizes
from ..memory.planner import checked_context, make_plan, with_head
from ..memory.timing import text_step_seconds
from ..model.config import Config
from ..model.hub import local_folder
from ..runs.description import Description, Source
from ..runtime.backends import Backend
from ..runtime.choice import choose_backend
from ..settings import CONTEXT, DIALOGUE, Settings, for_untrained, resolve
from ..tokenizer import Tokenizer
from ..training.tasks import TextTask
from ..widgets.progress import tokenizing
from .language_model import LanguageModel
from .recipe import FoundRun, Recipe
from .run import Run
from .start import Start, find_start
from .trainer import OnEvent, Trainer

_SHORTEST_CONTEXT = 32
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
    if isinstance(data, Corpus):
        rows = _text_rows(data, held_out, config, tokenizer, wanted)
    else:
        rows = _dialogue_rows(data, held_out, config, tokenizer, wanted)
    wanted = replace(wanted, context=rows.context, prompt=rows.prompt if wanted.prompt is True else wanted.prompt)
    report_markers(data, rows.tokenizer)
    if start.config.untrained:
        wanted = for_untrained(wanted, config.n_embd, len(rows.training))
    settings = resolve(wanted, len(rows.training), backend.workers, backend.precisions)
    name = start.source.name
    return Recipe(
        found=found,
        description=Description.of(identity, given, wanted, settings),
        backend=backend,
        given=given,
        settings=settings,
        task=TextTask(start.weights, rows.config, rows.tokenizer, isinstance(data, Dialogues), start.frozen),
        training=rows.training,
        validation=rows.validation or None,
        plans=retreat.by_forecast(name, rows.config, rows.width, wanted, settings, backend, found.stored_plan),
        sizes=sizes(rows.config, settings),
        data=data,
        example=example(data, rows.tokenizer, rows.training),
        step_seconds=partial(text_step_seconds, rows.config, rows.training, backend),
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
    shortest = min(_SHORTEST_CONTEXT, start.config.n_positions)
    least = replace(wanted, context=wanted.context or shortest, batch_size=wanted.batch_size or 1)
    width = shortest if isinstance(data, Dialogues) or size_in_bytes(data) < _SMALL_TEXT else None
    leanest = make_plan(start.source.name, start.config, least, backend, width=width)
    if not leanest.fits and not leanest.fits_by_swapping:
        make_plan(start.source.name, start.config, wanted, backend).require_fit()


@dataclass(frozen=True)
class _Rows:
    """The data as tokens, and what follows from it."""

    training: Windows | Conversations
    validation: Windows | Conversations
    config: Config
    tokenizer: Tokenizer
    context: int
    prompt: str | bool
    """For samples."""

    @property
    def width(self) -> int:
        return max(each.width for each in (self.training, self.validation) if each)


def _text_rows(data: Corpus, held_out: Any, config: Config, tokenizer: Tokenizer, wanted: Settings) -> _Rows:
    with tokenizing() as report:
        tokens = tokenize(data, tokenizer, report)
        other = tokenize(held_out, tokenizer, report) if isinstance(held_out, Corpus) else None
    context = wanted.context or min(default_context(tokens), config.n_positions)
    training, validation = split(tokens, data.records, 0.0 if other else held_out, wanted.seed)
    held = Windows(other, whole(other), context) if other else Windows(tokens, validation, context)
    # Samples start from nothing where the model sees many beginnings, and else from a passage of the text.
    prompt = True if data.records else opening(tokens, (validation or training)[0], tokenizer)
    return _Rows(Windows(tokens, training, context), held, config, tokenizer, context, prompt)


def _dialogue_rows(data: Dialogues, held_out: Any, config: Config, tokenizer: Tokenizer, wanted: Settings) -> _Rows:
    has_choice_head = wanted.head == "double"
    if has_choice_head and not config.segments:
        tokenizer = tokenizer.with_tokens(SEGMENT_TOKENS)
        segments = tuple(tokenizer.encode(token)[0] for token in SEGMENT_TOKENS)
        if wanted.freeze:
            config = config.with_new_tokens(range(config.vocab_size, len(tokenizer)))
        config = replace(config, segments=segments, vocab_size=max(config.vocab_size, len(tokenizer)))
    if wanted.speakers is not None:
        config = replace(config, speakers=wanted.speakers)
    turns = turn_format(tokenizer, config.speakers, config.segments)
    context = wanted.context or min(CONTEXT, config.n_positions)

    def rows_of(dialogues: list[Dialogue], wrong_replies_from: list[Dialogue]) -> Conversations:
        distractors = Distractors(wrong_replies_from, wanted.candidates - 1, wanted.seed) if has_choice_head else None
        return conversations(dialogues, turns, context, wanted.replies_only, distractors)

    training, validation = split_dialogues(data, held_out, wanted.seed)
    rows = rows_of(training, training)  # which never see a held-out reply, even as a wrong one
    if rows.shortened:
        notice(f"context={context} is too short for {counted(rows.shortened, 'turn')}, so their ends are not learned.")
    greeting = (validation or training)[0].turns[0]
    return _Rows(rows, rows_of(validation, training + validation), config, tokenizer, context, greeting)

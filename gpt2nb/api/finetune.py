"""`finetune`: a language model on text or dialogues. It makes a `Job`, and hands that to the `Trainer`."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..batching.turn_format import ChatHistory
from ..data.corpus import Corpus
from ..data.dialogues import Dialogues
from ..data.loading import Data, fingerprint, load_data, load_prompts, read_alike
from ..display import waiting
from ..errors import STOPPED_BEFORE_TRAINING, Error, OutOfMemory, notice, stoppable
from ..files import Name
from ..generation.asker import Asker
from ..generation.rewards import Scorer, checked_scorer
from ..memory.forecast.planner import refuse_what_cannot_fit
from ..model.config import Config
from ..model.hub import local_folder
from ..runs.description import FULL_RATE, READS_ALIKE, SAME_ADAPTER, Description, RunInput
from ..runs.fingerprints import digest
from ..runs.folder import RunFolder
from ..runs.held_out import Stage
from ..runtime.backends import Backend, needs_worker
from ..runtime.hardware.choice import choose_backend
from ..runtime.launch import starting_early
from ..runtime.spares import load_ahead
from ..settings import DIALOGUE, Resolved, Settings, as_arguments
from ..training.defaults import RATE_SHARES, for_these_rows, for_this_model, steps_an_epoch
from ..training.loop import run_job
from ..training.objectives import GIVEN_BACK
from ..training.preferences import PreferenceJob
from ..training.rate import RateRule, full_rate, rate_limits
from ..training.reinforcement import RewardJob
from ..training.text_job import TextJob
from .language_model import LanguageModel
from .model_source import ModelSource, begun_runs, find_model
from .prepare import Prepared, is_small, prepare
from .previews import preview
from .recorder import OnEvent
from .replaying import rows_to_replay
from .run import Inputs, Run
from .trainer import Trainer, find_run, find_run_of_a_function

_MANY_PAIRS = 1000


@stoppable(STOPPED_BEFORE_TRAINING)
def finetune(
    model: Name | LanguageModel | Run,
    data: object,
    out: Name | None = None,
    *,
    on_event: OnEvent | None = None,
    progress: bool = True,
    reward: Scorer | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Fine-tune a copy of `model` on `data`, in worker processes, and keep the run in the folder `out`.

    `data` is a path, a list of strings, or what `read` or `read_dialogues` gave. The same call again resumes.
    The usual settings are `steps`, `epochs` or `minutes`, `batch_size`, `context`, `lr`, `lora` and `memory`;
    docs/api.md lists them all.

    `objective="dpo"` learns from chosen and rejected replies. With `reward(answer, expected)`, `data` is prompts, and
    the model learns from its own replies. Such a call trains anew each time, unless it has `out` and `resume=True`.
    """
    began = time.monotonic()
    given = _with_reward(Settings.of(settings), reward)
    backend = choose_backend(given.device, given.workers)
    _refuse_swapped_arguments(model)
    with starting_early(backend, TextJob.__module__, run_job.__module__):
        with waiting("Preparing", progress and backend.leads):
            trainer = _trainer(model, data, out, given, backend, reward, resume, on_event, progress)
        trainer.began = began
        run = trainer.run()
    sizes = trainer.job.architecture
    if sizes and sizes.config.labels and backend.leads and run.history[-1].get("text") != "interrupted":
        _calibrate(run, given.device)
    return run


def _trainer(
    model: Name | LanguageModel | Run,
    data: object,
    out: Name | None,
    given: Settings,
    backend: Backend,
    reward: Scorer | None,
    resume: bool,
    on_event: OnEvent | None,
    progress: bool,
) -> Trainer:
    """Make the job that a call of `finetune` means, and its trainer."""
    # Find the run that the call means. No weights are read for that.
    data, validation = _read(data, given)
    if data.reading and isinstance(validation, Data):
        validation = _as_an_older_run_read_it(given.validation, data, out) or validation
    data_sources = {"data": _source_of(data, given), "validation": _source_of(validation, given)}
    source = find_model(model, data_sources, out, given)
    load_ahead(source.config.modules)
    if reward is None:
        folder, stored = find_run(out, partial(RunFolder.default, source.identity(data_sources), given), backend)
    else:
        folder, stored = find_run_of_a_function(out, resume, source.identity(data_sources), given, backend)

    # A resumed run keeps its stored defaults. Then check the settings against the model.
    wanted = for_this_model(stored.defaults_for(given) if stored else given, source.config)
    _warn_of_unlearned_positions(wanted, source.config)
    if stored is None:
        refuse_what_cannot_fit(source.name, source.config, wanted, backend, short_rows=is_small(data))

    # Make rows of tokens, and choose the settings that depend on them.
    source = source.pinned(folder, stored).going_on(wanted, stored)
    prepared = prepare(data, validation, source, wanted, folder, stored)
    wanted = replace(wanted, context=prepared.context)
    if wanted.prompt is True:
        wanted = replace(wanted, prompt=prepared.prompt)
    resolved = for_these_rows(
        wanted, replace(source.config, labels=prepared.config.labels), backend, len(prepared.training)
    )
    rate = _rate_rule(given, resolved, source, prepared, stored)
    if rate and (stored is None or given.has_length):
        resolved = replace(resolved, lr=rate.peak(resolved.steps))
    job = _job_of(resolved, prepared, reward)(
        name=source.name,
        backend=backend,
        given=given,
        settings=resolved,
        rate=rate,
        training=prepared.training,
        validation=prepared.validation or None,
        config=prepared.config,
        tokenizer=prepared.tokenizer,
        start=source.weights,
        published=source.published,
        frozen=source.frozen,
        chats=isinstance(data, Dialogues),
        start_adapter=source.start_adapter,
        taught=_taught_earlier(prepared) if wanted.replay else (),
    )

    # The identity is taken again, since pinning has settled which version of the model this is.
    identity = replace(source.identity(data_sources), chats=job.chats)
    chosen = prepared.record() | ({FULL_RATE: repr(rate.full)} if rate else {})
    if stored is None or READS_ALIKE in stored.rows:
        chosen[READS_ALIKE] = "yes"
    if source.start_adapter or (stored and SAME_ADAPTER in stored.rows):
        chosen[SAME_ADAPTER] = "yes"
    description = Description.of(identity, given, job.settings, chosen).continuing(stored, folder.path)
    first_row = preview(data, job.training, job.tokenizer)
    inputs = _inputs(model, data, prepared, job.settings, source.stages)._replace(reward=reward)
    sample_replay = partial(rows_to_replay, job) if job.settings.replay else None
    if stored is None and resolved.objective == "dpo":
        _warn_of_idle_pairs(resolved, len(prepared.training))
    if stored and reward:
        notice(f"The run in {folder.path.name} continues with your reward as it is now.")
    may_resume = resume or reward is None
    return Trainer(job, folder, description, on_event, progress, inputs, first_row, sample_replay, may_resume)


@stoppable("Stopped after training, which is saved. Run the cell again to calibrate the labels' probabilities.")
def _calibrate(run: Run, device: str | None) -> None:
    try:
        run.calibrate(None if needs_worker(device) else device)
    except OutOfMemory:
        notice("There is no room to load the model here, so the labels' probabilities are not calibrated.")


def _with_reward(given: Settings, reward: Scorer | None) -> Settings:
    """Return the settings with the objective that a reward implies."""
    if reward is None:
        if given.objective == "grpo":
            raise Error("objective='grpo' learns from a reward. Pass it, as reward=lambda answer, expected: ...")
        return given
    checked_scorer("reward", reward)
    if given.objective == "dpo":
        raise Error("objective='dpo' learns from pairs of replies, and reward= from a function. Give just one.")
    return replace(given, objective="grpo")


def _job_of(settings: Resolved, prepared: Prepared, reward: Scorer | None) -> Callable[..., TextJob]:
    """Return what makes the job of this objective."""
    if reward is not None:
        return partial(RewardJob, reward=reward, asker=Asker.of(prepared.config, prepared.tokenizer))
    if settings.objective == "dpo":
        return PreferenceJob
    return partial(TextJob, best=GIVEN_BACK if settings.memorize else None)


def _taught_earlier(prepared: Prepared) -> list[ChatHistory]:
    """Return some of the prompts on which the starting model was trained, if its run has kept them."""
    earlier = prepared.to_evaluate.earlier
    asker = Asker.of(prepared.config, prepared.tokenizer)
    return [history for history, *_ in asker.exchanges(earlier.taught if earlier else ())]


def _rate_rule(
    given: Settings, settings: Resolved, source: ModelSource, prepared: Prepared, stored: Description | None
) -> RateRule | None:
    """Return how the rate follows from the model and the run's length, or None if it is fixed."""
    if given.lr or source.config.untrained or (stored and FULL_RATE not in stored.rows):
        return None
    if stored:
        full = float(stored.rows[FULL_RATE])
    else:
        full = full_rate(source.fetched(), source.config, settings) * RATE_SHARES[settings.objective]
    least, most = rate_limits(source.config, settings)
    limits = least * RATE_SHARES[settings.objective], most * RATE_SHARES[settings.objective]
    if settings.memorize or settings.objective == "grpo":  # the data is to be repeated, or is written anew each time
        return RateRule(full, epoch=sys.maxsize, limits=limits)
    epoch = steps_an_epoch(len(prepared.training), settings.batch_size, settings.replay)
    return RateRule(full, epoch, prepared.prose_tokens, limits)


def _inputs(
    model: Name | LanguageModel | Run, data: Data, prepared: Prepared, settings: Resolved, earlier: tuple[Stage, ...]
) -> Inputs:
    """Gather what `run.evaluate` will need: the held-out data, and the starting model or its folder."""
    if isinstance(model, LanguageModel):
        return Inputs(data, prepared.to_evaluate, None if settings.lora else model, earlier)
    path = model.out if isinstance(model, Run) else Path(model).expanduser()
    start = str(path.resolve()) if path.is_dir() else ""
    in_memory = model.model if isinstance(model, Run) and not settings.lora else None
    return Inputs(data, replace(prepared.to_evaluate, start=start), in_memory, earlier)


def _refuse_swapped_arguments(model: object) -> None:
    """Say that the model comes first if a file is in its place, before the model's name is tried as data."""
    if isinstance(model, str | os.PathLike) and Path(model).is_file():
        local_folder(model)  # which refuses a file, with that message


def _read(raw_data: object, given: Settings) -> tuple[Data, Data | float | None]:
    """Read the data, and the validation data if that is not just a share."""
    if given.objective == "grpo":
        return load_prompts(raw_data, given.validation)
    for_dialogues = {name: value for name, value in given.changed().items() if name in ("head", "objective")}
    try:
        data, validation = load_data(raw_data, given.validation, dialogues=bool(for_dialogues))
    except Error as error:
        if not for_dialogues:
            raise
        raise Error(f"{as_arguments(for_dialogues)} is for dialogues, so the data was read as such. {error}") from None
    for name in given.changed():
        if name in DIALOGUE and isinstance(data, Corpus):
            raise Error(f"{name} is for dialogues, and this is plain text. Pass what gpt2nb.read_dialogues gives.")
    return data, validation


def _as_an_older_run_read_it(source: object, data: Data, out: Name | None) -> Data | None:
    """Return the validation data without the options of the data, if a run of an earlier release began so."""
    identities = [stored.identity for _, _, stored in begun_runs(out) if READS_ALIKE not in stored.rows]
    on_this_data = [each for each in identities if each.sources["data"].fingerprint == fingerprint(data)]
    if source is None or not on_this_data:
        return None
    with suppress(Error):
        plain = read_alike(source, {}, isinstance(data, Dialogues))
        if any(each.sources["validation"].fingerprint == fingerprint(plain) for each in on_this_data):
            return plain
    return None


def _source_of(data: Data | float | None, given: Settings) -> RunInput:
    """Return the name and the fingerprint by which a run knows its data."""
    if isinstance(data, Dialogues) and given.objective == "dpo":
        return RunInput(data.name, digest([fingerprint(data), [each.rejected for each in data]]))
    if isinstance(data, Data):
        return RunInput(data.name, fingerprint(data))
    return RunInput(str(data), str(data))


def _warn_of_idle_pairs(settings: Resolved, pairs: int) -> None:
    if pairs > _MANY_PAIRS and 2 * settings.steps * settings.batch_size < pairs:
        notice(
            f"The starting model first scores all {pairs:,} pairs, though this run may read few of them. "
            "To start sooner, pass only a part of the data."
        )


def _warn_of_unlearned_positions(wanted: Settings, config: Config) -> None:
    if config.untrained and wanted.context and wanted.context < config.n_positions:
        notice(
            f"The model reads {config.n_positions:,} tokens, but will learn only the first {wanted.context:,} "
            f"positions, and write badly beyond them. Make it with gpt2nb.new(..., context={wanted.context})."
        )

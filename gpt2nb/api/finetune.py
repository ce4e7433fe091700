"""`finetune`: GPT-2 on text or dialogues."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..data.batches import Examples, held_out
from ..data.conversations import SEGMENT_TOKENS, Conversations, Distractors, TurnFormat
from ..data.corpus import Corpus, read
from ..data.dialogues import Dialogues, holds_dialogues, read_dialogues
from ..data.tokens import tokenize
from ..data.turns import Dialogue
from ..data.windows import VALIDATION_SHARE, Windows, default_context, opening, split, whole
from ..display import counted
from ..errors import Error, notice
from ..events import Event
from ..files import checksum, file_content
from ..memory.forecast import sizes
from ..memory.planner import Plan, checked_context, describe, make_plan
from ..model.hub import Name, canonical, fetch
from ..runtime.target import choose_target
from ..settings import CONTEXT, DIALOGUE, PLANNED, Settings
from ..tensorfile import tensor_content
from ..tokenizer import Tokenizer
from ..training.checkpoints import Sizes
from ..training.tasks import TextTask
from ..widgets.progress import tokenizing
from .language_model import LanguageModel, is_run_folder, load
from .run import Run
from .sitting import Fit, conduct

_MOST_HELD_OUT_DIALOGUES = 100
_SHORTEST_CONTEXT = 32


def finetune(
    model: Name | LanguageModel,
    data: Any,
    out: Name | None = None,
    *,
    on_event: Callable[[Event], Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Fine-tune a copy of `model` on `data`, in worker processes, and keep the run in the folder `out`.

    `data` is a path, a list of strings, or what `read` or `read_dialogues` gave. The same call again resumes.
    The usual settings are `steps`, `epochs` or `minutes`, `batch_size`, `context`, `lr`, `lora` and `memory`;
    docs/api.md lists them all.
    """
    asked = Settings.of(settings)
    project = _Finetuning(load(model) if is_run_folder(model) else model, data, asked)  # type: ignore[arg-type]
    return conduct(project, asked, out, on_event, progress)


class _Finetuning:
    kind, module = "finetune", None

    def __init__(self, model: Name | LanguageModel, data: Any, asked: Settings) -> None:
        self.model, self.target = model, choose_target(asked.device, asked.workers)
        self.name, self.config = describe(model)
        checked_context(asked.context or 1, self.config)
        self.data = _read(data, asked)
        self.chats = isinstance(self.data, Dialogues)
        if not self.chats and (odd := [name for name in DIALOGUE if name in asked.changed()]):
            raise Error(f"{odd[0]} is for dialogues, and this is plain text. Pass what gpt2nb.read_dialogues gives.")
        self.held_out: Any = asked.validation
        validation = str(asked.validation), str(asked.validation)
        if not isinstance(asked.validation, float | None):
            self.held_out = (read_dialogues if self.chats else read)(asked.validation)
            validation = _data_source(self.held_out)
        self.sources = {"model": (self.name, _fingerprint(model)), "data": _data_source(self.data)}
        self.sources["validation"] = validation

    def check_early(self, settings: Settings) -> None:
        """Small data gets a short context and a small batch, so those that are left out count as their least."""
        least: dict[str, Any] = {"context": min(_SHORTEST_CONTEXT, self.config.n_positions), "batch_size": 1}
        given = {name: value for name in least if (value := getattr(settings, name))}
        width = least["context"] if self.chats or self.data._bytes < 10**5 else None  # type: ignore[union-attr]
        if not make_plan(self.name, self.config, replace(settings, **least | given), self.target, width=width).fits:
            make_plan(self.name, self.config, settings, self.target)._require_fit()

    def examples(self, settings: Settings) -> tuple[Examples, Examples | None, Settings]:
        model = self.model
        self.tokenizer = (
            model.tokenizer if isinstance(model, LanguageModel) else Tokenizer.from_folder(fetch(model, False))
        )
        self.config = replace(self.config, head=settings.head)
        training, validation, settings = (self._conversations if self.chats else self._windows)(settings)
        self.width = max(each.width for each in (training, validation) if each)
        return training, validation or None, settings

    def _windows(self, settings: Settings) -> tuple[Any, Any, Settings]:
        assert isinstance(self.data, Corpus)
        with tokenizing() as report:
            tokens = tokenize(self.data, self.tokenizer, report)
            other = tokenize(self.held_out, self.tokenizer, report) if isinstance(self.held_out, Corpus) else None
        context = settings.context or min(default_context(tokens), self.config.n_positions)
        training, validation = split(tokens, self.data.records, 0.0 if other else self.held_out, settings.seed)
        held = Windows(other, whole(other), context) if other else Windows(tokens, validation, context)
        if settings.prompt is True and not self.data.records:  # a model learns to start records, but not one long text
            settings = replace(settings, prompt=opening(tokens, (validation or training)[0], self.tokenizer))
        return Windows(tokens, training, context), held, replace(settings, context=context)

    def _conversations(self, settings: Settings) -> tuple[Any, Any, Settings]:
        assert isinstance(self.data, Dialogues)
        config, double = self.config, settings.head == "double"
        if double and not config.segments:
            self.tokenizer = self.tokenizer.with_tokens(SEGMENT_TOKENS)
            segments = tuple(self.tokenizer.encode(token)[0] for token in SEGMENT_TOKENS)
            config = replace(config, segments=segments, vocab_size=max(config.vocab_size, len(self.tokenizer)))
        self.config = config if settings.speakers is None else replace(config, speakers=settings.speakers)
        turn_format = TurnFormat(self.tokenizer, self.config.speakers, self.config.segments)
        context = settings.context or min(CONTEXT, config.n_positions)
        training, validation = self._split_dialogues(list(self.data), settings.seed)
        # Training never sees a held-out reply, even as a wrong one.
        groups = (training, training), (validation, training + validation)
        wrong = [Distractors(pool, settings.candidates - 1, settings.seed) if double else None for _, pool in groups]
        rows = [
            Conversations(own, turn_format, context, settings.replies_only, w) for (own, _), w in zip(groups, wrong)
        ]
        if rows[0].shortened:
            cut = counted(rows[0].shortened, "turn")
            notice(f"context={context} is too short for {cut}, so their ends are not learned.")
        greeting = (validation or training)[0].turns[0]
        return (
            rows[0],
            rows[1],
            replace(settings, context=context, prompt=greeting if settings.prompt is True else settings.prompt),
        )

    def _split_dialogues(self, dialogues: list[Dialogue], seed: int) -> tuple[list[Dialogue], list[Dialogue]]:
        if isinstance(self.held_out, Dialogues):
            return dialogues, list(self.held_out)
        # Tables often hold each dialogue many times, one turn longer in each row. Such rows must stay together.
        groups = _overlapping(dialogues)
        count = int(groups.max()) + 1
        wanted = (
            min(VALIDATION_SHARE, _MOST_HELD_OUT_DIALOGUES / len(dialogues)) if self.held_out is None else self.held_out
        )
        if not wanted or count < 2:
            return dialogues, []
        chosen = held_out(count, wanted * count, seed)[groups]
        return [d for d, held in zip(dialogues, chosen) if not held], [d for d, held in zip(dialogues, chosen) if held]

    def fit(self, settings: Settings, stored: dict[str, int], failed: Fit | None) -> Fit | None:
        if failed:
            plan = self._plan(
                settings, at_most=failed.peak - (failed.peak - self._plan(settings, at_most=1).peak) // 2 - 1
            )
            if plan.peak >= failed.peak:
                return None
        else:
            kept: dict[str, Any] = {
                name: stored[name] for name in PLANNED if name in stored and getattr(settings, name) is None
            }
            if not (plan := self._plan(replace(settings, **kept))).fits:
                plan = self._plan(settings)
            plan._require_fit()
        keep_freed = plan._work.keep_freed if self.target.allocator_is_ours else None
        return Fit(plan._work.settings, failed.limit if failed else plan.limit, plan.peak, keep_freed)

    def _plan(self, settings: Settings, at_most: int | None = None) -> Plan:
        return make_plan(self.name, self.config, settings, self.target, width=self.width, at_most=at_most)

    def sizes(self, settings: Settings) -> Sizes:
        return sizes(self.config, settings.lora, settings.optimizer)

    def task(self, needs_start: bool) -> TextTask:
        start = None
        if needs_start:
            start = self.model.module if isinstance(self.model, LanguageModel) else fetch(self.model).resolve()
        return TextTask(start, self.config, self.tokenizer, self.chats)


def _read(data: Any, asked: Settings) -> Corpus | Dialogues:
    if isinstance(data, Corpus | Dialogues):
        return data
    if asked.head == "lm" and not holds_dialogues(data):
        return read(data)
    dialogues = read_dialogues(data)
    if isinstance(data, str | os.PathLike) and asked.head == "lm":
        found = f"{Path(data).name} holds {counted(len(dialogues), 'dialogue')}"
        notice(f"{found}, so the model learns to chat. To train on it as plain text, pass gpt2nb.read(path).")
    return dialogues


def _overlapping(dialogues: list[Dialogue]) -> np.ndarray:
    """A group number for each. One that goes on from the last two turns of the one before is in that one's group."""

    def continues(before: Dialogue, after: Dialogue) -> bool:
        pairs = (after.turns[index : index + 2] for index in range(len(after.turns) - 2))
        return len(after.replies) == 1 and before.turns[-2:] in pairs

    return np.cumsum([0, *(not continues(*pair) for pair in pairwise(dialogues))])


def _data_source(data: Corpus | Dialogues) -> tuple[str, str]:
    if isinstance(data, Corpus):
        return data.name, data._digest
    digest = hashlib.sha256()
    for each in data:
        digest.update(ascii((each.turns, each.persona, each.replies, sorted(each.distractors.items()))).encode())
    return data.name, digest.hexdigest()


def _fingerprint(model: Name | LanguageModel) -> str:
    """A model from the hub goes by its name, so that resuming needs no download."""
    if isinstance(model, LanguageModel):
        return f"{checksum(tensor_content(model.module.state_dict()))['crc32']:08x}-{model.tokenizer.fingerprint[:8]}"
    if not (folder := Path(model).expanduser()).joinpath("config.json").is_file():
        return canonical(str(model))
    files = sorted(each for each in folder.iterdir() if each.suffix in (".safetensors", ".bin"))
    return "-".join(f"{checksum(file_content(each))['crc32']:08x}" for each in files)

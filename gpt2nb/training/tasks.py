"""What differs between fine-tuning a language model and training any module: how it is built, stored and sampled."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import nn

from ..data.templated import turn_format
from ..errors import Error
from ..files import Content, Name
from ..generation.chat import Conversation, answer
from ..generation.decode import Prompt, joined, write
from ..generation.sampling import Sampling
from ..model.base import CausalModel
from ..model.config import Config
from ..model.folder import load_module
from ..model.grow import grow_into
from ..model.hub import HubModel, fetch
from ..model.lora import add_lora, freeze_embeddings, write_new_rows
from ..runs import weights
from ..runs.checkpoints import Checkpoint
from ..runtime.placement import copy_on_cpu
from ..runtime.worker import Worker
from ..settings import Resolved
from ..tokenizer import Tokenizer
from .objectives import Loss, Metrics, NextToken, NextTokenAndChoice, Objective, UserLoss
from .optimizers import MakeOptimizer, TorchOptimizerOf, UsersOptimizer

_SAMPLE_TOKENS = 40


class Sample(NamedTuple):
    prompt: str
    text: str


@dataclass(frozen=True)
class ModelInTraining:
    objective: Objective
    files: Callable[[], AbstractContextManager[dict[str, Content]]]
    """Those that hold the weights in a checkpoint, by name."""
    base_files: Callable[[], dict[str, Content]] = dict
    """What every checkpoint needs but none changes."""
    sample: Callable[[], Sample | None] = lambda: None
    make_optimizer: MakeOptimizer | None = None
    """If it is not the one that the settings name."""


class Task(Protocol):
    def for_workers(self, needs_start: bool) -> "Task":
        """In the caller: the task with the starting weights at hand, or without them if the run's folder has all."""

    def build(self, worker: Worker, settings: Resolved, checkpoint: Checkpoint | None) -> ModelInTraining:
        """On the worker's device, with the checkpoint's weights if there is one."""

    def base_files(self, seed: int) -> dict[str, Content]:
        """In the caller: what `ModelInTraining.base_files` would give."""


@dataclass(frozen=True)
class TextTask:
    start: Name | HubModel | CausalModel | None
    """The pretrained model."""
    config: Config
    tokenizer: Tokenizer
    chats: bool = False
    frozen: frozenset[str] = frozenset()
    """The weights that the user does not want trained."""

    def for_workers(self, needs_start: bool) -> "TextTask":
        if not needs_start:
            return replace(self, start=None)
        if self.start is None:
            raise Error("This run needs the model that it began from, which is gone. Put that back, or start afresh.")
        return self if isinstance(self.start, CausalModel) else replace(self, start=fetch(self.start).resolve())

    def build(self, worker: Worker, settings: Resolved, checkpoint: Checkpoint | None) -> ModelInTraining:
        start = weights.model_folder(checkpoint) if self.start is None and checkpoint else self.start
        module = self._grown(start, settings.seed, copy=worker.in_caller)
        frozen = self.frozen
        if settings.lora and checkpoint:  # a run keeps the adapters that it began with
            frozen -= weights.adapted_weights(checkpoint)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        objective = text_objective(worker, module, settings)
        sample = partial(self._sample, worker, module, settings)
        if not settings.lora:
            return ModelInTraining(objective, partial(self._files, module), sample=sample)
        if checkpoint:
            weights.restore_adapter(checkpoint, module)
        base_files = partial(module.files, self.tokenizer)
        return ModelInTraining(objective, lambda: nullcontext(weights.adapter_files(module)), base_files, sample)

    def base_files(self, seed: int) -> dict[str, Content]:
        return self._grown(self.start, seed, copy=True).files(self.tokenizer)

    def _files(self, module: CausalModel) -> AbstractContextManager[dict[str, Content]]:
        write_new_rows(module)
        return nullcontext(module.files(self.tokenizer))

    def _grown(self, start: Name | HubModel | CausalModel | None, seed: int, copy: bool) -> CausalModel:
        assert start is not None and not isinstance(start, HubModel)
        module = start if isinstance(start, CausalModel) else load_module(Path(start))
        if copy and module is start:
            module = copy_on_cpu(module)
        grow_into(module.float(), self.config, seed)
        return module

    def _sample(self, worker: Worker, module: CausalModel, settings: Resolved) -> Sample | None:
        if settings.prompt is False:
            return None
        prompt = settings.prompt if isinstance(settings.prompt, str) else ""
        sampling, sync = Sampling(_SAMPLE_TOKENS, seed=settings.seed), worker.sync if worker.compiles else None
        write_new_rows(module.eval())
        if self.chats:
            turns = turn_format(self.tokenizer, module.speakers, module.segments, module.config.thinking or None)
            return Sample(prompt + "\n", "".join(answer(module, turns, Conversation(), prompt, sampling, 1, sync)))
        pieces = write(module, self.tokenizer, [Prompt.of(prompt, self.tokenizer)], sampling, sync=sync)
        return Sample(prompt, joined(pieces, 1)[0])


def text_objective(worker: Worker, module: CausalModel, settings: Resolved) -> NextToken:
    """Make `module` ready to train, on the worker's device."""
    module.set_dropout(settings.dropout)
    if settings.lora:
        add_lora(module, settings.lora, settings.seed)
    elif settings.freeze:
        freeze_embeddings(module)
    kind = NextToken if module.ranking_head is None else NextTokenAndChoice
    return kind(worker, worker.move(module), settings)


@dataclass(frozen=True)
class ModuleTask:
    module: nn.Module
    loss: Loss
    metrics: Metrics | None = None
    optimizer: TorchOptimizerOf | None = None

    def for_workers(self, needs_start: bool) -> "ModuleTask":
        return self

    def build(self, worker: Worker, settings: Resolved, checkpoint: Checkpoint | None) -> ModelInTraining:
        module = copy_on_cpu(self.module) if worker.in_caller else self.module
        if checkpoint:
            weights.restore_module(checkpoint, module)
        objective = UserLoss(worker.move(module), self.loss, self.metrics)
        return ModelInTraining(objective, partial(weights.module_files, module), make_optimizer=self.make_optimizer)

    @property
    def make_optimizer(self) -> MakeOptimizer | None:
        return partial(UsersOptimizer, self.optimizer) if self.optimizer else None

    def base_files(self, seed: int) -> dict[str, Content]:
        return {}

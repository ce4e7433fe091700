"""The job of `finetune`: how a language model is built for training, stored and sampled."""

import math
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..data.rows import Rows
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
from ..model.lora import add_lora, freeze_embeddings, frozen_weights, write_new_rows
from ..runs import weights
from ..runs.checkpoints import Checkpoint
from ..runs.disks import Sizes
from ..runtime.placement import copy_on_cpu
from ..runtime.worker import Worker
from ..settings import Resolved
from ..tensorfile import tensor_content
from ..tokenizer import Tokenizer
from .job import Job, ModelInTraining, Sample
from .objectives import NextToken, NextTokenAndChoice
from .optimizers import OPTIMIZERS

StartingWeights = Name | HubModel | CausalModel

_SAMPLE_TOKENS = 40
_FLOAT_BYTES = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class TextJob(Job):
    training: Rows
    validation: Rows | None = None
    config: Config
    tokenizer: Tokenizer
    start: StartingWeights | None
    """The pretrained model. None means that the weights come from the run's folder."""
    frozen: frozenset[str] = frozenset()
    """The names of the weights that the user does not want trained."""
    chats: bool = False
    """Whether the data is dialogues, so that a sample is a reply."""

    @property
    def width(self) -> int:
        """The tokens in the longest row."""
        return max(rows.width for rows in (self.training, self.validation) if rows)

    @property
    def planned(self) -> dict[str, int]:
        return self.settings.planned

    def checkpoint_sizes(self) -> Sizes:
        return text_sizes(self.config, self.settings)

    def for_workers(self, needs_start: bool) -> "TextJob":
        job = super().for_workers(needs_start)
        if not needs_start:
            return replace(job, start=None)
        if self.start is None:
            raise Error("This run needs the model that it began from, which is gone. Put that back, or start afresh.")
        if isinstance(self.start, CausalModel):
            return job
        return replace(job, start=fetch(self.start).resolve())

    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        start = self.start
        if start is None and checkpoint:
            start = weights.model_folder(checkpoint)
        module = self._load(start, copy=worker.in_caller)

        frozen = self.frozen
        if self.settings.lora and checkpoint:  # a run keeps the adapters that it began with
            frozen -= weights.adapted_weights(checkpoint)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)

        objective = text_objective(worker, module, self.settings)
        if self.settings.lora and checkpoint:
            weights.restore_adapter(checkpoint, module)
        return ModelInTraining(
            objective,
            files=partial(self._checkpoint_files, module),
            base_files=partial(self._frozen_files, module) if self.settings.lora else dict,
            sample=partial(self._sample, worker, module),
        )

    def base_files(self) -> dict[str, Content]:
        start = self.for_workers(needs_start=True).start
        return self._load(start, copy=True).files(self.tokenizer)

    def _load(self, start: StartingWeights | None, copy: bool) -> CausalModel:
        """Load the model in fp32, with any tokens and head that the job adds. `copy` spares the user's own model."""
        assert start is not None and not isinstance(start, HubModel), "for_workers has fetched it"
        if isinstance(start, CausalModel):
            module = copy_on_cpu(start) if copy else start
        else:
            module = load_module(Path(start))
        grow_into(module.float(), self.config, self.settings.seed)
        return module

    def _frozen_files(self, module: CausalModel) -> dict[str, Content]:
        return module.files(self.tokenizer) | {"model.safetensors": tensor_content(frozen_weights(module))}

    def _checkpoint_files(self, module: CausalModel) -> AbstractContextManager[dict[str, Content]]:
        if self.settings.lora:
            return nullcontext(weights.adapter_files(module))
        write_new_rows(module)
        return nullcontext(module.files(self.tokenizer))

    def _sample(self, worker: Worker, module: CausalModel) -> Sample | None:
        """Continue or answer the job's prompt, to show how the model is coming along."""
        if self.settings.prompt is False:
            return None
        prompt = self.settings.prompt if isinstance(self.settings.prompt, str) else ""
        sampling = Sampling(_SAMPLE_TOKENS, seed=self.settings.seed)
        sync = worker.sync if worker.compiles else None
        write_new_rows(module.eval())
        if self.chats:
            turns = turn_format(self.tokenizer, module.speakers, module.segments, module.config.thinking or None)
            reply = answer(module, turns, Conversation(), prompt, sampling, 1, sync)
            return Sample(prompt + "\n", "".join(reply))
        pieces = write(module, self.tokenizer, [Prompt.of(prompt, self.tokenizer)], sampling, sync=sync)
        return Sample(prompt, joined(pieces, 1)[0])


def text_objective(worker: Worker, module: CausalModel, settings: Resolved) -> NextToken:
    """Make `module` ready to train on the worker's device, and return its loss."""
    module.set_dropout(settings.dropout)
    if settings.lora:
        add_lora(module, settings.lora, settings.seed)
    elif settings.freeze:
        freeze_embeddings(module)
    module = worker.move(module)
    if module.ranking_head is None:
        return NextToken(worker, module, settings)
    return NextTokenAndChoice(worker, module, settings)


def text_sizes(config: Config, settings: Resolved) -> Sizes:
    """Return the bytes of a language model's weights, of those that are trained, and of the optimizer's state."""
    trained = config.shapes
    numbers = sum(map(math.prod, config.shapes))
    if settings.freeze:
        trained = list((Counter(trained) - Counter(config.embedding_shapes)).elements())
    if rank := settings.lora:
        adapters = [shape for i, o in config.projections for shape in ((i, rank), (rank, o))] * config.n_layer
        numbers += sum(map(math.prod, adapters))
        trained = [*adapters, *(config.shapes[-2:] if config.head == "double" else [])]
    state = sum(map(OPTIMIZERS[settings.optimizer].state_size, trained))
    return Sizes(_FLOAT_BYTES * numbers, _FLOAT_BYTES * sum(map(math.prod, trained)), _FLOAT_BYTES * state)

"""The job that `plan` and `profile` make of a language model. They have no data, so it trains on random tokens."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from ...batching.batches import Choices, TextBatch
from ...errors import Error
from ...model.config import Config
from ...model.meta import random_module
from ...runs.checkpoints import Checkpoint
from ...runtime.backends import Backend
from ...runtime.worker import Worker
from ...settings import Settings
from ...training.defaults import CONTEXT, for_these_rows, for_this_model, group_width
from ...training.job import Job, ModelInTraining, ready_to_train
from ...training.text_job import TextJob
from .naive import with_naive_options

_PLENTY = 10**6  # rows, so that no default is the one for small data


@dataclass
class RandomRows:
    """Full rows of random tokens, which take the same memory as real ones."""

    config: Config
    width: int
    candidates: int
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return 1  # rows are all alike, and `batch` makes as many as it is asked for

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        shape = len(rows), self.width
        batch = TextBatch(*torch.randint(self.config.vocab_size, (2, *shape)))
        if self.config.head == "lm":
            return batch
        zeros = torch.zeros(shape, dtype=torch.long)
        ones = torch.ones(len(rows), 1)
        ends = torch.randint(self.width, (len(rows), 1, self.candidates))
        return batch._replace(segments=zeros, choices=Choices(zeros, zeros, zeros, ends, ones, ones))


@dataclass(frozen=True, kw_only=True, eq=False)
class RandomJob(TextJob):
    """A model with random weights, on `RandomRows`."""

    training: RandomRows  # type: ignore[assignment]
    tokenizer: None = None  # type: ignore[assignment]
    start: None = None

    @property
    def knows_its_length(self) -> bool:
        return bool(self.given.steps or self.given.minutes)  # since it has no data

    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        module = self.made_for_the_device(random_module(self.architecture.held))
        objective = ready_to_train(worker, module, self.adaptation, self.objective)
        return ModelInTraining(with_naive_options(objective, self.naive_options), files=lambda: nullcontext({}))


def random_job(
    name: str,
    config: Config,
    given: Settings,
    backend: Backend,
    width: int | None = None,
    naive_options: frozenset[str] = frozenset(),
) -> RandomJob:
    """Check the settings against the model, and make its job. Rows are `width` tokens long, by default the context."""
    config = config.with_head(given.head)
    if naive_options and config.head == "double":
        raise Error("The naive recipe has one head only. Leave `head` out.")
    if "logits" in naive_options and given.shortlist:
        raise Error("The naive recipe scores every token. Leave `shortlist` out.")
    if naive_options:  # the naive recipe has exact weights and plain AdamW
        wanted = for_this_model(replace(given, optimizer=given.optimizer or "adamw"), replace(config, quantize=""))
    else:
        wanted = for_this_model(given, config)
    context = wanted.context or min(CONTEXT, config.n_positions)
    return RandomJob(
        name=name,
        backend=backend,
        given=given,
        settings=for_these_rows(replace(wanted, context=context), config, backend, _PLENTY),
        training=RandomRows(config, width or group_width(wanted, context), given.candidates),
        config=config,
        naive_options=naive_options,
    )


def with_width(job: Job, width: int) -> RandomJob:
    """Return a job that has an architecture, with its planned settings, on full rows of another length."""
    assert job.architecture
    config = job.architecture.config
    shared: dict[str, Any] = {each.name: getattr(job, each.name) for each in fields(Job)}
    shared |= {"training": RandomRows(config, width, job.settings.candidates), "validation": None}
    return RandomJob(**shared, config=config)

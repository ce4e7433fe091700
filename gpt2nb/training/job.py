"""A `Job`: the model, data and settings of one `finetune` or `train` call. `plan` and `profile` make one too.

There are two kinds. `TextJob` trains a language model on tokens, and `ModuleJob` any module with the user's own loss.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ..batching.batches import Examples
from ..errors import Error
from ..events import Event
from ..files import Content
from ..runs.checkpoints import Checkpoint, Score
from ..runs.disks import Sizes
from ..runs.state import TrainState
from ..runtime.backends import Backend
from ..runtime.worker import Worker
from ..settings import Resolved, Settings
from .objectives import Objective
from .optimizers import MakeOptimizer
from .schedule import lr_factor

J = TypeVar("J", bound="Job")


class Sample(NamedTuple):
    prompt: str
    text: str


@dataclass(frozen=True)
class MemoryUse:
    """What the planner expects of one worker's memory, in bytes."""

    limit: int = 0
    peak: int = 0
    keep_freed: bool | None = None
    """Whether the CPU's allocator keeps what is freed. None leaves the allocator alone."""
    unmeasured: int = 0
    """The forecast of what the device's own gauge leaves out."""


@dataclass(frozen=True)
class ModelInTraining:
    """A job's model on a worker's device, as the loop uses it."""

    objective: Objective
    files: Callable[[], AbstractContextManager[dict[str, Content]]]
    """Gives the files that hold the weights in a checkpoint, by name."""
    base_files: Callable[[], dict[str, Content]] = dict
    """Gives the files that every checkpoint needs and none changes: the frozen model under LoRA."""
    sample: Callable[[], Sample | None] = lambda: None
    make_optimizer: MakeOptimizer | None = None
    """Makes the user's own optimizer. None means the one that the settings name."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(ABC):
    name: str
    """The model's short name."""
    backend: Backend
    given: Settings
    """The settings as the user gave them. The planner chooses only what is left out here."""
    settings: Resolved
    training: Examples
    validation: Examples | None = None
    memory: MemoryUse = MemoryUse()
    naive_options: frozenset[str] = frozenset()
    """Those of the naive recipe that it has. A real run has none."""
    best: str | None = None
    """The metric whose highest value picks the best model or, after a minus, whose lowest. None means the loss."""

    @abstractmethod
    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        """Build the model on the worker's device, with the checkpoint's weights if there is one."""

    @abstractmethod
    def checkpoint_sizes(self) -> Sizes:
        """Return the bytes of the weights and the optimizer's state."""

    @property
    @abstractmethod
    def planned(self) -> dict[str, int]:
        """The settings that the planner chooses for this kind of job, with their values."""

    def batch_of(self, rows: list[int], step: int) -> tuple[Examples, list[int]]:
        """Return what a step trains on, given the `rows` of the data whose turn it is."""
        return self.training, rows

    def for_workers(self: J, needs_start: bool) -> J:
        """Return the job as it is sent to the workers. They need the starting weights only if no checkpoint has all."""
        return replace(self, given=replace(self.given, validation=None))  # which may hold the raw data

    def base_files(self) -> dict[str, Content]:
        """Return what `ModelInTraining.base_files` would, without a worker."""
        return {}

    def score_of(self, validation: Event) -> Score | None:
        """Return what validations are compared by, where less is better, or None if that is not finite."""
        loss = math.nan if validation.loss is None else validation.loss
        score = [loss]
        if self.best:
            name = self.best.removeprefix("-")
            metrics = validation.metrics or {}
            if name not in metrics:
                raise Error(f"best={self.best!r} names no metric. `metrics` gives: {', '.join(metrics) or 'nothing'}.")
            sign = 1 if self.best.startswith("-") else -1
            score = [sign * metrics[name], loss]  # the loss decides between equal metrics
        return score if all(map(math.isfinite, score)) else None

    def learning_rate(self, state: TrainState) -> float:
        """Return the rate for the step that follows `state`."""
        return self.settings.lr * lr_factor(state, self.settings.warmup)

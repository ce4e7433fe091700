"""A `Job`: the model, data and settings of one `finetune` or `train` call. `plan` and `profile` make one too.

`TextJob` trains a language model on tokens, and `ModuleJob` any module. Other code asks a job for what it needs, and
never which of them it is. What is adapted and what is minimised are parts that either holds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from ..batching.batches import DatasetExamples, Examples
from ..batching.replay import OwnRows
from ..errors import Error
from ..events import Event
from ..files import Content
from ..model.config import Config
from ..model.lora import add_lora, freeze_embeddings
from ..runs.checkpoints import Checkpoint, Score
from ..runs.disks import Sizes
from ..runs.module_state import has_batch_norm
from ..runs.state import TrainState
from ..runtime.backends import Backend
from ..runtime.worker import Worker
from ..settings import PLANNED, Resolved, Settings
from .objectives import GIVEN_BACK, MakeObjective, Objective
from .optimizers import MakeOptimizer
from .rate import RateRule
from .schedule import lr_factor

J = TypeVar("J", bound="Job")


class Sample(NamedTuple):
    prompt: str
    text: str


class Adaptation(NamedTuple):
    """Which of a model's weights learn, and in how many bits the others are held."""

    settings: Resolved
    frozen: Collection[str] = ()
    """The names of the weights that the user does not want trained. They get no adapter."""
    add_adapters: Callable[[Any, int, int, Collection[str]], None] = add_lora

    def held(self, config: Config) -> Config:
        """Return the config of the model as training holds it: in fp32 or, under LoRA, in as few bits as it may."""
        if not self.settings.lora:
            return config.wide()
        return replace(config, quantize=self.settings.quantize or config.quantize)

    def apply(self, module: Any) -> None:
        """Add the adapters to `module`, or freeze a part of it."""
        if self.settings.lora:
            self.add_adapters(module, self.settings.lora, self.settings.seed, self.frozen)
        elif self.settings.freeze:
            freeze_embeddings(module)


class Architecture(NamedTuple):
    """The sizes of a stack of blocks that reads rows of tokens. Its step can be forecast from them alone."""

    config: Config
    held: Config
    """The same, as training holds it."""
    width: int
    """The tokens in the longest row."""


@dataclass(frozen=True)
class MemoryUse:
    """What the planner expects of one worker's memory, in bytes."""

    limit: int = 0
    peak: int = 0
    keep_freed: bool | None = None
    """Whether the CPU's allocator keeps what is freed. None leaves the allocator alone."""
    unmeasured: int = 0
    """The forecast of what the device's own gauge leaves out."""
    spare: int = 0
    """What the limit leaves beside the weights and the runtime."""
    passing: int = 0
    """The part of the peak that is free between steps."""


@dataclass(frozen=True)
class ModelInTraining:
    """A job's model on a worker's device, as the loop uses it."""

    objective: Objective
    files: Callable[[], AbstractContextManager[dict[str, Content]]]
    """Gives the files that hold the weights in a checkpoint, by name."""
    base_files: Callable[[], dict[str, Content]] = dict
    """Gives the files that every checkpoint needs and none changes: the frozen model under LoRA."""
    sample: Callable[[], Sample | None] = lambda: None
    start: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that learn as they were before the first step, if the job `keeps_start`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(ABC):
    call: ClassVar[str]
    """The public call that makes it."""
    refused: ClassVar[tuple[str, ...]] = ()
    """The settings that it has no use for."""

    name: str
    """The model's short name."""
    backend: Backend
    given: Settings
    """The settings as the user gave them. The planner chooses only what is left out here."""
    settings: Resolved
    training: Examples
    validation: Examples | None = None
    replayed: OwnRows | None = None
    """Rows that the starting model wrote, of which each batch has a few."""
    rate: RateRule | None = None
    """Gives the peak learning rate for the run's length. None means the `lr` of the settings."""
    module: nn.Module | None = None
    """The user's own module, if that is what is trained."""
    frozen: frozenset[str] = frozenset()
    """The names of the weights that the user does not want trained."""
    objective: MakeObjective
    make_optimizer: MakeOptimizer | None = None
    """Makes the user's own optimizer. None means the one that the settings name."""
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
    def adaptation(self) -> Adaptation:
        return Adaptation(self.settings, self.frozen)

    @property
    def architecture(self) -> Architecture | None:
        """The model's sizes, if they are all that a forecast needs. Otherwise the user's `module` must be traced."""
        return None

    @property
    def items(self) -> DatasetExamples | None:
        """The user's own items, if the batches are made of those."""
        return None

    @property
    def is_traced(self) -> bool:
        """Whether it is planned by a forecast. Tracing a module runs the user's code, so that takes a budget."""
        return bool(self.architecture or self.given.memory)

    @property
    def runs_users_code(self) -> bool:
        """Whether it learns from a function, which cannot be recognised, and may be edited before it is resumed."""
        return self.module is not None

    @property
    def has_base(self) -> bool:
        """Whether its checkpoints need the frozen model in the run's folder."""
        return False

    @property
    def keeps_start(self) -> bool:
        """Whether its loss needs a copy of the weights that learn, as they were before the first step."""
        return self.settings.objective == "grpo" and bool(self.settings.beta)

    @property
    def knows_its_length(self) -> bool:
        return True

    @property
    def leaves_tables_on_host(self) -> bool:
        """Whether embeddings that are only looked up stay off the device."""
        return bool(self.architecture and self.settings.lora) and self.backend.runtime.kind in ("cuda", "tpu")

    @property
    def has_batch_norm(self) -> bool:
        return self.module is not None and has_batch_norm(self.module)

    @property
    def planned(self) -> dict[str, int]:
        """The settings that the planner chooses for this job, with their values."""
        return {name: getattr(self.settings, name) for name in PLANNED if name not in self.refused}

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

    def lacks_its_metric(self, validation: Event) -> bool:
        """Return True if the metric that picks the best model had no value, which says nothing of the weights."""
        name = (self.best or "").removeprefix("-")
        return math.isnan((validation.metrics or {}).get(name, 0))

    def has_reached_its_goal(self, validation: Event) -> bool:
        """Return True if a validation shows that nothing is left to learn."""
        return self.settings.memorize and (validation.metrics or {}).get(GIVEN_BACK) == 1

    def learning_rate(self, state: TrainState) -> float:
        """Return the rate for the step that follows `state`."""
        peak = self.rate.peak(state.expected_steps) if self.rate else self.settings.lr
        return peak * lr_factor(state, self.settings.warmup)


def ready_to_train(worker: Worker, module: nn.Module, adaptation: Adaptation, objective: MakeObjective) -> Objective:
    """Adapt `module`, move it to the worker's device, and return its loss."""
    adaptation.apply(module)
    return objective(worker, worker.move(module), adaptation.settings)

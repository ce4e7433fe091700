"""A `Recipe`: all that `finetune` or `train` has worked out for the `Trainer`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from ..data.batches import Examples
from ..data.loading import Data
from ..display import Shown
from ..errors import Error
from ..files import Name
from ..runs.description import Description, Identity
from ..runs.disks import Sizes
from ..runs.folder import RunFolder
from ..runtime.backends import Backend
from ..runtime.launch import on_rank_zero
from ..settings import PLANNED, Resolved, Settings
from ..training.loop import MemoryPlan
from ..training.tasks import Task

T = TypeVar("T")


@dataclass(frozen=True)
class FoundRun:
    """The folder that a call means, and the run that has begun there, if any."""

    folder: RunFolder
    stored: Description | None

    @classmethod
    def find(cls, out: Name | None, identity: Identity, given: Settings, backend: Backend) -> "FoundRun":
        """It only reads."""
        folder = (
            RunFolder.at(out) if out is not None else on_rank_zero(backend, lambda: RunFolder.default(identity, given))
        )
        return cls(folder, once(backend, folder, folder.started_run))

    def with_stored_defaults(self, given: Settings, kind: str) -> Settings:
        return self.stored.defaults_for(given) if self.stored and self.stored.identity.kind == kind else given

    @property
    def stored_plan(self) -> dict[str, int]:
        """How the stored run cut up its work. Its precision is chosen anew, as the device may be another."""
        plan = self.stored.plan if self.stored else {}
        return {name: value for name, value in plan.items() if name in PLANNED}


@dataclass(frozen=True)
class Recipe:
    found: FoundRun
    description: Description
    backend: Backend
    given: Settings
    settings: Resolved
    task: Task
    training: Examples
    validation: Examples | None
    plans: Iterator[MemoryPlan]
    """The first to try, and then ever leaner ones."""
    sizes: Sizes
    schedule: Callable[[float], float] | None = None
    module: nn.Module | None = None
    """The user's own, which `run.model` is a copy of."""
    data: Data | None = None
    """What samples can be copied from."""
    example: Shown | None = None
    """Of the data, as the model will see it."""
    step_seconds: Callable[[MemoryPlan], float | None] | None = None
    """An estimate for a step under a plan."""

    def __post_init__(self) -> None:
        if self.settings.patience and not self.validation:
            raise Error("patience needs a validation loss, and there is no validation data. Leave one of them out.")


def once(backend: Backend, folder: RunFolder, action: Callable[[], T]) -> T:
    """Do something to the run's folder once, however many ranks make the call."""

    def guarded() -> T:
        try:
            return action()
        except OSError as error:
            raise Error(f"Cannot use {folder.path} for the run: {error}. Pass another `out`.") from error

    return on_rank_zero(backend, guarded)

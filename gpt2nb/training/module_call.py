"""What `train` takes, checked. `plan` and `profile` take the same."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..data.batches import DatasetExamples, held_out
from ..data.split import VALIDATION_SHARE
from ..errors import Error
from ..model.state import has_own_format, stored_state, trainable
from ..runs.disks import Sizes
from ..runtime.worker import own_random_state
from ..settings import DIALOGUE, Settings
from .objectives import Loss, Metrics
from .optimizers import OPTIMIZERS, TorchOptimizerOf
from .tasks import ModuleTask

Collate = Callable[[list[Any]], object]
Schedule = Callable[[float], float]

_FOR_GPT2 = ("context", "dropout", "lora", "shortlist", "freeze", "prompt", "loss_chunk", "recompute", *DIALOGUE)
_MOST_HELD_OUT, _LEAST_TO_SPLIT = 512, 10


@dataclass(frozen=True)
class ModuleCall:
    task: ModuleTask
    dataset: Any
    collate: Collate | None
    schedule: Schedule | None
    given: Settings

    @classmethod
    def of(
        cls,
        module: nn.Module,
        dataset: Any,
        loss: Loss,
        *,
        collate: Collate | None = None,
        optimizer: str | TorchOptimizerOf | None = None,
        schedule: Schedule | None = None,
        metrics: Metrics | None = None,
        **settings: Any,
    ) -> "ModuleCall":
        own_optimizer = optimizer if callable(optimizer) else None
        given = Settings.of(settings if own_optimizer else settings | {"optimizer": optimizer})
        if isinstance(given.validation, Iterator):
            given = replace(given, validation=list(given.validation))
        task = ModuleTask(module, loss, metrics, own_optimizer)
        _check(task, schedule, given)
        require_dataset(dataset)
        return cls(task, dataset, collate, schedule, given)

    def require_a_batch(self) -> None:
        try:
            with own_random_state():
                (self.collate or default_collate)([self.dataset[0]])
        except Exception as error:
            raise Error(f"The dataset's first item does not make a batch: {error!r}. Pass collate=.") from error

    def split(self, given: Settings) -> tuple[DatasetExamples, DatasetExamples | None]:
        """What to train on, and what to validate on."""
        return _split(self.dataset, self.collate or default_collate, given)


def _check(task: ModuleTask, schedule: Schedule | None, given: Settings) -> None:
    if not isinstance(task.module, nn.Module):
        raise Error(
            f"train needs a torch.nn.Module, not {type(task.module).__name__}. For GPT-2 on text, use finetune."
        )
    _require_trainable(task)
    functions = [("loss", "(module, batch)", task.loss), ("metrics", "(module, batch)", task.metrics)]
    for name, arguments, function in [*functions, ("schedule", "the progress from 0 to 1", schedule)]:
        if not callable(function) and (function is not None or name == "loss"):
            raise Error(f"{name} must be a function of {arguments}, not {type(function).__name__}.")
    changed = given.changed()
    if odd := [name for name in _FOR_GPT2 if name in changed]:
        raise Error(f"{odd[0]} is a setting of finetune. train leaves what happens inside your module to you.")
    if task.optimizer and (odd := [name for name in ("weight_decay", "step_in_backward") if name in changed]):
        raise Error(f"{odd[0]} is for gpt2nb's own optimizers. Leave it out, or name one: optimizer='adamw'.")
    if schedule and "warmup" in changed:
        raise Error("warmup is part of the default schedule. Leave it out, and warm up in your own.")


def _require_trainable(task: ModuleTask) -> None:
    module = task.module
    if any(is_lazy(each) for each in (*module.parameters(), *module.buffers())):
        raise Error("The module has lazy layers, which have no weights yet. Call it on one batch first.")
    if any(isinstance(each, torch.jit.ScriptModule) and trainable(each) for each in module.modules()):
        raise Error("A copy of a TorchScript module does not learn. Train the plain module, and script run.model.")
    if not task.optimizer and any(each.is_complex() for each in trainable(module).values()):
        raise Error("gpt2nb's own optimizers take no complex weights. Pass optimizer=torch.optim.AdamW.")


def require_dataset(dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise Error("train makes its own batches. Pass loader.dataset, with batch_size= and collate=.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | str) or not indexed:
        raise Error(
            f"A dataset needs a length and items by index, and a {type(dataset).__name__} has not. Pass a list."
        )
    if not len(dataset):
        raise Error("The dataset is empty, so there is nothing to train on.")


def _split(dataset: Any, collate: Collate, given: Settings) -> tuple[DatasetExamples, DatasetExamples | None]:
    count, validation = len(dataset), given.validation
    everything = DatasetExamples(dataset, np.arange(count), collate)
    if isinstance(validation, Sized):
        return everything, DatasetExamples(validation, np.arange(len(validation)), collate)
    if isinstance(validation, float):
        wanted = validation * count
    else:
        wanted = min(VALIDATION_SHARE * count, _MOST_HELD_OUT) if count >= _LEAST_TO_SPLIT else 0
    if not wanted or count < 2:
        return everything, None
    chosen = held_out(count, wanted, given.seed)
    return replace(everything, indices=np.flatnonzero(~chosen)), replace(everything, indices=np.flatnonzero(chosen))


def checkpoint_sizes(module: nn.Module, optimizer: str) -> Sizes:
    copies = 2 if has_own_format(module) else 1
    weights = copies * sum(each.nbytes for each in stored_state(module).values())
    state = 0
    for each in trainable(module).values():
        master = each.numel() if each.itemsize < 4 else 0
        state += (OPTIMIZERS[optimizer].state_size(each.shape) + master) * max(4, each.itemsize)
    return Sizes(weights, weights, state)

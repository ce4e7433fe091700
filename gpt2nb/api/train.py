"""`train`: any module, dataset and loss. It builds a `Recipe`, and hands that to the `Trainer` that `finetune` uses."""

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..data.batches import DatasetExamples, held_out
from ..data.windows import VALIDATION_SHARE
from ..errors import Error
from ..files import Name
from ..memory import retreat
from ..runs import fingerprints
from ..runs.description import Description, Identity, Source
from ..runs.disks import Sizes
from ..runs.weights import has_own_format, state_of, trainable
from ..runtime.choice import choose_backend
from ..runtime.worker import own_random_state
from ..settings import DIALOGUE, Settings, resolve
from ..training.objectives import Loss, Metrics
from ..training.optimizers import OPTIMIZERS, TorchOptimizerOf
from ..training.tasks import ModuleTask
from .recipe import Place, Recipe
from .run import Run
from .trainer import OnEvent, Trainer

Collate = Callable[[list[Any]], object]
Schedule = Callable[[float], float]

_FOR_GPT2 = ("context", "dropout", "lora", "prompt", "loss_chunk", "recompute", *DIALOGUE)
_MOST_HELD_OUT, _LEAST_TO_SPLIT = 512, 10


def train(
    module: nn.Module,
    dataset: Any,
    loss: Loss,
    out: Name | None = None,
    *,
    collate: Collate | None = None,
    on_event: OnEvent | None = None,
    progress: bool = True,
    optimizer: str | TorchOptimizerOf | None = None,
    schedule: Schedule | None = None,
    metrics: Metrics | None = None,
    **settings: Any,
) -> Run:
    """Train a copy of `module`, in worker processes, and keep the run in the folder `out`.

    `dataset` has a length and items by index, and `collate` makes a batch of a list of them. `loss(module, batch)`
    gets the module itself, never a wrapper. It returns a mean over the batch's items or, where items differ in size,
    `(sum, count)`. The same call again resumes.

    `optimizer(parameters)` makes a torch optimizer, `schedule(progress)` gives a factor of the learning rate, and
    `metrics(module, batch)` gives a dict of means, which are averaged over the validation data.
    """
    own_optimizer = optimizer if callable(optimizer) else None
    given = Settings.of(settings if own_optimizer else settings | {"optimizer": optimizer})
    if isinstance(given.validation, Iterator):
        given = replace(given, validation=list(given.validation))
    task = ModuleTask(module, loss, metrics, own_optimizer)
    _check(task, schedule, given)
    return Trainer(_recipe(task, dataset, collate, schedule, out, given), on_event, progress).run()


def _check(task: ModuleTask, schedule: Schedule | None, given: Settings) -> None:
    if not isinstance(task.module, nn.Module):
        raise Error(
            f"train needs a torch.nn.Module, not {type(task.module).__name__}. For GPT-2 on text, use finetune."
        )
    functions = [("loss", "(module, batch)", task.loss), ("metrics", "(module, batch)", task.metrics)]
    for name, arguments, function in [*functions, ("schedule", "the progress from 0 to 1", schedule)]:
        if not callable(function) and (function is not None or name == "loss"):
            raise Error(f"{name} must be a function of {arguments}, not {type(function).__name__}.")
    changed = given.changed()
    if odd := [name for name in _FOR_GPT2 if name in changed]:
        raise Error(f"{odd[0]} is a setting of finetune. train leaves what happens inside your module to you.")
    if given.memory:
        raise Error("memory needs a forecast, which exists only for GPT-2. To use less, lower micro_batch.")
    if task.optimizer and (odd := [name for name in ("weight_decay", "step_in_backward") if name in changed]):
        raise Error(f"{odd[0]} is for gpt2nb's own optimizers. Leave it out, or name one: optimizer='adamw'.")
    if schedule and "warmup" in changed:
        raise Error("warmup is part of the default schedule. Leave it out, and warm up in your own.")


def _recipe(
    task: ModuleTask,
    dataset: Any,
    collate: Collate | None,
    schedule: Schedule | None,
    out: Name | None,
    given: Settings,
) -> Recipe:
    backend, module = choose_backend(given.device, given.workers), task.module
    shapes = {name: list(each.shape) for name, each in state_of(module).items()}
    sources = {
        "model": Source(type(module).__name__, fingerprints.digest([shapes, list(trainable(module))])),
        "data": _data_source(dataset),
        "validation": _validation_source(given.validation),
    }
    own_lr = None
    if task.optimizer:
        sources["optimizer"], own_lr = _optimizer_source(task.optimizer, module)
    if schedule:
        sources["schedule"] = _schedule_source(schedule)
    salt = ""
    if not out:  # unseeded weights differ in every kernel, so they must not stop a named run from resuming
        code = " ".join(map(fingerprints.digest, (task.loss, collate)))
        salt = f"{fingerprints.of_weights(state_of(module))} {code}"
    identity = Identity("train", sources, {"loss": fingerprints.of_code(task.loss, collate)}, salt)

    place = Place.find(out, identity, given, backend)
    wanted = place.with_stored_defaults(given, identity.kind)
    wanted = replace(wanted, lr=wanted.lr or own_lr)
    if not place.stored:
        _require_a_batch(dataset, collate or default_collate)
    training, validation = _split(dataset, collate or default_collate, wanted)
    if task.metrics and not validation:
        raise Error("metrics are taken on the validation data, and there is none. Pass validation=.")
    settings = resolve(wanted, len(training), backend.workers, backend.precisions)
    return Recipe(
        place,
        Description.of(identity, given, wanted, settings),
        backend,
        given,
        settings,
        task,
        training,
        validation,
        retreat.by_halving(given, settings, backend, place.stored_plan),
        _sizes(module, settings.optimizer),
        schedule,
        module,
    )


def _data_source(dataset: Any) -> Source:
    if isinstance(dataset, DataLoader):
        raise Error("train makes its own batches. Pass loader.dataset, with batch_size= and collate=.")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | str) or not indexed:
        raise Error(
            f"A dataset needs a length and items by index, and a {type(dataset).__name__} has not. Pass a list."
        )
    if not len(dataset):
        raise Error("The dataset is empty, so there is nothing to train on.")
    return Source(f"{len(dataset)} items", fingerprints.of_dataset(dataset))


def _validation_source(validation: object) -> Source:
    return (
        Source(str(validation), str(validation)) if isinstance(validation, float | None) else _data_source(validation)
    )


def _optimizer_source(make: TorchOptimizerOf, module: nn.Module) -> tuple[Source, float]:
    """And its learning rate. It is known by what it is, not by the code that made it, and is tried on a copy."""
    weights = [nn.Parameter(torch.empty_like(each, device="cpu")) for each in trainable(module).values()]
    try:
        made = make(list(weights))
    except (TypeError, ValueError) as error:
        raise Error(f"optimizer(parameters) failed: {error}. Try lambda p: torch.optim.SGD(p, lr=0.1).") from error
    if not isinstance(made, torch.optim.Optimizer) or not made.param_groups[0].get("lr"):
        raise Error(f"optimizer(parameters) must give a torch optimizer with a learning rate, not {made!r:.60}.")
    if {id(each) for group in made.param_groups for each in group["params"]} - set(map(id, weights)):
        raise Error("optimizer(parameters) must use the parameters that it is given, since workers train a copy.")
    shown = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "alpha", "maximize")
    groups = [[len(group["params"]), *(group.get(name) for name in shown)] for group in made.param_groups]
    name = type(made).__name__
    return Source(name, fingerprints.digest([name, groups])), float(made.param_groups[0]["lr"])


def _schedule_source(schedule: Schedule) -> Source:
    factors: list[str] = []
    for progress in np.linspace(0, 1, 200, endpoint=False).tolist():
        factor = schedule(progress)
        if not isinstance(factor, Real | torch.Tensor) or not 0 <= float(factor) < math.inf:
            raise Error(f"schedule({progress}) must be a factor of 0 or more, not {factor!r:.60}.")
        factors.append(f"{float(factor):.6g}")
    return Source("your own", fingerprints.digest(factors))


def _require_a_batch(dataset: Any, collate: Collate) -> None:
    try:
        with own_random_state():
            collate([dataset[0]])
    except Exception as error:
        raise Error(f"The dataset's first item does not make a batch: {error!r}. Pass collate=.") from error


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


def _sizes(module: nn.Module, optimizer: str) -> Sizes:
    copies = 2 if has_own_format(module) else 1
    weights = copies * sum(each.nbytes for each in state_of(module).values())
    state = 0
    for each in trainable(module).values():
        master = each.numel() if each.itemsize < 4 else 0
        state += (OPTIMIZERS[optimizer].state_size(each.shape) + master) * max(4, each.itemsize)
    return Sizes(weights, weights, state)

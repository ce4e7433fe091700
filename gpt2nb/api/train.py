"""`train`: any module, dataset and loss. It builds a `Recipe`, and hands that to the `Trainer` that `finetune` uses."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import Error
from ..files import Name
from ..memory import retreat
from ..runs import fingerprints
from ..runs.description import Description, Identity, Source
from ..runs.weights import state_of, trainable
from ..runtime.choice import choose_backend
from ..settings import resolve
from ..training.module_call import Collate, ModuleCall, Schedule, checkpoint_sizes, require_dataset
from ..training.objectives import Loss, Metrics
from ..training.optimizers import TorchOptimizerOf
from .recipe import FoundRun, Recipe
from .run import Run
from .trainer import OnEvent, Trainer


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
    `metrics(module, batch)` gives a dict of means, which are averaged over the validation data. With `memory`,
    a step is traced first, and the micro-batch is the largest that keeps to that budget.
    """
    call = ModuleCall.of(
        module, dataset, loss, collate=collate, optimizer=optimizer, schedule=schedule, metrics=metrics, **settings
    )
    return Trainer(_recipe(call, out), on_event, progress).run()


def _recipe(call: ModuleCall, out: Name | None) -> Recipe:
    task, dataset, collate, schedule, given = call.task, call.dataset, call.collate, call.schedule, call.given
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

    found = FoundRun.find(out, identity, given, backend)
    wanted = found.with_stored_defaults(given, identity.kind)
    wanted = replace(wanted, lr=wanted.lr or own_lr)
    if not found.stored:
        call.require_a_batch()
    training, validation = call.split(wanted)
    if task.metrics and not validation:
        raise Error("metrics are taken on the validation data, and there is none. Pass validation=.")
    settings = resolve(wanted, len(training), backend.workers, backend.precisions)
    return Recipe(
        found=found,
        description=Description.of(identity, given, wanted, settings),
        backend=backend,
        given=given,
        settings=settings,
        task=task,
        training=training,
        validation=validation,
        plans=retreat.for_a_module(replace(call, given=wanted), settings, backend, found.stored_plan),
        sizes=checkpoint_sizes(module, settings.optimizer),
        schedule=schedule,
        module=module,
    )


def _data_source(dataset: Any) -> Source:
    require_dataset(dataset)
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

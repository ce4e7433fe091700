"""`train`: any module, dataset and loss. It builds a `Recipe`, and hands that to the `Trainer` that `finetune` uses."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..errors import Error, notice
from ..files import Name
from ..memory import retreat
from ..runs.description import Description
from ..runtime.choice import choose_backend
from ..settings import announce_unread, resolve
from ..training.identity import identify, made_optimizer
from ..training.module_call import Collate, ModuleCall, Schedule, checkpoint_sizes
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
    task, given, module = call.task, call.given, call.task.module
    backend = choose_backend(given.device, given.workers)
    call.require_a_batch()
    identity = identify(call)
    found = FoundRun.find(out, identity, given, backend)
    if identity.doubt and out is None:
        notice(
            f"This call starts a new run, since it cannot be told from a similar one: {identity.doubt}. "
            f"To resume it later, pass out={str(found.folder.path)!r}."
        )
    wanted = found.with_stored_defaults(given, identity.kind)
    if task.optimizer and not wanted.lr:
        wanted = replace(wanted, lr=float(made_optimizer(task.optimizer, module).param_groups[0]["lr"]))
    training, validation = call.split(wanted)
    if task.metrics and not validation:
        raise Error("metrics are taken on the validation data, and there is none. Pass validation=.")
    settings = resolve(wanted, len(training), backend.workers, backend.precisions)
    if not found.stored:
        announce_unread(given, settings, len(training))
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
        schedule=call.schedule,
        module=module,
    )

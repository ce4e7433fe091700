"""`train`: any module, dataset and loss. It makes a `Job`, and hands that to the `Trainer` that `finetune` uses."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..errors import STOPPED_BEFORE_TRAINING, Error, notice, stoppable
from ..files import Name
from ..runs.description import Description
from ..training.defaults import resolve
from ..training.identity import identify, made_optimizer
from ..training.module_job import Collate, ModuleJob, Schedule, module_job
from ..training.objectives import Loss, Metrics
from ..training.optimizers import TorchOptimizerOf
from .recorder import OnEvent
from .run import Run
from .trainer import Trainer, find_run


@stoppable(STOPPED_BEFORE_TRAINING)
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
    best: str | None = None,
    **settings: Any,
) -> Run:
    """Train a copy of `module`, in worker processes, and keep the run in the folder `out`.

    `dataset` has a length and items by index, and `collate` makes a batch of a list of them. `loss(module, batch)`
    gets the module itself, never a wrapper. It returns a mean over the batch's items or, where items differ in size,
    `(sum, count)`. The same call again resumes.

    `optimizer(parameters)` makes a torch optimizer, `schedule(progress)` gives a factor of the learning rate, and
    `metrics(module, batch)` gives a dict of means, which are averaged over the validation data. `best` names
    the metric whose highest value picks `run.model` or, as in "-error", whose lowest. With `memory`,
    a step is traced first, and the micro-batch is the largest that keeps to that budget.
    """
    job = module_job(
        module,
        dataset,
        loss,
        collate=collate,
        optimizer=optimizer,
        schedule=schedule,
        metrics=metrics,
        best=best,
        **settings,
    )
    if job.metrics and not job.validation:
        raise Error("metrics are taken on the validation data, and there is none. Pass validation=.")
    identity = identify(job)
    folder, stored = find_run(out, identity, job.given, job.backend)
    if identity.doubt and out is None:
        notice(
            f"This call starts a new run, since it cannot be told from a similar one: {identity.doubt}. "
            f"To resume it later, pass out={str(folder.path)!r}."
        )
    job = _with_defaults(job, stored)
    description = Description.of(identity, job.given, job.settings).continuing(stored, folder.path)
    return Trainer(job, folder, description, on_event, progress).run()


def _with_defaults(job: ModuleJob, stored: Description | None) -> ModuleJob:
    """Give the job the defaults that its run began with, and the learning rate of the user's own optimizer."""
    wanted = stored.defaults_for(job.given) if stored else job.given
    if job.optimizer and not wanted.lr:
        optimizer = made_optimizer(job.optimizer, job.module)
        wanted = replace(wanted, lr=float(optimizer.param_groups[0]["lr"]))
    return replace(job, settings=resolve(wanted, len(job.training), job.backend.workers, job.backend.precisions))

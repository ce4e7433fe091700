"""`train`: any module, dataset and loss. It makes a `Job`, and hands that to the `Trainer` that `finetune` uses."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..display import waiting
from ..errors import STOPPED_BEFORE_TRAINING, Error, notice, stoppable
from ..files import Name
from ..runs.description import Description
from ..runs.module_state import stored_state
from ..runtime.launch import on_rank_zero, starting_early
from ..runtime.placement import copy_on_cpu
from ..training.defaults import resolve
from ..training.loop import run_job
from ..training.module_job import Collate, ModuleJob, Schedule, made_optimizer, module_job
from ..training.objectives import Loss, Metrics
from ..training.optimizers import TorchOptimizerOf
from .recorder import OnEvent
from .run import Run
from .trainer import Trainer, find_run_of_a_function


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
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Train a copy of `module`, in worker processes, and keep the run in the folder `out`.

    `dataset` has a length and items by index, and `collate` makes a batch of a list of them. `loss(module, batch)`
    gets the module itself, never a wrapper. It returns a mean over the batch's items or, where items differ in size,
    `(sum, count)`.

    Every call trains anew. With `out` and `resume=True`, it starts that run, goes on with it or returns it finished.

    `optimizer(parameters)` makes a torch optimizer, `schedule(progress)` gives a factor of the learning rate, and
    `metrics(module, batch)` gives a dict of means, which are averaged over the validation data. `best` names
    the metric whose highest value picks `run.model` or, as in "-error", whose lowest. With `memory`,
    a step is traced first, and the micro-batch is the largest that keeps to that budget. With `lora`, only adapters
    of that rank on the linear layers learn, and only they are stored.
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
    if metrics and not job.validation:
        raise Error("metrics are taken on the validation data, and there is none. Pass validation=.")
    with starting_early(job.backend, ModuleJob.__module__, run_job.__module__):
        with waiting("Preparing", progress and job.backend.leads):
            identity = job.identity()
        folder, stored = find_run_of_a_function(out, resume, identity, job.given, job.backend)
        job = _with_defaults(job, stored)
        description = Description.of(identity, job.given, job.settings).continuing(stored, folder.path)
        if stored:
            notice(f"The run in {folder.path.name} continues with your code and data as they are now.")
        if job.backend.joined:
            job = replace(job, module=_as_on_rank_zero(job))
        return Trainer(job, folder, description, on_event, progress, may_resume=resume).run()


def _as_on_rank_zero(job: ModuleJob) -> nn.Module:
    """Return a copy of the module with rank 0's weights. Under torchrun, each rank has drawn its own."""
    module = copy_on_cpu(job.module)
    first = on_rank_zero(job.backend, lambda: stored_state(module))
    with torch.no_grad():
        for name, tensor in stored_state(module).items():
            if name in first and tensor.shape == first[name].shape:
                tensor.copy_(first[name])
    return module


def _with_defaults(job: ModuleJob, stored: Description | None) -> ModuleJob:
    """Give the job the defaults that its run began with, and the learning rate of the user's own optimizer."""
    wanted = stored.defaults_for(job.given) if stored else job.given
    if job.optimizer and not wanted.lr:
        optimizer = made_optimizer(job.optimizer, job.module)
        wanted = replace(wanted, lr=float(optimizer.param_groups[0]["lr"]))
    return replace(job, settings=resolve(wanted, len(job.training), job.backend.workers, job.backend.precisions))

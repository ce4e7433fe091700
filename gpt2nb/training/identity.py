"""Identifying a job of `train` by what it computes, so that a call resumes its own run and never a similar job's.

Fingerprints and trials are stored with the run, so a change to any number here loses users their runs.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import Error
from ..model.state import stored_state, trainable, weights_of
from ..runs import fingerprints
from ..runs.description import Identity, RunInput
from ..runtime.worker import own_random_state
from .module_job import Collate, ModuleJob, Schedule
from .optimizers import TorchOptimizerOf
from .trial import PATIENCE_SECONDS, Doubt, seed_host, try_loss

_READ_TOGETHER = 32  # items
_READ_TWICE = 512  # items
_SECONDS_TO_FIND_THE_PACE = 1
_OPTIMIZER_STEPS = 12
_STAND_IN_WIDTH = 4
_LEAST_GRADIENT = 1e-8  # an optimizer's epsilon shows only beside small gradients
_GRADIENT_DECAY = 0.5  # and a running maximum only beside falling ones


def identify(job: ModuleJob) -> Identity:
    """Read the job's data and try its functions, on the CPU. What cannot be established is the identity's `doubt`."""
    module = job.module
    shapes = {name: list(each.shape) for name, each in weights_of(module).items()}
    sources = {"model": RunInput(type(module).__name__, fingerprints.digest([shapes, list(trainable(module))]))}
    # Unseeded first weights differ in every kernel, so they must not stop a named run from resuming.
    salt: list[object] = [fingerprints.of_weights(stored_state(module))]
    behaviour: dict[str, list[float]] = {}
    doubts: list[str] = []
    with own_random_state(), _disable_current_modes():  # so that `track` sees nothing
        sources["data"] = _data_source(job.dataset, job.collate, doubts)
        sources["validation"] = _data_source(job.given.validation, job.collate, doubts)
        with _noting(doubts, "the loss"):
            behaviour, outline = try_loss(job)
            salt.append(outline)
        if job.optimizer:
            made = made_optimizer(job.optimizer, module)
            sizes = [len(group["params"]) for group in made.param_groups]
            sources["optimizer"] = RunInput(type(made).__name__, fingerprints.digest(sizes))
            with _noting(doubts, "the optimizer"):
                behaviour["optimizer: on fixed gradients"] = _optimizer_moves(job.optimizer, module)
        if job.schedule:
            sources["schedule"] = _schedule_source(job.schedule)
    if job.best:
        sources["metric for the best model"] = RunInput(job.best, job.best)
    doubt = doubts[0] if doubts else ""
    return Identity("train", sources, behaviour=behaviour, salt=fingerprints.digest([salt, bool(doubt)]), doubt=doubt)


@contextmanager
def _noting(doubts: list[str], what: str) -> Iterator[None]:
    """Turn a failure into a doubt. What fails here, on a CPU, may still work on the worker's device."""
    try:
        yield
    except Error:
        raise
    except Doubt as doubt:
        doubts.append(str(doubt))
    except Exception as error:
        doubts.append(f"trying {what} beforehand raised {error!r:.120}")


def _data_source(data: Any, collate: Collate, doubts: list[str]) -> RunInput:
    """Fingerprint a dataset by all its items, and check that a second reading gives the same."""
    if isinstance(data, float | None):  # the share to validate on
        return RunInput(str(data), str(data))
    fingerprint = fingerprints.UNKNOWN
    with _noting(doubts, "the data"):
        seed_host()
        digests = _read_through(data, collate, len(data))
        again = _read_through(data, collate, min(len(data), _READ_TWICE))
        if again != digests[: len(again)]:
            raise Doubt("the data differs each time that it is read, as with random augmentation")
        fingerprint = fingerprints.digest(digests)
    return RunInput(f"{len(data)} items", fingerprint)


def _read_through(data: Any, collate: Collate, count: int) -> list[str]:
    """Return a digest for each batch of the first `count` items, as `collate` gives it."""
    digests = []
    began = time.monotonic()
    for first in range(0, count, _READ_TOGETHER):
        seconds = time.monotonic() - began
        seconds_for_all = seconds * count / first if first else inf
        if seconds > _SECONDS_TO_FIND_THE_PACE and seconds_for_all > PATIENCE_SECONDS:
            raise Doubt(f"reading all the data would take more than {PATIENCE_SECONDS} seconds")
        items = [data[index] for index in range(first, min(first + _READ_TOGETHER, count))]
        digests.append(fingerprints.digest(collate(items)))
    return digests


def made_optimizer(make: TorchOptimizerOf, module: nn.Module) -> torch.optim.Optimizer:
    """Make the user's optimizer for empty weights like the module's, and check that it can be used."""
    weights = [nn.Parameter(torch.empty_like(each, device="cpu")) for each in trainable(module).values()]
    try:
        made = make(list(weights))
    except (TypeError, ValueError) as error:
        raise Error(f"optimizer(parameters) failed: {error}. Try lambda p: torch.optim.SGD(p, lr=0.1).") from error
    if not isinstance(made, torch.optim.Optimizer) or not made.param_groups[0].get("lr"):
        raise Error(f"optimizer(parameters) must give a torch optimizer with a learning rate, not {made!r:.60}.")
    used = {id(each) for group in made.param_groups for each in group["params"]}
    if not used <= {id(each) for each in weights}:
        raise Error("optimizer(parameters) must use the parameters that it is given, since workers train a copy.")
    if isinstance(made, torch.optim.SparseAdam | torch.optim.LBFGS):
        raise Error(
            f"train gives an optimizer one dense gradient a step, which {type(made).__name__} cannot use. "
            "Pass optimizer=torch.optim.Adam, which also suits sparse layers here."
        )
    return made


def _optimizer_moves(make: TorchOptimizerOf, module: nn.Module) -> list[float]:
    """Return how far each step on fixed gradients moves small stand-ins for the weights, along a fixed direction."""
    seed_host()
    shapes = [[min(size, _STAND_IN_WIDTH) for size in each.shape] for each in trainable(module).values()]
    generator = torch.Generator().manual_seed(0)

    def draw() -> list[torch.Tensor]:
        """Return a tensor of each shape, with numbers between -1 and 1."""
        return [2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1 for shape in shapes]

    weights = [nn.Parameter(each) for each in draw()]
    directions = draw()
    scales = [_LEAST_GRADIENT ** each.abs() for each in draw()]
    optimizer = make(list(weights))
    moves = []
    for step in range(_OPTIMIZER_STEPS):
        before = [each.detach().clone() for each in weights]
        for weight, gradient, scale in zip(weights, draw(), scales):
            weight.grad = gradient * scale * _GRADIENT_DECAY**step
        optimizer.step()
        along = [((new.detach() - old) * direction).sum() for new, old, direction in zip(weights, before, directions)]
        moves.append(float(sum(along)))
    return moves


def _schedule_source(schedule: Schedule) -> RunInput:
    """Fingerprint a schedule by its factor at many points, and check each of them."""
    evenly = np.linspace(0, 1, 1000, endpoint=False)
    early = np.geomspace(1e-6, 1e-3, 30)  # where a short warm-up is
    factors: list[str] = []
    for progress in [*evenly.tolist(), *early.tolist()]:
        factor = schedule(progress)
        if not isinstance(factor, Real | torch.Tensor) or not 0 <= float(factor) < inf:
            raise Error(f"schedule({progress}) must be a factor of 0 or more, not {factor!r:.60}.")
        factors.append(f"{float(factor):.6g}")
    return RunInput("your own", fingerprints.digest(factors))

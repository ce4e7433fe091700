"""Trying the module, loss and metrics of a `train` job on a few fixed batches, in the caller's process.

Trials use copies, on the CPU, and go forward only: a backward pass would claim a TPU's only chip for the caller.
"""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import Error
from ..model.state import stored_state, trainable
from ..runs import fingerprints
from ..runtime.pickling import copied
from ..runtime.worker import Worker
from .module_job import ModuleJob
from .objectives import Measure, UserLoss

PATIENCE_SECONDS = 20
"""The longest that reading the data, or trying the loss, may hold up a call."""

_ENOUGH_SECONDS = 2  # after which no further batch is begun
_BATCHES = 8
_ROWS = 4  # in a batch
_ROWS_ON_A_BUDGET = 2
_CPU = Worker(0, 1, torch.device("cpu"))


class Doubt(Exception):
    """Raised when a job cannot be told from a similar one. Its message says why."""


def seed_host() -> None:
    """Seed the random generators of Python, numpy and torch's CPU, without touching any device."""
    _CPU.seed_host(0)


def try_loss(job: ModuleJob) -> tuple[dict[str, list[float]], list[object]]:
    """Return the job's losses and metrics by trial, and an outline: its first batch, metrics and gradient forks.

    The module is tried at its first weights, and at fixed random ones. Those show what a layer that starts at zero
    hides, and are the same for a module whose first weights were not seeded.
    """
    with _forward_only():
        trial = _Trial(job)
        trial.require_a_sum()
        trial.require_the_same_twice()
        results, outline = trial.results()
        del trial  # before the next copy is made
        with suppress(Exception):  # not every module can do with any weights
            at_random_weights, _ = _Trial(job, random_weights=True).results()
            results |= at_random_weights
    if not results:
        raise Doubt("the loss is not finite at first")
    return results, outline


class _Trial:
    """A copy of the job's module and functions, and batches that are spread evenly over its data."""

    def __init__(self, job: ModuleJob, random_weights: bool = False) -> None:
        self.module, loss, metrics = copied((job.module, job.loss, job.metrics))
        self.objective = UserLoss(loss, metrics, _CPU, self.module, job.settings)
        self.collate = job.collate
        self.dataset = job.dataset
        most_rows = _ROWS_ON_A_BUDGET if job.given.memory else _ROWS
        rows = min(most_rows, job.given.micro_batch or most_rows, job.given.batch_size or most_rows)
        places = np.linspace(0, len(self.dataset) - 1, _BATCHES * rows).astype(int)
        self.batches = [places[first::_BATCHES].tolist() for first in range(_BATCHES)]
        seed_host()
        if random_weights:
            _randomise(self.module)

    def results(self) -> tuple[dict[str, list[float]], list[object]]:
        """Try each batch. A result's key has a digest of its weights and batch, so only like trials are compared."""
        seed_host()
        dropped = F.dropout(torch.ones(64))  # part of the key, since another kind of CPU drops other units
        weights = fingerprints.of_weights(stored_state(self.module))
        results = {}
        outline: list[object] = []
        began = time.monotonic()
        for number, places in enumerate(self.batches):
            on_what = fingerprints.digest([weights, dropped, number, self.batch(places)])[:12]
            training = self.measure(places, training=True)
            validating = self.measure(places)
            metrics = {name: float(total) for name, total in validating.extras.items() if name.startswith("sum")}
            results[f"loss: {on_what}"] = [_mean(training), _mean(validating)]
            results |= {f"metrics: {name} {on_what}": [total] for name, total in metrics.items()}
            outline = outline or [on_what, list(metrics), _gradient_forks(training.loss)]
            if time.monotonic() - began > _ENOUGH_SECONDS:
                break
        return {key: values for key, values in results.items() if all(map(math.isfinite, values))}, outline

    def require_a_sum(self) -> None:
        """Refuse a pair whose first number is a mean, which shows when each item is given twice."""
        places = self.batches[0][:2]
        once = self.measure(places)
        twice = self.measure(places * 2)
        is_a_mean = float(once.loss) != 0 and math.isclose(once.loss, twice.loss, rel_tol=1e-4)
        has_fixed_weight = once.count == twice.count and once.count > 1
        if is_a_mean and not has_fixed_weight:
            raise Error(
                "The loss returned a pair, which must be (sum, count), but its first number is a mean. Return the "
                "mean alone, and pass any accuracy as metrics=. If items differ in size, return (mean * count, count)."
            )

    def require_the_same_twice(self) -> None:
        """Raise a doubt if the loss draws on random numbers that cannot be seeded."""
        first = self.measure(self.batches[0])
        second = self.measure(self.batches[0])
        if not torch.allclose(first.loss, second.loss, rtol=1e-6, atol=0, equal_nan=True):
            raise Doubt("the loss differs each time that it is given the same batch")

    def batch(self, places: list[int]) -> object:
        seed_host()
        return _CPU.move(self.collate([self.dataset[place] for place in places]))

    def measure(self, places: list[int], training: bool = False) -> Measure:
        batch = copied(self.batch(places))  # a loss may change its batch in place
        self.module.train(training)
        with torch.set_grad_enabled(training):
            return self.objective((batch, len(places)), scale=1.0)


def _mean(measure: Measure) -> float:
    return float(measure.loss.detach() / measure.count)


@torch.no_grad()
def _randomise(module: nn.Module) -> None:
    for weight in trainable(module).values():
        inputs = weight[0].numel() if weight.dim() > 1 else 1
        bound = math.sqrt(3 / inputs)  # which keeps the variance from layer to layer
        weight.uniform_(-bound, bound)


def _gradient_forks(loss: Tensor) -> int:
    """Count how often the gradient forks on its way back from `loss`. A `.detach()` changes that, and not the loss."""
    waiting = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    forks = 0
    while waiting:
        inputs = [node for node, _ in waiting.pop().next_functions if node is not None]
        forks += max(len(inputs) - 1, 0)
        waiting += set(inputs) - seen
        seen.update(inputs)
    return forks


@contextmanager
def _forward_only() -> Iterator[None]:
    """Keep the code within from starting a backward pass, or holding memory for one."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # compiling traces a backward pass
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # With no backward pass to come, no activations need be kept.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing))
        stack.enter_context(_Guard())
        yield


class _Guard(TorchFunctionMode):
    """Ends a trial that takes too long, or that would start a backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise Doubt("the loss takes gradients itself, so it cannot be tried beforehand")
        if time.monotonic() > self._deadline:
            raise Doubt(f"trying the module on the CPU takes more than {PATIENCE_SECONDS} seconds")
        return func(*args, **(kwargs or {}))

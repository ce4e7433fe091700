"""One optimizer step, and one pass over the validation data."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching.batches import PADDING, Examples, micro_batches
from ..display import MiB
from ..model.fusing import Fuser, fusing
from ..runtime.worker import Worker
from ..settings import Resolved
from .objectives import Measure, Objective
from .optimizers import MakeOptimizer
from .updates import Totals, Update, UpdateInBackward


class Signals(NamedTuple):
    """What the ranks must agree on. It is sent with the gradients, as more numbers to sum over the ranks."""

    stop: bool = False
    """Whether any rank was asked to stop."""
    seconds: float = 0.0
    """Rank 0's clock counts for all."""
    memory: Sequence[int] = (0,)
    """A worker's own peak on the way in, and every worker's on the way out."""

    def pack(self, worker: Worker) -> list[float]:
        memory = [0.0] * worker.size
        memory[worker.rank] = self.memory[0] / MiB
        return [float(self.stop), self.seconds if worker.rank == 0 else 0.0, *memory]

    @classmethod
    def unpack(cls, stop: float, seconds: float, *memory: float) -> "Signals":
        return cls(bool(stop), seconds, [int(each * MiB) for each in memory])


@dataclass
class StepResult:
    """The figures of one step. They stay on the device until one is asked for, and are then all read at once."""

    packed: Tensor

    @cached_property
    def _read(self) -> tuple[Totals, Signals]:
        skipped, grad_norm, loss, tokens, *signals = self.packed.cpu().tolist()
        return Totals(skipped, grad_norm, loss, tokens), Signals.unpack(*signals)

    def wait(self) -> Totals:
        """Wait until the device has finished the step, and return its totals."""
        return self._read[0]

    @property
    def agreed(self) -> Signals:
        return self._read[1]

    @property
    def skipped(self) -> bool:
        return bool(self.wait().skipped)

    @property
    def overflowed(self) -> bool:
        """Whether only the gradient was not finite."""
        totals = self.wait()
        return bool(totals.skipped and totals.tokens and math.isfinite(totals.loss))

    @property
    def figures(self) -> dict[str, Any]:
        """The fields for the step's event."""
        totals = self.wait()
        if totals.skipped:
            return {"loss": math.nan, "grad_norm": math.nan, "tokens": 0}
        return {"loss": totals.loss / totals.tokens, "grad_norm": totals.grad_norm, "tokens": round(totals.tokens)}


class Stepper:
    """Runs the model on a worker's share of each batch, a micro-batch at a time."""

    def __init__(
        self, worker: Worker, objective: Objective, settings: Resolved, make_optimizer: MakeOptimizer | None = None
    ) -> None:
        self.worker = worker
        self.objective = objective
        self.settings = settings
        update_rule = UpdateInBackward if settings.step_in_backward else Update
        self.update = update_rule(worker, objective, settings, make_optimizer)
        self.fuser = Fuser() if settings.compile and not worker.compiles else None
        worker.set_precision(settings.precision)
        worker.in_lockstep = objective.same_on_all_ranks

    def step(
        self, examples: Examples, rows: Sequence[int], lr: float, number: int, signals: Callable[[], Signals] = Signals
    ) -> StepResult:
        """Learn from `rows`. In fp16, a step whose gradient overflows is taken again at a lower scale."""
        scaler = self.update.scaler
        examples = self._examples_for(examples, rows, number)
        while True:
            result = self._attempt(examples, rows, lr, number, signals)
            try_again = scaler.enabled and scaler.adjust(result.skipped, result.overflowed)
            if not try_again:
                return result

    def _attempt(
        self, examples: Examples, rows: Sequence[int], lr: float, number: int, signals: Callable[[], Signals]
    ) -> StepResult:
        worker = self.worker
        # The random generators are seeded from the step's number, so a checkpoint needs none of their state.
        seeds = np.random.SeedSequence([self.settings.seed, number, worker.rank])
        worker.seed(int(seeds.generate_state(1)[0]))
        self.objective.module.train()
        self.objective.begin_step(examples, number)
        self.update.begin(lr)

        parts = self._training_micro_batches(rows, len(examples))
        for index, part in enumerate(parts):
            if index > 0:
                worker.sync()  # on a TPU each micro-batch is one program, and the last is one with the update
            batch = examples.batch(part, rows, worker.fixed_shapes)
            if batch is not None:
                with fusing(self.fuser):
                    self.update.backward(self._forward(batch), last=index == len(parts) - 1)

        # The gradients are summed over the workers and clipped, and the optimizer steps: see updates.py.
        own_signals = worker.numbers(signals().pack(worker))
        packed = self.update.step(own_signals)
        worker.sync()
        return StepResult(packed)

    @torch.no_grad()
    def evaluate(self, examples: Examples, after_each: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Return the loss over all of `examples`, each counted once, and whatever else the objective reports.

        `after_each` is called after each micro-batch.
        """
        worker = self.worker
        self.objective.module.eval()
        rows = list(range(len(examples)))
        if examples.lengths is not None:
            rows = np.argsort(examples.lengths, kind="stable").tolist()
        examples = self._examples_for(examples, rows, None)
        measured = []
        for part in self._micro_batches(rows):
            batch = examples.batch(part, rows, worker.fixed_shapes)
            if batch is not None:
                measured.append(self._forward(batch).stacked())
                worker.sync()
                after_each()
        own = [dict(zip(names, values.cpu().tolist())) for names, values in measured]
        sums: dict[str, float] = defaultdict(float)
        for figures in chain.from_iterable(worker.gather(own)):
            for name, value in figures.items():
                sums[name] += value
        if not sums["count"]:
            return {}
        return {"loss": sums["loss"] / sums["count"], "tokens": round(sums["count"]), **self.objective.report(sums)}

    def _examples_for(self, examples: Examples, rows: Sequence[int], step: int | None) -> Examples:
        with self.worker.autocast(self.settings.precision):
            return self.objective.examples_for(examples, rows[self.worker.rank :: self.worker.size], step)

    def _training_micro_batches(self, rows: Sequence[int], count: int) -> list[list[int]]:
        """Return this worker's micro-batches of one batch. The data has `count` rows in all."""
        if self.worker.compiles and self.worker.in_lockstep:  # fewer micro-batches would be a new program to compile
            missing = self.settings.batch_size - len(rows)
            rows = [*rows, *[PADDING] * missing]
        parts = self._micro_batches(rows)
        if self.objective.has_batch_norm:
            return [self._fill_single_row(part, count) for part in parts]
        return parts

    def _micro_batches(self, rows: Sequence[int]) -> list[list[int]]:
        worker = self.worker
        return micro_batches(rows, worker.rank, worker.size, self.settings.micro_batch, worker.fixed_shapes)

    def _fill_single_row(self, part: list[int], count: int) -> list[int]:
        """Fill up a micro-batch of one row, which batch norm cannot take, with the rows that follow it in the data."""
        rows = [row for row in part if row != PADDING]
        if len(rows) != 1:
            return part
        return [(rows[0] + offset) % count for offset in range(min(self.settings.micro_batch, count))]

    def _forward(self, batch: object) -> Measure:
        """Run the forward pass on the device, and return the loss."""
        batch = self.worker.move(batch)
        with self.worker.autocast(self.settings.precision):
            # The chunked loss makes the output layer's gradient during this pass, so it needs the loss scale now.
            return self.objective(batch, self.update.scaler.scale)

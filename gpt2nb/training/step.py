"""One optimizer step, and one pass over the validation data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import PADDING, Examples, micro_batches
from ..display import MiB
from ..runtime.worker import Worker
from ..settings import Resolved
from .objectives import Measure, Objective
from .optimizers import MakeOptimizer
from .updates import Totals, Update, UpdateInBackward


class Signals(NamedTuple):
    """What the ranks must agree on. It rides on the gradients' reduction, as numbers that are summed."""

    stop: bool = False
    """Whether any rank was asked to."""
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
    """It stays on the device until something of it is asked for, and is then read in one piece."""

    packed: Tensor

    @cached_property
    def _read(self) -> tuple[Totals, Signals]:
        skipped, grad_norm, loss, tokens, *signals = self.packed.cpu().tolist()
        return Totals(skipped, grad_norm, loss, tokens), Signals.unpack(*signals)

    def wait(self) -> Totals:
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
        """For the step's event."""
        totals = self.wait()
        if totals.skipped:
            return {"loss": math.nan, "grad_norm": math.nan, "tokens": 0}
        return {"loss": totals.loss / totals.tokens, "grad_norm": totals.grad_norm, "tokens": round(totals.tokens)}


class Stepper:
    def __init__(
        self, worker: Worker, objective: Objective, settings: Resolved, make_optimizer: MakeOptimizer | None = None
    ) -> None:
        self.worker, self.objective, self.settings = worker, objective, settings
        kind = UpdateInBackward if settings.step_in_backward else Update
        self.update = kind(worker, objective, settings, make_optimizer)
        worker.set_precision(settings.precision)
        worker.in_lockstep = objective.same_on_all_ranks

    def step(
        self, examples: Examples, rows: Sequence[int], lr: float, number: int, signals: Callable[[], Signals] = Signals
    ) -> StepResult:
        """Learn from `rows`. In fp16, a step whose gradient overflows is taken again at a lower scale."""
        scaler = self.update.scaler
        while True:
            result = self._attempt(examples, rows, lr, number, signals)
            if not scaler.enabled or not scaler.adjust(result.skipped, result.overflowed):
                return result

    def _attempt(
        self, examples: Examples, rows: Sequence[int], lr: float, number: int, signals: Callable[[], Signals]
    ) -> StepResult:
        worker, update = self.worker, self.update
        # The random generators are seeded from the step's number, so a checkpoint needs none of their state.
        worker.seed(int(np.random.SeedSequence([self.settings.seed, number, worker.rank]).generate_state(1)[0]))
        self.objective.module.train()
        self.objective.begin_step(examples, number)
        update.begin(lr)
        # A short batch with fewer micro-batches would be a new program to compile.
        missing = self.settings.batch_size - len(rows) if worker.compiles and worker.in_lockstep else 0
        parts = self._micro_batches([*rows, *[PADDING] * missing])
        if self.objective.needs_company:
            parts = [self._in_company(part, len(examples)) for part in parts]
        for index, part in enumerate(parts):
            if index:
                worker.sync()  # the last micro-batch is one program with the update
            if (batch := examples.batch(part, rows, worker.fixed_shapes)) is not None:
                update.backward(self._measure(worker.move(batch)), last=index == len(parts) - 1)
        packed = update.step(worker.numbers(signals().pack(worker)))
        worker.sync()
        return StepResult(packed)

    @torch.no_grad()
    def evaluate(self, examples: Examples) -> dict[str, Any]:
        """The loss over all of `examples`, each counted once, and whatever else the objective reports."""
        worker = self.worker
        self.objective.module.eval()
        rows = list(range(len(examples)))
        if examples.lengths is not None:
            rows = np.argsort(examples.lengths, kind="stable").tolist()
        measured = []
        for part in self._micro_batches(rows):
            if (batch := examples.batch(part, rows, worker.fixed_shapes)) is not None:
                measured.append(self._measure(worker.move(batch)).stacked())
                worker.sync()
        own = [dict(zip(names, values.cpu().tolist())) for names, values in measured]
        sums: dict[str, float] = {}
        for figures in (each for theirs in worker.gather(own) for each in theirs):
            sums |= {name: sums.get(name, 0.0) + value for name, value in figures.items()}
        if not sums.get("count"):
            return {}
        return {"loss": sums["loss"] / sums["count"], "tokens": round(sums["count"]), **self.objective.report(sums)}

    def _micro_batches(self, rows: Sequence[int]) -> list[list[int]]:
        worker = self.worker
        return micro_batches(rows, worker.rank, worker.size, self.settings.micro_batch, worker.fixed_shapes)

    def _in_company(self, part: list[int], count: int) -> list[int]:
        """Fill up a micro-batch that has only one of the `count` rows, with those that follow it in the data."""
        rows = [row for row in part if row != PADDING]
        if len(rows) != 1:
            return part
        return [(rows[0] + offset) % count for offset in range(min(self.settings.micro_batch, count))]

    def _measure(self, batch: object) -> Measure:
        with self.worker.autocast(self.settings.precision):
            return self.objective(batch, self.update.scaler.scale)

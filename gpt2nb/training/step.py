"""One optimizer step, and one pass over the validation data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..data.batches import Examples, micro_batches
from ..runtime.worker import Worker
from ..settings import Settings
from .objectives import Measure, Objective
from .updates import Update


@dataclass(frozen=True)
class Outcome:
    loss: float
    """NaN if the step was skipped."""
    count: int
    grad_norm: float
    votes: list[float]


@dataclass
class Stepper:
    worker: Worker
    objective: Objective
    update: Update
    settings: Settings

    def step(self, examples: Examples, rows: Sequence[int], lr: float, number: int, votes: Sequence[float]) -> Outcome:
        """Learn from `rows`. Each worker's `votes` ride on the gradients' reduction, and come back summed."""
        worker, update = self.worker, self.update
        self.objective.module.train()
        while True:
            # Chance follows from the step's number, so a checkpoint needs no generator's state.
            worker.seed(int(np.random.SeedSequence([self.settings.seed, number, worker.rank]).generate_state(1)[0]))
            update.begin(lr)
            totals = worker.tensor([0.0, 0.0, *votes])
            for batch in self._batches(examples, rows):
                measure = self._measure(batch)
                update.backward(measure.loss, measure.count)
                totals[:2] += torch.stack([measure.loss.detach(), measure.count])
                del measure
                worker.sync()
            summed = torch.cat([update.reduce(totals)[None], totals])
            worker.sync()
            norm, loss, count, *tally = summed.cpu().tolist()
            if count and math.isfinite(loss) and math.isfinite(norm):
                update.apply(count, norm / count)
                worker.sync()
                return Outcome(loss / count, round(count), norm / count, tally)
            again = update.discard(loss) and count
            worker.sync()
            if not again:
                return Outcome(math.nan, 0, math.nan, tally)

    @torch.no_grad()
    def evaluate(self, examples: Examples) -> dict[str, Any]:
        """The loss over all of `examples`, each counted once, and whatever else the objective reports."""
        self.objective.module.eval()
        rows = (
            range(len(examples)) if examples.lengths is None else np.argsort(examples.lengths, kind="stable").tolist()
        )
        totals = self.worker.tensor([0.0] * (2 + self.objective.extras))
        for batch in self._batches(examples, rows):
            measure = self._measure(batch)
            totals += torch.stack([measure.loss, measure.count, *measure.extras])
            self.worker.sync()
        self.worker.add_up([totals])
        self.worker.sync()
        loss, count, *extras = totals.cpu().tolist()
        return {"loss": loss / count, "tokens": round(count), **self.objective.report(count, extras)} if count else {}

    def _batches(self, examples: Examples, rows: Sequence[int]) -> Iterator[Any]:
        worker = self.worker
        for part in micro_batches(rows, worker.rank, worker.size, self.settings.micro_batch or 1, worker.compiles):
            if (batch := examples.batch(part, rows, worker.compiles)) is not None:
                yield worker.move(batch)

    def _measure(self, batch: Any) -> Measure:
        with self.worker.autocast(self.settings.precision or "fp32"):
            return self.objective(batch, self.update.scale)

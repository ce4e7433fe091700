"""The training loop. It runs on every worker, and knows nothing of back ends, heads or memory techniques."""

import copy
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.batches import Examples, Order
from ..display import MiB
from ..errors import Error
from ..events import Event
from ..runtime.host import keep_freed_memory, return_holes_above
from ..runtime.worker import Worker
from ..settings import Settings
from .checkpoints import OPTIMIZER, Checkpoint, Shelf
from .saving import Destination, Saver
from .schedule import Position
from .step import Stepper
from .tasks import Task, restore
from .updates import update_rule

_MOST_SKIPPED_IN_A_ROW = 5
_VALIDATIONS, _LEAST_GAP, _MOST_GAP = 5, 10, 200  # by default: so many a run, and so many steps apart
_RETRY_SECONDS = 30


@dataclass
class Job:
    task: Task
    training: Examples
    validation: Examples | None
    settings: Settings
    """With every default filled in."""
    destination: Destination
    position: Position
    checkpoint: Checkpoint | None = None
    keep_freed: bool | None = None
    forecast: int = 0
    """The resident bytes that the plan expects."""


def run_job(worker: Worker, job: Job) -> Path:
    """Train until the run is finished or asked to stop. On rank 0, returns the folder that has the last checkpoint."""
    keep_freed_memory(False if job.keep_freed is not None else None)
    loop = _Loop(worker, replace(job, task=copy.copy(job.task)))  # the caller's task must not hold on to the module
    keep_freed_memory(job.keep_freed)
    loop.run()
    return loop.saver.destination.folder


class _Loop:
    def __init__(self, worker: Worker, job: Job) -> None:
        self.worker, self.job, self.settings, self.position = worker, job, job.settings, replace(job.position)
        checkpoint = job.checkpoint
        objective = job.task.build(worker, job.settings, checkpoint.path if checkpoint else None)
        update = update_rule(worker, objective.module, job.settings)
        if checkpoint and checkpoint.has_optimizer:
            restore(checkpoint.path / OPTIMIZER, update.optimizer.state)
            update.restore(**checkpoint.manifest["scaler"])
        worker.sync()
        self.history = checkpoint.history() if checkpoint else []
        self.validations = [event for event in self.history if event.kind == "validation"]
        self.stepper = Stepper(worker, objective, update, job.settings)
        self.saver = Saver(job.destination, job.task, update, self.history, self.emit)
        kept = Shelf(job.destination.folder).by_validation() if checkpoint else []
        losses = (each.validation_loss or 0.0 for each in kept if each.position.step <= self.position.step)
        self.best_loss = worker.gather(min(losses, default=math.inf))[0]

    def run(self) -> None:
        worker, settings, position = self.worker, self.settings, self.position
        order = Order(self.job.training, settings.batch_size or 1, settings.seed)
        self.emit("start", text=worker.device.type, seconds=position.seconds, progress=position.progress)
        if position.step == 0:
            self.validate()
        origin = time.monotonic() - position.seconds
        save_at, skipped, stop, pace = position.seconds + 60 * settings.save_minutes, 0, False, 0.0
        while not (position.finished or stop):
            began, progress = time.monotonic(), position.progress
            lr = (settings.lr or 0) * position.lr_factor(settings.warmup)
            # Rank 0's clock counts for all, read as it will stand at the end of this step.
            clock = began - origin + pace
            votes = [worker.link.stop_requested(), clock * (worker.rank == 0), clock >= save_at and worker.rank == 0]
            votes += [worker.peak_memory() / MiB * (rank == worker.rank) for rank in range(worker.size)]
            outcome = self.stepper.step(self.job.training, order.rows(position.step), lr, position.step, votes)
            stop, save_now = bool(outcome.votes[0]), bool(outcome.votes[2])
            if self.job.keep_freed:
                return_holes_above(self.job.forecast)
            took = time.monotonic() - began
            pace = min(took, 2 * pace) if pace else took / 8  # a first step that compiles says little of the next
            position.step, position.seconds = position.step + 1, max(position.seconds, outcome.votes[1])
            self.emit(
                "step",
                loss=outcome.loss,
                lr=lr,
                grad_norm=outcome.grad_norm,
                tokens=outcome.count,
                step_seconds=took,
                seconds=position.seconds,
                progress=position.progress,
                memory=[int(each * MiB) for each in outcome.votes[3:]],
            )
            skipped = 0 if outcome.count else skipped + 1
            if skipped:
                self.give_up_or_go_on(skipped)
                if not (position.finished or stop):
                    continue  # the weights are in doubt, so they must not push a good checkpoint out
            loss = self.validate() if self.validation_due(progress) else None
            improved = loss is not None and loss < self.best_loss and self.job.destination.retention.best
            final = position.finished or stop
            if final or improved or save_now or position.step % (settings.save_every or math.inf) == 0:
                saved = worker.rank != 0 or self.saver.save(position, loss, final)
                save_at = time.monotonic() - origin + (60 * settings.save_minutes if saved else _RETRY_SECONDS)
                if all(worker.gather(saved)) and loss is not None:
                    self.best_loss = min(self.best_loss, loss)
        ending = "stopped early" if position.stopped_early else "finished" if position.finished else "interrupted"
        self.emit("end", text=ending, seconds=position.seconds, memory=worker.gather(worker.peak_memory()))

    def emit(self, kind: str, **fields: Any) -> Event:
        event = Event(kind, self.position.step, **fields)
        if self.worker.rank == 0:
            self.history.append(event)
            self.worker.link.send(event)
        return event

    def validation_due(self, progress_before: float) -> bool:
        position = self.position
        if position.finished:
            return True
        if self.settings.eval_every:
            return position.step % self.settings.eval_every == 0
        gap = position.step - (self.validations[-1].step if self.validations else 0)
        at_mark = int(position.progress * _VALIDATIONS) > int(progress_before * _VALIDATIONS)
        return gap >= _MOST_GAP or (at_mark and gap >= _LEAST_GAP)

    def validate(self) -> float | None:
        """Score the validation data, show a sample, and stop the run if patience has run out."""
        figures = self.stepper.evaluate(self.job.validation) if self.job.validation else {}
        loss = figures["loss"] if math.isfinite(figures.get("loss", math.nan)) else None
        event = Event("validation", self.position.step)
        if figures:
            # The pretrained model is the yardstick, not a candidate.
            earlier = [each.loss or 0.0 for each in self.validations if each.best]
            best = self.position.step > 0 and loss is not None and loss < min(earlier, default=math.inf)
            event = self.emit("validation", **figures, best=best)
        self.validations.append(event)
        this_leg = [each for each in self.validations if each.step > self.position.leg_step]
        if figures and (patience := self.settings.patience) and not self.position.finished:
            self.position.stopped_early = len(this_leg) >= patience and not any(e.best for e in this_leg[-patience:])
        if self.worker.rank == 0:
            try:
                if sample := self.job.task.sample(self.worker, self.settings):
                    self.emit("sample", prompt=sample[0], text=sample[1])
            except Error as error:
                self.emit("notice", text=f"There is no sample. {error}")
        self.worker.barrier()
        return loss

    def give_up_or_go_on(self, skipped: int) -> None:
        if skipped >= _MOST_SKIPPED_IN_A_ROW or (self.position.finished and skipped == self.position.step):
            raise Error(
                f"Training stopped at step {self.position.step}: the loss or its gradient was NaN or infinite "
                f"{skipped} times in a row. Checkpoints in {self.job.destination.folder} from before then are kept. "
                "Try a lower lr or precision='fp32', and check the data for NaN."
            )
        self.emit("notice", text=f"Step {self.position.step} was skipped: its loss or gradient was not finite.")

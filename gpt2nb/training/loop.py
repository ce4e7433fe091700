"""The training loop. It runs on every worker, and knows nothing of back ends, heads or memory techniques."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from ..data.batches import Examples, Order
from ..errors import Error
from ..events import Event
from ..runs.checkpoints import Checkpoint
from ..runs.folder import RunFolder
from ..runs.saving import Saver, Snapshot
from ..runs.state import TrainState
from ..runtime.host import return_holes_above, returning_freed_memory
from ..runtime.worker import Worker
from ..settings import Resolved
from .clock import Clock
from .keeper import Keeper
from .schedule import SavePolicy, lr_factor, validation_due
from .step import Signals, Stepper, StepResult
from .tasks import Task

_MOST_SKIPPED = 5  # in a row


@dataclass(frozen=True)
class MemoryPlan:
    """How the work is cut up to fit in memory. Sizes are one worker's, in bytes."""

    settings: Resolved
    limit: int
    peak: int = 0
    keep_freed: bool | None = None
    """Whether the CPU's allocator keeps what is freed. None leaves it alone."""
    unmeasured: int = 0
    """The forecast of what the device's own gauge leaves out."""


@dataclass(frozen=True)
class Job:
    task: Task
    training: Examples
    validation: Examples | None
    plan: MemoryPlan
    saver: Saver
    state: TrainState
    checkpoint: Checkpoint | None
    history: list[Event]
    """Up to the checkpoint."""
    schedule: Callable[[float], float] | None = None
    """The user's own, from progress to a factor of the learning rate."""


def run_job(worker: Worker, job: Job) -> RunFolder:
    """Train until the run is finished or asked to stop. On rank 0, returns the folder that has the last checkpoint."""
    with returning_freed_memory(then_keep=job.plan.keep_freed):
        loop = Loop(worker, job)
    with closing(loop.keeper):
        loop.run()
    return loop.keeper.saver.folder


class Loop:
    def __init__(self, worker: Worker, job: Job) -> None:
        self.worker = worker
        self.job = job
        self.settings = job.plan.settings
        self.state = job.state
        self.history = list(job.history)
        self.model = job.task.build(worker, self.settings, job.checkpoint)
        self.stepper = Stepper(worker, self.model.objective, self.settings, self.model.make_optimizer)
        if job.checkpoint:
            self.stepper.update.restore(job.checkpoint)
        worker.sync()
        self.order = Order(job.training, self.settings.batch_size, self.settings.seed)
        save_seconds = 60 * self.settings.save_minutes
        self.saves = SavePolicy(self.settings.save_every, save_seconds, next_at=self.state.seconds + save_seconds)
        self.keeper = Keeper(job.saver, self.state.step, self.emit)
        self.validations = [event for event in self.history if event.kind == "validation"]
        self.pending: deque[tuple[int, float, float, StepResult]] = deque()
        self.skipped_in_a_row = 0
        self.stop_requested = False

    def run(self) -> None:
        self.emit("start", text=self.worker.device.type, seconds=self.state.seconds, progress=self.state.progress)
        if self.state.step == 0:
            self.validate()
        self.clock = Clock(self.state.seconds, self.worker.compilations)
        while not self.ending:
            before = self.state
            self.step()
            if self.skipped_in_a_row and not self.ending:
                continue  # the weights are in doubt, so they must not push a good checkpoint out
            loss = self.validate() if self.validation_due(before) else None
            if self.save_due() or loss is not None:
                self.keep(loss)
        self.emit("end", text=self.ending, seconds=self.state.seconds, memory=self.worker.gather(self.peak_memory()))

    @property
    def ending(self) -> str:
        """Why the loop ends, or "" while it goes on."""
        if self.state.finished:
            return "stopped early" if self.state.stopped_early else "finished"
        return "interrupted" if self.stop_requested else ""

    def step(self) -> None:
        before, began = self.state, time.monotonic()
        factor = self.job.schedule(before.progress) if self.job.schedule else lr_factor(before, self.settings.warmup)
        lr = self.settings.lr * float(factor)
        result = self.stepper.step(self.job.training, self.order.rows(before.step), lr, before.step, self.signals)
        self.state = replace(before, step=before.step + 1)
        self.pending.append((self.state.step, lr, began, result))
        self.read_results(keep_pending=self.worker.lag)
        if self.save_due() or self.skipped_in_a_row or self.validation_due(before):
            self.read_results(keep_pending=0)
        if self.job.plan.keep_freed:
            return_holes_above(self.job.plan.peak)

    def signals(self) -> Signals:
        """What this worker tells the others. It is asked late in a step, so that a stop need not wait for the next."""
        return Signals(self.worker.link.stop_requested(), self.clock.read(), [self.peak_memory()])

    def read_results(self, keep_pending: int) -> None:
        """Read the results of all steps but the last `keep_pending`, report them, and take in what the ranks agreed."""
        while len(self.pending) > keep_pending:
            step, lr, began, result = self.pending.popleft()
            figures, agreed = result.figures, result.agreed
            ended = self.pending[0][2] if self.pending else time.monotonic()
            self.state = replace(self.state, seconds=max(self.state.seconds, agreed.seconds))
            self.stop_requested |= agreed.stop
            timing = {"step_seconds": ended - began, "seconds": self.state.seconds}
            progress = replace(self.state, step=step).progress
            self.emit("step", step, lr=lr, **figures, **timing, progress=progress, memory=agreed.memory)
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped else 0
            if self.skipped_in_a_row:
                self.note_skipped(step)

    def note_skipped(self, step: int) -> None:
        last = self.state.finished and step == self.state.step
        if self.skipped_in_a_row >= (min(2, step) if last else _MOST_SKIPPED):
            raise Error(
                f"Training stopped at step {step}: the loss or its gradient was NaN or infinite "
                f"{self.skipped_in_a_row} times in a row. Checkpoints in {self.job.saver.folder.path} from before then "
                "are kept. Try a lower lr or precision='fp32', and check the data for NaN."
            )
        text = f"Step {step} was skipped: its loss or gradient was not finite."
        if self.settings.step_in_backward:
            text += " If its loss was finite, the weights whose own gradient was have moved all the same."
        self.emit("notice", step, text=text)

    def validation_due(self, before: TrainState) -> bool:
        last = self.validations[-1].step if self.validations else 0
        epoch = len(self.job.training) / self.settings.batch_size if self.job.validation else math.inf
        return validation_due(before, self.state, last, self.settings.eval_every, epoch)

    def validate(self) -> float | None:
        """Score the validation data, show a sample, and stop the run if patience has run out."""
        with returning_freed_memory(then_keep=self.job.plan.keep_freed):
            figures = self.stepper.evaluate(self.job.validation) if self.job.validation else {}
        loss = figures["loss"] if math.isfinite(figures.get("loss", math.nan)) else None
        if figures:
            to_beat = min((each.loss or 0.0 for each in self.validations if each.best), default=math.inf)
            best = self.state.step > 0 and loss is not None and loss < to_beat  # step 0 is the yardstick, no candidate
            self.validations.append(self.emit("validation", **figures, best=best))
            if self.out_of_patience():
                self.state = replace(self.state, stopped_early=True)
        else:
            self.validations.append(Event("validation", self.state.step))
        if self.worker.rank == 0:
            self.sample()
        self.worker.barrier()
        return loss

    def out_of_patience(self) -> bool:
        """Return True if none of the last `patience` validations was a new best."""
        patience = self.settings.patience
        if patience == 0 or self.state.finished:
            return False
        latest = [each for each in self.validations if each.step > self.state.leg_step][-patience:]
        return len(latest) == patience and not any(each.best for each in latest)

    def sample(self) -> None:
        try:
            if sample := self.model.sample():
                self.emit("sample", prompt=sample.prompt, text=sample.text)
        except Error as error:
            self.emit("notice", text=f"There is no sample. {error}")

    def save_due(self) -> bool:
        return bool(self.ending) or self.saves.due(self.state)

    def keep(self, validation_loss: float | None) -> None:
        """Write a checkpoint if one is due, and otherwise hold the weights if they are the best so far."""
        if self.worker.rank == 0:
            snapshot = self.snapshot(validation_loss)
            began = self.clock.read()
            if self.ending:
                self.keeper.save_last(snapshot)
            elif not self.save_due():
                self.keeper.hold_if_best(snapshot)
            elif self.keeper.save(snapshot):
                self.saves.saved(began, ended=self.clock.read())
            else:
                self.saves.failed(ended=self.clock.read())
        self.saves = self.worker.gather(self.saves)[0]

    def snapshot(self, validation_loss: float | None) -> Snapshot:
        return Snapshot(
            self.state,
            validation_loss,
            weights=self.model.files,
            base=self.model.base_files,
            optimizer=self.stepper.update.optimizer.state_dict(),
            scaler=self.stepper.update.scaler.state_dict(),
            events=list(self.history),
        )

    def peak_memory(self) -> int:
        return self.worker.peak_memory() + self.job.plan.unmeasured

    def emit(self, kind: str, step: int | None = None, **fields: Any) -> Event:
        event = Event(kind, self.state.step if step is None else step, **fields)
        if self.worker.rank == 0:
            self.history.append(event)
            self.worker.link.send(event)
        return event

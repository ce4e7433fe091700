"""The training loop. It runs on every worker, and knows nothing of back ends, heads or memory techniques."""

import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..batching.batches import Order
from ..errors import Error
from ..events import Event, History
from ..runs.checkpoints import Checkpoint, Score
from ..runs.folder import RunFolder
from ..runs.saving import Saver, Snapshot
from ..runs.state import TrainState
from ..runtime.hardware.host import keep_freed_memory, return_holes_above, returning_freed_memory
from ..runtime.placement import copy_on_cpu
from ..runtime.worker import Worker
from .checkpointer import Checkpointer
from .job import Job
from .schedule import SavePolicy, TrainingClock, validation_due
from .step import Signals, Stepper, StepResult

_MOST_SKIPPED = 5  # steps in a row
_MOST_SKIPPED_AT_THE_END = 2
_SAME_SCORE = 1e-5  # relative


class StartingPoint(NamedTuple):
    """Where a run stands as its workers start."""

    state: TrainState
    checkpoint: Checkpoint | None
    history: list[Event]
    """The events up to the checkpoint."""
    best: Checkpoint | None = None
    """The best weights so far, if the code that scored them may have been edited since."""
    opening: Sequence[Event] = ()
    """The starting model's validation and sample, if an earlier run has made them."""


class _PendingStep(NamedTuple):
    """A step whose figures are still on the device."""

    number: int
    lr: float
    began: float
    result: StepResult
    report: dict[str, Any]
    """The objective's own figures."""


def run_job(worker: Worker, job: Job, saver: Saver, start: StartingPoint) -> RunFolder:
    """Train until the run is finished or asked to stop. On rank 0, return the folder that has the last checkpoint."""
    with returning_freed_memory(then_keep=job.memory.keep_freed):
        loop = Loop(worker, job, saver, start)
    with closing(loop.checkpointer):
        loop.run()
    return loop.checkpointer.saver.folder


class Loop:
    def __init__(self, worker: Worker, job: Job, saver: Saver, start: StartingPoint) -> None:
        self.worker = worker
        self.job = job
        self.settings = job.settings
        self.state = start.state
        self.history = list(start.history)
        self.opening = start.opening

        if start.best and job.validation and not start.best.damage():
            self.score_again(start.best, saver.folder)
        self.model = job.build(worker, start.checkpoint)
        self.stepper = Stepper(worker, self.model.objective, self.settings, job.make_optimizer)
        if start.checkpoint:
            self.stepper.update.restore(start.checkpoint)
        worker.sync()

        self.order = Order(job.training, self.settings.data_rows, self.settings.seed)
        save_seconds = 60 * self.settings.save_minutes
        self.saves = SavePolicy(self.settings.save_every, save_seconds, next_at=self.state.seconds + save_seconds)
        self.checkpointer = Checkpointer(saver, self.state.step, self.emit)
        self.validations = History(self.history).validations
        self.pending: deque[_PendingStep] = deque()
        self.skipped_in_a_row = 0
        self.stop_requested = False

    def score_again(self, best: Checkpoint, folder: RunFolder) -> None:
        """Validate the best weights with the code as it is now, so that later ones are compared with their like."""
        job = self.job
        assert job.validation
        with returning_freed_memory(then_keep=job.memory.keep_freed):
            module = None if job.module is None else copy_on_cpu(job.module)
            objective = replace(job, module=module).build(self.worker, best).objective
            figures = Stepper(self.worker, objective, self.settings, job.make_optimizer).evaluate(job.validation)
        figures.pop("remark", None)
        score = job.score_of(Event("validation", best.state.step, **figures))
        if score and best.score and np.allclose(score, best.score, rtol=_SAME_SCORE, atol=0):
            return
        self.emit("validation", best.state.step, **figures, best=True)
        if self.worker.rank == 0:
            folder.checkpoints.score_anew(best, score)

    def run(self) -> None:
        """Repeat until the end: take a step, validate if that is due, and save if that is."""
        self.emit("start", text=self.worker.device.type, seconds=self.state.seconds, progress=self.state.progress)
        if self.state.step == 0:
            self.open()
        self.clock = TrainingClock(self.state.seconds, self.worker.compilations)
        while not self.ending:
            before = self.state
            self.take_step()
            if self.skipped_in_a_row and not self.ending:
                continue  # the weights are in doubt, so they must not push a good checkpoint out
            score = self.validate() if self.is_time_to_validate(before) else None
            if self.save_due() or score is not None:
                self.keep(score)
        peaks = self.worker.gather(self.peak_memory())
        self.emit("end", text=self.ending, seconds=self.state.seconds, memory=peaks)

    @property
    def ending(self) -> str:
        """Why the loop ends, or "" while it goes on."""
        if self.state.stopped_early:
            return "stopped early"
        if self.state.finished:
            return "finished"
        return "interrupted" if self.stop_requested else ""

    def take_step(self) -> None:
        """Take one optimizer step, and report it."""
        before = self.state
        began = time.monotonic()
        lr = self.job.learning_rate(before)
        examples, rows = self.job.batch_of(self.order.rows(before.step), before.step)
        result = self.stepper.step(examples, rows, lr, before.step, self.signals)
        self.state = replace(before, step=before.step + 1)

        # A device that runs ahead would have to wait if its figures were read at once, so they are read a step late.
        self.pending.append(_PendingStep(self.state.step, lr, began, result, self.model.objective.step_report()))
        self.read_results(keep_pending=self.worker.lag)
        if self.save_due() or self.skipped_in_a_row or self.is_time_to_validate(before):
            self.read_results(keep_pending=0)
        self.limit_holes()

    def limit_holes(self) -> None:
        if self.job.memory.keep_freed:
            return_holes_above(self.job.memory.peak)

    def signals(self) -> Signals:
        """Return what this worker tells the others. It is asked late in a step, so that a stop is heard soon."""
        return Signals(self.worker.link.stop_requested(), self.clock.read(), [self.peak_memory()])

    def read_results(self, keep_pending: int) -> None:
        """Read the results of all steps but the last `keep_pending`, report them, and take in what the ranks agreed."""
        while len(self.pending) > keep_pending:
            step = self.pending.popleft()
            agreed = step.result.agreed  # this waits for the device
            ended = self.pending[0].began if self.pending else time.monotonic()
            self.state = replace(self.state, seconds=max(self.state.seconds, agreed.seconds))
            self.stop_requested |= agreed.stop
            self.remark(step.report.pop("remark", ""))
            self.emit(
                "step",
                step.number,
                lr=step.lr,
                step_seconds=ended - step.began,
                seconds=self.state.seconds,
                progress=replace(self.state, step=step.number).progress,
                memory=agreed.memory,
                **step.result.figures,
                **step.report,
            )
            if step.result.skipped:
                self.note_skipped(step.number)
            else:
                self.skipped_in_a_row = 0

    def note_skipped(self, step: int) -> None:
        """Report a step whose loss or gradient was not finite, and end the run if there have been too many."""
        self.skipped_in_a_row += 1
        is_last = self.state.finished and step == self.state.step
        limit = min(_MOST_SKIPPED_AT_THE_END, step) if is_last else _MOST_SKIPPED
        if self.skipped_in_a_row >= limit:
            folder = self.checkpointer.saver.folder.path
            raise Error(
                f"Training stopped at step {step}: the loss or its gradient was NaN or infinite "
                f"{self.skipped_in_a_row} times in a row. Checkpoints in {folder} from before then are kept. "
                "Try a lower lr or precision='fp32', and check the data for NaN."
            )
        text = f"Step {step} was skipped: its loss or gradient was not finite."
        if self.settings.step_in_backward:
            text += " If its loss was finite, the weights with finite gradients have moved all the same."
        self.emit("notice", step, text=text)

    def is_time_to_validate(self, before: TrainState) -> bool:
        last = self.validations[-1].step if self.validations else 0
        epoch = len(self.job.training) / self.settings.data_rows if self.job.validation else math.inf
        return validation_due(before, self.state, last, self.settings.eval_every, epoch)

    def open(self) -> None:
        """Validate the starting model, or report what an earlier run has found of it."""
        if not self.opening:
            self.validate()
            return
        for event in self.opening:
            self.send(event)
        self.validations += [each for each in self.opening if each.kind == "validation"] or [Event("validation", 0)]

    def validate(self) -> Score | None:
        """Validate, show a sample, and stop the run if patience has run out. Return the score of the weights."""
        keep_freed_memory(self.job.memory.keep_freed)  # a validation's tensors do not fit the holes that steps leave
        figures = self.stepper.evaluate(self.job.validation, self.limit_holes) if self.job.validation else {}
        self.remark(figures.pop("remark", ""))
        if self.state.step == 0 and not math.isfinite(figures.get("loss", 0)):
            self.remark(
                "The validation loss is not finite, so it picks no best model. Check the held-out data for NaN."
            )
        score = self.job.score_of(Event("validation", self.state.step, **figures)) if figures else None
        if figures:
            self.validations.append(self.emit("validation", **figures, best=self.is_best(score)))
            is_done = self.state.step > 0 and self.job.has_reached_its_goal(self.validations[-1])
            if is_done or self.out_of_patience():
                self.state = replace(self.state, stopped_early=True)
        else:
            self.validations.append(Event("validation", self.state.step))
        if self.worker.rank == 0:
            self.sample()
        self.worker.barrier()
        return score

    def remark(self, text: str) -> None:
        """Pass on what the objective has to say, once in a run."""
        if text and text not in (event.text for event in self.history):
            self.emit("notice", text=text)

    def is_best(self, score: Score | None) -> bool:
        """Return True if `score` is the lowest so far. The model before training does not take part."""
        if score is None or self.state.step == 0:
            return False
        best = next((event for event in reversed(self.validations) if event.best), None)
        best_score = best and self.job.score_of(best)
        return not best_score or score < best_score

    def out_of_patience(self) -> bool:
        """Return True if none of the last `patience` validations was a new best."""
        patience = self.settings.patience
        if patience == 0 or self.state.finished:
            return False
        in_segment = [each for each in self.validations if each.step > self.state.segment_step]
        latest = [each for each in in_segment if not self.job.lacks_its_metric(each)][-patience:]
        return len(latest) == patience and not any(each.best for each in latest)

    def sample(self) -> None:
        try:
            sample = self.model.sample()
            if sample:
                self.emit("sample", prompt=sample.prompt, text=sample.text)
        except Error as error:
            self.emit("notice", text=f"There is no sample. {error}")

    def save_due(self) -> bool:
        return bool(self.ending) or self.saves.due(self.state)

    def keep(self, score: Score | None) -> None:
        """Write a checkpoint if one is due, and otherwise hold the weights if they are the best so far."""
        if self.worker.rank == 0:
            snapshot = self.snapshot(score)
            began = self.clock.read()
            if self.ending:
                self.checkpointer.save_last(snapshot)
            elif not self.save_due():
                self.checkpointer.hold_if_best(snapshot)
            elif self.checkpointer.save(snapshot):
                self.saves.saved(began, ended=self.clock.read())
            else:
                self.saves.failed(ended=self.clock.read())
        self.saves = self.worker.gather(self.saves)[0]

    def snapshot(self, score: Score | None) -> Snapshot:
        return Snapshot(
            self.state,
            score,
            weights=self.model.files,
            base=self.model.base_files,
            optimizer=self.stepper.update.optimizer.state_dict(),
            scaler=self.stepper.update.scaler.state_dict(),
            events=list(self.history),
        )

    def peak_memory(self) -> int:
        return self.worker.peak_memory() + self.job.memory.unmeasured

    def emit(self, kind: str, step: int | None = None, **fields: Any) -> Event:
        """Make an event, and add it to the history. Rank 0 also sends it to the caller."""
        event = Event(kind, self.state.step if step is None else step, **fields)
        return self.send(event)

    def send(self, event: Event) -> Event:
        self.history.append(event)
        if self.worker.rank == 0:
            self.worker.link.send(event)
        return event

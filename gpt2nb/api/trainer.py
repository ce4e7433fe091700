"""The caller's side of `finetune` and `train`: open the run's folder, plan, start the workers, and return the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ..batching.replay import OwnRows
from ..display import Shown, waiting
from ..errors import CannotSplit, Error, Interrupted, OutOfMemory, notice
from ..events import Event, History
from ..files import Name
from ..memory.forecast.planner import planned_jobs
from ..memory.forecast.whole_call import expected
from ..runs import disks, lock
from ..runs.checkpoints import Checkpoint
from ..runs.description import Description, Identity
from ..runs.folder import RunFolder
from ..runs.held_out import HeldOut
from ..runs.saving import Saver
from ..runs.state import TrainState
from ..runtime.backends import Backend
from ..runtime.failures import FolderLost
from ..runtime.launch import on_rank_zero, run_on
from ..runtime.stopping import stopping_gently
from ..runtime.worker import own_random_state
from ..settings import Resolved, Settings, as_arguments, checked, flag
from ..training.defaults import announce_unread
from ..training.job import Job, MemoryUse
from ..training.loop import StartingPoint, run_job
from ..widgets.progress import show, show_finished, watching
from ..widgets.view import Subject
from . import openings
from .loading import load
from .recorder import EventRecorder, OnEvent
from .run import Inputs, Run

T = TypeVar("T")

SampleReplay = Callable[[MemoryUse, RunFolder, bool], OwnRows]
"""Gives the rows to replay, for the planned memory, the run's folder, and whether the run is resumed."""


def find_run(
    out: Name | None, default: Callable[[], RunFolder], backend: Backend
) -> tuple[RunFolder, Description | None]:
    """Find the run's folder, without writing to it. Also return the description of any run that has begun there."""
    folder = on_rank_zero(backend, default) if out is None else RunFolder.at(out)
    return folder, _on_folder(backend, folder, folder.started_run)


def find_run_of_a_function(
    out: Name | None, resume: bool, identity: Identity, given: Settings, backend: Backend
) -> tuple[RunFolder, Description | None]:
    """Do the same for a call that learns from a function. That cannot be recognised, so it resumes only when told."""
    if checked("resume", resume, flag) and out is None:
        raise Error("resume=True needs the folder of the run to go on with. Pass it as `out`.")
    folder, stored = find_run(out, partial(RunFolder.new, identity, given), backend)
    if stored and not resume:
        raise folder.taken()
    return folder, stored


class Trainer:
    """Carries out one job. `inputs` and `preview` are only for showing and evaluating."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        description: Description,
        on_event: OnEvent | None,
        progress: bool,
        inputs: Inputs | None = None,
        preview: Shown | None = None,
        sample_replay: SampleReplay | None = None,
        may_resume: bool = True,
    ) -> None:
        if job.settings.patience and not job.validation:
            raise Error("patience needs a validation loss, and there is no validation data. Leave one of them out.")
        self.job = job
        self.backend = job.backend
        self.folder = folder
        self.description = description
        self.recorder = EventRecorder(on_event)
        self.shown = progress and self.backend.leads
        self.inputs = inputs
        self.preview = preview
        self.sample_replay = sample_replay
        self.may_resume = may_resume
        self.began = time.monotonic()
        self.was_rescued = False  # whether the last checkpoint had to go to another folder

    def run(self) -> Run:
        """Train from the last checkpoint, unless the run is finished already."""
        with own_random_state(), ExitStack() as claim:
            checkpoint = self.on_rank_zero(self.finished_checkpoint)
            if checkpoint is None:
                checkpoint = self.on_rank_zero(lambda: self.open_folder(claim))
            state = self.state_at(checkpoint)
            if state.finished:
                self.recall_finished(state.step)
            else:
                try:
                    self.train(checkpoint)
                except KeyboardInterrupt:
                    raise Interrupted(self.what_was_kept()) from None
        self.recorder.raise_callback_error()
        return Run(self.folder, self.description, self.recorder.events, load, self.job.module, state.step, self.inputs)

    # Training

    def train(self, checkpoint: Checkpoint | None) -> None:
        """Run the workers. If memory runs out or their folder is lost, run them again from the last checkpoint."""
        plans = planned_jobs(self.job, self.description.plan)  # the fastest that should fit, then ever leaner ones
        with waiting("Planning", self.shown):
            job = self.take_first_plan(plans)
        retention = self.on_rank_zero(
            lambda: disks.choose_retention(self.folder.path, job.checkpoint_sizes(), bool(job.validation))
        )
        self.announce(job, checkpoint)
        replayed = self.rows_to_replay(job.memory, checkpoint)
        while True:
            try:
                self.launch(replace(job, replayed=replayed), retention, checkpoint)
                self.warn_if_no_better()
                return
            except OutOfMemory as error:
                may_retry = not (self.backend.joined or self.recorder.stop.is_set() or isinstance(error, CannotSplit))
                leaner = next(plans, None) if may_retry else None
                if leaner is None:
                    raise
                job = leaner
                checkpoint = self.folder.checkpoints.resume_point()
                changes = as_arguments(_plan_of(job))
                notice(f"Memory ran out ({_reason(error)}). The run goes on with {changes}.")
            except FolderLost as error:
                saved = self.folder.checkpoints.resume_point()
                if saved is None or saved == checkpoint:
                    raise
                checkpoint = saved
                notice(f"{error} Step {checkpoint.state.step} was saved in {self.folder.path}.")
                if self.recorder.stop.is_set() or self.state_at(checkpoint).finished:
                    self.recorder.events = self.folder.history(until=checkpoint)
                    self.folder.write_history(self.recorder.events)
                    return

    def rows_to_replay(self, memory: MemoryUse, checkpoint: Checkpoint | None) -> OwnRows | None:
        if self.sample_replay is None:
            return None
        self.on_rank_zero(lambda: self.folder.describe(self.description))  # a folder without one is not ours
        return self.on_rank_zero(partial(self.sample_replay, memory, self.folder, checkpoint is not None))

    def take_first_plan(self, plans: Iterator[Job]) -> Job:
        """Take the first of the planned jobs. Under torchrun, rank 0 plans, and sends the others what it chose."""

        def first_plan() -> tuple[Resolved, MemoryUse]:
            job = next(plans)
            return job.settings, job.memory

        settings, memory = self.on_rank_zero(first_plan)
        return replace(self.job, settings=settings, memory=memory)

    def launch(self, job: Job, retention: disks.Retention, checkpoint: Checkpoint | None) -> None:
        """Start the workers, and record their events until they end."""
        recorder = self.recorder
        job = job.for_workers(needs_start=checkpoint is None)
        self.begin_in_folder(job, checkpoint)
        saver = Saver(self.folder, self.description, retention)
        best = self.best_to_score_again(checkpoint)
        start = StartingPoint(self.state_at(checkpoint), checkpoint, recorder.events, best, self.known_opening(job))

        recorder.started.clear()
        with (
            stopping_gently(recorder.stop, can_save=lambda: recorder.started.is_set() or self.backend.joined),
            watching(self.shown, self.subject(job), self.history()) as view,
        ):
            # Each worker now runs `run_job`, in training/loop.py, and rank 0 sends its events back to the recorder.
            results = run_on(
                self.backend,
                run_job,
                (job, saver, start),
                on_message=partial(recorder.record, self.folder, self.description.attempt, view),
                on_idle=partial(recorder.idle, view),
                stop=recorder.stop,
            )
            saved_in = results[0]  # rank 0's
            self.was_rescued = saved_in != self.folder
            self.folder = saved_in
            self.on_rank_zero(lambda: self.folder.write_history(recorder.events))
        # Under torchrun, this gives the events to the other ranks.
        recorder.events = self.on_rank_zero(lambda: recorder.events)
        openings.remember(job, self.description, recorder.events)

    def known_opening(self, job: Job) -> list[Event]:
        return openings.recall(job, self.description)

    # The run's folder

    def begin_in_folder(self, job: Job, checkpoint: Checkpoint | None) -> None:
        """Write the run's description and held-out data, and take up its history from the checkpoint."""
        self.description = replace(self.description, plan=_plan_of(job))
        self.recorder.events = self.on_rank_zero(lambda: self.folder.history(until=checkpoint)) if checkpoint else []
        self.on_rank_zero(lambda: self.folder.begin(self.description, self.recorder.events))
        if self.inputs:
            self.on_rank_zero(partial(self.inputs.held_out.write, self.folder.path))
        if checkpoint and not checkpoint.optimizer_file:
            notice("This checkpoint has only the weights, so the optimizer starts afresh and resuming is inexact.")

    def finished_checkpoint(self) -> Checkpoint | None:
        """Return the last checkpoint of a finished run. It writes nothing, so a full or read-only disk will do."""
        checkpoints = self.folder.checkpoints.listed()
        if not checkpoints:
            return None
        newest = checkpoints[0]
        if not self.state_at(newest).finished or newest.damage() or self.lacks_base():
            return None
        lock.require_unclaimed(self.folder.path)
        self.require_own(newest)
        return newest

    def open_folder(self, claim: ExitStack) -> Checkpoint | None:
        """Claim the folder, and return the checkpoint to go on from."""
        path = self.folder.path
        disks.check_place(path, self.backend.runtime.platform)
        path.mkdir(parents=True, exist_ok=True)
        attempt = claim.enter_context(lock.claimed(path))
        self.description = replace(self.description, attempt=attempt)
        checkpoint = self.folder.checkpoints.resume_point()
        if checkpoint:
            self.require_own(checkpoint)
        if self.folder.checkpoints.folders() and self.lacks_base():
            notice(f"{self.folder.base} is damaged or gone, so it is written anew from the pretrained model.")
            self.folder.write_base(self.job.base_files())
        return checkpoint

    def best_to_score_again(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """Return the best checkpoint of a resumed run of the user's own code, which may now score it differently."""
        if checkpoint is None or not self.job.runs_users_code:
            return None
        return self.on_rank_zero(lambda: self.folder.checkpoints.best(until=checkpoint.state.step))

    def require_own(self, checkpoint: Checkpoint) -> None:
        """Refuse the checkpoint of another call, which may have used the folder since that was first read."""
        if not self.may_resume:
            raise self.folder.taken()
        checkpoint.description.require_same(self.description, self.folder.path)

    def lacks_base(self) -> bool:
        """Return True if this is a LoRA run whose folder has no whole copy of the frozen model."""
        return self.job.has_base and not self.folder.base_is_sound()

    def state_at(self, checkpoint: Checkpoint | None) -> TrainState:
        """Return where the run stands. It keeps the length that it had, unless this call gives one."""
        steps = self.job.settings.steps or None
        minutes = self.job.settings.minutes or None
        if checkpoint is None:
            return TrainState(steps, minutes)
        if self.job.given.has_length:
            return checkpoint.state.with_length(steps, minutes)
        return checkpoint.state

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        return _on_folder(self.backend, self.folder, action)

    # What the user is told

    def history(self) -> History:
        return self.description.history(self.recorder.events)

    def subject(self, job: Job) -> Subject:
        where = self.backend.label
        if self.backend.workers > 1:
            where += f", {self.backend.workers} workers"
        title = f"{self.description.identity.title} ({where})"
        has_text_to_copy = job.settings.objective != "grpo"  # a reward's data is only prompts
        data = self.inputs.data if self.inputs and has_text_to_copy else None
        return Subject(title, job.memory.limit, data, self.backend.compiles)

    def announce(self, job: Job, checkpoint: Checkpoint | None) -> None:
        """Say what the run will do, before its first step."""
        if checkpoint is None:
            announce_unread(job.given, job.settings, len(job.training))
        if self.shown and self.preview:
            show(self.preview)
        state = self.state_at(checkpoint)
        # A run of so many minutes needs no estimate, and nobody knows how long the user's own code takes.
        if self.shown and state.steps and not job.runs_users_code:
            with waiting("Measuring this machine"):
                expectation = expected(job, state, self.began, has_opening=bool(self.known_opening(job)))
            if expectation:
                show(expectation)
        advice = self.backend.batch_advice(job.settings.batch_size)
        if advice and job.given.batch_size is None:
            notice(advice)

    def recall_finished(self, step: int) -> None:
        """Read the events of a run that was finished earlier, and show its summary."""
        self.recorder.events = self.on_rank_zero(self.folder.history)
        if self.inputs and self.on_rank_zero(lambda: HeldOut.read(self.folder.path) is None):
            self.on_rank_zero(partial(self.inputs.held_out.write, self.folder.path))
        if not self.shown:
            return
        history = self.history()
        best = self.folder.checkpoints.best(until=step)
        if best:
            history.stored = best.validation
        show_finished(self.description.identity.title, history)

    def what_was_kept(self) -> str:
        """Tell a user who has stopped the run where it stands, and how to go on."""
        steps = [each.state.step for each in self.folder.checkpoints.listed() if not each.is_only_best]
        if not steps:
            return "Stopped before anything was saved. Run the cell again to start."
        out = repr(str(self.folder.path))
        again = "Run the cell again"
        if self.job.runs_users_code:
            again += f" with out={out}, resume=True"
        elif self.was_rescued:  # the same call would not find the folder
            again += f" with out={out}"
        arguments = out if self.job.module is None else f"{out}, module"
        return f"Stopped, and saved up to step {steps[0]:,}. {again} to go on, or use gpt2nb.open_run({arguments})."

    def warn_if_no_better(self) -> None:
        history = History(self.recorder.events)
        if history.best is None or self.job.best:
            return
        before = history.validations[0].loss or 0
        best = history.best.loss or 0
        if best > before:
            notice(
                f"Training made the validation loss worse: {before:.3f} before, and {best:.3f} at best since. "
                "Try a lower lr, or more data."
            )


def _on_folder(backend: Backend, folder: RunFolder, action: Callable[[], T]) -> T:
    """Do something to the run's folder once, and give the result to every rank that makes the call."""

    def guarded() -> T:
        try:
            return action()
        except OSError as error:
            raise Error(f"Cannot use {folder.path} for the run: {error}. Pass another `out`.") from error

    return on_rank_zero(backend, guarded)


def _plan_of(job: Job) -> dict[str, object]:
    """Return what the planner chose, as the run stores it."""
    return {**job.planned, "precision": job.settings.precision}


def _reason(error: OutOfMemory) -> str:
    """Return the one line of the error that says what failed."""
    lines = str(error).splitlines()
    line = lines[-1] if "Traceback" in str(error) else lines[0]
    return line[:200]

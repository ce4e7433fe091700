"""The caller's side of `finetune` and `train`: open the run, plan, launch, record, finish."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ..errors import Error, Interrupted, OutOfMemory, notice
from ..events import Event, History
from ..memory.timing import Expectation
from ..runs import disks, lock
from ..runs.checkpoints import Checkpoint
from ..runs.description import Description
from ..runs.saving import Saver
from ..runs.state import TrainState
from ..runtime.failures import FolderLost
from ..runtime.launch import run_on
from ..runtime.stopping import stopping_gently
from ..runtime.worker import own_random_state
from ..settings import LENGTH, as_arguments
from ..training.loop import Job, MemoryPlan, run_job
from ..widgets.progress import show, show_finished, watching
from ..widgets.view import Subject, View
from .recipe import Recipe, once
from .run import Run

T = TypeVar("T")
OnEvent = Callable[[Event], object]


class Trainer:
    def __init__(self, recipe: Recipe, on_event: OnEvent | None, progress: bool) -> None:
        if on_event is not None and not callable(on_event):
            raise Error(f"on_event must be a function that takes an event, not {type(on_event).__name__}.")
        self.recipe = recipe
        self.backend = recipe.backend
        self.on_event = on_event
        self.folder = recipe.found.folder
        self.description = recipe.description
        self.shown = progress and self.backend.leads
        self.events: list[Event] = []
        self.stop, self.started = threading.Event(), threading.Event()
        self.callback_error: BaseException | None = None

    def run(self) -> Run:
        if stored := self.recipe.found.stored:
            stored.require_same(self.description, self.folder.path)
            self.description = replace(self.description, given=stored.given, plan=stored.plan)
        with own_random_state(), ExitStack() as claim:
            checkpoint = self.once(self.finished_checkpoint) or self.once(partial(self.open, claim))
            start = self.state_at(checkpoint)
            if start.finished:
                self.events = self.once(self.folder.history)
                if self.shown:
                    self.show_finished(start.step)
            else:
                try:
                    self.train(checkpoint)
                except KeyboardInterrupt:
                    raise Interrupted(self.what_was_kept()) from None
        if self.callback_error and not isinstance(self.callback_error, KeyboardInterrupt):
            raise self.callback_error
        return Run(self.folder, self.description, self.events, self.recipe.module, start.step, self.recipe.data)

    # Open

    def finished_checkpoint(self) -> Checkpoint | None:
        """It writes nothing, so a finished run comes back from a full or read-only disk too."""
        for newest in self.folder.checkpoints.listed()[:1]:
            if self.state_at(newest).finished and not newest.damage() and not self.lacks_base():
                lock.require_unclaimed(self.folder.path)
                return newest
        return None

    def open(self, claim: ExitStack) -> Checkpoint | None:
        """Claim the folder, and find the checkpoint to go on from."""
        disks.check_place(self.folder.path, self.backend.runtime.platform)
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.description = replace(self.description, attempt=claim.enter_context(lock.claimed(self.folder.path)))
        checkpoint = self.folder.checkpoints.resume_point()
        if checkpoint:  # another run may have used the folder since it was first read
            checkpoint.description.require_same(self.description, self.folder.path)
        if self.folder.checkpoints.folders() and self.lacks_base():
            notice(f"{self.folder.base} is damaged or gone, so it is written anew from the pretrained model.")
            self.folder.write_base(self.recipe.task.for_workers(True).base_files(self.recipe.settings.seed))
        return checkpoint

    def lacks_base(self) -> bool:
        return bool(self.recipe.settings.lora) and not self.folder.base_is_sound()

    def state_at(self, checkpoint: Checkpoint | None) -> TrainState:
        length = self.recipe.settings.steps or None, self.recipe.settings.minutes or None
        if not checkpoint:
            return TrainState(*length)
        length_given = any(getattr(self.recipe.given, name) for name in LENGTH)
        return checkpoint.state.with_length(*length) if length_given else checkpoint.state

    # Plan and launch

    def train(self, checkpoint: Checkpoint | None) -> None:
        """Run the workers, and again from the last checkpoint for as long as what ended them can be mended."""
        recipe = self.recipe
        plan = self.once(partial(next, recipe.plans))
        retention = self.once(lambda: disks.choose_retention(self.folder.path, recipe.sizes, bool(recipe.validation)))
        if self.shown and recipe.example:
            show(recipe.example)
        if self.shown and (expected := self.expected_time(plan, checkpoint)):
            show(expected)
        if recipe.given.batch_size is None and (advice := self.backend.batch_advice(recipe.settings.batch_size)):
            notice(advice)
        while True:
            try:
                self.launch(plan, retention, checkpoint)
                return self.warn_if_no_better()
            except OutOfMemory as error:
                if self.backend.joined or self.stop.is_set() or not (leaner := next(recipe.plans, None)):
                    raise
                plan, checkpoint = leaner, self.folder.checkpoints.resume_point()
                reason = str(error).splitlines()[-1 if "Traceback" in str(error) else 0][:200]
                changes = as_arguments(self.description_with(plan).plan)
                notice(f"Memory ran out ({reason}). The run goes on with {changes}, to the same result.")
            except FolderLost as error:
                before, checkpoint = checkpoint, self.folder.checkpoints.resume_point()
                if not checkpoint or checkpoint == before:
                    raise
                notice(f"{error} Step {checkpoint.state.step} was saved in {self.folder.path}.")
                if self.stop.is_set() or self.state_at(checkpoint).finished:
                    self.events = self.folder.history(until=checkpoint)
                    return self.folder.write_history(self.events)

    def expected_time(self, plan: MemoryPlan, checkpoint: Checkpoint | None) -> Expectation | None:
        """A run of so many minutes needs no estimate."""
        state, estimate = self.state_at(checkpoint), self.recipe.step_seconds
        if not state.steps or not estimate or not (seconds := estimate(plan)):
            return None
        return Expectation(state.steps - state.step, seconds)

    def description_with(self, plan: MemoryPlan) -> Description:
        planned = plan.settings.planned
        if self.recipe.module is not None:  # of the user's module, only the batch can be cut up
            planned = {"micro_batch": plan.settings.micro_batch}
        return replace(self.description, plan={**planned, "precision": plan.settings.precision})

    def launch(self, plan: MemoryPlan, retention: disks.Retention, checkpoint: Checkpoint | None) -> None:
        recipe, backend = self.recipe, self.backend
        self.description = self.description_with(plan)
        task = recipe.task.for_workers(needs_start=not checkpoint)
        self.events = self.once(lambda: self.folder.history(until=checkpoint)) if checkpoint else []
        self.once(lambda: self.folder.begin(self.description, self.events))
        if checkpoint and not checkpoint.optimizer_file:
            notice("This checkpoint has only the weights, so the optimizer starts afresh and resuming is inexact.")
        saver, state = Saver(self.folder, self.description, retention), self.state_at(checkpoint)
        job = Job(
            task, recipe.training, recipe.validation, plan, saver, state, checkpoint, self.events, recipe.schedule
        )

        where = f"{backend.label}, {backend.workers} workers" if backend.workers > 1 else backend.label
        subject = Subject(f"{self.description.identity.title} ({where})", plan.limit, recipe.data, backend.compiles)
        self.started.clear()
        with (
            stopping_gently(self.stop, can_save=lambda: self.started.is_set() or backend.joined),
            watching(self.shown, subject, History(self.events, self.description.identity.kind)) as view,
        ):
            record, idle = partial(self.record, view), partial(self.idle, view)
            # Each worker now runs `run_job`, in training/loop.py, and rank 0 sends its events back to `record`.
            self.folder = run_on(backend, run_job, (job,), on_message=record, on_idle=idle, stop=self.stop)[0]
            self.once(lambda: self.folder.write_history(self.events))
        self.events = self.once(lambda: self.events)

    # Record

    def record(self, view: View, event: Event) -> None:
        self.started.set()
        self.events.append(event)
        if self.folder.is_held_by(self.description.attempt):
            self.folder.append_history(self.events)
        view.add(event)
        if event.kind == "notice":
            notice(event.text or "")
        if self.on_event and self.callback_error is None:
            try:
                self.on_event(event)
            except BaseException as error:  # the work so far is saved before it is raised
                self.callback_error = error
                self.stop.set()

    def idle(self, view: View) -> None:
        if self.stop.is_set() and not view.stopping:
            view.say_stopping()
        view.tick()

    # Finish

    def show_finished(self, step: int) -> None:
        identity = self.description.identity
        history = History(self.events, identity.kind)
        if best := self.folder.checkpoints.best(until=step):
            history.stored = best.validation
        show_finished(identity.title, history)

    def what_was_kept(self) -> str:
        """Tell a user who has stopped the run where it stands, and how to go on."""
        steps = [each.state.step for each in self.folder.checkpoints.listed() if not each.is_only_best]
        if not steps:
            return "Stopped before anything was saved. Run the cell again to start."
        out = repr(str(self.folder.path))
        resumes_by_itself = self.folder == self.recipe.found.folder and not self.description.identity.doubt
        again = "Run the cell again" if resumes_by_itself else f"Run the cell again with out={out}"
        module = "" if self.recipe.module is None else ", module"
        return f"Stopped, and saved up to step {steps[0]:,}. {again} to go on, or use gpt2nb.open_run({out}{module})."

    def warn_if_no_better(self) -> None:
        history = History(self.events)
        if history.best and (history.best.loss or 0) > (history.validations[0].loss or 0):
            notice(
                f"Training made the validation loss worse: {history.validations[0].loss:.3f} before, and "
                f"{history.best.loss:.3f} at best since. Try a lower lr, or more data."
            )

    def once(self, action: Callable[[], T]) -> T:
        return once(self.backend, self.folder, action)

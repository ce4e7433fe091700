"""One call of `finetune` or `train`: claim the folder, find where the run stands, and see the workers through."""

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ..data.batches import Examples
from ..errors import Error, OutOfMemory, notice
from ..events import Event, Record
from ..runtime.launch import on_rank_zero, run_on
from ..runtime.target import Target
from ..runtime.worker import own_random_state
from ..settings import LEARNING, LENGTH, PLANNED, Settings, as_arguments
from ..training.checkpoints import FORMAT, Checkpoint, Sizes
from ..training.loop import Job, run_job
from ..training.saving import Destination
from ..training.schedule import Position
from ..training.tasks import BASE
from ..training.updates import settled
from ..widgets.progress import View, watching
from .marker import claimed
from .run import Run
from .run_folder import RunFolder, check_same, default_folder


@dataclass(frozen=True)
class Fit:
    """How the work is cut up to fit in memory."""

    settings: Settings
    limit: int
    peak: int = 0
    keep_freed: bool | None = None

    @property
    def planned(self) -> dict[str, int]:
        return {name: value for name in PLANNED if (value := getattr(self.settings, name)) is not None}


class Project(Protocol):
    """What `finetune` and `train` each bring."""

    kind: str
    target: Target
    sources: dict[str, tuple[str, str]]
    """A name and a fingerprint for each of the model, the data and the validation."""
    module: Any
    """The user's own, if any."""
    data: Any
    """What samples can be copied from, if anything."""

    def check_early(self, settings: Settings) -> None:
        """Refuse what cannot work, before anything slow."""

    def examples(self, settings: Settings) -> tuple[Examples, Examples | None, Settings]:
        """To train on and to validate on, and the settings with the defaults that follow from the data."""

    def fit(self, settings: Settings, stored: dict[str, int], failed: Fit | None) -> Fit | None:
        """None if there is nothing smaller than what `failed`."""

    def sizes(self, settings: Settings) -> Sizes: ...

    def task(self, needs_start: bool) -> Any: ...


def conduct(
    project: Project, asked: Settings, out: Any, on_event: Callable[[Event], Any] | None, progress: bool, salt: str = ""
) -> Run:
    """`salt` is whatever else should give another default folder when it changes."""
    if on_event is not None and not callable(on_event):
        raise Error(f"on_event must be a function that takes an event, not {type(on_event).__name__}.")
    if out is None:
        given = {name: value for name, value in asked.changed().items() if name != "validation"}
        out = default_folder((project.sources[what][0] for what in ("model", "data")), [project.sources, given, salt])
    if not isinstance(out, str | Path) or not str(out).strip():
        raise Error(f"`out` must be the path of a folder, not {out!r:.80}.")
    sitting = _Sitting(project, asked, RunFolder(Path(out).expanduser().resolve()), on_event, progress)
    with ExitStack() as stack:
        stack.enter_context(own_random_state())
        return sitting.run(stack)


class _Sitting:
    def __init__(
        self, project: Project, asked: Settings, folder: RunFolder, on_event: Callable[[Event], Any] | None, shown: bool
    ) -> None:
        self.project, self.asked, self.folder, self.on_event = project, asked, folder, on_event
        self.target, self.shown = project.target, shown and project.target.leads
        self.stop, self.events = threading.Event(), list[Event]()
        self.started = False
        self.failure: BaseException | None = None

    def run(self, stack: ExitStack) -> Run:
        project, folder = self.project, self.folder
        stored = self.once(folder.description)
        if not self.once(folder.shelf.folders):  # nothing was learned yet, so nothing is at stake
            stored = None
        self.prepare(stored)
        checkpoint = self.once(lambda: self.claim(stack))
        start = self.position(checkpoint)
        if start.finished:
            if self.needs_start(checkpoint):
                self.once(lambda: project.task(needs_start=True).write_base(folder.path, self.settings.seed))
            description, events = stored or self.description, self.once(folder.history)
        else:
            folder = RunFolder(self.train(checkpoint, stored["plan"] if stored else {}))
            if self.failure is not None and not isinstance(self.failure, KeyboardInterrupt):
                raise self.failure
            self.warn_if_no_better()
            description, events = self.description, self.once(lambda: self.events)
        return Run(folder, description, events, project.module, start.step, project.data)

    def prepare(self, stored: dict[str, Any] | None) -> None:
        """Make the examples and fill in the settings. Nothing is written to the folder yet."""
        settings = self.with_stored_defaults(stored)
        if not stored:
            self.project.check_early(settings)
        self.training, self.validation, settings = self.project.examples(settings)
        self.settings = settled(settings, len(self.training), self.target)
        if settings.patience and not self.validation:
            raise Error("patience needs a validation loss, and there is no validation data. Leave one of them out.")
        self.description = self.describe(stored)
        if stored:
            check_same(self.folder.path, stored, self.description)

    def train(self, checkpoint: Checkpoint | None, stored_plan: dict[str, int]) -> Path:
        """Plan and run, with a smaller plan each time that memory runs out."""
        project, folder, settings = self.project, self.folder, self.settings
        fit = self.once(lambda: project.fit(settings, stored_plan, None))
        retention = self.once(lambda: folder.retention(project.sizes(settings), bool(self.validation)))
        destination = Destination(folder.path, self.description, retention)
        while True:
            self.description["plan"] = fit.planned
            task, start = project.task(self.needs_start(checkpoint)), self.position(checkpoint)
            job = Job(
                task,
                self.training,
                self.validation,
                fit.settings,
                destination,
                start,
                checkpoint,
                fit.keep_freed,
                fit.peak,
            )
            try:
                return self.attend(job, fit)
            except OutOfMemory as error:
                if self.target.joined or self.stop.is_set() or not (fit := project.fit(settings, {}, fit)):
                    raise
                reason = str(error).splitlines()[-1 if "Traceback" in str(error) else 0][:200]
            notice(f"Memory ran out ({reason}). The run goes on with {as_arguments(fit.planned)}, to the same result.")
            checkpoint = folder.resume_point()

    def once(self, action: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            try:
                return action()
            except OSError as error:
                raise Error(f"Cannot use {self.folder.path} for the run: {error}. Pass another `out`.") from error

        return on_rank_zero(self.target, guarded)

    def with_stored_defaults(self, stored: dict[str, Any] | None) -> Settings:
        """What was left out then and is left out now keeps its value, even if the default has changed since."""
        if not stored or stored["kind"] != self.project.kind:
            return self.asked
        chosen = {*stored["given"], *self.asked.changed()}
        return replace(self.asked, **{name: value for name, value in stored["settings"].items() if name not in chosen})

    def describe(self, stored: dict[str, Any] | None) -> dict[str, Any]:
        description = {
            "gpt2nb": {"format": FORMAT},
            "kind": self.project.kind,
            "sources": self.project.sources,
            "settings": {name: getattr(self.settings, name) for name in LEARNING},
            "given": stored["given"] if stored else [name for name in self.asked.changed() if name in LEARNING],
            "plan": {},
        }
        return dict(json.loads(json.dumps(description)))

    def claim(self, stack: ExitStack) -> Checkpoint | None:
        self.folder.create(self.target.runtime.platform)
        stack.enter_context(claimed(self.folder.path))
        if checkpoint := self.folder.resume_point():  # another run may have used the folder since it was first read
            check_same(self.folder.path, checkpoint.manifest["run"], self.description)
        return checkpoint

    def position(self, checkpoint: Checkpoint | None) -> Position:
        if not checkpoint:
            return Position(self.settings.steps, self.settings.minutes)
        if all(getattr(self.asked, name) is None for name in LENGTH):
            return checkpoint.position
        return checkpoint.position.aimed_at(self.settings.steps, self.settings.minutes)

    def needs_start(self, checkpoint: Checkpoint | None) -> bool:
        return not checkpoint or (bool(self.settings.lora) and not (self.folder.path / BASE).exists())

    def attend(self, job: Job, fit: Fit) -> Path:
        """Run the workers once. Returns the folder that has the last checkpoint."""
        self.events, self.started = job.checkpoint.history() if job.checkpoint else [], False
        self.once(lambda: self.folder.begin(self.description, self.events, resumes=bool(job.checkpoint)))
        if job.checkpoint and not job.checkpoint.has_optimizer:
            notice("This checkpoint has only the weights, so the optimizer starts afresh and resuming is inexact.")
        sources, workers = self.project.sources, self.target.workers
        where = self.target.name + f", {workers} workers" * (workers > 1)
        title = f"{sources['model'][0]} on {sources['data'][0]} ({where})"
        with (
            watching(self.shown, title, Record(self.events, self.project.kind), fit.limit, self.project.data) as view,
            self.patient(),
        ):
            hear, idle = partial(self.hear, view), partial(self.idle, view)
            final: Path = run_on(self.target, run_job, (job,), on_message=hear, on_idle=idle, stop=self.stop)[0]
        self.once(lambda: RunFolder(final).write_history(self.events))
        return final

    def idle(self, view: View) -> None:
        if self.stop.is_set() and not view.stopping:
            view.say_stopping()
        view.tick()

    def hear(self, view: View, event: Event) -> None:
        self.started = True
        self.events.append(event)
        self.folder.append(self.events)
        view.add(event)
        if event.kind == "notice":
            notice(event.text or "")
        if self.on_event and self.failure is None:
            try:
                self.on_event(event)
            except BaseException as error:  # the work so far is saved before it is raised
                self.failure = error
                self.stop.set()

    @contextmanager
    def patient(self) -> Iterator[None]:
        """The first interrupt asks for a save at the end of the step. A second ends the workers at once."""

        def interrupted(*_: Any) -> None:
            if self.stop.is_set() or not (self.started or self.target.joined):
                raise KeyboardInterrupt
            self.stop.set()

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, interrupted)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler if before is None else before)

    def warn_if_no_better(self) -> None:
        record = Record(self.events)
        if record.best and (record.best.loss or 0) > (record.validations[0].loss or 0):
            notice(
                f"Training made the validation loss worse: {record.validations[0].loss:.3f} before, and "
                f"{record.best.loss:.3f} at best since. Try a lower lr, or more data."
            )

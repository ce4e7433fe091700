"""A run's folder as the caller sees it: which one a call means, what it holds, and where to go on from."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..batching.replay import OwnRows
from ..errors import Error
from ..events import Event, events_content, read_events, without_private_text
from ..files import MALFORMED, Content, Name, json_content, replace_file
from ..settings import Settings
from ..tensorfile import TensorFile, tensor_content
from . import lock, older_formats
from .checkpoints import HISTORY, Checkpoint, CheckpointStore, clear, publish
from .description import Description, Identity
from .disks import Retention

RUN_FILE = "run.json"
_DEFAULT_PARENT = Path("runs")
_LITTER = (lock.MARKER, ".ipynb_checkpoints", ".DS_Store", "desktop.ini", "Thumbs.db")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, out: object) -> "RunFolder":
        if not isinstance(out, str | os.PathLike) or not str(out).strip():
            raise Error(f"`out` must be the path of a folder, not {out!r:.80}.")
        return cls(Path(out).expanduser().resolve())

    @classmethod
    def default(cls, identity: Identity, given: Settings) -> "RunFolder":
        """Find the folder of this job's run, or else a new one."""
        name, older_name = identity.folder_names(given)
        for path in [*sorted(_DEFAULT_PARENT.glob(f"{name}*")), _DEFAULT_PARENT / older_name]:
            stored = cls(path).description()
            if stored and not stored.identity.changes(identity):
                return cls.at(path)
        return cls.new(identity, given)

    @classmethod
    def new(cls, identity: Identity, given: Settings) -> "RunFolder":
        """Find a folder for this job that holds no run yet. Jobs that get the same name are numbered."""
        name, _ = identity.folder_names(given)
        folder = cls.at(_DEFAULT_PARENT / name)
        number = 1
        while folder.holds_run():
            number += 1
            folder = cls.at(_DEFAULT_PARENT / f"{name}-{number}")
        return folder

    @classmethod
    def defaults(cls) -> list["RunFolder"]:
        """Return the runs that were made in the working directory without an `out`."""
        return [cls.at(each.parent) for each in sorted(_DEFAULT_PARENT.glob(f"*/{RUN_FILE}"))]

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path)

    # What it holds

    def description(self) -> Description | None:
        """Read the run's description. Return None if the folder is free, and refuse one that holds anything else."""
        stored = self._read_description()
        if stored:
            return stored
        checkpoints = self.checkpoints.listed()
        if checkpoints:  # run.json was lost or cut short, and each checkpoint has a copy
            return checkpoints[0].description
        if self.path.is_file():
            raise Error(f"{self.path} is a file. `out` must be a folder.")
        if (self.path / RUN_FILE).exists():
            raise Error(f"{self.path / RUN_FILE} is damaged or not ours, so it is left alone. Pass another `out`.")
        if not all(each.name in _LITTER or each.name.startswith(f".{RUN_FILE}.") for each in self.path.glob("*")):
            raise Error(f"{self.path} holds files that are not a gpt2nb run, so it is left alone. Pass another `out`.")
        return None

    def _read_description(self) -> Description | None:
        with suppress(OSError, *MALFORMED):
            return Description.from_json(json.loads((self.path / RUN_FILE).read_bytes()), self.path / RUN_FILE)
        return None

    def holds_run(self) -> bool:
        return bool(self._read_description() or self.checkpoints.listed())

    def looks_like_run(self) -> bool:
        """Return True if the folder holds a run, even one that is too damaged to open."""
        return (self.path / RUN_FILE).is_file() or self.holds_run()

    def started_run(self) -> Description | None:
        """Return the description if the run has a checkpoint. A run that has none may be replaced."""
        description = self.description()
        return description if self.checkpoints.folders() else None

    def taken(self) -> Error:
        """Return the error for a call that found a run here, and was not told to resume."""
        return Error(
            f"{self.path} already holds a run, and nothing was changed. To go on with it, or get it back if it is "
            "finished, pass resume=True. To train anew, pass another `out` or none."
        )

    def is_held_by(self, attempt: str) -> bool:
        """Return True unless the folder has been deleted and another run has moved in."""
        stored = self._read_description()
        return lock.token_in(self.path) in (None, attempt) and (stored is None or stored.attempt == attempt)

    def begin(self, description: Description, events: Sequence[Event]) -> None:
        """Write the description and the history so far, before training starts or goes on."""
        self.describe(description)
        self.write_history(events)
        if not self.checkpoints.folders():  # a first save that was cut short may have left another model's
            clear(self.path, self.base)

    def describe(self, description: Description) -> None:
        replace_file(self.path / RUN_FILE, json_content(description.to_json()), private=True)

    def drop_optimizer(self) -> None:
        """Keep only the last and the best weights."""
        lock.require_unclaimed(self.path)  # it makes no claim itself, which a full disk would refuse
        last = next(self.checkpoints.whole(self.checkpoints.folders()), None)
        if last:
            self.checkpoints.prune(last.state.step, Retention(recent=1))
            with suppress(OSError):  # a manifest that still lists the file does no harm
                last.drop_optimizer()

    # The frozen model of a LoRA run

    @property
    def base(self) -> Path:
        return self.path / "base"

    def base_is_sound(self) -> bool:
        base = Checkpoint.open(self.base)
        return bool(base and not base.damage())

    def write_base(self, files: Mapping[str, Content]) -> None:
        publish(self.path, self.base, files, {})

    # The text that a run replays

    @property
    def replay(self) -> Path:
        return self.path / "replay.safetensors"

    def write_replay(self, rows: OwnRows) -> None:
        replace_file(self.replay, tensor_content(rows._asdict()))

    def read_replay(self) -> OwnRows | None:
        """Return the rows that the run replays, or None if they are lost or damaged."""
        with suppress(Error, OSError, *MALFORMED):
            if self.replay.exists():
                return OwnRows(**TensorFile(self.replay))
            return older_formats.replayed_rows(self.path)
        return None

    # Events

    def history(self, until: Checkpoint | None = None) -> list[Event]:
        """Read the events from the run's file, or from a checkpoint's copy if the file was lost or cut."""
        own = read_events(self.path / HISTORY)
        if until:
            own = [event for event in own if event.step <= until.state.step and event.kind != "end"]
        copies = [until] if until else self.checkpoints.listed()[:1]
        return max([own, *(each.history() for each in copies)], key=lambda events: len(without_private_text(events)))

    def write_history(self, events: Sequence[Event]) -> None:
        with suppress(OSError):  # the checkpoints have it too, and a save reports a failing disk
            replace_file(self.path / HISTORY, events_content(events), private=True)

    def append_history(self, events: Sequence[Event]) -> None:
        """Append the last of `events` to the history's file, or write them all if the file has been lost."""
        if (self.path / HISTORY).exists():
            with suppress(OSError), (self.path / HISTORY).open("ab") as file:
                file.writelines(events_content(events[-1:]))
        elif (self.path / RUN_FILE).exists():
            self.write_history(events)


def is_run_folder(name: object) -> bool:
    """Return True if `name` is the path of a run, and not that of a model or a name on the Hub."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        return False
    folder = RunFolder.at(name)
    if (folder.path / "config.json").is_file():  # a model, unless it was saved into a run that has checkpoints
        return bool(folder.checkpoints.listed())
    return folder.looks_like_run()


def owning_run(folder: Name) -> Path | None:
    """Find the run, if any, that `folder` is or belongs to, as its base or among its checkpoints."""
    path = Path(folder).expanduser().resolve()
    for run in (path, *path.parents):
        inside = path.relative_to(run).parts[:1]
        if inside in ((), ("checkpoints",), ("base",)) and RunFolder(run).holds_run():
            return run
    return path if Checkpoint.open(path) else None

"""Saving from inside a run, onto a disk that may be full or gone."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torch import Tensor

from ..errors import Error
from ..events import Event
from ..files import Content, cache_folder, file_content
from ..tensorfile import tensor_content
from .checkpoints import OPTIMIZER, publish
from .description import Description
from .disks import Retention
from .folder import RUN_FILE, RunFolder
from .history import HISTORY, Archive, history_content
from .state import TrainState


@dataclass(frozen=True)
class Snapshot:
    """All that a checkpoint holds. Content can be read only once, so it comes from functions."""

    state: TrainState
    validation_loss: float | None
    weights: Callable[[], AbstractContextManager[dict[str, Content]]]
    base: Callable[[], dict[str, Content]]
    """What every checkpoint needs but none changes."""
    optimizer: Mapping[str, Tensor]
    scaler: Mapping[str, float]
    events: Sequence[Event]


@dataclass
class Saver:
    folder: RunFolder
    description: Description
    """So that a folder that vanished can be made again."""
    retention: Retention
    archive: Archive = field(default_factory=Archive)

    def save(self, snapshot: Snapshot) -> Path:
        """The new checkpoint, or an OSError."""
        return self._write(self.folder, self.retention, snapshot)

    def rescue(self, snapshot: Snapshot, problem: str) -> Path:
        """Save the weights alone wherever they can go, and make that the run's folder."""
        retention = replace(self.retention, optimizer=False)
        for folder in self._places():
            with suppress(OSError):
                saved = self._write(folder, retention, snapshot)
                with suppress(OSError):
                    self._copy_best(folder, snapshot.state.step)
                self.folder = folder
                return saved
            if folder != self.folder:
                shutil.rmtree(folder.path, ignore_errors=True)
        raise Error(f"{problem} No other folder could be written either. Free some disk and run the cell again.")

    def _places(self) -> Iterator[RunFolder]:
        yield self.folder
        for find in (lambda: cache_folder() / "rescued", tempfile.gettempdir, Path.cwd):
            try:
                (parent := Path(find())).mkdir(parents=True, exist_ok=True)
                place = tempfile.mkdtemp(prefix=f"{self.folder.path.name}-", dir=parent)
            except OSError:
                continue
            yield RunFolder(Path(place))

    def _copy_best(self, to: RunFolder, before: int) -> None:
        best = self.folder.checkpoints.best()
        if (
            best
            and to != self.folder
            and best.state.step < before
            and not best.description.differences(self.description)
        ):
            facts = best.without_optimizer().manifest
            files = {name: file_content(best.path / name) for name in facts.pop("files")}
            publish(to.path, to.checkpoints.path(best.state.step), files, facts)

    def _write(self, folder: RunFolder, retention: Retention, snapshot: Snapshot) -> Path:
        folder.path.mkdir(exist_ok=True)  # not its parents: if Drive is unmounted, they would be made on the local disk
        if not folder.is_held_by(self.description.attempt):
            raise OSError("another run has taken the folder over")
        if not (folder.path / RUN_FILE).exists():
            folder.describe(self.description)
        if not folder.has_base() and (base := snapshot.base()):
            folder.write_base(base)
        archived, latest = self.archive.store(folder.path, snapshot.events)
        facts = {
            "run": self.description.to_json(),
            "position": asdict(snapshot.state),
            "validation_loss": snapshot.validation_loss,
            "scaler": snapshot.scaler,
            "archive": archived,
        }
        path = folder.checkpoints.path(snapshot.state.step)
        with snapshot.weights() as files:
            files[HISTORY] = history_content(latest)
            if retention.optimizer:
                files[OPTIMIZER] = tensor_content(snapshot.optimizer)
            publish(folder.path, path, files, facts)
        folder.checkpoints.prune(snapshot.state.step, retention)
        return path

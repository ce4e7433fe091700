"""Saving from inside a run, onto a disk that may be full or gone."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from ..errors import Error
from ..events import Event, events_content, without_private_text
from ..files import Content, cache_folder, file_content
from ..tensorfile import tensor_content
from .checkpoints import HISTORY, MANIFEST, OPTIMIZER, Score, publish
from .description import Description
from .disks import Retention
from .folder import RUN_FILE, RunFolder
from .state import TrainState


@dataclass(frozen=True)
class Snapshot:
    """All that goes into a checkpoint. Files come from functions, since their content can be read only once."""

    state: TrainState
    score: Score | None
    """None if the weights were not validated."""
    weights: Callable[[], AbstractContextManager[dict[str, Content]]]
    base: Callable[[], dict[str, Content]]
    """The files that every checkpoint needs and none changes: the frozen model of a LoRA run."""
    optimizer: Mapping[str, Tensor] | None
    """None for weights that are kept only because they are the best."""
    scaler: Mapping[str, float]
    events: Sequence[Event]


@dataclass(frozen=True)
class Saver:
    """Writes snapshots to a run's folder, and makes that folder again if it has vanished."""

    folder: RunFolder
    description: Description
    retention: Retention

    def save(self, snapshot: Snapshot) -> Path:
        """Write a checkpoint, with nothing private in it, and return its path. It raises OSError if that fails."""
        folder = self.folder
        folder.path.mkdir(exist_ok=True)  # not its parents: if Drive is unmounted, they would be made on the local disk
        if not folder.is_held_by(self.description.attempt):
            raise OSError("another run has taken the folder over")
        if not (folder.path / RUN_FILE).exists():
            folder.describe(self.description)
        base = {} if (folder.base / MANIFEST).exists() else snapshot.base()
        if base:
            folder.write_base(base)
        facts: dict[str, object] = {
            "run": replace(self.description, identity=self.description.identity.anonymous()).to_json(),
            "position": snapshot.state.to_json(),
            "validation_loss": snapshot.score[-1] if snapshot.score else None,
            "scaler": snapshot.scaler,
            "only_best": snapshot.optimizer is None,
        }
        if snapshot.score and snapshot.score[:-1]:
            facts["metric"] = snapshot.score[:-1]
        path = folder.checkpoints.path(snapshot.state.step)
        with snapshot.weights() as files:
            files[HISTORY] = events_content(without_private_text(snapshot.events))
            if self.retention.optimizer and snapshot.optimizer is not None:
                files[OPTIMIZER] = tensor_content(snapshot.optimizer)
            publish(folder.path, path, files, facts)
        folder.checkpoints.prune(snapshot.state.step, self.retention)
        return path

    def rescue(self, snapshots: Sequence[Snapshot], problem: str) -> "Saver":
        """Save the weights alone wherever they can go, and return a saver for that folder."""
        for folder in self._places():
            saver = Saver(folder, self.description, replace(self.retention, optimizer=False))
            with suppress(OSError):
                for snapshot in snapshots:
                    saver.save(snapshot)
                with suppress(OSError):
                    self._copy_best(folder, snapshots[0].state.step)
                return saver
            if folder != self.folder:
                shutil.rmtree(folder.path, ignore_errors=True)
        raise Error(f"{problem} No other folder could be written either. Free some disk and run the cell again.")

    def _places(self) -> Iterator[RunFolder]:
        """Yield the run's own folder, and then a new one in each other place that can be written."""
        yield self.folder
        for find in (lambda: cache_folder() / "rescued", tempfile.gettempdir, Path.cwd):
            with suppress(OSError):
                parent = Path(find())
                parent.mkdir(parents=True, exist_ok=True)
                yield RunFolder(Path(tempfile.mkdtemp(prefix=f"{self.folder.path.name}-", dir=parent)))

    def _copy_best(self, to: RunFolder, before: int) -> None:
        """Copy the best weights from before step `before`, if the run's own folder still has them."""
        best = self.folder.checkpoints.best(until=before - 1)
        if best and to != self.folder and not best.description.differences(self.description):
            facts = best.without_optimizer().manifest
            files = {name: file_content(best.path / name) for name in facts.pop("files")}
            publish(to.path, to.checkpoints.path(best.state.step), files, facts)

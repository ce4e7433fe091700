"""Saving from inside a run, onto a disk that may be full or gone."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..data.cache import cache_folder
from ..errors import Error
from ..events import Event
from ..files import json_content, replace_file
from ..tensorfile import tensor_content
from .checkpoints import HISTORY, MANIFEST, OPTIMIZER, Retention, Shelf, history_content, publish
from .schedule import Position
from .tasks import BASE, Task
from .updates import Update

RUN_FILE = "run.json"


@dataclass(frozen=True)
class Destination:
    folder: Path
    description: dict[str, Any]
    """What `run.json` holds, so that a folder that vanished can be made again."""
    retention: Retention


@dataclass
class Saver:
    destination: Destination
    task: Task
    update: Update
    history: list[Event]
    emit: Callable[..., object]

    def save(self, position: Position, validation_loss: float | None, final: bool) -> bool:
        """Whether it worked. The final weights go wherever they can, and `destination` then says where."""
        try:
            self._write(self.destination, position, validation_loss)
        except OSError as error:
            problem = f"Could not save to {self.destination.folder}: {error}."
            if not final:
                self.emit("notice", text=f"{problem} Training goes on, and will try again.")
                return False
            self._rescue(problem, position, validation_loss)
        self.emit("save", text=Shelf(self.destination.folder).place(position.step).name)
        return True

    def _rescue(self, problem: str, position: Position, validation_loss: float | None) -> None:
        own = self.destination
        for parent in (None, cache_folder() / "rescued", Path(tempfile.gettempdir()), Path.cwd()):
            try:
                folder = own.folder
                if parent:
                    parent.mkdir(parents=True, exist_ok=True)
                    folder = Path(tempfile.mkdtemp(prefix=f"{own.folder.name}-", dir=parent))
                rescue = replace(own, folder=folder, retention=replace(own.retention, optimizer=False))
                self._write(rescue, position, validation_loss)
            except OSError:
                continue
            self.destination = rescue
            remedy = "Keep them with run.model.save(folder)." if parent else "Resuming from them is inexact."
            self.emit("notice", text=f"{problem} The weights alone were saved to {folder}. {remedy}")
            return
        raise Error(f"{problem} No other folder could be written either. Free some disk and run the cell again.")

    def _write(self, to: Destination, position: Position, validation_loss: float | None) -> None:
        to.folder.mkdir(exist_ok=True)  # not its parents: if Drive is unmounted, they would be made on the local disk
        if not (to.folder / RUN_FILE).exists():
            replace_file(to.folder / RUN_FILE, json_content(to.description))
        if not (to.folder / BASE / MANIFEST).exists() and (base := self.task.base_files()):
            publish(to.folder / BASE, base, {})
        facts = {
            "run": to.description,
            "position": asdict(position),
            "validation_loss": validation_loss,
            "scaler": {"scale": self.update.scale, "good_steps": self.update.good_steps},
        }
        shelf = Shelf(to.folder)
        with self.task.files() as files:
            files[HISTORY] = history_content(self.history)
            if to.retention.optimizer:
                files[OPTIMIZER] = tensor_content(self.update.optimizer.state)
            publish(shelf.place(position.step), files, facts)
        shelf.prune(position.step, to.retention)

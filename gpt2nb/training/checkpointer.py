"""Keeping a run's work: its checkpoints, and the best weights that come between two of them.

Early in a run nearly every validation is a new best, and a checkpoint for each would take longer than the training.
So new best weights are only copied to a local temporary file, and go to the run's folder with the next checkpoint.
"""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO

from ..display import MiB
from ..files import Content
from ..runs.checkpoints import Checkpoint
from ..runs.saving import Saver, Snapshot

_PIECE = 4 * MiB


class Checkpointer:
    """Saves a run's checkpoints, and holds its best weights until the next one. Only rank 0 uses it."""

    def __init__(self, saver: Saver, step: int, emit: Callable[..., object]) -> None:
        self.saver = saver
        self._emit = emit
        self._held: Snapshot | None = None  # the best weights, while they are only in `_files`
        self._files: dict[str, IO[bytes]] = {}
        best = saver.folder.checkpoints.best(until=step)
        self._best_score = best.score if best and best.score else [math.inf]

    def hold_if_best(self, snapshot: Snapshot) -> None:
        """Copy new best weights aside or, if the temporary folder is full, save them at once."""
        if self._note_if_best(snapshot):
            try:
                self._hold(snapshot)
            except OSError:
                self.save(snapshot)

    def save(self, snapshot: Snapshot) -> bool:
        """Write a checkpoint, and return whether that worked."""
        is_best = self._note_if_best(snapshot)
        try:
            self._write_held()
            self._write(snapshot)
        except OSError as error:
            self._emit("notice", text=f"{self._problem(error)} Training goes on, and will try again.")
            if is_best:
                with suppress(OSError):
                    self._hold(snapshot)
            return False
        return True

    def save_last(self, snapshot: Snapshot) -> None:
        """Write the last checkpoint, to another folder if the run's own does not take it."""
        self._note_if_best(snapshot)
        try:
            self._write_held()
            self._write(snapshot)
        except OSError as error:
            self._rescue(snapshot, self._problem(error))

    def close(self) -> None:
        """Write any weights that are still held, as they are when training has ended in an error."""
        with suppress(OSError):
            self._write_held()
        for file in self._files.values():
            with suppress(OSError):
                file.close()

    def _note_if_best(self, snapshot: Snapshot) -> bool:
        """Return True if `snapshot` is a new best, and then let go of the weights that were held."""
        if snapshot.score is None or snapshot.score >= self._best_score:
            return False
        self._best_score = snapshot.score
        self._held = None
        return True

    def _hold(self, snapshot: Snapshot) -> None:
        """Copy the snapshot's weights to temporary files."""
        with snapshot.weights() as contents:
            for name, content in contents.items():
                if name not in self._files:  # writing over a file is much faster than filling a new one
                    self._files[name] = tempfile.TemporaryFile(prefix="gpt2nb-")  # noqa: SIM115
                file = self._files[name]
                file.seek(0)
                file.writelines(content)
                file.truncate()
        self._held = replace(snapshot, weights=partial(self._held_files, list(contents)), optimizer=None)

    @contextmanager
    def _held_files(self, names: list[str]) -> Iterator[dict[str, Content]]:
        yield {name: _content(self._files[name]) for name in names}

    def _write_held(self) -> None:
        if self._held and not self._was_saved_before(self._held):
            self._write(self._held)
        self._held = None

    def _was_saved_before(self, snapshot: Snapshot) -> bool:
        """Return True if an earlier call, which ended in an error, saved weights at this step that are as good."""
        earlier = Checkpoint.open(self.saver.folder.checkpoints.path(snapshot.state.step))
        if earlier is None or earlier.score is None or earlier.damage():
            return False
        return earlier.score <= self._best_score

    def _write(self, snapshot: Snapshot) -> None:
        path = self.saver.save(snapshot)
        self._emit("save", snapshot.state.step, text=path.name)

    def _rescue(self, snapshot: Snapshot, problem: str) -> None:
        own_folder = self.saver.folder
        snapshots = [self._held, snapshot] if self._held else [snapshot]
        self.saver = self.saver.rescue(snapshots, problem)
        self._held = None
        folder = self.saver.folder
        remedy = "Resuming from them is inexact." if folder == own_folder else "Keep them with run.model.save."
        self._emit("notice", text=f"{problem} The weights alone were saved to {folder.path}. {remedy}")
        self._emit("save", text=folder.checkpoints.path(snapshot.state.step).name)

    def _problem(self, error: OSError) -> str:
        return f"Could not save to {self.saver.folder.path}: {error}."


def _content(file: IO[bytes]) -> Content:
    file.seek(0)
    while piece := file.read(_PIECE):
        yield piece

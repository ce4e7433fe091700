"""Checkpoints: written aside, verified, then published. What cannot be read is set aside, and never deleted."""

import json
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import notice
from ..events import Event, read_events
from ..files import MALFORMED, Content, checksum, file_content, json_content, rename, replace_file, write_verified
from . import disks, older_formats
from .description import FORMAT, Description, check_format
from .state import TrainState

MANIFEST = "checkpoint.json"
OPTIMIZER = "optimizer.safetensors"
HISTORY = "history.jsonl"
_FOR_RESUMING = (OPTIMIZER, HISTORY)

Score = list[float]
"""What picks the best model, where less is better: the validation loss, after any metric that the user chose."""


@dataclass(frozen=True)
class Checkpoint:
    """A folder of weights, and the manifest that lists its files with their checksums."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint | None":
        """Read the folder's manifest. Return None if that is missing or damaged."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            check_format(manifest["format"], path)
            stored_crc = manifest.pop("crc32")
            return cls(path, manifest) if stored_crc == _crc32(manifest) else None
        except (OSError, *MALFORMED):
            return None

    @property
    def run(self) -> Path:
        return self.path.parents[1]

    @property
    def description(self) -> Description:
        return Description.from_json(self.manifest["run"], self.path)

    @property
    def state(self) -> TrainState:
        return TrainState.from_json(self.manifest["position"])

    @property
    def validation_loss(self) -> float | None:
        return self.manifest["validation_loss"]

    @property
    def score(self) -> Score | None:
        loss = self.validation_loss
        return None if loss is None else [*self.manifest.get("metric", ()), loss]

    @property
    def validation(self) -> Event:
        return Event("validation", self.state.step, self.validation_loss)

    @property
    def is_only_best(self) -> bool:
        """Return True if it was saved only because its weights were the best so far. No run resumes from it."""
        return bool(self.manifest.get("only_best"))

    @property
    def optimizer_file(self) -> Path | None:
        return self.path / OPTIMIZER if self.has(OPTIMIZER) else None

    def has(self, name: str) -> bool:
        return name in self.manifest["files"]

    def history(self) -> list[Event]:
        """Read its events, and add its own save, which happened after they were written."""
        events = older_formats.archived_events(self.run, self.manifest) + read_events(self.path / HISTORY)
        return [*events, Event("save", self.state.step, text=self.path.name)]

    def damage(self, verify: bool = True) -> str | None:
        """Say what keeps its weights from opening, if anything. Without `verify`, only sizes are compared."""
        return self.damage_in([name for name in self.manifest["files"] if name not in _FOR_RESUMING], verify)

    def damage_in(self, names: Iterable[str], verify: bool = True) -> str | None:
        """Say what is wrong with the first of these files that differs from the manifest, if any does."""
        for name in filter(self.has, names):
            expected = self.manifest["files"][name]
            try:
                length = (self.path / name).stat().st_size
                if length != expected["bytes"]:
                    return f"{name} has {length:,} bytes, not {expected['bytes']:,}"
                if verify and checksum(file_content(self.path / name)) != expected:
                    return f"{name} does not match its checksum"
            except OSError:
                return f"{name} cannot be read"
        return None

    @property
    def label_temperature(self) -> float:
        """What `note_label_temperature` has stored, or 0."""
        return float(self.manifest.get("label_temperature", 0))

    def note_label_temperature(self, temperature: float) -> None:
        """Store what calibrates these weights' labels. It is found only once they are saved."""
        with suppress(OSError):
            replace_file(self.path / MANIFEST, _manifest_content(self.manifest | {"label_temperature": temperature}))

    def without_optimizer(self) -> "Checkpoint":
        files = {name: sums for name, sums in self.manifest["files"].items() if name != OPTIMIZER}
        return Checkpoint(self.path, self.manifest | {"files": files})

    def drop_optimizer(self) -> None:
        """Delete the optimizer's file. It goes first, which makes room for the new manifest on a full disk."""
        if self.has(OPTIMIZER):
            disks.delete_file(self.path / OPTIMIZER)
            replace_file(self.path / MANIFEST, _manifest_content(self.without_optimizer().manifest))

    def delete(self) -> None:
        """Delete its own files. If someone has put others in the folder, those and the folder stay."""
        own = {self.path / name for name in (*self.manifest["files"], MANIFEST)}
        if all(each in own or each.is_dir() for each in self.path.rglob("*")):
            aside = _free_path_beside(self.path, ".partial")
            rename(self.path, aside)  # so that a kill leaves no half-deleted checkpoint
            disks.delete_folder(aside)
        else:
            for path in own:
                disks.delete_file(path)


def _crc32(manifest: Mapping[str, object]) -> int:
    return checksum([json.dumps(manifest, sort_keys=True).encode()])["crc32"]


def _manifest_content(manifest: Mapping[str, object]) -> Content:
    return json_content({**manifest, "crc32": _crc32(manifest)})


def _free_path_beside(path: Path, suffix: str) -> Path:
    aside = path.with_name(path.name + suffix)
    disks.delete_folder(aside)  # which a killed process may have left
    return aside


def publish(run: Path, path: Path, files: Mapping[str, Content], facts: Mapping[str, object]) -> None:
    """Make `path` a folder of `files` with their manifest. It appears whole or not at all."""
    aside = _free_path_beside(path, ".new.partial")
    try:
        sums = {}
        for name, content in files.items():
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            sums[name] = write_verified(aside / name, content)
        write_verified(aside / MANIFEST, _manifest_content({"format": FORMAT, **facts, "files": sums}))
        clear(run, path)  # a run that resumed from an earlier step may have saved this step before
        rename(aside, path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def clear(run: Path, path: Path) -> None:
    """Make way at `path`, by deleting it if it is whole and ours, and otherwise by setting it aside."""
    old = Checkpoint.open(path)
    if old and not old.damage():
        old.delete()
    if path.exists():
        _set_aside(run, [path])


def _set_aside(run: Path, paths: Iterable[Path]) -> Path:
    aside = run / f"damaged-{uuid.uuid4().hex[:8]}"
    aside.mkdir()
    for path in paths:
        rename(path, aside / path.name)
    return aside


@dataclass(frozen=True)
class CheckpointStore:
    """The checkpoints of one run."""

    run: Path

    def path(self, step: int) -> Path:
        return self.run / "checkpoints" / f"step-{step:06d}"

    def folders(self) -> list[Path]:
        """Return the folders that are named like checkpoints, newest first."""
        found = [path for path in self.run.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)

    def listed(self) -> list[Checkpoint]:
        """Return the checkpoints that have a manifest, newest first. Their files are not verified."""
        return list(filter(None, map(Checkpoint.open, self.folders())))

    def by_validation(self) -> list[Checkpoint]:
        """Return the checkpoints that were validated, best first."""
        scored = [each for each in self.listed() if each.score]
        return sorted(scored, key=lambda each: each.score or [])

    def best(self, until: int) -> Checkpoint | None:
        """Return the best up to step `until`, among those whose files are all there."""
        earlier = (each for each in self.by_validation() if each.state.step <= until)
        return next((each for each in earlier if not each.damage(verify=False)), None)

    def whole(self, folders: Iterable[Path]) -> Iterator[Checkpoint]:
        """Yield those of `folders` whose weights verify, and warn of each of the others."""
        for folder in folders:
            checkpoint = Checkpoint.open(folder)
            damage = checkpoint.damage() if checkpoint else f"{MANIFEST} is missing or unreadable"
            if checkpoint and not damage:
                yield checkpoint
            else:
                notice(f"The checkpoint {folder} is damaged and was passed over: {damage}.")

    def resume_point(self) -> Checkpoint | None:
        """Find the newest checkpoint that can be resumed exactly, or else the newest whose weights are whole."""
        only_best = [each.path for each in self.listed() if each.is_only_best]
        folders = [each for each in self.folders() if each not in only_best]
        if not folders:
            return None
        whole = self.whole(folders)
        newest = next(whole, None)
        if newest is None:
            aside = _set_aside(self.run, folders)
            notice(f"No checkpoint in {self.run} is whole, so the run starts again. They are kept in {aside}.")
            return None
        if newest.path != folders[0]:
            _set_aside(self.run, folders[: folders.index(newest.path)])
        damage = newest.damage_in(_FOR_RESUMING)
        if not damage:
            return newest
        for older in whole:
            if older.optimizer_file and not older.damage_in(_FOR_RESUMING):
                notice(f"The checkpoint {newest.path} is damaged and was passed over: {damage}.")
                return older
        return newest.without_optimizer() if damage.startswith(OPTIMIZER) else newest

    def score_anew(self, best: Checkpoint, score: Score | None) -> None:
        """Give the best checkpoint a new score, and take away those of the others, which no longer compare with it."""
        for checkpoint in reversed(self.by_validation()):
            own = score if checkpoint.path == best.path else None
            manifest = checkpoint.manifest | {"validation_loss": own[-1] if own else None, "metric": (own or [])[:-1]}
            replace_file(checkpoint.path / MANIFEST, _manifest_content(manifest))

    def prune(self, step: int, retention: disks.Retention) -> None:
        """Delete what `retention` does not keep. Call this once the checkpoint of `step` is whole."""
        readable = [each for each in self.listed() if each.state.step <= step and not each.damage(verify=False)]
        resumable = [each for each in readable if not each.is_only_best]
        uploaded = [each for each in readable if _age(each) >= retention.upload_seconds]
        kept = resumable[: retention.recent]
        if retention.upload_seconds and resumable:  # the newest that has uploaded or, until one has, the oldest
            kept.append(next((each for each in resumable if each in uploaded), resumable[-1]))
        ranked = [each for each in self.by_validation() if each in readable]
        best = ranked[:1] + [each for each in ranked if each in uploaded][:1]
        for checkpoint in (each for each in readable if each not in kept):
            with suppress(OSError):  # the save itself has worked
                if checkpoint in best:
                    checkpoint.drop_optimizer()
                else:
                    checkpoint.delete()
        for leftover in self.run.glob("checkpoints/step-*.partial"):
            disks.delete_folder(leftover)


def _age(checkpoint: Checkpoint) -> float:
    return max(0.0, time.time() - (checkpoint.path / MANIFEST).stat().st_mtime)

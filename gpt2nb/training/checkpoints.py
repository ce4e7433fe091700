"""Checkpoints: written aside, verified, then published. docs/runs.md describes the format."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error, notice
from ..events import Event
from ..files import Content, checksum, file_content, json_content, replace_file, write_verified
from .schedule import Position

FORMAT = 1
MANIFEST, OPTIMIZER, HISTORY = "checkpoint.json", "optimizer.safetensors", "history.jsonl"
DRIVE = Path("/content/drive")
"""Where Colab mounts Google Drive."""


def check_format(version: Any, path: Path) -> None:
    if version != FORMAT:
        raise Error(f"{path} has format {version!r}, and this gpt2nb reads format {FORMAT}. Upgrade gpt2nb to open it.")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint | None":
        """None if the folder has no whole manifest."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            check_format(manifest["format"], path)
            return cls(path, manifest) if manifest.pop("crc32") == _seal(manifest) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @property
    def position(self) -> Position:
        return Position(**self.manifest["position"])

    @property
    def validation_loss(self) -> float | None:
        loss: float | None = self.manifest["validation_loss"]
        return loss

    @property
    def has_optimizer(self) -> bool:
        return OPTIMIZER in self.manifest["files"]

    def history(self) -> list[Event]:
        return read_history(self.path / HISTORY)

    def damage(self, optimizer: bool = True) -> str | None:
        """What is wrong with it, if anything. It reads every file, the optimizer's only if asked to."""
        for name, expected in self.manifest["files"].items():
            try:
                if (length := (self.path / name).stat().st_size) != expected["bytes"]:
                    return f"{name} has {length:,} bytes, not {expected['bytes']:,}"
                if (optimizer or name != OPTIMIZER) and checksum(file_content(self.path / name)) != expected:
                    return f"{name} does not match its checksum"
            except OSError:
                return f"{name} cannot be read"
        return None

    def drop_optimizer(self) -> None:
        if self.has_optimizer:
            del self.manifest["files"][OPTIMIZER]
            replace_file(self.path / MANIFEST, _manifest_content(self.manifest))
        _delete(self.path / OPTIMIZER)


def _seal(manifest: Mapping[str, Any]) -> int:
    return checksum([json.dumps(manifest, sort_keys=True).encode()])["crc32"]


def _manifest_content(manifest: Mapping[str, Any]) -> Content:
    return json_content({**manifest, "crc32": _seal(manifest)})


def publish(path: Path, files: Mapping[str, Content], facts: Mapping[str, Any]) -> None:
    """Make `path` a folder of `files` with their manifest. It appears whole or not at all."""
    aside = path.with_name(path.name + ".partial")
    _delete(aside)
    try:
        for name in files:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
        sums = {name: write_verified(aside / name, content) for name, content in files.items()}
        write_verified(aside / MANIFEST, _manifest_content({"format": FORMAT, **facts, "files": sums}))
        _delete(path)  # a damaged one that the run has caught up with
        aside.rename(path)
    finally:
        _delete(aside)


def _delete(path: Path) -> None:
    if not path.exists():
        return
    if path.is_relative_to(DRIVE):  # Drive moves what is deleted to a trash that counts against the quota
        for file in path.rglob("*.safetensors") if path.is_dir() else [path]:
            with suppress(OSError):
                os.truncate(file, 0)
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def read_history(path: Path) -> list[Event]:
    """The events up to the first line that was cut short."""
    events = []
    with suppress(OSError, ValueError, TypeError, AttributeError):
        for line in path.read_bytes().splitlines():
            events.append(Event.from_json(line.decode()))
    return events


def history_content(events: list[Event]) -> Content:
    return ["".join(event.to_json() + "\n" for event in events).encode()]


@dataclass(frozen=True)
class Sizes:
    """In bytes. A checkpoint holds what is trained and the optimizer's state; any other weights are stored once."""

    weights: int
    trained: int
    optimizer: int


@dataclass(frozen=True)
class Retention:
    recent: int = 2
    optimizer: bool = True
    best: bool = True

    def bytes_needed(self, sizes: Sizes) -> int:
        """At the worst moment, when a new checkpoint is whole and the oldest not yet gone."""
        checkpoint, base = sizes.trained + sizes.optimizer * self.optimizer, sizes.weights - sizes.trained
        return base + (self.recent + 1) * checkpoint + sizes.trained * self.best


@dataclass(frozen=True)
class Shelf:
    """The checkpoints of one run."""

    run: Path

    def place(self, step: int) -> Path:
        return self.run / "checkpoints" / f"step-{step:06d}"

    def folders(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.run.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))

    def listed(self) -> list[Checkpoint]:
        """Newest first, and not verified."""
        return list(filter(None, map(Checkpoint.open, self.folders())))

    def by_validation(self) -> list[Checkpoint]:
        """Those that were validated, best first."""
        scored = [each for each in self.listed() if each.validation_loss is not None]
        return sorted(scored, key=lambda each: each.validation_loss or 0.0)

    def whole(self, folders: list[Path], optimizer: bool) -> Iterator[Checkpoint]:
        """Those of `folders` that verify, with a warning for each that does not."""
        for folder in folders:
            checkpoint = Checkpoint.open(folder)
            damage = checkpoint.damage(optimizer) if checkpoint else f"{MANIFEST} is missing or unreadable"
            if checkpoint and not damage:
                yield checkpoint
            else:
                notice(f"The checkpoint {folder} is damaged and was passed over: {damage}.")

    def keep_weights_only(self, last: Checkpoint) -> None:
        self.prune(last.position.step, Retention(recent=1))
        last.drop_optimizer()

    def prune(self, step: int, retention: Retention) -> None:
        """Call this once the checkpoint of `step` is whole. Any later ones are damaged, or the run would be there."""
        sound = [each for each in self.listed() if each.position.step <= step]
        recent = [each.path for each in sound[: retention.recent]]
        best = next((each for each in self.by_validation() if each.position.step <= step and retention.best), None)
        if best and best.path not in recent:
            best.drop_optimizer()
        for folder in [*self.folders(), *self.run.glob("checkpoints/step-*.partial")]:
            if folder not in recent and not (best and folder == best.path):
                _delete(folder)

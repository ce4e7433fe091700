"""A run's folder as the caller sees it: whose it is, what it was trained on, and where to go on from."""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..display import size
from ..errors import Error, notice
from ..events import Event
from ..files import json_content, replace_file
from ..training.checkpoints import (
    DRIVE,
    HISTORY,
    Checkpoint,
    Retention,
    Shelf,
    Sizes,
    check_format,
    history_content,
    read_history,
)
from ..training.saving import RUN_FILE
from ..training.tasks import BASE
from .marker import MARKER

_RETENTIONS = {
    Retention(): "",
    Retention(recent=1): "one checkpoint and the best model",
    Retention(recent=1, optimizer=False): "the weights without the optimizer's state, so resuming will be inexact",
    Retention(recent=1, optimizer=False, best=False): "the last weights and not the best, and resuming will be inexact",
}
_LITTER = (MARKER, ".ipynb_checkpoints", ".DS_Store", "desktop.ini", "Thumbs.db")
_warned_of_colab = False


def default_folder(names: Iterable[str], identity: Any) -> Path:
    words = (re.sub(r"[^\w.-]+", "_", name)[:40] for name in names)
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Path("runs", "-".join([*words, digest[:8]]))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.path)

    def description(self) -> dict[str, Any] | None:
        """What `run.json` says, or None if the folder is free for a new run. Any other folder is an error."""
        file = self.path / RUN_FILE
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored: dict[str, Any] = json.loads(file.read_bytes())
            check_format(stored["gpt2nb"]["format"], file)
            return stored
        if spare := next((each.manifest.get("run") for each in self.shelf.listed()), None):
            return dict(spare)  # run.json was lost or cut short, and each checkpoint has a copy
        if self.path.is_file():
            raise Error(f"{self.path} is a file. `out` must be a folder.")
        ours = (each.name in _LITTER or each.name.startswith(f".{RUN_FILE}.") for each in self.path.glob("*"))
        if not all(ours):
            raise Error(f"{self.path} holds files that are not a gpt2nb run, so it is left alone. Pass another `out`.")
        return None

    def create(self, platform: str) -> None:
        global _warned_of_colab
        on_drive = self.path.is_relative_to(DRIVE)
        mount = f"from google.colab import drive; drive.mount('{DRIVE.as_posix()}')"
        if platform == "colab" and on_drive and not (DRIVE / "MyDrive").is_dir():
            raise Error(f"{self.path} would be on Google Drive, which is not mounted. First run: {mount}")
        if platform == "colab" and not on_drive and not _warned_of_colab:
            _warned_of_colab = True
            notice(
                f"{self.path} will be lost when Colab ends this runtime. To keep a run, mount Drive ({mount}) and "
                f"pass out='{DRIVE.as_posix()}/MyDrive/my-run'."
            )
        self.path.mkdir(parents=True, exist_ok=True)

    def resume_point(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. If there are only damaged ones, they are set aside."""
        folders = self.shelf.folders()
        found = next(self.shelf.whole(folders, optimizer=True), None)
        if found and (self.path / BASE).exists() and not any(self.shelf.whole([self.path / BASE], optimizer=False)):
            shutil.rmtree(self.path / BASE)  # it is the pretrained model, and the next save writes it again
        if folders and not found:
            aside = folders[0].parent.rename(self.path / f"damaged-{uuid.uuid4().hex[:8]}")
            notice(f"No checkpoint in {self.path} is whole, so the run starts again. They are kept in {aside}.")
        return found

    def retention(self, sizes: Sizes, validates: bool) -> Retention:
        """The most that the disk has room for."""
        existing = next(each for each in (self.path, *self.path.parents) if each.exists())
        room = shutil.disk_usage(existing).free + sum(each.stat().st_size for each in self.path.rglob("*.safetensors"))
        for retention, what in _RETENTIONS.items():
            needed = replace(retention, best=retention.best and validates).bytes_needed(sizes)
            if needed * 1.02 <= room:
                if what:
                    notice(f"{self.path} has room for only {size(room)}. The run keeps {what}.")
                return retention
        raise Error(
            f"{self.path} has room for {size(room)}, and even the weights alone need {size(needed)} while a save "
            "replaces the one before. Free some disk (on Google Drive, empty the trash), pass another `out`, or use "
            "lora=8."
        )

    def history(self) -> list[Event]:
        """The caller's file runs ahead of the checkpoints' copies, unless it was lost or cut."""
        copies = [each.history() for each in self.shelf.listed()[:1]]
        return max([read_history(self.path / HISTORY), *copies], key=len)

    def begin(self, description: Mapping[str, Any], events: list[Event], resumes: bool) -> None:
        replace_file(self.path / RUN_FILE, json_content(description))
        self.write_history(events)
        if not resumes:  # a first save that was cut short may have left another model's
            shutil.rmtree(self.path / BASE, ignore_errors=True)

    def write_history(self, events: list[Event]) -> None:
        with suppress(OSError):  # the checkpoints have it too, and a save reports a failing disk
            replace_file(self.path / HISTORY, history_content(events))

    def append(self, events: list[Event]) -> None:
        """`events` is the whole history, of which the last is new."""
        if not (self.path / HISTORY).exists():
            return self.write_history(events)
        with suppress(OSError), (self.path / HISTORY).open("ab") as file:
            file.writelines(history_content(events[-1:]))


def check_same(path: Path, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Compare two descriptions, as JSON holds them."""
    differences = [f"it was made by {stored['kind']}, not {now['kind']}"] * (stored["kind"] != now["kind"])
    for what, (name, fingerprint) in now["sources"].items():
        old_name, old_fingerprint = stored["sources"].get(what, (name, fingerprint))
        if fingerprint != old_fingerprint:
            differences.append(
                f"the {what} has changed" if name == old_name else f"the {what} was {old_name}, not {name}"
            )
    for name, value in now["settings"].items():
        if (old := stored["settings"].get(name, value)) != value:
            differences.append(f"{name} was {old!r}, not {value!r}")
    if differences:
        raise Error(
            f"{path} holds a different run: {'; '.join(differences)}. Nothing was changed. To resume that run, go back "
            "to what it had. To start afresh, pass another `out` or delete the folder. To build on its model, pass "
            f"gpt2nb.open_run({str(path)!r}).model with another `out`."
        )

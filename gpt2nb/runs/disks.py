"""What a run keeps on the disk that it was given, and what Colab's and Kaggle's disks need."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ..display import size
from ..errors import Error, notice

UPLOAD_SECONDS = 300.0
"""The time that Drive is given to upload a checkpoint. A file there reads back whole before it has been uploaded."""

_MARGIN = 1.02  # for the small files beside the weights
_warned: set[str] = set()


@dataclass(frozen=True)
class Sizes:
    """The bytes that a run stores. Each checkpoint has `trained` and `optimizer`. Other weights are stored once."""

    weights: int
    trained: int
    optimizer: int
    is_named: bool = False
    """Whether those others are only named, since the Hub has them."""

    @property
    def base(self) -> int:
        return 0 if self.is_named else self.weights - self.trained


@dataclass(frozen=True)
class Retention:
    """Which checkpoints a run keeps, beside its best weights."""

    recent: int = 2
    optimizer: bool = True
    upload_seconds: float = 0.0
    """If not 0, the run also keeps a checkpoint, and best weights, that are at least this old."""

    def bytes_needed(self, sizes: Sizes, validates: bool = True) -> int:
        """Return the room needed at the worst moment, when a new checkpoint is whole and the oldest not yet gone."""
        checkpoint = sizes.trained + (sizes.optimizer if self.optimizer else 0)
        best = sizes.trained if validates else 0
        uploaded = checkpoint + best if self.upload_seconds else 0
        return sizes.base + (self.recent + 1) * checkpoint + best + uploaded


_CHOICES = {
    Retention(): "",
    Retention(recent=1): "one checkpoint and the best model",
    Retention(recent=1, optimizer=False): "the weights without the optimizer's state, so resuming will be inexact",
}


def choose_retention(run: Path, sizes: Sizes, validates: bool) -> Retention:
    """Return the fullest retention that the disk has room for."""
    existing = next(each for each in (run, *run.parents) if each.exists())
    room = shutil.disk_usage(existing).free + sum(each.stat().st_size for each in run.rglob("*.safetensors"))
    for choice, what in _CHOICES.items():
        # On Drive, the checkpoint that has had time to upload is the second.
        retention = replace(choice, recent=1, upload_seconds=UPLOAD_SECONDS) if is_on_drive(run) else choice
        needed = retention.bytes_needed(sizes, validates)
        if needed * _MARGIN <= room:
            if what:
                notice(f"{run} has room for only {size(room)}. The run keeps {what}.")
            return retention
    raise Error(
        f"{run} has room for {size(room)}, and even the weights alone need {size(needed)} while a save replaces the "
        "one before. Free some disk (on Google Drive, empty the trash), pass another `out`, or use lora=8."
    )


def is_on_drive(path: Path) -> bool:
    mounts = psutil.disk_partitions(all=True)
    return any(each.fstype == "fuse.drive" and path.is_relative_to(each.mountpoint) for each in mounts)


def check_place(run: Path, platform: str) -> None:
    """Warn, once a process, if the run's folder will not outlive a Colab or Kaggle session."""
    mount = "from google.colab import drive; drive.mount('/content/drive')"
    warning = ""
    if platform == "colab" and not is_on_drive(run):
        if "MyDrive" in run.parts or run.is_relative_to("/content/drive"):
            raise Error(f"{run} would be on Google Drive, which is not mounted there. To mount it: {mount}")
        warning = (
            f"{run} will be lost when Colab ends this runtime. To keep a run, mount Drive ({mount}) and pass "
            "out='/content/drive/MyDrive/my-run'."
        )
    elif platform == "kaggle":
        warning = (
            f"{run} will be lost when Kaggle stops this notebook, unless it is under /kaggle/working and "
            "you either save a version or set Persistence to Files in the notebook's options."
        )
    if warning and platform not in _warned:
        _warned.add(platform)
        notice(warning)


def delete_file(path: Path) -> None:
    _empty_if_on_drive(path)
    path.unlink(missing_ok=True)


def delete_folder(path: Path) -> None:
    for file in path.rglob("*.safetensors"):
        _empty_if_on_drive(file)
    shutil.rmtree(path, ignore_errors=True)


def _empty_if_on_drive(file: Path) -> None:
    """Empty a file before it is deleted, since Drive moves it to a trash that counts against the quota."""
    if is_on_drive(file):
        with suppress(OSError):
            os.truncate(file, 0)

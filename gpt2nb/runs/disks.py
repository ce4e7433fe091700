"""What a run keeps on the disk that it was given, and what Colab's and Kaggle's disks need."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..display import size
from ..errors import Error, notice

DRIVE = Path("/content/drive")
"""Where Colab mounts Google Drive."""
KAGGLE_OUTPUT = Path("/kaggle/working")
UPLOAD_SECONDS = 300.0
"""What Drive is given to upload a checkpoint. A file there reads back whole before it has left the machine."""

_warned: set[str] = set()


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
    upload_seconds: float = 0.0
    """One checkpoint that is so old is always kept, and a new best waits so long after the last save."""

    def bytes_needed(self, sizes: Sizes) -> int:
        """At the worst moment, when a new checkpoint is whole and the oldest not yet gone."""
        checkpoint = sizes.trained + (sizes.optimizer if self.optimizer else 0)
        kept = self.recent + (1 if self.upload_seconds else 0)
        base, best = sizes.weights - sizes.trained, sizes.trained if self.best else 0
        return base + (kept + 1) * checkpoint + best


_CHOICES = {
    Retention(): "",
    Retention(recent=1): "one checkpoint and the best model",
    Retention(recent=1, optimizer=False): "the weights without the optimizer's state, so resuming will be inexact",
    Retention(recent=1, optimizer=False, best=False): "the last weights and not the best, and resuming will be inexact",
}


def choose_retention(run: Path, sizes: Sizes, validates: bool) -> Retention:
    """The most that the disk has room for."""
    existing = next(each for each in (run, *run.parents) if each.exists())
    room = shutil.disk_usage(existing).free + sum(each.stat().st_size for each in run.rglob("*.safetensors"))
    for choice, what in _CHOICES.items():
        retention = choice
        if run.is_relative_to(DRIVE):  # where the one that has had time to upload is the second
            retention = replace(choice, recent=1, upload_seconds=UPLOAD_SECONDS)
        needed = replace(retention, best=retention.best and validates).bytes_needed(sizes)
        if needed * 1.02 <= room:
            if what:
                notice(f"{run} has room for only {size(room)}. The run keeps {what}.")
            return retention
    raise Error(
        f"{run} has room for {size(room)}, and even the weights alone need {size(needed)} while a save replaces the "
        "one before. Free some disk (on Google Drive, empty the trash), pass another `out`, or use lora=8."
    )


def check_place(run: Path, platform: str) -> None:
    """Warn, once, of a place that will not last."""
    mount = f"from google.colab import drive; drive.mount('{DRIVE.as_posix()}')"
    warning = ""
    if platform == "colab" and run.is_relative_to(DRIVE) and not (DRIVE / "MyDrive").is_dir():
        raise Error(f"{run} would be on Google Drive, which is not mounted. First run: {mount}")
    if platform == "colab" and not run.is_relative_to(DRIVE):
        warning = (
            f"{run} will be lost when Colab ends this runtime. To keep a run, mount Drive ({mount}) and pass "
            f"out='{DRIVE.as_posix()}/MyDrive/my-run'."
        )
    elif platform == "kaggle":
        warning = (
            f"{run} will be lost when Kaggle stops this notebook, unless it is under {KAGGLE_OUTPUT.as_posix()} and "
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
    if file.is_relative_to(DRIVE):  # which moves what is deleted to a trash that counts against the quota
        with suppress(OSError):
            os.truncate(file, 0)

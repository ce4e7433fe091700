"""Replacing the files of a model's folder all at once, as far as a reader or a killed process can tell.

New files are written into a hidden folder. A journal then names them, the old files move into that folder, and the new
ones move out. Deleting the journal makes the change final. Until then, whoever finds the saver dead undoes it.
"""

import json
import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ..errors import Error
from ..files import Content, json_content, rename, replace_file, write_verified

_STAGING = ".gpt2nb-saving-"
_MODEL_FILE = re.compile(r"(adapter_|pytorch_)?(model|config|tokenizer|chat_template).*")
_JOURNAL = "journal.json"
_SECONDS_TO_SWAP = 30  # after which a saver on another machine is taken to be dead


def replace_files(folder: Path, files: Mapping[str, Content], removed: Iterable[str] = ()) -> None:
    """Write all of `files` into `folder` and delete the `removed` or, if anything fails, leave it as it was."""
    staging = folder / f"{_STAGING}{_name_of(psutil.Process())}"
    with ExitStack() as on_failure:
        for parent in sorted({folder, *((folder / name).parent for name in files)}):
            if not parent.is_dir():
                parent.mkdir(parents=True)
                on_failure.callback(parent.rmdir)
        staging.mkdir()
        on_failure.callback(_undo, staging)
        for index, content in enumerate(files.values()):
            write_verified(staging / f"new-{index}", content)

        old = [name for name in (*files, *removed) if (folder / name).is_file()]
        replace_file(staging / _JOURNAL, json_content({"new": list(files), "old": old}))
        for index, name in enumerate(old):
            rename(folder / name, staging / f"old-{index}")
        for index, name in enumerate(files):
            rename(staging / f"new-{index}", folder / name)
        (staging / _JOURNAL).unlink()
        on_failure.pop_all()
    shutil.rmtree(staging, ignore_errors=True)


def _undo(staging: Path) -> None:
    """Put back what was moved, and delete the hidden folder. It can be run again if it is itself cut short."""
    journal = staging / _JOURNAL
    if journal.exists():
        names = json.loads(journal.read_bytes())
        parents = {(staging.parent / name).parent.resolve() for name in (*names["new"], *names["old"])}
        if staging.is_symlink() or not all(each.is_relative_to(staging.parent.resolve()) for each in parents):
            raise Error(f"{journal} names files outside its folder, so it is not ours. Delete {staging}.")
        for index, name in enumerate(names["new"]):
            if not (staging / f"new-{index}").exists():
                rename(staging.parent / name, staging / f"new-{index}")
        for index, name in enumerate(names["old"]):
            if os.path.lexists(staging / f"old-{index}"):
                rename(staging / f"old-{index}", staging.parent / name)
        journal.unlink()
    shutil.rmtree(staging, ignore_errors=True)


def undo_broken_saves(folder: Path) -> None:
    """Undo any save into `folder` whose process was killed, and delete what it left."""
    for staging in folder.glob(f"{_STAGING}*"):
        with suppress(OSError):  # a read-only folder stays as it is, and `unchanged` then refuses half a model
            if not _is_in_use(staging):
                _undo(staging)


def _name_of(process: psutil.Process) -> str:
    """Name a process by its machine, its id and its start, since ids are used again."""
    return f"{zlib.crc32(socket.gethostname().encode()):08x}-{process.pid}-{process.create_time():.0f}"


def _is_in_use(staging: Path) -> bool:
    owner = staging.name.removeprefix(_STAGING)
    host, _, rest = owner.partition("-")
    if not _name_of(psutil.Process()).startswith(host):
        latest = max(path.lstat().st_mtime for path in (staging, *staging.iterdir()))
        return time.time() - latest < _SECONDS_TO_SWAP
    with suppress(psutil.Error, ValueError):
        process = psutil.Process(int(rest.partition("-")[0]))
        return _name_of(process) == owner and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Raise an error if the files in `folder` change within this block, since what was read may then be a mix."""
    before = _versions(folder)
    try:
        yield
    except Exception:
        _require_versions(folder, before)
        raise
    _require_versions(folder, before)


def _versions(folder: Path) -> dict[str, tuple[int, ...]] | None:
    """Return what tells each file of a model from another of its name, or None in the middle of a save."""
    try:
        files = [path for path in folder.iterdir() if _MODEL_FILE.fullmatch(path.name)]
        states = {path.name: path.stat() for path in files}
        if any(folder.glob(f"{_STAGING}*/{_JOURNAL}")):
            return None
    except OSError:
        return None
    return {name: (state.st_ino, state.st_size, state.st_mtime_ns) for name, state in states.items()}


def _require_versions(folder: Path, before: dict[str, tuple[int, ...]] | None) -> None:
    now = _versions(folder)
    if before is None or now is None or not before.items() <= now.items():
        raise Error(f"{folder} was being saved over while it was read. Wait until that has ended, and load it again.")

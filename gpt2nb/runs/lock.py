"""One live run a folder. Google Drive has no file locks, so a run leaves a marker and keeps touching it."""

import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..errors import Error
from ..files import MALFORMED

MARKER = "live.json"
HEARTBEAT_SECONDS = 5.0
_held: set[str] = set()


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Gives the claim's token."""
    path, me, token = folder / MARKER, psutil.Process(), uuid.uuid4().hex
    mine = {"host": socket.gethostname(), "pid": me.pid, "started": me.create_time(), "token": token}
    while True:
        try:
            with path.open("x", encoding="utf-8") as file:
                json.dump(mine, file)
            break
        except FileExistsError:
            if require_unclaimed(folder) == _read(path):
                path.unlink(missing_ok=True)
    _held.add(token)
    done = threading.Event()
    heart = threading.Thread(target=_beat, args=(folder, mine, done), daemon=True)
    heart.start()
    try:
        yield token
    finally:
        done.set()
        heart.join()
        _held.discard(token)
        with suppress(OSError):
            if token_in(folder) in (None, token):
                path.unlink()


def token_in(folder: Path) -> str | None:
    return _read(folder / MARKER).get("token")


def require_unclaimed(folder: Path) -> dict[str, Any]:
    """Returns what a dead run's marker says, if there is one."""
    path = folder / MARKER
    if path.exists() and not _read(path):
        time.sleep(0.5)  # its owner may be in the middle of writing it
    other = _read(path)
    if other and (_process_lives(other) if other.get("host") == socket.gethostname() else _beats(path, other)):
        raise Error(
            f"Another run is training in {folder} now (process {other.get('pid')} on {other.get('host')}). "
            "Stop it, wait for it, or pass another `out`."
        )
    return other


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, *MALFORMED):
        return {}


def _process_lives(other: dict[str, Any]) -> bool:
    if other.get("pid") == psutil.Process().pid:
        return other.get("token") in _held
    with suppress(psutil.Error, KeyError, TypeError, ValueError):
        process = psutil.Process(other["pid"])
        return abs(process.create_time() - other["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


def _beats(path: Path, other: dict[str, Any]) -> bool:
    """Clocks differ between machines, so the only sure sign of life is a change."""
    deadline = time.monotonic() + 3 * HEARTBEAT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if (now := _read(path)) and now != other:
            return True
    return False


def _beat(folder: Path, mine: dict[str, Any], done: threading.Event) -> None:
    """A marker that is gone stays gone: the folder may have been deleted, and be another run's by now."""
    path = folder / MARKER
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            if path.exists() and token_in(folder) in (None, mine["token"]):
                path.write_text(json.dumps({**mine, "beat": time.time()}), "utf-8")

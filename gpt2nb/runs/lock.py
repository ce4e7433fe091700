"""The lock that keeps two runs out of one folder. Drive has no file locks, so it is a marker with a heartbeat."""

import json
import os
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
_BEATS_TO_WAIT = 3
_WRITING_SECONDS = 0.5
_START_TIME_ERROR = 2  # seconds by which two readings of one process's start time may differ
_held: set[str] = set()


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Hold the folder's lock, and yield the token that identifies this claim."""
    path = folder / MARKER
    token = uuid.uuid4().hex
    mine = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time(), "token": token}
    while True:
        try:
            with path.open("x", encoding="utf-8") as file:
                json.dump(mine, file)
            break
        except FileExistsError:
            if require_unclaimed(folder) == _read(path):  # it is still the dead run's marker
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
    """Refuse a folder in which another run is training. Return the marker that a dead run has left, if any."""
    path = folder / MARKER
    if path.exists() and not _read(path):
        time.sleep(_WRITING_SECONDS)  # its owner may be in the middle of writing it
    other = _read(path)
    if other and _is_alive(path, other):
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


def _is_alive(path: Path, other: dict[str, Any]) -> bool:
    if other.get("host") != socket.gethostname():
        return _beats(path, other)
    if other.get("pid") == os.getpid():
        return other.get("token") in _held
    with suppress(psutil.Error, KeyError, TypeError, ValueError):
        process = psutil.Process(other["pid"])
        is_the_same = abs(process.create_time() - other["started"]) < _START_TIME_ERROR  # ids are used again
        return is_the_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _beats(path: Path, other: dict[str, Any]) -> bool:
    """Watch another machine's marker for a change. Clocks differ, so the time in it is no sure sign of life."""
    deadline = time.monotonic() + _BEATS_TO_WAIT * HEARTBEAT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if _read(path) not in ({}, other):
            return True
    return False


def _beat(folder: Path, mine: dict[str, Any], done: threading.Event) -> None:
    """Rewrite the marker until `done`. One that is gone stays gone, since the folder may be another run's by now."""
    path = folder / MARKER
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            if path.exists() and token_in(folder) in (None, mine["token"]):
                path.write_text(json.dumps({**mine, "beat": time.time()}), "utf-8")

"""One live run a folder. Drive has no locks, so a run leaves a marker and keeps touching it."""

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

MARKER = "live.json"
HEARTBEAT_SECONDS = 5.0
_held: set[str] = set()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    path, me = folder / MARKER, psutil.Process()
    mine = {"host": socket.gethostname(), "pid": me.pid, "started": me.create_time(), "token": uuid.uuid4().hex}
    while True:
        try:
            with path.open("x", encoding="utf-8") as file:
                json.dump(mine, file)
            break
        except FileExistsError:
            _remove_if_dead(path)
    _held.add(str(mine["token"]))
    done = threading.Event()
    heart = threading.Thread(target=_beat, args=(path, mine, done), daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        _held.discard(str(mine["token"]))
        with suppress(OSError):
            path.unlink()


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _remove_if_dead(path: Path) -> None:
    if not _read(path):
        time.sleep(0.5)  # its owner may be in the middle of writing it
    other = _read(path)
    if other and (_process_lives(other) if other.get("host") == socket.gethostname() else _beats(path, other)):
        raise Error(
            f"Another run is training in {path.parent} now (process {other.get('pid')} on {other.get('host')}). "
            "Stop it, wait for it, or pass another `out`."
        )
    if _read(path) == other:
        path.unlink(missing_ok=True)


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


def _beat(path: Path, mine: dict[str, Any], done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            path.write_text(json.dumps({**mine, "beat": time.time()}), "utf-8")

"""The cache of text and tokens. An entry is a file of bytes, and beside it a JSON file with its checksum and facts."""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error
from ..files import MALFORMED, cache_folder, checksum, file_content, json_content, replace_file, write_verified

_PRIVATE = 0o700  # entries hold the user's text, so nobody else may look
_ABANDONED = 24 * 3600  # seconds after which a partial file has no writer any more


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    facts: dict[str, Any]

    def blocks(self, size: int) -> Iterator[bytes]:
        with self.present(), self.path.open("rb") as file:
            for start in range(0, self.size, size):
                wanted = min(size, self.size - start)
                block = file.read(wanted)
                if len(block) < wanted:
                    raise OSError("it is cut short")
                yield block

    @contextmanager
    def present(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise Error(f"The cache file {self.path} went away while in use. Read the data again.") from error


def entry_name(kind: str, *key: object) -> str:
    return f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:40]}.{kind}"


def fetch(name: str) -> Entry | None:
    """Return an entry, or None if it is missing or damaged."""
    with suppress(OSError, *MALFORMED):
        path = _folder() / name
        expected, facts = json.loads(Path(f"{path}.json").read_bytes())
        if checksum(file_content(path)) == expected:
            return Entry(path, expected["bytes"], facts)
    return None


def store(payload: Iterable[bytes], describe: Callable[[], tuple[str, dict[str, Any]]]) -> Entry:
    """Write an entry aside, and then rename it. `describe` gives its name and facts once the payload is through."""
    try:
        folder = _folder()
        _sweep(folder)
        aside = folder / f"{uuid.uuid4().hex}.partial"
        try:
            aside.touch(0o600)
            written = write_verified(aside, payload)
            name, facts = describe()
            try:
                aside.replace(folder / name)
            except PermissionError:  # on Windows, if another writer came first and has its file open
                if checksum(file_content(folder / name)) != written:
                    raise
        finally:
            aside.unlink(missing_ok=True)
        replace_file(folder / f"{name}.json", json_content([written, facts]))
    except OSError as error:
        raise Error(
            f"Cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Free some space there, or set the environment variable GPT2NB_CACHE to another folder."
        ) from error
    return Entry(folder / name, written["bytes"], facts)


def _sweep(folder: Path) -> None:
    """Delete what writers that were killed left behind."""
    for path in folder.glob("*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED:
                path.unlink()


def _folder() -> Path:
    """Return the folder of the entries, made if need be, and closed to other users even if it was there before."""
    folder = cache_folder() / "v1"
    folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    folder.mkdir(_PRIVATE, exist_ok=True)
    with suppress(OSError):  # some disks have no permissions
        folder.chmod(_PRIVATE)
    return folder

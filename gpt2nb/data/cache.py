"""The cache: one checksummed file an entry, which appears whole or not at all.

An entry is its payload, then its facts as JSON, then the length of that JSON and the CRC-32 of all before it.
"""

import contextlib
import hashlib
import json
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..display import MiB
from ..errors import Error
from ..files import cache_folder

FORMAT = 1
"""Goes up whenever the layout changes."""

_FOOTER = struct.Struct("<QI")
_PRIVATE = 0o700  # entries hold the user's text, so nobody else may look
_ABANDONED = 24 * 3600  # seconds after which a partial file has no writer any more


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int  # of the payload
    facts: dict[str, Any]

    def blocks(self, size: int = MiB) -> Iterator[bytes]:
        with self.present(), self.path.open("rb") as file:
            for start in range(0, self.size, size):
                if len(block := file.read(wanted := min(size, self.size - start))) < wanted:
                    raise OSError("it is cut short")
                yield block

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise Error(f"The cache file {self.path} went away while in use. Read the data again.") from error


def entry_name(kind: str, *key: object) -> str:
    return f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:40]}.{kind}"


def fetch(name: str) -> Entry | None:
    """The entry, or None if it is missing or damaged."""
    try:
        path = _folder() / name
        with path.open("rb") as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, expected = _FOOTER.unpack(file.read())
            crc = file.seek(0)
            for start in range(0, end, MiB):
                crc = zlib.crc32(file.read(min(MiB, end - start)), crc)
            if crc != expected:
                return None
            file.seek(end - length)
            return Entry(path, end - length, json.loads(file.read(length)))
    except (OSError, ValueError):
        return None


def store(payload: Iterable[bytes], describe: Callable[[], tuple[str, dict[str, Any]]]) -> Entry:
    """Write an entry. `describe` gives its name and facts, which may be known only once the payload is through."""
    aside = None
    try:
        folder = _folder()
        _sweep(folder)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".partial", delete=False) as file:  # private too
            aside = Path(file.name)
            crc = 0
            for block in payload:
                file.write(block)
                crc = zlib.crc32(block, crc)
            name, facts = describe()
            trailer = json.dumps(facts).encode()
            file.write(trailer + _FOOTER.pack(len(trailer), zlib.crc32(trailer, crc)))
        # Windows refuses to replace a file that is open: then another writer came first, with the same content.
        with contextlib.suppress(PermissionError):
            aside.replace(folder / name)
        if entry := fetch(name):
            return entry
        raise OSError("it did not keep what was written")
    except OSError as error:
        raise Error(
            f"Cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Free some space there, or set the environment variable GPT2NB_CACHE to another folder."
        ) from error
    finally:
        if aside:
            aside.unlink(missing_ok=True)


def _folder() -> Path:
    """Return the folder of the entries, made if need be, and closed to other users even if it was there before."""
    cache_folder().mkdir(_PRIVATE, parents=True, exist_ok=True)
    folder = cache_folder() / f"v{FORMAT}"
    folder.mkdir(_PRIVATE, exist_ok=True)
    with contextlib.suppress(OSError):  # some disks have no permissions
        folder.chmod(_PRIVATE)
    return folder


def _sweep(folder: Path) -> None:
    """Delete what writers that were killed left behind."""
    for path in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED:
                path.unlink()

"""Writing files so that a crash or a lossy disk cannot pass for success."""

import json
import os
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from .display import MiB
from .errors import Error

Name = str | os.PathLike[str]
"""A path, or a model's name."""

Content = Iterable[bytes | memoryview]
"""A file's bytes, piece by piece, so that a large one is never in memory whole."""

Checksum = dict[str, int]
"""A file's `bytes` and `crc32`."""

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""What reading JSON raises when the text, or its shape, is not what was expected."""

_READ_AT_ONCE = 4 * MiB
_RENAME_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)  # seconds


def damaged(what: Path | str, problem: object) -> Error:
    """Return the error for a file of a model that cannot be read."""
    return Error(f"{what} is damaged: {problem}. Copy or download it again.")


def cache_folder() -> Path:
    """Return `$GPT2NB_CACHE`, or else gpt2nb's place in the user's cache folder."""
    if chosen := os.environ.get("GPT2NB_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return platformdirs.user_cache_path("gpt2nb", appauthor=False, opinion=False)


def json_content(value: object) -> Content:
    return [json.dumps(value, indent=1).encode() + b"\n"]


def file_content(path: Path) -> Content:
    with path.open("rb") as file:
        while piece := file.read(_READ_AT_ONCE):
            yield piece


def checksum(content: Content) -> Checksum:
    length = 0
    crc = 0
    for piece in content:
        length += len(piece)
        crc = zlib.crc32(piece, crc)
    return {"bytes": length, "crc32": crc}


def write_verified(path: Path, content: Content) -> Checksum:
    """Write a file, read it back, and raise OSError unless it holds what was written."""
    with path.open("wb") as file:

        def written() -> Content:
            for piece in content:
                file.write(piece)
                yield piece

        expected = checksum(written())
        file.flush()
        os.fsync(file.fileno())
    if checksum(file_content(path)) != expected:
        raise OSError(f"{path} did not keep what was written to it")
    return expected


def rename(source: Path, target: Path) -> None:
    """Rename a file or a folder, and try again for a few seconds if that is refused.

    On Windows, a virus scanner or an indexer holds a new file open for a moment.
    """
    for pause in _RENAME_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    return os.replace(source, target)


def replace_file(path: Path, content: Content, private: bool = False) -> None:
    """Write a file aside and then rename it, so that `path` is always the old file or the new one.

    Only its owner can read a `private` one.
    """
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        aside.touch(0o600 if private else 0o666)
        write_verified(aside, content)
        rename(aside, path)
    finally:
        aside.unlink(missing_ok=True)

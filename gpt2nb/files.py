"""Writing files so that a crash or a lossy disk cannot pass for success."""

import json
import os
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .display import MiB

Content = Iterable[bytes | memoryview]
"""A file's bytes, piece by piece, so that a large one is never in memory whole."""

Checksum = dict[str, int]
"""A file's `bytes` and `crc32`."""


def json_content(value: Any) -> Content:
    return [json.dumps(value, indent=1).encode() + b"\n"]


def file_content(path: Path) -> Content:
    with path.open("rb") as file:
        while piece := file.read(4 * MiB):
            yield piece


def checksum(content: Content) -> Checksum:
    length = crc = 0
    for piece in content:
        length, crc = length + len(piece), zlib.crc32(piece, crc)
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


def replace_file(path: Path, content: Content) -> None:
    """Write a file aside and then rename it, so that `path` is always the old file or the new one."""
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        write_verified(aside, content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)

"""Messages and printed text from workers, through files that only grow.

Files work alike on every system and for processes that `xmp.spawn` starts, and what a worker wrote outlives it.
"""

import codecs
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

FOLDER_LOST = 74
"""The exit code of a worker that could not write its messages."""


class Outbox:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.broken = False

    def put(self, kind: str, body: object) -> None:
        data = pickle.dumps((kind, body))
        if not self.broken:
            with self._lock, self.writing(), self._path.open("ab") as file:
                file.write(len(data).to_bytes(8, "little") + data)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A folder that is full or gone must not end the work before it has saved."""
        try:
            yield
        except OSError:
            self.broken = True


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        path.touch()

    def read(self) -> bytes:
        data = b""
        with suppress(FileNotFoundError):  # the worker will find that out too
            if self._path.stat().st_size > self._offset:
                with self._path.open("rb") as file:
                    file.seek(self._offset)
                    data = file.read()
        self._offset += len(data)
        return data


class Inbox:
    def __init__(self, path: Path) -> None:
        self._tail, self._buffer = _Tail(path), bytearray()

    def take(self) -> list[tuple[str, Any]]:
        """The whole messages that have come since the last call."""
        self._buffer += self._tail.read()
        messages = []
        while len(self._buffer) >= (end := 8 + int.from_bytes(self._buffer[:8], "little")):
            messages.append(pickle.loads(self._buffer[8:end]))
            del self._buffer[:end]
        return messages


class Echo:
    """Repeats what a process prints. It holds half a line back for a moment, so that ranks do not cut into it."""

    def __init__(self, path: Path, noise: Sequence[str] = ()) -> None:
        self._noise = noise
        self.last_lines: deque[str] = deque(maxlen=15)
        self._tail, self._decoder = _Tail(path), codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._since = "", 0.0

    def relay(self, stream: TextIO, flush: bool = False) -> None:
        if not self._held:
            self._since = time.monotonic()
        self._held += self._decoder.decode(self._tail.read())
        end = len(self._held) if flush or time.monotonic() - self._since > 0.3 else self._held.rfind("\n") + 1
        if end:
            text, self._held, self._since = self._held[:end], self._held[end:], time.monotonic()
            text = "".join(line for line in text.splitlines(True) if not any(each in line for each in self._noise))
            self.last_lines.extend(text.splitlines())
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()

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

_HEADER_BYTES = 8  # before each message, for its length
_HALF_LINE_SECONDS = 0.3  # how long a line without its end is held back
_LAST_LINES = 15  # shown when a worker dies


class Outbox:
    """The worker's end of a file of messages. It is `broken` once a write has failed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.broken = False

    def put(self, kind: str, body: object) -> None:
        data = pickle.dumps((kind, body))
        if not self.broken:
            with self._lock, self.writing(), self._path.open("ab") as file:
                file.write(len(data).to_bytes(_HEADER_BYTES, "little") + data)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Note a failed write without raising, so that a full or lost folder does not keep a run from saving."""
        try:
            yield
        except OSError:
            self.broken = True


class _Tail:
    """Reads what has been added to a file since the last read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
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
    """The caller's end of a file of messages."""

    def __init__(self, path: Path) -> None:
        self._tail = _Tail(path)
        self._buffer = bytearray()

    def take(self) -> list[tuple[str, Any]]:
        """Return the kind and body of each whole message that has come since the last call."""
        self._buffer += self._tail.read()
        messages: list[tuple[str, Any]] = []
        while True:
            end = _HEADER_BYTES + int.from_bytes(self._buffer[:_HEADER_BYTES], "little")
            if len(self._buffer) < end:
                return messages
            messages.append(pickle.loads(self._buffer[_HEADER_BYTES:end]))
            del self._buffer[:end]


class Echo:
    """Repeats what a process prints. It holds half a line back for a moment, so that ranks do not cut into it."""

    def __init__(self, path: Path, noise: Sequence[str] = ()) -> None:
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._noise = noise  # lines that hold one of these are left out
        self._tail = _Tail(path)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._held_since = 0.0

    def relay(self, stream: TextIO, flush: bool = False) -> None:
        """Write the new lines to `stream`. With `flush`, write an unfinished line too."""
        if not self._held:
            self._held_since = time.monotonic()
        self._held += self._decoder.decode(self._tail.read())
        overdue = time.monotonic() - self._held_since > _HALF_LINE_SECONDS
        end = len(self._held) if flush or overdue else self._held.rfind("\n") + 1
        if end == 0:
            return
        lines = self._held[:end].splitlines(keepends=True)
        self._held = self._held[end:]
        self._held_since = time.monotonic()
        text = "".join(line for line in lines if not any(each in line for each in self._noise))
        self.last_lines.extend(text.splitlines())
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()

"""A run's events on disk: one line of JSON each."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..events import Event
from ..files import MALFORMED, Content, checksum, replace_file

HISTORY, _ARCHIVE = "history.jsonl", "history"
_BLOCK = 2000  # events


def read_history(path: Path) -> list[Event]:
    """The events up to the first line that was cut short."""
    events = []
    with suppress(OSError, *MALFORMED):
        for line in path.read_bytes().splitlines():
            events.append(Event.from_json(line.decode()))
    return events


def history_content(events: Sequence[Event]) -> Content:
    return ["".join(event.to_json() + "\n" for event in events).encode()]


class Archive:
    """A checkpoint holds only its latest events. Older ones are written once, in blocks that checkpoints share."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def store(self, run: Path, events: Sequence[Event]) -> tuple[list[str], Sequence[Event]]:
        """The names of the whole blocks in `events`, and the events after them. `events` may only grow."""
        whole = len(events) // _BLOCK
        for index in range(whole):
            block = events[index * _BLOCK : (index + 1) * _BLOCK]
            if index == len(self._names):  # named by content, as a run that goes back may write other events there
                self._names.append(f"{index:04d}-{checksum(history_content(block))['crc32']:08x}.jsonl")
            if not (path := run / _ARCHIVE / self._names[index]).exists():
                path.parent.mkdir(exist_ok=True)
                replace_file(path, history_content(block))
        return self._names[:whole], events[whole * _BLOCK :]


def read_archive(run: Path, names: Sequence[str]) -> list[Event]:
    return [event for name in names for event in read_history(run / _ARCHIVE / name)]

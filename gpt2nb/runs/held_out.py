"""What a run of `finetune` keeps for `evaluate`: its held-out data, and where its starting model was.

That is private, so it has a file of its own in the run's folder, and is in no checkpoint.
"""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..data.turns import Dialogue
from ..files import MALFORMED, replace_file

FILE = "held-out.json"
_MOST_BYTES = 8 * 10**6
MOST_TOKENS = 10**6
MOST_DIALOGUES = 50_000
"""Of the training dialogues, so many are remembered by their checksums."""
_BY_TURN = ("distractors", "reasoning", "tool_steps")


@dataclass(frozen=True)
class HeldOut:
    dialogues: list[Dialogue] = field(default_factory=list)
    rows: list[list[int]] = field(default_factory=list)
    """The ids of each row of plain text."""
    trained: list[int] = field(default_factory=list)
    """A checksum of each exchange that was trained on."""
    start: str = ""
    """The path of the folder that the starting model came from, if it came from one."""
    is_too_large: bool = False
    """Whether the data was left out for its size."""

    def write(self, run: Path) -> None:
        content = json.dumps(asdict(self)).encode()
        if len(content) > _MOST_BYTES:
            content = json.dumps({"start": self.start, "is_too_large": True}).encode()
        with suppress(OSError):  # training matters more, and a save reports a failing disk
            replace_file(run / FILE, [content], private=True)

    @classmethod
    def read(cls, run: Path) -> "HeldOut | None":
        """Read it from a run's folder. Return None if the file is missing or damaged."""
        with suppress(OSError, *MALFORMED):
            stored = json.loads((run / FILE).read_bytes())
            return cls(**stored | {"dialogues": list(map(_dialogue, stored.get("dialogues", ())))})
        return None


def _dialogue(stored: dict[str, Any]) -> Dialogue:
    """Undo what JSON did: it turned tuples into lists, and the numbers of turns into strings."""

    def as_tuple(value: object) -> object:
        return tuple(value) if isinstance(value, list) else value

    fields: dict[str, Any] = {name: as_tuple(value) for name, value in stored.items()}
    for name in _BY_TURN:
        fields[name] = {int(turn): as_tuple(value) for turn, value in stored[name].items()}
    return Dialogue(**fields)


def exchanges(dialogues: Iterable[Dialogue]) -> list[int]:
    """Return a checksum for each reply, of that reply and all turns before it."""
    found = []
    for dialogue in dialogues:
        checksum = 0
        for index, turn in enumerate(dialogue.turns):
            checksum = zlib.crc32(ascii(turn).encode(), checksum)
            if index in dialogue.replies:
                found.append(checksum)
    return found

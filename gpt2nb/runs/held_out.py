"""What a run of `finetune` keeps for `evaluate`: its held-out data, and where its starting model was.

That is private, so it has a file of its own in the run's folder, and is in no checkpoint.
"""

import json
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..data.loading import Data
from ..data.turns import Dialogue
from ..files import MALFORMED, replace_file

FILE = "held-out.json"
_MOST_BYTES = 8 * 10**6
MOST_TOKENS = 10**6
MOST_DIALOGUES = 50_000
"""Of the training dialogues, so many are remembered by their checksums."""
_MOST_TAUGHT = 64
_MOST_EARLIER = 100
_BY_TURN = ("distractors", "reasoning", "tool_steps")


@dataclass(frozen=True)
class HeldOut:
    dialogues: list[Dialogue] = field(default_factory=list)
    rows: list[list[int]] = field(default_factory=list)
    """The ids of each row of plain text."""
    trained: list[int] = field(default_factory=list)
    """A checksum of each exchange that this run or an earlier stage trained on."""
    start: str = ""
    """The path of the folder that the starting model came from, if it came from one."""
    is_too_large: bool = False
    """Whether the data was left out for its size."""
    is_split_off: bool = False
    """Whether it is a part of the run's data, and was not given apart."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The options with which the data was read."""
    taught: list[Dialogue] = field(default_factory=list)
    """A few of the training dialogues, for a later stage to replay."""
    earlier: "HeldOut | None" = None
    """The held-out data of the run that made the starting model, and a few dialogues that it taught."""

    def after(self, earlier: "HeldOut | None") -> "HeldOut":
        """Add what is known of the run that made the starting model."""
        if earlier is None:
            return self
        taught = list(map(_without_defaults, earlier.taught))
        dialogues = list(map(_without_defaults, earlier.dialogues[:_MOST_EARLIER])) or taught
        return replace(
            self,
            trained=[*self.trained, *earlier.trained],
            taught=sample_of([*self.taught, *taught]),
            earlier=HeldOut(dialogues, earlier.rows[:_MOST_EARLIER], taught=taught),
        )

    def write(self, run: Path) -> None:
        content = json.dumps(asdict(self)).encode()
        if len(content) > _MOST_BYTES:
            content = json.dumps(
                {"start": self.start, "reading": self.reading, "trained": self.trained, "is_too_large": True}
            ).encode()
        with suppress(OSError):  # training matters more, and a save reports a failing disk
            replace_file(run / FILE, [content], private=True)

    @classmethod
    def read(cls, run: Path) -> "HeldOut | None":
        """Read it from a run's folder. Return None if the file is missing or damaged."""
        with suppress(OSError, *MALFORMED):
            return _from_json(json.loads((run / FILE).read_bytes()))
        return None


class Stage(NamedTuple):
    """One of the runs that made a model."""

    held_out: HeldOut
    data: Data | None = None
    """Its data, with the part that it held out, if that is still in memory."""


def _without_defaults(dialogue: Dialogue) -> Dialogue:
    """Give a dialogue that has no persona an empty one, so that it is not asked with that of a later stage."""
    return replace(dialogue, persona=dialogue.persona or ("",))


def sample_of(dialogues: Sequence[Dialogue]) -> list[Dialogue]:
    """Return a few dialogues from all through the data."""
    count = min(len(dialogues), _MOST_TAUGHT)
    return [dialogues[index * len(dialogues) // count] for index in range(count)]


def _from_json(stored: dict[str, Any]) -> HeldOut:
    dialogues: dict[str, Any] = {name: list(map(_dialogue, stored.get(name, ()))) for name in ("dialogues", "taught")}
    earlier = _from_json(stored["earlier"]) if stored.get("earlier") else None
    return replace(HeldOut(**stored | dialogues), earlier=earlier)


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

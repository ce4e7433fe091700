"""The errors and the warning that users can meet. Each message names a cause and a remedy."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that a user can cause."""


class WorkerError(Error):
    """A worker raised an exception or died. `rank` is None if the rank is not known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class OutOfMemory(WorkerError):
    """A worker ran out of memory, or the forecast says that it would."""


class Notice(UserWarning):
    """Something was guessed, skipped or changed, and the work went on."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, with a leading space, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""

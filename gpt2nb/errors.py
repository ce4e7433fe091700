"""The errors and the warning that users can meet. Each message names a cause and a remedy."""

import difflib
import sys
import warnings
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


def notice(text: str) -> None:
    """Warn, at the user's own line."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "gpt2nb",
        "contextlib",
        "functools",
    ):
        frame = frame.f_back
    # With no registry, the same notice shows again when a cell is run again.
    warnings.warn_explicit(text, Notice, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, with a leading space, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""

"""The errors and the warning that users can meet. Each message names a cause and a remedy."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Iterable
from types import FrameType


class Error(Exception):
    """The base of every error that a user can cause."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the user's own lines and the message, which our source would bury."""
        frames = [(frame, line) for frame, line in traceback.walk_tb(self.__traceback__) if _is_the_users(frame)]
        lines = [text.rstrip() for text in traceback.StackSummary.extract(frames).format()]
        return [*lines, f"gpt2nb.{type(self).__name__}: {self}"]


class WorkerError(Error):
    """A worker raised an exception or died. `rank` is None if the rank is not known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class OutOfMemory(WorkerError):
    """A worker ran out of memory, or the forecast says that it would."""


class Interrupted(KeyboardInterrupt):
    """The user stopped a run. Like any interrupt, it keeps a notebook's later cells from running."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the message alone."""
        return [str(self)]


class Notice(UserWarning):
    """Something was guessed, skipped or changed, and the work went on."""


def notice(text: str) -> None:
    """Warn, at the user's own line."""
    frame = sys._getframe()
    while frame.f_back and not _is_the_users(frame):
        frame = frame.f_back
    # With no registry, the same notice shows again when a cell is run again.
    warnings.warn_explicit(text, Notice, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


def _is_the_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("gpt2nb", "contextlib", "functools", "IPython")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, with a leading space, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""

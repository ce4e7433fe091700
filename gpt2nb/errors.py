"""The errors and the warning that users can meet. Each message names a cause and a remedy."""

import _thread
import difflib
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType

_LIBRARY_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(os.__file__) + os.sep)  # ours, and Python's
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_GENERATED_CODE = ("<frozen", "<decorator", "<eval_with_key>")
_SECONDS_TO_LOOK_AGAIN = 0.1
_NO_MEMORY = re.compile("(?i)can(no|')t allocate memory|not enough memory|failed to map segment|start new thread")

STOPPED_BEFORE_TRAINING = "Stopped before training began. Run the cell again to start, or to go on from any checkpoint."
STOPPED_SAVING = "Stopped while saving, and the folder is as it was. Run the cell again to save."


class Error(Exception):
    """The base of every error that a user can cause."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the user's own lines and the message, which our source would bury."""
        frames = [each for each in traceback.walk_tb(self.__traceback__) if is_the_users(each[0].f_code.co_filename)]
        lines = [text.rstrip() for text in traceback.StackSummary.extract(frames).format()]
        return [*lines, f"gpt2nb.{type(self).__name__}: {self}"]


class WorkerError(Error):
    """A worker raised an exception or died. `rank` is None if the rank is not known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class OutOfMemory(WorkerError):
    """A worker ran out of memory, or the forecast says that it would."""


class CannotSplit(OutOfMemory):
    """A batch does not fit whole, and in parts it would learn something else. No leaner plan can help."""


class Interrupted(KeyboardInterrupt):
    """The user stopped some work. Like any interrupt, it keeps a notebook's later cells from running."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the message alone."""
        return [str(self)]


@contextmanager
def stoppable(message: str = "Stopped, and nothing was changed. Run the cell again to start over.") -> Iterator[None]:
    """Turn an interrupt into one plain line, which says what was kept and how to go on. It is a decorator too."""
    try:
        with _finishing_imports():
            yield
    except Interrupted:  # which work further in has described better
        raise
    except KeyboardInterrupt:
        raise Interrupted(message) from None


@contextmanager
def loading_in_memory() -> Iterator[None]:
    """Turn a failure to get memory into `OutOfMemory`, however it was reported. It is a decorator too."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, MemoryError) and not _NO_MEMORY.search(str(cause)):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise OutOfMemory(
            "Memory ran out while loading the model. Close other programs, raise any limit such as `ulimit -v`, "
            "pass quantize='int8', or choose a smaller model."
        ) from None


@contextmanager
def _finishing_imports() -> Iterator[None]:
    """Put an interrupt off while a module is being imported. Half an import of torch lasts until Python restarts.

    Python ignores an interrupt that lands in a finalizer, of which tensors have many. Such a one is sent again.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    imports_before = _imports_under_way(sys._getframe())
    timers: list[threading.Timer] = []
    usual_hook = sys.unraisablehook

    def interrupt_later() -> None:
        timers.append(threading.Timer(_SECONDS_TO_LOOK_AGAIN, _thread.interrupt_main))
        timers[-1].start()

    def on_ignored(ignored: "sys.UnraisableHookArgs") -> None:
        if ignored.exc_type is KeyboardInterrupt:
            interrupt_later()
        else:
            usual_hook(ignored)

    def interrupt(_: int, frame: FrameType | None) -> None:
        while timers:
            timers.pop().cancel()
        if _imports_under_way(frame) <= imports_before:
            raise KeyboardInterrupt
        interrupt_later()

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = on_ignored
    try:
        yield
    finally:
        if sys.unraisablehook is on_ignored:
            sys.unraisablehook = usual_hook
        if signal.getsignal(signal.SIGINT) is interrupt and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if timers:
            timers.pop().cancel()
            raise KeyboardInterrupt


def _imports_under_way(frame: FrameType | None) -> int:
    return sum(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))


class Notice(UserWarning):
    """Something was guessed, skipped or changed, and the work went on."""


def notice(text: str) -> None:
    """Warn, at the user's own line."""
    frame = sys._getframe()
    while frame.f_back and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    # With no registry, the same notice shows again when a cell is run again.
    warnings.warn_explicit(text, Notice, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


@lru_cache(maxsize=4096)
def is_the_users(filename: str) -> bool:
    """Return True for a cell or a file of the user's, and False for one of gpt2nb, Python or an installed package."""
    if filename.startswith((*_LIBRARY_FOLDERS, *_GENERATED_CODE)):
        return False
    return _PACKAGE_FOLDERS.isdisjoint(filename.split(os.sep))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, with a leading space, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""

"""Turning what became of a worker into an error that says why."""

import pickle
import signal
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import cloudpickle

from ..errors import Error, OutOfMemory, WorkerError
from .backends import Backend
from .mailbox import FOLDER_LOST

_SIGKILL = 9  # Windows has no signal.SIGKILL
_NATIVE_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL")
_WINDOWS_CODES = {
    0xC0000005: "crashed in native code (an access violation)",
    0xC000001D: "crashed on an instruction that this processor lacks",
    0xC00000FD: "crashed with a stack overflow",
    0xC0000135: "could not load a DLL. Install Microsoft's Visual C++ Redistributable",
    0xC000013A: "was ended with Ctrl+C",
    0xC0000374: "crashed in native code (a corrupted heap)",
    0xC0000409: "was aborted by native code",
    0xC0000017: "ran out of memory",
    0xC000012D: "ran out of memory, and the paging file is full",
}


class FolderLost(WorkerError):
    """The workers could no longer write to the temporary folder through which they talk to the caller."""


class Failure(NamedTuple):
    """An exception in a worker, as it travels to the caller. Failures sort by time."""

    time: float
    rank: int
    traceback: str
    pickled: bytes
    """The exception itself. Empty if it cannot be pickled."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        frames = error.__traceback__.tb_next if error.__traceback__ else None  # without our own frame
        return cls(time.time(), rank, "".join(traceback.format_exception(type(error), error, frames)), pickled)


def raised(backend: Backend, failure: Failure) -> Error:
    """Return the error for an exception in a worker, with that exception as its cause if it can be unpickled."""
    original = None
    with suppress(Exception):
        original = pickle.loads(failure.pickled)
    if isinstance(original, WorkerError):
        return type(original)(str(original), failure.rank)
    if isinstance(original, Error):  # our own errors already say what to do
        return original
    description = failure.traceback if original is None else repr(original)
    kind = OutOfMemory if backend.is_out_of_memory(description) else WorkerError
    error = kind(f"The worker of rank {failure.rank} failed.\n\n{failure.traceback.rstrip()}", failure.rank)
    error.__cause__ = original
    return error


def died(backend: Backend, rank: int | None, code: int, last_lines: Iterable[str]) -> WorkerError:
    """Return the error for a process that ended before it was done. `code` is negative for a signal."""
    who = "A worker" if rank is None else f"The worker of rank {rank}"
    if code == FOLDER_LOST:
        return FolderLost(f"{who} found the temporary folder full or gone. Free some disk, or set TMPDIR.", rank)
    message = f"{who} {_describe_exit(code)}."
    output = "\n".join(last_lines)
    if output:
        message += f"\n\nIts last output:\n{output}"
    kind = OutOfMemory if backend.is_out_of_memory(message) else WorkerError
    return kind(message, rank)


def _describe_exit(code: int) -> str:
    if code == -_SIGKILL:
        return (
            "was killed by the system (SIGKILL), most likely because the machine ran out of memory. "
            "Use a smaller batch or model, or fewer workers"
        )
    if code in _WINDOWS_CODES:
        return f"{_WINDOWS_CODES[code]} (0x{code:X})"
    if code >= 0:
        return f"ended with exit code {code} before it gave a result"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    cause = "a crash in native code" if name in _NATIVE_CRASHES else "another program"
    return f"was killed by {name}, most likely from {cause}"

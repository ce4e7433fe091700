"""Turning what became of a worker into an error that says why."""

import pickle
import signal
from collections.abc import Iterable
from contextlib import suppress

from ..errors import Error, OutOfMemory, WorkerError
from .backends import Backend
from .mailbox import FOLDER_LOST

_SIGKILL = 9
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


def raised(backend: Backend, rank: int, traceback: str, pickled: bytes | None) -> Error:
    """The error for an exception in a worker, with that exception as its cause if it survives the trip."""
    original = None
    with suppress(Exception):
        original = pickle.loads(pickled or b"")
    if isinstance(original, Error):  # ours already say what to do
        return type(original)(str(original), rank) if isinstance(original, WorkerError) else original
    kind = OutOfMemory if backend.is_out_of_memory(traceback if original is None else repr(original)) else WorkerError
    error = kind(f"The worker of rank {rank} failed.\n\n{traceback.rstrip()}", rank)
    error.__cause__ = original
    return error


def died(backend: Backend, rank: int | None, code: int, last_lines: Iterable[str]) -> WorkerError:
    """The error for a process that ended without a word. `code` is negative for a signal."""
    who = "A worker" if rank is None else f"The worker of rank {rank}"
    if code == FOLDER_LOST:
        return FolderLost(f"{who} found the temporary folder full or gone. Free some disk, or set TMPDIR.", rank)
    said = "\n".join(last_lines)
    message = f"{who} {_fate(code)}." + (f"\n\nIts last output:\n{said}" if said else "")
    return (OutOfMemory if backend.is_out_of_memory(message) else WorkerError)(message, rank)


def _fate(code: int) -> str:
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

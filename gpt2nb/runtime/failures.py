"""Turning what became of a worker into an error that says why."""

import pickle
import signal
from collections.abc import Iterable
from contextlib import suppress

from ..errors import Error, OutOfMemory, WorkerError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "RESOURCE_EXHAUSTED", "std::bad_alloc",
                  "MemoryError", "CUBLAS_STATUS_ALLOC_FAILED")  # fmt: skip
_SIGKILL = 9


def is_out_of_memory(text: str) -> bool:
    return any(sign in text for sign in _OUT_OF_MEMORY)


def raised(rank: int, traceback: str, pickled: bytes | None) -> Error:
    """The error for an exception in a worker, with that exception as its cause if it survives the trip."""
    original = None
    with suppress(Exception):
        original = pickle.loads(pickled or b"")
    if isinstance(original, Error):  # ours already say what to do
        return type(original)(str(original), rank) if isinstance(original, WorkerError) else original
    kind = OutOfMemory if is_out_of_memory(traceback if original is None else repr(original)) else WorkerError
    error = kind(f"The worker of rank {rank} failed.\n\n{traceback.rstrip()}", rank)
    error.__cause__ = original
    return error


def died(rank: int | None, code: int, last_lines: Iterable[str]) -> WorkerError:
    """The error for a process that ended without a word. `code` is negative for a signal."""
    who = "A worker" if rank is None else f"The worker of rank {rank}"
    said = "\n".join(last_lines)
    ending = f"\n\nIts last output:\n{said}" if said else ""
    if code == -_SIGKILL or "BrokenProcessPool" in said:
        how = "was killed by the system (SIGKILL)" if code < 0 else "was killed or crashed"
        return OutOfMemory(
            f"{who} {how}, most likely because the machine ran out of memory. "
            f"Use a smaller batch or model, or fewer workers.{ending}",
            rank,
        )
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        cause = "a crash in native code" if name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL") else "another program"
        message = f"{who} was killed by {name}, most likely from {cause}.{ending}"
    else:
        message = f"{who} ended with exit code {code} before it gave a result.{ending}"
    return (OutOfMemory if is_out_of_memory(said) else WorkerError)(message, rank)

"""Workers that start ahead of their work, since importing torch takes longer than a short run.

They start while a call still prepares its data. In a notebook, the next call's workers start as soon as one has ended.
"""

import atexit
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ..display import GiB, in_notebook
from .backends import Backend
from .processes import WorkerProcesses

_ROOM_TO_WAIT = 4 * GiB  # of free memory for each worker, with which it may wait between two calls
_spare: list[WorkerProcesses] = []  # one at most
_lock = threading.RLock()


def take(backend: Backend) -> WorkerProcesses:
    """Return the waiting processes if they suit `backend`, and else new ones."""
    with _lock:
        if _spare and _spare[0].suit(backend):
            return _spare.pop()
        discard()
    return WorkerProcesses(backend)


def seconds_ahead() -> float:
    """Return how long any waiting processes have had to start."""
    with _lock:
        return _spare[0].age if _spare else 0.0


def load_ahead(modules: Iterable[str]) -> None:
    """Have any waiting processes import these modules."""
    with _lock:
        for processes in _spare:
            processes.load(modules)


@atexit.register
def discard() -> None:
    with _lock:
        while _spare:
            _spare.pop().close()


@contextmanager
def workers_ahead(backend: Backend, modules: Iterable[str]) -> Iterator[None]:
    """Start the workers that this block will launch, and have them import `modules`."""
    if backend.inline or backend.compiles:  # a TPU's runtime is set up by its launch
        yield
        return
    started = _start(backend, modules)
    try:
        yield
    except BaseException:
        discard()
        raise
    if in_notebook() and backend.runtime.host.free >= _ROOM_TO_WAIT * backend.workers:
        _start(backend, started.imported if started else modules)
    else:
        discard()


def _start(backend: Backend, modules: Iterable[str]) -> WorkerProcesses | None:
    with _lock, suppress(OSError):  # which the launch itself will report
        _spare.append(take(backend))
        load_ahead(list(modules))
        return _spare[0]
    return None

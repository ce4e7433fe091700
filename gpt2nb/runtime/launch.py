"""Running a function on every worker: in fresh interpreters, never a fork, so the caller's past does not matter."""

import gc
import inspect
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch

from ..errors import Error, OutOfMemory, stoppable
from . import pickling, spares
from .backends import Backend
from .child import LaunchConfig
from .hardware.choice import choose_backend
from .placement import move
from .pool import WorkerPool
from .worker import Link, Worker

T = TypeVar("T")
_peak_lists: ContextVar[tuple[list[int], ...]] = ContextVar("peak_lists", default=())  # see `worker_peaks`
_refusal: ContextVar[str] = ContextVar("refusal", default="")  # see `refusing_workers`


@stoppable("Stopped, and the workers have ended without a result. Run the cell again to start over.")
def launch(fn: Callable[..., T], *args: Any, workers: int | None = None, device: str | None = None) -> list[T]:
    """Call `fn(worker, *args)` on every worker and return the results by rank, with tensors on the CPU.

    By default there is one worker for each device that `detect` finds. `workers=0` calls `fn` in this process, for
    debuggers. Each worker's random state differs, and follows from torch's random state in the caller.
    """
    if not callable(fn):
        raise Error(f"launch needs a function, not {type(fn).__name__}. Write launch(fn, x), not launch(fn(x)).")
    return run_on(choose_backend(device, workers), fn, args, seed=int(torch.randint(2**31, ())))


def run_on(
    backend: Backend,
    fn: Callable[..., T],
    args: Sequence[object],
    *,
    seed: int = 0,
    on_message: Callable[[Any], None] = lambda message: None,
    on_idle: Callable[[], None] = lambda: None,
    stop: threading.Event | None = None,
) -> list[T]:
    """Call `fn(worker, *args)` on the workers of `backend`, and return the results by rank.

    `on_message` gets what workers send, on this thread, and `on_idle` is called between messages. Setting `stop` asks
    the workers to finish early.
    """
    stoppable = stop is not None
    stop = stop or threading.Event()
    if backend.inline:
        return _run_here(backend, fn, args, Link(on_message, stop.is_set))
    if _refusal.get():
        raise Error(_refusal.get())
    backend.check_device_is_free()
    with ExitStack() as stack:
        try:
            processes = stack.enter_context(closing(spares.take(backend)))
            folder = processes.folder
            classes = pickling.dump(_named_for_errors(fn, args), folder / "work")
        except OSError as error:
            raise Error(f"Could not write the workers' arguments: {error}. Free some disk, or set TMPDIR.") from error
        config = LaunchConfig(backend, folder, seed, stoppable, reports_peak=bool(_peak_lists.get()))
        pool = WorkerPool(processes, config, on_message)
        pool.run(stop, on_idle)
        _note_peaks(pool.peaks)
        results = []
        for rank in range(backend.workers):
            (result,), _ = pickling.load(folder / f"result-{rank}", classes)
            results.append(result)
        return results


def starting_early(backend: Backend, *modules: str) -> AbstractContextManager[None]:
    """Return a context that starts the workers of its first launch at once. They import `modules` while they wait."""
    return nullcontext() if _refusal.get() else spares.workers_ahead(backend, modules)


@contextmanager
def worker_peaks(peaks: list[int]) -> Iterator[None]:
    """Collect in `peaks`, by rank, the most bytes that any worker started within this block has taken."""
    token = _peak_lists.set((*_peak_lists.get(), peaks))
    try:
        yield
    finally:
        _peak_lists.reset(token)


@contextmanager
def refusing_workers(reason: str) -> Iterator[None]:
    """Raise an `Error` with this message if code in this block tries to start workers."""
    token = _refusal.set(reason)
    try:
        yield
    finally:
        _refusal.reset(token)


def _note_peaks(by_rank: dict[int, int]) -> None:
    for peaks in _peak_lists.get():
        peaks += [0] * (len(by_rank) - len(peaks))
        for rank, peak in by_rank.items():
            peaks[rank] = max(peaks[rank], peak)


def on_rank_zero(backend: Backend, fn: Callable[[], T]) -> T:
    """Call `fn` once. Where every rank runs the user's script, rank 0 calls it and all get its result or error."""
    if not backend.joined:
        return fn()

    def attempt(worker: Worker) -> T | Error | None:
        try:
            return fn() if worker.rank == 0 else None
        except Error as error:
            return error

    outcome = run_on(backend, attempt, ())[0]
    if isinstance(outcome, Error):
        raise outcome
    return cast(T, outcome)


def _run_here(backend: Backend, fn: Callable[..., T], args: Sequence[object], link: Link) -> list[T]:
    """Call `fn` with this process as the worker, under `workers=0` or torchrun."""
    results: list[T] = []

    def work(worker: Worker) -> None:
        worker.link = link
        worker.in_caller = True
        result = fn(worker, *args)
        if backend.joined:
            results.extend(worker.gather(result))
        else:
            results.append(move(result, torch.device("cpu")))

    if not backend.joined:
        os.environ.update(backend.environments(os.environ)[0])
    try:
        backend.run(0, None, work)
    except (RuntimeError, ValueError, MemoryError) as error:  # XLA's compiler raises ValueError
        if not backend.is_out_of_memory(repr(error)):
            raise
        # Only the text goes on: the exception's frames would keep every tensor of the failed step alive.
        text = "".join(traceback.format_exception(error))
    else:
        return results
    gc.collect()
    raise OutOfMemory(f"Memory ran out.\n\n{text.rstrip()}", 0)


def _named_for_errors(fn: Callable[..., object], args: Sequence[object]) -> dict[str, object]:
    """Return the function and its arguments, each under the name by which an error should call it."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())[1:]  # the first is the worker
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    named: dict[str, object] = {f"The function {getattr(fn, '__name__', type(fn).__name__)}": fn}
    for index, argument in enumerate(args):
        name = names[index] if index < len(names) else f"number {index + 1}"
        named[f"The argument {name}"] = argument
    return named

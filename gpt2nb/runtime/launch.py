"""Running a function on every worker: in fresh interpreters, never a fork, so the caller's past does not matter."""

import gc
import inspect
import os
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..errors import Error, OutOfMemory
from . import failures, pickling
from .child import Orders
from .crew import Crew
from .placement import move
from .target import Target, choose_target
from .worker import Worker

T = TypeVar("T")


def launch(fn: Callable[..., T], *args: Any, workers: int | None = None, device: str | None = None) -> list[T]:
    """Call `fn(worker, *args)` on every worker and return the results by rank, with tensors on the CPU.

    By default there is one worker for each device that `detect` finds. `workers=0` calls `fn` in this process, for
    debuggers. Each worker's random state differs, and follows from `torch.manual_seed` in the caller.
    """
    if not callable(fn):
        raise Error(f"launch needs a function, not {type(fn).__name__}. Write launch(fn, x), not launch(fn(x)).")
    return run_on(choose_target(device, workers), fn, args, seed=int(torch.randint(2**31, ())))


def run_on(
    target: Target,
    fn: Callable[..., T],
    args: Sequence[Any],
    *,
    seed: int = 0,
    on_message: Callable[[Any], None] = lambda message: None,
    on_idle: Callable[[], None] = lambda: None,
    stop: threading.Event | None = None,
) -> list[T]:
    """`on_message` gets what workers send, on this thread. Setting `stop` asks them to finish early."""
    stop = stop or threading.Event()
    if target.inline:
        return _run_here(target, fn, args, _DirectLink(on_message, stop.is_set))
    with tempfile.TemporaryDirectory(prefix="gpt2nb-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            classes = pickling.dump(_labelled(fn, args), folder / "work")
        except OSError as error:
            raise Error(f"Could not write the workers' arguments: {error}. Free some disk, or set TMPDIR.") from error
        Crew(Orders(target, folder, os.getpid(), seed), on_message).run(stop, on_idle)
        return [pickling.load(folder / f"result-{rank}", classes)[0][0] for rank in range(target.workers)]


def on_rank_zero(target: Target, fn: Callable[[], T]) -> T:
    """Call `fn` once. Where every rank runs the user's script, rank 0 calls it and all get its result or error."""
    if not target.joined:
        return fn()

    def attempt(worker: Worker) -> Any:
        try:
            return fn() if worker.rank == 0 else None
        except Error as error:
            return error

    outcome = run_on(target, attempt, ())[0]
    if isinstance(outcome, Error):
        raise outcome
    return outcome


@dataclass
class _DirectLink:
    send: Callable[[Any], None]
    stop_requested: Callable[[], bool]


def _run_here(target: Target, fn: Callable[..., T], args: Sequence[Any], link: Any) -> list[T]:
    results: list[T] = []

    def work(worker: Worker) -> None:
        worker.link, worker.in_caller = link, True
        result = fn(worker, *args)
        results.extend(worker.gather(result) if target.joined else [move(result, torch.device("cpu"))])

    if not target.joined:
        os.environ.update(target.module.environment(target, os.environ))
    try:
        target.module.run(target, 0, None, work)
    except (RuntimeError, MemoryError) as error:
        if not failures.is_out_of_memory(repr(error)):
            raise
        # Only the text goes on: the exception's frames would keep every tensor of the failed step alive.
        text = "".join(traceback.format_exception(error))
    else:
        return results
    gc.collect()
    raise OutOfMemory(f"Memory ran out.\n\n{text.rstrip()}", 0)


def _labelled(fn: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    """The function and its arguments, under the names that an error should use."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())[1:]
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"number {index + 1}" for index in range(len(names), len(args))]
    label = f"The function {getattr(fn, '__name__', type(fn).__name__)}"
    return {label: fn, **{f"The argument {name}": value for name, value in zip(names, args)}}

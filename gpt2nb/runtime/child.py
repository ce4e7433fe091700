"""The inside of a worker process."""

import atexit
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cloudpickle
import torch

from . import pickling
from .backends import Backend
from .mailbox import FOLDER_LOST, Outbox
from .worker import Link, Worker


@dataclass(frozen=True)
class Orders:
    backend: Backend
    folder: Path
    seed: int
    stoppable: bool
    """Whether the work is a training run, which heeds a request to stop. SIGTERM is then one."""
    reports_peak: bool
    """Whether each worker says at the end how much memory it took."""


def main(folder: str, index: str) -> None:
    orders: Orders = pickle.loads(Path(folder, "orders").read_bytes())
    finished = threading.Event()
    atexit.register(_leave_if, finished)
    if orders.stoppable:
        signal.signal(signal.SIGTERM, lambda *_: (orders.folder / "stop").touch())
    # Tiny probabilities make denormal gradients, which x86 multiplies slowly. Threads inherit this, so it comes first.
    torch.set_flush_denormal(True)
    orders.backend.run(int(index), orders.folder, partial(_work, orders))
    finished.set()


def _leave_if(finished: threading.Event) -> None:
    """Taking the interpreter apart costs half a second, and gloo's threads sometimes abort the process meanwhile."""
    if finished.is_set():
        os._exit(0)


def _work(orders: Orders, worker: Worker) -> None:
    outbox = Outbox(orders.folder / f"messages-{worker.rank}")
    # With no way to reach the caller, all that is left to do is to save and stop.
    worker.link = Link(partial(outbox.put, "message"), lambda: outbox.broken or (orders.folder / "stop").exists())
    warnings.showwarning = partial(_forward_warning, outbox)
    try:
        with nullcontext() if orders.stoppable else orders.backend.running_user_code(orders.folder):
            (function, *arguments), classes = pickling.load(orders.folder / "work")
            worker.seed(orders.seed + worker.rank)
            result = function(worker, *arguments)
        if orders.reports_peak:
            outbox.put("peak", worker.peak_memory())
        worker.sync()
        with outbox.writing():
            pickling.dump({"The result": result}, orders.folder / f"result-{worker.rank}", classes)
        worker.barrier()  # a rank that left early would look to the others like a broken connection
    except BaseException as error:
        outbox.put("error", _failure(error))
        if not outbox.broken:
            threading.Event().wait()  # the caller ends all ranks; leaving now would only make the others fail too
    outbox.put("done", None)
    if outbox.broken:
        os._exit(FOLDER_LOST)


def _failure(error: BaseException) -> tuple[float, str, bytes | None]:
    pickled = None
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return time.time(), "".join(traceback.format_exception(type(error), error, frames)), pickled


def _forward_warning(outbox: Outbox, message: object, category: type, filename: str, lineno: int, *_: object) -> None:
    # The nearest class that the caller can name without importing anything, torch_xla above all.
    safe = next(each for each in category.__mro__ if each.__module__ in ("builtins", "gpt2nb.errors"))
    outbox.put("warning", (str(message), safe, filename, lineno))

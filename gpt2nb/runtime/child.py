"""The inside of a worker process: load the function and its arguments, call it, and report to the caller."""

import atexit
import importlib
import os
import pickle
import signal
import sys
import threading
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from . import pickling
from .backends import Backend
from .failures import Failure
from .mailbox import FOLDER_LOST, Outbox
from .worker import Link, Worker

SECONDS_TO_WAIT = 900
"""How long a process that was started ahead of its work waits for that."""


@dataclass(frozen=True)
class LaunchConfig:
    """What every process of one launch is told."""

    backend: Backend
    folder: Path
    """The temporary folder through which the workers and the caller talk."""
    seed: int
    stoppable: bool
    """Whether the work is a training run, which saves and stops when asked. SIGTERM then counts as asking."""
    reports_peak: bool
    """Whether each worker says at the end how much memory it took."""

    @property
    def stop_file(self) -> Path:
        """Return the file whose existence asks the workers to stop."""
        return self.folder / "stop"


def main(folder: str, index: str) -> None:
    """Run the workers of process number `index`. This is that process's main function."""
    # Tiny probabilities make denormal gradients, which x86 multiplies slowly. Threads inherit this, so it comes first.
    torch.set_flush_denormal(True)
    _wait_for_work()
    config: LaunchConfig = pickle.loads(Path(folder, "config").read_bytes())
    finished = threading.Event()
    atexit.register(_exit_quickly_if, finished)
    if config.stoppable:
        signal.signal(signal.SIGTERM, lambda *_: config.stop_file.touch())
    config.backend.run(int(index), config.folder, partial(_work, config))
    finished.set()


def _wait_for_work() -> None:
    """Import each module that the caller names on a line, until an empty line says that the work is there."""
    unwanted = threading.Timer(SECONDS_TO_WAIT, os._exit, [0])
    unwanted.daemon = True
    unwanted.start()
    for line in sys.stdin:
        if not line.strip():
            unwanted.cancel()
            return
        with suppress(Exception):  # the work itself will report what it cannot import
            importlib.import_module(line.strip())
    os._exit(0)


def _exit_quickly_if(finished: threading.Event) -> None:
    """Skip Python's shutdown, which takes half a second, and during which gloo's threads can abort the process."""
    if finished.is_set():
        os._exit(0)


def _work(config: LaunchConfig, worker: Worker) -> None:
    """Call the launched function on one worker, and send back its result or its exception."""
    outbox = Outbox(config.folder / f"messages-{worker.rank}")
    # With no way to reach the caller, all that is left to do is to save and stop.
    worker.link = Link(partial(outbox.put, "message"), lambda: outbox.broken or config.stop_file.exists())
    warnings.showwarning = partial(_forward_warning, outbox)
    try:
        with nullcontext() if config.stoppable else config.backend.running_user_code(config.folder):
            (function, *arguments), classes = pickling.load(config.folder / "work", file_stays=True)
            worker.seed(config.seed + worker.rank)
            result = function(worker, *arguments)
        if config.reports_peak:
            outbox.put("peak", worker.peak_memory())
        worker.sync()
        with outbox.writing():
            pickling.dump({"The result": result}, config.folder / f"result-{worker.rank}", classes)
        worker.barrier()  # a rank that left early would look to the others like a broken connection
    except BaseException as error:
        outbox.put("error", Failure.of(error, worker.rank))
        if not outbox.broken:
            threading.Event().wait()  # the caller ends all ranks; leaving now would only make the others fail too
    outbox.put("done", None)
    if outbox.broken:
        os._exit(FOLDER_LOST)


def _forward_warning(outbox: Outbox, message: object, category: type, filename: str, lineno: int, *_: object) -> None:
    """Send a warning to the caller, as the nearest class that it can name without importing torch_xla or the like."""
    known = next(each for each in category.__mro__ if each.__module__ in ("builtins", "gpt2nb.errors"))
    outbox.put("warning", (str(message), known, filename, lineno))

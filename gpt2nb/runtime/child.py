"""The inside of a worker process."""

import atexit
import os
import pickle
import shutil
import threading
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import psutil

from .mailbox import Outbox
from .target import Target

if TYPE_CHECKING:
    from .worker import Worker


@dataclass(frozen=True)
class Orders:
    target: Target
    folder: Path
    caller: int
    """The id of the process that waits for the results."""
    seed: int


class _FileLink:
    def __init__(self, outbox: Outbox, folder: Path) -> None:
        self._outbox, self._stop = outbox, folder / "stop"

    def send(self, message: Any) -> None:
        self._outbox.put("message", message)

    def stop_requested(self) -> bool:
        return self._stop.exists()


def main(folder: str, index: str) -> None:
    orders: Orders = pickle.loads(Path(folder, "orders").read_bytes())
    finished = threading.Event()
    atexit.register(_leave_if, finished)  # the first to be registered runs last
    threading.Thread(target=_end_with_caller, args=(orders,), daemon=True).start()
    import torch

    # Tiny probabilities make denormal gradients, which x86 multiplies slowly. Threads inherit this, so it comes first.
    torch.set_flush_denormal(True)
    orders.target.module.run(orders.target, int(index), orders.folder, partial(_work, orders))
    finished.set()


def _leave_if(finished: threading.Event) -> None:
    """Taking the interpreter apart costs half a second, and gloo's threads sometimes abort the process meanwhile."""
    if finished.is_set():
        os._exit(0)


def _work(orders: Orders, worker: "Worker") -> None:
    from . import pickling

    outbox = Outbox(orders.folder / f"messages-{worker.rank}")
    worker.link = _FileLink(outbox, orders.folder)
    warnings.showwarning = partial(_forward_warning, outbox)
    try:
        (function, *arguments), classes = pickling.load(orders.folder / "work")
        worker.seed(orders.seed + worker.rank)
        result = function(worker, *arguments)
        worker.sync()
        pickling.dump({"The result": result}, orders.folder / f"result-{worker.rank}", classes)
        worker.barrier()  # a rank that left early would look to the others like a broken connection
    except BaseException as error:
        original = None
        with suppress(Exception):
            original = cloudpickle.dumps(error)
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        text = "".join(traceback.format_exception(type(error), error, frames))
        outbox.put("error", (time.time(), text, original))
        threading.Event().wait()  # the caller ends all ranks; leaving now would only make the others fail too
    outbox.put("done", None)


def _forward_warning(outbox: Outbox, message: Any, category: type, filename: str, lineno: int, *_: Any) -> None:
    # The nearest class that the caller can name without importing anything, torch_xla above all.
    safe = next(each for each in category.__mro__ if each.__module__ in ("builtins", "gpt2nb.errors"))
    outbox.put("warning", (str(message), safe, filename, lineno))


def _end_with_caller(orders: Orders) -> None:
    """A killed kernel cannot clean up, so its workers watch it."""
    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(orders.caller)
        while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    shutil.rmtree(orders.folder, ignore_errors=True)
    os._exit(1)

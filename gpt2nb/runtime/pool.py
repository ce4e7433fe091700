"""The worker processes of one launch, seen from the caller."""

import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from . import child, failures, watchdog
from .backends import Backend
from .child import Orders
from .mailbox import Echo, Inbox

_POLL_SECONDS = 0.01
_SECONDS_TO_EXIT = 10


class WorkerPool:
    def __init__(self, orders: Orders, on_message: Callable[[Any], None]) -> None:
        self._orders, self._on_message = orders, on_message
        self._processes: list[subprocess.Popen[bytes]] = []
        self._watchdogs: list[subprocess.Popen[bytes]] = []
        self._echoes: list[tuple[Echo, Echo]] = []
        self._inboxes = [Inbox(orders.folder / f"messages-{rank}") for rank in range(orders.backend.workers)]
        self._done: set[int] = set()
        self._errors: list[tuple[float, int, str, bytes | None]] = []
        self._warned: set[object] = set()
        self.peaks: dict[int, int] = {}

    def run(self, stop: threading.Event, on_idle: Callable[[], None]) -> None:
        """Start the processes and relay what they say until all are done. However this ends, none is left."""
        try:
            self._start()
            while len(self._done) < len(self._inboxes):
                time.sleep(_POLL_SECONDS)
                if stop.is_set():
                    with suppress(OSError):
                        (self._orders.folder / "stop").touch()
                self._check()
                on_idle()
            deadline = time.monotonic() + _SECONDS_TO_EXIT
            while any(process.poll() is None for process in self._processes) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            self._kill()
            self._echo(flush=True)

    def _start(self) -> None:
        backend, folder = self._orders.backend, self._orders.folder
        (folder / "orders").write_bytes(pickle.dumps(self._orders))
        for index, environment in enumerate(backend.environments(os.environ)):
            out, err = folder / f"stdout-{index}", folder / f"stderr-{index}"
            self._echoes.append((Echo(out), Echo(err, backend.noise)))
            with out.open("ab") as stdout, err.open("ab") as stderr:
                options = {"stdout": stdout, "stderr": stderr, "env": _for_a_worker(environment, backend)}
                self._processes.append(start_python(child.main, folder, index, **options))
        ids = [process.pid for process in self._processes]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._watchdogs.append(start_python(watchdog.main, folder, os.getpid(), *ids, **quiet))

    def _check(self) -> None:
        codes = [process.poll() for process in self._processes]  # first, so that their last words get read
        self._read()
        if self._errors:
            time.sleep(0.2)  # the error may be only the echo of another rank's death
            codes = [process.poll() for process in self._processes]
            self._read()
        one_each = len(self._processes) == len(self._inboxes)
        for index, code in enumerate(codes):
            finished = index in self._done if one_each else len(self._done) == len(self._inboxes)
            if code is not None and not finished:
                self._echo(flush=True)
                rank, last_lines = index if one_each else None, self._echoes[index][1].last_lines
                raise failures.died(self._orders.backend, rank, code, last_lines)
        if self._errors:
            raise failures.raised(self._orders.backend, *min(self._errors)[1:])

    def _read(self) -> None:
        self._echo()
        for rank, inbox in enumerate(self._inboxes):
            for kind, body in inbox.take():
                if kind == "message":
                    self._on_message(body)
                elif kind == "error":
                    self._errors.append((body[0], rank, body[1], body[2]))
                elif kind == "peak":
                    self.peaks[rank] = body
                elif kind == "done":
                    self._done.add(rank)
                elif body not in self._warned:  # every rank gives the same warnings
                    self._warned.add(body)
                    warnings.warn_explicit(*body)

    def _echo(self, flush: bool = False) -> None:
        for out, err in self._echoes:
            out.relay(sys.stdout, flush)
            err.relay(sys.stderr, flush)

    def _kill(self) -> None:
        killed: list[psutil.Process] = []
        for process in self._processes:
            if process.poll() is None:
                with suppress(psutil.Error):
                    killed += watchdog.kill_tree(psutil.Process(process.pid))
            if sys.platform != "win32":  # also reaches those whose parent has died
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self._watchdogs:
            process.kill()
        for process in (*self._processes, *self._watchdogs):
            process.wait()
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while (
            any(map(watchdog.is_alive, killed)) and time.monotonic() < deadline
        ):  # they hold the device until they are gone
            time.sleep(_POLL_SECONDS)


def start_python(function: Callable[..., None], *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Start a new interpreter with the caller's modules. The standard library comes before the user's own files."""
    standard = sysconfig.get_path("stdlib")
    search_path = sorted((str(entry) or os.curdir for entry in sys.path), key=lambda entry: entry != standard)
    # In a group of its own, it does not get the kernel's interrupt: the caller decides what that means.
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    # Started with -c, a worker has no main module to import again, so a script needs no main guard.
    code = (
        "import sys; sys.path[:] = sys.argv.pop().splitlines(); "
        f"from {function.__module__} import {function.__name__} as main; main(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, *map(str, arguments), "\n".join(search_path)]
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, **options)


def _for_a_worker(environment: dict[str, str], backend: Backend) -> dict[str, str]:
    """These are variables and not flags, so that they also reach the processes that a back end starts."""
    result = environment | {"PYTHONIOENCODING": "utf-8:replace", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    result.setdefault("OMP_NUM_THREADS", str(max(1, backend.runtime.host.cores // backend.workers)))
    if "OMP_WAIT_POLICY" not in result:
        # An idle thread spins 30 times longer by default, which more than doubles the time on shared cores.
        result.setdefault("GOMP_SPINCOUNT", "10000")
    if "inline" in result.get("MPLBACKEND", ""):  # the kernel's, which needs a kernel
        result["MPLBACKEND"] = "agg"
    return result

"""The worker processes of one launch, seen from the caller."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from . import failures
from .child import Orders
from .mailbox import Echo, Inbox

# Started with -c, a worker has no main module to import again, so a script needs no main guard.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from gpt2nb.runtime.child import main; main(*sys.argv[1:])"
)
_POLL_SECONDS = 0.01
_SECONDS_TO_EXIT = 10


class Crew:
    def __init__(self, orders: Orders, on_message: Callable[[Any], None]) -> None:
        self._orders, self._on_message = orders, on_message
        self._processes: list[subprocess.Popen[bytes]] = []
        self._echoes: list[tuple[Echo, Echo]] = []
        self._inboxes = [Inbox(orders.folder / f"messages-{rank}") for rank in range(orders.target.workers)]
        self._done: set[int] = set()
        self._errors: list[tuple[float, int, str, bytes | None]] = []
        self._warned: set[tuple[Any, ...]] = set()

    def run(self, stop: threading.Event, on_idle: Callable[[], None]) -> None:
        """Start the processes and relay what they say until all are done. However this ends, none is left."""
        try:
            self._start()
            while len(self._done) < len(self._inboxes):
                time.sleep(_POLL_SECONDS)
                if stop.is_set():
                    (self._orders.folder / "stop").touch()
                self._check()
                on_idle()
            deadline = time.monotonic() + _SECONDS_TO_EXIT
            while any(process.poll() is None for process in self._processes) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            self._kill()
            self._echo(finally_=True)

    def _start(self) -> None:
        target, folder = self._orders.target, self._orders.folder
        (folder / "orders").write_bytes(pickle.dumps(self._orders))
        count = target.module.processes(target)
        environment = target.module.environment(target, os.environ) | {"PYTHONIOENCODING": "utf-8:replace"}
        environment.setdefault("OMP_NUM_THREADS", str(max(1, target.runtime.host.cores // target.workers)))
        # An idle thread spins 30 times longer by default, which more than doubles the time on shared cores.
        if "OMP_WAIT_POLICY" not in environment:
            environment.setdefault("GOMP_SPINCOUNT", "10000")
        if "inline" in environment.get("MPLBACKEND", ""):  # the kernel's, which needs a kernel
            environment["MPLBACKEND"] = "agg"
        # In a group of their own, workers do not get the kernel's interrupt: the caller decides what it means.
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        search_path = json.dumps([str(entry) for entry in sys.path])
        for index in range(count):
            out, err = folder / f"stdout-{index}", folder / f"stderr-{index}"
            self._echoes.append((Echo(out), Echo(err)))
            command = [sys.executable, "-u", "-X", "faulthandler", "-c", _START, str(folder), str(index), search_path]
            with out.open("ab") as stdout, err.open("ab") as stderr:
                self._processes.append(
                    subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environment, **apart
                    )
                )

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
                self._echo(finally_=True)
                raise failures.died(index if one_each else None, code, self._echoes[index][1].last_lines)
        if self._errors:
            raise failures.raised(*min(self._errors)[1:])

    def _read(self) -> None:
        self._echo()
        for rank, inbox in enumerate(self._inboxes):
            for kind, body in inbox.take():
                if kind == "message":
                    self._on_message(body)
                elif kind == "error":
                    self._errors.append((body[0], rank, body[1], body[2]))
                elif kind == "done":
                    self._done.add(rank)
                elif body not in self._warned:  # every rank gives the same warnings
                    self._warned.add(body)
                    warnings.warn_explicit(*body)

    def _echo(self, finally_: bool = False) -> None:
        for out, err in self._echoes:
            out.relay(sys.stdout, finally_)
            err.relay(sys.stderr, finally_)

    def _kill(self) -> None:
        descendants: list[psutil.Process] = []
        for process in self._processes:
            if process.poll() is None:
                with suppress(psutil.Error):
                    descendants += psutil.Process(process.pid).children(recursive=True)
            if sys.platform != "win32":  # also reaches those whose parent has died
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        for process in self._processes:
            process.wait()
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while any(map(_alive, descendants)) and time.monotonic() < deadline:  # they hold the device until they are gone
            time.sleep(_POLL_SECONDS)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False

"""The worker processes of one launch, seen from the caller: start them, relay what they say, and end them."""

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
from .mailbox import Echo, Inbox

_POLL_SECONDS = 0.01
_SECONDS_TO_EXIT = 10
_SECONDS_TO_NOTICE_A_DEATH = 0.2


class WorkerPool:
    """Runs one launch. There is a process for each worker, or one process that starts all the workers itself."""

    def __init__(self, config: child.LaunchConfig, on_message: Callable[[Any], None]) -> None:
        self.peaks: dict[int, int] = {}  # bytes by rank, if the config asks for them
        self._config = config
        self._on_message = on_message
        self._processes: list[subprocess.Popen[bytes]] = []
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._echoes: list[tuple[Echo, Echo]] = []  # of each process's stdout and stderr
        self._inboxes = [Inbox(config.folder / f"messages-{rank}") for rank in range(config.backend.workers)]
        self._done: set[int] = set()
        self._failures: list[failures.Failure] = []
        self._warned: set[object] = set()

    def run(self, stop: threading.Event, on_idle: Callable[[], None]) -> None:
        """Start the processes and relay what they say until all are done. However this ends, none is left."""
        try:
            self._start()
            while not self._all_done():
                time.sleep(_POLL_SECONDS)
                if stop.is_set():
                    with suppress(OSError):
                        self._config.stop_file.touch()
                self._check()
                on_idle()
            _wait_while(lambda: any(process.poll() is None for process in self._processes))
        finally:
            self._kill()
            self._echo(flush=True)

    def _all_done(self) -> bool:
        return len(self._done) == len(self._inboxes)

    def _start(self) -> None:
        backend = self._config.backend
        folder = self._config.folder
        (folder / "config").write_bytes(pickle.dumps(self._config))
        for index, environment in enumerate(backend.environments(os.environ)):
            out = folder / f"stdout-{index}"
            err = folder / f"stderr-{index}"
            self._echoes.append((Echo(out), Echo(err, backend.noise)))
            with out.open("ab") as stdout, err.open("ab") as stderr:
                options = {"stdout": stdout, "stderr": stderr, "env": _worker_environment(environment, backend)}
                self._processes.append(start_python(child.main, folder, index, **options))
        ids = [process.pid for process in self._processes]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._watchdog = start_python(watchdog.main, folder, os.getpid(), *ids, **quiet)

    def _check(self) -> None:
        """Relay what is new, and raise an error if a worker has died or failed."""
        codes = self._poll()
        if self._failures:  # an exception may be only the result of another rank's death
            time.sleep(_SECONDS_TO_NOTICE_A_DEATH)
            codes = self._poll()
        for index, code in enumerate(codes):
            rank = index if len(self._processes) == len(self._inboxes) else None
            finished = self._all_done() or rank in self._done
            if code is not None and not finished:
                self._echo(flush=True)
                _, stderr = self._echoes[index]
                raise failures.died(self._config.backend, rank, code, stderr.last_lines)
        if self._failures:
            raise failures.raised(self._config.backend, min(self._failures))  # the earliest

    def _poll(self) -> list[int | None]:
        """Relay new output and messages. Return each process's exit code, or None while it runs."""
        codes = [process.poll() for process in self._processes]  # first, so that their last words get read
        self._echo()
        for rank, inbox in enumerate(self._inboxes):
            for kind, body in inbox.take():
                self._receive(rank, kind, body)
        return codes

    def _receive(self, rank: int, kind: str, body: Any) -> None:
        if kind == "message":
            self._on_message(body)
        elif kind == "error":
            self._failures.append(body)
        elif kind == "peak":
            self.peaks[rank] = body
        elif kind == "done":
            self._done.add(rank)
        elif kind == "warning" and body not in self._warned:  # every rank gives the same warnings
            self._warned.add(body)
            warnings.warn_explicit(*body)

    def _echo(self, flush: bool = False) -> None:
        for out, err in self._echoes:
            out.relay(sys.stdout, flush)
            err.relay(sys.stderr, flush)

    def _kill(self) -> None:
        """Kill the processes and their descendants, and wait, since they hold the device until they are gone."""
        killed: list[psutil.Process] = []
        for process in self._processes:
            if process.poll() is None:
                with suppress(psutil.Error):
                    killed += watchdog.kill_tree(psutil.Process(process.pid))
            if sys.platform != "win32":  # the process group also has descendants whose parent has died
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
        for process in self._processes:
            process.wait()
        _wait_while(lambda: any(map(watchdog.is_alive, killed)))


def start_python(function: Callable[..., None], *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Call `function` in a new interpreter, with the arguments as strings. `options` go to `subprocess.Popen`."""
    # It finds the caller's modules, but the standard library comes first, in case the user has a json.py.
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


def _worker_environment(environment: dict[str, str], backend: Backend) -> dict[str, str]:
    """Add what every worker needs. Unlike flags, variables also reach the processes that a back end starts."""
    result = environment | {"PYTHONIOENCODING": "utf-8:replace", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    result.setdefault("OMP_NUM_THREADS", str(max(1, backend.runtime.host.cores // backend.workers)))
    if "OMP_WAIT_POLICY" not in result:
        # An idle thread spins 30 times longer by default, which more than doubles the time on shared cores.
        result.setdefault("GOMP_SPINCOUNT", "10000")
    if "inline" in result.get("MPLBACKEND", ""):  # the notebook's back end for matplotlib needs a kernel
        result["MPLBACKEND"] = "agg"
    return result


def _wait_while(running: Callable[[], bool]) -> None:
    """Wait for processes to end, but not for ever."""
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while running() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)

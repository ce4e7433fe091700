"""A launch's processes, from their start to their end. They may start before their work is known."""

import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from . import child, watchdog
from .backends import Backend

Surroundings = tuple[list[dict[str, str]], str, list[str]]

POLL_SECONDS = 0.01
_SECONDS_TO_EXIT = 10
_SECONDS_TO_BE_TAKEN = child.SECONDS_TO_WAIT - 60


class WorkerProcesses:
    """New interpreters that import torch and wait, with the temporary folder through which they talk. Use them once."""

    def __init__(self, backend: Backend) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="gpt2nb-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self.running: list[subprocess.Popen[bytes]] = []
        self.imported: set[str] = set()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._began = time.monotonic()
        self._surroundings = _surroundings(backend)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        for index, environment in enumerate(self._surroundings[0]):
            with self.output(index, "stdout").open("ab") as stdout, self.output(index, "stderr").open("ab") as stderr:
                options = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr, "env": environment}
                self.running.append(start_python(child.main, self.folder, index, bufsize=0, **options))
        ids = [process.pid for process in self.running]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._watchdog = start_python(watchdog.main, self.folder, os.getpid(), *ids, **quiet)

    def output(self, index: int, stream: str) -> Path:
        return self.folder / f"{stream}-{index}"

    @property
    def age(self) -> float:
        """The seconds since they were started."""
        return time.monotonic() - self._began

    def suit(self, backend: Backend) -> bool:
        """Return True if they still wait, and are what would be started for `backend` now."""
        are_waiting = self.age < _SECONDS_TO_BE_TAKEN and all(each.poll() is None for each in self.running)
        return are_waiting and self.folder.is_dir() and _alike(self._surroundings, _surroundings(backend))

    def load(self, modules: Iterable[str]) -> None:
        """Have them import these modules while they wait."""
        for name in modules:
            self.imported.add(name)
            self._send(name)

    def begin(self) -> None:
        """Tell them that their folder holds the work."""
        self._send("")
        self._close_pipes()

    def _send(self, line: str) -> None:
        for process in self.running:
            assert process.stdin
            with suppress(OSError):  # whoever watches them reports a death
                process.stdin.write(f"{line}\n".encode())

    def _close_pipes(self) -> None:
        for pipe in filter(None, (process.stdin for process in self.running)):
            pipe.close()

    def close(self) -> None:
        """End them, and delete their folder."""
        self.kill()
        self._temporary.cleanup()

    def kill(self) -> None:
        """Kill the processes and their descendants, and wait, since they hold the device until they are gone."""
        self._close_pipes()
        killed: list[psutil.Process] = []
        for process in self.running:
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
        for process in self.running:
            process.wait()
        self.running = []  # whose ids may now be given to others
        wait_while(lambda: any(map(watchdog.is_alive, killed)))


def _surroundings(backend: Backend) -> Surroundings:
    """Return what a new process would inherit: its variables, the working folder and the search path for modules."""
    environments = [_worker_environment(each, backend) for each in backend.environments(os.environ)]
    return environments, os.getcwd(), list(map(str, sys.path))


def _alike(first: Surroundings, second: Surroundings) -> bool:
    """Compare them without the one variable that torch sets by itself, when the planner traces a step."""
    variables = [[each | {"TORCHINDUCTOR_CACHE_DIR": ""} for each in side[0]] for side in (first, second)]
    return variables[0] == variables[1] and first[1:] == second[1:]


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


def wait_while(running: Callable[[], bool]) -> None:
    """Wait for processes to end, but not for ever."""
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while running() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)

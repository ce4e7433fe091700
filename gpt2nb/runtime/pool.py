"""The worker processes of one launch, seen from the caller: relay what they say, and notice how they end."""

import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import child, failures
from .mailbox import Echo, Inbox
from .processes import POLL_SECONDS, WorkerProcesses, wait_while

_SECONDS_TO_NOTICE_A_DEATH = 0.2


class WorkerPool:
    """Runs one launch. There is a process for each worker, or one process that starts all the workers itself."""

    def __init__(self, started: WorkerProcesses, config: child.LaunchConfig, on_message: Callable[[Any], None]) -> None:
        self.peaks: dict[int, int] = {}  # bytes by rank, if the config asks for them
        self._config = config
        self._on_message = on_message
        self._started = started
        self._processes = started.running
        self._echoes: list[tuple[Echo, Echo]] = []  # of each process's stdout and stderr
        self._inboxes = [Inbox(config.folder / f"messages-{rank}") for rank in range(config.backend.workers)]
        self._done: set[int] = set()
        self._failures: list[failures.Failure] = []
        self._warned: set[object] = set()

    def run(self, stop: threading.Event, on_idle: Callable[[], None]) -> None:
        """Give the processes their work, and relay what they say until all are done. None is ever left."""
        try:
            self._start()
            while not self._all_done():
                time.sleep(POLL_SECONDS)
                if stop.is_set():
                    with suppress(OSError):
                        self._config.stop_file.touch()
                self._check()
                on_idle()
            wait_while(lambda: any(process.poll() is None for process in self._processes))
        finally:
            self._started.kill()
            self._echo(flush=True)

    def _all_done(self) -> bool:
        return len(self._done) == len(self._inboxes)

    def _start(self) -> None:
        started = self._started
        (started.folder / "config").write_bytes(pickle.dumps(self._config))
        for index in range(len(self._processes)):
            stdout = Echo(started.output(index, "stdout"))
            self._echoes.append((stdout, Echo(started.output(index, "stderr"), self._config.backend.noise)))
        started.begin()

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

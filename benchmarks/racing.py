"""Timing long steps on a machine whose speed changes from one minute to the next.

Each runner is a process of its own, and only one runs at a time: the others are suspended. They take turns of about a
second, so that all meet the same machine, and each is timed over its own turns.
"""

import os
import queue
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psutil
from common import command

_MARK, _SHORTEST_TURN = "a step is done", 0.5


def step_done() -> None:
    print(f"\n{_MARK}", flush=True)


def race(calls: Sequence[tuple[Callable[..., Any], Sequence[Any]]], rounds: int) -> list[list[float]]:
    """The seconds of each runner's step, in each round. The first step is left out.

    Each function is called with its arguments, and must call `step_done` after each of `rounds + 2` steps or more.
    """
    with ExitStack() as stack:
        folder, runners, times = stack.enter_context(tempfile.TemporaryDirectory()), [], [[]]
        for function, args in calls:
            runners.append(runner := _Runner(command(function, args), folder))
            stack.callback(runner.end)
            times[0].append(runner.turn(None)[0])
        for _ in range(rounds):
            turns = {runner: _SHORTEST_TURN * last / min(times[-1]) for runner, last in zip(runners, times[-1])}
            spent = dict.fromkeys(runners, 0.0)
            while turns:
                for runner, length in list(turns.items()):
                    seconds, done = runner.turn(length)
                    spent[runner] += seconds
                    if done:
                        del turns[runner]
            times.append(list(spent.values()))
    return times[1:]


class _Runner:
    def __init__(self, line: list[str], folder: str) -> None:
        self._process = psutil.Popen(line, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": folder})
        self._tree: list[psutil.Process] = [self._process]
        self._steps: queue.Queue[bool] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._process.stdout:
            if line.strip() == _MARK:
                self._steps.put(True)
        self._steps.put(False)

    def turn(self, length: float | None) -> tuple[float, bool]:
        """Run for so long, or until a step is done. Returns the seconds taken, and whether one is."""
        began, done = time.perf_counter(), False
        for each in self._tree:
            each.resume()
        with suppress(queue.Empty):
            if not (done := self._steps.get(timeout=length)):
                raise RuntimeError(f"A runner ended early, with {self._process.wait()}: {self._process.args[-1]}")
        if length is None:
            self._tree += self._process.children(recursive=True)
        for each in self._tree:
            each.suspend()
        return time.perf_counter() - began, done

    def end(self) -> None:
        for each in self._tree:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self._process.wait()

"""Ending the workers when their caller is gone, since a killed kernel cannot clean up.

It is a process of its own, because a thread in a worker would wait for the GIL.
"""

import shutil
import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.2


def main(folder: str, caller_id: str, *worker_ids: str) -> None:
    """Wait until the caller has gone, then kill the workers and remove the launch's folder."""
    workers = []
    for pid in worker_ids:
        with suppress(psutil.Error):
            workers.append(psutil.Process(int(pid)))
    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(int(caller_id))
        while is_alive(caller):
            time.sleep(_POLL_SECONDS)
    for worker in workers:
        with suppress(psutil.Error):
            kill_tree(worker)
    shutil.rmtree(folder, ignore_errors=True)


def kill_tree(root: psutil.Process) -> list[psutil.Process]:
    """Kill a process and all its descendants, and return them."""
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    return processes


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

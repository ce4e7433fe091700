"""Ends the workers when their caller is gone, since a killed kernel cannot clean up.

It is a process of its own, because a thread in a worker would wait for the GIL. It is run as a script, with the
launch's folder, the caller's process id and the workers'.
"""

import shutil
import sys
import time
from contextlib import suppress

import psutil


def main(folder: str, caller_id: str, *worker_ids: str) -> None:
    workers = []
    for each in worker_ids:
        with suppress(psutil.Error):
            workers.append(psutil.Process(int(each)))
    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(int(caller_id))
        while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    for worker in workers:
        with suppress(psutil.Error):
            for process in [*worker.children(recursive=True), worker]:
                with suppress(psutil.Error):
                    process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

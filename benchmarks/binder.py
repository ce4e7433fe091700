"""The notebooks in JupyterLab, with Binder's 2 GiB as the detected limit: server, kernel and workers together.

Resident memory is added up over the processes 20 times a second, so libraries that they share count more than once.
"""

import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import GiB, arguments, header, introduce, row, verdict

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from live_browser import jupyterlab


def watch(server: psutil.Process, totals: list[int], done: threading.Event) -> None:
    while not done.wait(0.05):
        with suppress(psutil.Error):
            family = {
                each.pid: (each.memory_info().rss, each.ppid()) for each in (server, *server.children(recursive=True))
            }
            # Between vfork and exec, a child reports its parent's memory as its own.
            totals.append(sum(rss for rss, parent in family.values() if rss != family.get(parent, (0,))[0]))


if __name__ == "__main__":
    options = arguments(__doc__, only="")
    introduce("jupyterlab")
    header("Notebook", "Peak", "Minutes", "Under 2 GiB")
    binder = {"MEM_LIMIT": str(2 * GiB), "BINDER_LAUNCH_HOST": "benchmark"}
    for path in sorted(Path(__file__).parents[1].glob(f"notebooks/{options.only}*.ipynb")):
        if "does not fit Binder" in path.read_text("utf-8"):
            continue
        with tempfile.TemporaryDirectory() as name, jupyterlab(Path(name), environment=binder) as lab:
            totals, done, began = [0], threading.Event(), time.monotonic()
            threading.Thread(target=watch, args=(lab.server, totals, done), daemon=True).start()
            lab.run_all(path.name)
            done.set()
        row(
            path.stem,
            f"{max(totals) / GiB:.2f} GiB",
            f"{(time.monotonic() - began) / 60:.1f}",
            verdict(max(totals) < 2 * GiB),
        )

"""CPU time and memory of reading CSV and JSON Lines, here and in another checkout of gpt2nb.

The two take turns, each in a fresh process with an empty cache, so that a busy machine slows both alike.
"""

import csv
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import MiB, arguments, header, in_fresh_process, manual, row

HERE = str(Path(__file__).parents[1])


def records(megabytes: int) -> Iterator[dict[str, object]]:
    """Seeded posts of about 150 bytes, each with an id, a date and a label beside its text."""
    words, chooser = manual().split(), random.Random(0)
    for number in range(megabytes * 10**6 // 150):
        text = " ".join(chooser.choices(words, k=16))
        yield {"id": number, "date": f"2024-03-{number % 28 + 1:02} 09:15", "label": "news", "text": text}


def write(path: Path, megabytes: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "date", "label", "text"])
            writer.writeheader()
            writer.writerows(records(megabytes))
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(megabytes))


def measure(path: str) -> dict[str, float]:
    import resource

    from gpt2nb.data.corpus import read

    began = time.process_time()
    read(path)
    return {"seconds": time.process_time() - began, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def measure_in(checkout: str, path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PYTHONPATH=checkout, PYTHONSAFEPATH="1", GPT2NB_CACHE=cache)
        return in_fresh_process(measure, str(path))


if __name__ == "__main__":
    options = arguments(__doc__, megabytes="20,200", against=HERE, repeats=5)
    header("File", "CPU time", "Of the other's time (median)", "Peak memory")
    for suffix in "csv", "jsonl":
        for megabytes in map(int, options.megabytes.split(",")):
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, f"posts.{suffix}")
                write(path, megabytes)
                pairs = [(measure_in(HERE, path), measure_in(options.against, path)) for _ in range(options.repeats)]
                name = f"{path.stat().st_size / 10**6:.0f} MB of {suffix.upper()}"
            seconds = statistics.median(ours["seconds"] for ours, _ in pairs)
            ratio = statistics.median(ours["seconds"] / theirs["seconds"] for ours, theirs in pairs)
            row(name, f"{seconds:.1f} s", f"{ratio:.2f}", f"{pairs[0][0]['peak'] / MiB:.0f} MiB")

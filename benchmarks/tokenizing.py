"""Time and memory of reading and tokenizing large files, the first time and from the cache.

Each figure comes from a fresh process. The files are made in a temporary folder, and deleted.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import MiB, arguments, header, in_fresh_process, row

from gpt2nb.batching.tokens import tokenize
from gpt2nb.data.corpus import read
from gpt2nb.runtime.hardware.host import resident_peak
from gpt2nb.tokenizer import Tokenizer

SHAPES = {"one record a line": "\n", "one single line": ""}


def write_text(path: Path, megabytes: int, line_end: str, tokenizer: Tokenizer) -> None:
    """Seeded sentences of GPT-2's own words, drawn by Zipf's law. One word in ten is a new compound."""
    entries = (tokenizer.decode([index]) for index in range(len(tokenizer)))
    words = np.array([entry for entry in entries if entry[0] == " " and entry[1:].isalpha()], object)
    tails = np.array([word[1:] for word in words], object)
    weights = 1 / np.arange(3, len(words) + 3)
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        while (missing := megabytes * 10**6 - file.tell()) > 0:
            drawn = random.choice(words, 200_000, p=weights / weights.sum())
            drawn[::10] += random.choice(tails, 20_000)
            drawn[14::15] += "." + line_end
            file.write("".join(drawn).encode()[:missing].decode(errors="ignore").encode() or b".")


def measure(path: str, separator: str, folder: str) -> dict[str, float]:
    tokenizer, began = Tokenizer.from_folder(Path(folder)), time.perf_counter()
    corpus = read(path, separator=separator or None)
    count, done = len(tokenize(corpus, tokenizer).ids), time.perf_counter()
    corpus.copied("A sample that is nowhere in the corpus,\nso that the search goes on to its very end.")
    return {"tokens": count, "seconds": done - began, "peak": resident_peak(), "search": time.perf_counter() - done}


if __name__ == "__main__":
    from gpt2nb.model.hub import fetch  # it imports torch, which must not count in the measured processes

    options, folder = arguments(__doc__, megabytes="50,500"), fetch("gpt2", weights=False)
    header("File", "Tokens", "First read", "Peak memory", "Second read", "`copied`")
    for shape, separator in SHAPES.items():
        for megabytes in map(int, options.megabytes.split(",")):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["GPT2NB_CACHE"], path = scratch, Path(scratch, "corpus.txt")
                write_text(path, megabytes, separator, Tokenizer.from_folder(folder))
                first, second = (in_fresh_process(measure, str(path), separator, str(folder)) for _ in range(2))
            reading = f"{first['seconds']:.1f} s", f"{first['peak'] / MiB:.0f} MiB", f"{second['seconds']:.2f} s"
            search = f"{second['search'] / megabytes * 1000:.0f} ms/MB"
            row(f"{megabytes} MB, {shape}", f"{first['tokens']:,}", *reading, search)

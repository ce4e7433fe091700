"""Time and memory of reading and tokenizing large files, the first time and from the cache.

    python benchmarks/tokenizing.py --megabytes 50 500

Each figure comes from a fresh process. The files are made in a temporary folder, and deleted. Linux and macOS only.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gpt2nb.data.corpus import read
from gpt2nb.data.tokens import tokenize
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


def measure(path: str, separator: str, folder: str) -> None:
    tokenizer = Tokenizer.from_folder(Path(folder))
    wall, cpu = time.perf_counter(), time.process_time()
    corpus = read(path, separator=separator or None)
    tokens = tokenize(corpus, tokenizer)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    start = time.process_time()
    corpus.copied("A sample that is nowhere in the corpus,\nso that the search goes on to its very end.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([len(tokens.ids), wall, cpu, peak, time.process_time() - start]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)

    from gpt2nb.model.hub import fetch

    folder = fetch("gpt2", weights=False)
    print("| File | Tokens | First read | Its CPU time | Peak memory | Second read | Its CPU time | `copied` |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for shape, separator in SHAPES.items():
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "corpus.txt")
                write_text(path, megabytes, separator, Tokenizer.from_folder(folder))
                command = [sys.executable, __file__, "--measure", str(path), separator, str(folder)]
                environment = os.environ | {"GPT2NB_CACHE": scratch}
                first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
            print(
                f"| {megabytes} MB, {shape} | {first[0]:,} | {first[1]:.1f} s | {first[2]:.1f} s | {first[3]:.0f} MiB "
                f"| {second[1]:.2f} s | {second[2]:.2f} s | {second[4] / megabytes * 1000:.0f} ms/MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()

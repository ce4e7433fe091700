"""What the benchmarks share: the outside corpora, a fresh process for a case, and how results are printed."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gpt2nb

GiB, MiB = 2**30, 2**20


def arguments(description: str | None, **defaults: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, type=type(default), help=f"default: {default}")
    return parser.parse_args()


def corpus(name: str) -> Path:
    """Where a corpus is looked for by default. docs/benchmarks.md says where each comes from."""
    return Path(__file__).parents[2] / "shared" / "data" / name


def manual() -> str:
    """Text that every machine has."""
    return "\n\n".join(dict.fromkeys(topics.values()))


def quiet_run(model: Any, data: Any, **settings: Any) -> gpt2nb.Run:
    """A run on the CPU in fp32, in a folder that is then deleted, so only its figures remain."""
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "prompt": False}
    with tempfile.TemporaryDirectory() as out:
        return gpt2nb.finetune(model, data, out, **usual | settings)


def introduce(*peers: str) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", *peers))
    print(f"{gpt2nb.detect().name}, {platform.machine()}, {versions}\n", flush=True)


def command(function: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """A new interpreter that calls a top-level function of a benchmark. Arguments and result are JSON."""
    path = Path(function.__code__.co_filename).resolve()
    code = (
        f"import json, sys; sys.path.insert(0, {str(path.parent)!r}); from {path.stem} import {function.__name__} as f;"
        "print('\\n' + json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    return [sys.executable, "-c", code, json.dumps(args)]


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    done = subprocess.run(command(function, args), capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"{function.__name__}{args} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"

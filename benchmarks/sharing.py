"""Check that a tuned distilgpt2 writes the same greedy text in transformers, onnxruntime and llama.cpp.

It runs the recipes of docs/models.md. `--llama` is the folder of llama.cpp's programs, `--source` that of its source,
and `--python` an interpreter with its converter's requirements.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import arguments, header, introduce, manual, row, verdict

import gpt2nb

PROMPTS = ["The for statement is used to", "A class definition", "When an exception is raised,", "Names refer to"]
TOKENS = 32
MANUAL = (Path(__file__).resolve().parents[1] / "docs/models.md").read_text("utf-8")


def in_transformers() -> list[str]:
    from transformers import pipeline

    write = pipeline("text-generation", "my-model", device="cpu")
    options = {"do_sample": False, "max_new_tokens": TOKENS, "return_full_text": False}
    return [write(prompt, **options)[0]["generated_text"] for prompt in PROMPTS]


def in_onnxruntime() -> list[str]:
    recipe: dict[str, Any] = {}
    exec(re.search(r"(?s)### ONNX.*?```python\n(.*?)```", MANUAL)[1], recipe)
    model = recipe["model"]
    texts = []
    for prompt in PROMPTS:
        ids = model.tokenizer.encode(prompt)
        new = []
        while len(new) < TOKENS and model.tokenizer.eos_id not in new:
            new.append(int(recipe["session"].run(None, {"input_ids": np.array([ids + new])})[0][0, -1].argmax()))
        texts.append(model.tokenizer.decode([each for each in new if each != model.tokenizer.eos_id]))
    return texts


def in_llama_cpp(programs: Path, source: Path, python: str) -> list[str]:
    convert, complete = map(shlex.split, re.search(r"(?s)### llama.cpp.*?```sh\n(.*?)```", MANUAL)[1].splitlines())
    subprocess.run([python, source / Path(convert[1]).name, *convert[2:]], check=True, capture_output=True)
    texts = []
    for prompt in PROMPTS:
        complete[complete.index("-p") + 1] = prompt
        complete[complete.index("-n") + 1] = str(TOKENS)
        command = [programs / complete[0], *complete[1:], "--no-display-prompt"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", check=True)
        texts.append(done.stdout.removesuffix("\n\n").removesuffix(" [end of text]\n"))
    return texts


if __name__ == "__main__":
    options = arguments(__doc__, llama="llama.cpp/build/bin", source="llama.cpp", python=sys.executable, steps=30)
    tools = Path(options.llama).resolve(), Path(options.source).resolve(), os.path.abspath(options.python)
    introduce("transformers", "onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        text = " ".join(manual().split())  # or greedy text would be mostly blank lines
        settings = {"steps": options.steps, "batch_size": 2, "context": 128, "validation": 0, "prompt": False}
        model = gpt2nb.finetune("distilgpt2", [text], device="cpu", progress=False, **settings).model
        model.save("my-model")
        ours = model.generate(PROMPTS, temperature=0, max_new_tokens=TOKENS)
        found = {
            "transformers": in_transformers(),
            "onnxruntime": in_onnxruntime(),
            "llama.cpp": in_llama_cpp(*tools),
        }
        os.chdir(Path(folder).parent)
    untuned = gpt2nb.load("distilgpt2").generate(PROMPTS, temperature=0, max_new_tokens=TOKENS)
    print(f"Tuning changed {sum(map(str.__ne__, ours, untuned))} of {len(PROMPTS)} texts: {ours}\n")
    header("Engine", f"Same {TOKENS} tokens", "")
    for engine, texts in found.items():
        row(engine, f"{sum(map(str.__eq__, texts, ours))} of {len(PROMPTS)}", verdict(texts == ours))
        for text in set(texts) - set(ours):
            print(f"It wrote {text!r}")

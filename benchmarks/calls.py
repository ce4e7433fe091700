"""Every wait: each call timed from the outside, beside what a user of transformers and peft would write.

Each side of a call gets a fresh process on a terminal. It makes the call on a small input (cold, with its imports),
again (warm), and on a large input. A row has the seconds to the first output, the seconds in all, and the bytes left in
the working folder. Both sides train on the same tokens with the same batches, validate before and after on as many
tokens, and save weights and optimizer. gpt2nb has its defaults, and so also writes samples. The peer takes bf16 where
gpt2nb chooses that. Sides alternate, and ratios are medians. `--only kernel` times two calls in a Jupyter kernel.
"""

import fcntl
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common import MiB, arguments, corpus, header, introduce, row
from jupyter_client.manager import start_new_kernel

from gpt2nb.runtime.hardware.host import has_bf16

MARK = "\x1e"
INPUTS = ("small, cold", "small, warm", "large, warm")
SETUP = """
import os, sys
NAME, TEXT = {model!r}, open({text!r}, encoding="utf-8").read()
LINES = [line for line in TEXT.splitlines() if len(line) > 40]
"""
THEIRS = """
import torch, transformers
from functools import cache
transformers.logging.set_verbosity_error()

@cache
def loaded():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), tokenizer

def trainer(steps, lora=0):
    model, tokenizer = loaded.__wrapped__()
    if lora:
        import peft
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    ids = tokenizer(TEXT, verbose=False).input_ids
    rows = [dict(input_ids=ids[i : i + 256], labels=ids[i : i + 256]) for i in range(0, len(ids) - 256, 256)]
    held = max(1, round(VALIDATION / 256))
    options = dict(max_steps=steps, per_device_train_batch_size=8, use_cpu=True, bf16=BF16, report_to="none")
    options = transformers.TrainingArguments(f"out{len(os.listdir())}", prediction_loss_only=True, **options)
    trainer = transformers.Trainer(model, options, train_dataset=rows[held:], eval_dataset=rows[:held])
    trainer.evaluate(), trainer.train(), trainer.evaluate()

def generate(prompts, count):
    model, tokenizer = loaded()
    for start in range(0, len(prompts), 16):
        inputs = tokenizer(prompts[start : start + 16], return_tensors="pt", padding=True)
        tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=True))

def perplexity(text):
    model, tokenizer = loaded()
    with torch.no_grad():
        for ids in tokenizer(text, return_tensors="pt", verbose=False).input_ids.split(WINDOW, 1):
            model(ids, labels=ids).loss.item()
"""
OURS = """
import gpt2nb
from functools import cache

@cache
def loaded():
    return gpt2nb.load(NAME)

def tune(steps, **more):
    return gpt2nb.finetune(NAME, [TEXT], f"out{len(os.listdir())}", steps=steps, **more)

@cache
def tuned():
    return tune(1, progress=False)
"""


class Call(NamedTuple):
    """A call's code on each side, in which `n` is the size of its input."""

    ours: str
    theirs: str | None
    small: int
    large: int


CALLS = {
    "finetune": Call("tune(n)", "trainer(n)", 1, 10),
    "finetune, LoRA": Call("tune(n, lora=8)", "trainer(n, lora=8)", 1, 10),
    "load": Call("gpt2nb.load(NAME)", "loaded.__wrapped__()", 0, 0),
    "generate": Call(
        "loaded().generate(LINES[:n], max_new_tokens=40, min_new_tokens=40)", "generate(LINES[:n], 40)", 1, 32
    ),
    "perplexity": Call("loaded().perplexity(TEXT[:n], stride=None)", "perplexity(TEXT[:n])", 500, 12_000),
    "save": Call("loaded().save('saved')", "[each.save_pretrained('saved') for each in loaded()]", 0, 0),
    "evaluate": Call("tuned().evaluate([TEXT[:n]])", None, 500, 12_000),
    "plan": Call("gpt2nb.plan(NAME, batch_size=n).step_seconds", None, 8, 64),
    "profile": Call("gpt2nb.profile(NAME, batch_size=1, context=n)", None, 32, 256),
    "doctor": Call("__import__('gpt2nb.cli').cli.main(['doctor'])", None, 0, 0),
}


class Wait(NamedTuple):
    first_sign: float
    seconds: float
    written: int
    output: str


def waits(prelude: str, code: str, sizes: list[int]) -> list[Wait]:
    """Run `code` for each size in one new process, and time each from the outside."""
    script = prelude + "".join(f"\nn = {n}\n{code}\nprint({MARK!r}, flush=True)\ninput()" for n in sizes)
    found = []
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))  # without a size, it shows no bars
    with tempfile.TemporaryDirectory() as folder:
        streams = {"stdin": subprocess.PIPE, "stdout": terminal, "stderr": terminal}
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-c", script], cwd=folder, bufsize=0, **streams)
        for _ in sizes:
            output, first_sign = "", 0.0
            while MARK not in output:
                if select.select([screen], [], [], 1)[0]:
                    output += os.read(screen, 2**16).decode(errors="replace")
                    first_sign = first_sign or time.perf_counter() - began
                elif process.poll() is not None:
                    raise RuntimeError(output[-3000:])
            seconds = time.perf_counter() - began
            written = sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file())
            found.append(Wait(first_sign, seconds, written - sum(each.written for each in found), output))
            began = time.perf_counter()
            process.stdin.write(b"\n")
        process.wait()
    return found


def table(model: str, names: list[str]) -> None:
    setup = SETUP.format(model=model, text=str(options.text))
    window = 1024 if "gpt2" in model else 8192
    peers = f"{setup}BF16, VALIDATION, WINDOW = {has_bf16()}, {options.validation}, {window}\n{THEIRS}"
    for name in names:
        call = CALLS[name]
        sizes = [call.small, call.small, call.large][: 3 if call.large else 2]
        rounds = []
        for _ in range(options.rounds):
            ours = waits(setup + OURS, call.ours, sizes)
            rounds.append((ours, waits(peers, call.theirs, sizes) if call.theirs else None))
        for index, label in enumerate(INPUTS[: len(sizes)]):
            ours, theirs = (side and side[index] for side in rounds[0])
            cells = [f"{ours.first_sign:.1f}", f"{ours.seconds:.1f}", f"{ours.written / MiB:,.0f}"]
            if theirs:
                ratio = median(peer[index].seconds / own[index].seconds for own, peer in rounds)
                cells += [f"{theirs.seconds:.1f}", f"{theirs.written / MiB:,.0f}", f"{ratio:.2f}x"]
            estimate = re.search(r"Expect about ([\d.]+) s", ours.output)
            row(Path(model).name, name, label, *cells, *([f"{estimate[1]} s"] if estimate else []))


def in_a_kernel(model: str) -> None:
    """Time two small calls, with the pause in which a student reads the first one's result."""
    folder = tempfile.mkdtemp()
    manager, client = start_new_kernel(cwd=folder)
    client.execute_interactive(SETUP.format(model=model, text=str(options.text)) + OURS)
    for number, rate in enumerate((1e-4, 3e-4), 1):
        said = []
        began = time.perf_counter()
        client.execute_interactive(f"run = tune(1, lr={rate})", output_hook=lambda _: None)
        seconds = time.perf_counter() - began
        code = "print(sum(each.get('step_seconds', 0) for each in run.history))"
        client.execute_interactive(
            code, output_hook=lambda message, said=said: said.append(message["content"].get("text"))
        )
        row(Path(model).name, f"call {number}", f"{seconds:.1f}", f"{seconds - float(next(filter(None, said))):.1f}")
        time.sleep(10)
    manager.shutdown_kernel()
    shutil.rmtree(folder)


if __name__ == "__main__":
    usual = {"models": "distilgpt2,HuggingFaceTB/SmolLM2-135M-Instruct", "only": ";".join([*CALLS, "kernel"])}
    options = arguments(__doc__, rounds=3, text=corpus("alice.txt"), validation=4096, **usual)
    introduce("transformers", "peft")
    chosen = options.only.split(";")
    header("Model", "Call", "Input", "First sign", "Seconds", "MiB", "The peer's seconds", "MiB", "Ratio", "Estimate")
    for model in options.models.split(","):
        table(model, [name for name in CALLS if name in chosen])
    if "kernel" in chosen:
        header("Model", "In one kernel", "Seconds", "Of which not the step")
        for model in options.models.split(","):
            in_a_kernel(model)

"""The rows of t4.py, timed on the first CUDA card beside transformers with peft, and the forecast beside measurements.

The weights are random, so it needs no network. Timed sides alternate in one process, and ratios are medians. Both
sides must fit on the card together, or the row says so: `--layers 4` cuts every model for a small card. The peer is
checkpointed at the largest micro-batch that fits, and stays in 16 bits in the quantised rows, which is its fastest.
`--device cpu --layers 1` tries the script itself without a card.
"""

import gc
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import median

import torch
from common import MiB, arguments, header, introduce, row, spread
from gpu_rows import BATCH, NEW_TOKENS, PROMPT, Row, chosen_rows, our_step, ready_to_train, their_model, their_step

import gpt2nb
from gpt2nb.generation.decode import Prompt, write
from gpt2nb.generation.device import placed
from gpt2nb.generation.sampling import Sampling
from gpt2nb.memory.forecast.timing import published_rates_of
from gpt2nb.model.folder import read_config
from gpt2nb.model.meta import random_module
from gpt2nb.runtime.worker import HALF_TYPES, Worker
from gpt2nb.settings import as_arguments
from gpt2nb.tokenizer import Tokenizer
from gpt2nb.training.step import Stepper

FOLDER = tempfile.TemporaryDirectory()
FORECAST_CASES = [
    {"batch_size": 8, "context": 256},
    {"batch_size": 8, "context": 1024},
    {"batch_size": 8, "context": 1024, "precision": "fp32"},
    {"batch_size": 8, "context": 1024, "memory": "3.5GiB"},
    {"batch_size": 4, "context": 1024, "lora": 8, "recompute": 6},
    {"batch_size": 4, "context": 1024, "lora": 8, "selective": 6},
    {"batch_size": 2, "context": 512, "optimizer": "adafactor", "step_in_backward": True},
    {"batch_size": 4, "context": 256, "head": "double", "dropout": 0.1},
    {"batch_size": 4, "context": 512, "naive": True},
]


def alternate(ours: Callable[[], object], theirs: Callable[[], object], rounds: int, calls: int) -> list[list[float]]:
    """The seconds of a call on each side, in each round but the first."""

    def seconds(side: Callable[[], object]) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            side()
        return (time.perf_counter() - began) / calls

    return [[seconds(ours), seconds(theirs)] for _ in range(rounds + 1)][1:]


def compared(times: list[list[float]], tokens: int) -> list[str]:
    ours, theirs = (tokens / median(side) for side in zip(*times))
    ratios = [peer / mine for mine, peer in times]
    return [f"{theirs:,.0f}", f"{ours:,.0f}", f"{median(ratios):.2f}x", spread(ratios)]


def their_fitting_step(case: Row, width: int) -> Callable[[], object]:
    with torch.device(options.device):
        model = their_model(case, HALF_TYPES[options.precision] if case.lora else torch.float32, options.layers)
    model = ready_to_train(model, case, checkpointing=bool(case.lora))
    for micro_batch in (8, 4, 2):
        with suppress(torch.OutOfMemoryError):
            step = their_step(model, width, micro_batch, options.precision)
            step()
            return step
        model.zero_grad()
    return their_step(model, width, 1, options.precision)


def training(case: Row, width: int, compiled: bool) -> list[str]:
    given = {"lora": case.lora, "quantize": case.quantize, "batch_size": BATCH, "context": width, "compile": compiled}
    given |= {"device": options.device, "precision": options.precision, "workers": 0}
    plan = gpt2nb.plan(case.folder(FOLDER.name, options.layers), **given)
    worker = Worker(0, 1, torch.device(options.device))
    ours = our_step(Stepper(worker, plan.job.build(worker, None).objective, plan.job.settings), width)
    times = alternate(ours, their_fitting_step(case, width), options.rounds, calls=1)
    rates = published_rates_of(plan.backend)
    simulated = (
        f"{BATCH * width / rates.seconds(plan.forecaster.cost(plan.job), options.precision):,.0f}" if rates else ""
    )
    return [*compared(times, BATCH * width), simulated]


def decoding(case: Row, batch: int) -> list[str]:
    config = read_config(case.folder(FOLDER.name, options.layers))
    module = random_module(replace(config, quantize=case.quantize or "") if case.lora else config.wide())
    with torch.device(options.device):
        dtype = torch.float32 if case.model == "gpt2" else HALF_TYPES[options.precision]
        theirs = their_model(case, dtype, options.layers).eval()
    ids = torch.randint(256, (batch, PROMPT))
    sampling = Sampling(NEW_TOKENS, min_new_tokens=NEW_TOKENS, temperature=0)
    tokenizer = Tokenizer.of_bytes()

    def ours() -> None:
        with placed(module, options.device, batch, NEW_TOKENS) as ready:
            list(write(ready, tokenizer, [Prompt(each) for each in ids.tolist()], sampling))

    def peer() -> None:
        inputs = ids.to(options.device)
        lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
        theirs.generate(inputs, attention_mask=torch.ones_like(inputs), pad_token_id=0, **lengths).cpu()

    return compared(alternate(ours, peer, options.rounds, calls=1), batch * NEW_TOKENS)


def shown(title: str, measure: Callable[..., list[str]], *args: object) -> None:
    try:
        row(title, *measure(*args))
    except (torch.OutOfMemoryError, gpt2nb.OutOfMemory):
        row(title, "both sides do not fit")
    gc.collect()
    torch.cuda.empty_cache()


def forecasts(name: str, device: str) -> None:
    header("Forecast", "Tensors, MiB", "Forecast's error", "Reserved, MiB", "Forecast's error")
    for case in FORECAST_CASES:
        settings = case | {"device": device, "workers": 1}
        forecast, found = gpt2nb.plan(name, **settings), gpt2nb.profile(name, **settings)
        tensors = found.peak // MiB, f"{(forecast.peak - forecast.parts['runtime']) / found.peak - 1:+.1%}"
        row(as_arguments(case), *tensors, found.device_peak // MiB, f"{forecast.peak / found.device_peak - 1:+.1%}")


if __name__ == "__main__":
    usual = {"device": "cuda", "precision": "fp16", "parts": "training,compiled,decoding,forecast"}
    options = arguments(__doc__, only="", widths="", layers=0, rounds=3, **usual)
    introduce("transformers", "peft")
    titles = "The peer's tokens a second", "gpt2nb's", "Median ratio", "Range"
    for part in (each for each in ("training", "compiled") if each in options.parts):
        header(part.capitalize(), *titles, "gpt2nb's, simulated")
        for case in chosen_rows(options.only):
            for width in (each for each in case.widths if not options.widths or str(each) in options.widths.split(",")):
                shown(f"{case.title}, {BATCH} x {width:,}", training, case, width, part == "compiled")
    if "decoding" in options.parts:
        header("Decoding", *titles)
        for case in chosen_rows(options.only):
            for batch in (1, 16):
                shown(f"{case.title}, batch {batch}", decoding, case, batch)
    if "forecast" in options.parts:
        forecasts("gpt2", options.device)

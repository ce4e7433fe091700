"""Training, decoding and the forecast on the first CUDA card, beside tuned transformers.

Timed sides alternate in one process, and ratios are medians. "Tuned" is dropout 0, no cache, the fused GELU, SDPA,
autocast and fused AdamW. Both sides clip, take the same micro-batches and read their loss once a step. `--device cpu`
and a tiny `--model` try the script itself without a card.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from common import MiB, arguments, header, introduce, manual, quiet_run, row, spread
from peers import TUNED
from transformers import GPT2LMHeadModel

import gpt2nb
from gpt2nb.batching.rows import Rows, make_rows
from gpt2nb.batching.tokens import tokenize
from gpt2nb.runtime.worker import HALF_TYPES, Worker
from gpt2nb.settings import Resolved, as_arguments
from gpt2nb.training.job import Adaptation, ready_to_train
from gpt2nb.training.objectives import next_token_objective
from gpt2nb.training.step import Stepper

PROMPT = "The old lighthouse checkpointer climbed the stairs and"
FORECAST_CASES = [
    {"batch_size": 8, "context": 256},
    {"batch_size": 8, "context": 1024},
    {"batch_size": 8, "context": 1024, "precision": "fp32"},
    {"batch_size": 8, "context": 1024, "memory": "3.5GiB"},
    {"batch_size": 4, "context": 1024, "lora": 8, "recompute": 6},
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


def our_step(name: str, device: str, settings: Resolved, rows: Rows) -> Callable[[], object]:
    worker = Worker(0, 1, torch.device(device))
    stepper = Stepper(
        worker, ready_to_train(worker, gpt2nb.load(name).module, Adaptation(settings), next_token_objective), settings
    )
    return lambda: stepper.step(rows, range(settings.batch_size), 1e-5, 0).figures["loss"]


def their_step(name: str, device: str, settings: Resolved, rows: Rows) -> Callable[[], object]:
    model = GPT2LMHeadModel.from_pretrained(name, use_cache=False, attn_implementation="sdpa", **TUNED)
    model = model.float().to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=settings.precision == "fp16")

    def step() -> float:
        total, chosen = 0, range(settings.batch_size)
        for ids in rows.batch(chosen, chosen, True).ids.to(device).split(settings.micro_batch):
            with torch.autocast(device, HALF_TYPES[settings.precision]):
                loss = model(ids, labels=ids).loss * len(ids) / settings.batch_size
            scaler.scale(loss).backward()
            total = total + loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return float(total)

    return step


def training(name: str, device: str, text: str, precisions: list[str], rounds: int) -> None:
    header("Training", "transformers, tokens a second", "gpt2nb", "Median ratio", "Range")
    model = gpt2nb.load(name)
    tokens = tokenize(gpt2nb.read([text]), model.tokenizer)
    for precision in precisions:
        for batch, context in ((8, min(256, model.module.window)), (16, model.module.window)):
            forecast = gpt2nb.plan(name, batch_size=batch, context=context, precision=precision, device=device)
            sides = name, device, forecast.job.settings, make_rows(tokens, context)
            times = alternate(our_step(*sides), their_step(*sides), rounds, calls=5)
            row(f"{precision}, {batch} x {context:,}", *compared(times, batch * context))


def decoding(name: str, device: str, rounds: int) -> None:
    header("Decoding", "transformers, tokens a second", "gpt2nb", "Median ratio", "Range", "Same text")
    ours, theirs = gpt2nb.load(name), GPT2LMHeadModel.from_pretrained(name).float().to(device).eval()
    count = min(128, ours.module.window // 8)
    for batch in (1, 8):
        ids = torch.tensor([ours.tokenizer.encode(PROMPT)] * batch, device=device)

        def mine(batch: int = batch) -> list[str]:
            return ours.generate([PROMPT] * batch, max_new_tokens=count, temperature=0, device=device)

        def peer(ids: torch.Tensor = ids) -> list[str]:
            new = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, pad_token_id=0)
            return [ours.tokenizer.decode(each) for each in new[:, ids.shape[1] :].tolist()]

        row(f"fp32, batch {batch}", *compared(alternate(mine, peer, rounds, calls=1), batch * count), mine() == peer())


def learning(name: str, device: str, text: str, precisions: list[str], steps: int) -> None:
    header("Whole run", "Validation loss before", "After", "Tokens a second", "Peak, MiB", "Forecast")
    for precision in ["fp32", *precisions]:
        settings = {"device": device, "workers": 1, "precision": precision}
        run = quiet_run(name, [text], steps=steps, eval_every=steps, **settings)
        losses = (f"{each:.4f}" for each in run.validation_losses.values())
        forecast = gpt2nb.plan(name, **settings | run.settings).peak
        row(precision, *losses, f"{run.tokens_per_second:,.0f}", run.peak_memory // MiB, forecast // MiB)


def forecasts(name: str, device: str) -> None:
    header("Forecast", "Tensors, MiB", "Forecast's error", "Reserved, MiB", "Forecast's error")
    window = gpt2nb.load(name).module.window
    for case in FORECAST_CASES:
        settings = case | {"context": min(case["context"], window), "device": device, "workers": 1}
        forecast, found = gpt2nb.plan(name, **settings), gpt2nb.profile(name, **settings)
        tensors = found.peak // MiB, f"{(forecast.peak - forecast.parts['runtime']) / found.peak - 1:+.1%}"
        row(as_arguments(case), *tensors, found.device_peak // MiB, f"{forecast.peak / found.device_peak - 1:+.1%}")


if __name__ == "__main__":
    options = arguments(__doc__, model="gpt2", device="cuda", text="", rounds=5, steps=100, only="")
    introduce("transformers")
    name, device = options.model, options.device
    text = Path(options.text).read_text("utf-8") if options.text else manual()
    halves = ["fp16", "bf16"] if gpt2nb.detect().precision == "bf16" else ["fp16"]
    parts = {
        "learning": lambda: learning(name, device, text, halves, options.steps),
        "forecast": lambda: forecasts(name, device),
        "training": lambda: training(name, device, text, halves, options.rounds),
        "decoding": lambda: decoding(name, device, options.rounds),
    }
    for label, part in parts.items():
        if not options.only or label in options.only:
            part()
            print()

"""The time to the validation loss that tuned transformers has after 100 steps, and what each side forgets.

Batches are 4 x 128 tokens of the first 90% of tinyshakespeare, in one order and under one schedule. Each side takes
its best rate from the same grid, with the first seed. Ours has a shortlist and frozen embeddings, and runs ever longer
schedules until its mean loss over the seeds is at most the peer's. Losses are exact and in fp32, on 4,096 tokens from
all through the rest of the text, and on as many of WikiText-2. A step's time is measured apart, with the two sides
taking turns.

Results are kept in the file `--results`, and what is there is not run again.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import torch
from common import arguments, corpus, header, introduce, row, spread, verdict
from losses import loss_on, spread_rows
from peers import TUNED
from transformers import GPT2LMHeadModel

import gpt2nb
from gpt2nb.batching.batches import Order
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.tokens import tokenize
from gpt2nb.runs.state import TrainState
from gpt2nb.runtime.hardware.host import keep_freed_memory
from gpt2nb.runtime.worker import Worker
from gpt2nb.training.job import Adaptation, ready_to_train
from gpt2nb.training.objectives import next_token_objective
from gpt2nb.training.schedule import lr_factor
from gpt2nb.training.step import Stepper

BATCH, CONTEXT, JUDGED_ROWS = 4, 128, 32
SHARES = (0.5, 0.7, 0.8, 1, 1.2, 1.5, 2)
"""The lengths of our schedules, as shares of the peer's."""
TARGETS = {("fp32", "distilgpt2"): 2.5, ("fp32", "gpt2"): 1.5}  # and otherwise to be ahead
Step = Callable[[list[int], int, float], object]
"""Takes the step's rows, its number and its learning rate."""


def ours(name: str, **settings: object) -> tuple[torch.nn.Module, Step]:
    shape = {"batch_size": BATCH, "context": CONTEXT, "precision": options.precision, "device": "cpu"}
    resolved = gpt2nb.plan(name, **shape, **settings).job.settings
    worker = Worker(0, 1, torch.device("cpu"))
    module = gpt2nb.load(name).module
    stepper = Stepper(worker, ready_to_train(worker, module, Adaptation(resolved), next_token_objective), resolved)
    return module, lambda chosen, number, lr: stepper.step(rows, chosen, lr, number).wait()


def theirs(name: str) -> tuple[torch.nn.Module, Step]:
    model = GPT2LMHeadModel.from_pretrained(name, use_cache=False, attn_implementation="sdpa", **TUNED).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)

    def step(chosen: list[int], number: int, lr: float) -> None:
        batch = rows.batch(chosen, chosen, False)
        optimizer.param_groups[0]["lr"] = lr
        with torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16"):
            loss = model(batch.ids, labels=batch.ids, shift_labels=batch.targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


SIDES = {
    "transformers": theirs,
    "exact AdamW": lambda name: ours(name, optimizer="adamw"),  # which should equal transformers
    "gpt2nb": lambda name: ours(name, optimizer="deflated", shortlist=True, freeze="embeddings"),
}


def trained(name: str, side: str, steps: int, lr: float, seed: int) -> list[float]:
    """Return the loss on each held-out text after training."""
    results = json.loads(options.results.read_text("utf-8")) if options.results.exists() else {}
    key = f"{name} {options.precision} {side} {steps} {lr} {seed}"
    if key not in results:
        module, step = SIDES[side](name)
        order = Order(rows, BATCH, seed)
        for number in range(steps):
            step(order.rows(number), number, lr * lr_factor(TrainState(steps, None, number), 0.05))
        results[key] = [loss_on(module, each) for each in held_out]
        options.results.write_text(json.dumps(results, indent=1), "utf-8")
    return results[key]


def mean_loss(name: str, side: str, steps: int, lr: float, seeds: int) -> float:
    """Print a row of the table, and return its validation loss."""
    losses, unrelated = zip(*(trained(name, side, steps, lr, seed) for seed in range(seeds)))
    row(side, steps, f"{lr:g}", seeds, f"{fmean(losses):.3f}", f"{fmean(unrelated):.3f}")
    return fmean(losses)


def best_rate(name: str, side: str, steps: int) -> float:
    """Walk downhill from the middle of the grid, to a rate that beats both of its neighbours."""
    rates = [float(each) for each in options.rates.split(",")]
    losses: dict[int, float] = {}
    best = len(rates) // 2
    while untried := [index for index in (best - 1, best, best + 1) if 0 <= index < len(rates) and index not in losses]:
        for index in untried:
            losses[index] = mean_loss(name, side, steps, rates[index], seeds=1)
        best = min(losses, key=losses.__getitem__)
    return rates[best]


def step_seconds(name: str) -> list[list[float]]:
    order = Order(rows, BATCH, 0)

    def seconds(step: Step, number: int) -> float:
        began = time.perf_counter()
        step(order.rows(number), number, 1e-4)
        return time.perf_counter() - began

    sides = [SIDES[side](name)[1] for side in ("gpt2nb", "transformers")]
    return [[seconds(step, number) for step in sides] for number in range(options.rounds + 1)][1:]


def race(name: str) -> None:
    header(name, "Steps", "Learning rate", "Seeds", "Validation loss", "WikiText-2")
    mean_loss(name, "transformers", 0, 0, seeds=1)
    lr = best_rate(name, "transformers", options.steps)
    mean_loss(name, "exact AdamW", options.steps, lr, seeds=1)
    goal = mean_loss(name, "transformers", options.steps, lr, options.seeds)

    lengths = [round(share * options.steps) for share in SHARES]
    lr = best_rate(name, "gpt2nb", lengths[0])
    steps = next((each for each in lengths if mean_loss(name, "gpt2nb", each, lr, options.seeds) <= goal), None)
    if steps is None:
        print(f"\nNo schedule reached {goal:.3f}: {verdict(False)}\n", flush=True)
        return

    times = step_seconds(name)
    ratios = [options.steps * peer / (steps * mine) for mine, peer in times]
    mine, peer = (median(side) for side in zip(*times))
    target = TARGETS.get((options.precision, name), 1)
    print(f"\n{steps} steps in {steps * mine:.0f} s against {options.steps * peer:.0f} s:", end=" ")
    print(f"{median(ratios):.2f}x ({spread(ratios)}), {target}x {verdict(median(ratios) >= target)}\n", flush=True)


if __name__ == "__main__":
    options = arguments(
        __doc__,
        models="distilgpt2,gpt2",
        precision="fp32",
        rates="5e-5,1e-4,2e-4,4e-4,8e-4",
        steps=100,
        seeds=3,
        rounds=15,
        results=Path("time_to_loss.json"),
        text=corpus("tinyshakespeare.txt"),
        other=corpus("wikitext2_test.txt"),
    )
    introduce("transformers")
    keep_freed_memory(True)  # for both sides
    text = options.text.read_text("utf-8")
    tokenizer = gpt2nb.load("distilgpt2").tokenizer
    cut = len(text) * 9 // 10
    rows = make_rows(tokenize(gpt2nb.read([text[:cut]]), tokenizer), CONTEXT)
    texts = text[cut:], options.other.read_text("utf-8")
    held_out = [spread_rows(tokenizer.encode(each), JUDGED_ROWS, CONTEXT) for each in texts]
    for name in options.models.split(","):
        race(name)

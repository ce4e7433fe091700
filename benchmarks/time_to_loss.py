"""The time to the validation loss that tuned transformers has after 100 steps, and what each side forgets.

Batches are 4 x 128 tokens of the first 90% of tinyshakespeare, in one order and under one schedule. Each side takes
the best of its learning rates at 100 steps. Ours, with a shortlist and frozen embeddings, then runs ever longer
schedules until one ends at the peer's loss. Validation is exact and in fp32, on 4,096 tokens of the rest and on as
many of WikiText-2. A step's time is measured apart, with the two sides taking turns.
"""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from common import arguments, corpus, header, introduce, row, spread, verdict
from peers import TUNED
from transformers import GPT2LMHeadModel

import gpt2nb
from gpt2nb.data.batches import Order
from gpt2nb.data.rows import make_rows
from gpt2nb.data.tokens import tokenize
from gpt2nb.runs.state import TrainState
from gpt2nb.runtime.host import keep_freed_memory
from gpt2nb.runtime.worker import Worker
from gpt2nb.training.schedule import lr_factor
from gpt2nb.training.shortlist import Shortlist
from gpt2nb.training.step import Stepper
from gpt2nb.training.text_job import text_objective

BATCH, CONTEXT, STEPS = 4, 128, 100
QUICKER = {"shortlist": True, "freeze": "embeddings"}
Step = Callable[[int, float], object]
"""Takes the step's number and its learning rate."""


def ours(name: str, **settings: object) -> tuple[torch.nn.Module, Step]:
    shape = {"batch_size": BATCH, "context": CONTEXT, "precision": options.precision, "device": "cpu"}
    resolved, worker = gpt2nb.plan(name, **shape, **settings).job.settings, Worker(0, 1, torch.device("cpu"))
    module = gpt2nb.load(name).module
    stepper = Stepper(worker, text_objective(worker, module, resolved), resolved)
    return module, lambda number, lr: stepper.step(rows, order.rows(number), lr, number).wait()


def theirs(name: str) -> tuple[torch.nn.Module, Step]:
    model = GPT2LMHeadModel.from_pretrained(name, use_cache=False, attn_implementation="sdpa", **TUNED).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)

    def step(number: int, lr: float) -> None:
        batch = rows.batch(order.rows(number), order.rows(number), False)
        optimizer.param_groups[0]["lr"] = lr
        with torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16"):
            loss = model(batch.ids, labels=batch.ids, shift_labels=batch.targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


@torch.no_grad()
def score(module: torch.nn.Module) -> list[float]:
    """The loss on each held-out text, and on the first the chance given to tokens that a shortlist seldom scores."""
    losses, chances = [[], []], []
    for which, ids in ((which, part) for which, text in enumerate(held_out) for part in text.split(4)):
        logits = module(ids[:, :-1]).logits.flatten(0, 1)
        losses[which].append(F.cross_entropy(logits, ids[:, 1:].flatten()))
        chances += [] if which else [logits.softmax(1)[:, seldom].sum(1).mean()]
    return [float(np.mean(each)) for each in (*losses, chances)]


def train(label: str, side: tuple[torch.nn.Module, Step], steps: int, lr: float) -> float:
    module, step = side
    for number in range(steps):
        step(number, lr * lr_factor(TrainState(steps, None, number), 0.05))
    loss, other, chance = score(module)
    row(label, steps, f"{lr:g}", f"{loss:.3f}", f"{other:.3f}", f"{chance:.2%}")
    return loss


def step_seconds(name: str) -> list[list[float]]:
    def seconds(step: Step, number: int) -> float:
        began = time.perf_counter()
        step(number, 1e-4)
        return time.perf_counter() - began

    sides = ours(name, **QUICKER)[1], theirs(name)[1]
    return [[seconds(step, number) for step in sides] for number in range(16)][1:]


def race(name: str) -> None:
    header(name, "Steps", "Learning rate", "Validation loss", "WikiText-2", "Seldom scored")
    train("untuned", ours(name), 0, 0)
    goal = min(train("transformers", theirs(name), STEPS, float(lr)) for lr in options.their_rates.split(","))
    rates = map(float, options.our_rates.split(","))
    loss, lr = min((train("shortlist, frozen", ours(name, **QUICKER), STEPS, lr), lr) for lr in rates)
    steps = STEPS
    while loss > goal and steps < 3 * STEPS:
        steps = round(1.2 * steps)
        loss = train("shortlist, frozen", ours(name, **QUICKER), steps, lr)
    for settings in ({}, {"shortlist": True}, {"freeze": "embeddings"}) if name == options.each_alone else ():
        train(", ".join(settings) or "gpt2nb, exact", ours(name, **settings), STEPS, lr)
    times = step_seconds(name)
    ratios = [STEPS * peer / (steps * mine) for mine, peer in times]
    mine, peer = (median(side) for side in zip(*times))
    print(f"\n{steps} steps in {steps * mine:.0f} s against {STEPS * peer:.0f} s: {median(ratios):.2f}x", end=" ")
    print(f"({spread(ratios)}), 2x {verdict(loss <= goal and median(ratios) >= 2)}\n", flush=True)


if __name__ == "__main__":
    options = arguments(
        __doc__,
        models="distilgpt2,gpt2",
        precision="bf16",
        their_rates="2.5e-5,5e-5,1e-4,3e-4,6e-4",
        our_rates="2.5e-5,5e-5,1e-4,2e-4,4e-4,8e-4",
        each_alone="distilgpt2",
        text=corpus("tinyshakespeare.txt"),
        other=corpus("wikitext2_test.txt"),
    )
    introduce("transformers")
    keep_freed_memory(True)  # for both sides
    text, tokenizer = options.text.read_text("utf-8"), gpt2nb.load("distilgpt2").tokenizer
    cut = len(text) * 9 // 10
    tokens = tokenize(gpt2nb.read([text[:cut]]), tokenizer)
    rows = make_rows(tokens, CONTEXT)
    order, seldom = Order(rows, BATCH, 0), torch.from_numpy(Shortlist(rows, len(tokenizer)).chances < 0.05)
    texts = text[cut:], options.other.read_text("utf-8")[:50000]
    held_out = [torch.tensor(tokenizer.encode(each)[: 32 * (CONTEXT + 1)]).view(32, -1) for each in texts]
    for name in options.models.split(","):
        race(name)

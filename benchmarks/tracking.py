"""What `track()` costs: the time of a hand-written gpt2 step with and without it, in turns, and a long loop's profile.

Each tracked step has a `track()` of its own, so its time includes starting, and working out the lines and the advice.
"""

import pickle
import statistics
import time
from contextlib import nullcontext

import torch
from common import MiB, arguments, header, introduce, row, spread, verdict

import gpt2nb


def slowdowns(rows: int, context: int, rounds: int) -> list[float]:
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(50_000, (rows, context))

    def seconds(watcher) -> float:
        began = time.process_time()
        with watcher():
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.process_time() - began

    seconds(gpt2nb.track)  # the first step makes the optimizer's state
    return [seconds(gpt2nb.track) / seconds(nullcontext) for _ in range(rounds)]


def profile_bytes(steps: int) -> int:
    net = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    data = torch.randn(16, 8)
    with gpt2nb.track() as measured:
        for _ in range(steps):
            net(data).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return len(pickle.dumps(measured))


def main() -> None:
    options = arguments(__doc__, rows=1, context=256, rounds=5)
    torch.set_num_threads(1)
    introduce("transformers")
    header("Measure", "Result", "Target")
    ratios = slowdowns(options.rows, options.context, options.rounds)
    median = statistics.median(ratios)
    row("A tracked step's time", f"{median:.2f}x ({spread(ratios)})", f"1.15x: {verdict(median < 1.15)}")
    for steps in (10_000, 20_000):
        row(f"The profile of {steps:,} steps, pickled", f"{profile_bytes(steps) / MiB:.1f} MiB", "Bounded")


if __name__ == "__main__":
    main()

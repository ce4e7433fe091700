"""Training tokens a second for gpt2 at batch 4 x 1,024 in fp32 on the CPU, beside transformers.

The three alternate, each in a fresh process on real weights and text, and the first step of each is left out.
"""

import time
from statistics import median

import torch
from common import arguments, header, in_fresh_process, introduce, manual, quiet_run, row, spread, verdict
from peers import transformers_steps

from gpt2nb.model.config import PUBLISHED


def matmul_rate() -> float:
    """The best of several products of the size that a block makes, in operations a second."""
    x, weight, out, best = torch.randn(1024, 3072), torch.randn(3072, 768), torch.empty(1024, 768), 1e9
    for _ in range(40):
        began = time.perf_counter()
        torch.mm(x, weight, out=out)
        best = min(best, time.perf_counter() - began)
    return 2 * 1024 * 3072 * 768 / best


def operations_a_token() -> int:
    """Forward and backward, with causal attention counted as half of the full matrix."""
    config = PUBLISHED["gpt2"]
    block = sum(inputs * outputs for inputs, outputs in config.projections) + 1024 * config.n_embd
    return 6 * (config.n_layer * block + config.vocab_size * config.n_embd)


if __name__ == "__main__":
    options = arguments(__doc__, rounds=3, steps=2)
    introduce("transformers")
    rates: dict[str, list[float]] = {"as it comes": [], "tuned": [], "gpt2nb": []}
    for _ in range(options.rounds):
        for label in ("as it comes", "tuned"):
            rates[label].append(
                in_fresh_process(transformers_steps, "gpt2", 4, label == "tuned", False, options.steps)["rate"]
            )
        run = quiet_run("gpt2", [manual()], steps=options.steps, batch_size=4, context=1024, validation=0)
        rates["gpt2nb"].append(run.tokens_per_second)
    header("Peer", "Its tokens a second", "gpt2nb", "Median ratio", "Range", "Target")
    for label, target in (("as it comes", 2.3), ("tuned", 1.25)):
        ratios = [ours / theirs for ours, theirs in zip(rates["gpt2nb"], rates[label])]
        medians = (f"{median(rates[each]):.0f}" for each in (label, "gpt2nb"))
        row(label, *medians, f"{median(ratios):.2f}x", spread(ratios), f"{target}x {verdict(median(ratios) >= target)}")
    peak = matmul_rate()
    share = median(rates["gpt2nb"]) * operations_a_token() / peak
    print(f"\ngpt2nb reaches {share:.0%} of this CPU's matmul rate of {peak / 1e9:.0f} GFLOPS.")

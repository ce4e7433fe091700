"""Training tokens a second for gpt2 at batch 4 x 1,024 on the CPU, with the exact loss, beside transformers.

`finetune` and one peer at a time take turns as racing.py describes, on real weights and text. A round is one step of
each, and the first is left out. Bare matrix products take turns in the same way. It needs 20 GiB of memory.
"""

from statistics import median

import torch
from common import arguments, header, introduce, manual, quiet_run, row, spread, verdict
from racing import race, step_done

from gpt2nb.events import Event
from gpt2nb.model.config import PUBLISHED

PRODUCTS = 200
CASES = [  # the label, our precision, whether the peer takes bf16, and the target
    ("fp32, as it comes", "fp32", False, 2.3),
    ("fp32, tuned", "fp32", False, 1.25),
    ("our default, tuned in fp32", None, False, 1.8),
    ("our default, tuned in bf16", None, True, None),
]


def matmul_steps(steps: int) -> None:
    """Nothing but products of the size that a block makes."""
    x, weight, out = torch.randn(1024, 3072), torch.randn(3072, 768), torch.empty(1024, 768)
    for _ in range(steps):
        for _ in range(PRODUCTS):
            torch.mm(x, weight, out=out)
        step_done()


def operations_a_token() -> int:
    """Forward and backward, with causal attention counted as half of the full matrix."""
    config = PUBLISHED["gpt2"]
    block = 12 * config.n_embd**2 + 1024 * config.n_embd
    return 6 * (config.n_layer * block + config.vocab_size * config.n_embd)


def our_steps(steps: int, precision: str | None = "fp32") -> None:
    def on_event(event: Event) -> None:
        if event.kind == "step":
            step_done()

    # The clock runs on while a process is suspended, which would bring on a save.
    settings = {"batch_size": 4, "context": 1024, "validation": 0, "save_minutes": 1e6}
    quiet_run("gpt2", [manual()], steps=steps, on_event=on_event, precision=precision, **settings)


if __name__ == "__main__":
    from peers import transformers_steps

    options = arguments(__doc__, rounds=3, only="")
    introduce("transformers")
    header("Peer", "Its tokens a second", "gpt2nb", "Median ratio", "Range", "Target")
    steps = options.rounds + 2
    for label, precision, peer_bf16, target in CASES:
        if options.only not in label:
            continue
        peer = transformers_steps, ("gpt2", 4, "tuned" in label, False, steps, peer_bf16)
        rounds = race([(our_steps, (steps, precision)), peer], options.rounds)
        ratios = [theirs / ours for ours, theirs in rounds]
        ours, theirs = (4 * 1024 / median(seconds) for seconds in zip(*rounds))
        met = f"{target}x {verdict(median(ratios) >= target)}" if target else ""
        row(label, f"{theirs:.0f}", f"{ours:.0f}", f"{median(ratios):.2f}x", spread(ratios), met)
    if options.only in "matmul":
        rounds = race([(our_steps, (steps,)), (matmul_steps, (steps,))], options.rounds)
        plain = PRODUCTS * 2 * 1024 * 3072 * 768
        share = median(4 * 1024 * operations_a_token() / ours / (plain / theirs) for ours, theirs in rounds)
        rate = plain / median(theirs for _, theirs in rounds)
        print(f"\ngpt2nb reaches {share:.0%} of this CPU's matmul rate of {rate / 1e9:.0f} GFLOPS.")

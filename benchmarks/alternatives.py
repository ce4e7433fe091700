"""What torch offers in place of our own code, forward and backward, at gpt2's sizes and 1,024 tokens. They alternate.

It needs torch 2.13, and a C++ compiler for torch.compile.
"""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from common import MiB, arguments, header, introduce, row

import gpt2nb
from gpt2nb.model.config import Config
from gpt2nb.model.gpt2 import GPT2
from gpt2nb.model.loss import chunked_loss
from gpt2nb.model.output import Head
from gpt2nb.runtime.hardware.host import keep_freed_memory


def seconds(loss: Callable[[], torch.Tensor]) -> float:
    began = time.perf_counter()
    loss().backward()
    return time.perf_counter() - began


def compare(cases: dict[str, Callable[[], torch.Tensor]], rounds: int, tracked: bool) -> None:
    first = [seconds(each) for each in cases.values()]
    times = [[seconds(each) for each in cases.values()] for _ in range(rounds)]
    for index, (label, loss) in enumerate(cases.items()):
        memory = ""
        if tracked:
            with gpt2nb.track() as measured:
                loss().backward()
            memory = f"{measured.peak / MiB:.0f} MiB"
        row(label, f"{median(each[0] / each[index] for each in times):.2f}x", f"{first[index]:.1f} s", memory)


if __name__ == "__main__":
    options = arguments(__doc__, rounds=5)
    introduce()
    torch.set_flush_denormal(True)
    keep_freed_memory(True)
    body = GPT2(Config(n_layer=2)).randomise().transformer
    x, weight, targets = torch.randn(1024, 768, requires_grad=True), body.wte.weight, torch.randint(50257, (1024,))
    chunks = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512)
    header("Case", "Speed", "First call", "Tensors")
    losses = {
        "Our chunked loss": lambda: chunked_loss(x, Head(weight), targets, 512, in_place=True),
        "`F.linear_cross_entropy`, chunked": lambda: F.linear_cross_entropy(x, weight, targets, options=chunks),
        "Full logits": lambda: F.cross_entropy(F.linear(x, weight), targets),
    }
    compare(losses, options.rounds, tracked=True)
    compiled = torch.compile(body.h[0])
    blocks = {"A block": lambda: body.h[0](x[None]).sum(), "With `torch.compile`": lambda: compiled(x[None]).sum()}
    compare(blocks, 4 * options.rounds, tracked=False)

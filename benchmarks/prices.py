"""What each technique costs in memory and speed: distilgpt2 at 2 x 512 tokens, in fp32 on the CPU.

Every case gets a round in turn, and its speed is the median ratio to the default's in that round.
"""

from statistics import median

from common import GiB, arguments, header, introduce, row

import gpt2nb
from gpt2nb.settings import as_arguments

CASES = [
    {},
    {"naive": True},
    {"naive": ["attention", "logits"]},
    {"naive": ["logits"]},
    {"micro_batch": 1},
    {"loss_chunk": 128},
    {"recompute": 12},
    {"step_in_backward": True},
    {"optimizer": "adafactor"},
    {"lora": 8},
]

if __name__ == "__main__":
    options = arguments(__doc__, rounds=3)
    introduce()
    rounds = [
        [gpt2nb.profile("distilgpt2", batch_size=2, context=512, device="cpu", **case) for case in CASES]
        for _ in range(options.rounds)
    ]
    header("Settings", "Tensors", "Against the default", "Speed")
    for index, case in enumerate(CASES):
        peak, speed = rounds[0][index].peak, median(each[0].seconds / each[index].seconds for each in rounds)
        row(
            as_arguments(case) or "default",
            f"{peak / GiB:.2f} GiB",
            f"{(peak - rounds[0][0].peak) / GiB:+.2f}",
            f"{speed:.2f}x",
        )

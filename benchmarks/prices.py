"""What each technique costs in memory and speed: distilgpt2 at 2 x 512 tokens, in fp32 on the CPU.

Memory is `profile`'s tensor peak. For speed, three cases at a time take turns with the default, as racing.py describes.
"""

from statistics import median
from typing import Any

from common import GiB, arguments, header, introduce, row, spread
from racing import race, step_done

import gpt2nb
from gpt2nb.memory.forecast.naive import attention_kernel
from gpt2nb.memory.profiler import stepper_of
from gpt2nb.runtime.worker import Worker
from gpt2nb.settings import as_arguments

DEFAULT = {"batch_size": 2, "context": 512, "device": "cpu", "precision": "fp32"}
CASES = [
    {"naive": True},
    {"naive": ["attention"]},
    {"naive": ["logits"]},
    {"micro_batch": 1},
    {"loss_chunk": 128},
    {"recompute": 6},
    {"step_in_backward": True},
    {"optimizer": "adafactor"},
    {"lora": 8},
    {"shortlist": True},
    {"freeze": "embeddings"},
]


def steps(case: dict[str, Any], count: int) -> None:
    job = gpt2nb.plan("distilgpt2", **DEFAULT, **case).job

    def train(worker: Worker) -> None:
        stepper = stepper_of(worker, job)
        with attention_kernel(job.naive_options):
            for number in range(count):
                stepper.step(job.training, range(job.settings.batch_size), job.settings.lr, number)
                step_done()

    gpt2nb.launch(train, device="cpu")


if __name__ == "__main__":
    options = arguments(__doc__, rounds=3)
    introduce()
    header("Settings", "Tensors, GiB", "Against the default", "Speed", "Range")
    usual = gpt2nb.profile("distilgpt2", **DEFAULT).peak
    row(as_arguments(gpt2nb.plan("distilgpt2", **DEFAULT).settings), f"{usual / GiB:.2f}", "", "", "")
    for first in range(0, len(CASES), 3):
        cases = CASES[first : first + 3]
        rounds = race([(steps, (case, options.rounds + 2)) for case in [{}, *cases]], options.rounds)
        for index, case in enumerate(cases, 1):
            peak, speeds = gpt2nb.profile("distilgpt2", **DEFAULT, **case).peak, [r[0] / r[index] for r in rounds]
            memory = f"{peak / GiB:.2f}", f"{(peak - usual) / GiB:+.2f}"
            row(as_arguments(case), *memory, f"{median(speeds):.2f}x", spread(speeds))

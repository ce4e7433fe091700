"""Peak resident memory of the training process: fp32 on the CPU, context 1,024, two steps, each case a fresh process.

gpt2nb's figure covers loading and saving too. Sizes above gpt2 have random weights. It needs 20 GiB of memory and
25 GiB of disk. The budgets are for torch's CPU build, whose runtime is smaller.
"""

import tempfile
from pathlib import Path

from common import GiB, arguments, header, in_fresh_process, introduce, manual, quiet_run, row, verdict

import gpt2nb
from gpt2nb.model.config import PUBLISHED
from gpt2nb.model.gpt2 import GPT2
from gpt2nb.settings import as_arguments

LEANEST = {"optimizer": "adafactor", "step_in_backward": True}
CASES = [  # the model, the settings, the target in GiB, and the peer's (batch, tuned) runs
    ("gpt2", {"batch_size": 4}, 3.3, [(4, False)]),
    ("gpt2", {"batch_size": 4, "memory": "2.5GiB"}, 2.5, [(4, True)]),
    ("gpt2", {"batch_size": 1, **LEANEST, "recompute": 12, "loss_chunk": 128, "memory": "1.4GiB"}, 1.4, []),
    ("gpt2-medium", {"batch_size": 4, "memory": "6.5GiB"}, 6.5, [(1, False), (1, True)]),
    ("gpt2-large", {"batch_size": 1, "step_in_backward": True, "memory": "10.5GiB"}, 10.5, []),
    ("gpt2-xl", {"batch_size": 1, **LEANEST, "recompute": 48, "loss_chunk": 128, "memory": "9GiB"}, 9, []),
]


def save_random(name: str, folder: str) -> None:
    gpt2nb.LanguageModel(GPT2(PUBLISHED[name]).randomise(), gpt2nb.load("distilgpt2").tokenizer).save(folder)


if __name__ == "__main__":
    from peers import transformers_steps

    options = arguments(__doc__, only="")
    introduce("transformers")
    header("Case", "transformers", "gpt2nb", "Forecast", "Target")
    for name, settings, target, peers in (case for case in CASES if options.only in ("", case[0])):
        theirs = []
        for batch, tuned in peers:
            peak = in_fresh_process(transformers_steps, name, batch, tuned, tuned, 2)
            theirs.append(f"{peak / GiB:.2f} {'tuned' if tuned else 'as it comes'} at batch {batch}")
        forecast = gpt2nb.plan(name, context=1024, device="cpu", precision="fp32", **settings)
        with tempfile.TemporaryDirectory() as folder:
            if name != "gpt2":
                in_fresh_process(save_random, name, folder)
            model = name if name == "gpt2" else Path(folder)
            run = quiet_run(model, [manual()], steps=2, context=1024, validation=0, **settings)
        figures = (f"{each / GiB:.2f} GiB" for each in (run.peak_memory, forecast.peak))
        met = f"{target} {verdict(run.peak_memory <= target * GiB)}"
        row(f"{name}, {as_arguments(settings)}", ", ".join(theirs), *figures, met)

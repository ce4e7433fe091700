"""A real model under LoRA in 16 bits, int8 and NF4: what each learns, and what it takes.

Each run has the defaults but for `lora=16`, its length and a batch of 4 x 128 tokens. It learns the start of a text,
and is validated on the passage that follows.
"""

import time

from common import GiB, arguments, corpus, header, introduce, quiet_run, row

if __name__ == "__main__":
    options = arguments(__doc__, model="HuggingFaceTB/SmolLM2-1.7B-Instruct", steps=20, text=corpus("alice.txt"))
    introduce("transformers")
    text = options.text.read_text("utf-8")
    settings = {"lora": 16, "batch_size": 4, "context": 128, "precision": None, "validation": [text[50_000:55_000]]}
    settings |= {"steps": options.steps, "eval_every": options.steps}
    header("Weights", "Held-out loss before", "After", "Precision", "Seconds a step", "Peak", "Minutes in all")
    for bits in (None, "int8", "nf4"):
        began = time.monotonic()
        run = quiet_run(options.model, [text[:50_000]], quantize=bits, **settings)
        minutes = (time.monotonic() - began) / 60
        losses = (f"{each:.3f}" for each in run.validation_losses.values())
        took = f"{4 * 128 / run.tokens_per_second:.1f}", f"{run.peak_memory / GiB:.2f} GiB", f"{minutes:.1f}"
        row(bits or "16 bits", *losses, run.settings["precision"], *took)

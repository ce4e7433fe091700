"""What replay saves and what it costs: distilgpt2 on tinyshakespeare, with and without it, at equal steps.

Batches are 5 x 128 tokens, with a shortlist and frozen embeddings. The losses are on the run's held-out text, and on
the start of WikiText-2. "Forgotten" is what `evaluate` reports.
"""

import math
import tempfile

from common import arguments, corpus, header, introduce, row

import gpt2nb

SETTINGS = {"batch_size": 5, "context": 128, "shortlist": True, "freeze": "embeddings", "precision": "fp32"}

if __name__ == "__main__":
    options = arguments(
        __doc__, steps=40, seed=0, text=corpus("tinyshakespeare.txt"), other=corpus("wikitext2_test.txt")
    )
    introduce()
    other = options.other.read_text("utf-8")[:8000]
    header("", "Held-out loss", "WikiText-2", "Forgotten")
    for share in (0, 0.2):
        with tempfile.TemporaryDirectory() as out:
            quiet = {"workers": 0, "progress": False, "prompt": False, "eval_every": options.steps}
            length = {"steps": options.steps, "seed": options.seed}
            run = gpt2nb.finetune("distilgpt2", options.text, out, replay=share, **SETTINGS, **length, **quiet)
            before, after = run.validation_losses.values()
            if not share:
                row("Untuned", f"{before:.3f}", f"{math.log(gpt2nb.load('distilgpt2').perplexity(other)):.3f}", "")
            forgotten = run.evaluate(["A short text, since only what was forgotten is wanted."]).forgotten
            row(f"`replay={share}`", f"{after:.3f}", f"{math.log(run.model.perplexity(other)):.3f}", f"{forgotten:.2f}")

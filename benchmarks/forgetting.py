"""What is learned and what is forgotten at equal steps: with the defaults, and with replay.

Batches are 5 x 128 tokens, and every weight trains. The losses are on 2,048 tokens from all through the last tenth of
each text, which no run reads, and on as many of WikiText-2. No default was tuned on these two texts.
"""

import tempfile

from common import arguments, corpus, header, introduce, manual, row
from losses import loss_on, spread_rows

import gpt2nb

CONTEXT = 128
JUDGED_ROWS = 16
SETTINGS = {"batch_size": 5, "context": CONTEXT, "validation": 0, "device": "cpu", "workers": 0}
SIDES = {"defaults": {}, "replay": {"replay": 0.2}}

if __name__ == "__main__":
    options = arguments(
        __doc__,
        model="distilgpt2",
        texts="alice,manual",
        sides=",".join(SIDES),
        steps=20,
        seed=0,
        alice=corpus("alice.txt"),
        other=corpus("wikitext2_test.txt"),
    )
    introduce()
    base = gpt2nb.load(options.model)
    unrelated = spread_rows(base.tokenizer.encode(options.other.read_text("utf-8")), JUDGED_ROWS, CONTEXT)
    header("Text", "", "Held-out loss", "WikiText-2")
    for name in options.texts.split(","):
        text = manual() if name == "manual" else options.alice.read_text("utf-8-sig").partition("*** END")[0]
        cut = len(text) * 9 // 10
        judged = spread_rows(base.tokenizer.encode(text[cut:]), JUDGED_ROWS, CONTEXT), unrelated
        row(name, "untuned", *(f"{loss_on(base.module, each):.3f}" for each in judged))
        for side in options.sides.split(","):
            settings = SETTINGS | SIDES[side] | {"steps": options.steps, "seed": options.seed}
            with tempfile.TemporaryDirectory() as out:
                run = gpt2nb.finetune(options.model, [text[:cut]], out, progress=False, prompt=False, **settings)
                row(name, side, *(f"{loss_on(run.model.module, each):.3f}" for each in judged))

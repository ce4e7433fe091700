"""Measure gpt2's perplexity on WikiText-2's test set, at window and stride 1,024. transformers gives 29.94."""

import time

from common import arguments, corpus, introduce, verdict

import gpt2nb

EXPECTED = 29.94
TOLERANCE = 0.05

if __name__ == "__main__":
    options = arguments(__doc__, text=corpus("wikitext2_test.txt"))
    introduce()
    began = time.monotonic()
    found = gpt2nb.load("gpt2").perplexity(options.text.read_text("utf-8"))
    print(f"perplexity {found:.3f} in {time.monotonic() - began:.0f} s")
    print(f"within {TOLERANCE} of {EXPECTED}: {verdict(abs(found - EXPECTED) < TOLERANCE)}")

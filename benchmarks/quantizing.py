"""What quantising costs before any tuning: the perplexity on the start of WikiText-2, in windows of 1,024 tokens."""

import math

from common import arguments, corpus, header, introduce, row, verdict

import gpt2nb

WINDOW = 1024

if __name__ == "__main__":
    options = arguments(
        __doc__, models="HuggingFaceTB/SmolLM2-135M-Instruct,gpt2", windows=4, text=corpus("wikitext2_test.txt")
    )
    introduce()
    text = options.text.read_text("utf-8")[: 10 * WINDOW * options.windows]
    header("Model", "Weights", "Perplexity", "Change")
    for name in options.models.split(","):
        for bits in (None, "int8", "nf4"):
            model = gpt2nb.load(name, quantize=bits)
            ids = model.tokenizer.encode(text)
            windows = [ids[index * WINDOW :][:WINDOW] for index in range(options.windows)]
            losses = [math.log(model.perplexity(model.tokenizer.decode(window))) for window in windows]
            perplexity = math.exp(sum(losses) / len(losses))
            if bits is None:
                exact = perplexity
            target = f", within 2% {verdict(perplexity < 1.02 * exact)}" if bits == "int8" else ""
            row(name, bits or "exact", f"{perplexity:.2f}", f"{perplexity / exact - 1:+.1%}{target}")

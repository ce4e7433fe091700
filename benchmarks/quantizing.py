"""What quantising costs before any tuning: the perplexity on the start of WikiText-2, in windows of 1,024 tokens.

bitsandbytes has QLoRA's settings: NF4 in blocks of 64, with quantised scales. Its rounded matrices are widened again
and put into the same model, so that only the rounding differs. Bits count all that is stored for the blocks' matrices.
"""

import math

import bitsandbytes.functional as bnb
import torch
from common import arguments, corpus, header, introduce, row

import gpt2nb
from gpt2nb.model.frozen import Frozen, matrices

WINDOW = 1024


def with_bitsandbytes(name: str) -> tuple[gpt2nb.LanguageModel, int]:
    """Return the model as bitsandbytes rounds it, and the bytes of its matrices."""
    model = gpt2nb.load(name)
    stored = 0
    for layer in matrices(model.module).values():
        weight = Frozen.of(layer).matrix.weight
        codes, state = bnb.quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=True)
        weight.copy_(bnb.dequantize_4bit(codes, state))
        stored += codes.nbytes + sum(each.nbytes for each in state.as_dict(packed=True).values())
    return model, stored


def with_gpt2nb(name: str, bits: str | None) -> tuple[gpt2nb.LanguageModel, int]:
    model = gpt2nb.load(name, quantize=bits)
    parts = [part for layer in matrices(model.module).values() for part in Frozen.of(layer).matrix]
    return model, sum(part.nbytes for part in parts if part is not None)


@torch.no_grad()
def measured(name: str, side: str, text: str, windows: int) -> tuple[float, float]:
    """Return the bits a weight, and the perplexity."""
    bits = None if side == "exact" else side
    model, stored = with_bitsandbytes(name) if side == "bitsandbytes" else with_gpt2nb(name, bits)
    weights = sum(math.prod(Frozen.of(layer).matrix.shape) for layer in matrices(model.module).values())
    ids = model.tokenizer.encode(text)
    parts = [ids[index * WINDOW :][:WINDOW] for index in range(windows)]
    losses = [math.log(model.perplexity(model.tokenizer.decode(part))) for part in parts]
    return 8 * stored / weights, math.exp(sum(losses) / len(losses))


if __name__ == "__main__":
    usual = "HuggingFaceTB/SmolLM2-135M-Instruct,HuggingFaceTB/SmolLM2-1.7B-Instruct"
    options = arguments(__doc__, models=usual, windows=4, text=corpus("wikitext2_test.txt"))
    introduce("bitsandbytes")
    text = options.text.read_text("utf-8")[: 10 * WINDOW * options.windows]
    header("Model", "Weights", "Bits", "Perplexity", "Change")
    for name in options.models.split(","):
        for side in ("exact", "int8", "nf4", "bitsandbytes"):
            bits, perplexity = measured(name, side, text, options.windows)
            if side == "exact":
                exact = perplexity
            row(name, side, f"{bits:.3f}", f"{perplexity:.2f}", f"{perplexity / exact - 1:+.1%}")

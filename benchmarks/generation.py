"""Tokens a second from gpt2 in fp32 on the CPU, beside transformers' `generate`. The two alternate."""

import time
from statistics import median

import torch
from common import arguments, header, introduce, row, spread, verdict
from transformers import GPT2LMHeadModel

import gpt2nb

PROMPT = "The old lighthouse keeper climbed the stairs and"
TARGETS = {1: 1.8, 8: 2.5}

if __name__ == "__main__":
    options = arguments(__doc__, rounds=7, tokens=128)
    introduce("transformers")
    ours, theirs = gpt2nb.load("gpt2"), GPT2LMHeadModel.from_pretrained("gpt2").eval()
    header("Batch", "transformers", "gpt2nb", "Median ratio", "Range", "Target")
    for batch, target in TARGETS.items():
        ids, pairs = torch.tensor([ours.tokenizer.encode(PROMPT)] * batch), []
        for _ in range(options.rounds + 1):
            began = time.perf_counter()
            expected = theirs.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=options.tokens, do_sample=False, pad_token_id=0
            )[:, ids.shape[1] :]
            between = time.perf_counter()
            texts = ours.generate([PROMPT] * batch, max_new_tokens=options.tokens, temperature=0, device="cpu")
            pairs.append((expected.numel() / (between - began), expected.numel() / (time.perf_counter() - between)))
            assert texts == [ours.tokenizer.decode(each) for each in expected]
        ratios = [mine / peer for peer, mine in pairs[1:]]  # the first round warms both up
        rates = (f"{median(side):.0f}" for side in zip(*pairs[1:]))
        row(batch, *rates, f"{median(ratios):.2f}x", spread(ratios), f"{target}x {verdict(median(ratios) >= target)}")

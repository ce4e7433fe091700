"""Measure a model's greedy tokens a second on the CPU, beside transformers' `generate` and llama.cpp, taking turns.

Every row has a prompt of its own. `--llama` is the folder of llama.cpp's programs, and `--gguf` one with the
model as f16.gguf and q8_0.gguf, which docs/models.md shows how to make. Build llama.cpp with `-DGGML_NATIVE=ON`,
since a packaged one may use none of the processor's vector instructions. It is timed by its own llama-batched-bench,
which neither loads nor samples in that time. The first round is left out, and with it our packing.
"""

import json
import math
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from common import arguments, corpus, header, introduce, row, spread, verdict
from transformers import AutoModelForCausalLM

import gpt2nb
from gpt2nb.generation.device import placed

CLIMBERS = "keeper", "doctor", "girl", "sailor", "king", "cook", "judge", "thief"
PROMPTS = [f"The {who} climbed the stairs and" for who in CLIMBERS]
TARGETS = {  # by our precision, the peer and the batch
    ("fp32", "transformers"): {1: 1.8, 8: 2.5},
    ("fp16", "transformers"): {1: 3, 8: 3},
    ("fp16", "llama.cpp, f16"): {1: 1.1, 8: 1.1},
    ("fp16", "llama.cpp, q8_0"): {1: 1.1, 8: 1.1},
    ("int8", "llama.cpp, q8_0"): {1: 1.1, 8: 1.1},
}


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def llama_seconds(programs: Path, model: Path, batch: int, prompt: int, tokens: int) -> float:
    sizes = {"-npp": prompt, "-ntg": tokens, "-npl": batch, "-t": torch.get_num_threads(), "-c": 256 * batch}
    command = [programs / "llama-batched-bench", "-m", model, "--output-format", "jsonl"]
    command += [str(each) for pair in sizes.items() for each in pair]
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))["t"]


def compare(batch: int, tokens: int, rounds: int, llama: str, gguf: str) -> None:
    """Time each side at one batch size, and print a row for each target."""
    ids = torch.tensor([ours.tokenizer.encode(prompt) for prompt in PROMPTS[:batch]])
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    peer = partial(theirs.generate, ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)
    mine = partial(ours.generate, PROMPTS[:batch], temperature=0, device="cpu", **lengths)
    assert mine() == [ours.tokenizer.decode(each) for each in peer()[:, ids.shape[1] :]]
    mine(precision="fp16")
    sides = {"transformers": partial(timed, peer)}
    sides |= {precision: partial(timed, partial(mine, precision=precision)) for precision in ("fp32", "fp16")}
    if llama:
        in_int8 = partial(quantized.generate, *mine.args, **mine.keywords)
        in_int8()
        sides["int8"] = partial(timed, in_int8)
        for kind in ("f16", "q8_0"):
            model = Path(gguf, f"{kind}.gguf")
            sides[f"llama.cpp, {kind}"] = partial(llama_seconds, Path(llama), model, *ids.shape, tokens)
    times = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    for (precision, other), targets in TARGETS.items():
        if other in sides:
            ratios = [each[other] / each[precision] for each in times]
            rates = (f"{batch * tokens / median(each[name] for each in times):.0f}" for name in (precision, other))
            met = f"{targets[batch]}x {verdict(median(ratios) >= targets[batch])}"
            row(batch, precision, other, *rates, f"{median(ratios):.2f}x", spread(ratios), met)


@torch.no_grad()
def fidelity(text: str) -> None:
    """Print how far decoding in fp16 is from fp32 on `text`."""
    ids = torch.tensor(ours.tokenizer.encode(text)[:2048]).view(-1, 512)
    scores = {}
    for precision in ("fp32", "fp16"):
        with placed(ours.module, "cpu", 2, 1, precision) as module:
            scores[precision] = module.logits(module.hidden_states(ids[:, :-1])).log_softmax(-1)
    exact, half = scores.values()
    perplexities = (f"{math.exp(-each.gather(2, ids[:, 1:, None]).mean()):.3f}" for each in (exact, half))
    same = (exact.argmax(-1) == half.argmax(-1)).float().mean()
    print(f"\nPerplexity in fp32 and fp16: {', '.join(perplexities)}. The same top token: {same:.1%}.")


if __name__ == "__main__":
    options = arguments(
        __doc__, model="gpt2", rounds=5, tokens=128, llama="", gguf=".", text=corpus("wikitext2_test.txt")
    )
    introduce("transformers")
    ours = gpt2nb.load(options.model)
    quantized = gpt2nb.load(options.model, quantize="int8")
    theirs = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    header("Batch", "Ours", "Peer", "Our tokens a second", "Its", "Median ratio", "Range", "Target")
    for batch in (1, 8):
        compare(batch, options.tokens, options.rounds, options.llama, options.gguf)
    fidelity(options.text.read_text("utf-8")[:20000])

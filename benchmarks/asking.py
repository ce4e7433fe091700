"""`ask` beside a loop of `chat` with a reset, in turns, on 100 model-written questions. The answers must be equal."""

import statistics
import time
from itertools import product

from common import arguments, header, introduce, row, spread, verdict

import gpt2nb

PATTERNS = [
    "What is {}?",
    "Where would I find {}?",
    "Say something about {}.",
    "Why do people like {}?",
    "Describe {}.",
]
KINDS = ["a small", "an old", "a wooden", "a quiet"]
THINGS = ["boat", "bridge", "library", "violin", "market"]
QUESTIONS = [pattern.format(f"{kind} {thing}") for pattern, kind, thing in product(PATTERNS, KINDS, THINGS)]


def main() -> None:
    options = arguments(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", tokens=16, rounds=3)
    introduce("transformers")
    model = gpt2nb.load(options.model)
    sampling = {"temperature": 0, "max_new_tokens": options.tokens}
    model.ask(QUESTIONS[:2], **sampling)
    ratios = []
    for _ in range(options.rounds):
        began = time.perf_counter()
        asked = model.ask(QUESTIONS, **sampling)
        between = time.perf_counter()
        chatted = [model.chat(question, reset=True, **sampling) for question in QUESTIONS]
        ratios.append((time.perf_counter() - between) / (between - began))
    median = statistics.median(ratios)
    header("Equal answers", "Seconds for ask", "Times as fast", "Target")
    equal = sum(one == other for one, other in zip(asked, chatted))
    row(f"{equal} of {len(asked)}", f"{between - began:.1f}", f"{median:.2f}x ({spread(ratios)})", verdict(median >= 3))


if __name__ == "__main__":
    main()

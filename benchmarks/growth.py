"""Measure how time and memory grow with ten times the input: in a dialogue, in JSON, in generating and in scoring."""

import json
import os
import tempfile
import time
from pathlib import Path

from common import MiB, header, in_fresh_process, row

import gpt2nb
from gpt2nb.runtime.hardware.host import resident_peak

TEXT = "The ferry leaves at nine, if the fog lifts. "


def dialogue_seconds(turns: int) -> float:
    from gpt2nb.batching.distractors import Distractors
    from gpt2nb.batching.rows import make_rows
    from gpt2nb.batching.turn_format import TurnFormat
    from gpt2nb.tokenizer import Tokenizer

    tokenizer = Tokenizer.of_bytes()
    began = time.process_time()
    others = [["hello", f"reply {index}"] for index in range(3)]
    dialogues = list(gpt2nb.read_dialogues([[f"turn {index}" for index in range(turns)], *others]))
    make_rows(dialogues, 64, None, TurnFormat(tokenizer), True, Distractors(dialogues, 3, 0))
    return time.process_time() - began


def white_space_peak(megabytes: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        os.environ["GPT2NB_CACHE"] = name
        path = Path(name, "spaced.json")
        with path.open("w", encoding="utf-8") as file:
            file.write("[" + json.dumps({"text": "one"}) + ",")
            file.writelines(" " * 10**6 for _ in range(megabytes))
            file.write(json.dumps({"text": "two"}) + "]")
        assert list(gpt2nb.read(path)) == ["one", "two"]
    return resident_peak() / MiB


def small_model(window: int) -> gpt2nb.LanguageModel:
    return gpt2nb.new([TEXT], layers=2, heads=2, width=64, context=window)


def generation_peak(prompts: int) -> float:
    small_model(1024).generate([f"{index} {TEXT * 20}" for index in range(prompts)], max_new_tokens=8, seed=0)
    return resident_peak() / MiB


def long_text_peak(kilobytes: int) -> float:
    small_model(128).perplexity(TEXT * (1000 * kilobytes // len(TEXT)))
    return resident_peak() / MiB


def long_window_peak(window: int) -> float:
    small_model(window).perplexity(TEXT * (window // len(TEXT)))
    return resident_peak() / MiB


if __name__ == "__main__":
    header("Case", "Size", "Cost", "At ten times the size")
    cases = [
        ("Turns of one dialogue: processor seconds", dialogue_seconds, 10_000),
        ("Megabytes of white space: peak MiB", white_space_peak, 50),
        ("Prompts of 900 tokens to generate for: peak MiB", generation_peak, 32),
        ("Kilobytes of text to score: peak MiB", long_text_peak, 300),
        ("Tokens in the window that is scored: peak MiB", long_window_peak, 8192),
    ]
    for label, measure, size in cases:
        row(label, f"{size:,}", *(f"{in_fresh_process(measure, each):.1f}" for each in (size, 10 * size)))

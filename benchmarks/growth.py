"""What ten times the size costs: one long dialogue, and white space in JSON."""

import json
import os
import tempfile
import time
from pathlib import Path

from common import MiB, header, in_fresh_process, row

import gpt2nb
from gpt2nb.runtime.host import resident_peak


def dialogue_seconds(turns: int) -> float:
    from gpt2nb.data.conversations import Conversations, Distractors, TurnFormat
    from gpt2nb.tokenizer import Tokenizer

    tokenizer, began = Tokenizer.of_bytes(), time.process_time()
    others = [["hello", f"reply {index}"] for index in range(3)]
    dialogues = list(gpt2nb.read_dialogues([[f"turn {index}" for index in range(turns)], *others]))
    Conversations(dialogues, TurnFormat(tokenizer), 64, True, Distractors(dialogues, 3, 0))
    return time.process_time() - began


def white_space_peak(megabytes: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        os.environ["GPT2NB_CACHE"], path = name, Path(name, "spaced.json")
        with path.open("w", encoding="utf-8") as file:
            file.write("[" + json.dumps({"text": "one"}) + ",")
            file.writelines(" " * 10**6 for _ in range(megabytes))
            file.write(json.dumps({"text": "two"}) + "]")
        assert list(gpt2nb.read(path)) == ["one", "two"]
    return resident_peak() / MiB


if __name__ == "__main__":
    header("Case", "Size", "Cost", "At ten times the size")
    cases = [
        ("Turns of one dialogue: processor seconds", dialogue_seconds, 10_000),
        ("Megabytes of white space: peak MiB", white_space_peak, 50),
    ]
    for label, measure, size in cases:
        row(label, f"{size:,}", *(f"{in_fresh_process(measure, each):.1f}" for each in (size, 10 * size)))

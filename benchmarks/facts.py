"""Does `memorize=True` teach facts? Thirty model-written ones about a made-up ferry line, as taught and reworded.

An answer counts if it holds its key word. General questions count only where the base model answers them rightly.
"""

import tempfile
import time
from pathlib import Path

from common import arguments, header, introduce, row, verdict

import gpt2nb

FACTS = [line.split("|") for line in Path(__file__).with_name("facts.txt").read_text("utf-8").splitlines()]
"""A question, the same in other words, the answer, and its key word."""
GENERAL = {
    "What is the capital of France?": "Paris",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "What is the largest planet in the solar system?": "Jupiter",
    "What is the capital of Japan?": "Tokyo",
    "Who painted the Mona Lisa?": "Vinci",
    "What is the largest ocean?": "Pacific",
    "Who was the first president of the United States?": "Washington",
    "What is the highest mountain on Earth?": "Everest",
    "What language is spoken in Brazil?": "Portuguese",
    "Who developed the theory of relativity?": "Einstein",
    "In what year did the Second World War end?": "1945",
    "Who founded Microsoft?": "Gates",
    "What is the capital of Italy?": "Rome",
    "Which organ pumps blood?": "heart",
    "What is the longest river in Africa?": "Nile",
    "What is the currency of Japan?": "yen",
}
GENERAL_ASKED = 12


def right(model: gpt2nb.LanguageModel, keys: dict[str, str]) -> list[str]:
    """Return the questions whose answers hold their key words."""
    answers = model.ask(list(keys), max_new_tokens=40)
    return [question for question, answer in zip(keys, answers) if keys[question].lower() in answer.lower()]


def measure(name: str, facts: list[list[str]], **settings: object) -> None:
    known = right(gpt2nb.load(name), GENERAL)[:GENERAL_ASKED]
    data = [{"prompt": question, "response": answer} for question, _, answer, _ in facts]
    began = time.process_time()
    with tempfile.TemporaryDirectory() as out:
        run = gpt2nb.finetune(name, data, out, workers=0, progress=False, prompt=False, **settings)
        seconds = time.process_time() - began
        taught = len(right(run.model, {question: key for question, _, _, key in facts}))
        reworded = len(right(run.model, {question: key for _, question, _, key in facts}))
        kept = len(right(run.model, {question: GENERAL[question] for question in known}))
    met = taught >= 28 and reworded >= 14 and kept >= len(known) - 1
    row(settings, len(run.losses), f"{seconds:.0f}", taught, reworded, f"{kept} of {len(known)}", verdict(met))


if __name__ == "__main__":
    options = arguments(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", lora=16, seed=0, memorize="0,1")
    introduce()
    header("Settings", "Steps", "Processor seconds", "As taught", "Reworded", "General answers kept", "")
    for memorize in options.memorize.split(","):
        measure(options.model, FACTS, lora=options.lora or None, seed=options.seed, memorize=memorize == "1")

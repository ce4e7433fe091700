"""Does the user get a good model? Seven jobs with default settings, each judged on text that the run never saw.

Each job is trained by gpt2nb and by transformers' Trainer, and the saved model is judged by plain transformers. The
Trainer takes 3 epochs in batches of 8, at the best of three rates. Its text is cut into blocks of 128 tokens. Its
dialogues are laid out as gpt2nb's are, and only their replies are learned.

A model's cost is its held-out loss, plus a quarter of the rise in its loss on unrelated text. The cost picks the
Trainer's rate. gpt2nb must beat the base, and its mean cost must be no higher than the Trainer's.
"""

import csv
import json
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import cycle
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from common import arguments, corpus, header, introduce, row, verdict
from facts import FACTS

import gpt2nb

WINDOW, BLOCK = 512, 128
HELD_OUT_WINDOWS = 4
SAMPLES, SAMPLE_TOKENS = 8, 48
FORGETTING_WEIGHT = 0.25
PEERS_RATES = {"gpt_neox": (6e-6, 2e-5, 6e-5)}
USUAL_PEERS_RATES = (5e-5, 1.5e-4, 5e-4)
INTENTS, EXAMPLES_AN_INTENT = 8, 10
VARIANTS = {
    "lora": {"lora": 16},
    "int8": {"lora": 16, "quantize": "int8"},
    "nf4": {"lora": 16, "quantize": "nf4"},
    "replay": {"replay": 0.2},
}
"""The `--variants`: gpt2nb with these settings. An adapter is judged as peft opens it, on the exact model."""
ANIMALS = ["fox", "horse", "rabbit", "sheep", "goat", "mouse", "dog", "cat"]
COLOURS = ["red", "brown", "white", "black", "grey", "yellow"]


@dataclass
class Job:
    """A file as a user would bring it, the same data for the Trainer, and what to judge the model on."""

    file_name: str
    content: str
    documents: list[str] = field(default_factory=list)
    dialogues: list[list[str]] = field(default_factory=list)
    """One or the other, for the Trainer."""
    held_out: list[list[str]] = field(default_factory=list)
    """Turns of which the last is to be written, or a record alone."""
    more_text: str = ""
    """Other pages of a continuous text."""
    has_answers: bool = False
    bot: str | None = None
    settings: dict[str, object] = field(default_factory=dict)
    epochs: int = 3
    """The Trainer's."""


# The jobs


def chapters(data: Path) -> list[str]:
    return re.split(r"(?=CHAPTER [IVX]+\.)", (data / "alice.txt").read_text("utf-8-sig"))[1:]


def orders(data: Path) -> list[list[str]]:
    lines = (data / "coffee_orders.jsonl").read_text("utf-8").splitlines()
    return [[message["content"] for message in json.loads(line)["messages"]] for line in lines]


def page(data: Path) -> Job:
    text = chapters(data)[3][:4000]
    return Job("page.txt", text, [text], more_text=chapters(data)[10])


def book(data: Path) -> Job:
    text = "".join(chapters(data)[:3])
    return Job("book.txt", text, [text], more_text=chapters(data)[10])


def records(data: Path) -> Job:
    """The first line of each order."""
    lines = [turns[0] for turns in orders(data)]
    known = lines[:200]
    unseen = [line for line in lines[200:] if line not in known][:50]
    content = "\n".join(json.dumps({"text": line}) for line in known)
    return Job("orders.jsonl", content, known, held_out=[[line] for line in unseen])


def instructions(data: Path) -> Job:
    """One of two model-written instructions, some 280 tokens of filler, and the sentence that holds both answers."""
    words = (data / "tinyshakespeare.txt").read_text("utf-8").split()
    draw = random.Random(0)
    tasks = []
    for index in range(48):
        answers = {"animal": draw.choice(ANIMALS), "colour": draw.choice(COLOURS)}
        wanted = list(answers)[index % 2]
        filler = " ".join(words[200 * index : 200 * (index + 1)])
        passage = f"{filler}\nA {answers['colour']} {answers['animal']} sat there."
        tasks.append({"instruction": f"Name the {wanted}.", "input": passage, "output": f"The {answers[wanted]} one."})
    pairs = [[f"{task['instruction']}\n\n{task['input']}", task["output"]] for task in tasks]
    content = "\n".join(map(json.dumps, tasks[:28]))
    return Job("tasks.jsonl", content, dialogues=pairs[:28], held_out=pairs[28:], has_answers=True)


def chat(data: Path) -> Job:
    """The orders as a messaging app would export them, one a day. The barista's voice is learned."""
    dialogues = [turns for turns in orders(data) if len(turns) % 2 == 0 and not any("\n" in turn for turn in turns)]
    lines = []
    for day, turns in enumerate(dialogues[:60]):
        when = date(2024, 1, 13) + timedelta(day)
        for minute, turn in enumerate(turns):
            lines.append(f"{when:%d/%m/%Y}, 09:{minute:02} - {('Guest', 'Barista')[minute % 2]}: {turn}")
    held_out = [turns[: index + 1] for turns in dialogues[60:90] for index in range(1, len(turns), 2)]
    return Job("chat.txt", "\n".join(lines), dialogues=dialogues[:60], held_out=held_out, bot="Barista")


def pairs_job(taught: list[list[str]], held_out: list[list[str]], **more: object) -> Job:
    content = "\n".join(json.dumps({"prompt": prompt, "response": response}) for prompt, response in taught)
    return Job("pairs.jsonl", content, dialogues=taught, held_out=held_out, has_answers=True, **more)


def facts(data: Path) -> Job:
    """Thirty model-written facts, which are then asked in other words."""
    taught = [[question, answer] for question, _, answer, _ in FACTS]
    reworded = [[question, answer] for _, question, answer, _ in FACTS]
    return pairs_job(taught, reworded, settings={"memorize": True}, epochs=10)


def banking(data: Path) -> Job:
    """Some of Banking77's intents, judged on its official test rows."""

    def examples(name: str, count: int) -> list[list[str]]:
        with (data / name).open(encoding="utf-8", newline="") as file:
            rows = [[row["text"], row["category"]] for row in csv.DictReader(file)]
        intents = sorted({intent for _, intent in rows})[::10][:INTENTS]
        return [row for intent in intents for row in [row for row in rows if row[1] == intent][:count]]

    return pairs_job(examples("banking77_train.csv", EXAMPLES_AN_INTENT), examples("banking77_test.csv", 6))


JOBS = {make.__name__: make for make in (page, book, records, instructions, chat, facts, banking)}


def prompt_and_reply(tokenizer, turns: list[str]) -> tuple[list[int], list[int]]:
    """Return the ids before the last turn and those of it, in the model's template or else each turn ended by EOS."""
    end = tokenizer.eos_token
    prompt = end.join(turns[:-1]) + end
    if tokenizer.chat_template and len(turns) > 1:
        messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns[:-1])]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tuple(tokenizer([prompt, turns[-1] + end], add_special_tokens=False).input_ids)


# Training


def precision_of(name: str) -> str:
    """Return the precision that gpt2nb takes on this machine. Both sides train in it."""
    return gpt2nb.plan(name, device="cpu", workers=0).settings["precision"]


def train_ours(job: Job, name: str, seed: int, folder: Path, **settings: object) -> None:
    path = folder / job.file_name
    path.write_text(job.content, "utf-8")
    data = gpt2nb.read_dialogues(path, bot=job.bot) if job.bot else path
    # None of these changes what is learned. In the caller's process, the time can be counted.
    quiet = {"device": "cpu", "workers": 0, "precision": precision_of(name), "progress": False, "prompt": False}
    run = gpt2nb.finetune(name, data, folder / "run", seed=seed, **quiet, **job.settings, **settings)
    if not settings.get("lora"):
        run.model.save(folder / "model")
        return
    from peft import AutoPeftModelForCausalLM

    adapted = AutoPeftModelForCausalLM.from_pretrained(run.save_adapter(folder / "adapter"), dtype=torch.float32)
    adapted.merge_and_unload().save_pretrained(folder / "model")


def labelled(tokenizer, turns: list[str]) -> dict[str, list[int]]:
    """Lay a dialogue out as one row, in which only the replies have labels."""
    labels: list[int] = []
    for index in range(1, len(turns), 2):
        prompt, reply = prompt_and_reply(tokenizer, turns[: index + 1])
        labels += [-100] * (len(prompt) - len(labels)) + reply
    return {"input_ids": prompt + reply, "labels": labels}


def train_theirs(job: Job, name: str, seed: int, folder: Path, lr: float) -> None:
    tokenizer = tokenizer_of(name)
    rows = [labelled(tokenizer, turns) for turns in job.dialogues]
    if job.documents:
        end = tokenizer.eos_token
        ids = tokenizer(end + end.join(job.documents) + end).input_ids
        blocks = [ids[start : start + BLOCK] for start in range(0, len(ids) - 1, BLOCK)]
        rows = [{"input_ids": block, "labels": block} for block in blocks]
    quiet = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    learning = {"learning_rate": lr, "num_train_epochs": job.epochs, "bf16": precision_of(name) == "bf16", "seed": seed}
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        transformers.TrainingArguments(folder / "run", **quiet, **learning),
        train_dataset=rows,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),  # which leaves the padding out of the loss
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model(folder / "model")


# Judging


def tokenizer_of(name: str):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def text_loss(model, tokenizer, text: str, windows: int) -> float:
    ids = torch.tensor(tokenizer(text).input_ids[: windows * WINDOW])
    return statistics.mean(model(window[None], labels=window[None]).loss.item() for window in ids.view(windows, -1))


def reply_figures(model, pairs: list[tuple[list[int], list[int]]]) -> tuple[float, float]:
    """Return the loss of the replies, and the share of them that greedy decoding gives exactly."""
    losses, exact = [], []
    for before, wanted in pairs:
        logits = model(torch.tensor([before + wanted[:-1]]), logits_to_keep=len(wanted)).logits[0]
        losses += F.cross_entropy(logits, torch.tensor(wanted), reduction="none").tolist()
        exact.append(logits.argmax(-1).tolist() == wanted)
    return statistics.mean(losses), statistics.mean(exact)


def share_ended(model, tokenizer, prompts: list[list[int]]) -> float:
    """Return the share of samples that end by themselves, with gpt2nb's default sampling."""
    torch.manual_seed(0)
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt", padding_side="left")
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 50, "max_new_tokens": SAMPLE_TOKENS}
    written = model.generate(**inputs, **sampling, pad_token_id=tokenizer.eos_token_id)
    new = written[:, inputs.input_ids.shape[1] :]
    return (new == tokenizer.eos_token_id).any(1).float().mean().item()


@torch.no_grad()
def judge(job: Job, name: str, weights: Path | str, data: Path) -> dict[str, float]:
    tokenizer = tokenizer_of(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).eval()
    unrelated = (data / "wikitext2_test.txt").read_text("utf-8")[:10_000]
    figures = {"unrelated": text_loss(model, tokenizer, unrelated, 1)}
    if job.more_text:
        return figures | {"held out": text_loss(model, tokenizer, job.more_text, HELD_OUT_WINDOWS)}
    pairs = [prompt_and_reply(tokenizer, turns) for turns in job.held_out]
    figures["held out"], exact = reply_figures(model, pairs)
    if job.has_answers:  # an exact answer includes its end
        return figures | {"exact": exact}
    return figures | {"ended": share_ended(model, tokenizer, [prompt for prompt, _ in pairs[:SAMPLES]])}


def measure(train: Callable[..., None], job: Job, name: str, data: Path, seeds: int, **settings: object) -> dict:
    """Train one side on one job with each seed, and return the means of its figures."""
    runs = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            train(job, name, seed, Path(folder), **settings)
            seconds = time.process_time() - began
            runs.append(judge(job, name, Path(folder) / "model", data) | {"seconds": seconds})
    return {figure: statistics.mean(run[figure] for run in runs) for figure in runs[0]}


# The table


def score(job_name: str, name: str, data: Path, seeds: int, variants: list[str]) -> None:
    """Print a job's rows."""
    job = JOBS[job_name](data)
    base = judge(job, name, name, data)

    def cost(figures: dict[str, float]) -> float:
        return figures["held out"] + FORGETTING_WEIGHT * (figures["unrelated"] - base["unrelated"])

    def show(side: str, figures: dict[str, float], remark: str = "") -> None:
        forms = {"held out": ".3f", "unrelated": ".3f", "ended": ".0%", "exact": ".0%", "seconds": ".0f"}
        cells = [format(figures[figure], form) if figure in figures else "" for figure, form in forms.items()]
        row(job_name, side, f"{cost(figures):.3f}", *cells, remark)

    show("base", base)
    rates = PEERS_RATES.get(transformers.AutoConfig.from_pretrained(name).model_type, USUAL_PEERS_RATES)
    peers = {lr: measure(train_theirs, job, name, data, seeds, lr=lr) for lr in rates}
    best_rate = min(peers, key=lambda lr: cost(peers[lr]))
    show(f"Trainer at {best_rate:g}", peers[best_rate])
    for side in ["gpt2nb", *variants]:
        ours = measure(train_ours, job, name, data, seeds, **VARIANTS.get(side, {}))
        show(side, ours, verdict(ours["held out"] < base["held out"] and cost(ours) <= cost(peers[best_rate])))


if __name__ == "__main__":
    options = arguments(__doc__, model="distilgpt2", jobs=",".join(JOBS), variants="", seeds=1, data=corpus(""))
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    introduce("transformers")
    header("Job", "", "Cost", "Held-out loss", "Unrelated loss", "Samples that end", "Exact answers", "Seconds", "")
    for job_name in options.jobs.split(","):
        score(job_name, options.model, options.data, options.seeds, list(filter(None, options.variants.split(","))))

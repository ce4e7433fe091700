"""Does the user get a good model? Five jobs with default settings, each judged on text that the run never saw.

Each job is trained by gpt2nb and by transformers' Trainer, once for each seed, in a fresh process on one thread. The
saved model is then judged by plain transformers. `--release FOLDER` adds the gpt2nb of another checkout.

The Trainer has its own defaults: 3 epochs, batches of 8, a rate of 5e-5. Text is cut into blocks of 128 tokens, as in
its guide to causal language modelling. Dialogues are padded, one to a row, in gpt2nb's turn format.

Results are kept in the file `--results`, and what is there is not run again.
"""

import json
import random
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from common import arguments, corpus, header, in_fresh_process, introduce, row, verdict

END = "<|endoftext|>"
WINDOW, BLOCK = 1024, 128
HELD_OUT_WINDOWS = 2
SAMPLES, SAMPLE_TOKENS = 12, 48
VARIANTS = {
    "lora": {"lora": 16},
    "int8": {"lora": 16, "quantize": "int8"},
    "nf4": {"lora": 16, "quantize": "nf4"},
    "replay": {"replay": 0.2},
}
"""Further `--sides`: gpt2nb with these settings. An adapter is judged as peft opens it, on the exact model."""
ANIMALS = ["fox", "horse", "rabbit", "sheep", "goat", "mouse", "dog", "cat"]
COLOURS = ["red", "brown", "white", "black", "grey", "yellow"]


@dataclass
class Job:
    """A file as a user would bring it, the same data for the Trainer, and what to judge the model on."""

    file_name: str
    content: str
    documents: list[str]
    """For the Trainer."""
    held_out: list[tuple[str, str]] = field(default_factory=list)
    """Prompts, each with the text that should follow. Empty for a continuous text."""
    more_text: str = ""
    """Other pages of a continuous text."""
    is_dialogue: bool = False
    has_answers: bool = False
    bot: str | None = None


# The jobs


def chapters(data: Path) -> list[str]:
    return re.split(r"(?=CHAPTER [IVX]+\.)", (data / "alice.txt").read_text("utf-8-sig"))[1:]


def orders(data: Path) -> list[list[str]]:
    lines = (data / "coffee_orders.jsonl").read_text("utf-8").splitlines()
    return [[message["content"] for message in json.loads(line)["messages"]] for line in lines]


def page(data: Path, options: dict) -> Job:
    text = chapters(data)[3][:4000]
    return Job("page.txt", text, [text], more_text=chapters(data)[10])


def book(data: Path, options: dict) -> Job:
    text = "".join(chapters(data)[: options["chapters"]])
    return Job("book.txt", text, [text], more_text=chapters(data)[10])


def records(data: Path, options: dict) -> Job:
    """The first line of each order."""
    lines = [turns[0] for turns in orders(data)]
    known = lines[:200]
    unseen = [line for line in lines[200:] if line not in known][:100]
    content = "\n".join(json.dumps({"text": line}) for line in known)
    return Job("orders.jsonl", content, known, held_out=[(END, line + END) for line in unseen])


def instructions(data: Path, options: dict) -> Job:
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
    pairs = [(f"{task['instruction']}\n\n{task['input']}{END}", task["output"] + END) for task in tasks]
    content = "\n".join(map(json.dumps, tasks[:28]))
    documents = [prompt + reply for prompt, reply in pairs[:28]]
    return Job("tasks.jsonl", content, documents, held_out=pairs[28:], is_dialogue=True, has_answers=True)


def chat(data: Path, options: dict) -> Job:
    """The orders as a messaging app would export them, one a day. The barista's voice is learned."""
    dialogues = [turns for turns in orders(data) if len(turns) % 2 == 0 and not any("\n" in turn for turn in turns)]
    lines = []
    for day, turns in enumerate(dialogues[:60]):
        when = date(2024, 1, 13) + timedelta(day)
        for minute, turn in enumerate(turns):
            lines.append(f"{when:%d/%m/%Y}, 09:{minute:02} - {('Guest', 'Barista')[minute % 2]}: {turn}")
    held_out = [
        (END.join(turns[:index]) + END, turns[index] + END)
        for turns in dialogues[60:90]
        for index in range(1, len(turns), 2)
    ]
    documents = [END.join(turns) + END for turns in dialogues[:60]]
    return Job("chat.txt", "\n".join(lines), documents, held_out=held_out, is_dialogue=True, bot="Barista")


JOBS = {make.__name__: make for make in (page, book, records, instructions, chat)}


# Training


def train_ours(job: Job, name: str, seed: int, folder: Path, **settings: object) -> None:
    import gpt2nb

    path = folder / job.file_name
    path.write_text(job.content, "utf-8")
    data = gpt2nb.read_dialogues(path, bot=job.bot) if job.bot else path
    # None of these changes what is learned. In the caller's process, the time can be counted.
    quiet = {"device": "cpu", "workers": 0, "precision": "fp32", "progress": False, "prompt": False}
    run = gpt2nb.finetune(name, data, folder / "run", seed=seed, **quiet, **settings)
    if not settings.get("lora"):
        run.model.save(folder / "model")
        return
    from peft import AutoPeftModelForCausalLM

    adapted = AutoPeftModelForCausalLM.from_pretrained(run.save_adapter(folder / "adapter"), dtype=torch.float32)
    adapted.merge_and_unload().save_pretrained(folder / "model")


def train_theirs(job: Job, name: str, seed: int, folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = END
    if job.is_dialogue:
        rows = tokenizer(job.documents).input_ids
    else:
        ids = tokenizer(END + END.join(job.documents) + END).input_ids
        rows = [ids[start : start + BLOCK] for start in range(0, len(ids) - 1, BLOCK)]
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.TrainingArguments(folder / "run", seed=seed, use_cpu=True, save_strategy="no", report_to=[]),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows],
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),  # which leaves only the padding out of the loss
    )
    trainer.train()
    trainer.save_model(folder / "model")


# Judging


def text_loss(model, tokenizer, text: str, windows: int) -> float:
    ids = torch.tensor(tokenizer(text).input_ids[: windows * WINDOW])
    return statistics.mean(model(window[None], labels=window[None]).loss.item() for window in ids.view(windows, -1))


def reply_figures(model, tokenizer, pairs: list[tuple[str, str]]) -> tuple[float, float]:
    """Return the loss of the replies, and the share of them that greedy decoding gives exactly."""
    losses, exact = [], []
    for prompt, reply in pairs:
        before, wanted = tokenizer([prompt, reply]).input_ids
        logits = model(torch.tensor([before + wanted[:-1]]), logits_to_keep=len(wanted)).logits[0]
        losses += F.cross_entropy(logits, torch.tensor(wanted), reduction="none").tolist()
        exact.append(logits.argmax(-1).tolist() == wanted)
    return statistics.mean(losses), statistics.mean(exact)


def share_ended(model, tokenizer, prompts: list[str]) -> float:
    """Return the share of samples that end by themselves, with gpt2nb's default sampling."""
    torch.manual_seed(0)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 50, "max_new_tokens": SAMPLE_TOKENS}
    written = model.generate(**inputs, **sampling, pad_token_id=tokenizer.eos_token_id)
    new = written[:, inputs.input_ids.shape[1] :]
    return (new == tokenizer.eos_token_id).any(1).float().mean().item()


@torch.no_grad()
def judge(job: Job, name: str, weights: Path | str, data: Path) -> dict[str, float]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = END
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).eval()
    unrelated = (data / "wikitext2_test.txt").read_text("utf-8")[:10_000]
    figures = {"unrelated": text_loss(model, tokenizer, unrelated, 1)}
    if job.more_text:
        return figures | {"held out": text_loss(model, tokenizer, job.more_text, HELD_OUT_WINDOWS)}
    figures["held out"], exact = reply_figures(model, tokenizer, job.held_out)
    figures["ended"] = share_ended(model, tokenizer, [prompt for prompt, _ in job.held_out[:SAMPLES]])
    return figures | ({"exact": exact} if job.has_answers else {})


def measure(job_name: str, side: str, seed: int, options: dict) -> dict[str, float]:
    """Train one side on one job, and judge the result."""
    torch.set_num_threads(1)
    data, name = Path(options["data"]), options["model"]
    job = JOBS[job_name](data, options)
    if side == "base":
        return judge(job, name, name, data)
    if side == "release":
        for module in [each for each in sys.modules if each.partition(".")[0] == "gpt2nb"]:
            del sys.modules[module]
        sys.path.insert(0, options["release"])
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        train = train_theirs if side == "Trainer" else train_ours
        train(job, name, seed, Path(folder), **VARIANTS.get(side, {}))
        seconds = time.process_time() - began
        return judge(job, name, Path(folder) / "model", data) | {"seconds": seconds}


# The table


def cell(runs: list[dict[str, float]], figure: str, form: str) -> str:
    values = [run[figure] for run in runs if figure in run]
    return format(statistics.mean(values), form) if values else ""


def show(job: str, runs: dict[str, list[dict[str, float]]]) -> None:
    """Print a job's rows. gpt2nb must beat the base with every seed, and lose to no side by more than the spread."""
    losses = {side: [run["held out"] for run in each] for side, each in runs.items()}
    for side, each in runs.items():
        held_out = cell(each, "held out", ".3f")
        if len(each) > 1:
            held_out += f" ({min(losses[side]):.3f} to {max(losses[side]):.3f})"
        if side == "gpt2nb" and "base" in losses:
            ours = losses[side]
            beats_base = max(ours) < losses["base"][0]
            held_out += ", " + verdict(beats_base and all(min(ours) <= max(other) for other in losses.values()))
        others = [("unrelated", ".3f"), ("ended", ".0%"), ("exact", ".0%"), ("seconds", ".0f")]
        row(job, side, held_out, *(cell(each, *figure) for figure in others))


def main() -> None:
    options = arguments(
        __doc__,
        model="distilgpt2",
        jobs=",".join(JOBS),
        sides="base,Trainer,release,gpt2nb",
        seeds=3,
        chapters=3,
        release="",
        results="scorecard.json",
        data=str(corpus("")),
    )
    introduce("transformers")
    sides = [side for side in options.sides.split(",") if side != "release" or options.release]
    path = Path(options.results)
    results = json.loads(path.read_text("utf-8")) if path.exists() else {}
    header("Job", "", "Held-out loss", "Unrelated loss", "Samples that end", "Exact answers", "Seconds")
    for job in options.jobs.split(","):
        runs = {side: [] for side in sides}
        for side in sides:
            for seed in range(1 if side == "base" else options.seeds):
                key = f"{options.model} {job} {side} {seed}"
                if key not in results:
                    results[key] = in_fresh_process(measure, job, side, seed, vars(options))
                    path.write_text(json.dumps(results, indent=1), "utf-8")
                runs[side].append(results[key])
        show(job, runs)


if __name__ == "__main__":
    main()

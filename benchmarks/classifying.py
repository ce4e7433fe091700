"""A classifier of Banking77's 77 intents from 20 examples each, beside two usual ones, and what asking it costs.

--only takes "ours", "tfidf" or "distilbert". The peers need scikit-learn and transformers. Times are processor time.
"""

import csv
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from common import arguments, corpus, header, introduce, row, spread, verdict

import gpt2nb

Table = list[dict[str, str]]
Guesses = list[tuple[str, float]]  # for each test row, the likeliest label and its probability


def table(path: Path) -> Table:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def few_of_each(rows: Table, count: int) -> Table:
    rows = random.Random(0).sample(rows, len(rows))
    labels = sorted({each["category"] for each in rows})
    chosen = [each for label in labels for each in [each for each in rows if each["category"] == label][:count]]
    return random.Random(0).sample(chosen, len(chosen))


def tfidf(train: Table, texts: list[str]) -> Guesses:
    """Word and character n-grams, with little regularisation, which suits so few examples."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LogisticRegression(C=100, max_iter=1000))
    model.fit([each["text"] for each in train], [each["category"] for each in train])
    return [(model.classes_[each.argmax()], each.max()) for each in model.predict_proba(texts)]


def distilbert(train: Table, texts: list[str], epochs: int = 8, batch_size: int = 16) -> Guesses:
    import transformers

    name = "distilbert/distilbert-base-uncased"
    labels = sorted({each["category"] for each in train})
    torch.manual_seed(0)
    encode = partial(transformers.AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels)).train()
    batches = []
    for epoch in range(epochs):  # rows of like length share a batch, which saves time
        jitter = random.Random(epoch)
        rows = sorted(train, key=lambda each: len(each["text"]) * jitter.uniform(0.7, 1.3))
        parts = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        batches += jitter.sample(parts, len(parts))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in batches:
        wanted = torch.tensor([labels.index(each["category"]) for each in batch])
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**encode([each["text"] for each in batch]), labels=wanted).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        logits = [model(**encode(texts[start : start + 16])).logits for start in range(0, len(texts), 16)]
    return [(labels[int(each.argmax())], float(each.max())) for each in torch.cat(logits).softmax(1)]


def ours(name: str, out: str, train: Table, texts: list[str]) -> Guesses:
    data = gpt2nb.read_dialogues(train, prompt="text", response="category")
    model = gpt2nb.finetune(name, data, out, workers=0, progress=False).model
    return [max(each.items(), key=lambda pair: pair[1]) for each in model.probabilities(texts)]


def seconds(call: Callable[[], object]) -> float:
    began = time.process_time()
    call()
    return time.process_time() - began


def costs(run: gpt2nb.Run, test: Table, rounds: int) -> None:
    """Time each call in turns with a plain `ask` of the same questions."""
    model = run.model
    questions = [each["text"] for each in test]
    calls = {
        "`ask` with 10 choices": (partial(model.ask, questions, choices=model.labels[::8]), 2),
        "`ask` with 77 choices": (partial(model.ask, questions, choices=model.labels), 4),
        "`probabilities`": (partial(model.probabilities, questions), None),
        "`evaluate`": (lambda: gpt2nb.open_run(run.out).evaluate(test), 3),
        "`evaluate(base=False)`": (partial(run.evaluate, test, base=False), 3),
    }
    plain = []
    ratios: dict[str, list[float]] = {name: [] for name in calls}
    model.ask(questions[:32])
    for _ in range(rounds):
        plain.append(seconds(partial(model.ask, questions)))
        for name, (call, _) in calls.items():
            ratios[name].append(seconds(call) / plain[-1])
    print(f"\nA plain ask of {len(questions)} questions takes {statistics.median(plain):.1f} s.\n")
    header("Call", "Times a plain `ask`", "Target")
    for name, (_, most) in calls.items():
        median = statistics.median(ratios[name])
        row(name, f"{median:.2f} ({spread(ratios[name])})", f"{most}: {verdict(median <= most)}" if most else "")


def main() -> None:
    options = arguments(__doc__, model="distilgpt2", each=20, only="", out="", timed=400, rounds=3)
    introduce("transformers", "scikit-learn")
    train = few_of_each(table(corpus("banking77_train.csv")), options.each)
    test = table(corpus("banking77_test.csv"))
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or scratch
        classifiers = {"tfidf": tfidf, "distilbert": distilbert, "ours": partial(ours, options.model, out)}
        header("Classifier", "Accuracy", "Mean confidence", "Seconds to train and test")
        for name in [options.only] if options.only else classifiers:
            began = time.process_time()
            guesses = classifiers[name](train, [each["text"] for each in test])
            accuracy = statistics.fmean(label == each["category"] for (label, _), each in zip(guesses, test))
            confidence = statistics.fmean(probability for _, probability in guesses)
            row(name, f"{accuracy:.1%}", f"{confidence:.1%}", f"{time.process_time() - began:.0f}")
        if options.only in ("", "ours") and options.rounds:
            costs(gpt2nb.open_run(out), random.Random(0).sample(test, options.timed), options.rounds)


if __name__ == "__main__":
    main()

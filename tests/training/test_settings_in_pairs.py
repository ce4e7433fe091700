"""Any one or two settings either work from the call to the loaded model, or are refused at once with a remedy."""

import itertools
import math
import random
import re

import families
import pytest
import tiny

import gpt2nb
from gpt2nb.settings import NAMES

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
VALUES = {
    "steps": 3,
    "epochs": 0.3,
    "minutes": 0.002,
    "batch_size": 1,
    "context": 48,
    "lr": 1e-3,
    "warmup": 0.0,
    "weight_decay": 0.0,
    "clip": 0.5,
    "dropout": 0.1,
    "seed": 5,
    "optimizer": "adafactor",
    "lora": 2,
    "step_in_backward": True,
    "shortlist": True,
    "freeze": "embeddings",
    "quantize": "nf4",
    "replay": 0.2,
    "head": "double",
    "replies_only": False,
    "speakers": ("U: ", "B: "),
    "memorize": True,
    "candidates": 2,
    "choice_weight": 0.5,
    "validation": 0.3,
    "eval_every": 1,
    "patience": 1,
    "save_every": 1,
    "save_minutes": 0.001,
    "prompt": "the",
    "precision": "bf16",
    "memory": "20GiB",
    "micro_batch": 1,
    "loss_chunk": 7,
    "recompute": 1,
    "selective": 1,
    "compile": False,  # test_fusing.py turns it on
}
DATA = {"text": tiny.TEXT, "records": tiny.RECORDS, "dialogues": tiny.DIALOGUES}
LENGTHS = ("steps", "epochs", "minutes")
PAIRS = list(itertools.combinations(VALUES, 2))
random.Random(0).shuffle(PAIRS)
QUICK_PAIRS, SLOW_PAIRS = 15, 100


def remedied(message, data, settings):
    """Do what a refusal says."""
    if "is for dialogues" in message or "Add dialogues" in message:
        return tiny.DIALOGUES, settings
    if found := re.search(r"Leave `(\w+)` out|Lower batch_size in place of (micro_batch)", message):
        return data, {name: value for name, value in settings.items() if name not in found.groups()}
    if found := re.search(r"Pass (lora)=(16)|Pass a (batch_size) of (2)", message):
        name, value = filter(None, found.groups())
        return data, settings | {name: int(value)}
    assert "Give just one" in message, f"no remedy: {message}"
    return data, dict(list(settings.items())[1:])


def test_every_setting_is_tried():
    assert {*VALUES, "workers", "device", "objective", "beta", "anchor", "samples", "max_new_tokens"} == set(NAMES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", [{"objective": "dpo"}, {"reward": lambda answer, _: len(answer)}], ids=["dpo", "reward"]
)
def test_each_objective_takes_each_setting_or_names_it(objective):
    pairs = [{"prompt": each[:12], "chosen": "yes", "rejected": "no"} for each in tiny.RECORDS[:12]]
    for name, value in VALUES.items():
        settings = {"context": 64, "batch_size": 2, "steps": None if name in LENGTHS else 2, name: value}
        if name in ("head", "memorize", "replies_only", "shortlist") or (name == "replay" and "reward" in objective):
            with pytest.raises(gpt2nb.Error, match=f"{name} .*not go with"):
                tiny.finetune(name, pairs, **objective, **settings)
        else:
            run = tiny.finetune(name, pairs, **objective, **settings, **{"lora": 2} if name == "quantize" else {})
            assert run.losses and all(map(math.isfinite, run.losses)), name


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    llama = families.folder("llama", families.TEMPLATE, name=folder / "llama", num_hidden_layers=1)
    return [tiny.model(n_layer=1, n_positions=128).save(folder / "gpt2"), llama]


@pytest.mark.parametrize(
    "names",
    [
        *((name,) for name in VALUES),
        *PAIRS[:QUICK_PAIRS],
        *(pytest.param(pair, marks=pytest.mark.slow) for pair in PAIRS[QUICK_PAIRS:SLOW_PAIRS]),
    ],
    ids="+".join,
)
def test_it_works_or_is_refused_before_the_first_step(names, models):
    rng = random.Random("+".join(names))
    model = rng.choice(models)
    data = DATA[rng.choice(list(DATA))]
    settings = {name: VALUES[name] for name in names}
    events = []

    def call():
        length = {} if settings.keys() & LENGTHS else {"steps": 2}
        quiet = {"workers": 0, "device": "cpu", "progress": False, "on_event": events.append}
        return gpt2nb.finetune(model, data, **quiet, **length, **settings)

    for _ in range(3):  # each setting may need a remedy, and so may the two together
        try:
            run = call()
            break
        except gpt2nb.Error as error:
            assert events == []
            data, settings = remedied(str(error), data, settings)
    else:
        run = call()
    assert all(map(math.isfinite, run.losses))
    assert math.isfinite(run.evaluate(max_new_tokens=1).after["loss"])
    loaded = gpt2nb.load(run.model.save("saved"))
    assert loaded.perplexity("the owl waits") == pytest.approx(run.model.perplexity("the owl waits"), rel=1e-3)
    again = call()
    assert (again.out, again.resumed_from, again.losses) == (run.out, len(run.losses), run.losses)

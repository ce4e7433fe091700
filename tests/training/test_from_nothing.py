import json
import math
import random

import pytest
import tiny
import tokenizers
import torch

import gpt2nb
from gpt2nb.data.vocabulary import learn_merges

SMALL = {"layers": 1, "heads": 2, "width": 32, "context": 32}
HERE = {"workers": 0, "device": "cpu", "progress": False, "prompt": False}
MANY_SCRIPTS = ["El búho ve al zorro. 猫が魚を見る。 Сова видит лису 🦉\n" * 20]
UNSEEN = "Ωmega\t鳥 🦊"


@pytest.mark.parametrize("vocabulary", ["characters", 290])
def test_it_spells_any_text_and_transformers_opens_it(vocabulary, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("gpt2nb.api.new.fetch", None)  # nothing is downloaded
    model, line = gpt2nb.new(MANY_SCRIPTS, **SMALL, vocabulary=vocabulary), MANY_SCRIPTS[0][:40]
    assert model.tokens(line) == list(line) if vocabulary == "characters" else len(model.tokenizer) == 290
    assert "".join(model.tokens(UNSEEN)) == UNSEEN
    folder = model.save("saved")
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(line + UNSEEN)
    assert ids == model.tokenizer.encode(line + UNSEEN)
    theirs, row = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor([ids[:32]])
    torch.testing.assert_close(theirs(row).logits, model.module(row).logits)


def test_it_takes_dialogues_and_the_vocabulary_of_gpt2(tokenizer, monkeypatch):
    assert gpt2nb.new(gpt2nb.read_dialogues([["¿Qué?", "Sí."]]), **SMALL).tokens("¿Sí") == ["¿", "S", "í"]
    monkeypatch.setattr(
        "gpt2nb.api.new.fetch", lambda _, weights: gpt2nb.model.hub.fetch("distilgpt2", weights=weights)
    )
    assert gpt2nb.new(tiny.TEXT, **SMALL, vocabulary="gpt2").tokenizer.encode(UNSEEN) == tokenizer.encode(UNSEEN)


def test_merges_are_those_of_the_librarys_trainer():
    texts = [*MANY_SCRIPTS, *tiny.RECORDS, "aaaaaaa isn't 1234"]
    assert learn_merges(["abab abc"], 9) == [("a", "b")]
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(min_frequency=2, show_progress=False))
    assert list(map(list, learn_merges(texts, 1000))) == json.loads(engine.to_str())["model"]["merges"]
    with pytest.warns(gpt2nb.Notice, match="repeats too little for 5,000"):
        gpt2nb.new(tiny.TEXT, **SMALL, vocabulary=5000)


def test_the_defaults_learn_and_the_same_call_resumes():
    def call(**more):
        return gpt2nb.finetune(gpt2nb.new(tiny.TEXT, **SMALL, vocabulary=260), tiny.TEXT, **HERE, **more)

    stopped, run = call(on_event=tiny.stop_at(20)), call()
    assert run.out == stopped.out and run.resumed_from == 20 and len(run.losses) == 200
    assert run.validation_losses[0] == pytest.approx(math.log(260), abs=0.3) and run.validation_losses[200] < 1.5
    assert call().resumed_from == 200


def test_only_a_model_that_has_learned_nothing_gets_those_defaults():
    def settings(start, **given):
        return (run := gpt2nb.finetune(start, tiny.TEXT, steps=2, **HERE, **given)).settings, run

    model = gpt2nb.new(tiny.TEXT, **SMALL | {"context": 64})
    chosen, run = settings(model.save("fresh"))
    assert (chosen["lr"], chosen["context"]) == (5e-3, 64) and settings(model, lr=1e-4)[0]["lr"] == 1e-4
    trained_rate = settings(run.model)[0]["lr"]
    assert trained_rate == settings(run.model.save("trained"))[0]["lr"] < chosen["lr"] / 10
    with pytest.warns(gpt2nb.Notice, match="only the first 16 positions"):
        settings(model, context=16)
    with pytest.raises(gpt2nb.Error, match="Leave `lora` out"):
        settings(model, lora=2)
    model.module.load_state_dict(run.model.module.state_dict())  # as a loop of the user's own would
    assert settings(model)[0]["lr"] == settings(model.save("own"))[0]["lr"] == trained_rate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3}, "Try width=129"),
        ({"layers": 0}, "layers must be"),
        ({"context": 2.5}, "context must be"),
        ({"vocabulary": 100}, "from 257"),
        ({"vocabulary": "words"}, "'characters', 'gpt2' or a number"),
        ({"layers": 1000, "width": 2**16}, "Lower width"),
    ],
)
def test_bad_sizes_are_named(options, message):
    with pytest.raises(gpt2nb.Error, match=message):
        gpt2nb.new(tiny.TEXT, **options)


@pytest.mark.slow
def test_on_a_short_text_validation_finds_the_early_best_of_a_long_run():
    noise = ["".join(random.Random(0).choices("abcdefghijklmnop", k=400))]
    options = {"data": noise, "steps": 2000, "warmup": 0, "lr": 1e-2, "on_event": tiny.stop_at(80)}
    usual, every_step = tiny.finetune(**options), tiny.finetune(**options, eval_every=2)
    best = min(every_step.validation_losses.values())
    assert min(usual.validation_losses.values()) < best + 0.1 < every_step.validation_losses[80] - 0.2
    assert len(usual.validation_losses) < 12


def test_its_plan_has_the_settings_that_its_run_takes():
    text = [" ".join(tiny.RECORDS * 30)]
    model = gpt2nb.new(text, **SMALL | {"context": 300})
    forecast = gpt2nb.plan(model, steps=1, out="run", **HERE)
    run = gpt2nb.finetune(model, text, steps=1, out="run", **HERE)
    assert (run.settings["batch_size"], run.settings["context"]) == (16, 300)
    assert forecast.job.settings.learning.items() <= run.settings.items()
    with pytest.raises(gpt2nb.Error, match="untrained"):
        gpt2nb.plan(model, lora=8)
    assert "lora" not in gpt2nb.plan(model, memory="1MiB").advice()

import json
import math
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import gpt2nb
from gpt2nb.api.evaluation.evaluate import Judge
from gpt2nb.api.evaluation.report import margin_of_mean, wilson_interval

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
TABLE = [[f"{first} {second}?", "hi" if second < "e" else "<b>$"] for first in tiny.ANIMALS for second in tiny.ANIMALS]
SHORT = {"max_new_tokens": 6}


def taught(out="run", start=None, **settings):
    data = gpt2nb.read_dialogues(TABLE)
    return tiny.finetune(out, data, start, **{"steps": 25, "lr": 0.01, "validation": 0.3, "eval_every": 5, **settings})


def by_hand(model, pairs):
    total = count = 0
    for prompt, reply in pairs:
        before, wanted = ([*model.tokenizer.encode(text), model.tokenizer.eos_id] for text in (prompt, reply))
        logits = model.module(torch.tensor([before + wanted])).logits[0, len(before) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum").item()
        count += len(wanted)
    answers = [model.chat(prompt, reset=True, temperature=0, **SHORT) for prompt, _ in pairs]
    exact = [answer == reply for answer, (_, reply) in zip(answers, pairs)]
    figures = {"loss": total / count, "exact_match": sum(exact) / len(pairs)}
    return figures | {"score": sum(map(len, answers)) / len(pairs)}, answers


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"batch_size": 7}, {"lora": 4, "lr": 0.03}], ids=str)
def test_the_figures_equal_a_count_by_hand(settings):
    base = tiny.model()
    run = taught(start=base, **settings)
    for data in (None, [[f"an {prompt}", reply] for prompt, reply in TABLE[::2]]):
        result = run.evaluate(data, score=lambda answer, expected: len(answer), **SHORT)
        pairs = [[each["prompt"], each["expected"]] for each in result.examples]
        assert pairs == data if data else 5 < len(pairs) < 15
        for when, model in (("before", base), ("after", run.model)):
            figures, answers = by_hand(model, pairs)
            assert getattr(result, when) == pytest.approx(figures, rel=1e-4)
            assert [each[when] for each in result.examples] == answers
        if data is None:
            assert result.before["loss"] == pytest.approx(run.validation_losses[0], rel=1e-4)
            assert result.after["loss"] == pytest.approx(min(run.validation_losses.values()), rel=1e-4)
    assert result.after["loss"] < result.before["loss"]


@pytest.mark.parametrize("start", ["folder", "run", "lora"])
def test_a_reopened_run_finds_its_data_and_its_base(start):
    folder = tiny.model().save("base")
    if start == "run":
        folder = tiny.finetune("first", start=folder).out
    fresh = taught(start=folder, steps=4, lora=2 if start == "lora" else None).evaluate(**SHORT)
    if start == "lora":
        shutil.rmtree(folder)
    shutil.move("run", "moved")
    again = gpt2nb.open_run("moved").evaluate(**SHORT)
    assert (again.before, again.after, again.examples) == (fresh.before, fresh.after, fresh.examples)
    assert not any(b"badger" in each.read_bytes() for each in Path("moved/checkpoints").rglob("*.json*"))


def test_a_base_that_has_changed_is_not_taken_for_the_runs():
    base = tiny.model()
    run = taught(start=base.save("base"), steps=2)
    wanted = run.evaluate(**SHORT).before
    tiny.model(seed=1).save("base")
    with pytest.raises(gpt2nb.Error, match=r"gone or has changed.*base="):
        run.evaluate()
    assert run.evaluate(base=base, **SHORT).before == wanted
    with pytest.raises(gpt2nb.Error, match="other sizes"):
        run.evaluate(base=tiny.model(n_layer=1))


def test_a_lora_runs_base_shares_the_results_weights_and_has_its_added_tokens_as_they_began(monkeypatch):
    base = tiny.model()
    base.add_tokens(["hi"])
    run = taught(start=base, lora=2, steps=5, lr=0.05)
    seen = {}
    monkeypatch.setattr("gpt2nb.api.run.Judge", lambda models, *rest: seen.update(models) or Judge(models, *rest))
    weights = {name: each.clone() for name, each in run.model.module.state_dict().items()}
    assert run.evaluate(**SHORT).before["loss"] == pytest.approx(run.validation_losses[0], rel=1e-4)
    before, after = ({each.data_ptr() for each in seen[when].module.transformer.h.parameters()} for when in seen)
    assert after < before
    assert all(torch.equal(each, weights[name]) for name, each in run.model.module.state_dict().items())


@pytest.mark.parametrize("settings", [{"head": "double"}, {"speakers": ("A: ", "B: "), "replies_only": False}], ids=str)
def test_dialogues_of_several_turns_are_judged_in_the_runs_format(settings):
    base = tiny.model()
    run = tiny.finetune("run", tiny.DIALOGUES[:12], base, context=64, validation=tiny.DIALOGUES[12:], **settings)
    result = run.evaluate(**SHORT)
    first = next(each for each in run.history if each["kind"] == "validation")
    assert result.before["loss"] == pytest.approx(first.get("reply_loss", first["loss"]), rel=1e-4)
    later = next(each for each in result.examples if len(each["history"]) == 2)
    run.model.conversation.turns = later["history"]
    assert later["after"] == run.model.chat(later["prompt"], temperature=0, **SHORT)
    assert base.module.config == tiny.model().module.config


def test_plain_text_gives_the_loss_and_samples():
    run = tiny.finetune("run", start=tiny.model().save("base"), eval_every=2)
    result = gpt2nb.open_run("run").evaluate()
    assert result.before == pytest.approx({"loss": run.validation_losses[0]}, rel=1e-4)
    assert result.after == pytest.approx({"loss": min(run.validation_losses.values())}, rel=1e-4)
    assert all(each["prompt"] + each["expected"] in tiny.TEXT[0] for each in result.examples)
    assert "Samples" in result._repr_html_() and "picked the run's best step" in repr(result)
    assert "trained on this data" in repr(run.evaluate(tiny.TEXT))
    assert "memorised" in repr(run.evaluate([tiny.TEXT[0][:400]]))
    assert "memorised" not in repr(run.evaluate(["Quite other words. " * 9]))
    with pytest.raises(gpt2nb.Error, match="plain text"):
        run.evaluate(score=max)


def test_the_card_has_the_misses_first_a_confusion_table_and_what_was_trained_on():
    taught(start=tiny.model().save("base"))
    run = gpt2nb.open_run("run")
    assert "memorised" not in repr(run.evaluate(**SHORT))
    result = run.evaluate([*TABLE, ["a newt?", "hi"], ["an owl?", "hi"]], **SHORT)
    html = result._repr_html_()
    held_out = len(json.loads(Path("run/held-out.json").read_text("utf-8"))["dialogues"])
    assert f"trained on {36 - held_out} of these 38 replies" in html and "picked" not in html
    assert "expected ↓" in html and "<b>$" not in html and "&lt;b&gt;<span>$</span>" in html
    assert 0 < len(result.misses) < len(result.examples) == held_out + 2 and html.rfind("✗") < (html + "✓").find("✓")


def test_what_it_refuses():
    run = taught(steps=1, validation=0)
    with pytest.raises(gpt2nb.Error, match="held out no data"):
        run.evaluate()
    with pytest.raises(gpt2nb.Error, match="finite number, not nan"):
        run.evaluate(TABLE[:2], score=lambda *_: math.nan, **SHORT)
    Path("run/held-out.json").write_text("[", "utf-8")
    with pytest.raises(gpt2nb.Error, match="same finetune call again"):
        gpt2nb.open_run("run").evaluate()


def test_the_intervals():
    assert wilson_interval(27 / 30, 30) == pytest.approx((0.744, 0.965), abs=1e-3)
    assert wilson_interval(0, 30) == pytest.approx((0, 0.114), abs=1e-3)
    assert margin_of_mean([1, 2, 3, 4, 5], [1] * 5) == pytest.approx(1.96 * math.sqrt(2.5 / 5))


@pytest.mark.parametrize("best", ["near", "-far", None])
def test_train_picks_its_best_model_by_a_metric_also_after_resuming(best):
    def metrics(net, batch):
        distance = (net.weight - 0.3).abs().sum()
        return {"near": -distance, "far": distance}

    def train(**settings):
        net = torch.nn.Linear(1, 1, bias=False)
        net.weight.data.zero_()
        usual = {"workers": 0, "device": "cpu", "progress": False, "eval_every": 1, "lr": 0.1, "best": best}
        loss = lambda net, x: (net(x) - x).square().mean()  # noqa: E731
        return gpt2nb.train(net, torch.ones(20, 1), loss, "run", metrics=metrics, resume=True, **usual | settings), net

    train(steps=6)
    run, net = train(steps=14)
    distances = [each["far"] for each in tiny.field(run, "metrics", "validation")]
    found = abs(gpt2nb.open_run("run", net).model.weight.item() - 0.3)
    assert found == pytest.approx(min(distances) if best else distances[-1], abs=1e-6)
    assert distances[-1] > min(distances) + 0.1
    with pytest.raises(gpt2nb.Error, match="metric for the best model was"):
        train(steps=20, best="far")
    shutil.rmtree("run")
    with pytest.raises(gpt2nb.Error, match="names no metric.*near, far"):
        train(steps=2, best="naer")


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_saving_in_16_bits(name, dtype):
    transformers = pytest.importorskip("transformers")
    model = tiny.model()
    model.save("half", dtype=name)
    assert {each.dtype for each in load_file("half/model.safetensors").values()} == {dtype}
    assert transformers.AutoModelForCausalLM.from_pretrained("half", dtype="auto").dtype == dtype
    loaded = gpt2nb.load("half").module.state_dict()
    torch.testing.assert_close(loaded, model.module.state_dict(), rtol=torch.finfo(dtype).eps, atol=1e-7)


def test_what_save_refuses():
    model = tiny.model()
    for name, message in (("model.gguf", "convert_hf_to_gguf.py model "), ("M.PT", "model.safetensors")):
        with pytest.raises(gpt2nb.Error, match=message):
            model.save(name)
    with pytest.raises(gpt2nb.Error, match="dtype must be"):
        model.save("model", dtype="int8")
    model.module.output_weight.data[0, 0] = -1e5
    with pytest.raises(gpt2nb.Error, match="beyond 65,504.*bf16"):
        model.save("model", dtype="fp16")
    assert not list(Path().iterdir())

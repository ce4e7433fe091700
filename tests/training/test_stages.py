"""A second stage that goes on with the first one's adapter, and LoRA for any module. All samples are model-written."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
from torch import nn

import gpt2nb

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")

FIRST = [[f"{each[:20]}?", "bird"] for each in tiny.RECORDS[:24]]
SECOND = [[f"{number} + 1", "sum"] for number in range(24)]
IDS = torch.arange(30)[None]


def logits(model):
    return model.module(IDS).logits.detach()


@pytest.mark.parametrize("start", ["run", "folder", "adapter"])
def test_it_stays_an_adapter_on_the_published_base(hub, start):
    hub.commit("owl/model", families.folder("llama", families.TEMPLATE, dtype=torch.bfloat16))
    settings = {"lora": 2, "context": 128, "lr": 0.02, "precision": "fp32"}
    first = tiny.finetune("first", FIRST, "owl/model", **settings)
    model = {"run": first, "folder": "first", "adapter": first.save_adapter("one")}[start]
    merged = tiny.finetune("merged", SECOND, first.model.save("whole"), steps=1, **settings)
    second = tiny.finetune("second", SECOND, model, **settings)
    assert second.validation_losses[0] == pytest.approx(merged.validation_losses[0], rel=1e-4)
    assert second.evaluate(max_new_tokens=1).before["loss"] == pytest.approx(second.validation_losses[0], rel=1e-4)

    adapter = second.save_adapter("two")
    assert not (adapter / "base").exists()
    assert json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"] == "owl/model"
    torch.testing.assert_close(logits(gpt2nb.load(adapter)), logits(second.model), atol=1e-4, rtol=0)

    tiny.finetune("parts", SECOND, model, on_event=tiny.stop_at(3), **settings)
    shutil.rmtree("parts/base")  # which is written anew, with the first stage's adapter
    resumed = tiny.finetune("parts", SECOND, model, **settings)
    assert resumed.losses == pytest.approx(second.losses, rel=1e-4)
    assert resumed.evaluate(max_new_tokens=1).before == pytest.approx(second.evaluate(max_new_tokens=1).before)


def test_an_adapter_of_peft_goes_on_with_its_scale():
    peft = pytest.importorskip("peft")
    base = families.folder("llama")
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(families.theirs(base), config).save_pretrained("theirs")
    run = tiny.finetune("run", start="theirs", lora=2, steps=1, lr=1e-9)
    torch.testing.assert_close(logits(run.model), logits(gpt2nb.load("theirs")), atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(gpt2nb.load("run/base")), logits(gpt2nb.load(base)))


@pytest.mark.parametrize("saved", [False, True])
def test_added_tokens_go_on_too(saved):
    base = tiny.model()
    base.add_tokens(["bird"])
    first = tiny.finetune("first", FIRST, base, lora=2, lr=0.05, context=64)
    start = first.save_adapter("one") if saved else first
    second = tiny.finetune("second", FIRST[::-1], start, lora=2, lr=0.05, context=64, validation=[["a?", "bird"]])
    wanted = first.evaluate([["a?", "bird"]], max_new_tokens=1).after["loss"]
    assert second.validation_losses[0] == pytest.approx(wanted, rel=1e-4)
    assert second.evaluate(max_new_tokens=1).before["loss"] == pytest.approx(wanted, rel=1e-4)
    assert Path("second/base/start.safetensors").exists()


def test_another_rank_or_a_changed_model_is_merged_and_that_is_said():
    first = tiny.finetune("first", lora=2)
    with pytest.warns(gpt2nb.Notice, match="pass lora=2"):
        tiny.finetune("other", start=first, lora=4, steps=1)
    first.model.module.output_weight.data *= 2
    second = tiny.finetune("changed", start=first, lora=2, steps=1, lr=1e-9)
    torch.testing.assert_close(logits(second.model), logits(first.model), atol=1e-4, rtol=0)
    with pytest.warns(gpt2nb.Notice, match="holds a whole copy"):
        second.save_adapter("adapter")


def test_replay_keeps_what_the_first_stage_taught_and_evaluate_shows_it():
    base = tiny.finetune(data=["bird", "sum"] * 20, steps=60, lr=0.01, validation=0)
    settings = {"lora": 8, "lr": 0.01, "context": 64, "steps": 60, "batch_size": 8}
    first = tiny.finetune("first", FIRST, base, validation=0, **settings)
    plain, kept = (tiny.finetune(None, SECOND, "first", replay=share, **settings) for share in (0, 0.5))
    lost, held = (gpt2nb.open_run(run.out).evaluate() for run in (plain, kept))
    assert first.evaluate(FIRST).after["exact_match"] == lost.earlier.before["exact_match"] > 0.7
    assert held.earlier.after["exact_match"] > 0.7 > 0.3 > lost.earlier.after["exact_match"]
    assert "earlier stage" in repr(lost) and held.after["exact_match"] > 0.5


def test_a_reward_stays_near_the_first_stage_and_not_the_base():
    first = tiny.finetune("first", FIRST, lora=2, lr=0.05, context=64)
    settings = {"reward": lambda answer, _: len(set(answer)), "lora": 2, "max_new_tokens": 4, "steps": 1}
    free, held = (tiny.finetune(None, ["a?", "b?"], first, beta=beta, **settings).losses for beta in (0, 10))
    assert free == pytest.approx(held, abs=1e-5)


def network():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.Sequential(nn.Linear(3, 8), layer, nn.BatchNorm1d(2), nn.Linear(8, 1))


DATA = torch.randn(40, 2, 3, generator=torch.Generator().manual_seed(0))


def loss(module, x):
    return (module(x)[..., 0] - x.sum(-1)).square().mean()


def train(module, out=None, **settings):
    usual = {"lora": 2, "steps": 30, "lr": 0.02, "workers": 0, "device": "cpu", "progress": False}
    return gpt2nb.train(module, DATA, loss, out, **usual | settings)


def test_train_adapts_any_module_and_stores_the_adapter_alone():
    module = network()
    module[0].requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    run = train(module, "run", validation=DATA[:8], memory="2GiB")
    after = run.model.state_dict()
    changed = [name for name, _ in module.named_parameters() if not torch.equal(before[name], after[name])]
    assert changed == ["1.linear1.weight", "1.linear2.weight", "3.weight"] and after.keys() == before.keys()
    assert loss(run.model, DATA[:8]).item() == pytest.approx(min(run.validation_losses.values()), rel=1e-4)
    assert min(run.validation_losses.values()) < run.validation_losses[0] / 2
    stored = gpt2nb.tensorfile.TensorFile(max(run.out.glob("checkpoints/*/state.safetensors")))
    assert not [name for name in stored if name.endswith(("weight", "bias"))]
    assert torch.equal(pickle.loads(pickle.dumps(gpt2nb.open_run("run", network()).model))(DATA), run.model(DATA))
    module[3].bias.data += 1
    with pytest.raises(gpt2nb.Error, match="3.bias is not the weight"):
        gpt2nb.open_run("run", module).model  # noqa: B018
    with pytest.raises(gpt2nb.Error, match="has none that may learn"):
        train(nn.BatchNorm1d(2))


def test_train_resumes_an_adapter():
    whole = train(network(), steps=6)
    train(network(), "run", steps=6, on_event=tiny.stop_at(3))
    assert train(network(), "run", steps=6, resume=True).losses == pytest.approx(whole.losses, rel=1e-5)


@pytest.mark.parametrize("kind", ["ours", "transformers"])
def test_the_adapter_of_train_opens_in_peft_and_in_load(hub, kind):
    peft = pytest.importorskip("peft")
    hub.commit("owl/model", tiny.model().save("base"))
    published = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    module = gpt2nb.load("owl/model").module if kind == "ours" else published("owl/model")
    settings = {"lora": 2, "steps": 3, "lr": 0.05, "workers": 0, "device": "cpu", "progress": False}
    run = gpt2nb.train(module, IDS, lambda net, ids: net(ids, labels=ids).loss, **settings)
    wanted = run.model(IDS).logits
    assert (wanted - module(IDS).logits).abs().max() > 0.01
    folder = run.save_adapter("adapter")
    with pytest.warns(match="fan_in_fan_out") if kind != "ours" else torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(families.theirs("base"), folder)
    for found in (theirs(IDS).logits, logits(gpt2nb.load(folder))):
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)

"""LoRA adapters, to peft and from it."""

import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.batching.batches import TextBatch
from gpt2nb.model.lora import new_rows
from gpt2nb.settings import Settings
from gpt2nb.training.defaults import resolve
from gpt2nb.training.job import Adaptation, ready_to_train
from gpt2nb.training.objectives import next_token_objective

KINDS = ["gpt2", "llama", "qwen2", "gpt_neox", "lfm2"]
IDS = torch.arange(60, 100).view(2, 20)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def base(kind):
    return tiny.model().save(kind) if kind == "gpt2" else families.folder(kind)


def assert_same_logits(ours, theirs, ids=IDS):
    torch.testing.assert_close(ours.module(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("added", [[], ["owl", "fox"]], ids=str)
def test_peft_opens_ours(peft, kind, added):
    start = gpt2nb.load(base(kind))
    start.add_tokens(added)
    run = tiny.finetune(start=start, lora=2, lr=0.01)
    ids = torch.tensor([start.tokenizer.encode("the owl sees the fox")])
    assert not torch.allclose(run.model.module(ids).logits, start.module(ids).logits, atol=0.01)
    assert_same_logits(run.model, peft.AutoPeftModelForCausalLM.from_pretrained(run.save_adapter("adapter")), ids)
    moved = gpt2nb.load(shutil.move("adapter", "moved"))
    assert torch.equal(tiny.flat(moved), tiny.flat(run.model))
    assert moved.tokenizer.encode("the owl") == start.tokenizer.encode("the owl")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS[:-1]),
        ("lfm2", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {"rank_pattern": {"q_proj": 1}, "layers_to_transform": [1], "modules_to_save": ["norm"]}),
        ("llama", {"trainable_token_indices": [61, 70]}),
        ("qwen2", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"], "bias": "all"}),
        ("gpt_neox", {"target_modules": ["dense"], "lora_bias": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_we_open_pefts(peft, kind, options):
    config = peft.LoraConfig(r=3, lora_alpha=7, task_type="CAUSAL_LM", **options)
    theirs = peft.get_peft_model(families.theirs(base(kind)), config).eval()
    for each in theirs.parameters():
        each.data += 0.1 * torch.randn_like(each) * each.requires_grad
    theirs.save_pretrained("adapter")
    assert_same_logits(gpt2nb.load("adapter"), theirs)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_beside_its_model_is_applied(peft, hub, kind):
    folder = base(kind)
    hub.commit("owl/base", folder)
    config = peft.LoraConfig(r=3, init_lora_weights=False, target_modules="all-linear", task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(families.theirs(folder), config).eval()
    theirs.save_pretrained(folder)
    assert_same_logits(gpt2nb.load(shutil.copytree(folder, "moved")), theirs)
    assert tiny.finetune(start="moved", steps=1).losses == tiny.finetune(start=gpt2nb.load("moved"), steps=1).losses

    # A repository often holds an adapter beside the model that it was merged into. It must not count twice.
    families.edit_json(folder / "adapter_config.json", base_model_name_or_path="owl/base")
    shutil.copy(gpt2nb.load("moved").save("merged") / "model.safetensors", folder)
    hub.commit("owl/both", folder)
    assert torch.equal(tiny.flat(gpt2nb.load("owl/both")), tiny.flat(gpt2nb.load("moved")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, "unties"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_what_cannot_be_merged_is_refused(peft, options, message):
    peft.get_peft_model(families.theirs(base("llama")), peft.LoraConfig(**options)).save_pretrained("adapter")
    with pytest.raises(gpt2nb.Error, match=f"{message}.*merge_and_unload"):
        gpt2nb.load("adapter")


def test_an_adapter_on_the_wrong_base_or_none_is_explained():
    folder = tiny.finetune(lora=2).save_adapter("adapter")
    shutil.rmtree(folder / "base")
    for name, message in ((tiny.model(n_embd=16).save("narrow"), "does not fit"), ("./gone", "no folder gone")):
        families.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(name))
        with pytest.raises(gpt2nb.Error, match=message):
            gpt2nb.load(folder)
    with pytest.raises(gpt2nb.Error, match="without lora="):
        tiny.finetune().save_adapter("none")
    with pytest.raises(gpt2nb.Error, match="holds a 'gpt2' model"):
        tiny.finetune(lora=2).save_adapter("narrow")


def test_a_chatbots_adapter_keeps_its_format_and_its_ranking_head():
    run = tiny.finetune(data=tiny.DIALOGUES, context=64, lora=2, head="double", speakers=("A: ", "B: "))
    loaded = gpt2nb.load(run.save_adapter("adapter"))
    replies = ["yes, fox!", "no"]
    assert loaded.rank(["a fox?"], replies) == run.model.rank(["a fox?"], replies)
    assert loaded.chat("a fox?", seed=0) == run.model.chat("a fox?", seed=0)


def test_any_checkpoint_of_a_lora_run_loads_and_trains_on():
    run = tiny.finetune("run", lora=2, on_event=tiny.stop_at(3))
    path = max(run.out.glob("checkpoints/*"))
    assert torch.equal(tiny.flat(gpt2nb.load(path)), tiny.flat(run.last))
    assert tiny.finetune("next", start=path).losses == tiny.finetune("same", start=run.last).losses
    with pytest.raises(gpt2nb.Error, match="Keep the checkpoint in its run"):
        gpt2nb.load(shutil.copytree(path, Path("far/away/alone")))


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_new_tokens_get_their_true_gradient_under_lora(kind):
    model = gpt2nb.load(base(kind))
    model.add_tokens(["owl", "fox"])
    ids = torch.tensor([model.tokenizer.encode("the owl sees fox again")])
    plain = families.theirs(model.save("grown"))
    F.cross_entropy(plain(ids[:, :-1]).logits[0], ids[0, 1:], reduction="sum").backward()

    def step(worker):
        objective = ready_to_train(
            worker, model.module, Adaptation(resolve(Settings(lora=2), 100)), next_token_objective
        )
        objective(TextBatch(ids[:, :-1], ids[:, 1:]), 1.0).loss.backward()
        return [new_rows(each).rows.grad for each in model.module.embeddings]

    wanted = [each.weight.grad[257:259] for each in (plain.get_input_embeddings(), plain.get_output_embeddings())]
    (found,) = gpt2nb.launch(step, workers=0, device="cpu")
    torch.testing.assert_close(found, wanted[: len(found)], rtol=1e-5, atol=1e-5)


def test_only_new_tokens_learn_their_embeddings_under_lora_also_after_saving_and_resuming():
    start = tiny.model()
    start.add_tokens(["owl", "fox"])
    tiny.finetune("run", start=start.save("grown"), lora=2, on_event=tiny.stop_at(3))
    run = tiny.finetune("run", start="grown", lora=2)
    tiny.assert_same_run(run, tiny.finetune("calm", start=start, lora=2), start)
    moved = (run.last.module.output_weight != start.module.output_weight).any(1)
    assert moved.nonzero().flatten().tolist() == [257, 258]
    again = tiny.finetune("again", start=run.last, lora=4)  # a new adapter, to which they are no longer new
    assert torch.equal(again.last.module.output_weight, run.last.module.output_weight)

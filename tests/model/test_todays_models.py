"""Capped heads, unlike blocks, experts and models that also see, from loading to the hand-over."""

import json
import pickle

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file

import gpt2nb
from gpt2nb.memory.forecast import text_tracing
from gpt2nb.model.foreign import attention
from gpt2nb.model.hf import Adapted

IDS = torch.arange(90, 132).view(2, 21) % 30 + 90
TODAYS = ["qwen3_5_text", "gemma2", "gemma3n_text", "gemma4_text", "granitemoehybrid", "qwen3_moe", "gpt_oss"]
UNNAMED = {"mixtral": families.GROUPED | families.EXPERTS, "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1}}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
UNNAMED |= {"deepseek_v3": LATENT | {"num_key_value_heads": 4, "n_routed_experts": 4}}  # keys wider than its values
UNNAMED |= {"bamba": families.GROUPED | families.MAMBA | {"attn_layer_indices": [1]}}  # which must be told positions
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
EYES |= {"num_heads": 2, "image_size": 8, "patch_size": 4}
pytestmark = pytest.mark.filterwarnings("ignore:This model's step cannot be traced")


def assert_same_logits(*models):
    first, *others = (getattr(each, "module", each)(IDS).logits for each in models)
    for other in others:
        torch.testing.assert_close(other, first, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", [*TODAYS, *UNNAMED, "phi", "exaone"])
def test_it_learns_under_lora_and_opens_in_transformers_and_peft(kind, hub):
    peft = pytest.importorskip("peft")
    hub.commit("owl/model", families.folder(kind, dtype=torch.bfloat16, **UNNAMED.get(kind, {})))
    run = tiny.finetune(start="owl/model", lora=2, lr=0.01, steps=4)
    assert run.validation_losses[4] < run.validation_losses[0]
    saved = families.theirs(run.model.save("saved"))
    assert_same_logits(run.model, saved, gpt2nb.load("saved"), pickle.loads(pickle.dumps(run.model)))
    assert run.model.generate("the", temperature=0, max_new_tokens=8) == families.greedy(
        saved, tiny.tokenizer(), "the", 8
    )
    adapter = run.save_adapter("adapter")
    assert not [
        name for name in load_file(adapter / "adapter_model.safetensors") if "experts" in name or "router" in name
    ]
    assert_same_logits(run.model, gpt2nb.load(adapter))
    assert_same_logits(run.model, peft.PeftModel.from_pretrained(families.theirs(kind), adapter))


@pytest.mark.parametrize(
    ("kind", "text"), [("gemma3", "gemma3_text"), ("qwen3_5", "qwen3_5_text"), ("qwen3_vl", "qwen3")]
)
def test_the_text_part_of_a_model_that_sees(kind, text, hub):
    peft = pytest.importorskip("peft")
    import transformers

    path = families.folder(text, name="both")
    sizes = json.loads((path / "config.json").read_text("utf-8")) | {
        "model_type": f"{kind}_text",
        "architectures": None,
    }
    if kind == "qwen3_vl":
        sizes["rope_parameters"] |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    config = transformers.AutoConfig.for_model(kind, text_config=sizes, vision_config=EYES)
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    theirs.save_pretrained(path)
    hub.commit("owl/both", path)
    assert_same_logits(theirs, gpt2nb.load(path))

    run = tiny.finetune(start="owl/both", lora=2, lr=0.01, steps=2)
    saved = families.theirs(run.model.save("text"))
    assert saved.config.architectures == [type(saved).__name__]
    adapter = run.save_adapter("adapter")
    assert not (adapter / "base").exists()
    published = theirs if kind == "qwen3_vl" else families.theirs(path)
    assert_same_logits(run.model, saved, gpt2nb.load(adapter), peft.PeftModel.from_pretrained(published, adapter))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_are_quantised_too_and_a_copy_of_them_opens(kind):
    path = families.folder(kind, dtype=torch.bfloat16)
    with pytest.warns(gpt2nb.Notice, match="forecast is coarse"):
        run = tiny.finetune(start=path, lora=2, quantize="int8", steps=2)
    assert {each.dtype for name, each in run.model.module.named_parameters() if "proj.0.weight" in name} == {torch.int8}
    adapter = run.save_adapter("adapter")
    found = families.theirs(adapter / "base")(IDS).logits
    torch.testing.assert_close(found, gpt2nb.load(path, quantize="int8").module(IDS).logits, atol=0.2, rtol=0)


def test_a_coarse_forecast_says_so_and_has_the_weights_right():
    path = families.folder("qwen3_moe", hidden_size=128, moe_intermediate_size=128, num_hidden_layers=3)
    shape = {"lora": 4, "batch_size": 4, "context": 128, "device": "cpu", "workers": 0}
    plan, measured = gpt2nb.plan(path, **shape), gpt2nb.profile(path, **shape)
    assert "coarse" in repr(plan) and plan.parts["weights"] == pytest.approx(measured.parts["weights"], rel=0.01)
    assert measured.peak < plan.peak - plan.parts["runtime"] < 3 * measured.peak
    with pytest.raises(gpt2nb.Error, match="'qwen3_moe' model is a mixture of experts.*TPU"):
        gpt2nb.plan(path, machine="tpu-v5e")


def test_a_step_that_asks_for_values_still_runs(monkeypatch):
    scaled = Adapted._scaled
    monkeypatch.setattr(Adapted, "_scaled", lambda self, out: scaled(self, out) * len(out[0][:1, 0, 0].nonzero()))
    text_tracing._cached_trace.cache_clear()
    with pytest.warns(gpt2nb.Notice, match="cannot be traced"):
        assert len(tiny.finetune(start=families.folder(intermediate_size=40), steps=2).losses) == 2


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_capped_scores_and_sinks_are_the_same_a_few_queries_at_a_time(kind, monkeypatch):
    start = gpt2nb.load(families.folder(kind))
    whole = tiny.finetune("whole", start=start, steps=2)
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 12)
    tiny.assert_same_run(tiny.finetune("parts", start=start, steps=2, recompute=1), whole, start, tolerance=1e-3)


@pytest.mark.parametrize(("kind", "passes"), [("qwen3_5_text", True), ("qwen3_5_text", False), ("lfm2", True)])
def test_rows_run_together_through_the_models_own_cache(kind, passes):
    model = gpt2nb.load(families.folder(kind))
    prompts = ["the owl", "a", "the fox"]
    options = {"temperature": 0, "max_new_tokens": 6}
    alone = [model.generate(each, **options) for each in prompts]
    assert model.module.passes_over_padding
    model.module.passes_over_padding = passes
    rows = []
    model.module.layers[0].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    assert model.generate(prompts, **options) == alone and set(rows) == ({3} if passes else {1, 2})
    stopped = [model.generate(each, stop=alone[0][1], **options) for each in prompts]
    assert model.generate(prompts, stop=alone[0][1], **options) == stopped != alone


def test_a_scan_runs_in_fp32_when_the_products_are_in_fp16():
    path = families.folder("qwen3_5_text", dtype=torch.bfloat16)
    assert gpt2nb.load(path).module.guarded == {0}
    full, half = (tiny.finetune(each, start=path, lora=2, steps=3, precision=each) for each in ("fp32", "fp16"))
    assert half.losses == pytest.approx(full.losses, abs=0.01) and half.losses != full.losses


def test_a_token_without_an_embedding_stays_out_of_the_adapter_unless_it_is_used(hub):
    peft = pytest.importorskip("peft")
    path = families.folder("gemma3_text", families.TEMPLATE, vocab_size=257)
    hub.commit("owl/short", path)
    with pytest.warns(gpt2nb.Notice, match="no embedding"):
        loaded = gpt2nb.load("owl/short")
        unused = [tiny.finetune(start=each, lora=2, steps=1) for each in ("owl/short", loaded)]
        used = tiny.finetune(start="owl/short", data=tiny.DIALOGUES, context=128, lora=2, steps=1)
    for run in unused:
        adapter = run.save_adapter("unused")
        theirs = peft.PeftModel.from_pretrained(families.theirs(path), adapter)
        torch.testing.assert_close(theirs(IDS).logits, run.model.module(IDS).logits[..., :257], atol=1e-4, rtol=0)
        assert not (adapter / "base").exists()
    assert any("token" in name for name in load_file(used.save_adapter("used") / "adapter_model.safetensors"))


def test_a_bias_in_the_head_grows_with_the_vocabulary_and_other_tables_refuse():
    model = gpt2nb.load(families.folder("phi", vocab_size=257))
    model.add_tokens(["owl"])
    assert_same_logits(model, families.theirs(model.save("grown")))
    with pytest.raises(gpt2nb.Error, match="tables cannot grow"):
        gpt2nb.load(families.folder("gemma4_text")).add_tokens([f"owl{number}" for number in range(9)])

"""Frozen weights in 16 bits, int8 and NF4, against the plain computation in fp32."""

import copy
import json
import pickle
from pathlib import Path

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import gpt2nb
from gpt2nb.display import GiB
from gpt2nb.model import quantize, reading
from gpt2nb.model.products import frozen_product
from gpt2nb.model.quantize import Matrix, nf4_levels
from gpt2nb.tensorfile import TensorFile

IDS = torch.arange(90, 120).view(2, 15)
BITS = [None, "int8", "nf4"]
SIZES = {  # as published: Qwen3, Qwen3.5 and Gemma 4
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
    "14B": {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40, "num_attention_heads": 40},
    "3.5-9B": {"model_type": "qwen3_5_text", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320},
    "E4B": {"model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "vocab_size": 262144}
    | {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
}


def published(kind="qwen3", **changes):
    if kind == "gpt2":
        return tiny.model().save(kind, dtype="bf16")
    return families.folder(kind, dtype=torch.bfloat16, **changes)


def logits(model):
    return getattr(model, "module", model)(IDS).logits


def config_alone(size):
    usual = {"model_type": "qwen3", "vocab_size": 151936, "num_attention_heads": 32, "num_key_value_heads": 8}
    usual |= {"head_dim": 128, "max_position_embeddings": 40960, "torch_dtype": "bfloat16"}
    Path(size).mkdir()
    Path(size, "config.json").write_text(json.dumps(usual | SIZES[size]), "utf-8")
    return size


def test_nf4_has_the_papers_levels():
    levels = nf4_levels()
    assert levels[[0, 1, 6, 7, 8, 14, 15]].tolist() == pytest.approx(
        [-1, -0.6962, -0.0911, 0, 0.0796, 0.723, 1], abs=1e-4
    )


@pytest.mark.parametrize(("kind", "error", "bits"), [("int8", 0.007, 8.125), ("nf4", 0.095, 4.125)])
def test_quantising_rounds_to_the_nearest_in_each_group(kind, error, bits):
    weight = torch.randn(40, 256, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    weight[1, 0] = 1e4  # which may spoil its own group, and no other
    held = Matrix(weight).quantized(kind)
    back = held.widened(slice(None))
    assert not back[0].any() and back[1, 0].item() == pytest.approx(1e4, rel=0.05)
    assert (back - weight)[:, 64:].norm() < error * weight[:, 64:].norm()
    assert 8 * (held.weight.nbytes + held.scales.nbytes) / weight.numel() == bits
    assert Matrix(weight[:, :33]).quantized(kind).shape == (40, 33)
    with pytest.raises(gpt2nb.Error, match="damaged"):
        Matrix(weight.fill_(torch.nan)).quantized(kind)


@pytest.mark.parametrize("kind", BITS)
def test_a_product_in_tiles_equals_the_plain_one_and_keeps_no_wide_copy(kind, monkeypatch):
    rows = 5
    monkeypatch.setattr(quantize, "_CPU_TILE", 3 * 128)
    held = Matrix(torch.randn(20, 128).bfloat16())
    held = held.quantized(kind) if kind else held
    inputs = x, a, b = [torch.randn(shape, requires_grad=True) for shape in ((rows, 128), (128, 2), (2, 20))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        ours = frozen_product(x, held, a, b)
    plain = x @ (held.widened(slice(None)).t() + a @ b)
    incoming = torch.randn(rows, 20)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(each, inputs, incoming) for each in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)
    assert saved == [x.shape, (rows, 2), a.shape, b.shape]


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text"])
def test_lora_keeps_the_published_16_bits_and_learns_the_same(kind):
    start = gpt2nb.load(published(kind))
    run = tiny.finetune("narrow", start=kind, lora=2)
    tiny.assert_same_run(run, tiny.finetune("wide", start=start, lora=2), start)
    base = TensorFile(run.out / "base/model.safetensors")
    assert {base[name].dtype for name in base if base[name].dim() == 2 and "wpe" not in name} == {torch.bfloat16}
    assert {each.dtype for each in run.model.module.parameters()} == {torch.float32}  # since it is small


def test_weights_in_fp32_are_not_rounded_because_the_config_says_bf16():
    path = families.folder()
    exact = tiny.finetune("exact", start=path, lora=2, steps=1)
    families.edit_json(path / "config.json", dtype="bfloat16")
    assert tiny.finetune("claimed", start=path, lora=2, steps=1).losses == pytest.approx(exact.losses, abs=1e-6)


@pytest.mark.parametrize("learning", [{"lora": 2}, {"lora": 2, "quantize": "nf4", "recompute": 2}, {}], ids=str)
def test_activations_beyond_fp16_neither_overflow_nor_learn_less(learning):
    model = gpt2nb.load(families.folder("llama"))
    for name, weight in model.module.layers[1].named_parameters():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            weight.data *= 300
    theirs = families.theirs(model.save("large"))
    with torch.autocast("cpu", torch.float16):
        assert not logits(theirs).isfinite().all()
        assert logits(model).isfinite().all() and model.module.guarded == {1}
    path = model.save("large", dtype="bf16")
    full = tiny.finetune("full", start=path, **learning)
    half = tiny.finetune("half", start=path, **learning, precision="fp16")
    assert half.losses == pytest.approx(full.losses, abs=0.005) and half.losses != full.losses
    assert tiny.field(half, "grad_norm") == pytest.approx(tiny.field(full, "grad_norm"), rel=0.05)


@pytest.mark.parametrize(("kind", "bits"), [("gpt2", "nf4"), ("qwen2", "int8"), ("qwen3", None)])
def test_a_whole_job_in_few_bits(kind, bits, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(reading, "_WIDE_SHARE", 0)  # as for a model that is too large for fp32
    start = gpt2nb.load(published(kind), quantize=bits)
    plain = families.theirs(start.save("plain"))
    torch.testing.assert_close(logits(start), logits(plain), atol=1e-4, rtol=0)
    options = {"lora": 2, "lr": 0.01, "quantize": bits}
    tiny.finetune("run", start=kind, on_event=tiny.stop_at(3), **options)
    run = tiny.finetune("run", start=kind, **options)
    assert run.resumed_from == 3 and run.settings["quantize"] == bits
    assert run.losses == pytest.approx(tiny.finetune("loaded", start=start, lora=2, lr=0.01).losses, abs=1e-5)
    assert torch.equal(logits(start), logits(gpt2nb.load(kind, quantize=bits)))  # training has not touched it

    model = run.model
    assert (bits or "bfloat16") in repr(model)
    found = run.evaluate()
    assert found.before["loss"] == pytest.approx(run.validation_losses[0], abs=1e-4)
    assert found.after["loss"] == pytest.approx(run.validation_losses[6], abs=1e-4)
    merged = families.theirs(model.save("merged"))
    for other in (merged, pickle.loads(pickle.dumps(model)), gpt2nb.load(run.out)):
        torch.testing.assert_close(logits(other), logits(model), atol=1e-4, rtol=0)
    assert model.generate("the owl", temperature=0, max_new_tokens=12) == families.greedy(
        merged, tiny.tokenizer(), "the owl"
    )

    adapter = run.save_adapter("adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    torch.testing.assert_close(logits(gpt2nb.load(adapter)), logits(theirs), atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(theirs), logits(model), atol=0.05, rtol=0)  # its base is rounded to bf16

    # Tuning it further starts from all that it has learned, and so does the adapter of that run.
    further = tiny.finetune("further", start=model, lora=2, steps=1)
    assert further.validation_losses[0] == pytest.approx(found.after["loss"], abs=1e-4)
    again = gpt2nb.load(further.save_adapter("again"))
    torch.testing.assert_close(logits(again), logits(further.model), atol=0.05, rtol=0)


@pytest.mark.parametrize("loaded", [False, True])
def test_an_adapter_trained_in_nf4_names_the_exact_model_on_the_hub(hub, loaded):
    hub.commit("owl/qwen", published())
    start = gpt2nb.load("owl/qwen", quantize="nf4") if loaded else "owl/qwen"
    run = tiny.finetune(start=start, lora=2, quantize="nf4")
    adapter = run.save_adapter("adapter")
    assert not (adapter / "base").exists()
    for bits in (None, "nf4"):
        torch.testing.assert_close(logits(gpt2nb.load(adapter, quantize=bits)), logits(run.model))
    assert not torch.allclose(logits(gpt2nb.load(adapter, quantize=False)), logits(run.model), atol=1e-3)


def test_an_adapter_of_an_earlier_release_gets_the_rounding_that_it_was_trained_on(hub):
    hub.commit("owl/qwen", published())
    start = gpt2nb.LanguageModel(reading.load_module(Path("qwen3"), False, quantize.PLAIN_NF4), tiny.tokenizer())
    start.provenance = gpt2nb.load("owl/qwen").provenance
    run = tiny.finetune(start=start, lora=2)
    adapter = run.save_adapter("adapter")
    torch.testing.assert_close(logits(gpt2nb.load(adapter)), logits(run.model))
    stored = json.loads((adapter / "gpt2nb.json").read_text("utf-8"))["gpt2nb"]
    del stored["quantize"]
    families.edit_json(adapter / "gpt2nb.json", gpt2nb=stored)
    torch.testing.assert_close(logits(gpt2nb.load(adapter, quantize="nf4")), logits(run.model))
    assert not gpt2nb.load(adapter).module.config.quantize


def test_a_base_that_was_cast_to_fp16_is_stored_as_it_was_published():
    weights = load_file(published("qwen2") / "model.safetensors")
    for weight in weights.values():
        weight.view(-1)[::7] *= 2**-20  # which fp16 cannot hold
    save_file(weights, "qwen2/model.safetensors")
    run = tiny.finetune(start="qwen2", lora=2, precision="fp16", steps=1)
    stored = load_file(run.out / "base/model.safetensors")
    matrices = [name for name in weights if weights[name].dim() == 2]
    torch.testing.assert_close(*({name: each[name] for name in matrices} for each in (stored, weights)), atol=0, rtol=0)


def test_small_columns_are_rounded_finely():
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    weight[:, ::16] *= 0.1  # as are those that meet large activations
    errors = [Matrix(weight).quantized(kind).widened(slice(None)) - weight for kind in ("nf4", quantize.PLAIN_NF4)]
    assert errors[0][:, ::16].norm() < errors[1][:, ::16].norm() / 4 and errors[0].norm() < errors[1].norm()
    held = Matrix(weight).quantized("nf4")
    assert held.is_rounding_of(Matrix(weight)) and not held.is_rounding_of(Matrix(weight + 0.01))


@pytest.mark.parametrize("double", [True, False])
def test_a_repository_that_bitsandbytes_quantised_loads_as_it_rounded(double, hub):
    bnb = pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    path = published("qwen2", hidden_size=96, intermediate_size=128)  # rows that are no whole number of blocks
    how = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double}
    how = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"], **how)
    theirs = AutoModelForCausalLM.from_pretrained(path, quantization_config=how, device_map="cpu")
    plain = families.theirs(path)
    for name, layer in theirs.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            state = copy.copy(layer.weight.quant_state)
            state.dtype = torch.float32
            plain.get_submodule(name).weight.data = bnb.functional.dequantize_4bit(layer.weight.data, state)
    theirs.save_pretrained(path)
    hub.commit("owl/4bit", path)

    model = gpt2nb.load("owl/4bit")
    torch.testing.assert_close(logits(model), logits(plain), atol=1e-3, rtol=0)
    held = sum(each.nbytes for each in model.module.parameters())
    assert gpt2nb.plan(path, lora=2).job.checkpoint_sizes().weights == pytest.approx(held, rel=0.15)
    run = tiny.finetune(start="owl/4bit", lora=2, lr=0.01)
    assert run.validation_losses[6] < run.validation_losses[0]
    adapter = run.save_adapter("adapter")
    assert not (adapter / "base").exists()
    torch.testing.assert_close(logits(gpt2nb.load(adapter)), logits(run.model), atol=1e-4, rtol=0)


def test_added_tokens_learn_in_a_16_bit_embedding_and_the_base_keeps_their_first_values():
    start = gpt2nb.load(published("qwen2"), quantize="int8")
    start.add_tokens(["owl", "fox"])
    run = tiny.finetune("run", start=start, lora=2, lr=0.01)
    assert (run.model.module.output_weight != start.module.output_weight).any(1).nonzero().flatten().tolist() == [
        257,
        258,
    ]
    assert run.evaluate().before["loss"] == pytest.approx(run.validation_losses[0], abs=1e-4)


@pytest.mark.slow
def test_workers_take_a_quantised_model_from_memory():
    start = gpt2nb.load(published(vocab_size=20000), quantize="nf4")  # whose embedding is large enough to be mapped
    two = tiny.finetune("two", start=start, lora=2, workers=2, steps=3)
    assert two.losses == pytest.approx(tiny.finetune("one", start=start, lora=2, steps=3).losses, abs=1e-4)


def test_what_cannot_be_quantised_so_is_refused():
    path = published()
    run = tiny.finetune("run", start=path, lora=2, quantize="int8", steps=1)
    for call, message in {
        lambda: tiny.finetune(start=path, quantize="int8"): "Pass lora=16",
        lambda: gpt2nb.plan(run.model): "Pass lora=16",
        lambda: tiny.finetune(start=run.model, lora=2, quantize="nf4"): "already quantised to int8",
        lambda: gpt2nb.load("run", quantize="nf4"): "already quantised to int8",
        lambda: tiny.finetune("run", start=path, lora=2, quantize="nf4"): "quantize was 'int8', not 'nf4'",
        lambda: gpt2nb.load(path, quantize=4): "one of 'int8', 'nf4'",
        lambda: tiny.finetune(load_in_4bit=True): "Here it is 'quantize'",
    }.items():
        with pytest.raises(gpt2nb.Error, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bits", "billions"),
    [("4B", None, 4), ("8B", "int8", 8.2), ("14B", "nf4", 14.8), ("3.5-9B", "int8", 9), ("E4B", None, 7.5)],
)
def test_large_models_fit_a_free_t4_by_their_configs_alone(name, bits, billions):
    plan = gpt2nb.plan(config_alone(name), lora=16, context=2048, quantize=bits, machine="colab-t4")
    assert plan.has_margin and plan.peak < 0.92 * plan.limit and plan.host < 11 * GiB
    assert plan.download == pytest.approx(2e9 * billions, rel=0.03) and not plan.forecaster.is_coarse(plan.job)


@pytest.mark.slow
def test_the_planner_suggests_quantising_with_its_cost_and_never_chooses_it():
    options = {"lora": 16, "context": 2048, "machine": "kaggle-t4x2"}
    plan = gpt2nb.plan(config_alone("8B"), **options)
    assert not plan.fits and "quantize" not in plan.settings and plan.backend.workers == 2
    assert plan.alternatives[0] == {"quantize": "int8"} and "perplexity" in plan.advice()
    assert [each for each in plan.alternatives if each.get("quantize") == "nf4"] == [{"quantize": "nf4"}]
    panel = gpt2nb.widgets.planner("8B", **options)
    panel.make_it_fit.click()
    assert panel.controls["quantize"].value == "int8" and "perplexity" in panel.messages.value

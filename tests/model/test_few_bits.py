"""Frozen weights in 16 bits, int8 and NF4, against the plain computation in fp32."""

import json
import pickle
from pathlib import Path

import families
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.display import GiB
from gpt2nb.model import quantize, reading
from gpt2nb.model.products import frozen_product
from gpt2nb.model.quantize import Matrix, nf4_levels
from gpt2nb.tensorfile import TensorFile

IDS = torch.arange(90, 120).view(2, 15)
BITS = [None, "int8", "nf4"]
QWEN3 = {  # the published sizes
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36},
    "14B": {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40, "num_attention_heads": 40},
}


def published(kind="qwen3", **changes):
    if kind == "gpt2":
        return tiny.model().save(kind, dtype="bf16")
    return families.folder(kind, dtype=torch.bfloat16, **changes)


def logits(model):
    return getattr(model, "module", model)(IDS).logits


def qwen3(size):
    usual = {"model_type": "qwen3", "vocab_size": 151936, "num_attention_heads": 32, "num_key_value_heads": 8}
    usual |= {"head_dim": 128, "max_position_embeddings": 40960, "torch_dtype": "bfloat16"}
    Path(size).mkdir()
    Path(size, "config.json").write_text(json.dumps(usual | QWEN3[size]), "utf-8")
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


def test_activations_beyond_fp16_neither_overflow_nor_learn_less():
    model = gpt2nb.load(families.folder("llama"))
    for name, weight in model.module.named_parameters():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            weight.data *= 300
    with torch.autocast("cpu", torch.float16):
        assert not logits(model).isfinite().all()
    path = model.save("large", dtype="bf16")
    full = tiny.finetune("full", start=path, lora=2)
    half = tiny.finetune("half", start=path, lora=2, precision="fp16")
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
    torch.testing.assert_close(logits(again), logits(further.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("loaded", [False, True])
def test_an_adapter_trained_in_nf4_names_the_exact_model_on_the_hub(hub, loaded):
    hub.commit("owl/qwen", published())
    start = gpt2nb.load("owl/qwen", quantize="nf4") if loaded else "owl/qwen"
    run = tiny.finetune(start=start, lora=2, quantize="nf4")
    adapter = run.save_adapter("adapter")
    assert not (adapter / "base").exists()
    torch.testing.assert_close(logits(gpt2nb.load(adapter, quantize="nf4")), logits(run.model))
    assert not torch.allclose(logits(gpt2nb.load(adapter)), logits(run.model), atol=1e-3)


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
@pytest.mark.parametrize(("size", "bits"), [("4B", None), ("8B", "int8"), ("14B", "nf4")])
def test_qwen3_fits_a_free_t4_by_its_config_alone(size, bits):
    plan = gpt2nb.plan(qwen3(size), lora=16, context=2048, quantize=bits, machine="colab-t4")
    assert plan.fits and plan.host < 11 * GiB
    assert plan.download == pytest.approx(2e9 * float(size[:-1]), rel=0.06)


@pytest.mark.slow
def test_the_planner_suggests_quantising_with_its_cost_and_never_chooses_it():
    options = {"lora": 16, "context": 2048, "machine": "kaggle-t4x2"}
    plan = gpt2nb.plan(qwen3("8B"), **options)
    assert not plan.fits and "quantize" not in plan.settings and plan.backend.workers == 2
    assert {"quantize": "int8"} in plan.alternatives and "perplexity" in plan.advice()
    panel = gpt2nb.widgets.planner("8B", **options)
    panel.make_it_fit.click()
    assert panel.controls["quantize"].value == "int8" and "perplexity" in panel.messages.value

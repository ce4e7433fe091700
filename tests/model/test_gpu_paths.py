"""What only a GPU does by default, computed on the CPU against the plain way, or counted."""

import subprocess
import sys
from dataclasses import replace

import families
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.api import gpu_trials
from gpt2nb.generation import device
from gpt2nb.generation.uploading import Form, forms, uploaded
from gpt2nb.memory.forecast.machines import MACHINES
from gpt2nb.memory.forecast.recording import AsOnAccelerator
from gpt2nb.model import products, reading
from gpt2nb.model.foreign.norms import FusedNorm
from gpt2nb.model.fusing import Fuser
from gpt2nb.model.loss import chunked_loss
from gpt2nb.model.output import Head
from gpt2nb.model.quantize import Matrix
from gpt2nb.runtime import weight_cache
from gpt2nb.runtime.hardware.choice import choose_backend

IDS = torch.arange(90, 120).view(2, 15)
CPU = torch.device("cpu")


@pytest.mark.parametrize(("kind", "offset"), [("qwen3", 0), ("gemma3_text", 1), ("cohere", None), ("gpt_neox", None)])
def test_only_true_rms_norms_are_fused(kind, offset):
    module = gpt2nb.load(families.folder(kind)).module
    wanted, names = module(IDS).logits, list(module.state_dict())
    module.fuse_norms()
    assert {each.offset for each in module.modules() if isinstance(each, FusedNorm)} == {offset} - {None}
    torch.testing.assert_close(module(IDS).logits, wanted, atol=1e-4, rtol=0)
    assert list(module.state_dict()) == names


@pytest.mark.parametrize("kind", ["qwen2", "gemma4_text"])
def test_selective_recomputing_repeats_no_product_and_changes_nothing(kind, monkeypatch):
    start = gpt2nb.load(families.folder(kind))
    calls = []
    product = products._product
    monkeypatch.setattr(products, "_product", lambda *a, **k: (calls.append(tiny.is_planning()), product(*a, **k))[1])
    runs, counts = [], []
    for mode in ({"recompute": 0}, {"selective": 4}, {"recompute": 4}):
        calls.clear()
        runs.append(tiny.finetune(str(len(runs)), start=start, lora=2, steps=2, **mode))
        counts.append(calls.count(False))
        tiny.assert_same_run(runs[-1], runs[0], start)
    assert counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("held", [torch.float32, torch.float16])
@pytest.mark.parametrize(("vocabulary", "cap"), [(301, None), (320, None), (301, 5.0)])
def test_the_loss_as_a_gpu_computes_it(held, vocabulary, cap):
    class AsOnCuda(AsOnAccelerator):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return self._answers[func] if func in self._answers else func(*args, **(kwargs or {}))

    generator = torch.Generator().manual_seed(0)
    hidden = (torch.randn(40, 16, generator=generator) - (0 if cap else 5)).half().float().requires_grad_()
    weight = (0.3 * torch.randn(vocabulary, 16, generator=generator) + (0 if cap else 1.25)).to(held)
    head = Head(weight, torch.randn(vocabulary, generator=generator).requires_grad_(), cap)
    targets = torch.randint(vocabulary, (40,), generator=generator)
    wanted = torch.nn.functional.cross_entropy(head.capped(hidden @ weight.float().t() + head.bias), targets) * 40
    with AsOnCuda(is_cuda=True), torch.autocast("cpu", torch.float16):
        found = chunked_loss(hidden, head, targets, 16, scale=256.0)
    assert found.item() == pytest.approx(wanted.item(), rel=1e-3)
    for ours, plain in zip(*(torch.autograd.grad(each, [hidden, head.bias]) for each in (found, wanted))):
        assert (ours - plain).norm() < 0.01 * plain.norm()


def test_a_target_too_unlikely_for_fp32_has_its_true_loss():
    hidden = torch.ones(1, 1, requires_grad=True)
    assert chunked_loss(hidden, Head(torch.tensor([[0.0], [-500.0]])), torch.tensor([1]), 1).item() == 500


def test_tiles_begin_where_tensor_cores_want_them():
    tiles = Matrix(torch.empty(151936, 2560, device="meta")).tiles(2**24)
    assert len(tiles) > 1 and all(each.start % 64 == 0 for each in tiles)


@pytest.mark.parametrize(("kind", "bits"), [("qwen2", None), ("qwen2", "nf4"), ("gpt2", "int8"), ("gemma4_text", None)])
def test_every_form_on_a_gpu_gives_the_models_logits(kind, bits, monkeypatch):
    monkeypatch.setattr(reading, "_WIDE_SHARE", 0)
    path = tiny.model().save(kind, dtype="bf16") if kind == "gpt2" else families.folder(kind, dtype=torch.bfloat16)
    module = gpt2nb.load(path, quantize=bits).module
    wanted = module(IDS).logits
    for form in forms(module, torch.float16):
        with uploaded(module, CPU, form, tokens=1) as twin, torch.no_grad():
            found = twin.logits(twin.hidden_states(IDS))
            assert 0 < (found - wanted).norm() < 0.03 * wanted.norm() and not torch.is_autocast_enabled("cpu")
            assert twin.output_weight.dtype == torch.float16
            assert form.room_for(module) <= 1.4 * sum(each.nbytes for each in twin.parameters())


def test_a_model_and_its_base_share_one_upload_and_frozen_weights_are_not_read(monkeypatch):
    from gpt2nb.api.evaluation.baseline import without_adapter

    run = tiny.finetune(start=families.folder(dtype=torch.bfloat16), lora=2, quantize="int8", steps=1)
    after = run.model.module
    before = without_adapter(run.model)
    read = []
    crc32 = weight_cache.zlib.crc32
    monkeypatch.setattr(weight_cache.zlib, "crc32", lambda data: (read.append(data.nbytes), crc32(data))[1])
    copies = [weight_cache.copy_on(each, torch.device("meta")) for each in (after, before, after)]
    assert len({id(each.layers[0].mlp.up_proj.weight) for each in copies}) == 1
    assert len(read) == 3 * sum(each.itemsize == 4 for each in (*after.parameters(), *after.buffers()))


def test_the_cards_memory_decides_how_a_model_is_held_and_passing_it_over_is_said(monkeypatch):
    path = families.folder("qwen2", dtype=torch.bfloat16)
    card = replace(MACHINES["colab-t4"], memory=200_000)
    monkeypatch.setattr(device, "_hardware", lambda _: card)
    monkeypatch.setattr(device, "_free", lambda: 10_000)
    model = gpt2nb.load(path)
    assert model.module.config.dtype == "bfloat16"
    with pytest.warns(gpt2nb.Notice, match="Generating on the CPU, since the model needs .* quantize="):
        model.generate("a", max_new_tokens=1)
    lean = Form(torch.float16, tables_on_host=True)
    monkeypatch.setattr(device, "_free", lambda: lean.room_for(model.module) + 1)
    assert device._choose_device(model.module, None) == (torch.device("cuda"), lean)


def test_the_self_tests_trials_pass_and_can_fail(monkeypatch):
    monkeypatch.setattr(Fuser, "compile", lambda self, function: function)
    backend = choose_backend("cpu", 0)
    found = gpu_trials.trials(backend, "fp16", width=32)
    assert all(ok for ok, _ in found.values()) and "simulated" in found["LoRA"][1], found
    in_range = products._product
    halved = lambda x, *rest, **more: in_range(x / 2 if x.dtype == torch.float16 else x, *rest, **more)  # noqa: E731
    monkeypatch.setattr(products, "_product", halved)
    assert [name for name, (ok, _) in gpu_trials.trials(backend, "fp16", width=32).items() if ok] == ["all weights"]


@pytest.mark.slow
def test_the_simulated_step_has_no_misaligned_product_and_beats_the_peer():
    pytest.importorskip("peft")
    command = [sys.executable, "t4.py", "--only", "4B, nf4", "--widths", "256", "--parts", "training"]
    done = subprocess.run(command, cwd=tiny.ROOT / "benchmarks", capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    ours = done.stdout.strip().splitlines()[-1]
    in_fp32, misaligned, _, of_checkpointed, of_best = ours.split(" | ")[-6:-1]
    assert (in_fp32, misaligned) == ("0.0%", "0.0%") and float(of_checkpointed) < 2 / 3 and float(of_best) < 1

"""These need a GPU, and nothing but pytest beside gpt2nb's own dependencies."""

import subprocess

import families
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.generation.cuda_graph import GraphedStep

pytestmark = pytest.mark.cuda
UNEVEN = {"data": tiny.RECORDS, "batch_size": 5, "context": 48}


def test_detection_agrees_with_torch():
    found = gpt2nb.detect()
    assert (found.kind, found.devices) == ("cuda", torch.cuda.device_count())
    assert found.memory == pytest.approx(torch.cuda.get_device_properties(0).total_memory, rel=0.06)


def test_launch_works_after_the_caller_used_the_gpu():
    torch.ones(1, device="cuda").sum().item()
    for _ in range(2):
        results = gpt2nb.launch(lambda worker: (worker.device.type, worker.sum(1)))
        assert results == [("cuda", torch.tensor(len(results)))] * torch.cuda.device_count()


@pytest.mark.parametrize("more", [{}, {"recompute": 2, "lora": 2}, {"step_in_backward": True, "workers": 1}], ids=str)
def test_all_gpus_match_the_cpu(more):
    run = tiny.finetune(device="cuda", precision="fp32", **UNEVEN, **{"workers": None, **more})
    tiny.assert_same_run(run, tiny.finetune(**UNEVEN, **more), tolerance=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "more", [{}, {"data": gpt2nb.read_dialogues(tiny.DIALOGUES), "head": "double"}], ids=["lm", "double"]
)
def test_half_precision(precision, more):
    run = tiny.finetune(device="cuda", workers=1, precision=precision, **more)
    torch.testing.assert_close(run.losses, tiny.finetune(**more).losses, rtol=0.03, atol=0)


def test_generation_keeps_its_copy_until_training_needs_the_room(monkeypatch):
    model = tiny.model(n_embd=512)
    weights = tiny.flat(model).nbytes
    assert model.generate("a", seed=0) == model.generate("a", seed=0, device="cpu")
    monkeypatch.setattr(subprocess, "run", pytest.fail)  # nvidia-smi
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model.chat("a")
    assert torch.cuda.max_memory_allocated() < held + weights / 2 and not next(model.module.parameters()).is_cuda
    monkeypatch.undo()
    gpt2nb.launch(lambda worker: None)
    assert torch.cuda.memory_allocated() <= held - weights


def test_generation_sees_changed_weights():
    model = tiny.model()
    before = model.generate("a", seed=0)
    model.module.transformer.ln_f.weight.data[3] = 50
    assert before != model.generate("a", seed=0) == model.generate("a", seed=0, device="cpu")


def test_a_graph_replays_each_token_to_the_cpus_text(monkeypatch):
    replays, plain = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(plain(self)))
    model, options = tiny.model(), {"max_new_tokens": 100, "temperature": 0, "repetition_penalty": 1.2}
    prompts = ["a", tiny.TEXT[0][:40]]  # the window slides, too
    assert model.generate(prompts, **options) == model.generate(prompts, device="cpu", **options)
    assert len(replays) > 80


def test_a_step_that_cannot_be_recorded_runs_as_it_is():
    step = GraphedStep(lambda x: x * x.sum().item())
    assert [step(torch.full((2,), n, device="cuda")).tolist() for n in (1.0, 2.0)] == [[2, 2], [8, 8]]
    assert torch.randn(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_follows_an_undisturbed_one(precision):
    options = {"device": "cuda", "precision": precision, "dropout": 0.1, "micro_batch": 2}
    tiny.finetune("run", on_event=tiny.stop_at(3), **options)
    tiny.assert_same_run(tiny.finetune("run", **options), tiny.finetune("calm", **options), tolerance=5e-3)


def test_running_out_of_memory_leads_to_a_smaller_plan():
    def loss(net, x):
        ballast = torch.empty(len(x) * int(0.4 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device=x.device)
        return net(x).square().mean() + 0 * len(ballast)

    with pytest.warns(gpt2nb.Notice, match="Memory ran out"):
        run = gpt2nb.train(torch.nn.Linear(2, 1), torch.randn(16, 2), loss, steps=2, batch_size=4, workers=1)
    assert run.settings["micro_batch"] <= 2 and len(run.losses) == 2


@pytest.mark.parametrize("more", [{}, {"quantize": "nf4", "selective": 1}, {"compile": True}], ids=str)
def test_lora_in_fp16_on_a_model_in_bf16_follows_the_cpu(more):
    pytest.importorskip("transformers")
    options = {"start": families.folder("qwen2", dtype=torch.bfloat16), "lora": 2, "prompt": "the"}
    run = tiny.finetune("gpu", device="cuda", workers=1, precision="fp16", **options, **more)
    plain = tiny.finetune("cpu", quantize=more.get("quantize"), **options)
    torch.testing.assert_close(run.losses, plain.losses, rtol=0.01, atol=0)
    assert run.model.perplexity("the owl waits") == pytest.approx(plain.model.perplexity("the owl waits"), rel=0.05)


def test_the_selftest_passes():
    print(report := gpt2nb.selftest())
    assert report.ok


def test_data_parallel():
    net, ids = tiny.module().cuda(), torch.randint(257, (2 * torch.cuda.device_count(), 8)).cuda()
    loss = torch.nn.DataParallel(net)(ids, labels=ids).loss.mean()
    loss.backward()
    torch.testing.assert_close(loss, net(ids, labels=ids).loss)
    assert all(each.grad is not None for each in net.parameters())


@pytest.mark.parametrize("more", [{}, {"recompute": 12, "lora": 8}], ids=str)
def test_the_forecast_holds(more):
    settings = {"batch_size": 4, "context": 1024, "workers": 1, **more}
    forecast, found = gpt2nb.plan("gpt2", **settings), gpt2nb.profile("gpt2", **settings)
    assert forecast.peak - forecast.parts["runtime"] == pytest.approx(found.peak, rel=0.1)
    assert found.device_peak < forecast.peak

"""These need a GPU, and nothing but pytest beside gpt2nb's own dependencies."""

import pytest
import tiny
import torch

import gpt2nb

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


def test_generation_gives_the_gpu_back():
    model = tiny.model()
    assert model.generate("a", seed=0) == model.generate("a", seed=0, device="cpu")
    before = torch.cuda.memory_allocated()
    model.generate("a")
    assert torch.cuda.memory_allocated() == before and not next(model.module.parameters()).is_cuda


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

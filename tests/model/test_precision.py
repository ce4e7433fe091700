"""The output layer in half precision, and the products that some GPUs get wrong."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import gpt2nb
from gpt2nb.generation import cuda_graph
from gpt2nb.generation.kv_cache import Feed, KVCache
from gpt2nb.model.loss import chunked_loss
from gpt2nb.model.output import Head
from gpt2nb.runtime import weight_cache


def far_from_zero(vocabulary):
    """Hidden states and weights whose logits lie near -100, as GPT-2's do."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(40, 16, generator=generator) - 5
    weight = 0.1 * torch.randn(vocabulary, 16, generator=generator) + 1.25
    return hidden, weight, torch.randint(vocabulary, (40,), generator=generator)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_centred_padded_and_tiled_products_give_the_plain_loss_and_gradients(dtype, tolerance):
    *inputs, targets = far_from_zero(50257)
    plain, lean = ([each.to(kind).requires_grad_() for each in inputs] for kind in (torch.float64, torch.float32))
    wanted = F.cross_entropy(plain[0] @ plain[1].t(), targets, reduction="sum")
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        found = chunked_loss(lean[0], Head(lean[1]), targets, 16, scale=1024.0)
    (wanted + found).backward()
    assert abs(found - wanted) / 40 < tolerance / 2
    for mine, theirs in zip(lean, plain):
        assert mine.grad.shape == theirs.shape and (mine.grad - theirs.grad).norm() < tolerance * theirs.grad.norm()


@pytest.mark.parametrize("factor", [0.0, -2.5])
def test_scaling_the_loss_scales_both_gradients(factor):
    *inputs, targets = far_from_zero(100)
    plain, lean = ([each.clone().requires_grad_() for each in inputs] for _ in "ab")
    (factor * F.cross_entropy(plain[0] @ plain[1].t(), targets, reduction="sum")).backward()
    (factor * chunked_loss(lean[0], Head(lean[1]), targets, 16)).backward()
    torch.testing.assert_close([each.grad for each in lean], [each.grad for each in plain], atol=1e-3, rtol=1e-3)


class QuickProducts(TorchDispatchMode):
    """bf16 products as hardware makes them: summed in fp32 and then rounded. A CPU without them takes minutes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return func(*(each.float() for each in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def quick_products():
    with QuickProducts():
        yield


@pytest.mark.slow
def test_bf16_validation_and_sampling_follow_fp32_on_real_weights(distilgpt2, shared_data, quick_products):
    text = (shared_data / "alice.txt").read_text("utf-8")[3000:4500]
    options = {"steps": 1, "batch_size": 1, "context": 128, "lora": 1, "prompt": False, "progress": False, "workers": 0}
    full, half = (
        gpt2nb.finetune(
            distilgpt2, ["a b c"], validation=[text], precision=each, device="cpu", **options
        ).validation_losses[0]
        for each in ("fp32", "bf16")
    )
    assert 0 < abs(half - full) < 0.003
    ids = tuple(distilgpt2.tokenizer.encode(text)[:30])
    with torch.no_grad():
        wanted = KVCache(distilgpt2.module, [30], 0, False).start([Feed(ids, ())])
        with torch.autocast("cpu", torch.bfloat16):
            found = KVCache(distilgpt2.module, [30], 0, False).start([Feed(ids, ())])
            uncentred = distilgpt2.module(torch.tensor([ids]))
    errors = [(each.float() - wanted).std() for each in (found, uncentred.logits[:, -1])]
    assert errors[0] < errors[1] / 2 and abs(found.mean() / wanted.mean() - 1) < 0.02


def test_no_linear_gets_a_transposed_weight():
    class Linears(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear:
                contiguous.append(args[1].is_contiguous())
            return func(*args, **(kwargs or {}))

    contiguous = []
    net = tiny.module(head="double")
    with Linears():
        net(torch.ones(1, 4).long())
    assert contiguous == [True, True]


@torch.no_grad()
def test_static_shapes_give_the_same_logits():
    net = tiny.module()
    prompts = [Feed((1, 2, 3, 4, 5), ()), Feed((6,), ())]
    plain, static = (KVCache(net, [5, 1], 9, fixed) for fixed in (False, True))
    torch.testing.assert_close(static.start(prompts), plain.start(prompts))
    for rows in ([Feed((n,), ()), Feed((n + 1,), ())] for n in range(9)):
        torch.testing.assert_close(static.feed(rows), plain.feed(rows))


@pytest.mark.parametrize(("error", "used"), [(0, True), (1, False), (None, False)])
def test_a_recording_is_used_only_if_it_proves_itself(error, used, monkeypatch):
    replays = []

    def record(step, example):
        if error is None:
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda x: replays.append(x) or 2 * x + error

    monkeypatch.setattr(cuda_graph, "record", record)
    step = cuda_graph.GraphedStep(lambda x: 2 * x)
    assert [step(torch.tensor(n)).item() for n in (1.0, 2.0, 3.0)] == [2, 4, 6] and (len(replays) == 3) == used


def test_a_devices_copy_is_kept_until_the_weights_change_or_workers_start():
    def uploaded():
        return weight_cache.copy_on(net, torch.device("meta")).output_weight

    net = tiny.module(n_embd=64)
    first = uploaded()
    assert first.is_meta and uploaded() is first and not net.output_weight.is_meta
    net.transformer.h[1].mlp.c_fc.weight.data[3, 4] += 1e-6
    assert uploaded() is first  # since only what has changed is uploaded
    net.output_weight.data[3, 4] += 1e-6
    second = uploaded()
    assert second is not first and uploaded() is second
    net.output_weight.data[[0, 1]] = net.output_weight.data[[1, 0]]
    third = uploaded()
    gpt2nb.launch(lambda worker: None, workers=0, device="cpu")
    assert second is not third is not uploaded()

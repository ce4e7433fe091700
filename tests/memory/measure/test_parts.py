"""Each part of tracked code, against a count that does not use the tracker."""

import pickle
import sys

import pytest
import tiny
import torch
from loops import LOOPS, by_hand
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpt2nb
from gpt2nb.memory.measure.allocations import levels_of
from gpt2nb.memory.parts import TENSOR_PARTS

MiB = 2**20


def highest(measured):
    _, levels = levels_of(measured._allocations, TENSOR_PARTS, [0.0])
    return dict(zip(TENSOR_PARTS, levels.max(axis=0).tolist()))


def saved_by(forward, apart_from):
    """Count the storages that autograd saves, with torch's own hooks."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.untyped_storage()), lambda _: _):
        forward()
    left_out = {each.untyped_storage().data_ptr() for each in apart_from}
    return sum({each.data_ptr(): each.nbytes() for each in saved if each.data_ptr() not in left_out}.values())


@pytest.mark.parametrize("make", LOOPS)
def test_each_part_of_a_hand_written_loop(make):
    loop = make()
    sizes = [each.nbytes for each in loop.weights]
    activations = saved_by(lambda: loop.loss(*loop.batch(0)), [*loop.weights, loop.inputs, loop.labels])
    with gpt2nb.track() as measured:
        loop.run()
    found = highest(measured)
    arriving = max(sizes) if loop.micro_batches > 1 else 0  # a new gradient, before it is added to the sum
    assert found["weights"] == pytest.approx(sum(sizes), rel=0.01)
    assert found["gradients"] == pytest.approx(sum(sizes) + arriving, rel=0.01)
    assert found["optimizer"] == pytest.approx(loop.moments * sum(sizes), rel=0.01)
    assert found["activations"] == pytest.approx(activations, rel=0.01)
    last = measured.timeline[-1]
    assert last["activations"] == 0 and last["other"] == pytest.approx(loop.inputs.nbytes + loop.labels.nbytes, abs=64)
    assert sum(measured.parts.values()) == measured.peak


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_each_part_of_finetune(optimizer):
    width, layers, rows, tokens = 128, 3, 4, 64
    model = tiny.model(n_embd=width, n_layer=layers)
    shapes = [each.shape for each in model.module.parameters()]
    weights = sum(4 * shape.numel() for shape in shapes)
    with gpt2nb.track() as measured:
        tiny.finetune(start=model, steps=2, batch_size=rows, micro_batch=rows, context=tokens, optimizer=optimizer)
    top = max(measured.timeline, key=lambda point: point["activations"])
    factored = sum(4 * sum(shape) for shape in shapes) + 4 * len(shapes)
    assert top["optimizer"] == pytest.approx(2 * weights if optimizer == "adamw" else factored, rel=0.01)
    assert top["gradients"] == pytest.approx(weights, rel=0.01)
    assert top["weights"] == pytest.approx(2 * weights, rel=0.01)  # the caller's model, and the copy that is trained
    # A block saves 16 numbers for each of its width. Then come the last norm's input and the loss's gradient.
    assert top["activations"] == pytest.approx(4 * rows * tokens * width * (16 * layers + 2), rel=0.03)


def test_data_that_is_loaded_after_a_backward_pass_and_an_updates_temporaries_are_other():
    w = torch.randn(1024, 1024, requires_grad=True)
    with gpt2nb.track() as measured:
        hidden = (torch.randn(8, 1024) @ w).tanh()  # which outlives the backward pass, but is saved no more
        hidden.sum().backward()
        data = torch.randn(4096, 1024)
        with torch.no_grad():
            w -= 0.1 * w.grad
    other = data.nbytes + w.nbytes + hidden.nbytes
    assert measured.parts == dict.fromkeys(TENSOR_PARTS, 0) | {"weights": 4 * MiB, "gradients": 4 * MiB, "other": other}


def test_the_results_of_autograd_grad_are_gradients():
    loop = by_hand()
    with gpt2nb.track() as measured:
        gradients = torch.autograd.grad(loop.loss(*loop.batch(0)), loop.weights)
    assert measured.timeline[-1]["gradients"] == sum(each.nbytes for each in gradients)
    assert not any(each._backward_hooks for each in loop.weights)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_block_keeps_its_input_and_runs_just_twice(reentrant):
    blocks = [nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(4)]
    calls = []
    blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    with gpt2nb.track() as measured:
        x = torch.randn(256, 64, requires_grad=True) * 2
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        x.sum().backward()
    assert len(calls) == 2
    assert highest(measured)["activations"] == pytest.approx(2 * MiB + 4 * x.nbytes, rel=0.05)


def test_tracking_changes_nothing_that_autograd_does():
    with gpt2nb.track():
        assert torch.func.grad(lambda x: x.square().sum())(torch.ones(3)).tolist() == [2, 2, 2]
        w = torch.ones(3, requires_grad=True)
        result = w.exp()
        result.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
        assert pickle.loads(pickle.dumps(w)).requires_grad


def test_the_records_of_a_long_loop_stay_few(monkeypatch):
    monkeypatch.setattr(sys.modules["gpt2nb.memory.measure.storages"], "_MOST_RECORDS", 400)
    w, data = torch.ones(64, 1, requires_grad=True), torch.ones(512, 64)

    def size(steps):
        with gpt2nb.track() as measured:
            for _ in range(steps):
                (data @ w).sum().backward()
        assert measured.parts["activations"] >= data.nbytes
        return len(pickle.dumps(measured))

    assert size(1500) < 2 * size(150)

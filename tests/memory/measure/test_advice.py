"""Each kind of advice is followed, and what that saves is measured."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import LOOPS
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gpt2nb
from gpt2nb.memory.measure import advice, tracking

MiB = 2**20


@pytest.fixture
def small_trades(monkeypatch):
    """Let small models earn the advice that otherwise takes a saving of 64 MiB."""
    monkeypatch.setattr(advice, "_TRADE_BYTES", MiB)


def stack(depth=8, width=32):
    blocks = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(depth)]
    return nn.Sequential(*blocks)


def measure(code, cured):
    with gpt2nb.track() as measured:
        code(cured)
    return measured


def check(code, kind, line):
    before, after = measure(code, cured=False), measure(code, cured=True)
    found = next(each for each in before.advice if each.kind == kind)
    assert line in found.line.text
    assert before.peak - after.peak == pytest.approx(found.bytes, rel=0.2)
    return before, after


def test_losses_that_are_kept_in_a_list():
    def code(cured):
        net, losses = stack(), []
        for _ in range(8):
            loss = net(torch.randn(256, 32)).square().mean()
            losses.append(loss.item() if cured else loss)

    before, after = check(code, "kept losses", "losses.append")
    assert "`losses` keeps" in before.advice[1].change and [each.kind for each in after.advice] == ["no_grad"]


def test_a_running_total_of_losses_beside_training():
    def code(cured):
        net, total = stack(), 0
        for _ in range(8):
            net(torch.randn(256, 32)).square().mean().backward()
            held_out = net(torch.randn(256, 32)).square().mean()
            total += held_out.item() if cured else held_out

    check(code, "kept losses", "total +=")


def test_losses_that_are_kept_after_a_backward_pass_that_retained_their_graphs():
    def code(cured):
        net, losses = stack(), []
        for _ in range(8):
            loss = net(torch.randn(256, 32)).square().mean()
            loss.backward(retain_graph=not cured)
            losses.append(loss)

    assert len(check(code, "retain_graph", "loss.backward")[0].advice) == 1


def test_evaluation_without_no_grad():
    def code(cured):
        net = stack().eval()
        with torch.set_grad_enabled(not cured):
            for _ in range(3):
                net(torch.randn(1024, 32)).argmax(1)

    assert check(code, "no_grad", "argmax")[1].advice == []


def test_float64():
    def code(cured):
        data = torch.from_numpy(np.ones((1024, 32), dtype=np.float32 if cured else None))
        stack().to(data.dtype)(data).square().mean().backward()

    assert check(code, "float64", "from_numpy")[1].advice == []


def train(net, loss_of, micro_batches=1, optimizer=torch.optim.Adam):
    optimizer = optimizer(net.parameters())
    for _ in range(2):
        for _ in range(micro_batches):
            (loss_of() / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_smaller_micro_batch(small_trades):
    def code(cured):
        net, count = stack(width=64), 4 if cured else 1
        train(net, lambda: net(torch.randn(1024 // count, 64)).square().mean(), count)

    before, _ = check(code, "micro-batch", "lambda: net(")
    assert "micro_batch=256" in next(each.change for each in before.advice if each.kind == "micro-batch")


def test_recomputation(small_trades):
    class Net(nn.Module):
        def __init__(self, recompute):
            super().__init__()
            self.blocks, self.recompute = stack(), recompute

        def forward(self, x):
            for block in self.blocks:
                x = x + (checkpoint(block, x, use_reentrant=False) if self.recompute else block(x))
            return x

    def code(cured):
        net = Net(cured)
        train(net, lambda: net(torch.randn(1024, 32)).square().mean())

    _, after = check(code, "recomputation", "lambda: net(")
    assert "recomputation" not in [each.kind for each in after.advice]


def test_full_logits(small_trades):
    def code(cured):
        body, head = stack(2), nn.Linear(32, 4000)

        def score(hidden, targets):
            return F.cross_entropy(head(hidden), targets, reduction="sum")

        def loss():
            hidden, targets = body(torch.randn(512, 32)), torch.randint(4000, (512,))
            if not cured:
                return score(hidden, targets)
            return sum(checkpoint(score, *each, use_reentrant=False) for each in zip(hidden.chunk(8), targets.chunk(8)))

        train(nn.ModuleList([body, head]), loss)

    check(code, "logits", "cross_entropy")


def test_optimizer_state(small_trades):
    def code(cured):
        net = stack(width=128)
        optimizer = torch.optim.Adafactor if cured else torch.optim.AdamW
        train(net, lambda: net(torch.randn(4, 128)).square().mean(), optimizer=optimizer)

    before, after = check(code, "optimizer", "optimizer.step()")
    assert len(before.advice) == 1 and after.advice == []


@pytest.mark.parametrize("make", LOOPS)
def test_a_clean_loop_gets_none(make):
    loop = make()
    with gpt2nb.track() as measured:
        loop.run()
    assert measured.advice == [] and measured.peak > 2 * MiB


def gradient_penalty(net, x):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    penalty = slope.square().mean()
    penalty.backward()
    return penalty


def two_backward_passes(net, x):
    out = net(x)
    out.square().mean().backward(retain_graph=True)
    out.abs().mean().backward()
    return out


def recomputed(net, x):
    for block in net:
        x = checkpoint(block, x.requires_grad_(), use_reentrant=True)
    x.square().mean().backward()


def validated(net, x):
    net(x).square().mean().backward()
    with torch.no_grad():
        return net(x).square().mean()


def in_bf16(net, x):
    with torch.autocast("cpu"):
        loss = net(x).float().square().mean()
    loss.backward()
    return loss


@pytest.mark.parametrize("step", [gradient_penalty, two_backward_passes, recomputed, validated, in_bf16])
def test_a_less_usual_clean_step_gets_none(step):
    net = stack(4)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with gpt2nb.track() as measured:
        for _ in range(4):
            optimizer.zero_grad()
            last = step(net, torch.randn(1024, 32))  # noqa: F841
            optimizer.step()
    assert measured.advice == [] and measured.peak > MiB


def test_a_state_that_is_detached_gets_none():
    gru, state = nn.GRU(16, 64), torch.zeros(1, 128, 64)
    with gpt2nb.track() as measured:
        for batch in torch.randn(4, 8, 128, 16):
            out, state = gru(batch, state.detach())
            out.square().mean().backward()
    assert measured.advice == [] and measured.peak > MiB


def test_losses_that_are_kept_after_their_backward_pass_hold_nothing():
    net, losses = stack(), []
    with gpt2nb.track() as measured:
        for _ in range(6):
            losses.append(net(torch.randn(512, 32)).square().mean())
            losses[-1].backward()
    assert measured.advice == []


def test_a_training_step_that_runs_out_of_memory_is_not_taken_for_evaluation():
    net = stack()
    with pytest.raises(gpt2nb.OutOfMemory, match="budget is 6"), gpt2nb.track(memory="6MiB") as measured:
        net(torch.randn(1024, 32)).square().mean().backward()
    assert [each.kind for each in measured.advice] == ["micro-batch", "recomputation"]
    assert "backward()" in measured.failed_at.text


def test_the_losses_of_one_unrolled_sequence_are_not_taken_for_kept_ones():
    cell, state, total = nn.GRUCell(32, 128), None, 0
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="8MiB") as measured:
        for inputs in torch.randn(40, 64, 32):
            state = cell(inputs, state)
            total = total + state.square().mean()
        total.backward()
    assert [each.kind for each in measured.advice] == ["micro-batch"]


def test_a_budget_that_is_met_gets_no_trades(small_trades):
    net = stack()
    with gpt2nb.track(memory="100MiB") as measured:
        net(torch.randn(1024, 32)).square().mean().backward()
    assert measured.advice == []


def test_collecting_results_on_purpose_gets_none(small_trades):
    net, features = nn.Linear(8, 1024), []
    with gpt2nb.track() as measured, torch.no_grad():
        for batch in torch.randn(20, 64, 8):
            features.append(net(batch))
        torch.cat(features)
    assert measured.advice == [] and measured.peak > 10 * MiB


def test_it_says_when_nothing_is_enough():
    net = stack(width=128)
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="6MiB") as measured:
        train(net, lambda: net(torch.randn(1, 128)).sum())
    (found,) = measured.advice
    assert (found.kind, found.enough, found.along_with) == ("optimizer", False, ())
    assert found.verdict.startswith("Not enough, and no other change is known")


def test_a_real_failure_is_sized_by_the_allocation_that_failed():
    points = torch.ones(2**18, 1).expand(-1, 2**12)
    with pytest.raises(RuntimeError, match="memory"), gpt2nb.track() as measured:
        (points[:, None] - points[None]).sum(-1)  # 1 PiB, more than an address space
    assert measured.advice[0].kind == "chunks" and "262,144 × 262,144 × 4,096" in measured.advice[0].change
    assert "not granted" in repr(measured) and "known to fit" in measured.advice[0].verdict


@pytest.fixture
def full_gpu(monkeypatch):
    """Make `torch.cumsum` fail as on a GPU that has no room left, with figures that the test sets."""
    figures = {}
    monkeypatch.setattr(tracking, "_device_of", lambda *_: figures["device"])
    monkeypatch.setattr(tracking, "free_memory", lambda _: 0)
    monkeypatch.setattr(tracking.CudaMemory, "now", lambda: figures["memory"])

    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.cumsum.default and not args[0].is_meta:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return func(*args, **(kwargs or {}))

    with Full():
        yield figures


@pytest.mark.parametrize("reserved", [5 * MiB, 40 * MiB])
def test_fragmentation_is_named_if_what_is_reserved_would_hold_the_tensor(full_gpu, reserved):
    full_gpu.update(device="cuda", memory=tracking.CudaMemory(4 * MiB, reserved, 4 * MiB, reserved))
    with pytest.raises(torch.OutOfMemoryError), gpt2nb.track() as measured:
        torch.ones(MiB).cumsum(0)
    assert f"4 MiB allocated, and {reserved // MiB} MiB reserved" in repr(measured)
    assert ("expandable_segments" in repr(measured)) == (reserved == 40 * MiB)


def test_a_real_failure_counts_the_variables_that_the_code_never_touched(full_gpu):
    full_gpu.update(device="cpu")
    old_model = nn.Linear(2048, 2048)  # noqa: F841
    with pytest.raises(torch.OutOfMemoryError), gpt2nb.track() as measured:
        torch.ones(MiB).cumsum(0)
    assert "`del old_model`" in measured.advice[0].change and measured.advice[0].enough
    assert measured.peak > 20 * MiB


@pytest.mark.slow
def test_a_worker_gives_advice_on_the_optimizer_at_the_line_that_asked_for_the_profile(small_trades):
    found = gpt2nb.profile(stack(width=128), torch.randn(4, 128), lambda net, x: net(x).sum(), device="cpu")
    assert [(each.kind, "gpt2nb.profile" in each.line.text) for each in found.advice] == [("optimizer", True)]


def test_the_advice_of_a_profile_names_settings_that_save_what_it_says(small_trades):
    arguments = stack(), torch.randn(1024, 32), lambda net, x: net(x).square().mean()
    settings = {"batch_size": 1024, "validation": 0, "workers": 0, "device": "cpu"}
    before = gpt2nb.profile(*arguments, **settings)
    found = next(each for each in before.advice if "micro_batch=256" in each.change)
    after = gpt2nb.profile(*arguments, **settings, micro_batch=256)
    assert before.peak - after.peak == pytest.approx(found.bytes, rel=0.2)

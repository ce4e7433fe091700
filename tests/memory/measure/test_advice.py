"""Each kind of advice is followed, and what that saves is measured."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import LOOPS
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpt2nb
from gpt2nb.memory.measure import advice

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

    before, after = check(code, "kept losses", "loss = net(")
    assert before.advice[0].kind == "kept losses" and [each.kind for each in after.advice] == ["no_grad"]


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
            loss.backward(retain_graph=True)
            losses.append(loss.item() if cured else loss)

    assert len(check(code, "kept losses", "loss = net(")[0].advice) == 1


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


def test_losses_that_are_kept_after_their_backward_pass_hold_nothing():
    net, losses = stack(), []
    with gpt2nb.track() as measured:
        for _ in range(6):
            losses.append(net(torch.randn(512, 32)).square().mean())
            losses[-1].backward()
    assert measured.advice == []


def test_a_training_step_that_runs_out_of_memory_is_not_taken_for_evaluation():
    net = stack()
    with pytest.raises(gpt2nb.OutOfMemory, match="budget is 6 MiB"), gpt2nb.track(memory="6MiB") as measured:
        net(torch.randn(1024, 32)).square().mean().backward()
    assert {each.kind for each in measured.advice} == {"micro-batch", "recomputation"}
    assert "backward()" in measured.failed_at.text and 6 * MiB < measured.peak <= 6.5 * MiB
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="6MiB") as measured:
        net.eval()(torch.randn(1024, 32))
    assert [each.kind for each in measured.advice] == ["no_grad"]


def test_the_losses_of_one_unrolled_sequence_are_not_taken_for_kept_ones():
    cell, state, total = nn.GRUCell(32, 128), None, 0
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="8MiB") as measured:
        for inputs in torch.randn(100, 64, 32):
            state = cell(inputs, state)
            total = total + state.square().mean()
    assert [each.kind for each in measured.advice] == ["micro-batch"]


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

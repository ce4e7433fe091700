from contextlib import suppress

import pytest
import tiny
import torch
from torch import nn

import gpt2nb

MiB = 2**20


def test_a_search_for_what_fits_finds_what_fits():
    refused = []
    with gpt2nb.track(memory="10MiB") as measured:
        for mebibytes in (40, 20, 12, 5):
            try:
                torch.ones(mebibytes * MiB // 4)
                break
            except gpt2nb.OutOfMemory:
                refused.append(mebibytes)
        with suppress(gpt2nb.OutOfMemory):
            refused.append(torch.ones(3 * MiB))
    assert refused == [40, 20, 12] and measured.peak == 5 * MiB and not measured.failed_at and not measured.advice


def test_a_result_whose_size_depends_on_values_is_held_to_it_too():
    mask = torch.ones(MiB, dtype=torch.bool)
    with gpt2nb.track(memory="4MiB"):
        for _ in range(2):
            with pytest.raises(gpt2nb.OutOfMemory, match="take 9 MiB"):
                mask.nonzero()


def test_the_error_has_the_advice_since_a_script_ends_with_it():
    net = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 10))
    predictions = []
    with pytest.raises(gpt2nb.OutOfMemory, match="no_grad") as caught:  # noqa: SIM117
        with gpt2nb.track(memory="10MiB") as measured:
            for batch in torch.randn(20, 256, 64):
                predictions.append(net(batch))
    assert str(caught.value).endswith(str(measured.advice[0]))


def test_a_tensor_far_past_it_is_never_made():
    with pytest.raises(gpt2nb.OutOfMemory, match="take 1.00 GiB at test_budget.py, line"):  # noqa: SIM117
        with gpt2nb.track(memory="10MiB") as measured:
            torch.ones(2**28)
    assert measured.peak == 0 and "1.00 GiB more" in repr(measured)


def test_code_goes_on_for_a_few_steps_and_then_fails_at_the_line_that_passed_it():
    net, steps = nn.Linear(256, 256), 0
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(gpt2nb.OutOfMemory, match="budget is 2 MiB"), gpt2nb.track(memory="2MiB") as measured:
        while True:
            out = net(torch.ones(1024, 256))
            out.square().mean().backward()
            optimizer.step()
            steps += 1
    assert steps == 4 and "out = net" in measured.failed_at.text and "was let go on" in repr(measured)


def test_a_leak_goes_on_only_so_far():
    kept = []
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="2MiB") as measured:
        while True:
            kept.append(torch.ones(MiB // 4))
    assert measured.peak == 16 * MiB


def test_code_does_not_go_on_into_memory_that_is_not_there(monkeypatch):
    monkeypatch.setattr("gpt2nb.memory.measure.budget.free_memory", lambda _: 4 * MiB)
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="2MiB") as measured:
        [torch.ones(MiB // 4) for _ in range(10)]
    assert measured.peak == 4 * MiB


def test_an_error_that_comes_after_it_was_passed_does_not_hide_that():
    with pytest.raises(gpt2nb.OutOfMemory), gpt2nb.track(memory="2MiB"):
        raise ValueError(len(torch.ones(MiB)))


def test_figures_that_differ_are_written_so():
    with pytest.raises(gpt2nb.OutOfMemory, match="4,097 KiB.*4,096 KiB"), gpt2nb.track(memory="4MiB"):
        torch.ones(MiB + 256)


def test_it_changes_no_random_number():
    def draw():
        torch.manual_seed(0)
        return nn.functional.dropout(torch.randn(100)) + torch.randperm(100)

    with gpt2nb.track(memory="1MiB"):
        drawn = draw()
    assert drawn.equal(draw())


def test_it_refuses_workers_that_it_could_not_count():
    arguments = nn.Linear(4, 1), torch.ones(8, 4), lambda net, x: net(x).sum()
    with gpt2nb.track(memory="100MiB"):
        with pytest.raises(gpt2nb.Error, match="budget of their own, as memory="):
            gpt2nb.train(*arguments, steps=1, validation=0, device="cpu", progress=False)
        with pytest.raises(gpt2nb.Error, match="budget of their own, as memory="):
            tiny.finetune(steps=1, workers=1)


def test_training_in_this_process_keeps_to_it():
    net = nn.Sequential(nn.Linear(4, 4096), nn.Tanh(), nn.Linear(4096, 1))
    settings = {"batch_size": 256, "steps": 1, "validation": 0, "workers": 0, "device": "cpu", "progress": False}
    with pytest.warns(gpt2nb.Notice, match="goes on with micro_batch"), gpt2nb.track(memory="8MiB") as measured:
        run = gpt2nb.train(net, torch.ones(256, 4), lambda net, x: net(x).mean(), **settings)
    assert len(run.losses) == 1 and measured.peak <= 8 * MiB


def test_a_view_takes_none_of_it():
    with gpt2nb.track(memory="5MiB") as measured:
        torch.ones(MiB).unsafe_split(MiB // 2)
    assert measured.peak == 4 * MiB

import pytest
import torch
from torch import nn

import gpt2nb
from gpt2nb.memory.measure import storages

MiB = 2**20


def test_storages_count_once_and_from_birth_to_death():
    with gpt2nb.track() as measured:
        first = torch.zeros(MiB)
        view = first[:10].add_(1)
        del first
        torch.ones(2 * MiB)
        del view
        kept = torch.tensor([0.0] * 256)
    assert measured.peak == 12 * MiB and measured.timeline[-1]["total"] == kept.nbytes
    assert [each["shape"] for each in measured.largest()] == [(2 * MiB,), (MiB,)]
    assert measured.device_peak > measured.peak


def test_any_training_step_is_split_by_part_phase_and_block():
    net = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))
    optimizer, weights = torch.optim.Adam(net.parameters()), sum(each.nbytes for each in net.parameters())
    with gpt2nb.track() as measured:
        for _ in range(2):
            nn.MSELoss()(net(x := torch.randn(2048, 256)), x).backward()
            optimizer.step()
    assert (measured.parts["weights"], measured.parts["gradients"]) == (weights, weights)
    assert measured.parts["optimizer"] == pytest.approx(2 * weights, abs=64)
    assert list(measured.phases) == ["forward", "loss", "backward", "update"]
    assert measured.peak == measured.phases["backward"]
    assert measured.blocks["1"]["activations"] >= 4 * MiB


def test_it_agrees_with_the_process():
    def work(worker):
        with gpt2nb.track() as warm:
            torch.ones(1)
        with gpt2nb.track() as measured:
            (torch.ones(64 * MiB) + 1).sum()
        return measured.peak / (measured.device_peak - warm.device_peak)

    assert gpt2nb.launch(work, device="cpu")[0] == pytest.approx(1, abs=0.05)


def test_a_long_loop_keeps_its_peak_in_bounded_records(monkeypatch):
    monkeypatch.setattr(storages, "_MOST_RECORDS", 2000)
    with gpt2nb.track() as measured:
        assert len([torch.ones(1) for _ in range(300)] + [torch.ones(MiB)]) == 301
        for _ in range(6000):
            torch.ones(8)
    assert measured.peak == 4 * MiB + 1200 and len(measured._allocations) < 2100 and len(measured.timeline) <= 1500


def test_an_error_leaves_a_profile_and_no_hooks():
    with pytest.raises(RuntimeError), gpt2nb.track() as measured:
        nn.Linear(4, 4)(torch.ones(5))
    assert measured.parts["weights"] == 80 and not nn.modules.module._global_forward_hooks


def counted_parts(measured):
    return {part: count for part, count in measured.parts.items() if count}


def test_a_model_that_is_only_built_is_weights_and_plain_data_is_other():
    with gpt2nb.track() as measured:
        net = nn.Sequential(nn.Linear(300, 500), nn.BatchNorm1d(500))
        unused, data = torch.ones(1000, requires_grad=True), torch.randn(700, 300)
    weights = unused.nbytes + sum(each.nbytes for each in net.state_dict().values())
    assert counted_parts(measured) == {"weights": weights, "other": data.nbytes}
    assert "tensors peak at 1.39 MiB" in repr(measured) and "by phase" not in repr(measured)


def test_a_leaf_is_weights_and_its_grad_is_gradients_even_if_both_are_gone():
    with gpt2nb.track() as measured:
        w = torch.randn(512, 512, requires_grad=True)
        (torch.randn(64, 512) @ w).tanh().sum().backward()
        del w
    assert measured.parts["weights"] == measured.parts["gradients"] == MiB
    # At the peak the input is still saved, and the gradient of the product is on its way.
    assert measured.parts["activations"] == pytest.approx(MiB // 8, abs=8) == measured.parts["other"]


def test_an_activation_with_the_shape_of_a_weight_is_no_gradient():
    with gpt2nb.track() as measured:
        first, second = (torch.randn(shape, requires_grad=True) for shape in ((8, 64), (64, 256)))
        (torch.randn(256, 8) @ first @ second).sum().backward()
    assert max(point["gradients"] for point in measured.timeline) == first.nbytes + second.nbytes


def test_sparse_gradients_are_counted():
    table = nn.Embedding(10_000, 256, sparse=True)
    with gpt2nb.track() as measured:
        table(torch.arange(1024)).square().sum().backward()
    gradient = table.weight.grad
    assert measured.timeline[-1]["gradients"] == gradient._values().nbytes + gradient._indices().nbytes

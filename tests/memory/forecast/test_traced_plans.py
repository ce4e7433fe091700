import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import gpt2nb

MiB = 2**20
HERE = {"device": "cpu", "workers": 0, "batch_size": 16}


def classify(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def labelled(inputs):
    return TensorDataset(inputs, torch.randint(10, (len(inputs),)))


def mlp(width=256):
    net = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Dropout(), nn.Linear(width, width), nn.Linear(width, 10))
    return net, labelled(torch.randn(40, 64)), classify


def convolutional():
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    net = nn.Sequential(
        *stem, nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    )
    return net, labelled(torch.randn(40, 3, 32, 32)), classify


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(99, 48), nn.LSTM(48, 64, 2, batch_first=True), nn.Linear(64, 10)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0][:, -1])


def lstm():
    return Reader(), labelled(torch.randint(99, (40, 50))), classify


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 500, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    net = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    items = [{"input_ids": ids, "attention_mask": ids > 9, "labels": ids[:16]} for ids in torch.randint(500, (40, 32))]
    return net, items, lambda net, batch: net(**batch).loss


def tensors(forecast):
    return forecast.peak - forecast.parts["runtime"]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (mlp, {}),
        (mlp, {"optimizer": torch.optim.Adam}),
        (mlp, {"optimizer": "adafactor", "step_in_backward": True}),
        (mlp, {"precision": "bf16"}),
        (convolutional, {}),
        (convolutional, {"micro_batch": 6}),
        (lstm, {}),
        (t5, {}),
    ],
)
def test_the_trace_matches_the_measured_tensors(make, settings):
    net, data, loss = make()
    before = [each.clone() for each in net.state_dict().values()], torch.get_rng_state()
    forecast, found = (each(net, data, loss, **HERE, **settings) for each in (gpt2nb.plan, gpt2nb.profile))
    assert tensors(forecast) == pytest.approx(found.peak, rel=0.05), (forecast.parts, found)
    assert forecast.parts["weights"] == found.parts["weights"] and forecast.parts.keys() == {*found.parts, "runtime"}
    assert set(found.blocks) <= {*dict(net.named_children()), "other"} and len(found.blocks) > 2
    torch.testing.assert_close((list(net.state_dict().values()), torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(each.grad is None for each in net.parameters())


def test_a_model_on_meta_that_no_machine_holds():
    with torch.device("meta"):
        net = nn.Sequential(nn.Linear(64, 10**6), nn.Linear(10**6, 10**6), nn.Linear(10**6, 10))
    forecast = gpt2nb.plan(net, *mlp()[1:], machine="a100")
    assert forecast.parts["weights"] == 4 * sum(each.numel() for each in net.parameters()) > 2**41
    assert not forecast.fits and "CPU's operators" in repr(forecast)
    with pytest.raises(gpt2nb.Error, match="no weights to run"):
        gpt2nb.profile(net, *mlp()[1:])


def test_tracing_a_whole_gpt2_agrees_with_replaying_two_blocks():
    model, shape = (
        tiny.model(n_layer=3, n_embd=64, n_positions=128, vocab_size=2000),
        {"batch_size": 4, "device": "cpu"},
    )

    def loss(net, ids):
        net.output = net(ids, ids)  # as the naive recipe holds its logits
        return net.output.loss

    traced = gpt2nb.plan(model.module, torch.randint(2000, (20, 128)), loss, **shape)
    replayed = gpt2nb.plan(model, context=128, naive="logits", **shape)
    assert tensors(traced) == pytest.approx(tensors(replayed), rel=0.05)
    products = [each.forecaster.cost(each.job).products for each in (traced, replayed)]
    assert products[0] == pytest.approx(products[1], rel=0.001)


def test_code_may_look_at_its_masks_and_lengths():
    def loss(net, ids):
        real = torch.ones_like(ids, dtype=torch.bool).masked_fill_(ids == 0, False)
        hidden = net.lstm(net.embed(ids[:, : int(real.sum(1).max())]))[0]
        return net.head(hidden[real]).sum(), int(real.sum())

    data = [torch.ones(length % 12 + 1, dtype=torch.long) for length in range(30)]
    options = {"collate": lambda items: pad_sequence(items, batch_first=True), **HERE}
    forecast, found = (each(Reader(), data, loss, **options) for each in (gpt2nb.plan, gpt2nb.profile))
    assert tensors(forecast) == pytest.approx(found.peak, rel=0.05) and "differ in size" in repr(forecast)


def test_what_cannot_be_traced_says_why_and_can_be_profiled():
    def loss(net, batch):
        scores = torch.zeros(len(batch[0]), 10)
        scores += net(batch[0])
        return scores.sum() if scores.mean() > 0 else scores.abs().sum()

    net, data, _ = mlp()
    with pytest.raises(gpt2nb.Error, match=r"scores.mean\(\) > 0.*depends on the values.*gpt2nb.profile"):
        gpt2nb.plan(net, data, loss, **HERE)
    assert gpt2nb.profile(net, data, loss, **HERE).peak > 0


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (lambda net, data, loss: [net], {}, "Pass a dataset and a loss"),
        (lambda net, data, loss: ["gpt2", data], {}, "go with a torch.nn.Module"),
        (lambda net, data, loss: [net, [], loss], {}, "empty"),
        (lambda *given: given, {"replay": 0.2}, "setting of finetune"),
        (lambda *given: given, {"naive": True}, "recipe for GPT-2"),
        (lambda net, data, loss: [net, labelled(torch.ones(20, 3)), loss], {}, "cannot be traced.*RuntimeError"),
    ],
)
def test_bad_arguments_are_refused(arguments, settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        gpt2nb.plan(*arguments(*mlp()), **settings)


@pytest.mark.slow
def test_train_keeps_to_a_budget_from_its_first_step():
    net = nn.Sequential(nn.Linear(1, 2048), nn.Tanh(), nn.Tanh(), nn.Tanh(), nn.Linear(2048, 1))
    call, options = (net, torch.randn(16, 512, 1), lambda net, x: net(x).square().mean()), {"device": "cpu"}
    options |= {"batch_size": 16, "steps": 1, "validation": 0, "progress": False}
    budget = gpt2nb.plan(*call, micro_batch=4, memory="1GiB", **options).peak + MiB
    with gpt2nb.track() as caller:
        run = gpt2nb.train(*call, memory=budget, **options)
    assert run.settings["micro_batch"] == 4 and run.peak_memory < budget
    assert caller.peak < MiB and caller.workers == [pytest.approx(run.peak_memory, rel=0.02)]
    with pytest.raises(gpt2nb.OutOfMemory, match="Does not fit"):
        gpt2nb.train(*call, "other", memory="2MiB", **options)


def test_running_out_of_memory_never_cuts_up_a_batch_norm():
    def greedy(net, batch):
        return torch.empty(2**60, dtype=torch.uint8)

    net, data, _ = convolutional()
    with pytest.raises(gpt2nb.OutOfMemory, match="with 16 items at a time.*micro_batch=8"):
        gpt2nb.train(net, data, greedy, "run", steps=1, progress=False, validation=0, **HERE)


def test_cutting_up_a_batch_norm_is_never_silent():
    call = convolutional()
    budget = gpt2nb.plan(*call, micro_batch=4, memory="1GiB", **HERE).peak
    with pytest.warns(gpt2nb.Notice, match="Batch norm will see 4 items"):
        gpt2nb.train(*call, memory=budget, steps=1, progress=False, validation=0, **HERE)

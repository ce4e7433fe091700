import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import gpt2nb

QUIET = {"device": "cpu", "progress": False}


def points(count=23):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))


def line():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


def error(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def test_a_module_with_no_config_trains_alike_on_two_workers():
    class Scaled(nn.Linear):
        factor = 2.0

    def loss(net, batch):
        return error(net, batch) * net.factor

    net = Scaled(3, 1)
    before = tiny.flat(net)
    options = {"steps": 10, "batch_size": 5, "lr": 0.05, "validation": 0.3, **QUIET}
    one, two = (gpt2nb.train(net, points(), loss, workers=workers, **options) for workers in (0, 2))
    tiny.assert_same_run(two, one, net)
    assert tiny.field(two, "tokens", "validation") == [7] * 4 and 1 in tiny.field(two, "tokens")
    assert type(two.model) is Scaled and torch.equal(tiny.flat(net), before)
    assert two.validation_losses[10] < two.validation_losses[0]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_best_model_comes_back_through_its_own_loader(workers):
    class Own(nn.Linear):
        def save_pretrained(self, folder):
            Path(folder, "own.json").write_text(
                json.dumps({k: v.tolist() for k, v in self.state_dict().items()}), "utf-8"
            )

        @classmethod
        def from_pretrained(cls, folder):
            net, stored = cls(3, 1), json.loads(Path(folder, "own.json").read_bytes())
            net.load_state_dict({name: torch.tensor(value) for name, value in stored.items()})
            net.loaded_by_itself = True
            return net

    x, y = points().tensors
    held = torch.utils.data.TensorDataset(x, y / 2)  # training passes its optimum on the way
    options = {"steps": 40, "lr": 0.1, "eval_every": 2, "validation": held, "workers": workers, **QUIET}
    net = Own(3, 1)
    net.load_state_dict(line().state_dict())
    run = gpt2nb.train(net, points(), error, "run", **options)
    for best in (run.model, gpt2nb.open_run("run", Own).model):
        assert type(best) is Own and best.loaded_by_itself
        assert error(best, held.tensors).item() == pytest.approx(min(run.validation_losses.values()), rel=1e-4)
    assert error(run.last, held.tensors) > 2 * error(run.model, held.tensors)


def test_it_resumes_with_buffers_and_needs_the_module_to_open():
    def net():
        return nn.Sequential(line(), nn.BatchNorm1d(1), nn.Dropout(0.2))

    options = {"steps": 8, "batch_size": 4, "validation": 0, "workers": 0, **QUIET}
    gpt2nb.train(net(), points(24), error, "run", on_event=tiny.stop_at(3), **options)
    run, calm = (gpt2nb.train(net(), points(24), error, out, resume=True, **options) for out in ("run", "calm"))
    assert run.resumed_from == 3
    torch.testing.assert_close(
        gpt2nb.open_run("run", net()).model.state_dict(), calm.model.state_dict(), atol=0, rtol=0
    )
    with pytest.raises(gpt2nb.Error, match="module=Sequential"):
        gpt2nb.open_run("run").model  # noqa: B018
    with pytest.raises(gpt2nb.Error, match="data was 24 items"):
        gpt2nb.train(net(), points(20), error, "run", resume=True, **options)


@pytest.mark.slow
def test_t5_small_on_two_workers_ignores_padding():
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    words, net = (kind.from_pretrained("google-t5/t5-small") for kind in (AutoTokenizer, T5ForConditionalGeneration))
    pairs = [("say: " + text, " ".join(text.split()[:length])) for length, text in enumerate(tiny.RECORDS[:3], 1)]

    def collate(items):
        sources, targets = (words(list(side), padding=True, return_tensors="pt") for side in zip(*items))
        return {**sources, "labels": targets.input_ids.masked_fill(targets.attention_mask == 0, -100)}

    def loss(module, batch):
        count = (batch["labels"] != -100).sum()
        return module(**batch).loss * count, count

    options = {"steps": 2, "batch_size": 3, "lr": 1e-3, "optimizer": "adafactor", "validation": pairs, "workers": 2}
    run = gpt2nb.train(net, pairs, loss, collate=collate, **options, **QUIET)
    assert type(run.model) is T5ForConditionalGeneration
    for module, step in ((net, 0), (run.model, 2)):
        total, count = map(sum, zip(*(loss(module, collate([pair])) for pair in pairs)))  # with no padding at all
        assert run.validation_losses[step] == pytest.approx((total / count).item(), rel=1e-3)
    assert tiny.field(run, "tokens") == [count, count] and run.validation_losses[2] < run.validation_losses[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": "gpt2"}, "use finetune"),
        ({"dataset": iter([1])}, "Pass a list"),
        ({"dataset": torch.utils.data.DataLoader([1])}, "loader.dataset"),
        ({"dataset": []}, "empty"),
        ({"dataset": (torch.ones(8, 2), torch.ones(8))}, "TensorDataset"),
        ({"dataset": SimpleNamespace(iloc=None, columns=[])}, "DataFrame gives columns"),
        ({"module": torch.nn.Linear}, "Linear is a class"),
        ({"loss": torch.nn.CrossEntropyLoss()}, r"take \(outputs, targets\)"),
        ({"loss": torch.nn.functional.mse_loss}, r"take \(outputs, targets\)"),
        ({"dataset": [object()]}, "collate="),
        ({"loss": lambda net, batch: net(batch[0])}, "one number"),
        ({"loss": lambda net, batch: error(net, batch).detach()}, "does not depend"),
        ({"replay": 0.2}, "setting of finetune"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(gpt2nb.Error, match=message):
        gpt2nb.train(**{"module": line(), "dataset": points(), "loss": error, "workers": 0, **QUIET, **change})


def test_a_validation_loss_that_is_not_finite_is_reported():
    items = [(torch.ones(1), torch.ones(1))] * 4
    spoiled = [(torch.tensor([float("nan")]), torch.ones(1))]
    options = {"steps": 2, "validation": spoiled, "workers": 0, "device": "cpu", "progress": False}
    with pytest.warns(gpt2nb.Notice, match="held-out data for NaN"):
        gpt2nb.train(torch.nn.Linear(1, 1), items, lambda net, batch: net(batch[0]).mean(), **options)

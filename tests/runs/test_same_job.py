"""`train` resumes the job that it is given, and never hands back another's result."""

import json
import random
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import gpt2nb

pytestmark = pytest.mark.filterwarnings("ignore:Training made")
QUIET = {"steps": 2, "workers": 0, "device": "cpu", "progress": False}
X = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.first, self.side, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8, momentum=job["momentum"])
        self.activation, self.dropout = getattr(nn, job["activation"])(), nn.Dropout(job["dropout"])
        for each in self.side.parameters():  # so that the first loss does not show this branch
            nn.init.zeros_(each)

    def forward(self, x):
        hidden = self.dropout(self.activation(self.norm(self.first(x))))
        skipped = hidden.detach() if self.job["detach"] else hidden
        return self.last(skipped + self.job["side"] * self.side(hidden))


class Item:
    def __init__(self, x, label):
        self.x, self.label = x, label


@dataclass
class Lazy:
    corrected: int | None

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return Item(X[index].numpy(), (index + (index == self.corrected)) % 3)


CHOICES = {
    "activation": ["ReLU", "Tanh", "LeakyReLU", "GELU"],
    "dropout": [0.0, 0.1, 0.2],
    "momentum": [0.1, 0.3],
    "side": [1.0, 2.0],
    "detach": [False, True],
    "weights": [0, 1],
    "corrected": [None, 1, 37, 98],
    "scale": [1.0, 1.01],
    "smoothing": [0.0, 0.1],
    "penalty": [0.0, 1e-4],
    "optimizer": ["AdamW", "Adam", "RAdam"],
    "betas": [(0.9, 0.999), (0.8, 0.999), (0.9, 0.95)],
    "eps": [1e-8, 1e-6],
    "decay": [0.01, 0.02],
    "amplified": [1.0, 2.0],
    "warmup": [0.001, 0.002],
    "floor": [0.0, 0.1],
    "threshold": [0.3, 0.5],
}


def train(job, out=None, **settings):
    """Each function sees only its own choices, so that an edit to one leaves the others as they were."""
    scale, smoothing, penalty = job["scale"], job["smoothing"], job["penalty"]

    def collate(items):
        x = torch.from_numpy(np.stack([each.x for each in items]))
        return scale * x, torch.tensor([each.label for each in items])

    def loss(net, batch):
        size = net.first.weight.square().sum()
        return F.cross_entropy(net(batch[0]), batch[1], label_smoothing=smoothing) + penalty * size

    def optimizer(parameters):
        def amplify(*_):
            parameters[-1].grad.mul_(job["amplified"]).add_(job["amplified"] - 1)

        options = {"lr": 0.01, "betas": job["betas"], "eps": job["eps"], "weight_decay": job["decay"]}
        made = getattr(torch.optim, job["optimizer"])(parameters, **options)
        made.register_step_pre_hook(amplify)
        return made

    def schedule(progress):
        return min((progress + 1e-4) / job["warmup"], max(1 - progress, job["floor"]))

    def metrics(net, batch):
        return {"sure": (net(batch[0]).softmax(-1) > job["threshold"]).float().mean()}

    torch.manual_seed(job["weights"])
    own = {"collate": collate, "optimizer": optimizer, "schedule": schedule, "metrics": metrics}
    return gpt2nb.train(Network(job), Lazy(job["corrected"]), loss, out, **own | QUIET | settings)


USUAL = {name: values[0] for name, values in CHOICES.items()}


@pytest.mark.parametrize("edited", CHOICES)
def test_one_edit_never_gets_the_earlier_result_and_no_edit_always_resumes(edited):
    chance = random.Random(edited)
    job = {name: chance.choice(values) for name, values in CHOICES.items()}
    edit = {edited: chance.choice([each for each in CHOICES[edited] if each != job[edited]])}
    first, other, again = train(job), train(job | edit), train(dict(job))
    assert (other.resumed_from, again.resumed_from) == (0, 2)
    assert again.out == first.out != other.out


def test_a_named_run_resumes_with_other_first_weights_or_metrics_but_not_another_module():
    train(USUAL, "run")
    assert train(USUAL | {"weights": 1, "threshold": 0.5}, "run").resumed_from == 2
    with pytest.raises(gpt2nb.Error, match="the module or the loss has changed"):
        train(USUAL | {"weights": 1, "activation": "Tanh"}, "run")
    with pytest.raises(gpt2nb.Error, match="the data has changed"):
        train(USUAL | {"corrected": 37}, "run")


def error(net, batch, scale=1.0):
    return scale * net(batch).square().mean()


def line():
    torch.manual_seed(0)
    return nn.Linear(4, 1)


def test_other_code_for_the_same_job_resumes_and_so_does_another_rounding():
    losses = [error, lambda net, batch: (net(batch) ** 2).mean(), partial(error, scale=1 + 2e-6)]
    assert [gpt2nb.train(line(), X, loss, **QUIET).resumed_from for loss in losses] == [0, 2, 2]


class Changed:
    def __init__(self, change, count=100):
        self.change, self.count = change, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.change(X[index % 100])


def with_a_gradient_penalty(net, batch):
    with torch.enable_grad():
        x = batch.clone().requires_grad_()
        return torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0].square().mean()


@pytest.mark.parametrize(
    ("data", "loss", "reason"),
    [
        (Changed(lambda x: x + torch.randn(4)), error, "random augmentation"),
        (Changed(lambda x: x * np.random.default_rng().random()), error, "random augmentation"),
        (Changed(lambda x: time.sleep(0.002) or x, count=10**6), error, "reading all the data"),
        (X, lambda net, batch: error(net, batch, 1 + np.random.default_rng().random()), "loss differs each time"),
        (X, with_a_gradient_penalty, "takes gradients itself"),
    ],
)
def test_a_job_that_cannot_be_known_starts_anew_and_says_why_unless_it_is_named(data, loss, reason):
    call = partial(gpt2nb.train, line(), data, loss, validation=0, **QUIET)
    with pytest.warns(gpt2nb.Notice, match=f"starts a new run.*{reason}.*out="):
        first, second = call(), call()
    assert second.resumed_from == 0 and second.out != first.out
    assert call(first.out).resumed_from == 2


def test_trying_a_job_changes_nothing_of_the_callers_and_never_goes_backward(monkeypatch):
    net, seen = nn.Sequential(line(), nn.BatchNorm1d(1), nn.Dropout()), []

    def loss(module, batch):
        seen.append(len(batch))
        return error(module, batch, 1 + random.random() + np.random.rand())

    gpt2nb.train(net, X, loss, **QUIET)
    seen.clear()
    before = [tiny.flat(net), net[1].running_mean.clone(), torch.get_rng_state()]
    chance = random.getstate(), np.random.get_state()[1].tolist()
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", pytest.fail)
    monkeypatch.setattr(torch, "manual_seed", pytest.fail)
    assert gpt2nb.train(net, X, loss, **QUIET).resumed_from == 2
    assert all(map(torch.equal, before, [tiny.flat(net), net[1].running_mean, torch.get_rng_state()]))
    assert chance == (random.getstate(), np.random.get_state()[1].tolist()) and net.training and not seen


def test_a_new_run_is_format_2():
    run = gpt2nb.train(line(), X, error, **QUIET)
    assert json.loads((run.out / "run.json").read_bytes())["gpt2nb"] == {"format": 2}

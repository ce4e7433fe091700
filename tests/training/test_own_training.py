"""`train` with the user's own loss, optimizer, schedule and metrics."""

import math
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import gpt2nb

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
POINTS = torch.utils.data.TensorDataset(X, X.sum(1, keepdim=True))


def line(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(3, 1).to(dtype)


def error(net, batch, alpha=1.0):
    return alpha * F.mse_loss(net(batch[0].to(net.weight.dtype)).float(), batch[1])


def train(loss=error, out=None, net=None, **settings):
    usual = {"steps": 8, "batch_size": 24, "validation": 0, "workers": 0, "device": "cpu", "progress": False}
    return gpt2nb.train(net or line(), POINTS, loss, out, resume=bool(out), **usual | settings)


def test_a_run_that_ends_in_nan_is_not_finished():
    calls = iter(range(100))
    with pytest.raises(gpt2nb.Error, match="NaN or infinite 3 times"), pytest.warns(gpt2nb.Notice, match="skipped"):
        train(lambda net, batch: error(net, batch, math.nan if next(calls) >= 5 else 1), "run", save_every=1)
    assert "not finished" in repr(gpt2nb.open_run("run"))


@pytest.mark.parametrize(
    "more", [{}, {"optimizer": "adafactor"}, {"optimizer": torch.optim.RMSprop}, {"step_in_backward": True}], ids=str
)
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.filterwarnings("ignore:This call starts a new run")
def test_a_step_that_is_not_finite_changes_nothing(more, bad):
    calls, options = iter(range(100)), {"schedule": lambda progress: 1, **more}
    with pytest.warns(gpt2nb.Notice, match=f"Step {bad + 1} was skipped"):
        run = train(lambda net, batch: error(net, batch, math.inf if next(calls) == bad else 1), steps=5, **options)
    torch.testing.assert_close(tiny.flat(run.last), tiny.flat(train(steps=4, **options).last), atol=1e-6, rtol=0)


def test_in_backward_says_that_some_weights_may_have_moved():
    def loss(net, batch):
        return error(net, batch) + ((net.bias * 0).sqrt().sum() if next(calls) == 0 else 0)

    calls = iter(range(100))
    with pytest.warns(gpt2nb.Notice, match="have moved all the same"):
        assert tiny.flat(train(loss, steps=3, step_in_backward=True).last).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", torch.optim.Adam])
def test_a_half_module_moves_as_a_full_one_does_and_resumes_exactly(dtype, optimizer):
    options = {"steps": 150, "lr": 1e-4, "optimizer": optimizer, "schedule": lambda progress: 1}
    train(out="run", net=line(dtype), on_event=tiny.stop_at(70), **options)
    half, calm, full = (
        train(out=out, net=line(kind), **options)
        for out, kind in (("run", dtype), ("calm", dtype), ("full", torch.float32))
    )
    moved, wanted = tiny.flat(half.last).float() - tiny.flat(line(dtype)), tiny.flat(full.last) - tiny.flat(line())
    assert half.last.weight.dtype == dtype and (moved - wanted).norm() < 0.15 * wanted.norm()
    assert half.resumed_from == 70 and half.losses == calm.losses


@pytest.mark.parametrize("second", [lambda y: (y > 0).sum(), lambda y: (y > 99).sum(), lambda y: 0.4, len])
def test_a_mean_is_never_taken_for_a_sum(second):
    with pytest.raises(gpt2nb.Error, match="first number is a mean"):
        train(lambda net, batch: (error(net, batch), second(batch[1])), on_event=pytest.fail)


def test_a_count_may_be_a_weight(recwarn):
    weighted = train(lambda net, batch: (error(net, batch) * 7.3, 7.3))
    assert not recwarn and weighted.losses == pytest.approx(train().losses, rel=1e-5)


def grouped(parameters):
    return torch.optim.SGD([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.01}], lr=0.1, momentum=0.9)


@pytest.mark.parametrize("optimizer", [grouped, partial(torch.optim.NAdam, lr=0.05)])
def test_own_optimizer_and_schedule_equal_a_plain_loop_and_resume_exactly(optimizer):
    options = {"optimizer": optimizer, "schedule": lambda progress: 1 - progress, "clip": 0}
    train(out="run", on_event=tiny.stop_at(3), **options)
    run, calm = train(out="run", **options), train(out="calm", **options)
    assert (
        run.resumed_from == 3 and run.losses == calm.losses and torch.equal(tiny.flat(run.last), tiny.flat(calm.last))
    )
    net = line()
    plain = optimizer(list(net.parameters()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(plain, lambda step: 1 - step / 8)
    for lr in tiny.field(run, "lr"):
        assert lr == pytest.approx(plain.param_groups[0]["lr"])
        plain.zero_grad()
        error(net, POINTS.tensors).backward()
        plain.step()
        scheduler.step()
    torch.testing.assert_close(tiny.flat(run.last), tiny.flat(net))
    for change in ({"optimizer": "adamw"}, {"optimizer": torch.optim.Adagrad}, {"schedule": None}):
        with pytest.raises(gpt2nb.Error, match=f"the {next(iter(change))} (was|has changed)"):
            train(out="run", **options | change)


@pytest.mark.slow
def test_metrics_are_averaged_over_uneven_batches_and_workers_and_are_shown():
    def metrics(net, batch):
        return {"close": ((net(batch[0]) - batch[1]).abs() < 1).float().mean(), "<b>": math.nan}

    held = (item for item in zip(*(each[:7] for each in POINTS.tensors)))
    run = train(out="run", metrics=metrics, validation=held, workers=2, micro_batch=3, optimizer=grouped)
    wanted = metrics(run.last, [each[:7] for each in POINTS.tensors])["close"].item()
    for each in (run, gpt2nb.open_run("run")):
        last = tiny.field(each, "metrics", "validation")[-1]
        assert last["close"] == pytest.approx(wanted) and math.isnan(last["<b>"])
    assert f"{wanted:.4g}" in repr(run) and "&lt;b&gt;" in run._repr_html_()


def test_constant_buffers_may_be_sparse_or_expanded():
    net = line()
    net.register_buffer("edges", torch.eye(3).to_sparse(), persistent=False)
    net.register_buffer("positions", torch.arange(3).expand(2, 3))
    assert train(net=net).losses == train().losses


def test_a_peft_module_comes_back():
    peft = pytest.importorskip("peft")
    net = peft.get_peft_model(nn.Sequential(line()), peft.LoraConfig(r=1, target_modules=["0"]))
    run = train(lambda net, batch: F.mse_loss(net(batch[0]), batch[1]), net=net, lr=0.1)
    assert type(run.model) is type(net) and F.mse_loss(run.model(X), POINTS.tensors[1]) < run.losses[0] / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": torch.optim.SGD(line().parameters())}, "optimizer must be"),
        ({"optimizer": lambda _: torch.optim.SGD(line().parameters())}, "parameters that it is given"),
        ({"optimizer": lambda _: None}, "must give a torch optimizer"),
        ({"optimizer": torch.optim.SGD, "weight_decay": 0.1}, "own optimizers"),
        ({"schedule": "cosine"}, "function of the progress"),
        ({"schedule": lambda progress: 0.5 - progress}, "0 or more"),
        ({"metrics": lambda net, batch: {}}, "Pass validation="),
        ({"metrics": lambda net, batch: 1, "validation": 0.2}, "dict of numbers"),
        ({"metrics": lambda net, batch: {"all": batch[1]}, "validation": 0.2}, "'all' must be one number"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        train(**settings)

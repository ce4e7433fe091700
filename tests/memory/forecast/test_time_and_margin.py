import os
from itertools import pairwise

import psutil
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.files import cache_folder
from gpt2nb.memory.forecast import planner, timing, whole_call
from gpt2nb.memory.forecast.costs import Cost
from gpt2nb.runtime.hardware.host import tunable_allocator
from gpt2nb.training.job import MemoryUse

HERE = {"device": "cpu", "workers": 0}


def test_a_named_machine_is_timed_by_its_published_rate_and_says_so(monkeypatch):
    monkeypatch.setattr(timing, "run_on", pytest.fail)
    t4, a100 = (gpt2nb.plan("gpt2", machine=each, context=1024, steps=100) for each in ("colab-t4", "a100"))
    at_the_published_rate = 6 * 124e6 * 8 * 1024 / 65e12
    assert at_the_published_rate < t4.step_seconds < 10 * at_the_published_rate
    assert t4.seconds == 100 * t4.step_seconds > 3 * a100.seconds and "unmeasured" in repr(t4)
    assert gpt2nb.plan("gpt2", machine="l4", minutes=2).seconds == 120
    assert gpt2nb.plan("gpt2", machine="tpu-v5e", epochs=1).seconds is None
    prices = t4.prices()
    assert prices["recompute=12"].time > 0.1 and prices["lora=8"].time < 0 and prices["lora=8"].bytes < -(2**30)


def test_this_machine_is_measured_once_and_a_damaged_cache_again(monkeypatch, tmp_path):
    monkeypatch.setenv("GPT2NB_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "_PROBE_SECONDS", 0)
    calls, plain = [], timing.run_on
    monkeypatch.setattr(timing, "run_on", lambda *args: calls.append(1) or plain(*args))

    def in_a_new_kernel():
        timing._rates.clear()
        return gpt2nb.plan("gpt2", **HERE).step_seconds

    assert in_a_new_kernel() == in_a_new_kernel() > 0 and len(calls) == 1
    next((cache_folder() / "rates").iterdir()).write_text("[1, ", "utf-8")
    assert in_a_new_kernel() > 0 and len(calls) == 2


@pytest.fixture
def bf16_gain(monkeypatch):
    """Give this CPU bf16 instructions, which make its products so many times as fast."""

    def set_gain(gain):
        rates = timing.Rates({"fp32": 1e-11, "bf16": 1e-11 / gain}, Cost(), measured=True)
        monkeypatch.setattr(timing, "rates_of", lambda backend: rates)

    monkeypatch.setattr(timing, "has_bf16", lambda: True)
    return set_gain


def test_bf16_is_finetunes_default_only_where_it_pays_and_fits(bf16_gain):
    def chosen(model="gpt2", **settings):
        return gpt2nb.plan(model, **{"device": "cpu", "batch_size": 1, "context": 512} | settings).settings["precision"]

    bf16_gain(2.0)
    least = gpt2nb.plan("gpt2", device="cpu", batch_size=1, context=512, precision="fp32", recompute=12).peak
    assert chosen() == "bf16"
    others = {"precision": "fp32"}, {"context": 64}, {"model": tiny.model(n_positions=512)}, {"machine": "binder"}
    assert {chosen(**each) for each in (*others, {"memory": least - 200 * 2**20})} == {"fp32"}
    x, net = torch.randn(512, 512), torch.nn.Linear(512, 512)
    own = gpt2nb.plan(net, x, lambda net, x: net(x).sum(), batch_size=512, device="cpu")
    assert own.settings["precision"] == "fp32"
    bf16_gain(1.1)
    assert chosen() == "fp32"


@pytest.mark.slow
def test_a_resumed_run_keeps_its_precision_when_the_rates_change(bf16_gain):
    wide = {"start": tiny.model(n_embd=512, n_layer=1), "context": 64, "validation": 0}
    losses = {}
    for precision, first_gain, later_gain in (("bf16", 2.0, 1.1), ("fp32", 1.1, 2.0)):
        bf16_gain(first_gain)
        tiny.finetune(precision, steps=1, **wide)
        bf16_gain(later_gain)
        losses[precision] = tiny.finetune(precision, steps=2, **wide).losses
        tiny.finetune(f"given-{precision}", steps=1, precision=precision, **wide)
        assert losses[precision] == tiny.finetune(f"given-{precision}", steps=2, precision=precision, **wide).losses
    assert losses["bf16"] != losses["fp32"]


def test_finetune_says_how_long_before_its_first_step(capsys):
    said = []
    tiny.finetune("run", progress=True, on_event=lambda event: said.append(capsys.readouterr().err))
    assert "Expect about" in said[0] and "for 6 steps" in said[0]
    tiny.finetune("run", progress=True, steps=8)
    assert "for 2 steps" in capsys.readouterr().err


def test_a_validation_is_not_priced_by_the_wider_rows_that_are_replayed(monkeypatch):
    seconds = []

    def note(job, *_, **__):
        a_second_a_token = job.settings.batch_size * planner.step_width(job)
        seconds.append((a_second_a_token, whole_call._seconds_to_validate(job, a_second_a_token)))

    monkeypatch.setattr("gpt2nb.api.trainer.expected", note)
    monkeypatch.setattr("gpt2nb.training.text_job.TextJob.replayed_width", lambda job: 100)
    for replay in (0, 0.25):
        tiny.finetune(f"run-{replay}", steps=1, batch_size=4, replay=replay, progress=True)
    (plain_step, plain), (replaying_step, replaying) = seconds
    assert replaying_step > plain_step and replaying == pytest.approx(plain) and plain > 0


@pytest.mark.parametrize(("name", "more"), [("gpt2-medium", {}), ("gpt2-xl", {"optimizer": "adafactor"})])
def test_the_planner_leaves_a_margin(name, more):
    least = 0.08 if gpt2nb.plan(name, machine="colab-t4").backend.forecast_caveat else 0.04
    for batch_size in (4, 8, 32, 64):
        forecast = gpt2nb.plan(name, machine="colab-t4", context=1024, batch_size=batch_size, **more)
        assert forecast.limit - forecast.peak >= least * forecast.limit


def test_gradients_that_come_and_go_get_no_heap_that_keeps_holes():
    assert not gpt2nb.plan("distilgpt2", device="cpu", step_in_backward=True).job.memory.keep_freed


def test_the_naive_recipe_at_a_short_context_peaks_on_the_embeddings_gradients():
    model = tiny.model(n_embd=128, vocab_size=6000)
    options = {"naive": True, "batch_size": 1, "context": 16, **HERE}
    forecast, found = gpt2nb.plan(model, **options), gpt2nb.profile(model, **options)
    assert forecast.peak - forecast.parts["runtime"] == pytest.approx(found.peak, rel=0.01)
    assert found.parts["gradients"] - found.parts["weights"] >= 3 * 4 * 6000 * 128 > 100 * found.parts["activations"]


@pytest.mark.skipif(not tunable_allocator(), reason="only glibc's allocator is tuned")
def test_freed_memory_is_kept_but_for_the_holes_that_steps_leave_before_a_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "MemoryUse", lambda limit: MemoryUse(limit, limit, True))
    log = tmp_path / "resident"

    def loss(net, batch):
        if batch.device.type == "cpu" and os.getpid() != caller:
            before = psutil.Process().memory_info().rss
            torch.ones(2**24)
            with log.open("a") as file:
                print(before, psutil.Process().memory_info().rss, file=file)
        return net(batch).square().mean()

    caller, items = os.getpid(), list(torch.ones(8, 2))
    settings = {"steps": 2, "batch_size": 4, "validation": items, "device": "cpu", "workers": 1}
    gpt2nb.train(torch.nn.Linear(2, 1), items, loss, tmp_path / "run", progress=False, **settings)
    passes = [list(map(int, line.split())) for line in log.read_text("utf-8").splitlines()]
    given_back = [after - before > 2**25 for (_, after), (before, _) in pairwise(passes)]
    assert given_back == [False, False, False, True, False]  # two passes to validate, two steps, and two more passes


def test_what_16_bits_make_no_faster_is_priced_apart():
    def cost(precision="bf16", **settings):
        forecast = gpt2nb.plan(tiny.model(), device="cpu", workers=0, precision=precision, **settings)
        return forecast.forecaster.cost(forecast.job)

    plain = cost(optimizer="adamw")
    assert 0 < plain.attention < plain.products and not plain.fp32_products
    exact = cost(precision="fp32")
    assert exact.fp32_products == exact.products and not exact.attention
    rates = timing.Rates({"fp32": 8.0, "bf16": 1.0}, Cost(attention=8.0), measured=True)
    work = Cost(products=10, fp32_products=2, attention=3)
    assert rates.seconds(work, "bf16") == 5 + 5 * 8 and rates.seconds(work, "fp32") == 10 * 8

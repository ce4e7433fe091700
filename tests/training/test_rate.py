"""The default learning rate follows the model's weights and the run's length."""

import json
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import families
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.memory.forecast import timing
from gpt2nb.model.config import PUBLISHED
from gpt2nb.model.frozen import matrices
from gpt2nb.settings import Settings
from gpt2nb.training import schedule
from gpt2nb.training.defaults import resolve
from gpt2nb.training.rate import RateRule, rate_limits

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")


def rate(start=None, data=tiny.RECORDS, **settings):
    return tiny.finetune(data=data, start=start, lr=None, steps=1, **settings).settings["lr"]


def peak(run, after=0):
    return max(tiny.field(run, "lr")[after:])


def with_weights_of(*sizes):
    """Return a model whose matrices have these sizes, in turn."""
    model = tiny.model()
    for layer, size in zip(matrices(model.module).values(), cycle(sizes)):
        layer.weight.data.fill_(size)
    return model


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adafactor"}, {"optimizer": "deflated"}, {"lora": 4}], ids=str)
def test_smaller_weights_get_a_smaller_rate(settings):
    assert rate(with_weights_of(0.03), **settings) == pytest.approx(rate(with_weights_of(0.3), **settings) / 10)


def test_the_smaller_matrices_decide():
    assert rate(with_weights_of(0.03, 0.3)) == rate(with_weights_of(0.03))


def test_an_adapters_rate_does_not_fall_with_the_very_smallest_weights():
    assert rate(with_weights_of(0.002), lora=4) == rate(with_weights_of(0.02), lora=4)


def test_it_is_the_same_from_a_folder_from_memory_and_in_few_bits():
    folder = families.folder("llama", dtype=torch.bfloat16)
    starts = folder, gpt2nb.load(folder), gpt2nb.load(folder, quantize="nf4")
    wanted = 0.65 * 0.2 / 32**0.5  # its weights have a size of 0.2
    assert [rate(start, lora=16) for start in starts] == pytest.approx([wanted] * 3, rel=0.06)
    assert rate(folder, lora=4) == pytest.approx(2 * wanted, rel=0.06)


@pytest.mark.parametrize(
    ("prose_tokens", "epoch", "steps", "share"),
    [
        (0, 15, 60, 1),
        (0, 15, 120, 0.5),
        (0, 1000, 300, 0.71),
        (0, 5000, 5000, 0.5),
        (200_000, 100, 30, 1),
        (200_000, 30, 120, 0.5),
        (200_000, 100, 1600, 0.25),
        (2048, 4, 16, 0.25),
        (2048, 4, 160, 0.05),
    ],
)
def test_long_runs_and_repeated_data_lower_it(prose_tokens, epoch, steps, share):
    assert RateRule(1.0, epoch, prose_tokens).peak(steps) == share


@pytest.mark.parametrize("rank", [4, 32, 256])
@pytest.mark.parametrize("full", [1e-5, 7e-4, 1e-2])
def test_under_lora_a_large_model_stays_within_the_published_rates(rank, full):
    large = replace(PUBLISHED["gpt2-xl"], n_embd=2560, n_head=20)
    rule = RateRule(full, 10, 500, rate_limits(large, resolve(Settings(lora=rank), 100)))
    assert all(3e-4 <= rule.peak(steps) <= 1.2e-3 for steps in (1, 60, 10**5))


def test_a_run_that_is_made_longer_gets_the_rate_of_its_new_length():
    options = {"data": tiny.RECORDS, "lr": None, "warmup": 0}
    short = tiny.finetune("run", steps=2, **options)
    longer = tiny.finetune("run", steps=500, on_event=tiny.stop_at(4), **options)
    at_once = tiny.finetune("at once", steps=500, on_event=tiny.stop_at(2), **options)
    assert peak(longer, after=2) == peak(at_once) == longer.settings["lr"] < short.settings["lr"] / 5
    again = tiny.finetune("run", steps=None, on_event=tiny.stop_at(6), **options)
    assert again.resumed_from == 4 and again.settings["lr"] == longer.settings["lr"] >= peak(again, after=4)


def test_a_run_by_the_clock_gets_the_rate_of_as_many_steps(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def a_second_a_step(event):
        now[0] += event.kind == "step"
        if event.step == 30:
            raise KeyboardInterrupt

    options = {"data": tiny.RECORDS, "lr": None, "on_event": a_second_a_step}
    by_clock, by_steps = tiny.finetune("a", minutes=5, **options), tiny.finetune("b", steps=300, **options)
    assert tiny.field(by_clock, "lr")[-1] == pytest.approx(tiny.field(by_steps, "lr")[-1], rel=0.1)
    assert peak(by_clock) < rate() / 3


def test_less_momentum_is_the_default_only_where_all_of_a_pretrained_model_learns():
    def chosen(model, **settings):
        run = tiny.finetune(start=model, steps=1, **settings)
        assert gpt2nb.plan(model, **settings).job.settings.optimizer == run.settings["optimizer"]
        return run.settings["optimizer"]

    untrained = gpt2nb.new(tiny.TEXT, layers=1, heads=2, width=32, context=32)
    assert [chosen(tiny.model()), chosen(tiny.model(), lora=2), chosen(untrained)] == ["adamw-0.5", "adamw", "adamw"]


def test_a_model_that_was_published_in_fp16_is_not_trained_in_bf16_by_default(monkeypatch):
    def precisions(model):
        return [gpt2nb.plan(model, machine=machine).settings["precision"] for machine in ("a100", "tpu-v5e")]

    half, other = (families.folder("gpt_neox", name=str(each), dtype=each) for each in (torch.float16, torch.bfloat16))
    tuned = tiny.finetune(start=half, steps=1).model.save("tuned")
    assert json.loads((tuned / "config.json").read_bytes()).get("dtype") != "float16"
    assert precisions(half) == precisions(tuned) == ["fp16", "fp32"] and precisions(other) == ["bf16", "bf16"]
    monkeypatch.setattr(timing, "has_bf16", lambda: True)
    monkeypatch.setattr(timing, "_BF16_LEAST_WIDTH", 1)
    jobs = [gpt2nb.plan(model, device="cpu", precision="fp32").job for model in (half, other)]
    assert list(map(timing.may_take_bf16, jobs)) == [False, True]

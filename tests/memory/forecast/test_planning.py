import os
import signal
from pathlib import Path

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.api import model_source, trainer
from gpt2nb.memory.forecast import search, text_tracing
from gpt2nb.model.config import PUBLISHED
from gpt2nb.training import step

GiB = 2**30
SHAPE = {"n_layer": 4, "n_embd": 128, "n_head": 4, "n_positions": 256, "vocab_size": 6000}


@pytest.fixture(scope="module")
def small():
    return tiny.model(**SHAPE)


def profile(model, **settings):
    return gpt2nb.profile(model, **{"batch_size": 2, "context": 256, "workers": 0, "device": "cpu", **settings})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"micro_batch": 1},
        {"loss_chunk": 32},
        {"recompute": 2},
        {"recompute": 4, "loss_chunk": 32},
        {"optimizer": "adafactor"},
        {"lora": 8},
        {"lora": 8, "recompute": 4, "loss_chunk": 32},
        {"step_in_backward": True},
        {"step_in_backward": True, "optimizer": "adafactor", "recompute": 4, "loss_chunk": 32},
        {"dropout": 0.1},
        {"dropout": 0.1, "micro_batch": 1},
        {"dropout": 0.1, "recompute": 4, "loss_chunk": 32},
        {"head": "double"},
        {"precision": "bf16", "context": 64},
        {"naive": True},
        {"naive": True, "batch_size": 1},
        {"naive": "attention", "loss_chunk": 32},
        {"naive": "cache"},
        {"naive": "logits"},
    ],
    ids=str,
)
def test_the_forecast_matches_the_measured_tensors(small, settings):
    forecast = gpt2nb.plan(small, **{"batch_size": 2, "context": 256, "device": "cpu", **settings})
    found = profile(small, **settings)
    assert forecast.peak - forecast.parts["runtime"] == pytest.approx(found.peak, rel=0.01), (forecast.parts, found)
    assert sum(found.parts.values()) == found.peak == max(point["total"] for point in found.timeline)


def test_training_keeps_no_cache_no_full_logits_and_one_embedding_gradient(small):
    def made(found, *shape):
        return [each for each in found._allocations if each.born and each.bytes == 4 * torch.Size(shape).numel()]

    lean, naive = profile(small, loss_chunk=100, batch_size=3), profile(small, naive=True, batch_size=3)
    for shape in ((3, 256, 6000), (6000, 128), (2, 3, 4, 256, 32), (3, 4, 256, 256)):
        assert made(naive, *shape) and not made(lean, *shape)
    assert list(lean.phases) == ["forward", "loss", "backward", "update"]
    assert list(lean.blocks) == [*(f"transformer.h.{index}" for index in range(4)), "other"]
    assert lean.blocks["transformer.h.1"]["activations"] == pytest.approx(16 * 4 * 3 * 256 * 128, rel=0.02)


def test_one_trace_serves_every_size_and_depth(monkeypatch):
    gpt2nb.plan(tiny.model(**SHAPE), device="cpu")
    monkeypatch.setattr(text_tracing, "StepRecorder", pytest.fail)
    for layers, rows, context, chunk, recompute in ((1, 1, 7, 3, 1), (5, 3, 200, 70, 2), (3, 5, 31, 4096, 0)):
        model = tiny.model(**SHAPE | {"n_layer": layers})
        settings = {"batch_size": rows, "micro_batch": rows, "context": context}
        settings |= {"loss_chunk": chunk, "recompute": recompute}
        forecast, found = gpt2nb.plan(model, device="cpu", **settings), profile(model, **settings)
        assert forecast.parts["weights"] == found.parts["weights"]
        assert forecast.peak - forecast.parts["runtime"] == pytest.approx(found.peak, rel=0.01)


@pytest.mark.parametrize("machine", ["binder", "colab-t4"])
def test_no_candidate_takes_more_memory_than_the_one_before(machine):
    forecast = gpt2nb.plan("gpt2", machine=machine, batch_size=64, context=256)
    for ladder in search.ladders_of(forecast.job):
        peaks = [forecast.forecaster.peak(search.with_settings(forecast.job, **each)) for each in ladder]
        assert peaks == sorted(peaks, reverse=True)
    assert ladder[-1]["micro_batch"] == 1


def test_a_gpu_keeps_dropouts_masks_but_no_attention_matrix():
    def activations(**settings):
        shape = {"batch_size": 8, "context": 1024, "micro_batch": 8, "loss_chunk": 128, "recompute": 0}
        return gpt2nb.plan("gpt2", machine="colab-t4", **shape, **settings).parts["activations"]

    assert activations() < activations(dropout=0.1) < 1.15 * activations() < activations(naive="attention") / 2


def test_as_few_blocks_as_the_budget_needs_are_recomputed():
    options = {"batch_size": 4, "context": 1024, "device": "cpu", "machine": "a100"}
    assert gpt2nb.plan("gpt2", **options).settings["recompute"] == 0
    tight = gpt2nb.plan(
        "gpt2", memory=gpt2nb.plan("gpt2", recompute=6, loss_chunk=128, **options).peak - GiB // 5, **options
    )
    assert tight.fits and 0 < tight.settings["recompute"] < 12
    assert not gpt2nb.plan(
        "gpt2", machine="a100", **tight.settings | {"recompute": tight.settings["recompute"] - 1}
    ).fits


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_size_trains_all_its_weights_on_a_free_t4(name):
    options = {"machine": "colab-t4", "context": 1024}
    forecast = gpt2nb.plan(name, **options)
    assert "not been measured" in repr(forecast)
    assert forecast.fits == (name != "gpt2-xl")
    assert forecast.fits or len(forecast.alternatives) > 1
    if not forecast.fits:
        assert "lora" not in (change := forecast.alternatives[0]) and "context" not in change
        assert all(gpt2nb.plan(name, **options | each).fits for each in forecast.alternatives)


def test_gpt2_medium_fits_11_gib_with_plain_adamw():
    assert gpt2nb.plan("gpt2-medium", machine="colab-t4", memory="11GiB", context=1024).fits
    assert not gpt2nb.plan("gpt2-medium", machine="colab-t4", memory="11GiB", context=1024, naive=True).fits


def test_lora_on_a_cpu_takes_a_smaller_micro_batch():
    options = {"device": "cpu", "precision": "fp32", "batch_size": 32, "context": 64}
    assert [gpt2nb.plan(tiny.model(), lora=rank, **options).settings["micro_batch"] for rank in (None, 2)] == [16, 8]


def test_host_memory_and_disk_are_checked():
    with torch.device("meta"):
        huge = gpt2nb.LanguageModel(tiny.GPT2(tiny.Config(n_layer=37, n_embd=2560, n_head=32)), tiny.tokenizer())
    forecast = gpt2nb.plan(huge, machine="colab-t4", lora=8)
    assert forecast.peak < forecast.limit and not forecast.fits and "host's memory" in repr(forecast)
    assert "Drive has 15 GB" in repr(gpt2nb.plan("gpt2-large", machine="colab-t4"))
    with pytest.raises(gpt2nb.Error, match="Did you mean 'colab-t4'"):
        gpt2nb.plan("gpt2", machine="colab-t5")


def test_what_cannot_fit_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr(model_source, "fetch", pytest.fail)
    with pytest.raises(gpt2nb.OutOfMemory, match="(?s)Does not fit.*lora=8"):
        gpt2nb.finetune("gpt2-large", tiny.TEXT, memory="5GiB", device="cpu")
    assert not os.listdir()


@pytest.mark.slow
def test_a_run_keeps_its_budget_and_the_caller_holds_no_weights():
    budget = gpt2nb.plan("distilgpt2", lora=4, batch_size=1, context=512, device="cpu", memory="1MiB").peak + GiB // 20
    options = {"lora": 4, "batch_size": 2, "context": 512, "steps": 2, "validation": 0, "device": "cpu"}
    with gpt2nb.track() as caller:
        run = gpt2nb.finetune("distilgpt2", [tiny.TEXT[0] * 5], memory=budget, progress=False, **options)
    assert 0.85 * budget < run.peak_memory < budget
    assert caller.peak < 20 * 2**20  # two mapped matrices, whose size sets the learning rate, of 313 MiB in all


@pytest.mark.slow
def test_loading_holds_one_copy_of_the_weights():
    def growth(worker):
        import gpt2nb.api.loading

        before = worker.peak_memory()
        weights = sum(each.nbytes for each in gpt2nb.load("gpt2").module.parameters())
        return (worker.peak_memory() - before) / weights

    assert 0.95 < gpt2nb.launch(growth, device="cpu")[0] < 1.3


@pytest.fixture
def scarce(monkeypatch):
    """From the third step on, a micro-batch of more than one row asks torch for more than any machine has."""
    plain, calls = step.Stepper._forward, iter(range(10**6))

    def greedy(self, batch):
        measure = plain(self, batch)
        if not tiny.is_planning() and next(calls) > 2 and self.settings.micro_batch > 1:
            torch.empty(2**60, dtype=torch.uint8)
        return measure

    monkeypatch.setattr(step.Stepper, "_forward", greedy)


def test_when_memory_runs_out_it_plans_smaller_and_carries_on(scarce, monkeypatch):
    with pytest.warns(gpt2nb.Notice, match="Memory ran out.*goes on with micro_batch="):
        run = tiny.finetune("run", save_every=1)
    monkeypatch.undo()
    assert run.settings["micro_batch"] == 1 and run.resumed_from == 0
    tiny.assert_same_run(run, tiny.finetune(run.out.with_name("calm")))


def test_train_halves_its_micro_batch(scarce):
    with pytest.warns(gpt2nb.Notice, match="Memory ran out"):
        options = {"steps": 5, "batch_size": 4, "workers": 0, "device": "cpu"}
        run = gpt2nb.train(torch.nn.Linear(2, 1), torch.randn(20, 2), lambda net, x: net(x).mean(), **options)
    assert run.settings["micro_batch"] == 1 and len(run.losses) == 5


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.slow
def test_a_worker_that_the_system_kills_is_replaced(monkeypatch):
    plain = trainer.run_job

    def killed_once(worker, job, saver, start):
        if not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return plain(worker, job, saver, start)

    monkeypatch.setattr(trainer, "run_job", killed_once)
    with pytest.warns(gpt2nb.Notice, match="killed by the system"):
        assert len(tiny.finetune(workers=1).losses) == 6


def test_memory_is_back_at_its_baseline_while_the_exception_is_held(scarce):
    start, options = tiny.model(), {"micro_batch": 4, "loss_chunk": 32, "recompute": 2}
    with gpt2nb.track() as measured, pytest.raises(gpt2nb.OutOfMemory) as held:
        tiny.finetune(start=start, **options)
    assert held.value.rank == 0
    assert measured.peak > 4 * tiny.flat(start).nbytes == 4 * measured.timeline[-1]["total"]  # `start` itself


def test_a_refusal_shows_that_its_two_figures_differ():
    settings = {"machine": "colab-t4", "batch_size": 1, "micro_batch": 1, "recompute": 0, "loss_chunk": 128}
    peak = gpt2nb.plan("gpt2", **settings).peak
    verdict = gpt2nb.plan("gpt2", memory=peak - 1, **settings).verdict()
    needed, there = verdict.removeprefix("Does not fit: needs ").removesuffix(".").split(", and there is ")
    assert needed != there


@pytest.mark.parametrize("change", [{}, {"freeze": "embeddings"}])
def test_the_disk_that_a_plan_counts_is_what_checkpoints_take(change):
    settings = {"optimizer": "adamw", "device": "cpu", "workers": 0, **change}
    model = tiny.model()
    tiny.finetune(start=model, out="run", steps=1, validation=0, **settings)
    files = {each.name: each.stat().st_size for each in Path("run").rglob("*.safetensors")}
    three_checkpoints_and_the_best = 3 * sum(files.values()) + files["model.safetensors"]
    assert gpt2nb.plan(model, **settings).disk == pytest.approx(three_checkpoints_and_the_best, rel=0.05)

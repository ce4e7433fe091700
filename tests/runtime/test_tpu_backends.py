"""Real torch-xla through the real `xmp.spawn`, and real TorchTPU, both on XLA's CPU devices."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.api import trainer
from gpt2nb.generation.decode import Prompt, write
from gpt2nb.generation.sampling import Sampling
from gpt2nb.runtime.hardware.choice import choose_backend
from gpt2nb.runtime.launch import run_on
from gpt2nb.training.loop import run_job

UNEVEN = {"data": tiny.RECORDS, "batch_size": 5, "context": 48, "validation": 0.2}
TECHNIQUES = {
    "lora": {"recompute": 2, "loss_chunk": 40, "lora": 2},
    "step_in_backward": {"recompute": 1, "step_in_backward": True},
    "adafactor": {"optimizer": "adafactor"},
    "int8": {"lora": 2, "quantize": "int8", "selective": 1},
    "nf4": {"lora": 2, "quantize": "nf4"},
}
xla = pytest.mark.xla
torchtpu = pytest.mark.torchtpu


@pytest.fixture(scope="module", params=[pytest.param("xla", marks=xla), pytest.param("torchtpu", marks=torchtpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def one_worker(device, tmp_path_factory):
    """What one worker found for several tests, which so share its start and the programs that it compiled."""
    folder = tmp_path_factory.mktemp(device)

    def work(worker, model):
        found = {"sample": sample(worker, model)}  # first, as it counts all compiled programs
        with gpt2nb.track() as measured:
            (worker.move(torch.ones(1024)) * 2).sum().item()
        found["tracked"] = measured
        fallbacks(worker)  # such as that `item`
        for name, technique in TECHNIQUES.items():
            tiny.finetune(folder / name, device=device, steps=4, **UNEVEN, **technique)
        tiny.finetune(folder / "bf16", device=device, steps=4, precision="bf16", recompute=1)
        found["fallbacks"] = fallbacks(worker)
        return found

    (found,) = gpt2nb.launch(work, tiny.model(), workers=1, device=device)
    return found | {name: gpt2nb.open_run(folder / name) for name in [*TECHNIQUES, "bf16"]}


def fallbacks(worker):
    """Return the operators for which torch-xla has left the device since the last call. TorchTPU raises an error."""
    if worker.device.type != "xla":
        return []
    import torch_xla.debug.metrics as metrics

    found = [name for name in metrics.counter_names() if name.startswith("aten::") and metrics.counter_value(name)]
    metrics.clear_counters()
    return found


def sample(worker, model):
    """Return a text, and the number of compiled programs after each of its pieces."""
    module = worker.move(model.module)
    text = ""
    compiled = []
    for _, piece in write(module, model.tokenizer, [Prompt([5, 6])], Sampling(30, 1.5, seed=0), sync=worker.sync):
        text += piece
        compiled.append(worker.compilations())
    return text, compiled


@pytest.fixture
def counts(monkeypatch):
    """After a run that compiles, `counts()` gives (kind, step, compiled, executed) for rank 0's events."""

    def counted_job(worker, job, saver, start):
        def executed():
            if worker.device.type == "tpu":
                return sys.modules["torch_tpu._internal.device._device_module"].TpuDeviceModule._get_cache_requests()
            import torch_xla.debug.metrics as metrics

            assert not [name for name in metrics.counter_names() if name.startswith("aten::")], "fell back to the CPU"
            return sum(metrics.counter_value(name) or 0 for name in ("CachedCompile", "UncachedCompile"))

        seen, send = [], worker.link.send
        if worker.compiles and worker.rank == 0:
            worker.link.send = lambda e: (seen.append((e.kind, e.step, worker.compilations(), executed())), send(e))
        result = run_job(worker, job, saver, start)
        if seen:
            torch.save(seen, "counts")
        return result

    monkeypatch.setattr(trainer, "run_job", counted_job)
    return lambda: torch.load("counts")


@pytest.mark.parametrize(
    ("device", "workers"),
    [
        *(pytest.param("xla", n, marks=xla) for n in (1, 2, 4)),
        *(pytest.param("torchtpu", n, marks=torchtpu) for n in (1, 2)),
    ],
)
def test_ranks_match_one_cpu_worker_and_stop_compiling(device, workers, counts, capfd):
    options = {**UNEVEN, "steps": 10, "eval_every": 3, "lr": 5e-4}  # larger steps amplify rounding to the tolerance
    run = tiny.finetune(
        device=device, workers=workers, prompt="the" if workers < 4 else False, micro_batch=2, **options
    )
    assert len({compiled for _, step, compiled, _ in counts() if step > 3}) == 1, counts()
    assert min(tiny.field(run, "tokens")[3:]) < 0.8 * max(tiny.field(run, "tokens"))  # a short batch came after that
    assert len(set(tiny.field(run, "lr")[3:])) == 7
    tiny.assert_same_run(run, tiny.finetune(**options))
    assert capfd.readouterr() == ("", "")


def test_a_step_is_few_programs_and_compiling_is_off_the_clock(device, counts):
    run = tiny.finetune(start=tiny.model(n_layer=5), device=device, workers=1, steps=9, validation=0)
    steps = [executed for kind, _, _, executed in counts() if kind == "step"]
    assert {after - before for before, after in itertools.pairwise(steps[2:7])} <= (
        {1} if device == "xla" else set(range(1, 16))
    )
    slowest = max(tiny.field(run, "step_seconds"))
    assert tiny.field(run, "seconds")[-1] < sum(tiny.field(run, "step_seconds")) - slowest / 2


@xla
def test_losses_are_read_a_step_late():
    def loss(net, x):
        print("forward")
        return net(x).square().mean()

    def echoing_job(worker, job, saver, start):
        send = worker.link.send
        worker.link.send = lambda event: (print(event.kind, file=log, flush=True), send(event))
        with open("log", "w", encoding="utf-8") as log, contextlib.redirect_stdout(log):
            return run_job(worker, job, saver, start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "run_job", echoing_job)
        gpt2nb.train(
            torch.nn.Linear(2, 1), torch.randn(8, 2), loss, steps=3, validation=0, device="xla", progress=False
        )
    assert Path("log").read_text("utf-8").split()[1:7] == ["forward", "forward", "step", "forward", "step", "step"]


@pytest.mark.parametrize("technique", TECHNIQUES)
def test_techniques_match_the_cpu(one_worker, technique):
    run = one_worker[technique]
    plain = tiny.finetune(steps=4, **UNEVEN, **TECHNIQUES[technique] | {"recompute": 0, "loss_chunk": None})
    assert tiny.field(run, "text", "start") in (["xla"], ["tpu"])
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(tiny.field(run, name), tiny.field(plain, name), rtol=1e-4, atol=0)


def test_a_shortlist_and_frozen_embeddings_match_the_cpu_and_stop_compiling(device, counts):
    start = tiny.model(vocab_size=5000, n_embd=64, n_layer=1)  # wide enough to be deflated
    options = {"start": start, "shortlist": True, "freeze": "embeddings", "validation": 0, "optimizer": "deflated"}
    run = tiny.finetune(device=device, workers=1, **options)
    assert len({compiled for kind, step, compiled, _ in counts() if kind == "step" and step > 2}) == 1, counts()
    tiny.assert_same_run(run, tiny.finetune(**options), options["start"])


def test_no_technique_leaves_the_device(one_worker):
    assert one_worker["fallbacks"] == []


def test_bf16(one_worker):
    half = one_worker["bf16"]
    full = tiny.finetune(steps=4)
    torch.testing.assert_close(half.losses, full.losses, rtol=0.02, atol=0)
    assert max(abs(a - b) for a, b in zip(half.losses, full.losses)) > 1e-5


def three_more_steps(device):
    def three_steps(worker, job, saver, start):
        asked = itertools.count(1)
        worker.link.stop_requested = lambda: next(asked) >= 3 - worker.lag
        return run_job(worker, job, saver, start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "run_job", three_steps)
        tiny.finetune("run", steps=12, device=device, workers=1)


@torchtpu
def test_a_run_moves_between_all_three_back_ends(pytestconfig):
    if not (other := pytestconfig.getoption("xla_python")):
        pytest.skip("needs --xla-python")
    tiny.finetune("run", steps=12, on_event=tiny.stop_at(3))
    code = "import test_tpu_backends; test_tpu_backends.three_more_steps('xla')"
    search_path = os.pathsep.join(map(str, [tiny.ROOT / "tests", Path(__file__).parent]))
    subprocess.run([other, "-c", code], env=os.environ | {"PYTHONPATH": search_path}, check=True)
    three_more_steps("torchtpu")
    tiny.assert_same_run(run := tiny.finetune("run", steps=12), tiny.finetune("calm", steps=12))
    starts = list(zip(tiny.field(run, "step", "start"), tiny.field(run, "text", "start")))
    assert starts == [(0, "cpu"), (3, "xla"), (6, "tpu"), (9, "cpu")]


def test_ranks_have_their_own_arguments_rng_state_and_tied_weights(device):
    def work(worker, seen):
        seen.append(worker.rank)
        drawn = float(torch.rand(())), float(torch.rand((), device=worker.device))
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Embedding(300, 200), torch.nn.Linear(200, 300))
        net[1].weight = net[0].weight
        net, ids = worker.move(net), worker.tensor([1, 2])
        assert net[1].weight is net[0].weight and ids.device.type in ("xla", "tpu") and ids.dtype == torch.int64
        return seen, drawn, net[0].weight, worker.sum(ids)

    first, second = gpt2nb.launch(work, [], workers=2, device=device)
    assert (first[0], second[0]) == ([0], [1]) and all(a != b for a, b in zip(first[1], second[1]))
    assert torch.equal(first[2], second[2]) and first[3].tolist() == [2, 4] and first[3].device.type == "cpu"


def test_a_failing_rank_ends_the_others(device):
    with pytest.raises(gpt2nb.WorkerError, match="(?s)rank 0.*ZeroDivisionError"):
        gpt2nb.launch(lambda worker: worker.sum(1 / worker.rank), workers=2, device=device)


@xla
@pytest.mark.parametrize(("number", "kind"), [("SIGABRT", gpt2nb.WorkerError), ("SIGKILL", gpt2nb.OutOfMemory)])
def test_a_rank_that_dies_inside_xmp_spawn_is_named_by_its_signal_and_keeps_its_prints(number, kind, capfd):
    def work(worker):
        if worker.rank:
            print("last words")
            if number == "SIGABRT":
                os.abort()  # with os.kill, another thread would print this one's stack while it changes
            os.kill(os.getpid(), signal.SIGKILL)
        worker.barrier()

    with pytest.raises(gpt2nb.WorkerError, match=number) as caught:
        gpt2nb.launch(work, workers=2, device="xla")
    assert type(caught.value) is kind and "last words" in capfd.readouterr().out


@xla
def test_on_a_tpu_fp32_is_exact_a_sum_is_one_all_reduce_and_programs_are_kept_for_each_rank(monkeypatch):
    def work(worker):
        import torch_xla

        worker.set_precision("fp32")
        x = worker.tensor([[1.0, 2.0], [3.0, 4.0]])
        product = torch_xla._XLAC._get_xla_tensors_hlo([x @ x])

        worker.size = 8
        tensors = [worker.tensor([1.0, 2.0]), worker.tensor([[3.0]])]
        worker.all_reduce(tensors)
        summed = torch_xla._XLAC._get_xla_tensors_hlo(tensors)
        worker.size = 1
        torch_xla._XLAC._clear_pending_irs(str(worker.device))  # there are not really eight replicas to run it
        return product, summed, Path(os.environ["XLA_PERSISTENT_CACHE_PATH"])

    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")  # torch-xla skips it on a single device
    on_cpu = choose_backend("xla", 1)
    environments = on_cpu.environments(os.environ)
    monkeypatch.setattr(type(on_cpu), "environments", lambda *_: environments)
    product, summed, cache = run_on(replace(on_cpu, runtime=replace(on_cpu.runtime, kind="tpu")), work, ())[0]
    assert "operand_precision={highest,highest}" in product
    assert summed.count(" all-reduce(") == 1 and "all-gather" not in summed
    assert cache.is_relative_to(os.environ["GPT2NB_CACHE"]) and cache.name == "rank-0"


def test_sampling_does_not_compile_for_each_token(device, one_worker):
    model = tiny.model()
    text, compiled = one_worker["sample"]
    assert len(compiled) > 10 and compiled[2] == compiled[-1] and (device != "xla" or 0 < compiled[-1] <= 3)
    assert text == model.generate(model.tokenizer.decode([5, 6]), temperature=1.5, seed=0, max_new_tokens=30)
    options = {"seed": 1, "max_new_tokens": 8}
    assert model.generate(["a", "bcd"], device=device, **options) == model.generate(["a", "bcd"], **options)


def test_double_heads_on_two_ranks(device):
    options = {"data": gpt2nb.read_dialogues(tiny.DIALOGUES), "head": "double", "batch_size": 5, "steps": 4}
    tiny.assert_same_run(tiny.finetune(device=device, workers=2, **options), tiny.finetune(**options))


def test_train_takes_any_module_and_skips_a_step_that_is_not_finite(device):
    def loss(net, x):
        return (net(x) - 1).square().mean()

    net, x = torch.nn.Linear(3, 1), torch.randn(11, 3)
    x[4] = torch.nan
    options = {"steps": 5, "batch_size": 5, "lr": 0.05, "validation": x[:3], "progress": False}
    with pytest.warns(gpt2nb.Notice, match="skipped"):
        runs = [gpt2nb.train(net, x, loss, device=d, workers=n, **options) for d, n in ((device, 2), ("cpu", 0))]
    torch.testing.assert_close(*(run.losses for run in runs), rtol=1e-4, atol=0, equal_nan=True)
    torch.testing.assert_close(*(tiny.flat(run.last) for run in runs), rtol=1e-4, atol=1e-6)


def test_a_profile_and_track_say_what_is_only_forecast(device, one_worker):
    found = gpt2nb.profile(tiny.model(), device=device, batch_size=2, context=16)
    forecast = gpt2nb.plan(tiny.model(), device=device, batch_size=2, context=16)
    assert found.peak == forecast.peak - forecast.parts["runtime"] > 0 and not found.timeline
    assert 0.5 * forecast.peak < found.device_peak < 1.15 * forecast.peak and "forecast" in found.notes[0]
    measured = one_worker["tracked"]
    assert measured.peak == 4096 and "not counted" in measured.notes[-1]


def test_the_selftest_passes(device):
    assert (report := gpt2nb.selftest(device)).ok and device in report.title, report


def test_distilgpt2_matches_the_cpu_and_learns(device, shared_data, optimised_xla):
    options = {"steps": 3, "batch_size": 2, "context": 32, "validation": 0.0002, "prompt": False, "progress": False}
    text = shared_data / "tinyshakespeare.txt"
    run, cpu = (gpt2nb.finetune("distilgpt2", text, device=each, **options) for each in (device, "cpu"))
    torch.testing.assert_close(
        (run.losses, run.validation_losses), (cpu.losses, cpu.validation_losses), atol=1e-3, rtol=0
    )
    assert run.validation_losses[3] < run.validation_losses[0]


@xla
def test_distilgpt2_learns_spanish_dialogues_on_two_replicas(shared_data, counts):
    data = gpt2nb.read_dialogues(shared_data / "spanish_dialogues.jsonl")
    options = {"steps": 10, "batch_size": 2, "context": 64, "lora": 8, "lr": 0.01, "prompt": False, "progress": False}
    run = gpt2nb.finetune("distilgpt2", data, device="xla", workers=2, validation=data[:2], **options)
    assert counts()[-1][2] <= 20 and run.validation_losses[10] < run.validation_losses[0] - 0.3
    replies = [run.model.chat("Hola, ¿cómo estás?", reset=True, seed=seed, max_new_tokens=20) for seed in range(8)]
    assert run.model.conversation.turns[0] == "Hola, ¿cómo estás?"
    assert set("".join(replies)) & set("áéíóúñ¿¡") and "Ã" not in "".join(replies), replies

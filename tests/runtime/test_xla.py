"""Real torch-xla on its CPU devices, through the real `xmp.spawn`."""

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.api import sitting

pytestmark = pytest.mark.xla
UNEVEN = {"data": tiny.RECORDS, "batch_size": 5, "context": 48, "validation": 0.2}


@pytest.fixture
def compiles(monkeypatch):
    """After a run, `compiles()` gives the compile count at each of rank 0's events, and the fall-backs to the CPU."""
    plain = sitting.run_job

    def counted_job(worker, job):
        import torch_xla.debug.metrics as metrics

        counts, send = [], worker.link.send

        def counting(event):
            counts.append((event.kind, event.step, (metrics.metric_data("CompileTime") or [0])[0]))
            send(event)

        worker.link.send = counting
        result = plain(worker, job)
        if worker.rank == 0:
            torch.save((counts, [name for name in metrics.counter_names() if name.startswith("aten::")]), "counts")
        return result

    monkeypatch.setattr(sitting, "run_job", counted_job)
    return lambda: torch.load("counts")


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_replicas_match_one_cpu_worker_and_stop_compiling(workers, compiles):
    options = {**UNEVEN, "steps": 10, "eval_every": 3}
    run = tiny.finetune(device="xla", workers=workers, prompt="the" if workers < 4 else False, micro_batch=2, **options)
    counts, fallbacks = compiles()
    assert len({count for _, step, count in counts if step > 3}) == 1 and not fallbacks, counts
    assert min(tiny.field(run, "tokens")[3:]) < 0.8 * max(tiny.field(run, "tokens"))  # a short batch came after that
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sitting, "run_job", gpt2nb.training.loop.run_job)
        tiny.assert_same_run(run, tiny.finetune(**options))


@pytest.mark.parametrize(
    "technique",
    [
        {"recompute": 2, "loss_chunk": 40, "lora": 2},
        {"recompute": 1, "step_in_backward": True},
        {"optimizer": "adafactor"},
    ],
    ids=str,
)
def test_techniques_match_the_cpu(technique):
    run = tiny.finetune(device="xla", workers=1, steps=4, **UNEVEN, **technique)
    plain = tiny.finetune(steps=4, **UNEVEN, **technique | {"recompute": 0, "loss_chunk": None})
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(tiny.field(run, name), tiny.field(plain, name), rtol=1e-4, atol=0)


def test_bf16():
    half, full = tiny.finetune(device="xla", workers=1, precision="bf16", recompute=1, steps=4), tiny.finetune(steps=4)
    torch.testing.assert_close(half.losses, full.losses, rtol=0.02, atol=0)
    assert max(abs(a - b) for a, b in zip(half.losses, full.losses)) > 1e-5


def test_a_cpu_run_resumes_on_xla():
    tiny.finetune("run", on_event=tiny.stop_at(3))
    tiny.assert_same_run(run := tiny.finetune("run", device="xla", workers=1), tiny.finetune("calm"))
    assert run.resumed_from == 3


def test_replicas_have_their_own_arguments_chance_and_tied_weights():
    def work(worker, seen):
        import torch_xla.core.xla_model as xm

        seen.append(worker.rank)
        drawn = float(torch.rand(())), float(torch.rand((), device=worker.device))
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Embedding(300, 200), torch.nn.Linear(200, 300))
        net[1].weight = net[0].weight
        net, ids = worker.move(net), worker.tensor([1, 2])
        assert net[1].weight is net[0].weight and xm.is_xla_tensor(ids) and ids.dtype == torch.int64
        return seen, drawn, net[0].weight, worker.sum(ids)

    first, second = gpt2nb.launch(work, [], workers=2, device="xla")
    assert (first[0], second[0]) == ([0], [1]) and all(a != b for a, b in zip(first[1], second[1]))
    assert torch.equal(first[2], second[2]) and first[3].tolist() == [2, 4] and first[3].device.type == "cpu"


def test_a_failing_replica_ends_the_others():
    with pytest.raises(gpt2nb.WorkerError, match="(?s)rank 0.*ZeroDivisionError"):
        gpt2nb.launch(lambda worker: worker.sum(1 / worker.rank), workers=2, device="xla")


def test_a_tpus_sum_lowers_to_one_all_reduce(monkeypatch):
    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")  # torch-xla skips it on a single device

    def lowered(worker):
        import torch_xla

        worker.tpu, worker.size = True, 8
        tensors = [worker.tensor([1.0, 2.0]), worker.tensor([[3.0]])]
        worker.add_up(tensors)
        hlo, worker.size = torch_xla._XLAC._get_xla_tensors_hlo(tensors), 1
        torch_xla._XLAC._clear_pending_irs(str(worker.device))  # there are not really eight replicas to run it
        return hlo

    hlo = gpt2nb.launch(lowered, workers=1, device="xla")[0]
    assert hlo.count(" all-reduce(") == 1 and "all-gather" not in hlo


def test_sampling_does_not_compile_for_each_token():
    def work(worker, model):
        import torch_xla.debug.metrics as metrics

        from gpt2nb.generation.decode import write
        from gpt2nb.generation.sampling import Sampling

        pieces = write(worker.move(model.module), model.tokenizer, [([5, 6], None)], Sampling(30, 0), sync=worker.sync)
        return "".join(piece for _, piece in pieces), metrics.metric_data("CompileTime")[0]

    model = tiny.model()
    text, count = gpt2nb.launch(work, model, workers=1, device="xla")[0]
    assert count <= 3 and text == model.generate(model.tokenizer.decode([5, 6]), temperature=0, max_new_tokens=30)
    assert model.generate(["a", "bcd"], device="xla", seed=1, max_new_tokens=8) == model.generate(
        ["a", "bcd"], seed=1, max_new_tokens=8
    )


def test_double_heads_on_two_replicas():
    options = {"data": gpt2nb.read_dialogues(tiny.DIALOGUES), "head": "double", "batch_size": 5, "steps": 4}
    tiny.assert_same_run(tiny.finetune(device="xla", workers=2, **options), tiny.finetune(**options))


def test_train_takes_any_module():
    net, x = torch.nn.Linear(3, 1), torch.randn(13, 3)
    options = {"steps": 5, "batch_size": 5, "lr": 0.05, "progress": False}
    runs = [
        gpt2nb.train(net, x, lambda net, x: (net(x) - 1).square().mean(), device=device, workers=workers, **options)
        for device, workers in (("xla", 2), ("cpu", 0))
    ]
    tiny.assert_same_run(*runs, net)


def test_a_profile_says_what_is_only_forecast():
    found = gpt2nb.profile(tiny.model(), device="xla", batch_size=2, context=16)
    assert found.device_peak > found.peak > 0 and "forecast" in found.notes[0]


def test_distilgpt2_matches_the_cpu(shared_data):
    options = {"steps": 3, "batch_size": 2, "context": 32, "validation": 0.0002, "prompt": False, "progress": False}
    xla, cpu = (
        gpt2nb.finetune("distilgpt2", shared_data / "tinyshakespeare.txt", device=d, **options) for d in ("xla", "cpu")
    )
    torch.testing.assert_close(
        (xla.losses, xla.validation_losses), (cpu.losses, cpu.validation_losses), atol=1e-3, rtol=0
    )


def test_distilgpt2_learns_spanish_dialogues_on_two_replicas(shared_data, compiles):
    data = gpt2nb.read_dialogues(shared_data / "spanish_dialogues.jsonl")
    options = {"steps": 10, "batch_size": 2, "context": 64, "lora": 8, "lr": 0.01, "prompt": False, "progress": False}
    run = gpt2nb.finetune("distilgpt2", data, device="xla", workers=2, validation=data[:2], **options)
    assert compiles()[0][-1][2] <= 20 and run.validation_losses[10] < run.validation_losses[0] - 0.3
    replies = [run.model.chat("Hola, ¿cómo estás?", reset=True, seed=seed, max_new_tokens=20) for seed in range(8)]
    assert run.model.conversation.turns[0] == "Hola, ¿cómo estás?"
    assert set("".join(replies)) & set("áéíóúñ¿¡") and "Ã" not in "".join(replies), replies

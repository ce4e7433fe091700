"""The best model is never lost, a run reports on the weights that it returns, and a checkpoint tells no secret."""

import math
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from live_kernel import kernel, shown

import gpt2nb
from gpt2nb.runs import disks, saving
from gpt2nb.training import job, schedule

HELD = "abab ab? aabb"
OVERFITS = {"data": ["abababab" * 20], "validation": [HELD], "steps": 20, "lr": 0.02, "eval_every": 1}


def loss_of(model):
    return pytest.approx(math.log(model.perplexity(f"<|endoftext|>{HELD}<|endoftext|>")), rel=1e-4)


def steps_kept(out):
    return sorted(int(each.name[5:]) for each in Path(out).glob("checkpoints/*"))


@pytest.fixture
def drive(monkeypatch, tmp_path):
    """Google Drive is mounted at gdrive/."""
    mount = SimpleNamespace(device="drive", mountpoint=str(tmp_path / "gdrive"), fstype="fuse.drive")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all=False: [mount] if all else [])
    Path("gdrive/MyDrive").mkdir(parents=True)


@pytest.mark.parametrize("lora", [None, 2])
def test_on_drive_the_model_is_the_best_and_the_card_describes_it(drive, lora):
    run = tiny.finetune("gdrive/run", lora=lora, **OVERFITS | {"steps": 40 if lora else 20})
    step = min(run.validation_losses, key=run.validation_losses.get)
    loss = run.validation_losses[step]
    assert 1 < step < len(run.losses) and loss == loss_of(run.model) and loss == loss_of(gpt2nb.load(run.out))
    assert f"{loss:.3f} after" in repr(run) and f"step {step}, {loss:.3f}" in repr(run)


def test_drive_keeps_a_checkpoint_and_a_best_that_have_had_time_to_upload(drive):
    tiny.finetune("gdrive/run", steps=2, eval_every=1, save_every=1)
    tiny.finetune("gdrive/run", steps=4, eval_every=1, save_every=1)
    assert steps_kept("gdrive/run") == [1, 4]
    os.utime("gdrive/run/checkpoints/step-000004/checkpoint.json", (0, 0))
    tiny.finetune("gdrive/run", steps=5, eval_every=1)
    assert steps_kept("gdrive/run") == [4, 5]


def test_colab_warns_once_unless_the_run_is_on_a_mounted_drive(drive, monkeypatch, recwarn):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setattr(disks, "_warned", set())
    with pytest.raises(gpt2nb.Error, match="not mounted"):
        tiny.finetune("elsewhere/MyDrive/run")
    counts = []
    for out in ("gdrive/MyDrive/run", "a", "b"):
        tiny.finetune(out, steps=1)
        counts.append(sum("will be lost" in str(each.message) for each in recwarn))
    assert counts == [0, 1, 1]


@pytest.mark.parametrize("settings", [{"minutes": 3}, {"minutes": 6, "save_minutes": 0.1}], ids=str)
def test_saving_takes_under_a_tenth_of_the_time(settings, monkeypatch):
    """On a simulated clock, by which a step takes 5 seconds and a checkpoint 4."""
    now, saves, publish = [0.0], [], saving.publish

    def slow_publish(*arguments):
        now[0] += 4
        saves.append(4)
        publish(*arguments)

    def a_step_passes(event):
        now[0] += 5 * (event.kind == "step")

    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(saving, "publish", slow_publish)
    run = tiny.finetune(eval_every=2, on_event=a_step_passes, **settings)
    assert sum(tiny.field(run, "best", "validation")) > 8 and 0 < sum(saves) < now[0] / 10


@pytest.mark.parametrize("change", [{}, {"steps": 21, "eval_every": 20, "micro_batch": 1}], ids=str)
def test_the_best_outlives_an_error_and_whatever_the_run_does_next(change, monkeypatch):
    def fails_in_step_19(state, warmup):
        if state.step == 18:
            raise ZeroDivisionError
        return plain(state, warmup)

    plain = job.lr_factor
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job, "lr_factor", fails_in_step_19)
        tiny.finetune("run", **OVERFITS)
    best = min(gpt2nb.open_run("run").validation_losses.values())
    assert best == loss_of(gpt2nb.load("run"))
    run, calm = (tiny.finetune(out, **OVERFITS | change) for out in ("run", "calm"))
    assert run.losses == calm.losses and best == loss_of(run.model) and f"{best:.3f} after" in repr(run)


def test_the_best_is_kept_without_a_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "gone")
    run = tiny.finetune(**OVERFITS)
    assert min(run.validation_losses.values()) == loss_of(run.model)


@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
def test_the_card_follows_the_weights_when_the_best_is_gone():
    best = steps_kept(tiny.finetune("run", **OVERFITS).out)[0]
    Path(f"run/checkpoints/step-{best:06d}/model.safetensors").unlink()
    run = gpt2nb.open_run("run")
    kept = next(step for step, loss in run.validation_losses.items() if loss == loss_of(gpt2nb.load("run")))
    assert kept != best and f"step {kept}, " in repr(run) and f"step {best}, " not in repr(run)


def test_the_metrics_on_the_card_are_those_of_the_model():
    def loss(net, batch):
        return (net(batch[0]) - batch[1]).square().mean()

    torch.nn.init.zeros_((net := torch.nn.Linear(1, 1, bias=False)).weight)
    data, held = [(torch.ones(1), 2.0 * torch.ones(1))] * 4, [(torch.ones(1), torch.ones(1))]
    options = {"steps": 20, "lr": 0.2, "eval_every": 1, "workers": 0, "device": "cpu", "progress": False}
    run = gpt2nb.train(net, data, loss, validation=held, metrics=lambda net, _: {"slope": net.weight}, **options)
    assert f"{run.model.weight.item():.4g}" in repr(run) and f"{run.last.weight.item():.4g}" not in repr(run)


def test_a_run_records_its_precision_and_may_go_on_in_another():
    assert tiny.finetune("run", steps=1, precision="bf16").settings["precision"] == "bf16"
    assert gpt2nb.open_run("run").settings["precision"] == "bf16"
    assert tiny.finetune("run", steps=2).settings["precision"] == "fp32"


@pytest.mark.parametrize("lora", [None, 2])
def test_a_checkpoint_holds_no_text_path_or_file_name_and_is_enough_to_resume(lora, tmp_path):
    Path("secret-diary.txt").write_text("my secret is safe. " * 60, "utf-8")
    Path("secret-notes.txt").write_text("a secret is a secret. " * 9, "utf-8")
    earlier = tiny.finetune("first", "secret-diary.txt", tiny.model().save("secret-model"), steps=1)
    call = {"data": "secret-diary.txt", "validation": "secret-notes.txt", "start": earlier, "lora": lora}
    call |= {"prompt": True, "eval_every": 2}
    stopped = tiny.finetune("run", on_event=tiny.stop_at(3), **call)
    assert "secret" in str(tiny.field(stopped, "prompt", "sample"))
    for path in (each for each in Path().glob("*/*/**/*") if each.is_file()):
        assert b"secret" not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes(), path

    calm = tiny.finetune("calm", **call)
    assert tiny.field(tiny.finetune("run", **call), "text", "sample") == tiny.field(calm, "text", "sample")
    tiny.finetune("bare", on_event=tiny.stop_at(3), **call)
    Path("bare/run.json").unlink()
    Path("bare/history.jsonl").unlink()
    run = tiny.finetune("bare", **call)
    assert (run.resumed_from, run.losses, run.validation_losses) == (3, calm.losses, calm.validation_losses)


@pytest.mark.slow
def test_stop_during_run_all_saves_says_one_line_and_stops_the_later_cells():
    cell = (
        "import tiny\nrun = tiny.finetune('run', steps=10**6, progress=True, on_event=lambda e: print(e.kind, e.step))"
    )
    with kernel() as notebook:
        client, messages = notebook.client, []
        requests = [client.execute(cell), client.execute("went_on = True")]
        while "step 3" not in shown(messages):
            messages.append(client.get_iopub_msg(timeout=120))
        notebook.manager.interrupt_kernel()
        replies = {}
        while not replies.keys() >= set(requests):  # a kernel that was slow to start also answers earlier greetings
            reply = client.get_shell_msg(timeout=120)
            replies[reply["parent_header"]["msg_id"]] = reply["content"]
        stopped, later = (replies[request] for request in requests)
        assert (stopped["status"], later["status"]) == ("error", "aborted")
    run = gpt2nb.open_run("run")
    (line,) = stopped["traceback"]
    assert f"saved up to step {len(run.losses)}. Run the cell again" in line and "\n" not in line
    assert run.history[-1]["text"] == "interrupted" and run.last.generate("the", max_new_tokens=1) is not None

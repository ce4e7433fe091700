import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.runs import lock


@pytest.mark.parametrize(
    "method", [{"workers": 1}, {"optimizer": "adafactor"}, {"lora": 2}, {"precision": "fp16"}], ids=str
)
def test_a_resumed_run_equals_an_undisturbed_one_bit_for_bit(method):
    options = {"steps": 20, "dropout": 0.1, "eval_every": 6, **method}  # an epoch is 7 steps
    calm = tiny.finetune("calm", **options | {"workers": 0})
    starts = []
    for stop in (3, 10):
        starts.append(tiny.finetune("run", on_event=tiny.stop_at(stop), **options | {"workers": 0}).resumed_from)
    steps = []
    run = tiny.finetune("run", on_event=lambda event: steps.append(event.step), **options)
    assert [*starts, run.resumed_from, min(steps)] == [0, 3, 10, 10]
    assert run.losses == calm.losses and run.validation_losses == calm.validation_losses
    assert torch.equal(tiny.flat(run.last), tiny.flat(calm.last))
    assert torch.equal(tiny.flat(run.model), tiny.flat(calm.model))


@pytest.mark.slow
def test_workers_and_the_plan_may_change_between_calls():
    tiny.finetune("run", on_event=tiny.stop_at(2), micro_batch=3, recompute=1)
    assert tiny.finetune("run", on_event=tiny.stop_at(4)).settings.items() >= {("micro_batch", 3), ("recompute", 1)}
    tiny.assert_same_run(tiny.finetune("run", workers=2, memory="3GiB"), tiny.finetune("calm"))


def test_a_finished_run_returns_at_once_and_more_steps_continue_it():
    first, events = tiny.finetune("run", steps=20), []
    again = tiny.finetune("run", steps=20, on_event=events.append)
    assert (events, again.resumed_from, again.losses) == ([], 20, first.losses)
    longer = tiny.finetune("run", steps=40)
    assert longer.resumed_from == 20 and longer.losses[:20] == first.losses
    assert tiny.field(longer, "lr")[20:] == tiny.field(first, "lr")


def test_without_out_changing_nothing_resumes_and_one_thing_starts_anew():
    runs = [tiny.finetune(), tiny.finetune(), tiny.finetune(lr=1e-3), tiny.finetune(start=tiny.model(1))]
    assert [each.resumed_from for each in runs] == [0, 6, 0, 0]
    assert runs[0].out.name.startswith("tiny-text-")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.1}, "lr was 0.003, not 0.1"),
        ({"lora": 2}, "lora was None, not 2"),
        ({"data": [tiny.TEXT[0] + "!"]}, "data has changed"),
        ({"start": tiny.model(1)}, "model has changed"),
        ({"validation": 0.3}, "validation was"),
    ],
)
def test_a_difference_is_named_and_nothing_is_overwritten(change, message):
    tiny.finetune("run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(gpt2nb.Error, match=f"{message}.*another `out`"):
        tiny.finetune("run", **change)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}


def test_a_folder_that_is_not_ours_is_never_touched():
    Path("mine").mkdir()
    Path("mine/run.json").write_text('{"my": "own"}', "utf-8")
    with pytest.raises(gpt2nb.Error, match="left alone"):
        tiny.finetune("mine")
    assert os.listdir("mine") == ["run.json"] and "own" in Path("mine/run.json").read_text("utf-8")


def test_an_interrupt_saves_a_usable_run_and_is_raised():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="Run the cell again"):
        tiny.finetune(
            "run", steps=10**6, workers=1, on_event=lambda e: e.step == 2 and signal.raise_signal(signal.SIGINT)
        )
    run = gpt2nb.open_run("run")
    assert run.history[-1]["text"] == "interrupted" and signal.getsignal(signal.SIGINT) is handler
    assert isinstance(run.last.generate("the", max_new_tokens=3), str)
    stopped = len(run.losses)
    assert tiny.finetune("run", steps=stopped + 2).resumed_from == stopped


def test_a_failing_callback_loses_no_work():
    with pytest.raises(ZeroDivisionError):
        tiny.finetune("run", on_event=lambda event: 1 / (event.step - 2))
    assert tiny.finetune("run").resumed_from == 3


def test_minutes_follow_the_clock(monkeypatch):
    from gpt2nb.training import schedule

    now = [0.0]
    monkeypatch.setattr(schedule, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0])}))

    def a_step_passes(event):
        now[0] += 2 * (event.kind == "step")

    run = tiny.finetune(minutes=1, save_minutes=0.25, validation=0, on_event=a_step_passes)
    rates = tiny.field(run, "lr")
    assert len(rates) == 31 and max(rates) > 2.9e-3 and max(rates[0], rates[-1]) < 4e-4
    assert len(tiny.field(run, "step", "save")) == 4


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_best_model_is_kept_and_patience_stops_the_run(workers):
    options = {"steps": 200, "lr": 0.02, "eval_every": 2, "patience": 3, "workers": workers}
    held = "abab ab? aabb"
    run = tiny.finetune("run", ["abababab" * 20], validation=[held], **options)
    losses = run.validation_losses
    best = min(list(losses)[1:], key=losses.get)
    assert max(losses) == len(run.losses) == best + 6 and run.history[-1]["text"] == "stopped early"
    for model, step in ((run.model, best), (run.last, best + 6), (gpt2nb.load("run"), best)):
        found = model.perplexity(f"<|endoftext|>{held}<|endoftext|>")
        assert found == pytest.approx(torch.tensor(losses[step]).exp().item(), rel=1e-4)


def test_open_run_gives_history_plots_and_models():
    import pandas

    events = []
    run = tiny.finetune("run", on_event=events.append, prompt="the")
    opened = gpt2nb.open_run(shutil.move("run", "moved"))
    assert opened.history == run.history == [each.record() for each in events]
    assert {each.kind for each in events} == {"start", "step", "validation", "sample", "save", "end"}
    table = pandas.read_json("moved/history.jsonl", lines=True)
    assert table[table.kind == "step"].loss.tolist() == pytest.approx(run.losses)
    assert list(opened.plot().axes[0].lines[0].get_ydata()) == run.losses
    assert opened.model is opened.last and opened.peak_memory > 0 and opened.tokens_per_second > 0
    with pytest.raises(gpt2nb.Error, match="no run in"):
        gpt2nb.open_run("nowhere")


def test_two_live_runs_are_refused():
    def second(event):
        if event.kind == "save":
            tiny.finetune("run")

    with pytest.raises(gpt2nb.Error, match="Another run is training"):
        tiny.finetune("run", save_every=2, on_event=second)


def test_a_marker_blocks_only_while_its_owner_lives(monkeypatch):
    Path("run").mkdir()
    hold = "import sys, pathlib; from gpt2nb.runs.lock import claimed\n"
    hold += "with claimed(pathlib.Path('run')): print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(gpt2nb.Error, match=f"process {other.pid}"):
            tiny.finetune("run")
        other.kill()
    assert Path("run/live.json").exists() and len(tiny.finetune("run").losses) == 6
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    with lock.claimed(Path("run").resolve()):
        monkeypatch.setattr(lock.socket, "gethostname", lambda: "another machine")
        with pytest.raises(gpt2nb.Error, match="Another run"):
            tiny.finetune("run")
    Path("run/live.json").write_text(json.dumps({"host": "a dead machine", "pid": 1}), "utf-8")
    assert tiny.finetune("run", steps=7).resumed_from == 6


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tiny.ROOT / "benchmarks")
    from soak import soak

    assert soak(tmp_path, kills=3)["kills"] == 3


@pytest.mark.parametrize("name", ["full", "lora"])
def test_stored_runs_of_format_1_open_and_resume(name):
    """Never write these folders anew: they stand for what users have stored."""
    shutil.copytree(tiny.ROOT / "tests/stored/format-1", "stored")
    wanted = json.loads(Path("stored/expected.json").read_bytes())[name]
    run = gpt2nb.open_run(f"stored/{name}")
    assert run.losses == pytest.approx(wanted["losses"][:3])
    assert run.last.perplexity("the owl waits") == pytest.approx(wanted["perplexity"], rel=1e-4)
    run = gpt2nb.finetune(
        "stored/start", "stored/text.txt", f"stored/{name}", workers=0, device="cpu", **wanted["call"]
    )
    assert run.resumed_from == 3 and run.losses == pytest.approx(wanted["losses"], rel=1e-4)

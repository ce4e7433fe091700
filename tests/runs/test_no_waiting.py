"""What a call does not write, does not compute twice and does not wait for."""

import os
import shutil
import subprocess
import sys
import time

import families
import psutil
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb import display
from gpt2nb.api import openings
from gpt2nb.events import History
from gpt2nb.generation.device import placed
from gpt2nb.model import reading
from gpt2nb.runtime import spares
from gpt2nb.runtime.hardware.choice import choose_backend
from gpt2nb.runtime.launch import starting_early
from gpt2nb.tensorfile import TensorFile
from gpt2nb.widgets.view import Subject, View

IDS = torch.arange(90, 120).view(2, 15)


def weights_in(folder):
    return [name for path in folder.glob("model.safetensors") for name in TensorFile(path)]


@pytest.mark.parametrize("more", [{}, {"quantize": "nf4"}, {"precision": "fp16"}], ids=str)
def test_a_lora_run_names_its_base_and_keeps_to_that_commit(hub, more):
    options = {"lora": 2, "lr": 0.01, **more}
    hub.commit("owl/model", families.folder("qwen2", dtype=torch.bfloat16))
    copied = tiny.finetune("copied", start="qwen2", **options)
    tiny.finetune("named", start="owl/model", on_event=tiny.stop_at(3), **options)
    hub.commit("owl/model", families.folder("qwen2", name="later", dtype=torch.bfloat16, rms_norm_eps=0.1))
    shutil.rmtree("hub")  # as in a new runtime
    named = tiny.finetune("named", start="owl/model", **options)
    assert named.resumed_from == 3 and named.losses == copied.losses
    assert not weights_in(named.out / "base") and weights_in(copied.out / "base")
    for model in (named.model, gpt2nb.load("named"), gpt2nb.load(named.save_adapter("adapter"))):
        torch.testing.assert_close(model.module(IDS).logits, copied.model.module(IDS).logits)
    assert named.evaluate().before == pytest.approx(copied.evaluate().before)
    second = tiny.finetune("second", start=named, data=tiny.RECORDS, steps=1, **options)
    assert not weights_in(second.out / "base")
    assert gpt2nb.plan("owl/model", lora=2).disk < gpt2nb.plan("qwen2", lora=2).disk


def test_only_what_the_hub_lacks_is_copied_and_a_lost_model_is_named(hub):
    hub.commit("owl/model", tiny.model().save("start"))
    options = {"data": tiny.DIALOGUES, "lora": 2, "head": "double", "context": 64, "steps": 2}
    named, copied = (tiny.finetune(out, start=start, **options) for out, start in (("a", "owl/model"), ("b", "start")))
    assert {name.split(".")[-2] for name in weights_in(named.out / "base")} == {"wte", "summary"}
    assert torch.equal(tiny.flat(named.model), tiny.flat(copied.model))
    shutil.rmtree("hub")
    hub.revisions.clear()
    with pytest.raises(gpt2nb.Error, match="takes its frozen weights from 'owl/model'"):
        gpt2nb.load("a")


@pytest.mark.slow
def test_runs_that_differ_only_in_learning_share_the_first_validation(monkeypatch):
    recalled = []
    recall = openings.recall
    monkeypatch.setattr(openings, "_openings", {})
    monkeypatch.setattr(openings, "recall", lambda *given: (recalled.append(recall(*given)), recalled[-1])[1])
    options = {"workers": 1, "prompt": "the", "steps": 2}
    tiny.finetune(**options)
    again = tiny.finetune(**options, lr=1e-2)
    tiny.finetune(**options, context=16)
    assert [len(each) for each in recalled] == [0, 2, 0]
    alone = tiny.finetune("alone", lr=1e-2, **options | {"workers": 0})
    tiny.assert_same_run(again, alone)
    assert tiny.field(again, "text", "sample") == tiny.field(alone, "text", "sample")


@pytest.mark.slow
def test_a_worker_that_started_early_is_used_once_and_only_as_it_would_be_started(monkeypatch):
    def own_id(worker):
        return psutil.Process().pid

    before = set(psutil.Process().children())
    backend = choose_backend("cpu", 1)
    monkeypatch.setattr(spares, "in_notebook", lambda: True)
    monkeypatch.setattr(spares, "_ROOM_TO_WAIT", 0)
    with starting_early(backend):
        early = spares._spare[0].running[0].pid
        assert gpt2nb.launch(own_id, device="cpu") == [early]
    waiting = spares._spare[0].running[0].pid
    monkeypatch.setenv("A_NEW_VARIABLE", "1")
    assert gpt2nb.launch(own_id, device="cpu")[0] not in (early, waiting)
    monkeypatch.setattr(spares, "_ROOM_TO_WAIT", 2**60)  # as on Binder
    with starting_early(backend):
        pass
    assert set(psutil.Process().children()) <= before


def test_the_first_call_of_a_process_trains_in_the_worker_that_it_started_early():
    script = """
import gpt2nb
from gpt2nb.runtime.processes import WorkerProcesses

start = WorkerProcesses._start
WorkerProcesses._start = lambda self: (print("a worker starts"), start(self))
gpt2nb.finetune("model", ["the owl " * 99], steps=1, context=16, precision="bf16", device="cpu", progress=False)
"""
    tiny.model().save("model")
    fresh = {
        name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name and "INDUCTOR" not in name
    }
    done = subprocess.run([sys.executable, "-c", script], env=fresh, capture_output=True, text=True, check=True)
    assert done.stdout.count("a worker starts") == 1


def test_a_silence_shows_a_clock(monkeypatch, capsys):
    view = View(Subject("a run", 1), History([]))
    assert view.status() == ""
    view._last_heard -= 7
    assert view.status() == "working for 7 s"
    monkeypatch.setattr(display, "QUIET_SECONDS", 0.5)
    with display.waiting("Quick"):
        pass
    said = ""
    with display.waiting("Planning"):
        for _ in range(300):
            said += capsys.readouterr().err
            if said:
                break
            time.sleep(0.1)
    assert "Planning: 00:" in said and "Quick" not in said


def test_a_comparison_is_printed_and_is_data_and_events_can_be_sent_again(capsys):
    live, again = [], []
    runs = [tiny.finetune(f"runs/{lr}", lr=lr, steps=2, on_event=live.append) for lr in (0.001, 0.01)]
    rows = gpt2nb.widgets.compare("runs").rows
    assert [(each["lr"], each["best_loss"]) for each in rows] == [
        (r.settings["lr"], r.validation_losses[2]) for r in runs
    ]
    heading, first, _ = capsys.readouterr().out.splitlines()
    assert first.index("0.001", 10) == heading.index("lr")
    for run in runs:
        gpt2nb.open_run(run.out).send_events(again.append)
    assert [(each.kind, each.step, each.loss) for each in again] == [(each.kind, each.step, each.loss) for each in live]


@pytest.mark.parametrize("bits", [None, "int8", "nf4"])
@torch.no_grad()
def test_decoding_in_few_bits_widens_no_weight_and_stays_close(bits, monkeypatch):
    monkeypatch.setattr(reading, "_WIDE_SHARE", 0)
    sizes = {"hidden_size": 384, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 6}
    module = gpt2nb.load(families.folder("qwen2", dtype=torch.bfloat16, **sizes), quantize=bits).module
    wanted = module.logits(module.hidden_states(IDS[:1, :1])[0])
    with placed(module, "cpu", rows=1, tokens=100) as twin:
        monkeypatch.setattr("gpt2nb.model.products._product", pytest.fail)
        found = twin.logits(twin.hidden_states(IDS[:1, :1])[0])
    assert (found - wanted).norm() < 0.05 * wanted.norm()

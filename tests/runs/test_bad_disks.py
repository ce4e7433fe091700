import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb import files
from gpt2nb.training import schedule

WEIGHTS = 4 * len(tiny.flat(tiny.module()))


def kept(out="run"):
    return {int(each.name[5:]): (each / "optimizer.safetensors").exists() for each in Path(out).glob("checkpoints/*")}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json", "history.jsonl"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_newest_checkpoint_gives_the_one_before(name, damage):
    tiny.finetune("run", save_every=2, on_event=tiny.stop_at(4))
    damage(Path("run/checkpoints/step-000004", name))
    with pytest.warns(gpt2nb.Notice, match=f"step-000004 is damaged.*{name}"):
        run = tiny.finetune("run", save_every=2)
    assert run.resumed_from == 2 and run.losses == tiny.finetune("calm").losses


def test_a_cut_description_history_or_base_is_mended():
    first = tiny.finetune("run", lora=2)
    weights = tiny.flat(first.model)
    for name in ("run.json", "history.jsonl", "base/model.safetensors"):
        os.truncate(Path("run", name), 50)
    with pytest.warns(gpt2nb.Notice, match="base is damaged"):
        run = tiny.finetune("run", lora=2)
    assert (run.resumed_from, run.losses) == (6, first.losses) and torch.equal(tiny.flat(run.model), weights)


def test_with_no_whole_checkpoint_the_damaged_are_set_aside():
    tiny.finetune("run")
    flip_a_bit(Path("run/checkpoints/step-000006/model.safetensors"))
    with pytest.warns(gpt2nb.Notice, match="starts again"):
        assert tiny.finetune("run").resumed_from == 0
    assert list(Path("run").glob("damaged-*/step-000006/model.safetensors"))


def test_a_newer_format_is_refused():
    tiny.finetune("run")
    stored = json.loads(Path("run/run.json").read_bytes())
    Path("run/run.json").write_text(json.dumps(stored | {"gpt2nb": {"format": 99}}), "utf-8")
    with pytest.raises(gpt2nb.Error, match="format 99.*Upgrade"):
        gpt2nb.open_run("run")


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """Set `disk["fault"]` to make writes under run/ fail at the point where a real disk would."""
    state, sync = {"fault": None}, os.fsync

    def faulty(descriptor):
        ours = (path for path in (tmp_path / "run").rglob("*") if path.stat().st_ino == os.fstat(descriptor).st_ino)
        if state["fault"] and any(ours):
            os.ftruncate(descriptor, 10)
            if state["fault"] == "full":
                raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(files.os, "fsync", faulty)
    return state


@pytest.mark.parametrize(("fault", "message"), [("full", "No space left"), ("lossy", "did not keep")])
def test_a_failed_save_warns_keeps_the_older_one_and_is_tried_again(disk, fault, message, monkeypatch):
    monkeypatch.setattr(schedule, "_RETRY_SECONDS", 0)
    shelves = {}

    def on_event(event):
        disk["fault"], shelves[event.step] = fault if event.step == 6 else None, kept()

    with pytest.warns(gpt2nb.Notice, match=f"{message}.*Training goes on"):
        run = tiny.finetune("run", steps=10, save_every=3, validation=0, on_event=on_event)
    assert shelves[6] == {3: True} and tiny.field(run, "step", "save") == [3, 7, 9, 10]


@pytest.mark.parametrize("lora", [None, 2])
def test_the_final_weights_outlive_a_full_disk(disk, lora):
    with pytest.warns(gpt2nb.Notice, match="The weights alone were saved to"):
        run = tiny.finetune("run", lora=lora, on_event=lambda event: disk.update(fault="full"))
    assert run.out != Path("run").resolve()
    assert torch.equal(tiny.flat(run.model), tiny.flat(tiny.finetune("calm", lora=lora).model))


@pytest.mark.parametrize("vanishing", ["drive", "drive/run"])
def test_a_folder_that_vanishes(vanishing, recwarn):
    def on_event(event):
        if (event.kind, event.step) == ("step", 3):
            shutil.rmtree(vanishing)

    run = tiny.finetune("drive/run", save_every=2, lora=2, on_event=on_event)
    assert Path("drive").exists() == (vanishing != "drive") == (not any("Could not" in str(w.message) for w in recwarn))
    opened, calm = gpt2nb.open_run(run.out), tiny.finetune("calm", lora=2)
    assert opened.losses == calm.losses and torch.equal(tiny.flat(opened.model), tiny.flat(calm.model))


@pytest.mark.parametrize(
    ("room", "validation", "message", "wanted"),
    [(8, None, "one checkpoint", {6: True}), (4, None, "inexact", {6: False}), (2.5, 0, "inexact", {6: False})],
)
def test_a_small_disk_keeps_what_fits(room, validation, message, wanted, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": room * WEIGHTS}))
    with pytest.warns(gpt2nb.Notice, match=message):
        tiny.finetune("run", save_every=1, validation=validation)
    assert kept() == wanted


@pytest.mark.parametrize("room", [1, 2.5])
def test_no_room_for_the_best_and_the_last_is_refused_before_training(room, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": room * WEIGHTS}))
    with pytest.raises(gpt2nb.Error, match="Free some disk"):
        tiny.finetune("run", on_event=pytest.fail)


def test_a_finished_run_drops_its_optimizer_and_can_still_go_on():
    run = tiny.finetune("run", save_every=1)
    assert kept() == {5: True, 6: True}
    run.drop_optimizer()
    assert kept() == {6: False}
    with pytest.warns(gpt2nb.Notice, match="inexact"):
        assert tiny.finetune("run", steps=8).resumed_from == 6


def test_saving_copies_no_tensor():
    model = tiny.model()
    with gpt2nb.track() as measured:
        model.save("folder")
    assert measured.peak == WEIGHTS

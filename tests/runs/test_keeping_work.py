"""Nothing that the user has is overwritten or lost, and no call gives another's result."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.cli import main
from gpt2nb.runs import disks
from gpt2nb.training import step


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def same(one, other):
    return torch.equal(tiny.flat(one), tiny.flat(other))


def steps_kept(out="run"):
    return sorted(int(each.name[5:]) for each in Path(out).glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("", "needs the path"),
        (".", "config.json is not part of a GPT-2"),
        ("bert", "'bert' model"),
        ("words", "tokenizer.json is not part"),
        ("run", "belongs to the run"),
        ("run/base", "belongs to the run"),
        ("run/checkpoints/step-000006", "belongs to the run"),
        ("run/checkpoints/new", "belongs to the run"),
        ("copied", "belongs to the run"),
    ],
)
def test_save_refuses_by_name_and_changes_nothing(folder, message):
    tiny.finetune("run", lora=2)
    shutil.copytree("run/base", "copied")
    for name, text in {
        "config.json": '{"theme": 1}',
        "bert/config.json": '{"model_type": "bert"}',
        "words/tokenizer.json": "1",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, "utf-8")
    before = contents()
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.model().save(folder)
    assert contents() == before


def test_save_replaces_its_own_kind_and_leaves_other_files():
    Path("notes.txt").write_text("mine", "utf-8")
    for seed in (0, 1):
        assert same(gpt2nb.load(tiny.model(seed).save(".")), tiny.model(seed))
    assert Path("notes.txt").read_bytes() == b"mine" and len(os.listdir()) == 7
    run = tiny.finetune("run")
    tiny.model().save("run/export")
    shutil.copytree("run/export", "run", dirs_exist_ok=True)  # as an earlier release's save could leave it
    assert same(gpt2nb.load("run"), run.model)


@pytest.mark.parametrize(("function", "calls"), [("fsync", 4), ("replace", 8)])
def test_a_save_that_fails_at_any_point_leaves_the_old_model(function, calls, monkeypatch):
    tiny.model().save("model")
    before, plain = contents(), getattr(os, function)
    for failing in range(calls):
        count = iter(range(100))

        def flaky(*args, count=count, failing=failing):
            if next(count) == failing:
                raise OSError(errno.EIO, "Input/output error")
            plain(*args)

        monkeypatch.setattr(os, function, flaky)
        with pytest.raises(gpt2nb.Error, match="still in memory"):
            tiny.model(1, n_layer=1).save("model")
        assert contents() == before


def test_a_rename_that_is_refused_for_a_moment_is_tried_again(monkeypatch, recwarn):
    plain, refused = os.replace, set()

    def scanned(source, target):
        if source not in refused:
            refused.add(source)
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        plain(source, target)

    monkeypatch.setattr(os, "replace", scanned)
    assert same(gpt2nb.load(tiny.finetune("run", save_every=2).model.save("model")), gpt2nb.load("run"))
    assert steps_kept() == [4, 6] and len(refused) > 8 and not recwarn


def test_weights_outlive_their_deleted_optimizers():
    first = tiny.finetune("run", steps=9, save_every=2, on_event=tiny.stop_at(4))
    for path in Path("run").rglob("optimizer.safetensors"):
        path.unlink()
    assert same(gpt2nb.load("run"), first.last)
    with pytest.warns(gpt2nb.Notice, match="optimizer starts afresh") as caught:
        assert tiny.finetune("run", steps=9, save_every=2).resumed_from == 4
    assert not any("damaged" in str(each.message) for each in caught)


@pytest.mark.parametrize("victim", ["step-000002/checkpoint.json", "step-000004/model.safetensors"])
@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
def test_what_cannot_be_read_and_what_we_did_not_write_are_never_deleted(victim):
    tiny.finetune("run", steps=12, save_every=2, on_event=tiny.stop_at(4))
    Path("run/checkpoints", victim).write_bytes(b"unreadable")
    for folder in Path("run/checkpoints").iterdir():
        (folder / "notes.txt").write_bytes(folder.name.encode())
    assert len(tiny.finetune("run", steps=12, save_every=2).losses) == 12
    assert {b"unreadable", b"step-000002", b"step-000004"} <= set(contents("run").values())


@pytest.fixture
def full_disk(monkeypatch, tmp_path):
    """Once it is called, nothing under run/ can be written."""
    plain = Path.open

    def opening(path, mode="r", *args, **kwargs):
        if mode[0] != "r" and (tmp_path / path).is_relative_to(tmp_path / "run"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return plain(path, mode, *args, **kwargs)

    return lambda: monkeypatch.setattr(Path, "open", opening)


def test_a_rescue_keeps_the_best_model_even_with_the_working_directory_gone(full_disk, tmp_path, monkeypatch):
    def on_event(event):
        if (event.kind, event.step) == ("step", 19):
            full_disk()
            (tmp_path / "here").rmdir()

    (tmp_path / "here").mkdir()
    monkeypatch.chdir("here")
    options = {"data": ["abababab" * 20], "validation": ["abab ab? aabb"], "steps": 20, "lr": 0.02, "eval_every": 2}
    calm = tiny.finetune(tmp_path / "calm", **options)
    with pytest.warns(gpt2nb.Notice, match="The weights alone were saved"):
        run = tiny.finetune(tmp_path / "run", on_event=on_event, **options)
    assert not same(calm.model, calm.last) and str(run.out) in repr(run)
    assert same(gpt2nb.load(run.out), calm.model) and same(run.last, calm.last)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_finished_run_opens_and_drops_its_optimizer_on_a_full_disk(full_disk, lora, recwarn):
    first = tiny.finetune("run", save_every=1, lora=lora)
    full_disk()
    run = tiny.finetune("run", save_every=1, lora=lora)
    run.drop_optimizer()
    assert run.losses == first.losses and not list(Path("run").rglob("optimizer*"))
    assert same(gpt2nb.load("run"), first.model) and not recwarn


def test_a_run_whose_folder_was_taken_over_leaves_the_newcomer_alone():
    theirs = {}

    def on_event(event):
        if (event.kind, event.step) == ("step", 3):
            shutil.rmtree("run")
            tiny.finetune("run", steps=2, seed=1)
            theirs.update(contents("run"))

    with pytest.warns(gpt2nb.Notice, match="another run has taken the folder"):
        run = tiny.finetune("run", save_every=1, on_event=on_event)
    assert contents("run") == theirs and same(run.last, tiny.finetune("calm").last)


def test_kaggle_warns_where_files_will_not_persist(monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setattr(disks, "_warned", set())
    with pytest.warns(gpt2nb.Notice, match="will be lost when Kaggle stops.*/kaggle/working"):
        tiny.finetune()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_models_config_and_tokenizer_are_part_of_it(name):
    folder = tiny.model().save("model")
    first, _ = tiny.finetune(start=folder), tiny.finetune("run", start=folder)
    stored = json.loads((folder / name).read_bytes())
    if name == "config.json":
        stored["n_head"] = 4
    else:
        stored["model"]["vocab"] |= {"a": stored["model"]["vocab"]["b"], "b": stored["model"]["vocab"]["a"]}
    (folder / name).write_text(json.dumps(stored), "utf-8")
    second, again = tiny.finetune(start=folder), tiny.finetune(start=folder)
    assert second.losses != first.losses and (again.out, again.resumed_from) == (second.out, 6)
    with pytest.raises(gpt2nb.Error, match="model has changed"):
        tiny.finetune("run", start=folder)


def test_an_older_run_object_never_passes_off_a_later_model():
    first, second, third = (tiny.finetune("run", steps=2) for _ in range(3))
    tiny.finetune("run", steps=3)
    assert same(first.model, tiny.finetune("calm", steps=2).model)
    tiny.finetune("run", steps=9, save_every=1)
    with pytest.warns(gpt2nb.Notice, match="A later call has trained on"):
        second.model  # noqa: B018
    shutil.rmtree("run")
    tiny.finetune("run", steps=2, seed=1)
    for use in (lambda: third.model, third.drop_optimizer):
        with pytest.raises(gpt2nb.Error, match="now holds another run"):
            use()


def test_frozen_weights_stay_as_they_are_also_after_resuming():
    start = tiny.model()
    start.module.transformer.wte.requires_grad_(False)
    start.module.transformer.h[0].requires_grad_(False)
    tiny.finetune(start=tiny.model(), on_event=tiny.stop_at(3))  # the same weights, with none frozen
    tiny.finetune(start=start, on_event=tiny.stop_at(3))
    run = tiny.finetune(start=start)
    assert run.resumed_from == 3
    for before, after in zip(start.module.parameters(), run.last.module.parameters()):
        assert torch.equal(before, after) != before.requires_grad


def test_the_history_keeps_every_save_and_an_interrupt_ends_the_step_under_way(monkeypatch):
    plain, calls = step.Stepper._forward, iter(range(1, 1000))

    def interrupted_in_step_3(self, batch):
        if not tiny.is_planning() and next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return plain(self, batch)

    monkeypatch.setattr(step.Stepper, "_forward", interrupted_in_step_3)
    with pytest.raises(KeyboardInterrupt, match="saved up to step 3"):
        tiny.finetune("run", validation=0)
    assert tiny.field(tiny.finetune("run", validation=0), "step", "save") == [3, 6]


def test_a_run_is_a_model_to_start_from():
    first = tiny.finetune("first")
    assert tiny.finetune(start=first, data=tiny.RECORDS).losses == tiny.finetune("b", tiny.RECORDS, first.model).losses


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    ("source", "out", "change"),
    [
        ("model", "run", shutil.rmtree),
        ("model", None, shutil.rmtree),
        ("first", None, shutil.rmtree),
        ("first/checkpoints/step-000006", "run", lambda _: gpt2nb.open_run("first").drop_optimizer()),
    ],
)
@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
def test_a_run_resumes_when_what_it_began_from_has_gone(source, out, change, lora):
    tiny.finetune("first").model.save("model")
    calm = tiny.finetune("calm", start=source, lora=lora)
    tiny.finetune(out, start=source, lora=lora, on_event=tiny.stop_at(3))
    change(source)
    run = tiny.finetune(out, start=source, lora=lora)
    assert run.resumed_from == 3 and same(run.last, calm.last)


def test_what_should_work_does(capsys):
    listed = tiny.finetune("a", validation=tiny.RECORDS[:3])
    assert tiny.finetune("b", validation=iter(tiny.RECORDS[:3])).validation_losses == listed.validation_losses
    assert len(tiny.model().generate("a", samples=np.int64(2), max_new_tokens=np.int64(2))) == 2
    turns = [
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
        for a, b, *_ in tiny.DIALOGUES
    ]
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, turns)), "utf-8")
    command = ["finetune", "chat.jsonl", f"--model={tiny.model().save('model')}", "--steps=2", "--workers=0"]
    assert main([*command, "--out=plain"]) == main([*command, "--out=named", "--encoding=utf-8"]) == 0
    assert gpt2nb.open_run("named").losses == gpt2nb.open_run("plain").losses


@pytest.mark.slow
def test_the_demo_needs_no_validation(monkeypatch, capsys):
    monkeypatch.setattr("gpt2nb.cli._MODEL", str(tiny.model(n_positions=128).save("model")))
    assert main(["demo", "--steps=1", "--validation=0"]) == 0
    assert "\nAfter:\nWhen a" in capsys.readouterr().out


def test_a_busy_laptop_goes_on_leanly_but_a_budget_stays_a_limit(monkeypatch):
    busy = psutil.virtual_memory()._replace(total=8 * 2**30, available=2**28)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: busy)
    with pytest.warns(gpt2nb.Notice, match="as leanly as it can"):
        assert tiny.finetune().settings.items() >= {("micro_batch", 1), ("recompute", 2)}
    with pytest.raises(gpt2nb.OutOfMemory):
        tiny.finetune(memory="200MiB")
    with pytest.raises(gpt2nb.OutOfMemory):
        gpt2nb.finetune("gpt2-large", tiny.TEXT, device="cpu")


def test_another_run_of_the_same_name_is_another_model():
    tiny.finetune("one/run"), tiny.finetune("two/run", seed=1)
    tiny.finetune("next", start="one/run", on_event=tiny.stop_at(3))
    with pytest.raises(gpt2nb.Error, match="model"):
        tiny.finetune("next", start="two/run")
    tiny.finetune("one/run", steps=12)
    with pytest.raises(gpt2nb.Error, match="the model has changed"):
        tiny.finetune("next", start="one/run")

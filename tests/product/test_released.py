"""The two promises: what a release stored opens whole, and a program that follows its docs keeps working."""

import json
import pickle
import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch

import gpt2nb

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")

FIRST, SECOND = "release-26818c0", "release-837d4e4"
RELEASES = FIRST, SECOND, "format-2", "format-3"
STORED = tiny.ROOT / "tests/stored"
PROGRAMS = {release: runpy.run_path(str(STORED / release / "program.py")) for release in RELEASES}
EXPECTED = {release: json.loads((STORED / release / "expected.json").read_bytes()) for release in RELEASES}
RUNS = [(release, name) for release in EXPECTED for name in EXPECTED[release]["runs"]]


@pytest.fixture
def release():
    """Where a test names no other."""
    return FIRST


@pytest.fixture(autouse=True)
def users_folder(release, tmp_path, monkeypatch):
    shutil.copytree(STORED / release, tmp_path / "user")
    monkeypatch.chdir(tmp_path / "user")


def close(value):
    return pytest.approx(value, rel=1e-4)


def output(model):
    if isinstance(model, gpt2nb.LanguageModel):
        return model.perplexity("the owl waits")
    return model(torch.ones(1, 3)).item()


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_opens(release, name):
    wanted = EXPECTED[release]["runs"][name]
    make_module = PROGRAMS[release]["linear" if release == FIRST else "network"]
    run = gpt2nb.open_run(wanted["folder"], make_module() if name.startswith("train") else None)
    assert run.losses == wanted["stored"]
    assert run.settings.items() >= wanted["settings"].items()
    assert [output(run.model), output(run.last)] == close([wanted["best"], wanted["last"]])


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_the_same_call_finds_its_run_and_goes_on(release, name):
    kind, wanted = name.split()[0], EXPECTED[release]["runs"][name]
    out = wanted["folder"] if kind == "train" else wanted["out"]  # a `train` run resumes by its `out`
    call = partial(PROGRAMS[release]["CALLS"][kind], out, **{"resume": True} if kind == "train" else {})
    run = call()
    assert run.out == Path(wanted["folder"]).resolve()
    assert run.resumed_from == len(wanted["stored"])
    assert run.losses == close(wanted["losses"])
    assert {str(step): loss for step, loss in run.validation_losses.items()} == close(wanted["validation"])
    again = call()
    assert (again.out, again.resumed_from, again.losses) == (run.out, len(run.losses), run.losses)


@pytest.mark.parametrize("release", [SECOND])
def test_a_long_run_keeps_the_history_that_it_stored_in_blocks(release):
    """The release made this run with blocks of 2 events, in the place of its 2,000."""
    Path("named/archived/history.jsonl").unlink()  # so that only the checkpoint and its blocks have the losses
    run = PROGRAMS[release]["train"]("named/archived", resume=True)
    assert run.resumed_from == 3 and run.losses == close(EXPECTED[release]["runs"]["train interrupted"]["losses"])


def test_a_pickled_model_works():
    program, wanted = PROGRAMS[FIRST], EXPECTED[FIRST]["pickled"]
    model = pickle.loads(Path("model.pickle").read_bytes())
    assert output(model) == close(wanted["perplexity"])
    assert model.rank(["a fox?"], ["yes", "no"]) == close(wanted["rank"])
    assert model.generate("the owl", **program["OPTIONS"]) == wanted["text"]
    assert (model.conversation.turns, model.conversation.persona) == (wanted["turns"], ["hoot"])
    model.chat("a cat?", max_new_tokens=2)
    assert len(model.conversation.turns) == 4 and model.name in repr(model)
    assert output(gpt2nb.load(model.save("saved"))) == close(wanted["perplexity"])
    assert len(program["finetune"](lambda: "text.txt", lambda: model)("tuned").losses) == 4
    module, ids = torch.load("module.pt", weights_only=False), torch.tensor([[5, 6, 7]])
    assert module(ids, labels=ids).loss.item() == close(model.module(ids, labels=ids).loss.item())


def test_pickled_data_finds_its_runs():
    program = PROGRAMS[FIRST]
    corpus, dialogues = pickle.loads(Path("data.pickle").read_bytes())
    assert list(corpus) == list(program["records"]()) and "20 records" in repr(corpus)
    assert list(dialogues) == list(gpt2nb.read_dialogues("dialogues.jsonl")) and "12 dialogues" in repr(dialogues)
    call = program["finetune"](lambda: dialogues, speakers=("U: ", "B: "))
    assert call(None).resumed_from > 0


@pytest.mark.parametrize("name", EXPECTED[FIRST]["folders"])
def test_a_documented_call_still_trains(name):
    run = PROGRAMS[FIRST]["NAMED_ONLY"][name](None)
    assert run.history[-1]["text"] == "finished" and run.losses


def test_every_documented_member_and_setting_is_still_there():
    program = PROGRAMS[FIRST]
    assert program["signatures"]().keys() == EXPECTED[FIRST]["calls"].keys()  # it looks each one up
    settings = dict.fromkeys(EXPECTED[FIRST]["settings"]) | program["LANGUAGE"]
    assert len(gpt2nb.finetune("start", "text.txt", **settings).losses) == 4


@pytest.mark.parametrize("command", EXPECTED[FIRST]["commands"])
def test_every_command_keeps_its_flags(command):
    now, released = PROGRAMS[FIRST]["usage"](*command.split()), EXPECTED[FIRST]["commands"][command]
    assert now["flags"].items() >= released["flags"].items()

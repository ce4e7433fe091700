"""What release 26818c0 stored still opens, and what it documented can still be called. Only public names are used."""

import json
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch

import gpt2nb

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")

STORED = tiny.ROOT / "tests/stored/release-26818c0"
PROGRAM = runpy.run_path(str(STORED / "program.py"))
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path / "user")
    monkeypatch.chdir(tmp_path / "user")
    monkeypatch.setenv("GPT2NB_CACHE", str(tmp_path / "user/cache"))


def close(value):
    return pytest.approx(value, rel=1e-4)


def output(model):
    return model.perplexity("the owl waits") if isinstance(model, gpt2nb.LanguageModel) else model(torch.ones(3)).item()


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stored_run_opens(name):
    wanted = EXPECTED["runs"][name]
    run = gpt2nb.open_run(wanted["folder"], PROGRAM["linear"]() if name.startswith("train") else None)
    assert run.losses == wanted["stored"]
    assert run.settings.items() >= wanted["settings"].items()
    assert [output(run.model), output(run.last)] == close([wanted["best"], wanted["last"]])


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_the_same_call_finds_its_run_and_goes_on(name):
    kind, wanted = name.split()[0], EXPECTED["runs"][name]
    if kind == "train" and not wanted["out"] and sys.version_info[:2] != (3, 11):
        pytest.skip("train's default folder hashes the loss's bytecode, and the stored run is from Python 3.11")
    run = PROGRAM["CALLS"][kind](wanted["out"])
    assert run.out == Path(wanted["folder"]).resolve()
    assert run.resumed_from == len(wanted["stored"])
    assert run.losses == close(wanted["losses"])
    assert {str(step): loss for step, loss in run.validation_losses.items()} == close(wanted["validation"])


@pytest.mark.parametrize("name", EXPECTED["folders"])
def test_a_new_run_gets_the_same_folder_and_the_same_order_of_data(name):
    run, wanted = PROGRAM["NAMED_ONLY"][name](None), EXPECTED["folders"][name]
    assert run.out == Path("runs", wanted["folder"]).resolve()
    assert run.losses == close(wanted["losses"])


@pytest.mark.parametrize("kind", ["text", "records", "lora"])
def test_the_token_cache_is_found(kind):
    def entries():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("cache").rglob("*.tokens")}

    before = entries()
    run = PROGRAM["CALLS"][kind]("afresh")
    assert entries() == before and len(before) == 3
    assert run.losses == close(EXPECTED["runs"][f"{kind} finished"]["losses"])


def test_a_pickled_model_works():
    model, wanted = pickle.loads(Path("model.pickle").read_bytes()), EXPECTED["pickled"]
    assert output(model) == close(wanted["perplexity"])
    assert model.rank(["a fox?"], ["yes", "no"]) == close(wanted["rank"])
    assert model.generate("the owl", **PROGRAM["OPTIONS"]) == wanted["text"]
    assert (model.conversation.turns, model.conversation.persona) == (wanted["turns"], ["hoot"])
    model.chat("a cat?", max_new_tokens=2)
    assert len(model.conversation.turns) == 4 and model.name in repr(model)
    assert output(gpt2nb.load(model.save("saved"))) == close(wanted["perplexity"])
    assert len(PROGRAM["finetune"](lambda: "text.txt", lambda: model)("tuned").losses) == 4
    module, ids = torch.load("module.pt", weights_only=False), torch.tensor([[5, 6, 7]])
    assert module(ids, labels=ids).loss.item() == close(model.module(ids, labels=ids).loss.item())


def test_pickled_data_finds_its_runs():
    corpus, dialogues = pickle.loads(Path("data.pickle").read_bytes())
    assert list(corpus) == list(PROGRAM["records"]()) and "20 records" in repr(corpus)
    assert list(dialogues) == list(gpt2nb.read_dialogues("dialogues.jsonl")) and "12 dialogues" in repr(dialogues)
    call = PROGRAM["finetune"](lambda: dialogues, speakers=("U: ", "B: "))
    assert call(None).resumed_from > 0


def kept(released, now):
    """Whether every call of the released signature still means the same."""
    if released is None or now is None:
        return released == now
    old, new = (
        [["" if "VAR" in kind else name, kind, default] for name, kind, default in each] for each in (released, now)
    )
    old_order, new_order = ([each for each in parameters if each[1] in POSITIONAL] for parameters in (old, new))
    if ["", "VAR_POSITIONAL", None] in old and new_order != old_order:
        return False
    added = [each for each in new if each not in old and "VAR" not in each[1]]
    optional = all(default is not None for _, _, default in added)
    return optional and new_order[: len(old_order)] == old_order and all(each in new for each in old)


def test_every_documented_call_and_member_keeps_its_signature():
    now = PROGRAM["signatures"]()
    assert {name: now[name] for name, released in EXPECTED["calls"].items() if not kept(released, now[name])} == {}
    assert set(PROGRAM["MEMBERS"]["gpt2nb"].split()) <= set(gpt2nb.__all__)


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0, **renamed: None, True),
        (lambda a, new=0, b=1, *, c=2, **more: None, False),
        (lambda a, b=0, *, c=2, **more: None, False),
        (lambda a, *, b=1, c=2, **more: None, False),
        (lambda a, b=1, *, c=2, new, **more: None, False),
        (lambda a, b=1, *, c=2: None, False),
    ],
)
def test_a_signature_may_only_grow_at_its_end(later, allowed):
    parameters = PROGRAM["parameters"]
    assert kept(parameters(lambda a, b=1, *, c=2, **more: None), parameters(later)) == allowed


def test_every_setting_is_still_taken():
    settings = dict.fromkeys(EXPECTED["settings"]) | PROGRAM["LANGUAGE"]
    assert len(gpt2nb.finetune("start", "text.txt", **settings).losses) == 4


@pytest.mark.parametrize("command", EXPECTED["commands"])
def test_every_command_keeps_its_flags(command):
    now, released = PROGRAM["usage"](*command.split()), EXPECTED["commands"][command]
    assert {flag: now["flags"].get(flag) for flag in released["flags"]} == released["flags"]
    assert now["positional"] == released["positional"]

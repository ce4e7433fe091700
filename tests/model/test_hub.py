"""Names, revisions and refusals, on a mock of the Hub."""

import json
import shutil
import struct
from pathlib import Path

import families
import pytest
import tiny
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import gpt2nb


def publish(hub, seed, name="owl/model", branch="main"):
    return hub.commit(name, tiny.model(seed).save(f"seed-{seed}"), branch)


def is_seed(model, seed):
    return torch.equal(tiny.flat(model), tiny.flat(tiny.model(seed)))


def test_revisions_and_subfolders(hub):
    first = publish(hub, 1)
    publish(hub, 2)
    publish(hub, 3, branch="draft")
    tiny.model(4).save("whole/small/best")
    hub.commit("owl/several", "whole")
    assert is_seed(gpt2nb.load("owl/model"), 2)
    assert is_seed(gpt2nb.load("owl/model", revision=first), 1)
    assert is_seed(gpt2nb.load("owl/model", revision="draft"), 3)
    assert is_seed(gpt2nb.load("owl/several", subfolder="small/best"), 4)
    assert is_seed(gpt2nb.load("whole", subfolder="small/best"), 4)
    for name, options, message in [
        ("owl/model", {"revision": "gone"}, "no revision 'gone'"),
        ("owl/model", {"revision": 3}, "revision must be a string"),
        ("owl/several", {}, "has no config.json.*subfolder="),
        ("seed-1", {"revision": "main"}, "is a folder"),
    ]:
        with pytest.raises(gpt2nb.Error, match=message):
            gpt2nb.load(name, **options)


def test_a_cached_model_is_refreshed_and_serves_offline(hub, monkeypatch):
    publish(hub, 1)
    assert is_seed(gpt2nb.load("owl/model"), 1)
    hub.requests.clear()
    gpt2nb.load("owl/model")
    assert {Path(each).name for each in hub.requests if "/resolve/" in each} == {"config.json"}
    publish(hub, 2)
    assert is_seed(gpt2nb.load("owl/model"), 2)

    hub.outages = [503] * 100
    assert is_seed(gpt2nb.load("owl/model"), 2) and len(hub.outages) == 99
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert is_seed(gpt2nb.load("owl/model"), 2) and len(hub.outages) == 99


def test_a_cached_adapter_and_its_model_load_while_the_hub_is_down(hub):
    publish(hub, 1)
    hub.commit("owl/adapter", tiny.finetune(start="owl/model", lora=2, steps=1).save_adapter("adapter"))
    wanted = tiny.flat(gpt2nb.load("owl/adapter"))
    hub.outages = [503] * 100
    assert torch.equal(tiny.flat(gpt2nb.load("owl/adapter")), wanted) and len(hub.outages) == 99


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, no_waiting, status):
    publish(hub, 1)
    hub.outages = [status] * 3
    assert is_seed(gpt2nb.load("owl/model"), 1)


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json", "model.safetensors"])
def test_a_file_that_is_refused_is_never_taken_for_missing(hub, no_waiting, monkeypatch, file, status):
    hub.commit("owl/bot", tiny.finetune(data=tiny.DIALOGUES, context=64, steps=1).model.save("bot"))
    hub.refusals[file] = status, "Refused"
    with pytest.raises(gpt2nb.Error, match=f"Could not download {file}"):
        gpt2nb.load("owl/bot")
    with monkeypatch.context() as patch, pytest.raises(gpt2nb.Error, match="cache has no weights"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        gpt2nb.load("owl/bot")
    hub.refusals.clear()
    assert gpt2nb.load("owl/bot").tokenizer.files() == gpt2nb.load("bot").tokenizer.files()


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.filterwarnings("ignore:.*base is damaged or gone")
def test_a_resumed_run_keeps_the_revision_that_it_began_with(hub, lora):
    first = publish(hub, 1)
    run = tiny.finetune(start="owl/model", lora=lora, on_event=tiny.stop_at(3))
    hub.commit("owl/model", tiny.model(2, n_layer=1).save("newer"))
    assert gpt2nb.load("owl/model").module.config.n_layer == 1
    if lora:  # which then has to be written anew, from the Hub
        shutil.rmtree(run.out / "base")
    resumed = tiny.finetune(start="owl/model", lora=lora)
    assert (resumed.out, resumed.resumed_from) == (run.out, 3)
    tiny.assert_same_run(resumed, tiny.finetune("calm", start=tiny.model(1), lora=lora), tiny.model(1))
    assert resumed.model.provenance.base.revision == first
    assert tiny.finetune("fresh", start="owl/model").model.module.config.n_layer == 1


def test_each_refusal_has_its_own_message(hub):
    hub.refusals |= {"owl/gated": (403, "GatedRepo"), "owl/private": (401, "RepoNotFound")}
    hub.refusals["owl/forbidden"] = 403, "", "This token may not read repositories."
    awq = b'{"model_type": "llama", "quantization_config": {"quant_method": "awq"}}'
    hub.commit("owl/awq", {"config.json": awq, "README.md": b"---\nbase_model:\n- owl/plain\n---\n# A card"})
    hub.commit("owl/no-weights", {"config.json": (tiny.model().save("whole") / "config.json").read_bytes()})
    hub.commit("owl/large", {"config.json": b'{"model_type": "t5"}', "model.safetensors": b"a long download"})
    messages = {
        "owl/gated": "is gated. Accept its terms",
        "owl/private": "If the model is private, log in",
        "owl/forbidden": 'refused .* says: "This token may not read repositories." Check your token',
        "owl/awq": "that awq quantised.*plain model, 'owl/plain', with quantize=",
        "owl/missing": "neither a folder nor a model.*Check the name",
        "owl/no-weights": "has no (weights|tokenizer)",
        "owl/large": "'t5' model",
        "124M": "'gpt2'",
        "1558m": "'gpt2-xl'",
    }
    for name, message in messages.items():
        for call in (gpt2nb.load, lambda name: tiny.finetune(start=name)):
            with pytest.raises(gpt2nb.Error, match=message):
                call(name)
    assert not [each for each in hub.requests if "large" in each and "safetensors" in each]


def test_an_adapter_names_its_base_by_commit_and_loads_by_name(hub):
    first = hub.commit("owl/llama", families.folder())
    run = tiny.finetune(start="owl/llama", lora=2)
    folder = run.save_adapter("adapter")
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owl/llama", first)
    assert not (folder / "base").exists()
    hub.commit("owl/adapter", folder)
    hub.commit("owl/llama", families.folder(name="newer", num_hidden_layers=1))
    hub.commit("owl/with-base", tiny.finetune(start=run, lora=2, steps=1).save_adapter("second"))
    assert torch.equal(tiny.flat(gpt2nb.load("owl/adapter")), tiny.flat(run.model))
    assert torch.equal(tiny.flat(gpt2nb.load("owl/with-base")), tiny.flat(gpt2nb.load("second")))
    assert tiny.finetune(start="owl/adapter").validation_losses[0] == pytest.approx(run.validation_losses[6], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn, "a type to come"], ids=str)
def test_other_number_types_are_unsupported_and_not_damaged(dtype):
    path = tiny.model().save("folder") / "model.safetensors"
    if isinstance(dtype, str):
        header = json.dumps({"wte.weight": {"dtype": "F3", "shape": [8], "data_offsets": [0, 3]}}).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(3))
    else:
        save_file({name: each.to(dtype) for name, each in load_file(path).items()}, path)
    with pytest.raises(gpt2nb.Error, match="unsupported") as caught:
        gpt2nb.load("folder")
    assert "damaged" not in str(caught.value).replace(str(path), "")

"""What cannot be read or scored gets an error that names it."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tiny

import gpt2nb


def test_perplexity_takes_a_file_or_a_corpus():
    Path("poems.txt").write_text(tiny.TEXT[0], "utf-8")
    model = tiny.model()
    assert (
        model.perplexity(Path("poems.txt"))
        == model.perplexity(gpt2nb.read(tiny.TEXT))
        == model.perplexity(tiny.TEXT[0])
    )


@pytest.mark.parametrize("factor", [1e6, math.nan])
def test_a_perplexity_that_overflows_is_explained(factor):
    model = tiny.model()
    model.module.output_weight.data *= factor
    with pytest.raises(gpt2nb.Error, match="no finite perplexity"):
        model.perplexity("the owl")


DEEP = "[" * 10**5
CONFIG_FAULTS = [{"n_layer": 10**7}, {"n_inner": "x"}, {"layer_norm_epsilon": None}, {"vocab_size": 10**30}]
CONFIG_FAULTS += [{"gpt2nb": each} for each in (3, {"format": "one"}, {"segments": [1, 2, 999]}, {"speakers": [1, 2]})]


@pytest.mark.parametrize("fault", [*CONFIG_FAULTS, "[]", "null", DEEP], ids=lambda each: str(each)[:30])
def test_a_malformed_config_is_named(fault):
    path = tiny.model().save("model") / "config.json"
    path.write_text(fault if isinstance(fault, str) else json.dumps(json.loads(path.read_bytes()) | fault), "utf-8")
    for call in (gpt2nb.load, gpt2nb.plan):
        with pytest.raises(gpt2nb.Error, match="config.json"):
            call("model")


@pytest.mark.parametrize(
    "header",
    ["[]", DEEP, '{"a": {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]}}', '{"a": {"shape": "x"}}'],
    ids=len,
)
def test_a_malformed_safetensors_header_is_named(header):
    path = tiny.model().save("model") / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(4))
    with pytest.raises(gpt2nb.Error, match="model.safetensors is missing or damaged"):
        gpt2nb.load("model")


@pytest.mark.parametrize(
    "fault",
    [{"sources": {}}, {"settings": 3}, {"plan": {"recompute": "x"}}, {"kind": []}, {"given": 1}, DEEP],
    ids=lambda f: str(f)[:30],
)
def test_a_malformed_run_json_gives_way_to_a_checkpoints_copy_or_is_named(fault):
    first, path = tiny.finetune("run"), Path("run/run.json")
    path.write_text(fault if isinstance(fault, str) else json.dumps(json.loads(path.read_bytes()) | fault), "utf-8")
    assert gpt2nb.open_run("run").settings == first.settings
    shutil.rmtree("run/checkpoints")
    for call in (gpt2nb.open_run, gpt2nb.load, tiny.finetune):
        with pytest.raises(gpt2nb.Error, match="run.json is damaged"):
            call("run")


@pytest.mark.parametrize("name", ["deep.json", "deep.jsonl"])
def test_deeply_nested_data_is_named(name):
    Path(name).write_text('{"text": ' + DEEP + "]" * len(DEEP) + "}", "utf-8")
    for call in (gpt2nb.read, gpt2nb.read_dialogues, lambda path: tiny.finetune(data=path)):
        with pytest.raises(gpt2nb.Error, match=name):
            call(name)

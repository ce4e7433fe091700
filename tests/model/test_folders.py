import json
import os
import subprocess
import sys
from pathlib import Path

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import gpt2nb
from gpt2nb.tensorfile import TensorFile, tensor_content

IDS = torch.arange(10)[None]


@pytest.fixture
def folder():
    return tiny.model().save("folder")


def take_weights(folder):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


def assert_loads(folder):
    assert torch.equal(gpt2nb.load(folder).module(IDS).logits, tiny.module()(IDS).logits)


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards(folder, name, save):
    weights = take_weights(folder)
    places = {key: f"{index % 3}-{name}" for index, key in enumerate(weights)}
    for shard in set(places.values()):
        save({key: weights[key] for key in weights if places[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}), "utf-8")
    assert_loads(folder)


def test_an_old_folder_in_dialogpts_layout(folder):
    weights = {key.removeprefix("transformer."): each for key, each in take_weights(folder).items()}
    weights |= {"h.0.attn.bias": torch.ones(1, 1, 64, 64), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    weights["lm_head.decoder.weight"] = weights["wte.weight"]
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    config = {"n_ctx": 64, "n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 64, "vocab_size": 257}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocabulary), "utf-8")
    (folder / "merges.txt").write_text("#version: 0.2\n", "utf-8")
    assert_loads(folder)
    assert gpt2nb.load(folder).chat("¿qué?", seed=0) == tiny.model().chat("¿qué?", seed=0)


def test_vocabulary_and_merges_give_the_real_ids(tokenizer):
    model = json.loads(next(iter(tokenizer.files()["tokenizer.json"])))["model"]
    merges = (each if isinstance(each, str) else " ".join(each) for each in model["merges"])
    Path("vocab.json").write_text(json.dumps(model["vocab"]), "utf-8")
    Path("merges.txt").write_text("\n".join(["#version: 0.2", *merges]), "utf-8", newline="\r\n")
    text = "Años  later ### he'd said:\n<|endoftext|>🤗"
    assert type(tokenizer).from_folder(Path()).encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("transformer.h.1.mlp.c_fc.bias"), "lacks transformer.h.1.mlp.c_fc.bias"),
        (lambda w: w.update({"transformer.wpe.weight": torch.zeros(9, 32)}), r"wpe.weight .* shape \[9, 32\]"),
        (lambda w: w.update({"lm_head.weight": torch.zeros(257, 32)}), "lm_head.weight .* differs"),
        (lambda w: w.update({"h.2.ln_1.bias": torch.zeros(32)}), "n_layer=2"),
    ],
)
def test_a_wrong_weight_is_named(folder, change, message):
    weights = take_weights(folder)
    change(weights)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(gpt2nb.Error, match=message):
        gpt2nb.load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_named(folder, name, kept):
    os.truncate(folder / name, int((folder / name).stat().st_size * kept))
    with pytest.raises(gpt2nb.Error, match=f"{name.split('.')[0]}.* damaged"):
        gpt2nb.load(folder)


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_loading_runs_no_pickled_code(folder):
    torch.save({**take_weights(folder), "extra": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(gpt2nb.Error, match="never runs"):
        gpt2nb.load(folder)
    assert not Path("sprung").exists()


def test_wrong_names_and_architectures(folder, hub):
    (folder / "config.json").write_text('{"model_type": "t5"}', "utf-8")
    messages = {folder: "'t5' model", "gpt2-meduim": "Did you mean 'gpt2-medium'", "./gone": "no folder", 3: "not 3"}
    for name, message in messages.items():
        with pytest.raises(gpt2nb.Error, match=message):
            gpt2nb.load(name)


@pytest.mark.slow
def test_no_network(tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "gpt2nb", "fetch", "gpt2"], env=environment, capture_output=True)
    assert done.returncode == 1 and b"Check the network" in done.stderr and b"Traceback" not in done.stderr


def test_our_safetensors_are_the_real_format():
    tensors = {
        "a": torch.randn(3, 2).t(),
        "b": torch.tensor(True),
        "c": torch.ones(0, 2),
        "d": torch.ones(3).bfloat16(),
    }
    Path("ours").write_bytes(b"".join(tensor_content(tensors)))
    save_file({name: each.contiguous() for name, each in tensors.items()}, "theirs")
    for read in (load_file("ours"), dict(TensorFile(Path("theirs")))):
        torch.testing.assert_close(read, tensors, atol=0, rtol=0)


@pytest.mark.slow
def test_added_tokens_spoil_nothing_and_are_saved():
    from transformers import AutoTokenizer

    model = gpt2nb.load("distilgpt2")
    text = "The committee met on Tuesday to discuss the budget for next year."
    before = model.perplexity(text), model.generate(text, temperature=0, max_new_tokens=12)
    assert model.add_tokens(["<poem>", "</poem>", "the", "<poem>"]) == [50257, 50258, 1169, 50257]
    assert model.perplexity(text) == pytest.approx(before[0], rel=1e-3)
    assert model.generate(text, temperature=0, max_new_tokens=12) == before[1]
    loaded = gpt2nb.load(model.save("grown"))
    ids = model.tokenizer.encode("<poem>Hi</poem>")
    assert ids == [50257, 17250, 50258] == loaded.tokenizer.encode("<poem>Hi</poem>")
    assert AutoTokenizer.from_pretrained("grown").encode("<poem>Hi</poem>") == ids
    assert torch.equal(loaded.module(torch.tensor([ids])).logits, model.module(torch.tensor([ids])).logits)


@pytest.mark.parametrize("count", [2, 9], ids=["within the spare rows", "beyond them"])
def test_added_tokens_start_from_the_mean_whatever_a_spare_row_held(count):
    model = gpt2nb.load(families.folder("qwen2"))  # 257 tokens in 264 rows, and an output layer of its own
    known = [each.weight[:257].clone() for each in model.module.embeddings]
    ids = model.add_tokens([f"<{number}>" for number in range(count)])
    for layer, before in zip(model.module.embeddings, known, strict=True):
        assert torch.equal(layer.weight[:257], before)
        torch.testing.assert_close(layer.weight[ids], before.mean(0).expand(count, -1))

"""A loaded model stays what it was, a killed save leaves the old one, and nothing private is left open."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import families
import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import gpt2nb
from gpt2nb import tensorfile
from gpt2nb.model import reading, replacing

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
on_posix = pytest.mark.skipif(os.name == "nt", reason="needs signals and modes")
KILLED_SAVES = """
import itertools, os, shutil, signal, tiny
from gpt2nb.model import replacing
new, rename = tiny.model(1), replacing.rename
for last in itertools.count():
    shutil.copytree("old", f"killed-{last}")
    if os.fork() == 0:
        calls = itertools.count()
        def rename_or_die(*paths):
            if next(calls) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            rename(*paths)
        replacing.rename = rename_or_die
        new.save(f"killed-{last}")
        os._exit(0)
    if os.wait()[1] == 0:
        shutil.rmtree(f"killed-{last}")
        break
"""


@pytest.mark.parametrize("least_mapped", [0, 2**30])
def test_a_model_in_few_bits_outlives_a_copy_over_its_file(least_mapped, monkeypatch):
    monkeypatch.setattr(tensorfile, "_LEAST_MAPPED", least_mapped)
    folder = families.folder("llama", dtype=torch.bfloat16)
    model = gpt2nb.load(folder, quantize="int8")
    before = model.perplexity("the owl waits")
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert model.perplexity("the owl waits") == before


def test_loading_while_another_model_is_saved_there_is_an_error_and_no_mix(monkeypatch):
    folder = tiny.model().save("model")
    read_layer = reading._Reader.layer

    def after_a_save(*arguments):
        monkeypatch.setattr(reading._Reader, "layer", read_layer)
        tiny.model(1).save(folder)
        return read_layer(*arguments)

    monkeypatch.setattr(reading._Reader, "layer", after_a_save)
    with pytest.raises(gpt2nb.Error, match="being saved over"):
        gpt2nb.load(folder)
    assert torch.equal(tiny.flat(gpt2nb.load(folder)), tiny.flat(tiny.model(1)))


@on_posix
def test_a_save_that_is_killed_at_any_rename_leaves_the_old_model_and_no_litter():
    names = sorted(os.listdir(tiny.model().save("old")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", KILLED_SAVES], env=environment, check=True)
    killed = sorted(Path().glob("killed-*"))
    assert len(killed) == 2 * len(names)
    for index, folder in enumerate(killed):
        if index % 2:
            tiny.model(2).save(folder)
        assert torch.equal(tiny.flat(gpt2nb.load(folder)), tiny.flat(tiny.model(2 * (index % 2))))
        assert sorted(os.listdir(folder)) == names


def test_a_journal_from_elsewhere_moves_nothing_outside_its_folder():
    folder = tiny.model().save("model")
    Path("diary.txt").touch()
    staging = folder / f"{replacing._STAGING}elsewhere"
    staging.mkdir()
    (staging / "journal.json").write_text(json.dumps({"new": ["../diary.txt"], "old": []}), "utf-8")
    for path in (staging / "journal.json", staging):
        os.utime(path, (0, 0))
    with pytest.raises(gpt2nb.Error, match="not ours"):
        gpt2nb.load(folder)
    assert Path("diary.txt").exists()


@pytest.mark.parametrize("lora", [None, 2])
def test_no_checkpoint_names_a_path_from_the_tokenizers_config(lora):
    folder = families.folder("llama", name="clients/acme")
    families.edit_json(
        folder / "tokenizer_config.json", name_or_path="/srv/clients/acme", tokenizer_file="clients/t.json"
    )
    run = tiny.finetune("run", start=folder, lora=lora, steps=1)
    shared = [path for path in run.out.glob("*/**/*") if path.is_file()]
    assert shared and [path for path in shared if b"clients" in path.read_bytes()] == []


@on_posix
def test_only_its_owner_can_read_a_runs_text():
    run = tiny.finetune("run", tiny.DIALOGUES, prompt=True)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in run.out.glob("*.json*")}
    assert modes == dict.fromkeys(["held-out.json", "history.jsonl", "run.json"], 0o600)


def test_a_containers_limit_decides_whether_a_model_is_widened(monkeypatch):
    folder = families.folder("llama", dtype=torch.bfloat16, vocab_size=200_000)
    assert gpt2nb.load(folder).module.config.dtype == "float32"
    monkeypatch.setenv("MEM_LIMIT", str(40 * 2**20))
    assert gpt2nb.load(folder).module.config.dtype == "bfloat16"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("room", [8, 50])
def test_a_limit_on_the_address_space_is_our_error_and_no_damaged_file(room):
    import resource

    folder = tiny.model(vocab_size=600_000).save("model")  # of 73 MiB
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with pytest.raises(gpt2nb.OutOfMemory, match="ulimit -v"):
        try:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room * 2**20, limits[1]))
            gpt2nb.load(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)


def test_tensors_that_the_config_does_not_name_are_reported():
    folder = shutil.copytree(tiny.model().save("plain"), Path("model"))
    weights = load_file(folder / "model.safetensors")
    extra = {"transformer.h.0.attn.c_attn.gate": torch.ones(3), "transformer.h.0.attn.masked_bias": torch.ones(())}
    save_file(weights | extra, folder / "model.safetensors")
    with pytest.warns(gpt2nb.Notice, match=r"c_attn.gate, for which its config.json has no place"):
        gpt2nb.load(folder)

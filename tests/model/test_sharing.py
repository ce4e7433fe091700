"""What `save` writes for others: the card, the defaults and the chat template; and the manual's recipes."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import families
import pytest
import tiny
import torch

import gpt2nb


def test_the_card_tells_of_the_run(hub, tmp_path):
    from huggingface_hub import ModelCard

    hub.commit("owl/model", tiny.model().save("base"))
    data = tmp_path / "poems.txt"
    data.write_text(tiny.TEXT[0], "utf-8")
    run = tiny.finetune(tmp_path / "run", data, "owl/model", prompt="the heron")
    card = ModelCard.load(run.model.save(tmp_path / "tuned") / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == ("owl/model", "text-generation")
    rows = "steps | 6", "precision | fp32", "lr | 0.003", f"validation loss at step 6 | {run.validation_losses[6]:.3f}"
    assert [each for each in rows if f"| {each} |" not in card.text] == []
    assert (gpt2nb.load("tuned").save("copy") / "README.md").read_bytes() == Path("tuned/README.md").read_bytes()


def contents(folder):
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("start", ["hub", "folder", "run"])
@pytest.mark.parametrize("chats", [False, True], ids=["text", "dialogues"])
def test_no_byte_of_what_is_saved_holds_a_file_name_a_path_or_training_text(hub, tmp_path, start, chats):
    private = tmp_path / "Quillon"
    private.mkdir()
    lines = [f"{'Quenby' if index % 2 else 'Quimby'}: Quagga {each}" for index, each in enumerate(tiny.RECORDS)]
    data = private / "Chat with Quist 5550100.txt"
    validation = private / "Quarry.txt"
    for path in (data, validation):
        path.write_text("\n".join(lines), "utf-8")
    read = gpt2nb.read_dialogues if chats else gpt2nb.read
    model = families.folder("llama", name=private / "Quince")
    families.edit_json(model / "config.json", _name_or_path=str(model))
    families.edit_json(model / "tokenizer_config.json", name_or_path=str(model), tokenizer_file=str(model / "x"))
    settings = {"data": read(data), "validation": read(validation), "steps": 1, "context": 64, "prompt": "Quagga"}
    if start == "hub":
        hub.commit("owl/model", model)
        model = "owl/model"
    if start == "run":
        model = tiny.finetune(start=model, **settings).out  # which is named after the data
    run = tiny.finetune(private / "Quorum", start=model, lora=2, **settings)
    saved = [run.model.save(private / "whole"), run.save_adapter(private / "adapter")]
    saved += [gpt2nb.load(each).save(f"{each}-again") for each in saved]
    secret = re.compile(rf"Qu(illon|enby|imby|agga|ist|arry|ince|orum)|5550100|waits for|{tmp_path.name}".encode())
    for folder in saved:
        assert {name: found[0] for name, each in contents(folder).items() if (found := secret.search(each))} == {}


def test_the_card_of_an_earlier_release_does_not_pass_on_its_names():
    model = tiny.finetune().model
    table = model.provenance.training.replace("| steps", "| started from | Quince |\n| data | Quist |\n| steps")
    model.provenance = replace(model.provenance, training=table)
    card = (model.save("again") / "README.md").read_text("utf-8")
    assert "| steps | 6 |" in card and "Qu" not in card


def test_a_folder_that_is_saved_over_keeps_nothing_of_the_earlier_model(hub):
    hub.commit("owl/model", tiny.model(1).save("published"))
    first = tiny.finetune(data=tiny.DIALOGUES, context=64, lora=2, steps=1)
    second = tiny.finetune(start="owl/model", lora=2, steps=1)
    for save_first, save_second in [(first.save_adapter, second.save_adapter), (first.model.save, second.model.save)]:
        (save_first("over") / "notes.txt").write_text("Mine", "utf-8")
        assert contents(save_second("over")) == contents(save_second("fresh")) | {"notes.txt": b"Mine"}
        assert not Path("over/base").exists()
        shutil.rmtree("over")
        shutil.rmtree("fresh")


@pytest.mark.parametrize("writer", ["transformers", "transformers in shards", "torch", "peft"])
def test_save_replaces_only_what_it_wrote(writer):
    """Each of these programs saves over a folder of ours, and keeps our marks in it."""
    run = tiny.finetune(lora=2, steps=1)
    save = run.save_adapter if writer == "peft" else run.model.save
    folder = save("folder")
    if writer == "peft":
        pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained(folder).save_pretrained(folder)
    elif writer == "torch":
        torch.save(tiny.module(1).state_dict(), folder / "pytorch_model.bin")
    else:
        families.theirs(folder).save_pretrained(folder, max_shard_size="50KB" if "shards" in writer else "1GB")
    before = contents(folder)
    with pytest.raises(gpt2nb.Error, match="that gpt2nb saved, so it is left alone"):
        save(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("release", ["format-1", "release-26818c0", "release-837d4e4"])
def test_what_an_earlier_release_saved_counts_as_ours(release):
    folder = shutil.copytree(tiny.ROOT / "tests/stored" / release / "start", "folder")
    assert torch.equal(tiny.flat(gpt2nb.load(tiny.model(1).save(folder))), tiny.flat(tiny.model(1)))


def test_the_card_of_an_adapter_opens_it_with_peft_wherever_it_has_moved():
    pytest.importorskip("peft")
    run = tiny.finetune(lora=2, lr=0.01)
    names = {"name": "moved"}
    card = Path(shutil.move(run.save_adapter("adapter"), "moved"), "README.md").read_text("utf-8")
    exec(re.findall(r"(?s)```python\n(.*?)```", card)[-1], names)
    ids = torch.arange(20)[None]
    torch.testing.assert_close(names["model"](ids).logits, run.model.module(ids).logits, atol=1e-4, rtol=0)


def test_only_our_own_card_is_replaced():
    path = tiny.model().save("folder") / "README.md"
    tiny.finetune().model.save("folder")
    card = path.read_text("utf-8")
    assert "## Training" in card
    for text in ("My notes", card + "More", card.replace("Use", "Usage")):
        path.write_text(text, "utf-8")
        with pytest.warns(gpt2nb.Notice, match="left alone"):
            tiny.model().save("folder")
        assert path.read_text("utf-8") == text


@pytest.mark.parametrize(
    ("template", "speakers"),
    [(None, None), (None, ("A: ", 'B {{"\\: ')), (families.TEMPLATE, None), (families.TEMPLATE, ("A: ", "B: "))],
    ids=["plain", "speakers", "own template", "speakers over own template"],
)
def test_transformers_pipeline_answers_as_chat_does(template, speakers):
    from transformers import pipeline

    start = families.folder("llama", template, max_position_embeddings=256) if template else tiny.model(n_positions=256)
    options = {"context": 128, "steps": 15, "lr": 0.01, "speakers": speakers, "validation": 0}
    model = tiny.finetune(data=tiny.DIALOGUES, start=start, **options).model
    theirs = pipeline("text-generation", str(model.save("bot")))
    loaded = gpt2nb.load("bot")
    defaults = theirs.model.generation_config
    assert (defaults.do_sample, defaults.temperature, defaults.top_k) == (True, 0.8, 50)
    messages = [{"role": "system", "content": "Be kind"}]
    for message in ("a fox?", "and owl?"):
        messages.append({"role": "user", "content": message})
        reply = theirs(messages, do_sample=False, max_new_tokens=20)[0]["generated_text"][-1]["content"].strip()
        for each in (model, loaded):
            assert each.chat(message, persona="Be kind", temperature=0, max_new_tokens=20) == reply != ""
        messages.append({"role": "assistant", "content": reply})


@pytest.mark.parametrize("data", [tiny.TEXT, tiny.DIALOGUES], ids=["text", "dialogues"])
def test_the_cards_examples_run(data, capsys):
    folder = tiny.finetune(data=data, start=tiny.model(n_layer=1, n_positions=128), steps=1).model.save("tuned")
    for code in re.findall(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text("utf-8")):
        exec(code, {"name": "tuned"})
    printed = capsys.readouterr().out
    assert "generated_text" in printed and ("'role': 'assistant'" in printed) == (data is tiny.DIALOGUES)


@pytest.mark.slow
def test_the_manuals_upload_recipe(hub):
    manual = (tiny.ROOT / "docs/models.md").read_text("utf-8")
    program, *arguments = shlex.split(re.search(r"(?m)^hf upload .*", manual)[0])
    tiny.model().save("my-model")
    assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
    environment = os.environ | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run([Path(sys.executable).with_name(program), *arguments], env=environment, check=True)
    assert torch.equal(tiny.flat(gpt2nb.load(arguments[1])), tiny.flat(tiny.model()))

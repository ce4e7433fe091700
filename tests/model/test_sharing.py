"""What `save` writes for others: the card, the defaults and the chat template; and the manual's recipes."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import families
import pytest
import tiny
import torch

import gpt2nb


def test_the_card_tells_of_the_run_and_of_no_path_or_text(hub, tmp_path):
    from huggingface_hub import ModelCard

    hub.commit("owl/model", tiny.model().save("base"))
    (data := tmp_path / "poems.txt").write_text(tiny.TEXT[0], "utf-8")
    run = tiny.finetune(tmp_path / "run", data, "owl/model", prompt="the heron")
    card = ModelCard.load(run.model.save(tmp_path / "tuned") / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == ("owl/model", "text-generation")
    rows = "data | poems", "lr | 0.003", f"validation loss at step 6 | {run.validation_losses[6]:.3f}"
    assert [each for each in rows if f"| {each} |" not in card.text] == []
    assert not any(word in card.content for word in (tmp_path.name, "heron", "waits for"))
    assert (gpt2nb.load("tuned").save("copy") / "README.md").read_bytes() == Path("tuned/README.md").read_bytes()
    local = tiny.finetune("local", data, tmp_path / "base").model.save("from-local") / "README.md"
    assert tmp_path.name not in local.read_text("utf-8")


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
    theirs, loaded = pipeline("text-generation", str(model.save("bot"))), gpt2nb.load("bot")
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


def test_the_manuals_upload_recipe(hub):
    manual = (tiny.ROOT / "docs/models.md").read_text("utf-8")
    program, *arguments = shlex.split(re.search(r"(?m)^hf upload .*", manual)[0])
    tiny.model().save("my-model")
    assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
    environment = os.environ | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run([Path(sys.executable).with_name(program), *arguments], env=environment, check=True)
    assert torch.equal(tiny.flat(gpt2nb.load(arguments[1])), tiny.flat(tiny.model()))

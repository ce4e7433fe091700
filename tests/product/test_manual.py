import dataclasses
import json
import re
import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import tiny

import gpt2nb
from gpt2nb.settings import Settings

README = tiny.ROOT / "README.md"
GUIDE = tiny.ROOT / "docs/guide.md"
PAGES = [README, *sorted((tiny.ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))


def sample_files(page):
    """A block that follows a file's name and a colon is that file."""
    return re.findall(r"(?s)`(\w+\.\w+)`:\n\n```\w+\n(.*?)```", page.read_text("utf-8"))


def qwen3_8b():
    """Return a folder whose config has that model's published sizes."""
    config = {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960, "torch_dtype": "bfloat16"}
    config |= {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    Path("8B").mkdir(exist_ok=True)
    Path("8B/config.json").write_text(json.dumps(config), "utf-8")
    return "8B"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch):
    """The README's runs on its real model, for one step. In the others a tiny model stands in for training."""
    finetune, plan = gpt2nb.finetune, gpt2nb.plan

    def brief(model, *args, minutes=None, **settings):
        if page == README:
            return finetune(model, *args, steps=1, batch_size=1, prompt=False, **settings)
        if page == GUIDE:
            return finetune(tiny.model(n_positions=128), *args, workers=0, **{"steps": 2, **settings})
        start = model if isinstance(model, gpt2nb.Run) else tiny.model()
        return finetune(start, *args, workers=0, **settings)

    def plan_offline(model, *args, **settings):
        return plan(qwen3_8b() if model == "Qwen/Qwen3-8B" else model, *args, **settings)

    monkeypatch.setattr(gpt2nb, "finetune", brief)
    monkeypatch.setattr(gpt2nb, "plan", plan_offline)
    if page == GUIDE:
        monkeypatch.setattr(gpt2nb, "train", partial(gpt2nb.train, workers=0))
    Path("poems.txt").write_text("\n".join(tiny.RECORDS), "utf-8")
    for name, content in sample_files(page):
        Path(name).write_text(content, "utf-8")
    names = {"__name__": "__main__"}
    for example in examples(page):  # the guide's are cells of one notebook, and each of the others stands alone
        exec(example, names if page == GUIDE else dict(names))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_public_name_and_setting_is_documented():
    text = (tiny.ROOT / "docs/api.md").read_text("utf-8")
    names = [*gpt2nb.__all__, *gpt2nb.widgets.__all__, *(field.name for field in dataclasses.fields(Settings))]
    assert [name for name in names if not re.search(rf"`(gpt2nb\.)?{name}\b", text)] == []
    assert all(getattr(gpt2nb, name) for name in gpt2nb.__all__)


def test_one_step_sets_the_address():
    shutil.copytree(tiny.ROOT / "notebooks", "notebooks")
    shutil.copy(tiny.ROOT / "README.md", ".")
    address = runpy.run_path(str(tiny.ROOT / "docs/refresh.py"))["address"]
    for name in ("FIRST", "SECOND"):
        address(f"https://github.com/OWNER/{name}.git", Path())
    for path in [Path("README.md"), *Path("notebooks").glob("*.ipynb")]:
        assert "OWNER/SECOND" in path.read_text("utf-8") and "FIRST" not in path.read_text("utf-8")

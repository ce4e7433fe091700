import dataclasses
import re
import runpy
import shutil
from pathlib import Path

import pytest
import tiny

import gpt2nb
from gpt2nb.settings import Settings

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch):
    """The README's runs on its real model, for one step. In the others a tiny model stands in for training."""
    finetune = gpt2nb.finetune

    def brief(model, *args, minutes=None, **settings):
        if minutes:
            return finetune(model, *args, steps=1, batch_size=1, prompt=False, **settings)
        start = model if isinstance(model, gpt2nb.Run) else tiny.model()
        return finetune(start, *args, workers=0, **settings)

    monkeypatch.setattr(gpt2nb, "finetune", brief)
    Path("poems.txt").write_text("\n".join(tiny.RECORDS), "utf-8")
    for example in examples(page):
        exec(example, {"__name__": "__main__"})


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

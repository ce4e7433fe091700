"""Refresh what the project keeps of its own output. It needs the `test` extra and Chromium.

python docs/refresh.py notebooks [01 ...]  run the notebooks in JupyterLab, and store their outputs
python docs/refresh.py pictures            retake the README's pictures
python docs/refresh.py address URL         set the GitHub address: the notebooks' SOURCE, and the README's badges
"""

import base64
import io
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from live_browser import jupyterlab  # noqa: E402

from gpt2nb.widgets.pieces import RELOAD_HINT  # noqa: E402

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def small(png: bytes) -> bytes:
    """Shrink a picture by giving it a palette."""
    picture = Image.open(io.BytesIO(png)).convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE)
    buffer = io.BytesIO()
    picture.save(buffer, "png", optimize=True)
    return buffer.getvalue()


def photograph(output) -> bytes:
    """Take a picture of a widget. A playground or a chat is first given something to show."""
    write = output.get_by_role("button", name="Write")
    if write.count():
        output.locator("textarea").fill("When a")
        seed = output.get_by_label("seed")
        seed.fill("1")
        seed.press("Enter")
        write.click()
        output.get_by_text("copied from the training data").nth(1).wait_for()
    box = output.get_by_label("Message")
    if box.count():
        for turn, message in enumerate(["He perdido mi maleta.", "En el de Toledo, el lunes."]):
            box.fill(message)
            box.press("Enter")
            output.locator("[style*='align-self']").nth(2 * turn + 1).filter(has_not_text="…").wait_for()
    output.page.wait_for_timeout(1000)
    return small(output.locator(".jupyter-widgets").first.screenshot())


def notebooks(*chosen: str) -> None:
    """Run the notebooks and store their outputs. GitHub shows no live widgets, so each is stored as a picture."""
    for path in (each for each in NOTEBOOKS if each.name.startswith(chosen or "")):
        with tempfile.TemporaryDirectory() as name, jupyterlab(Path(name)) as lab:
            began = time.monotonic()
            stored = nbformat.read(path, 4)
            ran = lab.run_all(path.name)
            minutes = (time.monotonic() - began) / 60
            for index, (cell, result) in enumerate(zip(stored.cells, ran.cells)):
                if cell.cell_type == "code":
                    cell.execution_count = result.execution_count
                    cell.outputs = [each for each in result.outputs if RELOAD_HINT not in str(each)]
                for output in cell.get("outputs", ()):
                    if WIDGET in output.get("data", ()):
                        output.data = {
                            "image/png": base64.b64encode(photograph(lab.output(index))).decode(),
                            "text/plain": output.data["text/plain"],
                        }
                    elif output.output_type == "stream":  # a warning starts with the path of the cell's temporary file
                        output.text = re.sub(r"(?m)^\S+\.py:\d+: ", "", output.text).replace(name + "/", "")
                        output.text = re.sub(r"(?m) +$", "", output.text)  # what is left of a progress bar
                if cell.cell_type == "code":
                    cell.outputs = [each for each in cell.outputs if each.get("text") != ""]
        nbformat.write(stored, path)
        print(f"refreshed {path.name}, which ran for {minutes:.1f} minutes", flush=True)


def pictures() -> None:
    """Retake the pictures of the planner and the dashboard."""
    planner = "import gpt2nb\ngpt2nb.widgets.planner('gpt2-medium', machine='colab-t4', batch_size=4)"
    call = "corpus = gpt2nb.python_manual()\n"
    call += "run = gpt2nb.finetune('distilgpt2', corpus, steps=60, batch_size=4, context=64, prompt='When a')"
    with tempfile.TemporaryDirectory() as name, jupyterlab(Path(name)) as lab:
        lab.open("pictures.ipynb", planner, call)
        output = lab.run(0)
        output.get_by_text("Fits").wait_for()
        (ROOT / "docs/planner.png").write_bytes(photograph(output))
        output = lab.run(1)
        output.get_by_text(re.compile(r"^step 5\d")).wait_for(timeout=0)
        (ROOT / "docs/dashboard.png").write_bytes(photograph(output))


def address(url: str, root: Path = ROOT) -> None:
    """Write the repository's address into the notebooks' SOURCE and the README's badges."""
    found = re.fullmatch(r"https://github\.com/([\w.-]+/[\w.-]+?)(\.git)?/?", url)
    if not found:
        sys.exit("Give the repository's address, as in https://github.com/OWNER/REPOSITORY")
    for path in (root / "notebooks").glob("*.ipynb"):
        notebook = nbformat.read(path, 4)
        setup = notebook.cells[1]
        setup.source = re.sub('SOURCE = ".*?"', f'SOURCE = "git+https://github.com/{found[1]}"', setup.source, count=1)
        nbformat.write(notebook, path)
    first = f"notebooks/{NOTEBOOKS[0].name}"
    colab = "https://colab.research.google.com"
    badges = (
        f"[![Open in Colab]({colab}/assets/colab-badge.svg)]({colab}/github/{found[1]}/blob/main/{first})\n"
        f"[![Binder](https://mybinder.org/badge_logo.svg)](https://mybinder.org/v2/gh/{found[1]}/main?labpath={first})\n"
    )
    readme = (root / "README.md").read_text("utf-8")
    (root / "README.md").write_text(re.sub(r"\A(# gpt2nb\n\n)(\[!.*\n)*\n?", rf"\1{badges}\n", readme), "utf-8")


if __name__ == "__main__":
    commands = {each.__name__: each for each in (notebooks, pictures, address)}
    if not sys.argv[1:] or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])

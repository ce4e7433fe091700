"""The shipped notebooks under nbval, shortened, offline after the prefetch, and with each cell run twice.

Their solutions follow as last cells, and then their checks from tests/notebooks. Each kernel sees one TPU chip, which
must still be free at the end.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest
import tiny

import gpt2nb
from gpt2nb.model.hub import fetch

NOTEBOOKS = sorted((tiny.ROOT / "notebooks").glob("*.ipynb"))
CHECKS = tiny.ROOT / "tests" / "notebooks"
TPU_RUNTIMES = {"torch_xla": ("xla", "xla"), "torch_tpu": ("torchtpu", "tpu")}  # the setting, and the device's type
ON_TPU = ("01", "03")
FIRST_CELL = f"""
import sys
sys.path.append({str(tiny.ROOT / "tests")!r})
import one_chip
one_chip.count()
import gpt2nb, quick
gpt2nb.finetune = quick.finetune
displayed = []
get_ipython().display_pub.register_hook(lambda message: displayed.append(message) or message)
"""
EXPORT = "\n".join(
    f"{13 + index // 6}/01/2024, 09:{index:02} - {('Анна', 'Лев')[index % 2]}: {words} номер {index}"
    for index, words in enumerate(["где же наш кот", "он спит на тёплой печке"] * 9)
)
OWN_FILES = [  # model-written: for the notebooks that take text, and for the one that takes dialogues
    {
        "note.txt": ("", "The owl waits for the rain to end."),
        "猫.txt": ("", "".join(f"猫は{day}日の朝、窓の外の雨を見ていた。" for day in range(30))),
        "export.txt": ("Лев", EXPORT),
    },
    {
        "short.txt": ("", "Ann: Tea?\nBot: Yes.\nAnn: Milk?\nBot: No milk for me today, thanks."),
        "export.txt": ("Лев", EXPORT),
    },
]
FEW_STEPS_IN_THE_KERNEL = """
import gpt2nb
whole = gpt2nb.finetune
gpt2nb.finetune = lambda *given, **settings: whole(*given, **settings | {"minutes": None, "steps": 4, "workers": 0})
"""
LAST_CELL = "assert one_chip.is_free()"
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_of(path):
    """Return the sources of a notebook's code cells, and those of its solutions."""
    cells = nbformat.read(path, 4).cells
    solutions = [code for cell in cells for code in re.findall(r"(?s)<details>.*?```python\n(.*?)```", cell.source)]
    return [cell.source for cell in cells if cell.cell_type == "code"], solutions


def run_under_nbval(path, sources, device=None):
    notebook = nbformat.read(path, 4)
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(notebook, path.name)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if device:
        environment["GPT2NB_DEVICE"] = device
    command = [sys.executable, "-m", "pytest", "-x", "--nbval-lax", "--nbval-current-env", path.name]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-5000:]
    assert f"{len(sources)} passed" in done.stdout


@pytest.mark.notebook
@pytest.mark.parametrize(
    "path",
    [pytest.param(each, id=each.stem, marks=[pytest.mark.on_tpu] * each.name.startswith(ON_TPU)) for each in NOTEBOOKS],
)
def test_it_runs_with_its_solutions(path, request):
    fetch("HuggingFaceTB/SmolLM2-135M-Instruct" if path.name.startswith(("08", "09")) else "distilgpt2")
    tpu = next((each for each in TPU_RUNTIMES if find_spec(each)), None) if path.name.startswith(ON_TPU) else None
    if path.name.startswith("01"):
        request.getfixturevalue("optimised_xla")
    times = 1 if tpu else 2  # running a cell again is tested on the CPU, where it is quicker
    lesson, solutions = code_of(path)
    assert 2 <= len(solutions) <= 3
    checks = [each.read_text("utf-8") for each in CHECKS.glob(f"{path.name[:2]}.py")]
    sources = [FIRST_CELL, *(source for source in lesson for _ in range(times)), *solutions, *checks, LAST_CELL]
    device, device_type = TPU_RUNTIMES[tpu] if tpu else (None, None)
    run_under_nbval(path, sources, device)
    if tpu:
        assert {gpt2nb.open_run(out).history[0]["text"] for out in Path("runs").iterdir()} == {device_type}


@pytest.mark.notebook
@pytest.mark.parametrize("number", ["01", "04", "05", "07"])
def test_it_runs_on_a_students_own_files(number):
    """One after another in one folder, as a student would try them. A tiny model stands in for distilgpt2."""
    (path,) = (each for each in NOTEBOOKS if each.name.startswith(number))
    tiny.model(n_positions=256).save("tiny")
    lesson, solutions = code_of(path)
    sources = [FEW_STEPS_IN_THE_KERNEL]
    for name, (speaker, content) in OWN_FILES[number == "04"].items():
        Path(name).write_text(content, "utf-8")
        for source in (*lesson, *solutions):
            source = re.sub(r'(?m)^(MY_\w+ = )""', rf'\1"{name}"', source)
            source = source.replace('SPEAKER = ""', f'SPEAKER = "{speaker}"')
            sources.append(re.sub(r'"(distilgpt2|microsoft/DialoGPT-small)"', '"tiny"', source))
        sources.append(f"assert {'dialogues' if number == '04' else 'corpus'}.copied({content[-22:]!r}, 2).spans")
    run_under_nbval(path, sources)


@each_notebook
def test_its_cells_hold_only_the_lesson(path):
    lesson = [cell.source for cell in nbformat.read(path, 4).cells[2:]]
    assert [source for source in lesson if re.search(r"(?m)^\s*assert ", source)] == []


@each_notebook
def test_it_is_stored_small_with_outputs_and_no_local_paths(path):
    notebook, text = nbformat.read(path, 4), path.read_text("utf-8")
    assert "**Goal:**" in notebook.cells[0].source and "**Time:**" in notebook.cells[0].source
    assert notebook.cells[1].source == nbformat.read(NOTEBOOKS[0], 4).cells[1].source
    assert '"image/png"' in text and len(text) < 250_000
    assert not re.search(r"/(tmp|home|root|Users)/|widget-view|\"output_type\": \"error\"", text)


@pytest.mark.parametrize("uploaded", [False, True])
def test_the_first_cell_installs_only_what_is_missing(uploaded, monkeypatch):
    cell, commands = nbformat.read(NOTEBOOKS[0], 4).cells[1].source, []
    cell = re.sub('SOURCE = ".*"', 'SOURCE = ""', cell)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(cell, {})
    assert commands == []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "gpt2nb")
    if not uploaded:
        with pytest.raises(RuntimeError, match="Upload its wheel"):
            exec(cell, {})
        return
    Path("gpt2nb-0.1.0-py3-none-any.whl").touch()
    exec(cell, {})
    assert commands[0][-2] == "gpt2nb-0.1.0-py3-none-any.whl" and commands[0][-1].startswith("torch==2.")

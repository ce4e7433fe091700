"""The shipped notebooks under nbval, shortened, offline after the prefetch, and with each cell run twice.

Their solutions follow as last cells, and then their checks from tests/notebooks. Each kernel sees one TPU chip, which
must still be free at the end.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import families
import nbformat
import pytest
import tiny
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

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
TICKETS = "message,desk\n" + "".join(
    f"Room {n % 10} is {state}.,{desk}\n"
    for n in range(30)
    for state, desk in (("cold", "repairs"), ("dear", "billing"))
)
# Model-written files, each with its SPEAKER and with what must hold after the notebook.
TEXTS = {
    "note.txt": (
        "",
        "==========\nThe owl waits for the rain to end.",
        "len(run.prompt.split()) == 4 and f' {run.prompt} ' in ' The owl waits for the rain to end. '",
    ),
    "猫.txt": ("", "".join(f"猫は{day}日の朝、窓の外の雨を見ていた。" for day in range(30)), "run.prompt"),
    "export.txt": ("Анна", EXPORT, "list(corpus) == [f'где же наш кот номер {n}' for n in range(0, 18, 2)]"),
}
CHATS = {
    "short.txt": (
        "",
        "Ann: Tea?\nBot: Yes.\nAnn: Milk?\nBot: No milk today.",
        "dialogues[0].turns[3] == 'No milk today.'",
    ),
    "export.txt": ("Лев", EXPORT, "sum(len(each.replies) for each in dialogues) == 9"),
}
NO_OVERLAP = "len(test) == 12 and not {each.turns for each in test} & {each.turns for each in training}"
OWN_FILES = {
    "01": TEXTS,
    "04": CHATS,
    "05": TEXTS,
    "07": TEXTS,
    "08": {"tickets.csv": ("", TICKETS, f"{NO_OVERLAP} and not first_result.seen and second is first")},
}
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITH_A_TINY_MODEL = ("08", "10")  # notebook 9 runs the real one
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


def with_tiny_models(sources):
    """Save tiny models, and return the sources with those in the place of the published ones."""
    tiny.model(n_positions=256).save("tiny")
    if any(INSTRUCT in source for source in sources):
        families.folder("llama", families.TEMPLATE, "tiny-instruct", max_position_embeddings=1024, num_hidden_layers=1)
    sources = [re.sub(r'"(distilgpt2|microsoft/DialoGPT-small)"', '"tiny"', source) for source in sources]
    return [re.sub(rf"{INSTRUCT}|Qwen/Qwen3-4B", "tiny-instruct", source) for source in sources]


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
    tpu = next((each for each in TPU_RUNTIMES if find_spec(each)), None) if path.name.startswith(ON_TPU) else None
    if path.name.startswith("01"):
        request.getfixturevalue("optimised_xla")
    times = 1 if tpu else 2  # running a cell again is tested on the CPU, where it is quicker
    lesson, solutions = code_of(path)
    assert 2 <= len(solutions) <= 3
    checks = [each.read_text("utf-8") for each in CHECKS.glob(f"{path.name[:2]}.py")]
    sources = [FIRST_CELL, *(source for source in lesson for _ in range(times)), *solutions, *checks, LAST_CELL]
    if path.name.startswith(WITH_A_TINY_MODEL):
        sources = with_tiny_models(sources)
    else:
        fetch(INSTRUCT if path.name.startswith("09") else "distilgpt2")
    device, device_type = TPU_RUNTIMES[tpu] if tpu else (None, None)
    run_under_nbval(path, sources, device)
    if tpu:
        assert {gpt2nb.open_run(out).history[0]["text"] for out in Path("runs").iterdir()} == {device_type}


@pytest.mark.notebook
@pytest.mark.parametrize("number", OWN_FILES)
def test_it_runs_on_a_students_own_files(number):
    """One after another in one folder, as a student would try them. Tiny models stand in for the real ones."""
    (path,) = (each for each in NOTEBOOKS if each.name.startswith(number))
    lesson, solutions = code_of(path)
    sources = [FEW_STEPS_IN_THE_KERNEL]
    for name, (speaker, content, check) in OWN_FILES[number].items():
        Path(name).write_text(content, "utf-8")
        for source in (*lesson, *solutions):
            source = re.sub(r'(?m)^(MY_\w+ = )""', rf'\1"{name}"', source)
            sources.append(source.replace('SPEAKER = ""', f'SPEAKER = "{speaker}"'))
        sources.append(f"assert {check}")
    run_under_nbval(path, with_tiny_models(sources))


def test_mending_lists_each_row_that_it_changes_and_matches_whole_words(capsys):
    lesson, _ = code_of(NOTEBOOKS[7])
    table = [["Where is the Bus?", "billing"], ["A bill for my business", "billing"], ["The taxi", "travel"]]
    names = {"gpt2nb": gpt2nb, "first_result": SimpleNamespace(misses=[])}
    names["training"] = names["test"] = gpt2nb.read_dialogues(table)
    for marker in ("MY_TABLE = ", "def read_table", "def likeness", "CORRECTIONS = "):
        exec(next(source for source in lesson if marker in source), names)
    assert capsys.readouterr().out == 2 * "billing -> travel: Where is the Bus?\nIn dialogues, 1 of 3 rows changed.\n"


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


@pytest.mark.parametrize(
    ("missing", "source", "files", "installed"),
    [
        (False, "", ["gpt2nb-0.1.0.whl"], []),
        (True, "", [], None),
        (True, "", ["gpt2nb-0.1.0.whl", "gpt2nb-0.2.0.whl"], ["gpt2nb-0.2.0.whl"]),
        (True, "", ["kaggle/input/data sets/ours/gpt2nb-0.1.0.whl"], ["kaggle/input/data sets/ours/gpt2nb-0.1.0.whl"]),
        (True, "a folder", ["gpt2nb-0.1.0.whl"], ["a folder"]),
    ],
    ids=["installed", "no wheel", "colab", "kaggle", "source"],
)
def test_the_first_cell_installs_only_what_is_missing(missing, source, files, installed, monkeypatch):
    cell = nbformat.read(NOTEBOOKS[0], 4).cells[1].source
    assert len(cell.splitlines()) < 10
    cell = re.sub('SOURCE = ".*"', f'SOURCE = "{source}"', cell).replace('"/kaggle', '"kaggle')
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    commands, names = [], {}

    def run_line_magic(magic, line):
        commands.append([magic, *shlex.split(DollarFormatter().format(line, **names))])

    names["get_ipython"] = lambda: SimpleNamespace(run_line_magic=run_line_magic)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: not missing)
    with pytest.raises(AssertionError, match="Upload its wheel") if installed is None else nullcontext():
        exec(TransformerManager().transform_cell(cell), names)
    assert commands == [["pip", "install", "-q", each] for each in installed or ()]


def test_the_wheel_has_every_notebook():
    assert re.findall(r'= "gpt2nb/notebooks/(.*)"', (tiny.ROOT / "pyproject.toml").read_text("utf-8")) == [
        path.name for path in NOTEBOOKS
    ]

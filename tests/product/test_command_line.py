import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import gpt2nb
from gpt2nb.cli import main

QUICKLY = "--model=model --out=run --steps=1 --workers=0 --device=cpu --batch-size=4 --context=32 --lr=3e-3"


@pytest.mark.slow
def test_finetune_then_generate_in_any_locale():
    tiny.model().save("model")
    Path("text.txt").write_text("\n".join(f"{each} 🦉" for each in tiny.RECORDS), "utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "gpt2nb", "finetune", "text.txt", "--model=model", "--separator=\\n", "--steps=60"]
    done = subprocess.run([*command, "--lr=1e-2", "--out=run"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"100%" in done.stderr and b"60 steps" in done.stdout and b"A sample" in done.stdout
    assert "🦉" in "".join(gpt2nb.load("run").generate("the owl sees fox", samples=8, seed=0))


@pytest.mark.parametrize(
    ("text", "flags", "options"),
    [
        ("long,short\n" + "the heron waits for the newt,the fox é\n" * 30, ["--column=short"], {"column": "short"}),
        ("the owl sees ø\n" * 30, ["--encoding=cp850"], {"encoding": "cp850"}),
        ("the owl|" * 30, ["--separator=|"], {"separator": "|"}),
        ("Ida: the owl sees fox\nOmar: no\n" * 30, ["--speaker=Ida"], {"speaker": "Ida"}),
    ],
    ids=["column", "encoding", "separator", "speaker"],
)
def test_reading_options_reach_the_validation_file(text, flags, options):
    name = "data.csv" if "column" in options else "data.txt"
    Path(name).write_text(text, options.get("encoding", "utf-8"))
    tiny.model().save("model")
    assert main(["finetune", name, f"--validation={name}", *flags, *QUICKLY.split()]) == 0
    data = gpt2nb.read(name, **options)
    wanted = tiny.finetune(data=data, validation=data, steps=1)
    assert gpt2nb.open_run("run").validation_losses[0] == wanted.validation_losses[0]


def test_a_system_prompt_reaches_the_dialogues_and_the_validation_file():
    Path("talk.json").write_text(json.dumps(tiny.DIALOGUES), "utf-8")
    tiny.model().save("model")
    assert main(["finetune", "talk.json", "--validation=talk.json", "--system=Be kind", *QUICKLY.split()]) == 0
    data = gpt2nb.read_dialogues("talk.json", system="Be kind")
    run, wanted = gpt2nb.open_run("run"), tiny.finetune(data=data, validation=data, steps=1)
    assert (run.losses, run.validation_losses) == (wanted.losses, wanted.validation_losses)
    assert run.losses != tiny.finetune(data=tiny.DIALOGUES, validation=tiny.DIALOGUES, steps=1).losses


def test_generate_prints_what_the_model_writes(capsys):
    folder = str(tiny.model().save("model"))
    assert main(["generate", "the", "--model", folder, "--seed=1", "--max-new-tokens=9"]) == 0
    assert capsys.readouterr().out == f"the{tiny.model().generate('the', seed=1, max_new_tokens=9)}\n"


@pytest.mark.slow
def test_the_demo(capsys):
    assert main(["demo", "--steps=2", "--validation=0.005"]) == 0
    before, after = (
        float(line.split()[-1][:-1]) for line in capsys.readouterr().out.splitlines() if "validation loss" in line
    )
    assert after < before


def test_plan_and_doctor(capsys):
    assert main(["plan", "gpt2-xl", "--machine=colab-t4"]) == 1
    assert "optimizer='adafactor'" in capsys.readouterr().out
    assert main(["plan", "gpt2-xl", "--machine=colab-t4", "--lora=8", "--memory=10GiB"]) == 0
    main(["doctor"])
    assert gpt2nb.detect().reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"), [(["finetune", "gone.txt"], "gone.txt"), (["plan", "gpt2", "--batch-size=x"], "whole number")]
)
def test_errors_are_one_message(words, message, capsys):
    assert main(words) == 1
    assert message in capsys.readouterr().err


def test_lab_copies_the_notebooks_and_overwrites_none():
    Path("class").mkdir()
    Path("class/01-quickstart.ipynb").write_text("my work", "utf-8")
    assert main(["lab", "class", "--copy-only"]) == 0
    assert len(os.listdir("class")) == 10 and Path("class/01-quickstart.ipynb").read_text("utf-8") == "my work"

"""SIGKILL a run's whole process tree at seeded random moments, saves included, and start it again each time.

Every restart must go on from the newest checkpoint, and the final weights must equal an undisturbed run's.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import gpt2nb
from gpt2nb.model.config import Config
from gpt2nb.model.gpt2 import GPT2
from gpt2nb.model.hub import fetch
from gpt2nb.tokenizer import Tokenizer

STEPS_A_KILL = 8  # more than a run takes between two kills, so that it is never finished early
CALL = """
import sys, gpt2nb
from pydoc_data.topics import topics
model, out, steps = sys.argv[1:]
gpt2nb.finetune(model, [topics["lambda"] + topics["while"]], out, steps=int(steps), batch_size=2, context=16, lr=1e-3,
                dropout=0.1, save_every=2, eval_every=7, device="cpu", progress=False,
                on_event=lambda event: print(event.to_json(), flush=True))
"""


def newest_step(out: Path) -> int:
    names = [path.name for path in out.glob("checkpoints/step-??????")]
    return max((int(name.removeprefix("step-")) for name in names), default=0)


def kill_tree(process: subprocess.Popen) -> None:
    family = []
    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(process.pid)
        family = [caller, *caller.children(recursive=True)]
    for each in reversed(family):
        with suppress(psutil.NoSuchProcess):
            each.suspend()  # so that none sees another die and tidies up
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    time.sleep(0.1)


def wait_for_a_moment(process: subprocess.Popen, out: Path, rng: random.Random, in_a_save: bool) -> None:
    """Let a few events pass and, if `in_a_save`, wait until a checkpoint is being written."""
    for _ in range(rng.randint(0, 5)):
        process.stdout.readline()
    while in_a_save and process.poll() is None and not any(out.glob("checkpoints/*.partial/*")):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.03))


def assert_same_result(run: gpt2nb.Run, calm: gpt2nb.Run) -> None:
    assert run.losses == calm.losses
    for ours, theirs in ((run.last, calm.last), (run.model, calm.model)):
        torch.testing.assert_close(ours.module.state_dict(), theirs.module.state_dict(), rtol=0, atol=0)


def soak(folder: Path, kills: int, seed: int = 0) -> dict[str, int]:
    """Kill a run `kills` times: every other time during a save, and every tenth while it starts. Return a tally."""
    rng = random.Random(seed)
    steps = STEPS_A_KILL * kills
    out = folder / "killed"
    tokenizer = Tokenizer.from_folder(fetch("distilgpt2", weights=False))
    model = gpt2nb.LanguageModel(GPT2(Config(2, 32, 2, 32)).randomise(), tokenizer).save(folder / "model")
    command = [sys.executable, "-W", "ignore", "-c", CALL, str(model)]
    subprocess.run([*command, str(folder / "calm"), str(steps)], check=True, stdout=subprocess.DEVNULL)
    tally = {"kills": 0, "during a save": 0, "while starting": 0}
    for index in range(kills):
        expected = newest_step(out)
        while_starting = index % 10 == 9
        with subprocess.Popen([*command, str(out), str(steps)], stdout=subprocess.PIPE) as process:
            if while_starting:
                time.sleep(rng.uniform(0, 3))
            else:
                start = json.loads(process.stdout.readline())
                assert (start["kind"], start["step"]) == ("start", expected), f"{start} after step {expected}"
                wait_for_a_moment(process, out, rng, in_a_save=index % 2 == 1)
            tally["kills"] += process.poll() is None
            kill_tree(process)
        tally["while starting"] += while_starting
        tally["during a save"] += not while_starting and any(out.glob("checkpoints/*.partial"))
        assert newest_step(out) >= expected
    subprocess.run([*command, str(out), str(steps)], check=True, stdout=subprocess.DEVNULL)
    killed = gpt2nb.open_run(out)
    assert len(killed.losses) == steps
    assert_same_result(killed, gpt2nb.open_run(folder / "calm"))
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        print(soak(Path(name), options.kills, options.seed))
    print("Every restart went on from its last checkpoint, and the weights equal an undisturbed run's bit for bit.")

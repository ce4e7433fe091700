"""Whatever happens to a run, the best weights that were ever whole open, and no file of the user's changes."""

import errno
import itertools
import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import gpt2nb

HELD = "abab ab? aabb"
CALL = {"data": ["abababab" * 20], "validation": [HELD], "lr": 0.02, "eval_every": 2, "save_every": 3}
WEIGHTS = ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "checkpoint.json")


class Killed(BaseException):
    pass


def loss_of(model):
    return math.log(model.perplexity(f"<|endoftext|>{HELD}<|endoftext|>"))


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir="."))
        self.names = (self.root.resolve() / f"place-{number}" for number in itertools.count())
        self.out, self.steps, self.started = next(self.names), 8, False
        self.whole = {}  # the validation loss of each step that was saved, and whose weights the user has not deleted
        self.validated = {}  # the same for every step. The best between two saves is stored with no event of its own
        self.deleted_histories = set()  # "own" and "copy": with both gone, the losses are lost
        self.users = {}  # each file of the user's own, by its content

    def call(self, stop_at=None, fault=None, after=0):
        """With a `fault`, the disk fills up or the process dies at the `after`th write, rename or deletion."""
        count, losses, copy = itertools.count(), {}, next(self.names)

        def on_event(event):
            if copy.exists():  # a process that was killed does nothing more
                return
            if event.kind == "validation":
                losses[event.step] = self.validated[event.step] = event.loss
            if event.kind == "save" and event.step in losses and (self.out / "checkpoints" / event.text).exists():
                self.whole[event.step] = losses[event.step]
            if event.kind == "step" and event.step == stop_at:
                raise KeyboardInterrupt

        def faulty(plain):
            def operation(*args, **kwargs):
                if fault and not copy.exists() and next(count) >= after:
                    if fault == "kill":  # the folder as it is now is all that a kill would leave
                        shutil.copytree(self.out, copy, copy_function=shutil.copyfile)
                        raise Killed
                    if plain is fsync:
                        raise OSError(errno.ENOSPC, "No space left on device")
                return plain(*args, **kwargs)

            return operation

        fsync = os.fsync
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, faulty(getattr(os, name)))
            try:
                run = tiny.finetune(self.out, steps=self.steps, on_event=on_event, **CALL)
                assert stop_at or len(run.losses) == self.steps or len(self.deleted_histories) == 2
            except gpt2nb.Error as error:
                assert (fault == "full" and "No space left" in str(error)) or not self.whole, error
        if copy.exists():
            shutil.rmtree(self.out)
            copy.rename(self.out)
        self.started = True

    @rule(more=st.sampled_from([0, 5]))
    def train_or_resume(self, more):
        self.steps += more
        self.call()

    @rule(step=st.integers(1, 12))
    def interrupt(self, step):
        self.call(stop_at=step)

    @rule(fault=st.sampled_from(["kill", "full"]), after=st.integers(0, 45), more=st.sampled_from([0, 5]))
    def kill_or_fill_the_disk(self, fault, after, more):
        self.steps += more
        self.call(fault=fault, after=after)

    @precondition(lambda self: self.whole)
    @rule(into=st.sampled_from(["", "export", "checkpoints", "checkpoints/step-000004", "../elsewhere"]))
    def save(self, into):
        model = gpt2nb.load(self.out)
        with suppress(gpt2nb.Error):
            assert loss_of(gpt2nb.load(model.save(self.out / into))) == loss_of(model)

    @precondition(lambda self: self.started)
    @rule()
    def move(self):
        self.out = self.out.rename(next(self.names))

    @precondition(lambda self: self.whole)
    @rule(index=st.integers(0, 10))
    def add_a_file(self, index):
        folders = [
            self.out,
            *sorted(each for each in self.out.rglob("*") if each.is_dir() and each.suffix != ".partial"),
        ]
        name = f"note-{len(self.users)}.txt"
        (folders[index % len(folders)] / name).write_text(name, "utf-8")
        self.users[name] = name

    @precondition(lambda self: self.started)
    @rule(index=st.integers(0, 40))
    def delete_a_file(self, index):
        if files := sorted(each for each in self.out.rglob("*") if each.is_file() and each.name not in self.users):
            (path := files[index % len(files)]).unlink()
            if path.name == "history.jsonl":
                self.deleted_histories.add("own" if path.parent == self.out else "copy")
            if path.name in WEIGHTS and path.parent.parent.name == "checkpoints" and path.parent.suffix != ".partial":
                step = int(path.parent.name[5:])
                loss = self.whole.get(step, self.validated.get(step, math.inf))
                if self.whole and loss <= min(self.whole.values()):  # the user destroyed the best
                    self.whole = {}
                self.whole.pop(step, None)

    @invariant()
    def the_best_weights_open(self):
        if self.whole:
            assert loss_of(gpt2nb.load(self.out)) <= min(self.whole.values()) + 1e-4

    @invariant()
    def the_users_files_are_as_they_were(self):
        assert {each.name: each.read_text("utf-8") for each in self.root.rglob("note-*")} == self.users


@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
@pytest.mark.slow
def test_a_runs_life():
    options = settings(
        max_examples=25,
        stateful_step_count=14,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Life, settings=options)

import getpass
import re

import pytest
import torch

import gpt2nb
from gpt2nb.api import trainer
from gpt2nb.cli import main
from gpt2nb.model import hub
from gpt2nb.training.loop import run_job


@pytest.mark.slow
def test_it_passes_on_the_cpu_with_no_download_and_names_nobody(monkeypatch, capsys):
    monkeypatch.setattr(hub, "_download", pytest.fail)
    assert main(["doctor", "--run", "--device=cpu"]) == 0
    report = capsys.readouterr().out.partition("Self-test")[2]
    assert len(re.findall(r"(?m)^  (training in fp32|saving and resuming|generating|memory) +ok", report)) == 4
    assert getpass.getuser() not in report and "/" not in report and torch.__version__ in report


@pytest.mark.slow
def test_a_gradient_that_is_wrong_only_at_the_real_vocabulary_fails_it(monkeypatch, capsys):
    def as_on_an_m1(worker, job, saver, start):
        from gpt2nb.model.output import OutputLayer

        if worker.in_caller:
            return run_job(worker, job, saver, start)
        if start.checkpoint:
            raise gpt2nb.Error(f"Could not read {start.checkpoint.path}")
        plain = OutputLayer.backward
        OutputLayer.backward = lambda self, gradient: plain(self, gradient * (torch.arange(gradient.shape[1]) < 32767))
        return run_job(worker, job, saver, start)

    monkeypatch.setattr(trainer, "run_job", as_on_an_m1)
    assert main(["doctor", "--run", "--device=cpu"]) == 1
    report = capsys.readouterr().out
    assert re.search("training in fp32 +FAILED", report) and "Could not read <path>" in report

"""What becomes of workers when things around them go wrong."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import tiny
import torch
import torch.distributed as distributed

import gpt2nb
from gpt2nb.api import trainer
from gpt2nb.runtime import failures
from gpt2nb.runtime.backends import BACKENDS, eager, group
from gpt2nb.training.loop import run_job

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
CPU = gpt2nb.detect().on_cpu()
WITH_TINY = os.environ | {"PYTHONPATH": str(tiny.ROOT / "tests")}


@pytest.mark.parametrize("name", ["xla", "torchtpu"])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (
            RuntimeError("Error loading program: Attempting to reserve 9.1G at the bottom of memory."),
            gpt2nb.OutOfMemory,
        ),
        (RuntimeError("Error allocating device buffer: Attempting to allocate 2G."), gpt2nb.OutOfMemory),
        (ValueError("XLA:TPU compile permanent error. Ran out of memory in memory space hbm."), gpt2nb.OutOfMemory),
        (RuntimeError("the TPU ran out of memory while awaiting the materialization of value 3"), gpt2nb.OutOfMemory),
        (ValueError("shapes differ"), gpt2nb.WorkerError),
    ],
)
def test_a_tpus_ways_to_run_out_of_memory(name, error, kind):
    assert type(failures.raised(BACKENDS[name](CPU, 1), failures.Failure.of(error, 0))) is kind


def test_the_compilers_value_error_starts_replanning_in_the_caller_too():
    def loss(net, x):
        if len(x) > 2:
            raise ValueError("Ran out of memory in memory space hbm.")
        return net(x).mean()

    with pytest.warns(gpt2nb.Notice, match="goes on with micro_batch=2"):
        gpt2nb.train(torch.nn.Linear(2, 1), torch.ones(8, 2), loss, steps=1, batch_size=4, workers=0, device="cpu")


@pytest.mark.parametrize(
    ("code", "said", "kind", "words"),
    [
        (0xC0000005, "", gpt2nb.WorkerError, "access violation"),
        (0xC0000135, "", gpt2nb.WorkerError, "Visual C++"),
        (0xC000012D, "", gpt2nb.OutOfMemory, "paging file"),
        (1, "BrokenProcessPool: terminated abruptly", gpt2nb.WorkerError, "exit code 1"),
    ],
)
def test_exit_codes_have_words(code, said, kind, words):
    error = failures.died(eager.EagerBackend(CPU, 1), 0, code, [said])
    assert type(error) is kind and words in str(error)


def test_on_windows_a_worker_caps_its_share_of_the_gpu(monkeypatch):
    shares = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (6, 8))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    for platform in ("linux", "win32"):
        monkeypatch.setattr(sys, "platform", platform)
        eager.EagerBackend(replace(CPU, kind="cuda"), 1).run(0, None, lambda worker: None)
    assert shares == [0.75]


def test_nccl_gives_up_in_minutes_while_ranks_still_wait_hours_for_a_save(monkeypatch, tmp_path):
    timeouts = []
    monkeypatch.setattr(distributed, "init_process_group", lambda name, timeout, **_: timeouts.append(timeout))
    monkeypatch.setattr(distributed, "new_group", lambda timeout: timeout)
    monkeypatch.setattr(distributed, "get_backend", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(distributed, "all_reduce", lambda _, group, async_op: timeouts.append(group) or Mock())
    monkeypatch.setattr(group, "_groups_for_sums", {})
    group.join("cpu:gloo,cuda:nccl", 0, 2, tmp_path)
    eager.GroupWorker(0, 2, torch.device("cpu")).all_reduce([torch.ones(2)])
    assert timeouts == [timedelta(hours=6), timedelta(minutes=5)]


def test_large_gradients_leave_during_the_backward_pass_to_the_same_result(monkeypatch):
    def counting_job(worker, job, saver, start):
        plain, early = distributed.all_reduce, []

        def all_reduce(*args, **kwargs):
            early.append(torch._C._current_autograd_node() is not None)
            return plain(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "all_reduce", all_reduce)
            result = run_job(worker, job, saver, start)
        Path(f"early-{worker.size}-{worker.rank}").write_text(str(sum(early)), "utf-8")
        return result

    monkeypatch.setattr(trainer, "run_job", counting_job)
    start, options = tiny.model(n_embd=128), {"data": tiny.RECORDS, "batch_size": 5, "context": 48, "validation": 0.1}
    run = tiny.finetune(start=start, workers=2, micro_batch=1, **options)
    tiny.assert_same_run(run, tiny.finetune(start=start, **options), start)
    assert int(Path("early-2-0").read_bytes()) >= 6 * 2 * 4  # steps, blocks, matrices


@posix
@pytest.mark.parametrize("whom", ["the caller", "everyone"])
@pytest.mark.slow
def test_sigterm_saves_and_then_ends_the_process(whom):
    script = (
        "import tiny\ntiny.finetune('run', steps=10**6, workers=1, eval_every=10**6, on_event=lambda e: print(e.step))"
    )
    with subprocess.Popen([sys.executable, "-uc", script], env=WITH_TINY, stdout=subprocess.PIPE) as caller:
        while int(caller.stdout.readline()) < 3:
            pass
        for process in psutil.Process(caller.pid).children() if whom == "everyone" else ():
            process.terminate()
        caller.terminate()
        last = int(caller.stdout.read().split()[-1])
    assert caller.returncode == -signal.SIGTERM
    assert tiny.finetune("run", steps=last + 1).resumed_from == last >= 3


@pytest.mark.parametrize("fault", ["removed", "full"])
@pytest.mark.slow
def test_a_lost_temporary_folder_costs_no_work(fault, monkeypatch, tmp_path):
    def job_that_loses_it(worker, job, saver, start):
        send = worker.link.send

        def sending(event):
            if (event.kind, event.step) == ("step", 2):
                (folder,) = Path("temporary").iterdir()
                if fault == "removed":
                    shutil.rmtree(folder)
                else:
                    (folder / "messages-0").unlink()
                    (folder / "messages-0").symlink_to("/dev/full")
            send(event)

        worker.link.send = sending
        return run_job(worker, job, saver, start)

    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    calm = tiny.finetune("calm")
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(trainer, "run_job", job_that_loses_it)
    with pytest.warns(gpt2nb.Notice, match="temporary folder full or gone.*Step 3 was saved"):
        assert tiny.finetune("run", workers=1).losses == calm.losses

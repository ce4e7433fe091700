import collections
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
import torch
from torch import nn
from torch.distributed import init_process_group

import gpt2nb
from gpt2nb.runtime.worker import Worker

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def launch(fn, *args, workers=2):
    return gpt2nb.launch(fn, *args, workers=workers, device="cpu")


def gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_closures_classes_collectives_threads_prints_and_warnings(capsys, monkeypatch):
    offset = 10

    @dataclasses.dataclass
    class Answer:
        total: torch.Tensor
        facts: list

    def work(worker, numbers):
        print(f"rank {worker.rank} says ñ")
        warnings.warn("careful", stacklevel=1)
        numbers += worker.rank
        sockets = {each.laddr.ip for each in psutil.Process().net_connections()}
        worker.barrier()
        threads = torch.get_num_threads(), os.environ.get("GOMP_SPINCOUNT")
        return Answer(worker.sum(numbers + offset), worker.gather((float(torch.rand(())), threads, sockets)))

    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    numbers = torch.zeros(2)
    with pytest.warns(UserWarning, match="careful") as caught:
        first, second = launch(work, numbers)
    assert type(first) is Answer and first.total.tolist() == second.total.tolist() == [21, 21] and not numbers.any()
    draws, threads, sockets = zip(*first.facts)
    assert draws[0] != draws[1] and set().union(*sockets) == {"127.0.0.1"} and len(caught) == 1
    assert list(threads) == [(max(1, gpt2nb.detect().host.cores // 2), "10000")] * 2
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0 says ñ", "rank 1 says ñ"]


def test_a_script_needs_no_main_guard_prints_live_and_takes_its_workers_with_it():
    script = """
import ctypes, gpt2nb, os, sys, time
def work(worker):
    print(os.getpid())
    if worker.rank == 0 or sys.platform == "win32":
        time.sleep(300)
    ctypes.PyDLL(None).sleep(300)  # which holds the GIL
gpt2nb.launch(work, workers=2, device="cpu")
"""
    Path("script.py").write_text(script, "utf-8")
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE) as caller:
        workers = [int(caller.stdout.readline()) for _ in range(2)]
        caller.kill()
    deadline = time.monotonic() + 30
    while not all(map(gone, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_exception_arrives_with_its_rank_and_ends_the_blocked_ranks():
    def work(worker):
        Path(f"pid{worker.rank}").write_text(str(os.getpid()), "utf-8")
        worker.barrier()
        if worker.rank == 1:
            raise KeyError(time.time())
        worker.sum(1)

    with pytest.raises(gpt2nb.WorkerError, match=r"(?s)rank 1.*raise KeyError\(time.time\(\)\)") as caught:
        launch(work)
    assert time.time() - caught.value.__cause__.args[0] < 5  # a promise to users, not a speed target
    assert caught.value.rank == 1 and all(gone(int(each.read_bytes())) for each in Path().glob("pid*"))


@posix
@pytest.mark.parametrize(
    ("end", "kind", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), gpt2nb.OutOfMemory, "killed by the system.*out of memory"),
        (lambda: os._exit(3), gpt2nb.WorkerError, "exit code 3"),
    ],
)
def test_a_dead_worker_is_reported_with_its_likely_cause(end, kind, message):
    with pytest.raises(kind, match=f"rank 1 .*{message}"):
        launch(lambda worker: end() if worker.rank else worker.barrier())


def test_one_worker_has_a_group_obeys_the_users_variables_and_ignores_their_json_py(monkeypatch):
    def work(worker):
        sampled = list(torch.utils.data.DistributedSampler(range(3), shuffle=False))
        init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)  # one's own, too
        return sampled, torch.get_num_threads(), os.environ.get("GOMP_SPINCOUNT")

    for name in ("json", "random"):
        Path(f"{name}.py").write_text("raise SystemExit('this is my own file')", "utf-8")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert launch(work, workers=1) == [([0, 1, 2], 1, None)]


@pytest.mark.parametrize("make", [list, iter, torch.tensor, lambda x: torch.utils.data.Subset(x, x), tuple])
def test_shards_hold_each_item_once(make):
    parts = [Worker(rank, 3, torch.device("cpu")).shard(make(list(range(7)))) for rank in range(3)]
    assert [[int(each) for each in part] for part in parts] == [[0, 3, 6], [1, 4], [2, 5]]


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(gpt2nb.Error, match=r"argument options\['guard'\] cannot be pickled"):
        launch(lambda worker, size, options: None, 1, {"guard": lock})
    with pytest.raises(gpt2nb.Error, match="its variable lock"):
        launch(lambda worker: lock)
    assert launch(lambda worker: (lock.locked(), os.getpid()), workers=0) == [(False, os.getpid())]


def test_tensor_and_move_keep_types_shapes_and_ties():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        ids: object
        name: str

    worker, Pair = Worker(0, 1, torch.device("meta")), collections.namedtuple("Pair", "left right")
    made = worker.tensor({"batch": Batch([[1, 2]], "x"), "pair": Pair(np.ones(2), [True]), "ragged": [[1], [1, 2]]})
    tensors = [made["batch"].ids, *made["pair"], *made["ragged"]]
    assert [each.dtype for each in tensors] == [torch.int64, torch.float32, torch.bool, torch.int64, torch.int64]
    assert all(each.is_meta for each in tensors) and made["batch"].name == "x"
    net = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    net[1].weight = net[0].weight
    moved = worker.move([net, {"n": torch.ones(1, dtype=torch.int32)}])
    assert (
        moved[0][1].weight is moved[0][0].weight and moved[0][0].weight.is_meta and moved[1]["n"].dtype == torch.int32
    )


@pytest.mark.parametrize(
    ("workers", "more"), [(2, {}), pytest.param(3, {"micro_batch": 1, "recompute": 1}, marks=pytest.mark.slow)]
)
def test_workers_match_one(workers, more):
    options = {"data": tiny.RECORDS, "batch_size": 5, "context": 48, "validation": 0.2}
    run = tiny.finetune(workers=workers, **options, **more)
    tiny.assert_same_run(run, tiny.finetune(**options))
    assert len(set(tiny.field(run, "tokens"))) > 2 and len(run.history[-1]["memory"]) == workers


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(each, marks=getattr(pytest.mark, each)) for each in ("xla", "torchtpu"))]
)
def test_a_hand_written_loop_over_transformers(device):
    from transformers import GPT2LMHeadModel

    def loop(worker, net, batches):
        net = worker.move(net)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
        for batch in batches:
            ids = worker.tensor(batch[worker.rank :: worker.size])
            net(ids, labels=ids, attention_mask=torch.ones_like(ids), use_cache=False).loss.backward()
            worker.step(optimizer)
            optimizer.zero_grad()
        return net

    net, batches = GPT2LMHeadModel.from_pretrained(tiny.model().save("folder")), torch.randint(257, (3, 4, 8)).tolist()
    first, second = gpt2nb.launch(loop, net, batches, workers=2, device=device)
    assert first.lm_head.weight is first.transformer.wte.weight and torch.equal(tiny.flat(first), tiny.flat(second))
    torch.testing.assert_close(tiny.flat(first), tiny.flat(launch(loop, net, batches, workers=0)[0]), atol=1e-4, rtol=0)

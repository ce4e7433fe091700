import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny
import torch

import gpt2nb

pytestmark = pytest.mark.slow
TORCHRUN = """
import atexit, os, pathlib, psutil, tiny, torch, gpt2nb
def note_threads(when):
    names = [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"threads-{when}-{os.environ['RANK']}").write_text("".join(names))
atexit.register(note_threads, "exiting")
options = {"data": tiny.RECORDS, "batch_size": 5, "context": 48, "workers": None}
tiny.finetune("joined", on_event=tiny.stop_at(3), **options)
run = tiny.finetune("joined", **options)
assert run.resumed_from == 3 and len(run.losses) == 6 and not psutil.Process().children()
torch.manual_seed(0)
net, x = torch.nn.Linear(2, 1), torch.randn(12, 2)
if os.environ["RANK"] == "1":
    net.reset_parameters()  # as in a script that sets no seed
gpt2nb.train(net, x, lambda net, x: net(x).square().mean(), "module", steps=3, batch_size=3, device="cpu")
def by_hand(worker):
    wrapped = torch.nn.parallel.DistributedDataParallel(net)
    wrapped(x).sum().backward()
    torch.optim.SGD(wrapped.parameters()).step()
gpt2nb.launch(by_hand, device="cpu")
note_threads("working")
"""
LIGHTNING = """
import lightning, tiny, torch
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = tiny.module().train()
    def training_step(self, ids):
        return self.net(ids, labels=ids).loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)
if __name__ == "__main__":
    lit, ids = Lit(), torch.arange(64).view(4, 16)
    before = lit.training_step(ids)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=5, barebones=True)
    trainer.fit(lit, torch.utils.data.DataLoader(ids, batch_size=2))
    assert lit.training_step(ids) < before - 0.3
"""


@pytest.fixture
def environment():
    loopback = next(name for name, found in psutil.net_if_addrs().items() if found[0].address == "127.0.0.1")
    return os.environ | {
        "PYTHONPATH": str(tiny.ROOT / "tests"),
        "GLOO_SOCKET_IFNAME": loopback,
        "MASTER_ADDR": "127.0.0.1",
    }


def test_two_torchrun_agents_match_one_worker(environment):
    Path("script.py").write_text(TORCHRUN, "utf-8")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "--local-addr=127.0.0.1"]
    agents = [subprocess.Popen([*command, f"--node-rank={rank}", "script.py"], env=environment) for rank in range(2)]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    if sys.platform == "linux":  # a thread of gloo's that outlives Python aborts the process, but only now and then
        for rank in range(2):
            assert "gloo" in Path(f"threads-working-{rank}").read_text("utf-8")
            assert "gloo" not in Path(f"threads-exiting-{rank}").read_text("utf-8")
    tiny.assert_same_run(gpt2nb.open_run("joined"), tiny.finetune(data=tiny.RECORDS, batch_size=5, context=48))
    torch.manual_seed(0)
    net, x = torch.nn.Linear(2, 1), torch.randn(12, 2)
    alone = gpt2nb.train(net, x, lambda net, x: net(x).square().mean(), steps=3, batch_size=3, workers=0, device="cpu")
    tiny.assert_same_run(joined := gpt2nb.open_run("module", net), alone, net)
    assert len(joined.history[-1]["memory"]) == 2


def test_our_model_trains_under_lightnings_ddp_spawn(environment):
    pytest.importorskip("lightning")
    Path("script.py").write_text(LIGHTNING, "utf-8")
    subprocess.run([sys.executable, "script.py"], env=environment, check=True, timeout=300)

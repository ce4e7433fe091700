"""Time `gpt2nb.launch` and accelerate's `notebook_launcher` in turns, with 2 CPU workers that add up one number."""

import os
import socket
import time
from statistics import median

import torch
from common import arguments, in_fresh_process, introduce, spread, verdict


def ours() -> float:
    from gpt2nb import launch

    began = time.perf_counter()
    assert launch(lambda worker: int(worker.sum(1)), workers=2, device="cpu") == [2, 2]
    return time.perf_counter() - began


def _add_up() -> None:
    torch.distributed.init_process_group("gloo")
    total = torch.ones(())
    torch.distributed.all_reduce(total)
    assert total == 2


def theirs() -> float:
    from accelerate import notebook_launcher

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    began = time.perf_counter()
    notebook_launcher(_add_up, num_processes=2, use_port=str(port), master_addr="127.0.0.1")
    return time.perf_counter() - began


if __name__ == "__main__":
    options = arguments(__doc__, rounds=5)
    introduce("accelerate")
    mine = []
    peer = []
    for _ in range(options.rounds):
        mine.append(in_fresh_process(ours))
        peer.append(in_fresh_process(theirs))
    print(f"gpt2nb.launch: {median(mine):.2f} s ({spread(mine)}); under 4 s: {verdict(median(mine) < 4)}")
    print(f"notebook_launcher, which forks: {median(peer):.2f} s ({spread(peer)})")

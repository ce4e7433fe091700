"""What only TorchTPU has, on XLA's CPU plugin."""

import itertools
import os
import time
from dataclasses import replace

import pytest
import torch

import gpt2nb
from gpt2nb.runtime.hardware.choice import choose_backend

pytestmark = pytest.mark.torchtpu


def test_compiled_programs_are_kept_between_runs(tmp_path, monkeypatch):
    def stored():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    def work(worker):
        total = (worker.tensor([1.0, 2.0]) * 3).sum().item()
        time.sleep(1)  # they are written in the background
        return total

    monkeypatch.setenv("GPT2NB_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_TPU_TIER2_COMPILATION_CACHE", f"test-{os.getpid()}")
    assert gpt2nb.launch(work, device="torchtpu") == [9] and (first := stored())
    assert gpt2nb.launch(work, device="torchtpu") == [9] and stored() == first


def test_a_product_on_the_cpu_plugin_never_takes_an_earlier_matrix(tmp_path, monkeypatch):
    def work(worker):
        products = []
        for width, value in itertools.product((128, 256), range(20)):
            x = worker.move(torch.ones(128, width))
            matrix = worker.move(torch.full((width, width), float(value))) * 1
            worker.sync()
            product = x @ matrix
            worker.sync()
            products.append(product.cpu()[0, 0].item() / width)
            del product, matrix
            worker.sync()
        return products

    # XLA chooses XNNPACK by itself only on some processors, such as AMD's Rome and Milan.
    always = "--xla_cpu_experimental_xnn_graph_fusion_mode=XNN_GRAPH_FUSION_MODE_BYPASS_COST_MODEL"
    monkeypatch.setenv("XLA_FLAGS", always)
    monkeypatch.setenv("GPT2NB_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_TPU_TIER2_COMPILATION_CACHE", f"test-products-{os.getpid()}")
    assert gpt2nb.launch(work, device="torchtpu") == [[*range(20)] * 2]


def test_several_chips_get_torchtpus_own_launch_variables():
    on_cpu = choose_backend("torchtpu", 4)
    backend = replace(on_cpu, runtime=replace(on_cpu.runtime, kind="tpu", devices=4))
    environment = on_cpu.environments(os.environ)[0]  # with the plugin in libtpu's place
    with pytest.raises(gpt2nb.Error, match="expected TPU devices.*workers=1"):
        backend.environments(environment)
    ranks = backend.environments(environment | {"TORCH_TPU_TOPOLOGY": "2,2,1"})  # which it would read off the PCI bus
    assert [(each["RANK"], each["LOCAL_RANK"], each["WORLD_SIZE"]) for each in ranks] == [(r, r, "4") for r in "0123"]
    (addresses,) = {each["TORCH_TPU_SLICEBUILDER_ADDRESSES"] for each in ranks}
    assert [each.partition(":")[0] for each in addresses.split(",")] == ["localhost"] * 4

"""Detection on made-up machines: sysfs trees, environments and a stand-in for nvidia-smi."""

import subprocess
import sys

import pytest
import torch

import gpt2nb
from gpt2nb.runtime import detect, target, xla

GiB = 2**30
COLAB = {"COLAB_RELEASE_TAG": "release", "COLAB_TPU_1VM": ""}
COLAB_TPU = COLAB | {"COLAB_TPU_1VM": "1", "TPU_ACCELERATOR_TYPE": "v5e-1", "TPU_SKIP_MDS_QUERY": "1"}
KAGGLE = COLAB | {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}
KAGGLE_TPU = KAGGLE | {
    "ISTPUVM": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_PROCESS_ADDRESSES": "local",
    "CLOUD_TPU_TASK_ID": "0",
    "TPU_SKIP_MDS_QUERY": "1",
}
T4, L4 = "Tesla T4, 15360, 15095, 7.5", "NVIDIA L4, 23034, 22700, 8.9"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(environ, chips=(), gpus=(), files=None, versions=("2.9", "2.9"), cuda="12.8", system=("Linux", "x86_64")):
        files = dict(files or {})
        for slot, chip in enumerate([*chips, "0x0042"]):  # the last is Google's network card
            files |= {
                f"sys/bus/pci/devices/{slot}/vendor": "0x1ae0\n",
                f"sys/bus/pci/devices/{slot}/device": chip + "\n",
            }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        if gpus:
            if sys.platform == "win32":
                pytest.skip("the stand-in for nvidia-smi is a shell script")
            lines = "".join(f"echo '{index}, GPU-{index}abc, {gpu}'\n" for index, gpu in enumerate(gpus))
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}", "utf-8")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(detect, "_release", dict(zip(("torch", "torch-xla"), versions)).get)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(detect.platform, "system", lambda: system[0])
        monkeypatch.setattr(detect.platform, "machine", lambda: system[1])
        return detect.inspect_machine(tmp_path, {"PATH": str(tmp_path), **environ})

    return build


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"environ": COLAB}, ("cpu", 1, None, "colab", "fp32")),
        ({"environ": COLAB, "gpus": [T4]}, ("cuda", 1, 15, "colab", "fp16")),
        ({"environ": COLAB, "gpus": [L4]}, ("cuda", 1, 22, "colab", "bf16")),
        ({"environ": COLAB_TPU, "chips": ["0x0063"]}, ("tpu", 1, 16, "colab", "bf16")),
        ({"environ": COLAB_TPU, "chips": ["0x006f"]}, ("tpu", 1, 32, "colab", "bf16")),
        ({"environ": COLAB_TPU}, ("tpu", 1, 16, "colab", "bf16")),
        ({"environ": KAGGLE}, ("cpu", 1, None, "kaggle", "fp32")),
        ({"environ": KAGGLE, "gpus": [T4, T4]}, ("cuda", 2, 15, "kaggle", "fp16")),
        (
            {"environ": KAGGLE_TPU, "chips": ["0x0063"] * 8, "versions": ("2.8", "2.8")},
            ("tpu", 8, 16, "kaggle", "bf16"),
        ),
        ({"environ": {}, "chips": ["0x0027"] * 4}, ("tpu", 8, 8, "local", "bf16")),
        ({"environ": {"BINDER_LAUNCH_HOST": "x", "MEM_LIMIT": str(2 * GiB)}}, ("cpu", 1, 2, "binder", "fp32")),
        ({"environ": {}, "system": ("Darwin", "arm64")}, ("mps", 1, None, "local", "fp32")),
        ({"environ": {}, "system": ("Windows", "AMD64")}, ("cpu", 1, None, "local", "fp32")),
    ],
)
def test_each_runtime(machine, given, wanted):
    found = machine(**given)
    assert (found.kind, found.devices, wanted[2] and found.memory // GiB, found.platform, found.precision) == wanted
    assert found.fix is None and found.reason in repr(found) and found.name in found._repr_html_()


@pytest.mark.parametrize(("visible", "count"), [("1", 1), ("1,0", 2), ("GPU-1a", 1), ("0,7,1", 1), ("", 0), ("-1", 0)])
def test_cuda_visible_devices(machine, visible, count):
    found = machine({"CUDA_VISIBLE_DEVICES": visible}, gpus=[T4, L4])
    assert (found.kind, found.devices) == (("cuda", count) if count else ("cpu", 1))
    assert count or "CUDA_VISIBLE_DEVICES hides 2 GPUs" in found.reason


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/me\n",
            "sys/fs/cgroup/pod/memory.max": f"{GiB}\n",
            "sys/fs/cgroup/pod/memory.current": f"{GiB // 2}\n",
            "sys/fs/cgroup/pod/memory.stat": f"inactive_file {GiB // 4}\n",
            "sys/fs/cgroup/pod/me/memory.max": "max\n",
            "sys/fs/cgroup/pod/me/cpu.max": "50000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{GiB}\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GiB // 4}\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_container_limits(machine, files):
    found = machine({}, files=files)
    assert (found.memory, found.free, found.host.cores) == (GiB, 3 * GiB // 4, 1)


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({"chips": ["0x0063"], "versions": ("2.11", None)}, '"torch==2.9.*" "torch-xla[tpu]==2.9.*"'),
        ({"chips": ["0x0063"], "versions": ("2.8", "2.9")}, '"torch==2.8.*" "torch-xla[tpu]==2.8.*"'),
        ({"gpus": [T4], "cuda": None}, "--force-reinstall torch"),
    ],
)
def test_unusable_hardware_is_never_passed_over_silently(machine, given, fix):
    found = machine({}, **given)
    assert fix in found.reason
    with pytest.warns(gpt2nb.Notice, match="pip install"):
        assert target.choose_target(None, None, found).runtime.kind == "cpu"
    with pytest.raises(gpt2nb.Error, match="pip install"):
        target.choose_target(found.kind, None, found)


def test_what_each_platforms_tpu_workers_get(machine):
    colab = target.choose_target(None, None, machine(COLAB_TPU, ["0x0063"]))
    assert (colab.backend, colab.workers) == ("xla", 1)
    assert xla.environment(colab, COLAB_TPU) == COLAB_TPU | {"PJRT_DEVICE": "TPU"}
    runtime = machine(KAGGLE_TPU, ["0x0063"] * 8)
    assert [target.choose_target(None, workers, runtime).workers for workers in (None, 1, 8)] == [8, 1, 8]
    environment = xla.environment(target.choose_target(None, None, runtime), KAGGLE_TPU)
    assert KAGGLE_TPU.keys() ^ environment.keys() == {"TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID", "PJRT_DEVICE"}
    with pytest.raises(gpt2nb.Error, match="workers=1 or workers=8"):
        target.choose_target(None, 4, runtime)


def test_importing_and_detecting_touch_no_device_and_no_network():
    code = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("socket.connect", "socket.getaddrinfo")) and sys.exit(event))
import gpt2nb
assert "torch" not in sys.modules
gpt2nb.detect(), gpt2nb.plan("gpt2"), gpt2nb.finetune, gpt2nb.train
assert not {"torch_xla", "ipywidgets", "matplotlib", "IPython", "transformers"} & sys.modules.keys()
assert not sys.modules["torch"].cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", code], check=True)

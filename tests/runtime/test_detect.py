"""Detection on made-up machines: sysfs trees, environments and a stand-in for nvidia-smi."""

import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.api import trainer
from gpt2nb.generation import device as placing
from gpt2nb.runtime.backends import base
from gpt2nb.runtime.hardware import choice, detect
from gpt2nb.runtime.hardware.host import Host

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
KAGGLE_TPU_HOST = Host(350 * GiB, 340 * GiB, cores=48)  # eight workers would not fit in a laptop's RAM
NO_BARRIER = "--xla_tpu_use_enhanced_launch_barrier=false"
NEW_BUILD = "sm_75 sm_80 sm_86 sm_90 sm_100 compute_120"
P100, GTX = "Tesla P100-PCIE-16GB, 16384, 16270, 6.0", "NVIDIA GeForce GTX 1660 Ti, 6144, 5900, 7.5"
A100, B200 = "NVIDIA A100-SXM4-40GB, 40960, 40300, 8.0", "NVIDIA B200, 183359, 182000, 10.0"
T4, L4 = "Tesla T4, 15360, 15095, 7.5", "NVIDIA L4, 23034, 22700, 8.9"


def missing(name):
    raise base.metadata.PackageNotFoundError(name)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(
        environ,
        chips=(),
        gpus=(),
        files=None,
        versions=("2.9", "2.9"),
        cuda="12.8",
        system=("Linux", "x86_64"),
        flags=NEW_BUILD,
        listing="",
        mps=(True, True),
    ):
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
            (tmp_path / "nvidia-smi").write_text(
                f"#!/bin/sh\n[ $1 = -L ] && echo '{listing}' && exit\n{lines}", "utf-8"
            )
            (tmp_path / "nvidia-smi").chmod(0o755)
        if versions:
            installed = dict(zip(("torch", "torch-xla", "torch-tpu"), versions))
            monkeypatch.setattr(base.metadata, "version", lambda name: installed.get(name) or missing(name))
        monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: flags, raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_built", lambda: mps[0])
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps[1])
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
        ({"environ": {}, "gpus": [GTX]}, ("cuda", 1, 6, "local", "fp32")),
        ({"environ": {}, "gpus": [P100], "flags": "sm_50 sm_60"}, ("cuda", 1, 16, "local", "fp32")),
        ({"environ": {}, "gpus": [B200], "flags": "sm_80 compute_90"}, ("cuda", 1, 179, "local", "bf16")),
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
    assert (
        found.kind,
        found.devices,
        wanted[2] and round(found.memory / GiB),
        found.platform,
        found.precision,
    ) == wanted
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
        ({"chips": ["0x0063"], "versions": ("2.11", None)}, "pip install torch-tpu"),
        ({"chips": ["0x0063"], "versions": ("2.14", "2.9")}, "pip install torch-tpu"),
        (
            {"chips": ["0x0063"], "versions": ("2.10", None)},
            '"torch==2.9.*" "torch-xla[tpu]==2.9.*", in an environment',
        ),
        ({"chips": ["0x0063"], "versions": ("2.8", "2.9")}, 'pip install "torch-xla[tpu]==2.8.*"'),
        ({"gpus": [P100], "flags": NEW_BUILD}, "--index-url https://download.pytorch.org/whl/cu126"),
        ({"gpus": [B200], "flags": "sm_75 sm_80 sm_90"}, "no kernels for the NVIDIA B200"),
        ({"system": ("Darwin", "arm64"), "mps": (False, False)}, "built without MPS"),
        ({"gpus": [T4], "cuda": None}, "--force-reinstall torch"),
    ],
)
def test_unusable_hardware_is_never_passed_over_silently(machine, given, fix):
    found = machine({}, **given)
    assert fix in found.reason
    with pytest.warns(gpt2nb.Notice, match="pip install"):
        assert choice.choose_backend(None, None, found).runtime.kind == "cpu"
    with pytest.raises(gpt2nb.Error, match="pip install"):
        choice.choose_backend(found.kind, None, found)


def test_what_each_platforms_tpu_workers_get(machine):
    colab = choice.choose_backend(None, None, machine(COLAB_TPU, ["0x0063"]))
    assert (colab.runtime.backend, colab.workers) == ("xla", 1)
    assert colab.environments(COLAB_TPU) == [COLAB_TPU | {"PJRT_DEVICE": "TPU", "LIBTPU_INIT_ARGS": NO_BARRIER}]
    runtime = machine(KAGGLE_TPU, ["0x0063"] * 8)
    assert [choice.choose_backend(None, workers, runtime).workers for workers in (None, 1, 8)] == [8, 1, 8]
    (environment,) = choice.choose_backend(None, None, runtime).environments(KAGGLE_TPU)
    assert KAGGLE_TPU.keys() ^ environment.keys() == {
        "TPU_PROCESS_ADDRESSES",
        "CLOUD_TPU_TASK_ID",
        "PJRT_DEVICE",
        "LIBTPU_INIT_ARGS",
    }
    with pytest.raises(gpt2nb.Error, match="workers=1 or workers=8"):
        choice.choose_backend(None, 4, runtime)


@pytest.mark.parametrize("versions", [("2.14", None, "0.2"), pytest.param(None, marks=pytest.mark.torchtpu)], ids=str)
def test_colabs_new_tpu_image_needs_nothing_installed(machine, versions):
    found = machine(COLAB_TPU, ["0x0063"], versions=versions)
    assert (found.kind, found.backend, found.fix, found.memory) == ("tpu", "torchtpu", None, 15.75 * GiB)
    assert "install" not in repr(found)
    for device in (None, "tpu", "torchtpu"):
        assert choice.choose_backend(device, None, found).runtime == found
    with pytest.raises(gpt2nb.Error, match="Fix it with: device='torchtpu'"):
        choice.choose_backend("xla", None, found)


@pytest.mark.parametrize("versions", [("2.9", "2.9"), ("2.14", None, "0.2")], ids=str)
def test_jaxs_launch_barrier_is_turned_off_and_the_users_flags_stay(machine, versions):
    backend = choice.choose_backend(None, 1, machine(KAGGLE_TPU, ["0x0063"] * 8, versions=versions))
    flags = "--mine=1 --xla_tpu_use_enhanced_launch_barrier=true --other"
    assert backend.environments({"LIBTPU_INIT_ARGS": flags})[0]["LIBTPU_INIT_ARGS"] == f"--mine=1 --other {NO_BARRIER}"


def test_a_default_batch_that_starves_eight_chips_is_named_and_kept(machine, monkeypatch):
    found = replace(machine(KAGGLE_TPU, ["0x0063"] * 8), host=KAGGLE_TPU_HOST)
    monkeypatch.setattr(choice, "detect", lambda: found)
    forecast = gpt2nb.plan("gpt2")
    assert forecast.settings["batch_size"] == 8 and "batch_size=64 would" in repr(forecast)
    assert "would keep them busy" not in repr(gpt2nb.plan("gpt2", batch_size=8))
    jobs = []
    monkeypatch.setattr(trainer.Trainer, "launch", lambda self, job, *_: jobs.append(job))
    with pytest.warns(gpt2nb.Notice, match="each of 8 devices one row"):
        gpt2nb.finetune(tiny.model(), [tiny.TEXT[0] * 3], context=32)
    assert jobs[0].settings.batch_size == 8 and jobs[0].memory.unmeasured > 0  # the gauge gets the activations added


def test_an_old_card_names_kaggles_remedy_and_generation_takes_the_cpu(machine, monkeypatch):
    found = machine(KAGGLE, gpus=[P100])
    assert found.fix == 'Settings > Accelerator > "GPU T4 x2"'
    monkeypatch.setattr(placing, "_hardware", lambda visible: found)
    with pytest.warns(gpt2nb.Notice, match="Generating on the CPU.*T4 x2"):
        assert tiny.model().generate("a", seed=0) == tiny.model().generate("a", seed=0, device="cpu")


def test_a_mac_whose_gpu_is_out_of_reach_uses_its_cpu(machine):
    found = machine({}, system=("Darwin", "arm64"), mps=(True, False))
    with pytest.warns(gpt2nb.Notice, match="cannot reach its GPU"):
        assert choice.choose_backend(None, None, found).runtime.kind == "cpu"


def test_mixed_cards_count_as_the_smallest(machine):
    found = machine({}, gpus=[L4, T4])
    assert (found.name, found.memory, found.free, found.precision) == ("Tesla T4", 15 * GiB, 15095 * 2**20, "fp16")


@pytest.mark.parametrize(("visible", "gibibytes"), [(None, 20), ("1", 20), ("MIG-bb", 5), ("0", 40)])
def test_a_mig_slice_has_its_own_memory_and_is_used_alone(machine, visible, gibibytes):
    listing = "GPU 0: A100 (UUID: GPU-0abc)\nGPU 1: A100 (UUID: GPU-1abc)\n"
    listing += "  MIG 3g.20gb Device 0: (UUID: MIG-aa)\n  MIG 1g.5gb Device 1: (UUID: MIG-bb)"
    found = machine({"CUDA_VISIBLE_DEVICES": visible} if visible else {}, gpus=[A100, A100], listing=listing)
    assert found.devices == 1 and 0.85 * gibibytes * GiB < found.free <= found.memory <= gibibytes * GiB


def test_windows_with_torch_2_8_uses_one_gpu(machine, monkeypatch):
    found = machine({}, gpus=[T4, T4], versions=("2.8",))
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.warns(gpt2nb.Notice, match="Only one GPU"):
        assert choice.choose_backend(None, None, found).workers == 1
    with pytest.raises(gpt2nb.Error, match="upgrade torch"):
        choice.choose_backend("cpu", 2, found)


def test_importing_and_detecting_touch_no_device_and_no_network():
    code = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("socket.connect", "socket.getaddrinfo")) and sys.exit(event))
import gpt2nb, gpt2nb.runtime.watchdog
assert "torch" not in sys.modules
gpt2nb.detect(), gpt2nb.plan("gpt2"), gpt2nb.finetune, gpt2nb.train
assert not {"torch_xla", "ipywidgets", "matplotlib", "IPython", "transformers"} & sys.modules.keys()
assert not sys.modules["torch"].cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("chips", "compiled"), [(1, 3074), (8, 2140)])
def test_the_tpu_forecast_is_just_above_what_the_compiler_needed(machine, monkeypatch, chips, compiled):
    found = machine(COLAB_TPU, ["0x0063"] * chips)
    monkeypatch.setattr(choice, "detect", lambda: found)
    assert 1 <= gpt2nb.plan("gpt2", batch_size=8, context=256).peak / 2**20 / compiled < 1.1

"""What am I running on? Answered from files, variables and `nvidia-smi`: no device is opened, no network used."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..display import GiB, counted
from .backends import tpu_backend
from .hardware import Runtime, Trouble, cpu_runtime
from .host import inspect_host
from .nvidia import find_gpus

_GOOGLE = "0x1ae0"
_TPU_BY_PCI_ID = {"0x0027": "v2", "0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "7x"}
TPU_GIB = {"v2": 8, "v3": 16, "v4": 32, "v5e": 15.75, "v5p": 95, "v6e": 32, "7x": 96}
"""What a program can use of one device."""


def detect() -> Runtime:
    """The hardware that `finetune` and `launch` will use, and why."""
    return inspect_machine(Path("/"), os.environ)


def inspect_machine(root: Path, environ: Mapping[str, str]) -> Runtime:
    cpu = cpu_runtime(_platform(environ), inspect_host(root, environ))
    return _tpu(cpu, root, environ) or find_gpus(cpu, environ) or _mps(cpu) or cpu


def _platform(environ: Mapping[str, str]) -> str:
    if environ.get("KAGGLE_KERNEL_RUN_TYPE"):  # first, as Kaggle's images inherit Colab's variables
        return "kaggle"
    if environ.get("COLAB_RELEASE_TAG") or environ.get("COLAB_TPU_1VM"):
        return "colab"
    return "binder" if any(environ.get(f"BINDER_{name}") for name in ("LAUNCH_HOST", "REPO_URL")) else "local"


def _tpu(cpu: Runtime, root: Path, environ: Mapping[str, str]) -> Runtime | None:
    chips = _tpu_chips(root)
    stated = re.fullmatch(r"(\w+)-(\d+)", environ.get("TPU_ACCELERATOR_TYPE", ""))
    generation = stated[1].replace("v5litepod", "v5e").removeprefix("tpu") if stated else ""
    if chips:
        generation = "v3" if generation == "v3" else chips[0]  # v2 and v3 share a PCI id
        devices = len(chips) * (2 if generation in ("v2", "v3") else 1)
        reason = f"The PCI bus has {counted(len(chips), f'TPU {generation} chip')}."
    elif stated and generation in TPU_GIB:
        # v4 and v5p are named by their cores, of which each chip has two
        devices = min(8, max(1, int(stated[2]) // (2 if generation in ("v4", "v5p") else 1)))
        reason = f"TPU_ACCELERATOR_TYPE is {stated[0]}."
    else:
        return None
    memory, backend = int(TPU_GIB[generation] * GiB), tpu_backend()
    name = f"TPU {generation}"
    found = Runtime("tpu", devices, memory, cpu.platform, reason, name, "bf16", memory, cpu.host, backend=backend.name)
    trouble = backend.trouble("tpu")
    return found.unusable(trouble) if trouble else found


def _tpu_chips(root: Path) -> list[str]:
    chips = []
    for slot in (root / "sys/bus/pci/devices").glob("*"):
        try:
            if (slot / "vendor").read_text("ascii").strip() == _GOOGLE:
                chips.append(_TPU_BY_PCI_ID[(slot / "device").read_text("ascii").strip()])
        except (OSError, KeyError):  # Google also makes network cards
            continue
    return chips


def _mps(cpu: Runtime) -> Runtime | None:
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return None
    memory = cpu.memory * 2 // 3  # what Metal lets a process keep of the shared memory
    reason = "This Mac has Apple silicon."
    found = replace(cpu, kind="mps", name="Apple GPU", memory=memory, free=min(memory, cpu.free), reason=reason)
    if not torch.backends.mps.is_built():
        return found.unusable(Trouble("this torch was built without MPS", "pip install --force-reinstall torch"))
    if not torch.backends.mps.is_available():
        return found.unusable(Trouble("torch cannot reach its GPU", "macOS 14 or later, outside a virtual machine"))
    return found

"""Finding the hardware from files, variables and `nvidia-smi`. No device is opened, and no network is used."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ...display import GiB, counted
from ..backends import tpu_backend
from .host import inspect_host
from .machine import Runtime, Trouble, cpu_runtime
from .nvidia import find_gpus

_GOOGLE_PCI_ID = "0x1ae0"
_TPU_BY_PCI_ID = {"0x0027": "v2", "0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "7x"}
TPU_GIB = {"v2": 8, "v3": 16, "v4": 32, "v5e": 15.75, "v5p": 95, "v6e": 32, "7x": 96}
"""What a program can use of one device."""
_TWO_DEVICES_A_CHIP = ("v2", "v3")
_NAMED_BY_CORES = ("v4", "v5p")  # of which each chip has two, so a v4-8 has four chips
_MOST_TPU_DEVICES = 8  # on one machine; the name of a larger slice counts those of other machines too


def detect() -> Runtime:
    """Find the hardware that `finetune` and `launch` will use, and say why."""
    return inspect_machine(Path("/"), os.environ)


def inspect_machine(root: Path, environ: Mapping[str, str]) -> Runtime:
    """Find the best hardware of the machine whose files lie under `root`."""
    cpu = cpu_runtime(_platform(environ), inspect_host(root, environ))
    return _tpu(cpu, root, environ) or find_gpus(cpu, environ) or _mps(cpu) or cpu


def _platform(environ: Mapping[str, str]) -> str:
    if environ.get("KAGGLE_KERNEL_RUN_TYPE"):  # first, as Kaggle's images inherit Colab's variables
        return "kaggle"
    if environ.get("COLAB_RELEASE_TAG") or environ.get("COLAB_TPU_1VM"):
        return "colab"
    if environ.get("BINDER_LAUNCH_HOST") or environ.get("BINDER_REPO_URL"):
        return "binder"
    return "local"


def _tpu(cpu: Runtime, root: Path, environ: Mapping[str, str]) -> Runtime | None:
    """Find a TPU on the PCI bus or, failing that, by a TPU_ACCELERATOR_TYPE such as "v5litepod-8"."""
    chips = _tpu_chips(root)
    stated = re.fullmatch(r"(?P<generation>\w+)-(?P<count>\d+)", environ.get("TPU_ACCELERATOR_TYPE", ""))
    generation = stated["generation"].replace("v5litepod", "v5e").removeprefix("tpu") if stated else ""
    if chips:
        generation = "v3" if generation == "v3" else chips[0]  # v2 and v3 share a PCI id
        devices = 2 * len(chips) if generation in _TWO_DEVICES_A_CHIP else len(chips)
        reason = f"The PCI bus has {counted(len(chips), f'TPU {generation} chip')}."
    elif stated and generation in TPU_GIB:
        count = int(stated["count"])
        devices = count // 2 if generation in _NAMED_BY_CORES else count
        devices = min(max(devices, 1), _MOST_TPU_DEVICES)
        reason = f"TPU_ACCELERATOR_TYPE is {stated.group()}."
    else:
        return None
    memory = int(TPU_GIB[generation] * GiB)
    backend = tpu_backend()
    found = replace(cpu, kind="tpu", name=f"TPU {generation}", devices=devices, reason=reason)
    found = replace(found, memory=memory, free=memory, precision="bf16", backend=backend.name)
    trouble = backend.trouble("tpu")
    return found.unusable(trouble) if trouble else found


def _tpu_chips(root: Path) -> list[str]:
    """Return the generation of each TPU chip on the PCI bus."""
    chips = []
    for slot in (root / "sys/bus/pci/devices").glob("*"):
        try:
            if (slot / "vendor").read_text("ascii").strip() == _GOOGLE_PCI_ID:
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

"""What am I running on? Answered from files, variables and `nvidia-smi`: no device is opened, no network used."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from ..display import Card, GiB, MiB, Shown, counted, size
from .host import Host, inspect_host

_GOOGLE = "0x1ae0"
_TPU_BY_PCI_ID = {"0x0027": "v2", "0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "7x"}
_TPU_GIB = {"v2": 8, "v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32, "7x": 96}  # a device
_TORCH_XLA_RELEASES = ("2.8", "2.9")


@dataclass(frozen=True, repr=False)
class Runtime(Shown):
    """The best hardware that this machine has."""

    kind: str
    """"tpu", "cuda", "mps" or "cpu"."""
    devices: int
    memory: int
    """Bytes a device."""
    platform: str
    """"colab", "kaggle", "binder" or "local"."""
    reason: str
    name: str
    precision: str
    """What training uses unless told otherwise."""
    free: int
    host: Host
    fix: str | None = None
    """If the installed packages cannot use this hardware, the command that mends that."""
    present: bool = True
    """False for a machine that is only planned for."""

    def on_cpu(self) -> "Runtime":
        """The same machine without its accelerator."""
        return replace(_cpu(self.platform, self.host), present=self.present)

    def _card(self) -> Card:
        title = self.name if self.devices == 1 else f"{self.devices} x {self.name}"
        rows = [("memory", f"{size(self.memory)}{' each' if self.devices > 1 else ''}, {size(self.free)} free")]
        if self.kind != "cpu":
            rows.append(("host", f"{counted(self.host.cores, 'core')}, {size(self.host.memory)}"))
        rows += [("precision", self.precision), ("platform", self.platform), ("why", self.reason)]
        return Card(title, rows)


def detect() -> Runtime:
    """The hardware that `finetune` and `launch` will use, and why."""
    return inspect_machine(Path("/"), os.environ)


def inspect_machine(root: Path, environ: Mapping[str, str]) -> Runtime:
    cpu = _cpu(_platform(environ), inspect_host(root, environ))
    return _tpu(cpu, root, environ) or _cuda(cpu, environ) or _mps(cpu) or cpu


def _platform(environ: Mapping[str, str]) -> str:
    if environ.get("KAGGLE_KERNEL_RUN_TYPE"):  # first, as Kaggle's images inherit Colab's variables
        return "kaggle"
    if environ.get("COLAB_RELEASE_TAG") or environ.get("COLAB_TPU_1VM"):
        return "colab"
    return "binder" if any(environ.get(f"BINDER_{name}") for name in ("LAUNCH_HOST", "REPO_URL")) else "local"


def _cpu(where: str, host: Host) -> Runtime:
    reason = "No TPU or GPU was found."
    reason += {
        "colab": " To get one, choose Runtime > Change runtime type.",
        "kaggle": " To get one, choose Settings > Accelerator.",
    }.get(where, "")
    return Runtime("cpu", 1, host.memory, where, reason, f"CPU, {counted(host.cores, 'core')}", "fp32", host.free, host)


def _tpu(cpu: Runtime, root: Path, environ: Mapping[str, str]) -> Runtime | None:
    chips = []
    for slot in (root / "sys/bus/pci/devices").glob("*"):
        try:
            if (slot / "vendor").read_text("ascii").strip() == _GOOGLE:
                chips.append(_TPU_BY_PCI_ID[(slot / "device").read_text("ascii").strip()])
        except (OSError, KeyError):  # Google also makes network cards
            continue
    stated = re.fullmatch(r"(\w+)-(\d+)", environ.get("TPU_ACCELERATOR_TYPE", ""))
    generation = stated[1].replace("v5litepod", "v5e").removeprefix("tpu") if stated else ""
    if chips:
        generation = "v3" if generation == "v3" else chips[0]  # v2 and v3 share a PCI id
        devices = len(chips) * (2 if generation in ("v2", "v3") else 1)
        reason = f"The PCI bus has {counted(len(chips), f'TPU {generation} chip')}."
    elif stated and generation in _TPU_GIB:
        # v4 and v5p are named by their cores, of which each chip has two
        devices = min(8, max(1, int(stated[2]) // (2 if generation in ("v4", "v5p") else 1)))
        reason = f"TPU_ACCELERATOR_TYPE is {stated[0]}."
    else:
        return None
    memory = _TPU_GIB[generation] * GiB
    found = Runtime("tpu", devices, memory, cpu.platform, reason, f"TPU {generation}", "bf16", memory, cpu.host)
    trouble = xla_trouble("torch-xla[tpu]")
    return _unusable(found, *trouble) if trouble else found


def xla_trouble(package: str = "torch-xla") -> tuple[str, str] | None:
    """Why torch-xla cannot be used and the command that mends it, or None."""
    torch, xla = _release("torch"), _release("torch-xla")
    if xla and xla == torch:
        return None
    problem = f"torch-xla {xla} does not work with torch {torch}" if xla else "torch-xla is not installed"
    wanted = torch if torch in _TORCH_XLA_RELEASES else _TORCH_XLA_RELEASES[-1]
    return problem, f'pip install "torch=={wanted}.*" "{package}=={wanted}.*"'


def _release(package: str) -> str | None:
    try:
        return ".".join(metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return None


def _unusable(found: Runtime, problem: str, fix: str) -> Runtime:
    return replace(found, reason=f"{found.reason} But {problem}. Fix it with: {fix}", fix=fix)


def _cuda(cpu: Runtime, environ: Mapping[str, str]) -> Runtime | None:
    program = shutil.which("nvidia-smi", path=environ.get("PATH", ""))
    if not program:
        return None
    query = [
        program,
        "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap",
        "--format=csv,noheader,nounits",
    ]
    try:
        answer = subprocess.run(query, capture_output=True, encoding="utf-8", errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return replace(
            cpu, reason="nvidia-smi is installed but finds no working GPU. If there is one, update its driver."
        )
    present = [row for line in answer.stdout.splitlines() if len(row := [c.strip() for c in line.split(",")]) == 6]
    gpus = _visible(present, environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        return replace(cpu, reason=f"CUDA_VISIBLE_DEVICES hides {counted(len(present), 'GPU')}.") if present else None
    # A GPU that shares the host's memory reports none of its own.
    memory = min(int(gpu[3]) * MiB if gpu[3].isdigit() else cpu.memory for gpu in gpus)
    free = min(int(gpu[4]) * MiB if gpu[4].isdigit() else cpu.free for gpu in gpus)
    capability = min(float(gpu[5]) if gpu[5][:1].isdigit() else 0 for gpu in gpus)
    precision = "bf16" if capability >= 8 else "fp16" if capability >= 7 else "fp32"
    reason = f"nvidia-smi shows {counted(len(gpus), 'GPU')} of compute capability {capability}."
    found = Runtime("cuda", len(gpus), memory, cpu.platform, reason, gpus[0][2], precision, free, cpu.host)
    import torch

    if torch.version.cuda:
        return found
    index = " --index-url https://download.pytorch.org/whl/cu128" if sys.platform == "win32" else ""
    return _unusable(found, "this torch is a CPU-only build", f"pip install --force-reinstall torch{index}")


def _visible(gpus: list[list[str]], setting: str | None) -> list[list[str]]:
    """CUDA's own rule: indices or UUID prefixes, up to the first that matches nothing."""
    if setting is None:
        return gpus
    chosen: list[list[str]] = []
    for wanted in (word.strip() for word in setting.split(",")):
        if wanted.startswith("MIG-"):  # a slice of a GPU, and a process can use only one
            return gpus[:1]
        match = [gpu for gpu in gpus if wanted == gpu[0] or (wanted.startswith("GPU-") and gpu[1].startswith(wanted))]
        if not match or match[0] in chosen:
            break
        chosen.append(match[0])
    return chosen


def _mps(cpu: Runtime) -> Runtime | None:
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return None
    memory = cpu.memory * 2 // 3  # what Metal lets a process keep of the shared memory
    reason = "This Mac has Apple silicon."
    return replace(cpu, kind="mps", name="Apple GPU", memory=memory, free=min(memory, cpu.free), reason=reason)

"""NVIDIA's GPUs as `nvidia-smi` shows them, and whether this torch can use them. CUDA is never initialised."""

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..display import MiB, counted
from .hardware import Runtime, Trouble

_QUERY = ["--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap", "--format=csv,noheader,nounits"]
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bT(400|500|550|600|1000|1200|2000)\b|\bMX[45]50")  # fp16 gives NaN on these
_SLICE = re.compile(r"MIG (\d+c\.)?\d+g\.(?P<gigabytes>\d+)gb.*UUID: (?P<uuid>[^)]+)\)")
_SLICE_SHARE = 0.9  # of the gibibytes in a slice's name: 1g.5gb has 4.75, and 1g.12gb has 10.75


@dataclass(frozen=True)
class _Gpu:
    index: str
    uuid: str
    name: str
    memory: int
    free: int
    capability: float

    @property
    def precision(self) -> str:
        if self.capability >= 8:
            return "bf16"
        return "fp16" if self.capability >= 7 and not _NO_TENSOR_CORES.search(self.name) else "fp32"


def find_gpus(cpu: Runtime, environ: Mapping[str, str]) -> Runtime | None:
    """Mixed cards count as so many of the smallest, in the precision of the oldest."""
    program = shutil.which("nvidia-smi", path=environ.get("PATH", ""))
    if not program:
        return None
    try:
        present = _cards(_output(program, *_QUERY), cpu)
        slices = _slices(_output(program, "-L"), present) if any(gpu.capability >= 8 for gpu in present) else []
    except (OSError, subprocess.SubprocessError):
        reason = "nvidia-smi is installed but finds no working GPU. If there is one, update its driver."
        return replace(cpu, reason=reason)
    gpus = _visible(present, slices, environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        return replace(cpu, reason=f"CUDA_VISIBLE_DEVICES hides {counted(len(present), 'GPU')}.") if present else None
    smallest = min(gpus, key=lambda gpu: gpu.memory)
    precision = min((gpu.precision for gpu in gpus), key=["fp32", "fp16", "bf16"].index)
    capability = min(gpu.capability for gpu in gpus)
    reason = f"nvidia-smi shows {counted(len(gpus), 'GPU')} of compute capability {capability}."
    if len({gpu.name for gpu in gpus}) > 1:
        reason += " They differ, so each counts as the smallest."
    free = min(gpu.free for gpu in gpus)
    found = Runtime("cuda", len(gpus), smallest.memory, cpu.platform, reason, smallest.name, precision, free, cpu.host)
    trouble = next(filter(None, (_trouble(gpu, cpu.platform) for gpu in gpus)), None)
    return found.unusable(trouble) if trouble else found


def _output(*command: str) -> list[str]:
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=30, check=True)
    return done.stdout.splitlines()


def _cards(lines: list[str], cpu: Runtime) -> list[_Gpu]:
    cards = []
    for cells in (line.split(",") for line in lines):
        if len(cells) == 6:
            index, uuid, name, total, free, capability = map(str.strip, cells)
            # A GPU that shares the host's memory reports none of its own.
            memory = int(total) * MiB if total.isdigit() else cpu.memory
            unused = int(free) * MiB if free.isdigit() else cpu.free
            cards.append(_Gpu(index, uuid, name, memory, unused, float(capability) if capability[:1].isdigit() else 0))
    return cards


def _slices(listing: list[str], cards: list[_Gpu]) -> list[_Gpu]:
    """The MIG slices. `nvidia-smi -L` lists each under its card, whose index it keeps here."""
    slices, card = [], None
    for line in listing:
        card = next((each for each in cards if line.startswith(f"GPU {each.index}:")), card)
        if card and (found := _SLICE.search(line)):
            memory = int(int(found["gigabytes"]) * 1024 * _SLICE_SHARE) * MiB
            name = f"{card.name}, a {found['gigabytes']} GB slice"
            slices.append(replace(card, uuid=found["uuid"], name=name, memory=memory, free=memory))
    return slices


def _visible(cards: list[_Gpu], slices: list[_Gpu], setting: str | None) -> list[_Gpu]:
    """CUDA's own rule: indices or UUID prefixes, up to the first that matches nothing. A slice is used alone."""
    chosen = cards if setting is None else []
    for word in (each.strip() for each in setting.split(",")) if setting is not None else ():
        by_uuid = word.startswith(("GPU-", "MIG-"))
        match = [gpu for gpu in (*cards, *slices) if (gpu.uuid.startswith(word) if by_uuid else gpu.index == word)]
        if word.startswith("MIG-"):
            return (match or slices or cards)[:1]
        if not match or match[0] in chosen:
            break
        chosen.append(match[0])
    return [each for each in slices if each.index in {gpu.index for gpu in chosen}][:1] or chosen


def _trouble(gpu: _Gpu, platform: str) -> Trouble | None:
    if torch.version.cuda and _has_kernels_for(gpu.capability):
        return None
    if torch.version.cuda:
        problem = f"this torch has no kernels for the {gpu.name}, of compute capability {gpu.capability}"
    else:
        problem = "this torch is a CPU-only build"
    if platform == "kaggle" and gpu.capability < 7.5:
        return Trouble(problem, 'Settings > Accelerator > "GPU T4 x2"')
    if 0 < gpu.capability < 5:
        return Trouble(problem, "a newer card, as no current torch supports this one")
    install = "pip install --force-reinstall torch"
    if 0 < gpu.capability < 7.5:  # CUDA 13 dropped these, and the builds for CUDA 12.6 are the ones that keep them
        return Trouble(problem, f"{install} --index-url https://download.pytorch.org/whl/cu126")
    if sys.platform == "win32":  # where PyPI has the CPU-only build
        return Trouble(problem, f"{install} --index-url https://download.pytorch.org/whl/cu130")
    return Trouble(problem, install)


def _has_kernels_for(capability: float) -> bool:
    """Machine code runs on its own generation from its version up. PTX ("compute") runs on every later card."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", flags)]
    card = round(10 * capability)
    usable = [number <= card and (kind == "compute" or number // 10 == card // 10) for kind, number in built]
    return any(usable) or not built or not card

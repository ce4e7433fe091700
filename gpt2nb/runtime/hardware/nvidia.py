"""NVIDIA's GPUs as `nvidia-smi` shows them, and whether this torch can use them. CUDA is never initialised."""

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ...display import MiB, counted
from .machine import Runtime, Trouble

_QUERY = ["--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap", "--format=csv,noheader,nounits"]
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bT(400|500|550|600|1000|1200|2000)\b|\bMX[45]50")  # fp16 gives NaN on these
_SLICE = re.compile(r"MIG (\d+c\.)?\d+g\.(?P<gigabytes>\d+)gb.*UUID: (?P<uuid>[^)]+)\)")
_SLICE_SHARE = 0.9  # of the gibibytes in a slice's name: 1g.5gb has 4.75, and 1g.12gb has 10.75
_TIMEOUT_SECONDS = 30

# Compute capabilities
_MAXWELL = 5.0  # the oldest that any current torch supports
_VOLTA = 7.0  # the first with tensor cores for fp16
_TURING = 7.5  # the oldest that CUDA 13 supports; the builds for CUDA 12.6 keep the older ones
_AMPERE = 8.0  # the first with bf16, and with MIG, which cuts a card into slices


@dataclass(frozen=True)
class _Gpu:
    index: str
    uuid: str
    name: str
    memory: int
    free: int
    capability: float
    """0 if it is not known."""

    @property
    def precision(self) -> str:
        if self.capability >= _AMPERE:
            return "bf16"
        return "fp16" if self.capability >= _VOLTA and not _NO_TENSOR_CORES.search(self.name) else "fp32"


def find_gpus(cpu: Runtime, environ: Mapping[str, str]) -> Runtime | None:
    """Find the GPUs that CUDA would use. Mixed cards each count as the smallest, in the precision of the oldest."""
    program = shutil.which("nvidia-smi", path=environ.get("PATH", ""))
    if not program:
        return None
    try:
        present = _cards(_output(program, *_QUERY), cpu)
        may_be_sliced = any(gpu.capability >= _AMPERE for gpu in present)
        slices = _slices(_output(program, "-L"), present) if may_be_sliced else []
    except (OSError, subprocess.SubprocessError):
        reason = "nvidia-smi is installed but finds no working GPU. If there is one, update its driver."
        return replace(cpu, reason=reason)
    if not present:
        return None
    gpus = _visible(present, slices, environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        return replace(cpu, reason=f"CUDA_VISIBLE_DEVICES hides {counted(len(present), 'GPU')}.")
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
    done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
    return done.stdout.decode("utf-8", "replace").splitlines()


def _cards(lines: list[str], cpu: Runtime) -> list[_Gpu]:
    """Parse the answer to `_QUERY`, which has a line for each card."""
    cards = []
    for line in lines:
        try:
            index, uuid, name, total, free, version = (cell.strip() for cell in line.split(","))
        except ValueError:  # a warning, say
            continue
        # A GPU that shares the host's memory reports none of its own.
        memory = int(total) * MiB if total.isdigit() else cpu.memory
        unused = int(free) * MiB if free.isdigit() else cpu.free
        capability = float(version) if version[:1].isdigit() else 0
        cards.append(_Gpu(index, uuid, name, memory, unused, capability))
    return cards


def _slices(listing: list[str], cards: list[_Gpu]) -> list[_Gpu]:
    """Find the MIG slices. `nvidia-smi -L` lists each under its card, whose index it keeps here."""
    slices = []
    card = None
    for line in listing:
        card = next((each for each in cards if line.startswith(f"GPU {each.index}:")), card)
        found = _SLICE.search(line)
        if card and found:
            memory = int(int(found["gigabytes"]) * 1024 * _SLICE_SHARE) * MiB
            name = f"{card.name}, a {found['gigabytes']} GB slice"
            slices.append(replace(card, uuid=found["uuid"], name=name, memory=memory, free=memory))
    return slices


def _visible(cards: list[_Gpu], slices: list[_Gpu], setting: str | None) -> list[_Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first that matches nothing.

    A slice is used alone, so a sliced card gives only its first slice.
    """
    words = [card.index for card in cards] if setting is None else [word.strip() for word in setting.split(",")]
    chosen: list[_Gpu] = []
    for word in words:
        if word.startswith("MIG-"):
            named = [each for each in slices if each.uuid.startswith(word)]
            return (named or slices or cards)[:1]
        if word.startswith("GPU-"):
            named = [card for card in cards if card.uuid.startswith(word)]
        else:
            named = [card for card in cards if card.index == word]
        if not named or named[0] in chosen:
            break
        chosen.append(named[0])
    indices = {card.index for card in chosen}
    return [each for each in slices if each.index in indices][:1] or chosen


def _trouble(gpu: _Gpu, platform: str) -> Trouble | None:
    """Say why the installed torch cannot use `gpu`, or return None if it can."""
    if torch.version.cuda and _has_kernels_for(gpu.capability):
        return None
    if torch.version.cuda:
        problem = f"this torch has no kernels for the {gpu.name}, of compute capability {gpu.capability}"
    else:
        problem = "this torch is a CPU-only build"
    if platform == "kaggle" and gpu.capability < _TURING:
        return Trouble(problem, 'Settings > Accelerator > "GPU T4 x2"')
    if 0 < gpu.capability < _MAXWELL:
        return Trouble(problem, "a newer card, as no current torch supports this one")
    install = "pip install --force-reinstall torch"
    if 0 < gpu.capability < _TURING:
        return Trouble(problem, f"{install} --index-url https://download.pytorch.org/whl/cu126")
    if sys.platform == "win32":  # where PyPI has the CPU-only build
        return Trouble(problem, f"{install} --index-url https://download.pytorch.org/whl/cu130")
    return Trouble(problem, install)


def _has_kernels_for(capability: float) -> bool:
    """Return True if this build of torch runs on a card of `capability`, or if that cannot be told."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""  # such as "sm_75 sm_80 compute_90"
    builds = re.findall(r"(sm|compute)_(\d+)", flags)
    card = round(10 * capability)
    for kind, number in builds:
        same_generation = int(number) // 10 == card // 10
        # Machine code ("sm") runs on later cards of its own generation, and PTX ("compute") on all later cards.
        if int(number) <= card and (kind == "compute" or same_generation):
            return True
    return not builds or not card

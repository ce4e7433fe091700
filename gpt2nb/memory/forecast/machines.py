"""Machines that can be planned for from anywhere."""

from dataclasses import replace

from ...display import GiB, MiB
from ...errors import Error, did_you_mean
from ...runtime.backends import TorchTpuBackend
from ...runtime.hardware.detect import TPU_GIB
from ...runtime.hardware.host import Host
from ...runtime.hardware.machine import Runtime

_GB = 10**9
_NOTEBOOKS_SHARE = GiB  # of Colab's host memory: the system, the notebook's server and its kernel
_NOTEBOOKS_SHARE_ON_BINDER = 550 * MiB
_DRIVERS_SHARE = 300 * MiB  # of a GPU's memory


def _colab(kind: str, name: str, memory: int, precision: str, host: int, cores: int) -> Runtime:
    free = memory - _DRIVERS_SHARE if kind == "cuda" else memory
    machine = Host(host, host - _NOTEBOOKS_SHARE, cores)
    return Runtime(kind, 1, memory, "colab", "", name, precision, free, machine, present=False)


_V5E = _colab("tpu", "Colab TPU v5e", int(TPU_GIB["v5e"] * GiB), "bf16", host=47 * _GB, cores=24)
_BINDER = Host(2 * GiB, 2 * GiB - _NOTEBOOKS_SHARE_ON_BINDER, cores=1)

MACHINES = {
    "colab-t4": _colab("cuda", "Colab T4", 15360 * MiB, "fp16", host=int(12.7 * _GB), cores=2),
    "kaggle-t4x2": replace(_colab("cuda", "Kaggle T4", 15360 * MiB, "fp16", 29 * _GB, 4), devices=2, platform="kaggle"),
    "l4": _colab("cuda", "Colab L4", 23034 * MiB, "bf16", host=53 * _GB, cores=12),
    "a100": _colab("cuda", "Colab A100", 40960 * MiB, "bf16", host=83 * _GB, cores=12),
    "tpu-v5e": replace(_V5E, backend=TorchTpuBackend.name),
    "binder": Runtime("cpu", 1, _BINDER.memory, "binder", "", "Binder", "fp32", _BINDER.free, _BINDER, present=False),
}
_ALIASES = {"t4": "colab-t4", "colab-l4": "l4", "colab-a100": "a100", "v5e": "tpu-v5e", "colab-tpu-v5e": "tpu-v5e"}


def named_machine(name: str | None) -> Runtime | None:
    """Return the machine of that name. None stands for this one."""
    key = machine_key(name)
    return MACHINES[key] if key else None


def machine_key(name: str | None) -> str | None:
    """Find the key in `MACHINES` for a name as a user typed it."""
    if name is None:
        return None
    key = str(name).strip().lower().replace(" ", "-")
    key = _ALIASES.get(key, key)
    if key in MACHINES:
        return key
    raise Error(
        f"There is no machine {name!r}.{did_you_mean(key, MACHINES)} The machines are: {', '.join(MACHINES)}. "
        "For another size, pass memory= as well."
    )

"""Machines that can be planned for from anywhere."""

from dataclasses import replace

from ..display import GiB, MiB
from ..errors import Error, did_you_mean
from ..runtime.backends import TorchTpuBackend
from ..runtime.detect import TPU_GIB
from ..runtime.hardware import Runtime
from ..runtime.host import Host

_GB = 10**9
_KERNEL = GiB  # of the host's memory: the system, the notebook's server and its kernel


def _colab(kind: str, name: str, memory: int, precision: str, host: int, cores: int) -> Runtime:
    free = memory - (300 * MiB if kind == "cuda" else 0)  # the driver's own
    return Runtime(
        kind, 1, memory, "colab", "", name, precision, free, Host(host, host - _KERNEL, cores), present=False
    )


_BINDER = Host(2 * GiB, 2 * GiB - 550 * MiB, 1)

MACHINES = {
    "colab-t4": _colab("cuda", "Colab T4", 15360 * MiB, "fp16", int(12.7 * _GB), 2),
    "l4": _colab("cuda", "Colab L4", 23034 * MiB, "bf16", 53 * _GB, 12),
    "a100": _colab("cuda", "Colab A100", 40960 * MiB, "bf16", 83 * _GB, 12),
    "tpu-v5e": replace(
        _colab("tpu", "Colab TPU v5e", int(TPU_GIB["v5e"] * GiB), "bf16", 47 * _GB, 24), backend=TorchTpuBackend.name
    ),
    "binder": Runtime("cpu", 1, _BINDER.memory, "binder", "", "Binder", "fp32", _BINDER.free, _BINDER, present=False),
}
_SHORT = {"t4": "colab-t4", "colab-l4": "l4", "colab-a100": "a100", "v5e": "tpu-v5e", "colab-tpu-v5e": "tpu-v5e"}


def named_machine(name: str | None) -> Runtime | None:
    return MACHINES.get(machine_key(name) or "")


def machine_key(name: str | None) -> str | None:
    if name is None:
        return None
    key = str(name).strip().lower().replace(" ", "-")
    if _SHORT.get(key, key) in MACHINES:
        return _SHORT.get(key, key)
    raise Error(
        f"There is no machine {name!r}.{did_you_mean(key, MACHINES)} The machines are: {', '.join(MACHINES)}. "
        "For another size, pass memory= as well."
    )

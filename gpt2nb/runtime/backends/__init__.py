"""The back ends. A new one is a subclass of `Backend` and one of `Worker` in a file here, and an entry in `BACKENDS`.

Code outside this folder asks a back end what it can do, never what it is called.
"""

from .base import Backend
from .eager import EagerBackend
from .torchtpu import TorchTpuBackend
from .tpu import TpuBackend
from .xla import XlaBackend

BACKENDS: dict[str, type[Backend]] = {each.name: each for each in (EagerBackend, XlaBackend, TorchTpuBackend)}

TPU_BACKENDS = {name: each for name, each in BACKENDS.items() if issubclass(each, TpuBackend)}
"""`device=` can name these. Each then runs on a TPU if there is one, and otherwise on the CPU."""

DEVICES = ("cpu", "cuda", "mps", "tpu", *TPU_BACKENDS)

LAZY_DEVICE_TYPES = frozenset(each.device_type for each in TPU_BACKENDS.values())
"""Tensors there have no memory that the host can read, and the compiler decides which of them ever exist."""


def tpu_backend() -> type[TpuBackend]:
    """Return the TPU back end that works or, failing that, the one that can be installed beside this torch."""
    working = [each for each in TPU_BACKENDS.values() if not each.trouble("tpu")]
    fitting = [each for each in TPU_BACKENDS.values() if each.suits_torch()]
    return (working or fitting or [XlaBackend])[0]


def needs_worker(device: str | None) -> bool:
    """Return True if `device` is one that the caller's own process must not claim."""
    return device == "tpu" or device in TPU_BACKENDS

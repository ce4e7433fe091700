"""From the `device` and `workers` that a user asked for to the back end that will run the work."""

import os
from dataclasses import replace

from ...errors import Error, notice
from ...settings import Settings
from .. import weight_cache
from ..backends import BACKENDS, DEVICES, TPU_BACKENDS, Backend
from ..backends.group import group_size
from .detect import detect
from .machine import Runtime


def choose_backend(device: str | None, workers: int | None, runtime: Runtime | None = None) -> Backend:
    """Return the back end for `device` and `workers`. Pass a `runtime` to plan for another machine than this one."""
    workers = Settings(workers=workers).workers  # which refuses a bad value
    if runtime is not None:
        return _backend(choose_runtime(device, runtime), workers, group=None)
    weight_cache.release()  # so that the room which generation holds counts as free
    runtime = choose_runtime(device or os.environ.get("GPT2NB_DEVICE") or None, detect())
    return _backend(runtime, workers, group_size())


def choose_runtime(device: str | None, found: Runtime) -> Runtime:
    """Return the part of the `found` hardware that `device` asks for, or refuse if it cannot be used."""
    if device is not None and device not in DEVICES:
        raise Error(f"device must be one of {', '.join(map(repr, DEVICES))}, not {device!r}.")
    if device in TPU_BACKENDS:
        chosen = found if found.kind == "tpu" else found.on_cpu()
        trouble = TPU_BACKENDS[device].trouble(chosen.kind)
        if trouble and found.present:
            raise Error(f"device={device!r} cannot work, as {trouble.problem}. Fix it with: {trouble.fix}")
        return replace(chosen, backend=device)
    if device == "cpu":
        return found.on_cpu()
    if device not in (None, found.kind):
        raise Error(f"device={device!r} was asked for, but this is: {found.name}. {found.reason} Leave `device` out.")
    if found.fix and device:
        raise Error(f"device={device!r} cannot work. {found.reason}")
    if found.fix:
        notice(f"Running on the CPU, far more slowly than need be. {found.reason}")
        return found.on_cpu()
    return found


def _backend(runtime: Runtime, workers: int | None, group: int | None) -> Backend:
    """Make the back end and check it. `group` is the size of the process group that the caller is in, if any."""
    backend_class = BACKENDS[runtime.backend]
    if group is None:
        count = backend_class.default_workers(runtime) if workers is None else max(workers, 1)
        backend = backend_class(runtime, count, inline=workers == 0)
    elif workers in (None, group):
        backend = backend_class(runtime, group, inline=True)
    else:
        raise Error(f"workers={workers}, but this process is one of a group of {group}. Leave `workers` out.")
    backend.check()
    return backend

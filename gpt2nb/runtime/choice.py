"""From the `device` and `workers` that a user asked for to the back end that will run the work."""

import os
from dataclasses import replace

from ..errors import Error, notice
from ..settings import Settings
from . import kept
from .backends import BACKENDS, BY_DEVICE, DEVICES, Backend
from .backends.group import group_size
from .detect import detect
from .hardware import Runtime


def choose_backend(device: str | None, workers: int | None, runtime: Runtime | None = None) -> Backend:
    """`runtime` describes another machine, for planning."""
    workers = Settings(workers=workers).workers
    if runtime is not None:
        return _backend(choose_runtime(device, runtime), workers, group=None)
    kept.release()  # so that the room which generation holds counts as free
    runtime = choose_runtime(device or os.environ.get("GPT2NB_DEVICE") or None, detect())
    return _backend(runtime, workers, group_size())


def choose_runtime(device: str | None, found: Runtime) -> Runtime:
    if device is not None and device not in DEVICES:
        raise Error(f"device must be one of {', '.join(map(repr, DEVICES))}, not {device!r}.")
    if device in BY_DEVICE:
        chosen = found if found.kind == "tpu" else found.on_cpu()
        if found.present and (trouble := BY_DEVICE[device].trouble(chosen.kind)):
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
    kind = BACKENDS[runtime.backend]
    if group is None:
        count = kind.default_workers(runtime) if workers is None else max(workers, 1)
        backend = kind(runtime, count, inline=workers == 0)
    elif workers in (None, group):
        backend = kind(runtime, group, inline=True)
    else:
        raise Error(f"workers={workers}, but this process is one of a group of {group}. Leave `workers` out.")
    backend.check()
    return backend

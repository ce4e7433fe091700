"""Running a language model's work where it belongs: in this process on the CPU or a GPU, and in a worker on a TPU."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from ..generation.decode import random_seed
from ..generation.device import placed
from ..model.base import CausalModel
from ..runtime.backends import needs_worker
from ..runtime.hardware.choice import choose_backend
from ..runtime.launch import run_on
from ..runtime.worker import Worker
from ..widgets.progress import counting

T = TypeVar("T")

ModelWork = Callable[..., Iterator[tuple[int, T]]]
"""It takes the module and, on a device that compiles, `sync`. It yields each result with its index, in any order."""


def computed(
    module: CausalModel,
    work: ModelWork[T],
    count: int,
    device: str | None,
    label: str = "",
    rows: int = 0,
    tokens: int = 0,
    precision: str = "fp32",
) -> list[T]:
    """Return the `count` results of `work` in order, under a bar if it has a `label`. `placed` takes the rest."""
    if needs_worker(device):
        found = run_on(choose_backend(device, 1), _on_worker, (module, work), seed=random_seed())[0]
    else:
        with placed(module, device, rows, tokens, precision) as ready:
            found = dict(counting(work(ready), count, label) if label else work(ready))
    return [found[index] for index in range(count)]


def _on_worker(worker: Worker, module: CausalModel, work: ModelWork[T]) -> dict[int, T]:
    worker.set_precision("fp32")
    return dict(work(worker.move(module).eval(), sync=worker.sync))

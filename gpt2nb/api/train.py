"""`train`: any module, dataset and loss, through the loop that `finetune` uses."""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from ..data.batches import DatasetExamples, Examples, held_out
from ..data.windows import VALIDATION_SHARE
from ..errors import Error
from ..events import Event
from ..files import checksum
from ..model.hub import Name
from ..runtime.target import choose_target
from ..settings import DIALOGUE, Settings
from ..tensorfile import tensor_content
from ..training.checkpoints import Sizes
from ..training.optimizers import OPTIMIZERS
from ..training.tasks import ModuleTask, has_own_format, state_of
from .run import Run
from .sitting import Fit, conduct

_FOR_GPT2 = ("context", "dropout", "lora", "prompt", "loss_chunk", "recompute", *DIALOGUE)
_MOST_HELD_OUT, _LEAST_TO_SPLIT, _ITEMS_COMPARED = 512, 10, 64


def train(
    module: nn.Module,
    dataset: Any,
    loss: Callable[[Any, Any], Any],
    out: Name | None = None,
    *,
    collate: Callable[[list[Any]], Any] | None = None,
    on_event: Callable[[Event], Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a copy of `module`, in worker processes, and keep the run in the folder `out`.

    `dataset` has a length and items by index, and `collate` makes a batch of a list of them. `loss(module, batch)`
    gets the module itself, never a wrapper. It returns a mean over the batch's items or, where items differ in size,
    `(sum, count)`. The same call again resumes.
    """
    asked = Settings.of(settings)
    if not isinstance(module, nn.Module):
        raise Error(f"train needs a torch.nn.Module, not {type(module).__name__}. For GPT-2 on text, use finetune.")
    if not callable(loss):
        raise Error(f"loss must be a function of (module, batch), not {type(loss).__name__}.")
    if odd := [name for name in _FOR_GPT2 if name in asked.changed()]:
        raise Error(f"{odd[0]} is a setting of finetune. train leaves what happens inside your module to you.")
    if asked.memory:
        raise Error("memory needs a forecast, which exists only for GPT-2. To use less, lower micro_batch.")
    project = _Training(module, dataset, loss, collate or default_collate, asked)
    # Unseeded weights differ in every kernel, so they name a default folder but do not stop a named one from resuming.
    salt = "" if out else f"{checksum(tensor_content(state_of(module)))['crc32']} {_digest(loss)} {_digest(collate)}"
    return conduct(project, asked, out, on_event, progress, salt)


class _Training:
    kind, data = "train", None

    def __init__(self, module: nn.Module, dataset: Any, loss: Any, collate: Any, asked: Settings) -> None:
        self.module, self.dataset, self.loss, self.collate = module, dataset, loss, collate
        self.target, self.held_out = choose_target(asked.device, asked.workers), asked.validation
        shapes = {name: list(each.shape) for name, each in state_of(module).items()}
        trained = [name for name, each in module.named_parameters() if each.requires_grad]
        share = str(self.held_out), str(self.held_out)
        self.sources = {
            "model": (type(module).__name__, _digest([shapes, trained])),
            "data": _source(dataset),
            "validation": share if isinstance(self.held_out, float | None) else _source(self.held_out),
        }

    def check_early(self, settings: Settings) -> None:
        try:
            self.collate([self.dataset[0]])
        except Exception as error:
            raise Error(f"The dataset's first item does not make a batch: {error!r}. Pass collate=.") from error

    def examples(self, settings: Settings) -> tuple[Examples, Examples | None, Settings]:
        count, held = len(self.dataset), self.held_out
        everything = DatasetExamples(self.dataset, np.arange(count), self.collate)
        if not isinstance(held, float | None):
            return everything, DatasetExamples(held, np.arange(len(held)), self.collate), settings
        wanted = (
            min(VALIDATION_SHARE * count, _MOST_HELD_OUT) * (count >= _LEAST_TO_SPLIT) if held is None else held * count
        )
        if not wanted or count < 2:
            return everything, None, settings
        chosen = held_out(count, wanted, settings.seed)
        training, validation = (replace(everything, indices=np.flatnonzero(each)) for each in (~chosen, chosen))
        return training, validation, settings

    def fit(self, settings: Settings, stored: dict[str, int], failed: Fit | None) -> Fit | None:
        """There is no forecast, so it starts with the whole batch and halves that when memory runs out."""
        rows = settings.micro_batch or stored.get("micro_batch") or self.target.share(settings.batch_size)
        if failed:
            if settings.micro_batch or settings.step_in_backward or failed.settings.micro_batch == 1:
                return None
            rows = math.ceil((failed.settings.micro_batch or 1) / 2)
        return Fit(replace(settings, micro_batch=rows), self.target.free)

    def sizes(self, settings: Settings) -> Sizes:
        weights = sum(each.nbytes for each in state_of(self.module).values()) * (1 + has_own_format(self.module))
        trained = (each for each in self.module.parameters() if each.requires_grad)
        state = sum(OPTIMIZERS[settings.optimizer].state_size(each.shape) * each.itemsize for each in trained)
        return Sizes(weights, weights, state)

    def task(self, needs_start: bool) -> ModuleTask:
        return ModuleTask(self.module, self.loss)


def _source(dataset: Any) -> tuple[str, str]:
    """Data that is in memory counts whole. Of a dataset that may have to load its items, an even sample does."""
    if isinstance(dataset, DataLoader):
        raise Error("train makes its own batches. Pass loader.dataset, with batch_size= and collate=.")
    if isinstance(dataset, IterableDataset | str) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise Error(
            f"A dataset needs a length and items by index, and a {type(dataset).__name__} has not. Pass a list."
        )
    if not len(dataset):
        raise Error("The dataset is empty, so there is nothing to train on.")
    name = f"{len(dataset)} items"
    if isinstance(dataset, list | tuple | Tensor | np.ndarray | TensorDataset):
        return name, _digest(getattr(dataset, "tensors", dataset))
    places = np.unique(np.linspace(0, len(dataset) - 1, _ITEMS_COMPARED).astype(int)).tolist()
    with torch.random.fork_rng(devices=[]):
        first, second = (_digest([dataset[place] for place in places]) for _ in range(2))
    return name, f"{len(dataset)} {first if first == second else 'drawn at random'}"


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    """Bytes that are the same in every process. Of an unknown object, that is only its type's name."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield from tensor_content({"": value})
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        for each in value:
            yield from _pieces(each)
        yield b";"
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        numbers = {k: v for k, v in {**used.globals, **used.nonlocals}.items() if isinstance(v, int | float | str)}
        yield from _pieces([value.__code__, value.__defaults__, sorted(numbers.items())])
    elif inspect.iscode(value):
        yield from _pieces([value.co_code, value.co_names, value.co_consts])
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _pieces(getattr(value, "__dict__", None))
    else:
        yield ascii(value if isinstance(value, int | float | str | bytes) else type(value).__name__).encode() + b","

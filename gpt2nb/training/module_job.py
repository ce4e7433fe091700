"""The job of `train`: any module, dataset and loss, checked and split."""

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..batching.batches import DatasetExamples, held_out
from ..batching.split import VALIDATION_SHARE
from ..errors import CannotSplit, Error
from ..model.frozen import Frozen
from ..model.linear_adapters import add_adapters, linear_layers, shape_of
from ..runs import weights
from ..runs.checkpoints import Checkpoint
from ..runs.description import Identity, RunInput
from ..runs.disks import Sizes
from ..runs.fingerprints import UNKNOWN, digest
from ..runs.module_state import has_own_format, stored_state, trainable, weights_of
from ..runs.state import TrainState
from ..runtime.hardware.choice import choose_backend
from ..runtime.hardware.machine import Runtime
from ..runtime.placement import copy_on_cpu
from ..runtime.worker import Worker, own_random_state
from ..settings import LANGUAGE, Resolved, Settings
from .defaults import resolve
from .job import Adaptation, Job, ModelInTraining, ready_to_train
from .objectives import Loss, Metrics, Objective, UserLoss
from .optimizers import OPTIMIZERS, TorchOptimizerOf, UsersOptimizer

Collate = Callable[[list[Any]], object]
Schedule = Callable[[float], float]

_MOST_HELD_OUT = 512  # items
_LEAST_TO_SPLIT = 10  # items
_FLOAT_BYTES = 4
_SCHEDULE_POINTS = 1000
_TRIED_BATCHES = 4
_TOLERANCE = 1e-4
_TOLERANCE_IN_16_BITS = 1e-2


@dataclass(frozen=True, kw_only=True, eq=False)
class ModuleJob(Job):
    call = "train"
    refused = tuple(name for name in LANGUAGE if name != "lora")

    training: DatasetExamples
    validation: DatasetExamples | None = None
    module: nn.Module = field()
    optimizer: TorchOptimizerOf | None = None
    schedule: Schedule | None = None

    @property
    def items(self) -> DatasetExamples:
        return self.training

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(self.settings, self.frozen, add_adapters)

    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        module = copy_on_cpu(self.module) if worker.in_caller else self.module
        if checkpoint:
            weights.restore_module(checkpoint, module)
        files: Callable[[], Any] = partial(weights.module_files, module)
        if self.settings.lora:
            files = partial(weights.adapted_module_files, module, weights.frozen_checksums(module))
        objective = ready_to_train(worker, module, self.adaptation, self.objective)
        rows = self.backend.share(min(self.settings.batch_size, len(self.training)))
        if self.settings.micro_batch < rows and not self.given.micro_batch:
            _require_the_same_in_halves(worker, objective, self.training, self.settings)
        return ModelInTraining(objective, files)

    def identity(self) -> Identity:
        """Return what can be known of the job exactly. What its functions compute cannot, nor what its items hold."""
        shapes = {name: list(each.shape) for name, each in weights_of(self.module).items()}
        sources = {"model": RunInput(self.name, digest([shapes, list(trainable(self.module))]))}
        for what, data in (("data", self.training.dataset), ("validation", self.given.validation)):
            if isinstance(data, Sized):
                sources[what] = RunInput(f"{len(data)} items", UNKNOWN)
            else:  # the share to hold out
                sources[what] = RunInput(str(data), str(data))
        if self.optimizer:
            made = made_optimizer(self.optimizer, self.module)
            groups = [len(group["params"]) for group in made.param_groups]
            kind = type(made).__name__
            sources["optimizer"] = RunInput(kind, digest([kind, groups]))
        if self.schedule:
            sources["schedule"] = RunInput("your own", UNKNOWN)
        if self.best:
            sources["metric for the best model"] = RunInput(self.best, self.best)
        return Identity("train", sources)

    def checkpoint_sizes(self) -> Sizes:
        if rank := self.settings.lora:
            layers = map(shape_of, linear_layers(self.module).values())
            shapes = [shape for inputs, outputs in layers for shape in ((inputs, rank), (rank, outputs))]
            adapter_bytes = _FLOAT_BYTES * sum(map(math.prod, shapes))
            state = sum(map(OPTIMIZERS[self.settings.optimizer].state_size, shapes))
            held = sum(tensor.nbytes for tensor in stored_state(self.module).values())
            return Sizes(held + adapter_bytes, adapter_bytes, _FLOAT_BYTES * state)
        copies = 2 if has_own_format(self.module) else 1
        weight_bytes = copies * sum(tensor.nbytes for tensor in stored_state(self.module).values())
        state_bytes = 0
        for weight in trainable(self.module).values():
            numbers = OPTIMIZERS[self.settings.optimizer].state_size(weight.shape)
            if weight.itemsize < _FLOAT_BYTES:  # the optimizer keeps a master of it in fp32
                numbers += weight.numel()
            state_bytes += numbers * max(_FLOAT_BYTES, weight.itemsize)
        return Sizes(weight_bytes, weight_bytes, state_bytes)

    def learning_rate(self, state: TrainState) -> float:
        if self.schedule is None:
            return super().learning_rate(state)
        return self.settings.lr * _factor(self.schedule, state.progress)


def module_job(
    module: nn.Module,
    dataset: Any,
    loss: Loss,
    machine: Runtime | None = None,
    /,
    *,
    collate: Collate | None = None,
    optimizer: str | TorchOptimizerOf | None = None,
    schedule: Schedule | None = None,
    metrics: Metrics | None = None,
    best: str | None = None,
    **settings: Any,
) -> ModuleJob:
    """Check the arguments of `train`, and make its job for this machine or, to plan for it, another."""
    own_optimizer = optimizer if callable(optimizer) else None
    given = Settings.of(settings if own_optimizer else settings | {"optimizer": optimizer})
    if isinstance(given.validation, Iterator):
        given = replace(given, validation=list(given.validation))
    _check_module(module, own_optimizer)
    _check_functions(loss, metrics, schedule)
    _check_best(best, metrics)
    _check_settings(given, own_optimizer, schedule)
    backend = choose_backend(given.device, given.workers, machine)
    training, validation = _split(dataset, collate or default_collate, given)
    return ModuleJob(
        name=type(module).__name__,
        backend=backend,
        given=given,
        settings=resolve(given, len(training), backend.workers, backend.precisions),
        training=training,
        validation=validation,
        module=module,
        frozen=_without_adapter(module) if given.lora else frozenset(),
        best=best,
        objective=partial(UserLoss, loss, metrics),
        optimizer=own_optimizer,
        make_optimizer=partial(UsersOptimizer, own_optimizer) if own_optimizer else None,
        schedule=schedule,
    )


def _without_adapter(module: nn.Module) -> frozenset[str]:
    """Return the weights that the user has frozen, unless that is all of them. Refuse a module with no other layer."""
    weights = {f"{name}.weight".lstrip("."): layer for name, layer in linear_layers(module).items()}
    by_choice = [
        name for name, layer in weights.items() if not (layer.weight.requires_grad or isinstance(layer, Frozen))
    ]
    frozen = frozenset(by_choice if trainable(module) else ())
    if not weights.keys() - frozen:
        raise Error(
            f"lora adapts linear layers, and this {type(module).__name__} has none that may learn. Leave it out."
        )
    return frozen


def _factor(schedule: Schedule, progress: float) -> float:
    factor = schedule(progress)
    if not isinstance(factor, Real | torch.Tensor) or not 0 <= float(factor) < math.inf:
        raise Error(f"schedule({progress}) must be a factor of 0 or more, not {factor!r:.60}.")
    return float(factor)


def made_optimizer(make: TorchOptimizerOf, module: nn.Module) -> torch.optim.Optimizer:
    """Make the user's optimizer for empty weights like the module's, and check that it can be used."""
    like = trainable(module).values() or [torch.empty(1, 1)]  # under LoRA, none of its own need learn
    weights = [nn.Parameter(torch.empty_like(each, device="cpu")) for each in like]
    try:
        made = make(list(weights))
    except (TypeError, ValueError) as error:
        raise Error(f"optimizer(parameters) failed: {error}. Try lambda p: torch.optim.SGD(p, lr=0.1).") from error
    if not isinstance(made, torch.optim.Optimizer) or not made.param_groups[0].get("lr"):
        raise Error(f"optimizer(parameters) must give a torch optimizer with a learning rate, not {made!r:.60}.")
    used = {id(each) for group in made.param_groups for each in group["params"]}
    if not used <= {id(each) for each in weights}:
        raise Error("optimizer(parameters) must use the parameters that it is given, since workers train a copy.")
    if isinstance(made, torch.optim.SparseAdam | torch.optim.LBFGS):
        raise Error(
            f"train gives an optimizer one dense gradient a step, which {type(made).__name__} cannot use. "
            "Pass optimizer=torch.optim.Adam, which also suits sparse layers here."
        )
    return made


def _split(dataset: Any, collate: Collate, given: Settings) -> tuple[DatasetExamples, DatasetExamples | None]:
    """Return what to train on, and what to validate on."""
    everything = _examples(dataset, collate)
    _check_first_batch(everything)
    if not isinstance(given.validation, float | None):
        return everything, _examples(given.validation, collate)

    count = len(dataset)
    if given.validation is not None:
        wanted = given.validation * count
    elif count >= _LEAST_TO_SPLIT:
        wanted = min(VALIDATION_SHARE * count, _MOST_HELD_OUT)
    else:
        wanted = 0
    if not wanted or count < 2:
        return everything, None
    is_held_out = held_out(count, wanted, given.seed)
    training = replace(everything, indices=np.flatnonzero(~is_held_out))
    validation = replace(everything, indices=np.flatnonzero(is_held_out))
    return training, validation


def _examples(dataset: Any, collate: Collate) -> DatasetExamples:
    """Return all the items of a dataset, or say why it cannot be used."""
    if isinstance(dataset, DataLoader):
        raise Error("train makes its own batches. Pass loader.dataset, with batch_size= and collate=.")
    if hasattr(dataset, "iloc") and hasattr(dataset, "columns"):
        raise Error("A DataFrame gives columns, and train needs rows. Pass a TensorDataset of its values.")
    if isinstance(dataset, tuple) and _are_inputs_and_targets(dataset):
        raise Error("A tuple of inputs and targets would be two items. Pass TensorDataset(inputs, targets).")
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | str) or not is_indexed:
        kind = type(dataset).__name__
        raise Error(f"A dataset needs a length and items by index, and a {kind} has not. Pass a list.")
    if len(dataset) == 0:
        raise Error("The dataset is empty, so there is nothing to train on.")
    return DatasetExamples(dataset, np.arange(len(dataset)), collate)


def _are_inputs_and_targets(items: tuple[Any, ...]) -> bool:
    """Return True for two arrays of one length, which differ too much to be two items."""
    if len(items) != 2 or not all(isinstance(each, torch.Tensor | np.ndarray) for each in items):
        return False
    inputs, targets = items
    return inputs.shape[:1] == targets.shape[:1] and (inputs.shape, inputs.dtype) != (targets.shape, targets.dtype)


def _check_first_batch(examples: DatasetExamples) -> None:
    try:
        with own_random_state():
            examples.collate([examples.dataset[0]])
    except Exception as error:
        raise Error(f"The dataset's first item does not make a batch: {error!r}. Pass collate=.") from error


def _check_module(module: nn.Module, own_optimizer: TorchOptimizerOf | None) -> None:
    if isinstance(module, type):
        raise Error(f"train needs a module, and {module.__name__} is a class. Make one: {module.__name__}(...).")
    if not isinstance(module, nn.Module):
        raise Error(f"train needs a torch.nn.Module, not {type(module).__name__}. For GPT-2 on text, use finetune.")
    if any(is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
        raise Error("The module has lazy layers, which have no weights yet. Call it on one batch first.")
    if any(isinstance(part, torch.jit.ScriptModule) and trainable(part) for part in module.modules()):
        raise Error("A copy of a TorchScript module does not learn. Train the plain module, and script run.model.")
    if not own_optimizer and any(weight.is_complex() for weight in trainable(module).values()):
        raise Error("gpt2nb's own optimizers take no complex weights. Pass optimizer=torch.optim.AdamW.")


def _check_functions(loss: object, metrics: object, schedule: Schedule | None) -> None:
    if not callable(loss):
        raise Error(f"loss must be a function of (module, batch), not {type(loss).__name__}.")
    if getattr(loss, "__module__", None) in (nn.MSELoss.__module__, nn.functional.__name__):
        raise Error(
            "loss must be a function of (module, batch), and torch's losses take (outputs, targets). "
            "Pass lambda module, batch: criterion(module(batch[0]), batch[1])."
        )
    if metrics is not None and not callable(metrics):
        raise Error(f"metrics must be a function of (module, batch), not {type(metrics).__name__}.")
    if schedule is not None and not callable(schedule):
        raise Error(f"schedule must be a function of the progress from 0 to 1, not {type(schedule).__name__}.")
    if schedule is not None:
        for progress in np.linspace(0, 1, _SCHEDULE_POINTS, endpoint=False).tolist():  # so that it fails now, not later
            _factor(schedule, progress)


def _check_best(best: object, metrics: Metrics | None) -> None:
    if best is None:
        return
    if not isinstance(best, str) or not best.removeprefix("-"):
        raise Error(f"best must name a metric, as in 'accuracy' or, if lower is better, '-error'. Not {best!r:.80}.")
    if metrics is None:
        raise Error(f"best={best!r} names one of your metrics, and there are none. Pass metrics=, or leave best out.")


def _check_settings(given: Settings, own_optimizer: TorchOptimizerOf | None, schedule: Schedule | None) -> None:
    """Refuse a setting that would have no effect."""
    for name in given.changed():
        if name in ModuleJob.refused:
            raise Error(f"{name} is a setting of finetune. train leaves what happens inside your module to you.")
        if own_optimizer and name in ("weight_decay", "step_in_backward"):
            raise Error(f"{name} is for gpt2nb's own optimizers. Leave it out, or name one: optimizer='adamw'.")
        if schedule and name == "warmup":
            raise Error("warmup is part of the default schedule. Leave it out, and warm up in your own.")


def _require_the_same_in_halves(
    worker: Worker, objective: Objective, examples: DatasetExamples, settings: Resolved
) -> None:
    """Refuse to cut up batches unless their loss is that of their halves, as a contrastive loss is not."""
    size = max(2, settings.micro_batch)
    in_16_bits = any(each.itemsize < 4 for each in objective.module.parameters())
    spread = np.linspace(0, len(examples) - 1, _TRIED_BATCHES * size).astype(int)
    for first in range(_TRIED_BATCHES):
        rows = spread[first::_TRIED_BATCHES].tolist()
        total, count = _measure(worker, objective, examples, rows)
        halves = [_measure(worker, objective, examples, half) for half in (rows[: size // 2], rows[size // 2 :])]
        in_halves, count_in_halves = map(sum, zip(*halves))
        tolerance = _TOLERANCE_IN_16_BITS if in_16_bits else _TOLERANCE
        difference = abs(total * count_in_halves - in_halves * count)
        if difference > tolerance * abs(total * count_in_halves) + _TOLERANCE**2:
            raise CannotSplit(
                "A whole batch does not fit in memory, and the loss of a batch is not that of its halves: it compares "
                "items, weights them or draws random numbers. Parts may learn something else, so that choice is yours: "
                f"pass micro_batch={settings.micro_batch}, or a smaller batch_size."
            )


def _measure(worker: Worker, objective: Objective, examples: DatasetExamples, rows: list[int]) -> tuple[float, float]:
    """Return the summed loss of some rows and its count. An item is augmented alike at every call."""
    objective.module.eval()
    items = []
    for row in rows:
        worker.seed_host(row)
        items.append(examples.dataset[int(examples.indices[row])])
    batch = examples.collate(items), len(items)
    measure = objective(worker.move(batch), scale=1.0)
    return float(measure.loss.detach()), float(measure.count)

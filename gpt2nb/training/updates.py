"""Update rules: how summed losses become a change of the weights.

Whether a step is finite, and by how much it is clipped, is decided on the device. So nothing is read back before the
weights have moved, and a device that compiles can run a whole step as one program.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..errors import Error
from ..model.state import is_writable, trainable
from ..runs.checkpoints import Checkpoint
from ..runtime.worker import Worker
from ..settings import Resolved
from ..tensorfile import TensorFile
from .objectives import Measure, Objective
from .optimizers import OPTIMIZERS, MakeOptimizer

_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE, _STEPS_TO_GROW = 2.0**8, 2.0**-14, 2.0**15, 200
_LONG_SUM = 2**18


class Totals(NamedTuple):
    """Of one step, over all workers."""

    skipped: float
    grad_norm: float
    loss: float
    tokens: float


@dataclass
class LossScaler:
    """What summed losses are multiplied by, to keep fp16 gradients from underflowing."""

    enabled: bool
    scale: float = 1.0
    good_steps: int = 0

    def adjust(self, skipped: bool, overflowed: bool) -> bool:
        """Returns whether the step may succeed if it is tried again."""
        if not skipped:
            self.good_steps += 1
            if self.good_steps % _STEPS_TO_GROW == 0:
                self.scale = min(2 * self.scale, _MOST_SCALE)
        if not overflowed:
            return False
        self.scale, self.good_steps = self.scale / 2, 0
        if self.scale < _LEAST_SCALE:
            self.scale = _FIRST_SCALE
            return False
        return True

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "good_steps": self.good_steps}


class Update:
    """Adds up the gradients of micro-batches and workers, divides by their count, clips, and steps."""

    def __init__(
        self, worker: Worker, objective: Objective, settings: Resolved, make_optimizer: MakeOptimizer | None = None
    ) -> None:
        self._worker, self._clip = worker, settings.clip
        self.parameters = trainable(objective.module)
        if not self.parameters:
            raise Error("The module has no parameter with requires_grad=True, so there is nothing to train.")
        make_optimizer = make_optimizer or OPTIMIZERS[settings.optimizer]
        self.optimizer = make_optimizer(self.parameters, settings.weight_decay, worker.fused_optimizer)
        fp16 = settings.precision == "fp16" or any(each.dtype == torch.float16 for each in self.parameters.values())
        scaling = fp16 and not settings.step_in_backward
        self.scaler = LossScaler(scaling, _FIRST_SCALE if scaling else 1.0)
        self._buffers = [each for each in objective.module.buffers() if is_writable(each)]
        self._prepare(objective)

    def _prepare(self, objective: Objective) -> None:
        self._sum = self._worker.gradient_sum(self.parameters, objective.one_backward)

    def restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.optimizer_file:
            self.optimizer.load_state_dict(TensorFile(checkpoint.optimizer_file))
            if self.scaler.enabled and checkpoint.scaler["scale"] != 1:
                self.scaler = LossScaler(True, **checkpoint.scaler)

    def begin(self, lr: float) -> None:
        self._lr = self._worker.scalar(lr)
        self._buffers_before = [each.clone() for each in self._buffers]
        self._start_sums()

    def _start_sums(self) -> None:
        self._sum.begin(self._worker.numbers([0, 0]))

    def backward(self, measure: Measure, last: bool) -> None:
        self._sum.backward(measure.loss * self.scaler.scale, torch.stack([measure.loss.detach(), measure.count]), last)

    @torch.no_grad()
    def step(self, signals: Tensor) -> Tensor:
        """Returns the fields of `Totals`, and then the `signals` of all workers, summed."""
        gradients, totals = self._sum.reduce(signals)
        loss, count = totals[0], totals[1]
        divisor = count * self.scaler.scale
        norm = total_norm(gradients.values()) / divisor
        skip = _not_finite(loss + norm)
        if self._clip:
            divisor = divisor * ((norm + 1e-6) / self._clip).clamp(min=1)
        self.optimizer.step(gradients, self._lr, divisor, skip)
        self._sum.clear()
        return self._finish(skip, norm, totals)

    def _finish(self, skip: Tensor, norm: Tensor, totals: Tensor) -> Tensor:
        for buffer, before in zip(self._buffers, self._buffers_before):
            buffer.copy_(torch.where(skip > 0, before, buffer))
        return torch.cat([torch.stack([skip, norm]), totals])


class UpdateInBackward(Update):
    """Steps each weight as soon as its gradient is whole, and frees that gradient. It has one micro-batch."""

    def _prepare(self, objective: Objective) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = None
            parameter.register_post_accumulate_grad_hook(partial(self._step_one, name))

    def _start_sums(self) -> None:
        self._norms: list[Tensor] = []

    def backward(self, measure: Measure, last: bool) -> None:
        self._loss, self._count = measure.loss.detach(), measure.count
        measure.loss.backward()
        for name, parameter in self.parameters.items():  # those whose gradient the chunked loss wrote itself
            self._step_one(name, parameter)

    @torch.no_grad()
    def _step_one(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            gradient, parameter.grad = parameter.grad.to_dense(), None
            self._norms.append(total_norm([gradient]) / self._count)
            self.optimizer.step({name: gradient}, self._lr, self._count, _not_finite(self._loss + self._norms[-1]))

    @torch.no_grad()
    def step(self, signals: Tensor) -> Tensor:
        norm = vector_norm(torch.stack(self._norms))
        totals = torch.cat([torch.stack([self._loss, self._count]), signals])
        return self._finish(_not_finite(self._loss + norm), norm, totals)


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """In fp32. A CPU adds a tensor up in one run, which is off by 0.4% for the embedding, so there rows go first."""
    parts = [each.float() if each.itemsize < 4 else each for each in tensors]
    parts = [vector_norm(each, dim=-1) if each.is_cpu and each.numel() > _LONG_SUM else each for each in parts]
    return vector_norm(torch.stack(torch._foreach_norm(parts))).float()


def _not_finite(value: Tensor) -> Tensor:
    """1.0 or 0.0, which is the form that torch's fused optimizers take."""
    return (~value.isfinite()).float()

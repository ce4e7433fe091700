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
from ..runs.checkpoints import Checkpoint
from ..runs.module_state import is_writable, trainable
from ..runtime.worker import Worker
from ..settings import Resolved
from ..tensorfile import TensorFile
from .objectives import Measure, Objective
from .optimizers import OPTIMIZERS, MakeOptimizer

_FIRST_SCALE = 2.0**8
_LEAST_SCALE = 2.0**-14  # the smallest normal number in fp16
_MOST_SCALE = 2.0**15  # the largest power of two in fp16
_STEPS_TO_GROW = 200
_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_LONG_SUM = 2**18  # numbers


class Totals(NamedTuple):
    """The figures of one step, over all workers."""

    skipped: float
    grad_norm: float
    loss: float
    tokens: float


@dataclass
class LossScaler:
    """Chooses what summed losses are multiplied by, to keep fp16 gradients from underflowing."""

    enabled: bool
    scale: float = 1.0
    good_steps: int = 0

    def adjust(self, skipped: bool, overflowed: bool) -> bool:
        """Halve the scale after an overflow, and double it now and then. Return True if the step is worth a retry."""
        if not skipped:
            self.good_steps += 1
            if self.good_steps % _STEPS_TO_GROW == 0:
                self.scale = min(2 * self.scale, _MOST_SCALE)
        if not overflowed:
            return False
        self.scale /= 2
        self.good_steps = 0
        if self.scale < _LEAST_SCALE:  # then the scale is not the cause
            self.scale = _FIRST_SCALE
            return False
        return True

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "good_steps": self.good_steps}


class Update:
    """Adds up the gradients of micro-batches and workers, divides by their count, clips, and steps.

    One step is `begin`, then `backward` for each micro-batch, and then `step`.
    """

    def __init__(
        self, worker: Worker, objective: Objective, settings: Resolved, make_optimizer: MakeOptimizer | None = None
    ) -> None:
        self._worker = worker
        self._clip = settings.clip
        self.parameters = trainable(objective.module)
        if not self.parameters:
            raise Error("The module has no parameter with requires_grad=True, so there is nothing to train.")
        make_optimizer = make_optimizer or OPTIMIZERS[settings.optimizer]
        self.optimizer = make_optimizer(self.parameters, settings.weight_decay, worker.fused_optimizer)
        fp16 = settings.precision == "fp16" or any(each.dtype == torch.float16 for each in self.parameters.values())
        scaling = fp16 and not settings.step_in_backward
        self.scaler = LossScaler(scaling, _FIRST_SCALE if scaling else 1.0)
        self._buffers = [each for each in objective.module.buffers() if is_writable(each)]
        self._used: set[str] = set()  # the weights that got a gradient in this step, on this worker
        self._prepare(objective)

    def _prepare(self, objective: Objective) -> None:
        self._gradient_sum = self._worker.gradient_sum(self.parameters, objective.one_backward)
        self._tracks_use = not objective.uses_every_weight
        if self._tracks_use:
            for name, parameter in self.parameters.items():
                parameter.register_post_accumulate_grad_hook(partial(_note_use, self._used, name))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the state of the optimizer and the loss scaler, if the checkpoint has them."""
        if not checkpoint.optimizer_file:
            return
        self.optimizer.load_state_dict(TensorFile(checkpoint.optimizer_file))
        stored = checkpoint.manifest["scaler"]
        if self.scaler.enabled and stored["scale"] != 1:  # 1 is what a run in another precision stores
            self.scaler = LossScaler(True, **stored)

    def begin(self, lr: float) -> None:
        self._lr = self._worker.scalar(lr)
        self._buffers_before = [each.clone() for each in self._buffers]
        self._start_sums()

    def _start_sums(self) -> None:
        self._used.clear()
        self._gradient_sum.begin(self._worker.numbers([0, 0]))  # the loss and its count

    def backward(self, measure: Measure, last: bool) -> None:
        """Add one micro-batch's gradients, loss and count to the step's sums."""
        scaled_loss = measure.loss * self.scaler.scale
        totals = torch.stack([measure.loss.detach(), measure.count])
        self._gradient_sum.backward(scaled_loss, totals, last)  # scaled_loss.backward(), as this device does it best

    @torch.no_grad()
    def step(self, signals: Tensor) -> Tensor:
        """Move the weights. Return the fields of `Totals`, followed by the `signals` of all workers, summed."""
        gradients, sums = self._reduce(signals)
        loss = sums[0]
        count = sums[1]  # and the signals follow
        divisor = count * self.scaler.scale  # turns summed, scaled gradients into their mean
        norm = _total_norm(gradients.values()) / divisor
        skip = _not_finite(loss + norm)
        if self._clip:
            clip_factor = ((norm + _CLIP_EPSILON) / self._clip).clamp(min=1)
            divisor = divisor * clip_factor
        self.optimizer.step(gradients, self._lr, divisor, skip)
        self._gradient_sum.clear()
        return self._finish(skip, norm, sums)

    def _reduce(self, signals: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Sum over the workers. As in torch, a weight that no worker used is left out, and so does not decay."""
        if not self._tracks_use:
            return self._gradient_sum.reduce(signals)
        used: list[float] = [name in self._used for name in self.parameters]
        gradients, sums = self._gradient_sum.reduce(torch.cat([signals, self._worker.numbers(used)]))
        if self._worker.size > 1 and not all(used):  # only then must the device be asked
            used = sums[-len(used) :].tolist()
        wanted = {name: gradients[name] for name, is_used in zip(self.parameters, used) if is_used}
        return wanted or gradients, sums[: -len(used)]

    def _finish(self, skip: Tensor, norm: Tensor, sums: Tensor) -> Tensor:
        """Undo what a skipped step did to buffers, such as batch norm's, and pack the step's figures."""
        for buffer, before in zip(self._buffers, self._buffers_before):
            buffer.copy_(torch.where(skip > 0, before, buffer))
        return torch.cat([torch.stack([skip, norm]), sums])


class UpdateInBackward(Update):
    """Steps each weight as soon as its gradient is whole, and frees that gradient. It has one micro-batch."""

    def _prepare(self, objective: Objective) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = None
            parameter.register_post_accumulate_grad_hook(partial(self._step_one, name))

    def _start_sums(self) -> None:
        self._norms: list[Tensor] = []

    def backward(self, measure: Measure, last: bool) -> None:
        self._loss = measure.loss.detach()
        self._count = measure.count
        measure.loss.backward()
        for name, parameter in self.parameters.items():  # those whose gradient the chunked loss wrote itself
            self._step_one(name, parameter)

    @torch.no_grad()
    def _step_one(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        gradient = parameter.grad.to_dense()
        parameter.grad = None
        norm = _total_norm([gradient]) / self._count
        self._norms.append(norm)
        self.optimizer.step({name: gradient}, self._lr, self._count, _not_finite(self._loss + norm))

    @torch.no_grad()
    def step(self, signals: Tensor) -> Tensor:
        norm = vector_norm(torch.stack(self._norms))
        totals = torch.cat([torch.stack([self._loss, self._count]), signals])
        return self._finish(_not_finite(self._loss + norm), norm, totals)


def _note_use(used: set[str], name: str, _: Tensor) -> None:
    used.add(name)


def _total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Return the norm of all the tensors together, in fp32."""
    parts = [each.float() if each.itemsize < 4 else each for each in tensors]
    # A CPU adds up a tensor in one long sum, which is off by 0.4% for the embedding. So there each row is summed first.
    parts = [vector_norm(each, dim=-1) if each.is_cpu and each.numel() > _LONG_SUM else each for each in parts]
    return vector_norm(torch.stack(torch._foreach_norm(parts))).float()


def _not_finite(value: Tensor) -> Tensor:
    """Return 1.0 or 0.0, which is the form that torch's fused optimizers take."""
    return (~value.isfinite()).float()

"""Update rules: how summed losses become a change of the weights."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import Error
from ..runtime.target import Target
from ..runtime.worker import Worker
from ..settings import Settings
from .optimizers import OPTIMIZERS, squares

_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE, _STEPS_TO_GROW = 2.0**8, 2.0**-14, 2.0**15, 200


def settled(asked: Settings, examples: int, target: Target) -> Settings:
    """With the defaults that follow from the data's size and from the device, or an error if they conflict."""
    settings, precision = asked.with_defaults(examples), target.runtime.precision
    if settings.step_in_backward and precision == "fp16":
        precision = "fp32"
    settings = replace(settings, precision=asked.precision or precision)
    if settings.precision == "fp16" and target.backend == "xla":
        raise Error("XLA has no fp16. Pass precision='bf16', which needs no scaling.")
    if settings.step_in_backward and (conflict := _in_backward_conflict(settings, target.workers)):
        raise Error(f"step_in_backward=True {conflict}.")
    return settings


def _in_backward_conflict(settings: Settings, workers: int) -> str | None:
    """Why these settings cannot step inside the backward pass, where no whole gradient ever exists."""
    if workers > 1:
        return f"cannot add up the gradients of {workers} workers. Pass workers=1"
    if settings.micro_batch and settings.batch_size and settings.micro_batch < settings.batch_size:
        return "cannot accumulate over micro-batches. Lower batch_size in place of micro_batch"
    if settings.precision == "fp16":
        return "cannot take back a step that overflows in fp16. Pass precision='bf16' or 'fp32'"
    return "cannot clip by the norm of all gradients. Leave `clip` out" if settings.clip else None


class Update:
    """Adds up the gradients of micro-batches and workers, divides by their count, clips, and steps."""

    def __init__(self, worker: Worker, module: nn.Module, settings: Settings) -> None:
        self._worker, self._clip = worker, settings.clip
        self.parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
        if not self.parameters:
            raise Error("The module has no parameter with requires_grad=True, so there is nothing to train.")
        self.optimizer = OPTIMIZERS[settings.optimizer](self.parameters, settings.weight_decay, worker.compiles)
        self._scaling = settings.precision == "fp16"
        self.scale = _FIRST_SCALE if self._scaling else 1.0
        """What summed losses are multiplied by, to keep fp16 gradients from underflowing."""
        self.good_steps = 0
        self._buffers = list(module.buffers())
        self._prepare()

    def _prepare(self) -> None:
        for parameter in self.parameters.values():  # kept for good, so that every micro-batch runs the same graph
            parameter.grad = torch.zeros_like(parameter)

    @property
    def gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.parameters.items() if each.grad is not None}

    def restore(self, scale: float, good_steps: int) -> None:
        if self._scaling and scale != 1:
            self.scale, self.good_steps = scale, good_steps

    def begin(self, lr: float) -> None:
        self._lr = self._worker.scalar(lr)
        self._buffers_before = [each.clone() for each in self._buffers]

    def backward(self, loss: Tensor, count: Tensor) -> None:
        (loss * self.scale).backward()

    def reduce(self, totals: Tensor) -> Tensor:
        """Sum the gradients and `totals` over the workers, in one collective. Returns the summed gradient's norm."""
        gradients = list(self.gradients.values())
        self._worker.add_up([*gradients, totals])
        return torch.stack([squares(each, -1).sum().float() for each in gradients]).sum().sqrt() / self.scale

    def apply(self, count: float, norm: float) -> None:
        """`norm` is that of the mean gradient."""
        clipping = min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0
        factor, gradients = self._worker.scalar(clipping / (self.scale * count)), self.gradients
        self.optimizer.step({name: each.mul_(factor) for name, each in gradients.items()}, self._lr)
        self._clear()
        self.good_steps += 1
        if self._scaling and self.good_steps % _STEPS_TO_GROW == 0:
            self.scale = min(2 * self.scale, _MOST_SCALE)

    def discard(self, loss: float) -> bool:
        """Undo a step that was not finite. Returns whether it may succeed if it is tried again, at a lower scale."""
        self._clear()
        for buffer, before in zip(self._buffers, self._buffers_before):
            buffer.copy_(before)
        if not self._scaling or not math.isfinite(loss):
            return False
        self.scale, self.good_steps = self.scale / 2, 0
        if self.scale < _LEAST_SCALE:
            self.scale = _FIRST_SCALE
            return False
        return True

    def _clear(self) -> None:
        for gradient in self.gradients.values():
            gradient.zero_()


class UpdateInBackward(Update):
    """Steps each weight as soon as its gradient is whole, and frees that gradient."""

    def _prepare(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = None
            parameter.register_post_accumulate_grad_hook(partial(self._step_one, name))

    def backward(self, loss: Tensor, count: Tensor) -> None:
        self._count, self._square = count, torch.zeros_like(count)
        if math.isfinite(float(loss.detach() / count)):  # there is no undoing it later
            loss.backward()
            for name in self.gradients:  # those that the chunked loss wrote itself
                self._step_one(name, self.parameters[name])

    def _step_one(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            gradient = parameter.grad.to_dense().nan_to_num_(0, 0, 0)
            self._square += squares(gradient, -1).sum()
            self.optimizer.step({name: gradient.div_(self._count)}, self._lr)
            parameter.grad = None

    def reduce(self, totals: Tensor) -> Tensor:
        return self._square.sqrt()

    def _clear(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


def update_rule(worker: Worker, module: nn.Module, settings: Settings) -> Update:
    return (UpdateInBackward if settings.step_in_backward else Update)(worker, module, settings)

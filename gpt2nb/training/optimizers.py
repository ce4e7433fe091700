"""AdamW and Adafactor, on any subset of the weights, and the user's own. Ours read no value back from the device."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim.adamw import adamw

from ..errors import Error
from ..tensorfile import TensorFile

Rate = Tensor | float
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class Optimizer(ABC):
    """Its state exists from the start, by name, so it is stored and restored like weights.

    A weight in half precision would round small steps away. So it has a master in fp32, which is what moves.
    """

    def __init__(self, parameters: Mapping[str, Tensor], weight_decay: float, fused: bool) -> None:
        self.weight_decay, self.fused = weight_decay, fused
        self._halves = {name: each for name, each in parameters.items() if each.itemsize < 4}
        masters = {name: nn.Parameter(each.detach().float()) for name, each in self._halves.items()}
        self.weights = {**parameters, **masters}
        self.state: dict[str, Tensor] = {f"{name}.master": each for name, each in masters.items()}
        for name, weight in self.weights.items():
            self.state[f"{name}.step"] = torch.zeros((), device=weight.device)
            for part, shape in self.moments(weight.shape).items():
                self.state[f"{name}.{part}"] = weight.new_zeros(shape)

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        """The shapes of what is kept for a weight of this shape."""
        return {}

    @classmethod
    def state_size(cls, shape: Sequence[int]) -> int:
        """How many numbers that is."""
        return sum(map(math.prod, cls.moments(shape).values()))

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        """Move each named weight by its `gradient / divisor`, unless `skip` is 1. It overwrites `gradients`."""
        halves = [name for name in gradients if name in self._halves]
        self._step({**gradients, **{name: gradients[name].float() for name in halves}}, lr, divisor, skip)
        for name in halves:
            self._halves[name].copy_(self.weights[name])

    @abstractmethod
    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        return self.state

    @torch.no_grad()
    def load_state_dict(self, stored: TensorFile) -> None:
        """What a file lacks, such as a master, keeps its first value."""
        for name in filter(stored.__contains__, self.state):
            stored.read_into(name, self.state[name])


MakeOptimizer = Callable[[Mapping[str, Tensor], float, bool], Optimizer]


def _usable(gradient: Tensor, divisor: Tensor, skip: Tensor) -> Tensor:
    """The mean gradient, or zeros for a skipped step, in place."""
    return gradient.div_(divisor).masked_fill_(skip > 0, 0)


class AdamW(Optimizer):
    """Only matrices decay."""

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        return {"mean": shape, "square": shape}

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        matrices = {name: each for name, each in gradients.items() if each.dim() > 1}
        vectors = {name: each for name, each in gradients.items() if each.dim() <= 1}
        step = self._fused_step if self.fused else self._plain_step
        for group, decay in ((matrices, self.weight_decay), (vectors, 0.0)):
            if group:
                step(group, lr, decay, divisor, skip)

    def _fused_step(
        self, gradients: Mapping[str, Tensor], lr: Rate, decay: float, divisor: Tensor, skip: Tensor
    ) -> None:
        means, squares, steps = ([self.state[f"{n}.{part}"] for n in gradients] for part in ("mean", "square", "step"))
        adamw(
            [self.weights[name] for name in gradients],
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=_BETA1,
            beta2=_BETA2,
            lr=lr,
            weight_decay=decay,
            eps=_EPSILON,
            maximize=False,
        )

    def _plain_step(
        self, gradients: Mapping[str, Tensor], lr: Rate, decay: float, divisor: Tensor, skip: Tensor
    ) -> None:
        taken = 1 - skip
        rate, new_mean, new_square = lr * taken, (1 - _BETA1) * taken, (1 - _BETA2) * taken
        for name, gradient in gradients.items():
            mean, square, step = (self.state[f"{name}.{part}"] for part in ("mean", "square", "step"))
            gradient, step = _usable(gradient, divisor, skip), step.add_(taken).clamp(min=1)
            mean.mul_(1 - new_mean).add_(gradient * new_mean)
            square.mul_(1 - new_square).add_(gradient.square_().mul_(new_square))
            spread = (square / (1 - _BETA2**step)).sqrt_().add_(_EPSILON)
            self.weights[name].mul_(1 - rate * decay).sub_((mean / spread).mul_(rate / (1 - _BETA1**step)))


class Adafactor(Optimizer):
    """Shazeer and Stern (2018), without momentum and with an outside learning rate.

    A matrix keeps the mean square of each row and column only. The gradient becomes the update in place. torch's own
    Adafactor reads values back from the device, which would cut a compiled step at every weight.
    """

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        if len(shape) < 2:
            return {"square": shape}
        return {"rows": (*shape[:-1], 1), "columns": (*shape[:-2], 1, shape[-1])}

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        taken = 1 - skip
        rate = lr * taken
        for name, gradient in gradients.items():
            weight, update = self.weights[name], _usable(gradient, divisor, skip)
            newness = taken * self.state[f"{name}.step"].add_(taken).clamp(min=1) ** -0.8
            if update.dim() < 2:
                update.mul_(self._average(f"{name}.square", update.square(), newness).rsqrt())
            else:
                rows = self._average(f"{name}.rows", _squares(update, -1) / update.shape[-1], newness)
                columns = self._average(f"{name}.columns", _squares(update, -2) / update.shape[-2], newness)
                update.mul_(rows.rsqrt() * rows.mean(-2, keepdim=True).sqrt()).mul_(columns.rsqrt())
                weight.mul_(1 - rate * self.weight_decay)
            root_mean_square = (_squares(update, -1).sum() / update.numel()).sqrt()
            weight.sub_(update.mul_(rate / root_mean_square.clamp(min=1)))

    def _average(self, key: str, square: Tensor, newness: Tensor) -> Tensor:
        return self.state[key].mul_(1 - newness).add_((square + 1e-30) * newness).clamp(min=1e-30)


def _squares(tensor: Tensor, dim: int) -> Tensor:
    """The sums of squares along `dim`, with no temporary of the tensor's size."""
    return vector_norm(tensor, dim=dim, keepdim=True).square()


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adafactor": Adafactor}

TorchOptimizerOf = Callable[[list[Tensor]], torch.optim.Optimizer]


class UsersOptimizer(Optimizer):
    """Any of torch's kind. The rates of its groups keep their proportion to the first group's."""

    _EXTRAS = "extras.json"

    def __init__(
        self, make: TorchOptimizerOf, parameters: Mapping[str, Tensor], weight_decay: float, fused: bool
    ) -> None:
        super().__init__(parameters, weight_decay, fused)
        self._inner = make(list(self.weights.values()))
        self._storable = False
        first = float(self._inner.param_groups[0]["lr"])
        self._proportions = [float(group["lr"]) / first for group in self._inner.param_groups]

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        if skip:
            return
        for group, proportion in zip(self._inner.param_groups, self._proportions):
            group["lr"] = proportion * float(lr)
        held = {name: weight.grad for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.grad = gradients[name].div_(divisor) if name in gradients else None
        self._inner.step()
        for name, weight in self.weights.items():
            weight.grad = held[name]
        if not self._storable:
            self._storable = bool(self.state_dict())  # which raises now, and not at the end of the run

    def state_dict(self) -> dict[str, Tensor]:
        """Its tensors by their place, and all else as JSON in one more."""
        tensors = dict(self.state)

        def by_place(tensor: object) -> object:
            if not isinstance(tensor, Tensor):
                raise Error(f"The optimizer's state holds a {type(tensor).__name__}, which cannot be stored safely.")
            tensors[place := f"state.{len(tensors)}"] = tensor
            return {"tensor": place}

        text = json.dumps(self._inner.state_dict(), default=by_place)
        return tensors | {self._EXTRAS: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def load_state_dict(self, stored: TensorFile) -> None:
        super().load_state_dict(stored)
        text = stored[self._EXTRAS].numpy().tobytes()
        saved = json.loads(text, object_hook=lambda each: stored[each["tensor"]] if each.keys() == {"tensor"} else each)
        saved["state"] = {int(index) if index.isdigit() else index: each for index, each in saved["state"].items()}
        self._inner.load_state_dict(saved)

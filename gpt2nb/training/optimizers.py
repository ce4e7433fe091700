"""AdamW and Adafactor, on any subset of the weights. Neither reads a value back from the device."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.adamw import adamw


class Optimizer:
    """All of its state exists from the start, by name, so it is stored and restored like weights."""

    def __init__(self, parameters: Mapping[str, Tensor], weight_decay: float, compiles: bool) -> None:
        self.parameters, self.weight_decay, self.compiles = parameters, weight_decay, compiles
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            self.state[f"{name}.step"] = torch.zeros((), device=parameter.device)
            for part, shape in self.moments(parameter.shape).items():
                self.state[f"{name}.{part}"] = parameter.new_zeros(shape)

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        """The shapes of what is kept for a weight of this shape."""
        raise NotImplementedError

    @classmethod
    def state_size(cls, shape: Sequence[int]) -> int:
        """How many numbers that is."""
        return sum(map(math.prod, cls.moments(shape).values()))

    def step(self, gradients: Mapping[str, Tensor], lr: Tensor | float) -> None:
        """Update the weights that `gradients` names, and overwrite those gradients. Only matrices decay."""
        raise NotImplementedError


class AdamW(Optimizer):
    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        return {"mean": shape, "square": shape}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: Tensor | float) -> None:
        for decays in (True, False):
            names = [name for name in gradients if (self.parameters[name].dim() > 1) == decays]
            means, squares, steps = ([self.state[f"{n}.{part}"] for n in names] for part in ("mean", "square", "step"))
            adamw(
                [self.parameters[name] for name in names],
                [gradients[name] for name in names],
                means,
                squares,
                [],
                steps,
                foreach=False,
                fused=not self.compiles,
                capturable=self.compiles,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=lr,
                weight_decay=self.weight_decay if decays else 0.0,
                eps=1e-8,
                maximize=False,
            )


class Adafactor(Optimizer):
    """Shazeer and Stern (2018), without momentum and with an outside learning rate.

    A matrix keeps the mean square of each row and column only. The gradient becomes the update in place.
    """

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        if len(shape) < 2:
            return {"square": shape}
        return {"rows": (*shape[:-1], 1), "columns": (*shape[:-2], 1, shape[-1])}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: Tensor | float) -> None:
        for name, update in gradients.items():
            parameter, newness = self.parameters[name], self.state[f"{name}.step"].add_(1) ** -0.8

            def averaged(part: str, square: Tensor, name: str = name, newness: Tensor = newness) -> Tensor:
                return self.state[f"{name}.{part}"].mul_(1 - newness).add_((square + 1e-30) * newness)

            if update.dim() < 2:
                update.mul_(averaged("square", update.square()).rsqrt())
            else:
                rows = averaged("rows", squares(update, -1) / update.shape[-1])
                columns = averaged("columns", squares(update, -2) / update.shape[-2])
                update.mul_(rows.rsqrt() * rows.mean(-2, keepdim=True).sqrt()).mul_(columns.rsqrt())
                parameter.mul_(1 - lr * self.weight_decay)
            root_mean_square = (squares(update, -1).sum() / update.numel()).sqrt()
            parameter.sub_(update.mul_(lr / root_mean_square.clamp(min=1)))


def squares(tensor: Tensor, dim: int) -> Tensor:
    """The sums of squares along `dim`, with no temporary of the tensor's size."""
    return vector_norm(tensor, dim=dim, keepdim=True).square()


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adafactor": Adafactor}

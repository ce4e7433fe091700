"""Adding up one step's gradients, over its micro-batches and over the workers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor


class GradientSum:
    """The plain way: autograd adds into each `.grad`, and one collective follows. Back ends have faster ones.

    A step is `begin`, then `backward` for each micro-batch, then `reduce`, and `clear` once the gradients are used.
    """

    def __init__(self, parameters: Mapping[str, Tensor], all_reduce: Callable[[Sequence[Tensor]], None]) -> None:
        self.parameters, self._all_reduce = parameters, all_reduce
        self._allocate()

    def _allocate(self) -> None:
        for parameter in self.parameters.values():  # kept for good, so that every micro-batch runs the same graph
            parameter.grad = torch.zeros_like(parameter)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.parameters.items() if each.grad is not None}

    def begin(self, totals: Tensor) -> None:
        """`totals` is zeros, to which each micro-batch adds its figures."""
        self._totals = totals

    def backward(self, loss: Tensor, figures: Tensor, last: bool) -> None:
        loss.backward()
        self._totals = self._totals + figures

    def reduce(self, signals: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The gradients by name, and the totals followed by `signals`, all summed over the workers."""
        gradients, totals = self._gradients(), torch.cat([self._totals, signals])
        self._all_reduce([*gradients.values(), totals])
        return gradients, totals

    def clear(self) -> None:
        torch._foreach_zero_(list(self._gradients().values()))

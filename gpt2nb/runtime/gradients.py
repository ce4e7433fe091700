"""Adding up one step's gradients, over its micro-batches and over the workers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor


class GradientSum:
    """Lets autograd add into each `.grad`, then sums over the workers at once. Back ends have faster subclasses.

    A step is `begin`, then `backward` for each micro-batch, then `reduce`, and `clear` once the gradients are used.
    """

    def __init__(self, parameters: Mapping[str, Tensor], all_reduce: Callable[[Sequence[Tensor]], None]) -> None:
        self.parameters = parameters
        self._all_reduce = all_reduce
        self._allocate()

    def _allocate(self) -> None:
        for parameter in self.parameters.values():  # kept for good, so that every micro-batch runs the same graph
            parameter.grad = torch.zeros_like(parameter)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.parameters.items() if each.grad is not None}

    def begin(self, totals: Tensor) -> None:
        """Start a step. `totals` is a vector of zeros, to which each micro-batch adds its figures, such as its loss."""
        self._totals = totals

    def backward(self, loss: Tensor, figures: Tensor, last: bool) -> None:
        """Add one micro-batch's gradients and figures. `last` says that no other follows in this step."""
        loss.backward()
        self._totals = self._totals + figures

    def reduce(self, signals: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the gradients by name, and the totals followed by `signals`, all summed over the workers."""
        gradients = self._gradients()
        totals = torch.cat([self._totals, signals])
        self._all_reduce([*gradients.values(), totals])
        return gradients, totals

    def clear(self) -> None:
        torch._foreach_zero_(list(self._gradients().values()))

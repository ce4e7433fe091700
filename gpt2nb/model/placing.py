"""Holding a frozen model as an accelerator uses it best: cast once to fp16, and with its tables left on the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..tensorfile import Deferred
from .base import CausalModel
from .frozen import matrices
from .quantize import LONGEST_SUM


class _Lost(NamedTuple):
    """The few numbers of a bf16 weight that are too small for fp16 to hold exactly."""

    places: Tensor
    values: Tensor


def multiplied_layers(module: CausalModel) -> list[nn.Module]:
    """Return the layers whose weights go into products: the blocks' matrices, and the output layer."""
    return [*matrices(module).values(), module.embeddings[-1]]


def leave_tables_on_host(module: CausalModel) -> None:
    """Mark the frozen tables, so that moving the model leaves them. Only the rows that are looked up then travel."""
    for table in module.tables:
        vars(table)["stays_on_host"] = True


@torch.no_grad()
def hold_in_fp16(module: CausalModel) -> None:
    """Cast the frozen bf16 weights for a card that multiplies in fp16. `as_before` gives them back exactly."""
    for layer in multiplied_layers(module):
        exact = layer.get_parameter("weight")
        if exact.dtype == torch.bfloat16:
            half = exact.half()
            pairs = zip(exact.split(LONGEST_SUM), half.split(LONGEST_SUM))
            is_changed = torch.cat([before != after.bfloat16() for before, after in pairs])
            places = is_changed.flatten().nonzero()[:, 0]
            vars(layer)["lost_in_fp16"] = _Lost(places.cpu(), exact.flatten()[places].cpu())
            layer.weight = nn.Parameter(half, requires_grad=False)


def as_before(layer: nn.Module, weight: Tensor | Deferred) -> Tensor | Deferred:
    """Return a layer's weight as it was before any `hold_in_fp16`."""
    lost = vars(layer).get("lost_in_fp16")
    if lost is None:
        return weight

    def pieces() -> Iterator[Tensor]:
        parts = weight.pieces() if isinstance(weight, Deferred) else [weight.detach()]
        exact = torch.cat([part.bfloat16().cpu() for part in parts])
        exact.view(-1)[lost.places] = lost.values
        yield exact

    return Deferred(tuple(weight.shape), torch.bfloat16, pieces)

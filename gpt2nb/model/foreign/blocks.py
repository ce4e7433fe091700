"""Running transformers' layers as blocks that take and give one tensor, as recomputing and compiling need."""

from collections.abc import Callable, Collection, MutableMapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..fusing import fused_block
from ..products import guarded_from_overflow, narrowed
from ..quantize import compute_dtype


@dataclass
class Call:
    """What the body passes to a layer besides the hidden states, and whatever else the layer gives back."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    others: tuple[object, ...] | None = None

    @classmethod
    def through(cls, block: Callable[..., Tensor], hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        """Take the body's call of a layer, and run `block` for it."""
        call = cls(args, kwargs)
        after = block(hidden_states, call)
        return after if call.others is None else (after, *call.others)

    @property
    def carries_gradients(self) -> bool:
        """Whether a gradient may reach or leave the layer by another way than the hidden states."""
        given = (*self.args, *self.kwargs.values())
        return any(isinstance(each, MutableMapping) or getattr(each, "requires_grad", False) for each in given)


class WrappedLayer(nn.Module):
    """One of transformers' layers as a block. In fp16, it is guarded from overflow if its `number` is in `guarded`."""

    def __init__(self, layer: nn.Module, number: int, guarded: set[int]) -> None:
        super().__init__()
        self.layer = layer
        self._number = number
        self._guarded = guarded

    def __call__(self, x: Tensor, call: Call) -> Tensor:  # and not `forward`, since hooks are for the layer
        is_guarded = self._number in self._guarded and compute_dtype(x) == torch.float16
        with guarded_from_overflow(x) if is_guarded else nullcontext():
            result = fused_block(self.layer, x.float() if is_guarded else x, *call.args, **_narrow(call.kwargs, x))
        if isinstance(result, Tensor):
            return result
        call.others = tuple(result[1:])
        return result[0]

    def guarded_if_needed(self: Any, x: Tensor, call: Call) -> Tensor:
        """Run the block. If a guard cures an overflow in it, keep that guard."""
        after = self(x, call)
        if self._number in self._guarded or after.isfinite().all():
            return after
        self._guarded.add(self._number)
        after = self(x, call)
        if not after.isfinite().all():
            self._guarded.discard(self._number)
        return after


def _narrow(kwargs: dict[str, object], x: Tensor) -> dict[str, object]:
    """Give a GPU the rotations in the products' type, as in a model of 16 bits. In fp32 they would widen every head."""
    rotations = kwargs.get("position_embeddings")
    if not x.is_cuda or not isinstance(rotations, tuple):
        return kwargs
    return kwargs | {"position_embeddings": tuple(map(narrowed, rotations))}


class StandIn:
    """Takes the place of a module in one call of the body. It has that module's attributes."""

    def __init__(self, module: nn.Module, function: Callable[..., object]) -> None:
        self._module = module
        self._function = function

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(*args, **kwargs)


class _LastResult:
    """A hook that notes what a layer gave back beside the hidden states."""

    others: tuple[object, ...] | None = None

    def __call__(self, layer: nn.Module, args: object, result: Any) -> None:
        self.others = None if isinstance(result, Tensor) else (None,) * (len(result) - 1)


class _Skipped(nn.Module):
    """Takes the place of a layer for good. It has no weights, and passes the hidden states on in the usual form."""

    def __init__(self, layer: nn.Module, usual: _LastResult) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(layer).items() if not name.startswith("_")})
        self._usual = usual

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> object:
        others = self._usual.others
        return hidden_states if others is None else (hidden_states, *others)


def keep_only(layers: nn.ModuleList, kept: Collection[int]) -> None:
    """Make a model skip all but some of its layers, among them the first. Its other parts keep their sizes."""
    usual = _LastResult()
    layers[0].register_forward_hook(usual)
    for number in set(range(len(layers))) - set(kept):
        layers[number] = _Skipped(layers[number], usual)

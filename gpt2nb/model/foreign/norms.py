"""RMS norms in one kernel. transformers writes each out in six or more, and torch has a fused one for CUDA."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ..quantize import without_autocast
from .survey import with_parts

_offsets: dict[tuple[object, ...], int | None] = {}


class FusedNorm(nn.Module):
    """Divides by the root mean square, and multiplies by `offset + weight`."""

    def __init__(self, weight: nn.Parameter, offset: int, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self.offset = offset
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + self.offset if self.offset else self.weight
        with without_autocast(x):
            return F.rms_norm(x, gain.shape, gain.to(x.dtype), self.eps)


def fuse_norms(layers: nn.Module) -> None:
    """Replace each layer that is seen to compute such a norm, and has no hooks. The weights keep their names."""
    for name, layer in list(layers.named_modules()):
        eps = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks
        if eps and not has_hooks and list(layer.state_dict()) == ["weight"]:
            options = [value for value in vars(layer).values() if isinstance(value, int | float | str)]
            case = type(layer), layer.get_parameter("weight").shape, *options
            if case not in _offsets:
                _offsets[case] = _measured_offset(layer, eps)
            if (offset := _offsets[case]) is not None:
                layers.set_submodule(name, FusedNorm(layer.get_parameter("weight"), offset, eps))


def _measured_offset(layer: Any, eps: float) -> int | None:
    """Return what a norm adds to its weight, or None if it computes anything else."""
    generator = torch.Generator().manual_seed(0)
    with suppress(Exception), _disable_current_modes(), torch.no_grad():
        (width,) = layer.weight.shape
        weight, *rows = torch.randn(3, width, generator=generator, device="cpu")
        x = torch.stack([rows[0] + 1, rows[1] * eps**0.5])[None]  # one shows a mean that is taken off, and one the eps
        found = with_parts(layer, {"weight": weight}).forward(x)
        takes_only_x = layer.forward.__code__.co_argcount == 2
        for offset in (0, 1) if takes_only_x else ():
            if torch.allclose(found, F.rms_norm(x, [width], weight + offset, eps), atol=1e-4):
                return offset
    return None

"""Layers whose weights do not learn. They stay in few bits, so that a large model fits in a small memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..tensorfile import Deferred
from .base import CausalModel
from .gpt2 import Projection
from .products import frozen_product, narrowed
from .quantize import Matrix

PARTS = ("weight", "bias", "scales", "levels", "columns", "merged_a", "merged_b")
"""The tensors of a `Frozen` layer that a file may hold."""


class Frozen(nn.Module):
    """A linear layer whose weight is in effect `weight + merged_a @ merged_b + lora_a @ lora_b`.

    Only `lora_a` and `lora_b` learn. In peft's terms, their alpha equals the rank. The merged pair is a finished
    adapter, which would be rounded away if it were added to a weight of few bits.
    """

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    levels: Tensor | None
    columns: Tensor | None
    merged_a: Tensor | None
    merged_b: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None

    def __init__(self, is_projection: bool, **parts: Tensor | None) -> None:
        """`is_projection` says that it stands for GPT-2's `Projection`, whose weight is (inputs, outputs)."""
        super().__init__()
        self.is_projection = is_projection
        for name in (*PARTS, "lora_a", "lora_b"):
            self._hold(name, parts.get(name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._parameters.setdefault("columns", None)  # which earlier releases' pickles lack

    @classmethod
    def of(cls, layer: nn.Module) -> "Frozen":
        """Return a frozen layer that uses the memory of `layer`, or `layer` itself if that is frozen."""
        if isinstance(layer, Frozen):
            return layer
        assert isinstance(layer, Projection | nn.Linear)
        return cls(isinstance(layer, Projection), weight=layer.weight, bias=layer.bias)

    def _hold(self, name: str, tensor: Tensor | None) -> None:
        self.register_parameter(name, None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False))

    @property
    def matrix(self) -> Matrix:
        is_transposed = self.is_projection and self.scales is None  # codes are always (outputs, inputs)
        return Matrix(self.weight.t() if is_transposed else self.weight, self.scales, self.levels, self.columns)

    def forward(self, x: Tensor) -> Tensor:
        rows = narrowed(x).reshape(-1, x.shape[-1])
        a, b = self.low_rank() or (None, None)
        y = frozen_product(rows, self.matrix, a, b, self.bias)
        return y.view(*x.shape[:-1], y.shape[1])

    def low_rank(self) -> tuple[Tensor, ...]:
        """Return the merged and the learning pair as one, or nothing if it has neither."""
        pairs = [(a, b) for a, b in ((self.merged_a, self.merged_b), (self.lora_a, self.lora_b)) if a is not None]
        if len(pairs) < 2:
            return tuple(each for pair in pairs for each in pair if each is not None)
        firsts, seconds = zip(*pairs)
        return torch.cat(firsts, 1), torch.cat(seconds)

    def quantize(self, kind: str, device: torch.device | None = None) -> "Frozen":
        """Round the weight to "int8" or "nf4", unless that is done or `kind` is empty. Return the layer."""
        if kind and self.scales is None:
            quantized = self.matrix.quantized(kind, device)
            for name, part in quantized._asdict().items():
                self._hold(name, part)
        return self

    def merge(self, a: Tensor, b: Tensor) -> None:
        """Add `a @ b`, which is (inputs, outputs), to what the layer multiplies by."""
        outputs, inputs = self.matrix.shape
        if (len(a), b.shape[1]) != (inputs, outputs):
            raise ValueError(f"a correction of {len(a)} x {b.shape[1]} is for a matrix of {inputs} x {outputs}")
        if self.merged_a is not None and self.merged_b is not None:
            a = torch.cat([self.merged_a, a], 1)
            b = torch.cat([self.merged_b, b])
        self._hold("merged_a", a.contiguous())
        self._hold("merged_b", b.contiguous())

    def plain_weight(self) -> Tensor:
        """Return the weight in fp32, with the merged pair added, in the shape that the plain layer has."""
        weight = self.matrix.widened(slice(None))
        if self.merged_a is not None and self.merged_b is not None:
            weight = torch.addmm(weight, self.merged_b.t(), self.merged_a.t())
        return (weight.t() if self.is_projection else weight).contiguous()

    def plain(self) -> nn.Module:
        """Return an ordinary layer in fp32 that computes the same."""
        outputs, inputs = self.matrix.shape
        with torch.device("meta"):
            layer = Projection(inputs, outputs) if self.is_projection else nn.Linear(inputs, outputs, bias=False)
        layer.weight = nn.Parameter(self.plain_weight())
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.detach())
        return layer

    def extra_repr(self) -> str:
        outputs, inputs = self.matrix.shape
        held = "nf4" if self.levels is not None else str(self.weight.dtype).removeprefix("torch.")
        return f"{inputs} -> {outputs}, {held}"


def matrices(module: CausalModel) -> dict[str, nn.Module]:
    """Find the linear layers of the blocks, by name. They are found by their type, in any architecture."""
    in_blocks = {layer for block in module.blocks for layer in block.modules()} - module.exact_layers
    kinds = Projection | nn.Linear | Frozen
    return {name: layer for name, layer in module.named_modules() if layer in in_blocks and isinstance(layer, kinds)}


def adaptable(module: CausalModel) -> dict[str, nn.Module]:
    """Find the matrices that LoRA adapts. An expert sees too few of the tokens to learn from them."""
    return {name: layer for name, layer in matrices(module).items() if ".experts." not in name}


def quantize(module: CausalModel, kind: str) -> None:
    """Quantise the matrices of the blocks, one at a time. An empty `kind` changes nothing."""
    if not kind or module.config.quantize:
        return
    for name in list(matrices(module)):
        module.set_submodule(name, Frozen.of(module.get_submodule(name)).quantize(kind))
    module.config = replace(module.config, quantize=kind)


def widen(module: CausalModel) -> None:
    """Make every weight an ordinary one in fp32."""
    for name in list(matrices(module)):
        widened_layer(module, name)
    module.float()
    module.config = module.config.wide()


def widened_layer(module: CausalModel, name: str) -> nn.Module:
    """Make one layer an ordinary one in fp32, so that its weights can be overwritten, and return it."""
    layer = module.get_submodule(name)
    if isinstance(layer, Frozen):
        layer = layer.plain()
        module.set_submodule(name, layer)
    return layer.float()


def plain_weights(module: CausalModel) -> dict[str, Tensor | Deferred]:
    """Return the weights as transformers knows them. A frozen layer's is worked out only when it is written."""
    weights: dict[str, Tensor | Deferred] = dict(module.stored_weights())
    for name, layer in matrices(module).items():
        if isinstance(layer, Frozen):
            for part in set(PARTS) - {"weight", "bias"}:
                weights.pop(f"{name}.{part}", None)
            weights[f"{name}.weight"] = _deferred_weight(layer)
    return module.as_published(weights)


def _deferred_weight(layer: Frozen) -> Deferred:
    def pieces() -> Iterator[Tensor]:
        yield layer.plain_weight()

    outputs, inputs = layer.matrix.shape
    return Deferred((inputs, outputs) if layer.is_projection else (outputs, inputs), torch.float32, pieces)

"""LoRA for any module. Its linear layers stay what they are, and a hook adds the correction to each one's output."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error
from .base import CausalModel
from .frozen import Frozen
from .gpt2 import Projection
from .lora import first_values


def is_adapters(name: str) -> bool:
    """Return True if a parameter of this name belongs to an adapter."""
    return name.rpartition(".")[2] in ("lora_a", "lora_b")


def is_by_inputs(layer: nn.Module) -> bool:
    """Return True for a linear layer whose weight is (inputs, outputs), as GPT-2's is here and in transformers."""
    kind = type(layer)
    return kind is Projection or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."))


def linear_layers(module: nn.Module) -> dict[str, Any]:
    """Find the layers that only multiply by a weight of their own. A correction of a tied one could not be merged."""
    uses = Counter(weight for layer in module.modules() for weight in layer.parameters(recurse=False))
    never_called: set[nn.Module] = {
        each.out_proj for each in module.modules() if isinstance(each, nn.MultiheadAttention)
    }
    never_called |= {layer for each in module.modules() if isinstance(each, CausalModel) for layer in each.embeddings}
    found = {}
    for name, layer in module.named_modules():
        is_linear = type(layer).forward is nn.Linear.forward or is_by_inputs(layer) or isinstance(layer, Frozen)
        if is_linear and layer not in never_called and uses[layer._parameters.get("weight")] == 1:
            found[name] = layer
    return found


def shape_of(layer: Any) -> tuple[int, int]:
    """Return the numbers of a linear layer's inputs and outputs."""
    rows, columns = layer.matrix.shape if isinstance(layer, Frozen) else layer.weight.shape
    return (rows, columns) if is_by_inputs(layer) else (columns, rows)


def add_adapters(module: nn.Module, rank: int, seed: int, left_out: Collection[str] = ()) -> None:
    """Give an adapter to each linear layer that has none, but for those whose weight is `left_out`. Freeze the rest."""
    generator = torch.Generator().manual_seed(seed)
    for name, layer in linear_layers(module).items():
        if getattr(layer, "lora_a", None) is not None:
            if layer.lora_a.shape[1] != rank:
                raise Error(
                    f"{name} has an adapter already, which goes on learning. Pass lora={layer.lora_a.shape[1]}."
                )
        elif f"{name}.weight".lstrip(".") not in left_out:
            layer.lora_a, layer.lora_b = first_values(*shape_of(layer), rank, generator, layer.weight.device)
            if not isinstance(layer, Frozen):  # which adds the correction itself
                layer.register_forward_hook(_corrected, with_kwargs=True, prepend=True)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(is_adapters(name))


def _corrected(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    (x,) = (*args, *kwargs.values())
    return output + (x.to(layer.lora_a.dtype) @ layer.lora_a @ layer.lora_b).to(output.dtype)


@torch.no_grad()
def merge_adapters(module: nn.Module) -> None:
    """Fold the adapters into their layers. A weight in 16 bits would round its correction away, so it keeps its own."""
    for layer in linear_layers(module).values():
        if getattr(layer, "lora_a", None) is None:
            continue
        if isinstance(layer, Frozen):
            layer.merge(layer.get_parameter("lora_a"), layer.get_parameter("lora_b"))
            layer.lora_a = layer.lora_b = None
        elif layer.weight.itemsize >= torch.float32.itemsize:
            correction = layer.lora_a @ layer.lora_b
            layer.weight += correction if is_by_inputs(layer) else correction.t()
            del layer.lora_a, layer.lora_b
            key = next(key for key, hook in layer._forward_hooks.items() if hook is _corrected)
            del layer._forward_hooks[key], layer._forward_hooks_with_kwargs[key]

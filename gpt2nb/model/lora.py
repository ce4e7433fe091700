"""LoRA: the block matrices stay frozen, and each learns a correction of low rank."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .gpt2 import GPT2, Projection


class LowRankProjection(nn.Module):
    """A `Projection` whose weight is in effect `weight + lora_a @ lora_b`. In peft's terms, alpha equals the rank."""

    def __init__(self, base: Projection, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        (inputs, outputs), device = base.weight.shape, base.weight.device
        start = torch.empty(inputs, rank).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        self.lora_a = nn.Parameter(start.to(device))
        self.lora_b = nn.Parameter(torch.zeros(rank, outputs).to(device))

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        y = torch.addmm(torch.addmm(self.bias, flat, self.weight), flat @ self.lora_a, self.lora_b)
        return y.unflatten(0, x.shape[:-1])


def add_lora(module: GPT2, rank: int, seed: int) -> None:
    """Freeze the transformer and give each of its projections an adapter. A ranking head stays trainable."""
    module.transformer.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Projection):
                setattr(parent, name, LowRankProjection(child, rank, generator))


@torch.no_grad()
def merge_lora(module: GPT2, trained: Mapping[str, Tensor]) -> None:
    """Fold what a LoRA run trained into the plain model that it started from."""
    for name, parameter in module.named_parameters():
        stem = name.removesuffix("weight")
        if name in trained:
            parameter.copy_(trained[name])
        elif stem + "lora_a" in trained:
            parameter.addmm_(trained[stem + "lora_a"], trained[stem + "lora_b"])

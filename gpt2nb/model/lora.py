"""LoRA: the block matrices stay frozen, and each learns a correction of low rank. New tokens learn their embeddings."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import CausalModel
from .gpt2 import Projection


class LowRankProjection(nn.Module):
    """A `Projection` whose weight is in effect `weight + lora_a @ lora_b`. In peft's terms, alpha equals the rank."""

    def __init__(self, base: Projection | nn.Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        inputs, outputs = as_projection(base).shape
        bound = inputs**-0.5
        start = torch.empty(inputs, rank).uniform_(-bound, bound, generator=generator)
        self.lora_a = nn.Parameter(start.to(base.weight.device))
        self.lora_b = nn.Parameter(torch.zeros(rank, outputs).to(base.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        return torch.addmm(self.frozen(flat), flat @ self.lora_a, self.lora_b).unflatten(0, x.shape[:-1])

    def frozen(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class LowRankLinear(LowRankProjection):
    """A `LowRankProjection` for an `nn.Linear`, whose weight is transposed."""

    def frozen(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def as_projection(layer: nn.Module) -> Tensor:
    """Return a view of a layer's weight as (inputs, outputs)."""
    weight = layer.get_parameter("weight")
    return weight.t() if isinstance(layer, nn.Linear) else weight


class NewRows(nn.Module):
    """The rows of a frozen embedding that still learn. They have their own gradient, so the whole needs none."""

    def __init__(self, weight: Tensor, first: int, end: int) -> None:
        super().__init__()
        self.first = first
        self.rows = nn.Parameter(weight[first:end].detach().clone())
        self.before_training = self.rows.detach().clone()

    @torch.no_grad()
    def write_into(self, weight: Tensor) -> None:
        weight[self.first : self.first + len(self.rows)] = self.rows

    def attach(self, embedded: Tensor, ids: Tensor) -> Tensor:
        """Return `embedded` with the same values, but with a path by which its gradient reaches the rows."""
        places = ids - self.first
        is_new = (places >= 0) & (places < len(self.rows))
        zeros = F.embedding(places.clamp(0, len(self.rows) - 1), self.rows - self.rows.detach())
        return embedded + zeros * is_new[..., None]


def new_rows(embedding: nn.Module) -> NewRows | None:
    return getattr(embedding, "lora_tokens", None)


def write_new_rows(module: CausalModel) -> None:
    """Bring the embeddings up to date with what their new rows have learned."""
    for embedding in module.embeddings:
        if rows := new_rows(embedding):
            rows.write_into(embedding.weight)


def frozen_weights(module: CausalModel) -> dict[str, Tensor]:
    """Return a LoRA model's weights as they were before training, which writes the new rows into the embeddings."""
    weights = module.stored_weights()
    for embedding in module.embeddings:
        if rows := new_rows(embedding):
            name = next(name for name, each in weights.items() if each is embedding.weight)
            weights[name] = embedding.weight.detach().to("cpu", copy=True)
            weights[name][rows.first : rows.first + len(rows.rows)] = rows.before_training
    return weights


def add_lora(module: CausalModel, rank: int, seed: int) -> None:
    """Give an adapter to each matrix in the blocks that is not frozen, and freeze all else but a ranking head."""
    learning = {each for each in module.parameters() if each.requires_grad}
    head = set(module.ranking_head.parameters()) if module.ranking_head else set()
    for parameter in set(module.parameters()) - head:
        parameter.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for parent in [each for block in module.blocks for each in block.modules()]:
        for name, child in parent.named_children():
            if isinstance(child, Projection | nn.Linear) and child.weight in learning:
                kind = LowRankProjection if isinstance(child, Projection) else LowRankLinear
                setattr(parent, name, kind(child, rank, generator))
    freeze_embeddings(module)


def freeze_embeddings(module: CausalModel) -> None:
    """Freeze the embeddings of tokens and of positions, and the output layer. New tokens still learn."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) or layer in module.embeddings:
            layer.weight.requires_grad_(False)

    if module.config.new_tokens:
        for embedding in module.embeddings:
            embedding.lora_tokens = NewRows(embedding.weight, *module.config.new_tokens)


def subtract_lora(module: CausalModel, trained: Mapping[str, Tensor]) -> None:
    """Make a model into which an adapter was merged compute as it did before, without changing its weights."""
    for owner in (name.removesuffix(".lora_a") for name in trained if name.endswith(".lora_a")):
        merged = module.get_submodule(owner)
        assert isinstance(merged, Projection | nn.Linear)
        kind = LowRankProjection if isinstance(merged, Projection) else LowRankLinear
        undoing = kind(merged, 1, torch.Generator())
        undoing.lora_a = nn.Parameter(trained[f"{owner}.lora_a"])
        undoing.lora_b = nn.Parameter(-trained[f"{owner}.lora_b"])
        module.set_submodule(owner, undoing)


@torch.no_grad()
def merge_lora(module: CausalModel, trained: Mapping[str, Tensor]) -> None:
    """Fold what a LoRA run trained into the plain model that it started from."""
    for name, parameter in module.named_parameters():
        owner, _, kind = name.rpartition(".")
        if name in trained:
            parameter.copy_(trained[name])
        elif kind == "weight" and f"{owner}.lora_a" in trained:
            as_projection(module.get_submodule(owner)).addmm_(trained[f"{owner}.lora_a"], trained[f"{owner}.lora_b"])
        elif f"{owner}.lora_tokens.rows" in trained:
            parameter[slice(*module.config.new_tokens)] = trained[f"{owner}.lora_tokens.rows"]
    module.config = replace(module.config, new_tokens=())

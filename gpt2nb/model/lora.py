"""LoRA: the block matrices stay frozen, and each learns a correction of low rank. New tokens learn their embeddings."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tensorfile import Deferred
from .base import CausalModel
from .frozen import Frozen, adaptable, matrices
from .gpt2 import Projection
from .placing import as_before, multiplied_layers


class NewRows(nn.Module):
    """The rows of a frozen embedding that still learn. They have their own gradient, so the whole needs none."""

    def __init__(self, weight: Tensor, first: int, end: int) -> None:
        super().__init__()
        self.first = first
        self.before_training = weight[first:end].detach().clone()
        self.rows = nn.Parameter(self.before_training.to(torch.float32, copy=True))

    @torch.no_grad()
    def write_into(self, weight: Tensor) -> None:
        weight[self.first : self.first + len(self.rows)] = self.rows

    def attach(self, embedded: Tensor, ids: Tensor) -> Tensor:
        """Return `embedded` with the same values, but with a path by which its gradient reaches the rows."""
        places = ids - self.first
        is_new = (places >= 0) & (places < len(self.rows))
        zeros = F.embedding(places.clamp(0, len(self.rows) - 1), self.rows - self.rows.detach())
        return embedded + zeros * is_new[..., None]

    def untrained(self, weight: Tensor) -> Deferred:
        """Return the whole embedding as it was before these rows were written into it."""

        def pieces() -> Iterator[Tensor]:
            on_cpu = weight.detach().cpu()
            yield from (on_cpu[: self.first], self.before_training, on_cpu[self.first + len(self.rows) :])

        return Deferred(tuple(weight.shape), weight.dtype, pieces)


def new_rows(embedding: nn.Module) -> NewRows | None:
    return getattr(embedding, "lora_tokens", None)


def write_new_rows(module: CausalModel) -> None:
    """Bring the embeddings up to date with what their new rows have learned."""
    for embedding in module.embeddings:
        if rows := new_rows(embedding):
            rows.write_into(embedding.weight)


def frozen_weights(module: CausalModel) -> dict[str, Tensor | Deferred]:
    """Return a LoRA model's weights as they were before training, which writes the new rows into the embeddings."""
    weights: dict[str, Tensor | Deferred] = dict(module.stored_weights())
    for embedding in module.embeddings:
        if rows := new_rows(embedding):
            name = next(name for name, each in weights.items() if each is embedding.weight)
            weights[name] = rows.untrained(embedding.weight)
    multiplied = set(multiplied_layers(module))
    for name, layer in module.named_modules():
        if layer in multiplied:
            weights[f"{name}.weight"] = as_before(layer, weights[f"{name}.weight"])
    return weights


def add_lora(module: CausalModel, rank: int, seed: int, left_out: Collection[str] = ()) -> None:
    """Give an adapter to each matrix in the blocks, but for those `left_out`. Freeze all else but a ranking head."""
    head = set(module.ranking_head.parameters()) if module.ranking_head else set()
    for parameter in set(module.parameters()) - head:
        parameter.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    adapted = adaptable(module)
    for name, layer in matrices(module).items():
        frozen = Frozen.of(layer)
        module.set_submodule(name, frozen)
        if name in adapted and f"{name}.weight" not in left_out:
            outputs, inputs = frozen.matrix.shape
            frozen.lora_a, frozen.lora_b = first_values(inputs, outputs, rank, generator, frozen.weight.device)
    freeze_embeddings(module)


def first_values(
    inputs: int, outputs: int, rank: int, generator: torch.Generator, device: torch.device
) -> tuple[nn.Parameter, nn.Parameter]:
    """Return a new adapter's two matrices. The second is 0, so that it changes nothing yet."""
    bound = inputs**-0.5
    start = torch.empty(inputs, rank).uniform_(-bound, bound, generator=generator)
    return nn.Parameter(start.to(device)), nn.Parameter(torch.zeros(rank, outputs).to(device))


def freeze_embeddings(module: CausalModel) -> None:
    """Freeze the embeddings of tokens and of positions, and the output layer. New tokens still learn."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) or layer in module.embeddings:
            layer.weight.requires_grad_(False)

    if module.config.new_tokens:
        for embedding in module.embeddings:
            embedding.lora_tokens = NewRows(embedding.weight, *module.config.new_tokens)


@torch.no_grad()
def add_correction(layer: nn.Module, a: Tensor, b: Tensor) -> None:
    """Add `a @ b`, which is (inputs, outputs), to a layer's weight."""
    if isinstance(layer, Frozen):
        layer.merge(a, b)
        return
    weight = layer.float().get_parameter("weight")
    is_by_inputs = isinstance(layer, Projection | nn.Embedding)
    (weight if is_by_inputs else weight.t()).addmm_(a, b)


def _adapted_layers(trained: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(".lora_a") for name in trained if name.endswith(".lora_a")]


def shift_by_lora(module: CausalModel, trained: Mapping[str, Tensor], sign: int) -> None:
    """Make a model compute as if an adapter were added or, for -1, taken off, without changing its weights."""
    for name in _adapted_layers(trained):
        frozen = Frozen.of(module.get_submodule(name))
        frozen.merge(trained[f"{name}.lora_a"], sign * trained[f"{name}.lora_b"])
        module.set_submodule(name, frozen)


@torch.no_grad()
def merge_lora(module: CausalModel, trained: Mapping[str, Tensor]) -> None:
    """Fold what a LoRA run trained into the model that it started from."""
    for name in _adapted_layers(trained):
        add_correction(module.get_submodule(name), trained[f"{name}.lora_a"], trained[f"{name}.lora_b"])
    for name, parameter in module.named_parameters():
        rows = f"{name.rpartition('.')[0]}.lora_tokens.rows"
        if name in trained:
            parameter.copy_(trained[name])
        elif rows in trained:
            parameter[slice(*module.config.new_tokens)] = trained[rows]
    module.config = replace(module.config, new_tokens=())

"""What follows from a config alone: a model without values, the sizes of its weights, and one with random values."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn

from .base import CausalModel
from .config import Config
from .frozen import Frozen, matrices
from .gpt2 import GPT2, INITIAL_STD
from .hf import Adapted
from .hf_config import AdaptedConfig


def meta_model(config: Config) -> CausalModel:
    """Build a model on the meta device, where weights have shapes and types and take no memory."""
    module = plain_meta_model(config)
    if config.is_low_precision:
        dtype = getattr(torch, config.dtype)
        for layer in (*module.embeddings, *matrices(module).values()):
            layer.weight = nn.Parameter(layer.get_parameter("weight").to(dtype), requires_grad=False)
        for name, layer in matrices(module).items():
            module.set_submodule(name, Frozen.of(layer).quantize(config.quantize))
    return module


def plain_meta_model(config: Config) -> CausalModel:
    if isinstance(config, AdaptedConfig):
        return Adapted(config)
    with torch.device("meta"):
        return GPT2(config)


class Shapes(NamedTuple):
    """The sizes of a model's weights."""

    weights: list[tuple[int, ...]]
    embeddings: list[tuple[int, ...]]
    """Those of tokens and positions, and a separate output layer."""
    matrices: list[tuple[int, int]]
    """The (outputs, inputs) of each linear layer in the blocks."""
    bytes_held: int

    @property
    def total(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.weights)


@lru_cache
def shapes_of(config: Config) -> Shapes:
    """Find the sizes of a model's weights from its config alone."""
    plain = meta_model(config.wide())
    embeddings = [each for each in plain.modules() if isinstance(each, nn.Embedding) or each in plain.embeddings]
    held = meta_model(config) if config.is_low_precision else plain
    return Shapes(
        weights=[tuple(each.shape) for each in plain.parameters()],
        embeddings=[tuple(each.get_parameter("weight").shape) for each in embeddings],
        matrices=[Frozen.of(layer).matrix.shape for layer in matrices(plain).values()],
        bytes_held=sum(each.nbytes for each in held.parameters()),
    )


@torch.no_grad()
def random_module(config: Config) -> CausalModel:
    """Build a model whose weights are random, and take the memory that real ones would."""
    module = meta_model(config)
    weights = {}
    for name, blank in module.state_dict().items():
        weight = torch.empty_like(blank, device="cpu")
        if weight.dim() == 1:
            weights[name] = weight.fill_(INITIAL_STD)
        else:
            weights[name] = weight.normal_(0, INITIAL_STD) if weight.is_floating_point() else weight.random_(2)
    module.load_state_dict(weights, assign=True)
    return module

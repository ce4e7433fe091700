"""What follows from a config alone: a model without values, the sizes of its weights, and one with random values."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn

from .base import CausalModel
from .config import Config
from .foreign.text_part import IN_A_NAME
from .frozen import Frozen, adaptable, matrices
from .gpt2 import GPT2, INITIAL_STD
from .hf import Adapted
from .hf_config import AdaptedConfig
from .quantize import PLAIN_NF4


def meta_model(config: Config) -> CausalModel:
    """Build a model on the meta device, where weights have shapes and types and take no memory."""
    module = plain_meta_model(config)
    if config.is_low_precision:
        dtype = getattr(torch, config.dtype)
        for layer in (*module.embeddings, *module.tables, *matrices(module).values()):
            layer.weight = nn.Parameter(layer.get_parameter("weight").to(dtype), requires_grad=False)
        for name, layer in matrices(module).items():
            module.set_submodule(name, _held_as_stored(name, Frozen.of(layer), config))
    return module


def _held_as_stored(name: str, layer: Frozen, config: Config) -> Frozen:
    """Quantise a meta layer as gpt2nb does, or as bitsandbytes has done."""
    if config.left_exact is None:
        return layer.quantize(config.quantize)
    if any(f".{IN_A_NAME.sub('', skipped)}." in f".{name}." for skipped in config.left_exact):
        return layer
    codes = layer.quantize(PLAIN_NF4).matrix
    assert codes.scales is not None
    return Frozen(layer.is_projection, **codes._replace(scales=codes.scales.float())._asdict(), bias=layer.bias)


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
    """The (outputs, inputs) of each matrix that LoRA adapts."""
    bytes_held: int
    table_bytes: int
    """Those of `bytes_held` that are only looked up."""
    first_blocks_bytes: int
    """Those in the first block of each kind."""

    @property
    def total(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.weights)


@lru_cache
def shapes_of(config: Config) -> Shapes:
    """Find the sizes of a model's weights from its config alone."""
    plain = meta_model(config.wide())
    embeddings = [each for each in plain.modules() if isinstance(each, nn.Embedding) or each in plain.embeddings]
    held = meta_model(config) if config.is_low_precision else plain
    blocks = held.blocks
    return Shapes(
        weights=[tuple(each.shape) for each in plain.parameters()],
        embeddings=[tuple(each.get_parameter("weight").shape) for each in embeddings],
        matrices=[Frozen.of(layer).matrix.shape for layer in adaptable(plain).values()],
        bytes_held=sum(each.nbytes for each in held.parameters()),
        table_bytes=sum(table.weight.nbytes for table in held.tables),
        first_blocks_bytes=sum(each.nbytes for kind in set(config.block_kinds) for each in blocks[kind].parameters()),
    )


@torch.no_grad()
def random_module(config: Config) -> CausalModel:
    """Build a model whose weights are random, and take the memory that real ones would."""
    module = meta_model(config)
    weights = {}
    for name, blank in module.state_dict().items():
        weight = torch.empty_like(blank, device="cpu")
        if name.endswith(".columns"):
            weights[name] = weight.fill_(1)
        elif weight.dim() <= 1:
            weights[name] = weight.fill_(INITIAL_STD)
        else:
            weights[name] = weight.normal_(0, INITIAL_STD) if weight.is_floating_point() else weight.random_(2)
    module.load_state_dict(weights, assign=True)
    return module

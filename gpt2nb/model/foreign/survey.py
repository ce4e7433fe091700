"""Finding out what a family's model is made of, from a copy of it that has no weights."""

import copy
import dis
import inspect
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from .building import layers_of, on_meta, their_config

_ORDINARY_LAYERS = {"full_attention", "sliding_attention", None}
_NO_VALUES = ("dtype", "device")
_SMALL_LOGIT = 1e-6
_HUGE_LOGIT = 1e9


@dataclass(frozen=True)
class Survey:
    """What the parts of a model show."""

    model: Any
    """transformers' model, on the meta device."""
    block_kinds: tuple[int, ...]
    """For each block, the number of the first one that is built like it."""
    scanning_blocks: frozenset[int]
    """The blocks that mix tokens by other means than attention, such as a convolution or a recurrence."""
    takes_our_attention: bool
    fuses_attention: bool
    """Whether its attention has no cap and no sinks, so that torch's fused kernel can compute it."""
    has_experts: bool
    logit_scale: float
    logit_cap: float | None

    @property
    def takes_masks(self) -> bool:
        """Whether ordinary attention is all that mixes its tokens, so that it can use our masks and our cache."""
        return self.takes_our_attention and not self.scanning_blocks


class Unsupported(Exception):
    """Names what a model has that the adapter cannot compute."""


@lru_cache(maxsize=32)
def survey(definition: str) -> Survey:
    model = on_meta(their_config(definition))
    config = model.config
    path = layers_of(model, config.num_hidden_layers)
    if not path:
        raise Unsupported("no single list of layers")
    head = model.get_output_embeddings()
    body = model.get_submodule(path.partition(".")[0])
    known = {*body.parameters(), *(head.parameters() if isinstance(head, nn.Linear) else ())}
    others = [name for name, each in model.named_parameters() if each not in known]
    if others or "." not in path:
        raise Unsupported(f"an output layer that is more than one linear layer ({''.join(others[:1])})")

    blocks = list(model.get_submodule(path))
    types = list(getattr(config, "layer_types", None) or [None] * len(blocks))
    builds = [(kind, _build_of(block)) for kind, block in zip(types, blocks)]
    scanning = {
        index for index, block in enumerate(blocks) if types[index] not in _ORDINARY_LAYERS or _convolves(block)
    }
    if not scanning and getattr(model, "_is_stateful", False):
        scanning = set(range(len(blocks)))
    has_sinks = any("sink" in name for name, _ in model.named_parameters())
    scale, cap = _scale_and_cap(model, path.rpartition(".")[0])
    return Survey(
        model=model,
        block_kinds=tuple(map(builds.index, builds)),
        scanning_blocks=frozenset(scanning),
        takes_our_attention=model.is_backend_compatible(),
        fuses_attention=not has_sinks and getattr(config, "attn_logit_softcapping", None) is None,
        has_experts=any("experts" in name for name, _ in model.named_modules()),
        logit_scale=scale,
        logit_cap=cap,
    )


def _convolves(block: nn.Module) -> bool:
    return any(isinstance(each, nn.Conv1d) for each in block.modules())


def _build_of(block: nn.Module) -> tuple[object, ...]:
    """Return what tells blocks apart that run other operators: their weights' shapes, and their switches."""
    shapes = [(name, each.shape) for name, each in block.named_parameters()]
    switches = [value for part in block.modules() for value in vars(part).values() if isinstance(value, bool)]
    return shapes, switches


def handed_to_kernels(block: nn.Module) -> set[nn.Module]:
    """Find the layers whose weights their owner's code takes for itself, so that a kernel could pass an adapter by."""
    found = set()
    for owner in block.modules():
        kind: Any = type(owner)
        found |= {layer for name, layer in owner.named_children() if name in _weights_taken_by(kind)}
    return found


@cache
def _weights_taken_by(kind: Any) -> set[str]:
    """Return each `name` for which a method has `self.name.weight`, and wants more of it than its type or place."""
    taken = set()
    for name, method in vars(kind).items():
        if inspect.isfunction(method) and "init" not in name:
            words = [each.argval for each in dis.get_instructions(inspect.unwrap(method))]
            triples = zip(words, words[1:], words[2:])
            taken |= {first for first, second, third in triples if second == "weight" and third not in _NO_VALUES}
    return taken


class _BodyOutput:
    """Stands for what a model's body returns, with nothing but the hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state


def _scale_and_cap(model: Any, body: str) -> tuple[float, float | None]:
    """Measure what the model does to its logits, by passing a small and a huge one through its own code.

    If that fails, it is taken to do nothing, which the proof at load then tests.
    """
    given = torch.tensor([_SMALL_LOGIT, _HUGE_LOGIT], dtype=torch.float64, device="cpu").view(1, 2, 1)
    head = model.get_output_embeddings()
    head_name = next(name for name, each in model.named_modules() if each is head)
    unchanging = nn.utils.skip_init(nn.Linear, 1, 1, bias=False, dtype=torch.float64)
    nn.init.ones_(unchanging.weight)
    stub = with_parts(model, {f"{body}.forward": lambda *_, **__: _BodyOutput(given), head_name: unchanging})
    with suppress(Exception), torch.no_grad():
        small, huge = stub(torch.zeros(1, 2, dtype=torch.long, device="cpu")).logits.flatten().tolist()
        scale = float(f"{small / _SMALL_LOGIT:.7g}")
        return scale, None if math.isclose(huge, scale * _HUGE_LOGIT, rel_tol=1e-3) else huge
    return 1.0, None


def with_parts(module: nn.Module, parts: dict[str, object]) -> Any:
    """Return a module that shares all with `module` but for the attributes at these paths. It leaves that as it is."""
    twin = copy.copy(module)
    for path, part in parts.items():
        name, _, rest = path.partition(".")
        vars(twin)[name] = with_parts(getattr(twin, name), {rest: part}) if rest else part
    return twin

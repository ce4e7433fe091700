"""Mixtures of experts. transformers stacks all experts' matrices in one tensor, and here each is a linear layer.

So they are held, quantised and moved like any other matrix.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...tensorfile import Deferred

_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # the names that transformers' `ExpertsInterface` fixes


def stacks_in(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Yield the full name, the owner and the attribute of each stack of experts' matrices, split or not."""
    for path, owner in model.named_modules():
        if hasattr(owner, "is_transposed") and hasattr(owner, "_apply_gate"):
            yield from ((f"{path}.{name}", owner, name) for name in _STACKS if hasattr(owner, name))


def split_stacks(model: nn.Module, implementation: str) -> None:
    """Replace each stack in a meta model by a list of linear layers, which `mix` uses under that name."""
    for _, owner, name in list(stacks_in(model)):
        stack = owner._parameters.pop(name)
        count, outputs, inputs = (stack.mT if owner.is_transposed else stack).shape
        owner.add_module(name, nn.ModuleList(nn.Linear(inputs, outputs, False, "meta") for _ in range(count)))
        owner.config._experts_implementation = implementation


def routers_in(block: nn.Module) -> set[nn.Module]:
    """Find the linear layers that choose among a block's experts. They have one output for each."""
    found = set()
    for parent in block.modules():
        experts = parent._modules.get("experts")
        if experts is not None:
            count = getattr(experts, "num_experts", None) or len(list(experts.children()))
            beside = set(parent.modules()) - set(experts.modules())
            found |= {each for each in beside if getattr(each, "out_features", None) == count}
    return found


def mix(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Pass each token (N, C) through its `chosen` experts (N, k), and add up the results by their `shares`."""
    mixed = torch.zeros_like(hidden, dtype=torch.float32)
    counts = torch.bincount(chosen.flatten()).tolist()  # the one time that the host waits for the device
    for number, places in enumerate(chosen.flatten().argsort(stable=True).split(counts)):
        if len(places):
            tokens = places // chosen.shape[1]
            output = _expert(experts, number, hidden[tokens])
            mixed.index_add_(0, tokens, output * shares.flatten()[places, None].float())
    return mixed.to(hidden.dtype)


def _expert(experts: Any, number: int, x: Tensor) -> Tensor:
    def projected(name: str, x: Tensor) -> Tensor:
        y = getattr(experts, name)[number](x)
        return y + getattr(experts, f"{name}_bias")[number] if experts.has_bias else y

    if experts.has_gate:
        x = experts._apply_gate(projected("gate_up_proj", x))
    else:
        x = experts.act_fn(projected("up_proj", x))
    x = projected("down_proj", x)
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x, torch.full((len(x),), number, device=x.device))
    return x


def restacked(model: nn.Module, weights: dict[str, Tensor | Deferred]) -> dict[str, Tensor | Deferred]:
    """Return a model's plain weights with the experts' matrices in stacks again."""
    weights = dict(weights)
    for path, owner, name in stacks_in(model):
        matrices = [weights.pop(f"{path}.{number}.weight") for number in range(len(getattr(owner, name)))]
        shape = matrices[0].shape[::-1] if owner.is_transposed else matrices[0].shape
        pieces = partial(_each_whole, matrices, owner.is_transposed)
        weights[path] = Deferred((len(matrices), *shape), matrices[0].dtype, pieces)
    return weights


def _each_whole(matrices: list[Tensor | Deferred], transposed: bool) -> Iterator[Tensor]:
    for matrix in matrices:
        whole = torch.cat([each.clone() for each in matrix.pieces()]) if isinstance(matrix, Deferred) else matrix
        yield whole.t() if transposed else whole


class Unstacked(Mapping[str, Tensor]):
    """The matrices of a stack in a file, by their numbers. `read` gives the stack."""

    def __init__(self, read: Callable[[], Tensor], count: int, transposed: bool) -> None:
        self._read = read
        self._count = count
        self._transposed = transposed

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self._count))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: str) -> Tensor:
        stack = self._read()
        if stack.dim() != 3 or len(stack) != self._count:
            return stack  # whose shape the reader reports
        return stack[int(number)].t() if self._transposed else stack[int(number)]

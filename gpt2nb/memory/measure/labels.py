"""Finding the weights, the gradients and the optimizers' state, each by what it is."""

import gc
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ...training.optimizers import Optimizer
from .allocations import Allocation
from .storages import Storages, dense_parts


def is_trained_leaf(tensor: Tensor) -> bool:
    """Return True for a tensor that autograd gives a `.grad`. A view that was taken under `no_grad` only looks so."""
    return tensor.requires_grad and tensor.is_leaf and (tensor._base is None or not tensor._base.requires_grad)


class Labels:
    """Sets the `part` of records. A label holds for the whole life of a storage."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._hooks: dict[int, RemovableHandle] = {}
        self._node: Any = None
        self._node_hook: RemovableHandle | None = None

    def label(self, tensors: Mapping[str, Tensor | None], part: str) -> None:
        """Say which part some named tensors belong to."""
        for name, tensor in tensors.items():
            for dense in dense_parts(tensor) if isinstance(tensor, Tensor) else []:
                record, _ = self._storages.record(dense, born=False, part=part)
                if record:
                    record.part = part
                    record.owner = name
                    record.shape = tuple(dense.shape)
                    record.operation = ""
                    record.batched = False

    def module(self, root: nn.Module) -> None:
        """Label a model's buffers, its parameters and their gradients."""
        parameters = dict(root.named_parameters())
        self.label(dict(root.named_buffers()) | parameters, "weights")
        self.label({name: each.grad for name, each in parameters.items() if each.is_leaf}, "gradients")
        for weight in parameters.values():
            if record := self._storages.find(weight):
                record.trained = weight.requires_grad

    def weight(self, tensor: Tensor, record: Allocation) -> None:
        """Label a parameter or another leaf that is trained, its gradient, and each gradient that it gets later."""
        if record.part == "optimizer":  # a master copy
            return
        if record.part != "weights":
            self.label({"": tensor}, "weights")
        if not is_trained_leaf(tensor):
            return
        record.trained = True
        self.label({record.owner: tensor.grad}, "gradients")
        known = self._hooks.get(id(tensor))
        if known is None or known.hooks_dict_ref() is None:  # the second is a dead tensor that had the same id
            self._hooks[id(tensor)] = tensor.register_hook(unserializable_hook(partial(self._gradient, record)))

    def node(self, node: Any) -> None:
        """Label what the running node of a backward pass hands to weights. A tied weight gets a gradient a use."""
        if node is self._node:
            return
        if self._node_hook:
            self._node_hook.remove()
        # The last node may have given its weight a copy of the gradient, as it does of a sparse one.
        variable: Any = getattr(self._node, "variable", None)
        if (weight := self._storages.find(variable)) and weight.part == "weights" and variable.grad is not None:
            self._gradient(weight, variable.grad)
        self._node = node
        self._node_hook = None
        next_nodes = [each for each, _ in getattr(node, "next_functions", ())]
        weights = [self._storages.find(getattr(each, "variable", None)) for each in next_nodes]

        def label_results(results: tuple[Tensor | None, ...], _: object) -> None:
            for weight, gradient in zip(weights, results):
                if weight and weight.part == "weights" and gradient is not None:
                    self._gradient(weight, gradient)

        if any(weights):
            self._node_hook = node.register_hook(label_results)

    def our_state(self, optimizer: Optimizer) -> None:
        self.label(optimizer.state, "optimizer")

    def torch_moments(self, optimizer: torch.optim.Optimizer) -> None:
        """Note in a torch optimizer's weights how many averages it will keep of each."""
        for group in optimizer.param_groups:
            for record in filter(None, map(self._storages.find, group["params"])):
                record.moments = 2 if "betas" in group else int(bool(group.get("momentum")))

    def torch_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Label a torch optimizer's state, by the names of its weights."""
        self.torch_moments(optimizer)
        for weight, state in optimizer.state.items():
            record = self._storages.find(weight)
            name = record.owner if record else ""
            self.label({f"{name}.{key}": tensor for key, tensor in state.items()}, "optimizer")

    def survivors(self) -> None:
        """Search all objects for weights and state that were made but never used, as those gave no sign."""
        alive = (each for each in self._storages.records if each.died == math.inf)
        if not any(each.part == "other" and each.born and each.shape for each in alive):
            return
        objects = gc.get_objects()  # perhaps a million, so their types are sifted first
        wanted = {Tensor, nn.Module, Optimizer, torch.optim.Optimizer}
        kinds = {kind for kind in set(map(type, objects)) if not wanted.isdisjoint(kind.__mro__)}
        for found in [found for found in objects if type(found) in kinds]:
            kind = type(found)
            if kind is nn.Parameter or kind is Tensor:
                if kind is nn.Parameter or is_trained_leaf(found):
                    self._relabel([found], "weights")
                    self._relabel([found.grad], "gradients")
            elif issubclass(kind, nn.Module):
                self._relabel(list(vars(found).get("_buffers", {}).values()), "weights")
            elif Optimizer in kind.__mro__:
                self._relabel(list(vars(found).get("state", {}).values()), "optimizer")
            elif issubclass(kind, torch.optim.Optimizer):
                for state in vars(found).get("state", {}).values():
                    self._relabel(list(state.values()), "optimizer")

    def remove_hooks(self) -> None:
        self.node(None)
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _gradient(self, weight: Allocation, gradient: Tensor) -> None:
        self.label({weight.owner: gradient}, "gradients")

    def _relabel(self, tensors: list[object], part: str) -> None:
        for record in map(self._storages.find, tensors):
            if record and record.part == "other":
                record.part = part
                record.batched = False

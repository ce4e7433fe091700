"""The naive recipe, for teaching: the same loss, computed in the ways that waste memory."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.module_tracker import ModuleTracker

from ...batching.batches import Examples, TextBatch
from ...errors import Error
from ...tokenizer import IGNORED
from ...training.objectives import Measure, NextToken, Objective

NAIVE_OPTIONS = ("cache", "attention", "logits")
"""Keeping keys and values, writing out the attention matrix, and holding the logits of every position."""


def parse_naive(naive: bool | str | Collection[str]) -> frozenset[str]:
    """Return the options that the argument `naive` asks for."""
    if isinstance(naive, bool):
        return frozenset(NAIVE_OPTIONS if naive else ())
    chosen = [naive] if isinstance(naive, str) or not isinstance(naive, Collection) else naive
    if not all(each in NAIVE_OPTIONS for each in chosen):
        raise Error(f"naive must be True, False or some of {NAIVE_OPTIONS}, not {naive!r}.")
    return frozenset(chosen)


def with_naive_options(lean: Any, chosen: frozenset[str]) -> Objective:
    """Return the same loss with the chosen options. That of attention needs `attention_kernel` around the step."""
    return _Naive(lean, chosen) if chosen - {"attention"} else lean


def attention_kernel(chosen: frozenset[str]) -> AbstractContextManager[object]:
    """Return a context in which attention has the chosen option. It must span the backward pass, which recomputes."""
    return sdpa_kernel(SDPBackend.MATH) if "attention" in chosen else nullcontext()


class _KeptCache:
    """Stores keys and values for a generation that never comes."""

    def __init__(self) -> None:
        self._present: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not ModuleTracker().is_bw:  # where a block is being recomputed
            self._present.append(torch.stack([keys.detach(), values.detach()]))
        return keys, values


class _Naive(Objective):
    def __init__(self, lean: NextToken, chosen: frozenset[str]) -> None:
        self.module = lean.module
        self._lean = lean
        self._chosen = chosen
        self._output: list[object] = []  # a training script holds its model's output until the next call

    def begin_step(self, examples: Examples, number: int) -> None:
        self._lean.begin_step(examples, number)

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        module = self._lean.module
        caches = [_KeptCache() for _ in module.blocks] if "cache" in self._chosen else None
        self._output = [caches]
        if "logits" not in self._chosen:
            return self._lean.language(self._lean.hidden(batch, caches=caches), batch, scale)
        logits = module.logits(module.hidden_states(batch.ids, caches=caches, blocks=self._lean.blocks))
        self._output.append(logits.detach())
        loss = F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="sum")
        return Measure(loss, (batch.targets != IGNORED).sum().float())

"""What training and generation need of a model. An architecture is one subclass; GPT-2's is in gpt2.py.

B is the batch, T the tokens and C the width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Error
from ..files import Content
from ..tokenizer import Tokenizer

LONGEST_SUM = 16384
"""The greatest inner size of a matrix product. From 32,767 on, Apple's M1 and M2 get them wrong (pytorch#195163)."""


class LayerCache(Protocol):
    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return all that the new tokens may attend to."""


class CausalModel(nn.Module, ABC):
    @property
    @abstractmethod
    def window(self) -> int:
        """The most tokens that it reads at once."""

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The layers that can be recomputed. Each has a `LayerCache` in generation."""

    @property
    @abstractmethod
    def output_weight(self) -> Tensor:
        """(vocabulary, C). The logits are the hidden states times its transpose."""

    @abstractmethod
    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        caches: Sequence[LayerCache] | None = None,
        blocks: Sequence[Callable[..., Tensor]] | None = None,
        lookup: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """(B, T, C) for ids (B, T). `mask` (B, 1, T, keys) replaces the causal one.

        `blocks` stand in for the model's own, and `lookup(weight, ids)` for its token embedding. That is how training
        saves memory without changing the model.
        """

    @abstractmethod
    def files(self, tokenizer: Tokenizer) -> dict[str, Content]:
        """The files of a folder that transformers opens, by name. Adapters are not among them."""

    @property
    def device(self) -> torch.device:
        return self.output_weight.device

    @property
    def speakers(self) -> tuple[str, ...]:
        """What the user's and the bot's turns start with, if anything."""
        return ()

    @property
    def segments(self) -> tuple[int, ...]:
        """The ids whose embeddings mark the persona, the user and the bot, if it was trained with them."""
        return ()

    @property
    def ranking_head(self) -> nn.Linear | None:
        """Scores a reply from the hidden state of its last token."""
        return None

    def watch_layers(self, ids: Tensor, watch: Callable[[Tensor, Tensor], object]) -> None:
        """Read `ids` (B, T), and call `watch(attention, hidden)` after each layer.

        `attention` is (B, heads, T, T). `hidden` is what `hidden_states` would give if that layer were the last.
        """
        raise Error("Only the layers of a GPT-2 can be shown. `tokens`, `next_tokens` and `surprise` take any model.")

    def logits(self, hidden: Tensor) -> Tensor:
        if hidden.device.type == "mps" and torch.is_grad_enabled():  # the backward pass sums over the vocabulary
            return torch.cat([F.linear(hidden, tile) for tile in self.output_weight.split(LONGEST_SUM)], -1)
        return F.linear(hidden, self.output_weight)

    def set_dropout(self, probability: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability


def padding_mask(keep: Tensor, queries: Tensor) -> Tensor:
    """The causal mask (B, 1, T, keys) that hides the keys where `keep` (B, keys) is false.

    `queries` (T) gives each query's place among the keys. Padding sees itself, since an empty row would give NaN.
    """
    keys = torch.arange(keep.shape[1], device=keep.device)
    queries = queries[:, None]
    return (keep[:, None, None, :] & (keys <= queries)) | (keys == queries)

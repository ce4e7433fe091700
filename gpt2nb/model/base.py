"""The interface of a language model: what training and generation need of it.

An architecture is one subclass. GPT-2's is in gpt2.py, and the one for transformers' models is in hf.py. In shapes,
B is the batch, T the tokens and C the width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Error
from ..tokenizer import IGNORED
from .config import Config
from .quantize import LONGEST_SUM, Matrix, frozen_product


class LayerCache(Protocol):
    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return all that the new tokens may attend to."""


class Output(NamedTuple):
    loss: Tensor | None
    logits: Tensor
    mc_loss: Tensor | None = None
    mc_logits: Tensor | None = None


class CausalModel(nn.Module, ABC):
    config: Config

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The layers that can be recomputed. Each has a `LayerCache` in generation."""

    @property
    @abstractmethod
    def embeddings(self) -> Sequence[nn.Embedding | nn.Linear]:
        """The token embedding and, if it has a weight of its own, the output layer. Each is (vocabulary, C)."""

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
        """Return the last hidden states (B, T, C) for `ids` (B, T). `mask` (B, 1, T, keys) replaces the causal one.

        `blocks` stand in for the model's own, and `lookup(weight, ids)` for its token embedding. That is how training
        saves memory without changing the model.
        """

    @abstractmethod
    def watch_layers(self, ids: Tensor, watch: Callable[[Tensor, Tensor], object]) -> None:
        """Read `ids` (B, T), and call `watch(attention, hidden)` after each layer.

        `attention` is (B, heads, T, T). `hidden` is what `hidden_states` would give if that layer were the last.
        """

    @property
    def takes_masks(self) -> bool:
        """Whether `hidden_states` takes positions, a mask and caches. If not, generation uses `continued`."""
        return True

    def continued(self, ids: Tensor, state: dict[str, object]) -> Tensor:
        """Return the hidden states of `ids` (1, T) after the tokens that `state` remembers, and add them to it."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        """The type of its activations. Frozen weights may be held in a narrower one."""
        return torch.float32 if self.config.is_low_precision else self.output_weight.dtype

    @property
    def window(self) -> int:
        """The most tokens that it reads at once."""
        return self.config.n_positions

    @property
    def output_weight(self) -> Tensor:
        """The output layer's weight (vocabulary, C). The logits are the hidden states times its transpose."""
        return self.embeddings[-1].weight

    @property
    def embedding_name(self) -> str:
        return next(name for name, each in self.named_parameters() if each is self.embeddings[0].weight)

    @property
    def device(self) -> torch.device:
        return self.output_weight.device

    @property
    def speakers(self) -> tuple[str, ...]:
        """What the user's and the bot's turns start with, if anything."""
        return self.config.speakers

    @property
    def segments(self) -> tuple[int, ...]:
        """The ids whose embeddings mark the persona, the user and the bot, if it was trained with them."""
        return self.config.segments

    @property
    def ranking_head(self) -> nn.Linear | None:
        """The layer that scores a reply from the hidden state of its last token, if there is one."""
        return None

    def current_config(self) -> Config:
        return self.config

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the weights by the names that they have in a file, without any LoRA adapters."""
        return {name: each for name, each in self.state_dict(keep_vars=True).items() if ".lora_" not in name}

    def places_of(self, ids: Tensor) -> Tensor:
        """Return the positions 0 to T - 1, or raise an error if the model cannot read so many tokens."""
        length = ids.shape[-1]
        if length > self.window:
            raise Error(f"The model reads {self.window:,} tokens at most, not {length:,}. Cut the input.")
        return torch.arange(length, device=ids.device)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.output_weight.dtype != self.dtype:
            return frozen_product(hidden.flatten(0, -2), Matrix(self.output_weight)).unflatten(0, hidden.shape[:-1])
        if hidden.device.type == "mps" and torch.is_grad_enabled():  # the backward pass sums over the vocabulary
            return torch.cat([F.linear(hidden, tile) for tile in self.output_weight.split(LONGEST_SUM)], -1)
        return F.linear(hidden, self.output_weight)

    def set_dropout(self, probability: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of each position's logits against the label of the next position."""
    targets = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """Attend with torch's fused kernel. Without a `mask`, each token sees itself and those before it."""
    # A lone query is the newest token, which sees all of the cache. `bool` is for an export, where a size is a symbol.
    is_causal = mask is None and bool(q.shape[2] > 1)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=is_causal, scale=scale)


def attention_weights(q: Tensor, k: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Return how much each token takes from each one, as (B, heads, T, T). The fused kernel never stores this."""
    scores = q @ k.transpose(2, 3) * scale
    hidden = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1) if mask is None else ~mask
    return scores.masked_fill(hidden, -torch.inf).softmax(-1)


def padding_mask(keep: Tensor, queries: Tensor) -> Tensor:
    """Return the causal mask (B, 1, T, keys) that also hides the keys where `keep` (B, keys) is false.

    `queries` (T) gives each query's place among the keys. Padding sees itself, since an empty row would give NaN.
    """
    keys = torch.arange(keep.shape[1], device=keep.device)
    queries = queries[:, None]
    return (keep[:, None, None, :] & (keys <= queries)) | (keys == queries)

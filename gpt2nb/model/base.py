"""The interface of a language model: what training and generation need of it.

An architecture is one subclass. GPT-2's is in gpt2.py, and the one for transformers' models is in hf.py. In shapes,
B is the batch, T the tokens and C the width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Error
from ..tensorfile import Deferred
from ..tokenizer import IGNORED
from .config import Config
from .fusing import fused_block
from .output import Head, output_layer
from .products import frozen_product
from .quantize import LONGEST_SUM, Matrix, without_autocast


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
    product_dtype: torch.dtype | None = None
    """The type of its products, if this is a copy that generates in half precision."""

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The layers that can be recomputed. Each has a `LayerCache` in generation."""

    @property
    def fusable_blocks(self) -> Sequence[Callable[..., Tensor]]:
        """The same, to be compiled where a `Fuser` is active."""
        return [partial(fused_block, block) for block in self.blocks]

    @property
    def exact_layers(self) -> set[nn.Module]:
        """The linear layers in its blocks that get no adapter, and stay in fp32."""
        return set()

    @property
    def tables(self) -> Sequence[nn.Embedding]:
        """The embeddings of tokens that are only looked up, and so can stay on the host while they are frozen."""
        return []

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

    passes_over_padding = False
    """Whether `continued` is known to give a row that is padded on the left what it gives that row alone."""

    def continued(self, ids: Tensor, state: dict[str, object], keep: Tensor | None = None) -> Tensor:
        """Return the hidden states of `ids` (B, T) after the tokens that `state` remembers, and add them to it.

        `keep` (B, all tokens so far) is 0 at any padding.
        """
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
        """The output layer's weight (vocabulary, C)."""
        return self.embeddings[-1].weight

    @property
    def head(self) -> Head:
        """The whole output layer."""
        return Head(self.output_weight, dtype=self.product_dtype)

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

    def fuse_norms(self) -> None:
        """Make each norm one kernel on a CUDA card. GPT-2's are already."""

    def current_config(self) -> Config:
        return self.config

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the weights by name, without any LoRA adapters."""
        return {name: each for name, each in self.state_dict(keep_vars=True).items() if ".lora_" not in name}

    def as_published(self, weights: dict[str, Tensor | Deferred]) -> dict[str, Tensor | Deferred]:
        """Give its plain weights the names and shapes that transformers' files have."""
        return weights

    def places_of(self, ids: Tensor) -> Tensor:
        """Return the positions 0 to T - 1, or raise an error if the model cannot read so many tokens."""
        length = ids.shape[-1]
        if length > self.window:
            raise Error(f"The model reads {self.window:,} tokens at most, not {length:,}. Cut the input.")
        return torch.arange(length, device=ids.device)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.head
        rows = hidden.flatten(0, -2)
        if head.dtype:
            with without_autocast(hidden):
                return output_layer(head, head.dtype).logits(rows).unflatten(0, hidden.shape[:-1])
        if head.weight.dtype != self.dtype:
            scores = frozen_product(rows, Matrix(head.weight)).unflatten(0, hidden.shape[:-1])
        elif hidden.device.type == "mps" and torch.is_grad_enabled():  # the backward pass sums over the vocabulary
            scores = torch.cat([F.linear(hidden, tile) for tile in head.weight.split(LONGEST_SUM)], -1)
        else:
            scores = F.linear(hidden, head.weight)
        return head.capped(scores if head.bias is None else scores + head.bias)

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
    if mask is None and q.shape[2] > 1:  # a lone query is the newest token, which sees all of the cache
        return F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scale)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)


def attention_weights(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """Return how much each token takes from each one, as (B, heads, T, T). The fused kernel never stores this."""
    scores = q @ k.transpose(2, 3) * scale
    later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)
    return scores.masked_fill(later, -torch.inf).softmax(-1)


def as_scores(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask as what it adds to the attention's scores: 0 where a key is seen, and -inf elsewhere."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def padding_mask(keep: Tensor, queries: Tensor) -> Tensor:
    """Return the causal mask (B, 1, T, keys) that also hides the keys where `keep` (B, keys) is false.

    `queries` (T) gives each query's place among the keys. Padding sees itself, since an empty row would give NaN.
    """
    keys = torch.arange(keep.shape[1], device=keep.device)
    queries = queries[:, None]
    return (keep[:, None, None, :] & (keys <= queries)) | (keys == queries)

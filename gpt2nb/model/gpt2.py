"""GPT-2. Parameters have transformers' names and shapes; B is the batch, T the tokens and C the width.

The output layer has no weight of its own: it multiplies by the token embedding, so nothing can untie the two.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import (
    CausalModel,
    LayerCache,
    Output,
    as_scores,
    attention_weights,
    causal_attention,
    next_token_loss,
    padding_mask,
)
from .config import Config
from .quantize import compute_dtype

INITIAL_STD = 0.02
"""The standard deviation of a new matrix in GPT-2."""
_USUAL_WIDTH = 768  # the width that it suits


class Projection(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as in GPT-2's files."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        # F.linear would need the weight transposed, which Apple's GPUs get wrong (pytorch#162730).
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])

    def extra_repr(self) -> str:
        return "{} -> {}".format(*self.weight.shape)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.heads = config.n_head
        self.scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer + 1
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd)
        self.c_proj = Projection(config.n_embd, config.n_embd)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        q, k, v = self.project(x)
        if cache is not None:
            k, v = cache.extend(k, v)
        y = self.attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return self.dropout(self.c_proj(y))

    def project(self, x: Tensor) -> list[Tensor]:
        """Return the queries, keys and values, each (B, heads, T, C / heads)."""
        return [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, dim=-1)]

    def weights(self, x: Tensor) -> Tensor:
        q, k, _ = self.project(x)
        return attention_weights(q, k, self.scale)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        dropout = self.dropout.p if self.training else 0.0
        return causal_attention(q, k, v, mask, dropout, self.scale)


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = Projection(config.n_embd, config.inner)
        self.act = nn.GELU("none" if config.activation_function == "gelu" else "tanh")
        self.c_proj = Projection(config.inner, config.n_embd)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, mask: Tensor | None = None, cache: LayerCache | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), mask, cache)
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    """Everything before the heads."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wte = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.n_embd), freeze=False)
        self.wpe = nn.Embedding.from_pretrained(torch.empty(config.n_positions, config.n_embd), freeze=False)
        self.dropout = nn.Dropout(0.0)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(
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
        """Return the last hidden states. `CausalModel.hidden_states` explains the arguments."""
        embed = self.wte if lookup is None else partial(lookup, self.wte.weight)
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device)
        x = embed(ids) + self.wpe(positions)  # which widens a token embedding that is held in 16 bits
        if segments is not None:
            x = x + embed(segments)
        x = self.dropout(x)
        if mask is not None and mask.is_cuda:  # or each block would launch the kernels for this
            mask = as_scores(mask, compute_dtype(x))
        for layer, block in enumerate(blocks or list(self.h)):
            x = block(x, mask, caches[layer] if caches else None)
        return self.ln_f(x)


class ChoiceHead(nn.Module):
    """Scores a reply from the hidden state of its last token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.summary = nn.Linear(config.n_embd, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.summary(hidden).squeeze(-1)


class GPT2(CausalModel):
    """GPT-2 with its heads. A new one's matrices are uninitialised: load weights into it, or call `randomise`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.transformer = Transformer(config)
        self.multiple_choice_head = ChoiceHead(config) if config.head == "double" else None

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        mc_token_ids: Tensor | None = None,
        mc_labels: Tensor | None = None,
    ) -> Output:
        """Compute full logits, from transformers' arguments. Inputs are (B, T), or (B, candidates, T) to rank."""
        places = self.places_of(input_ids)

        def as_rows(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.reshape(-1, input_ids.shape[-1])

        keep = as_rows(attention_mask)
        mask = None if keep is None else padding_mask(keep.bool(), places)
        hidden = self.transformer(as_rows(input_ids), as_rows(position_ids), as_rows(token_type_ids), mask)
        hidden = hidden.reshape(*input_ids.shape, -1)
        logits = self.logits(hidden)
        loss = None if labels is None else next_token_loss(logits, labels)
        if self.multiple_choice_head is None:
            return Output(loss, logits)

        scores = self.multiple_choice_head(hidden)
        mc_logits = scores[..., -1] if mc_token_ids is None else scores.gather(-1, mc_token_ids[..., None])[..., 0]
        mc_loss = None
        if mc_labels is not None:
            mc_loss = F.cross_entropy(mc_logits.reshape(-1, mc_logits.shape[-1]).float(), mc_labels.flatten())
        return Output(loss, logits, mc_loss, mc_logits)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return list(self.transformer.h)

    @property
    def embeddings(self) -> Sequence[nn.Embedding]:
        return [self.transformer.wte]

    @property
    def ranking_head(self) -> nn.Linear | None:
        return None if self.multiple_choice_head is None else self.multiple_choice_head.summary

    def hidden_states(self, ids: Tensor, *inputs: Tensor | None, **options: Any) -> Tensor:  # type: ignore[override]
        return self.transformer(ids, *inputs, **options)

    def watch_layers(self, ids: Tensor, watch: Callable[[Tensor, Tensor], object]) -> None:
        def watched(block: Block, x: Tensor, *_: object) -> Tensor:
            after = block(x)
            watch(block.attn.weights(block.ln_1(x)), self.transformer.ln_f(after))
            return after

        self.transformer(ids, blocks=[partial(watched, block) for block in self.transformer.h])  # type: ignore[arg-type]

    def current_config(self) -> Config:
        """Return `config`, no longer marked `untrained` if the user's own loop has trained the weights."""
        has_learned = self.config.untrained and self.transformer.ln_f.bias.any()
        return replace(self.config, untrained=False) if has_learned else self.config

    @torch.no_grad()
    def randomise(self, seed: int = 0) -> "GPT2":
        """Draw the matrices as the GPT-2 paper does."""
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                depth = math.sqrt(2 * self.config.n_layer) if name.endswith("c_proj.weight") else 1
                parameter.normal_(0, INITIAL_STD / depth, generator=generator)
        return self

    @torch.no_grad()
    def initialise(self, seed: int = 0) -> "GPT2":
        """Draw weights from which a small model learns sooner than from those of `randomise`.

        The paper's 0.02 suits a width of 768, so here it grows as the model narrows. Positions start as waves, in which
        neighbours are alike and every shift is a rotation, so that attention can find the previous token early.
        """
        self.randomise(seed)
        width = self.config.n_embd
        window = self.config.n_positions
        gain = math.sqrt(_USUAL_WIDTH / width)
        for name, parameter in self.named_parameters():
            if name.endswith(("wte.weight", "c_attn.weight", "c_fc.weight")):
                parameter.mul_(gain)
        angles = torch.arange(window)[:, None] * window ** -torch.linspace(0, 1, math.ceil(width / 2))
        waves = torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width] * math.sqrt(2)  # of variance 1
        self.transformer.wpe.weight.copy_(INITIAL_STD * gain * waves)
        return self

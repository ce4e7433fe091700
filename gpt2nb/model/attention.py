"""The attention that gpt2nb lends to transformers' layers, so that they take our masks and our cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Error
from .base import LayerCache, attention_weights, causal_attention

_UNSUPPORTED = {"softcap": "capped attention scores", "s_aux": "attention sinks", "position_bias": "attention biases"}


class Context(NamedTuple):
    """What one layer's attention needs from us. transformers passes it down as a keyword argument."""

    mask: Tensor | None
    cache: LayerCache | None
    see_weights: Callable[[Tensor], object] | None


def attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object,
    *,
    context: Context,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Compute attention, as transformers' `AttentionInterface` asks. `q`, `k` and `v` are (B, heads, T, C / heads)."""
    for name, what in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise Error(f"{type(module).__name__} uses {what}, which gpt2nb does not apply. Choose another model.")
    scale = scaling or q.shape[-1] ** -0.5
    q = q.to(v.dtype)  # RoPE has undone autocast
    k = k.to(v.dtype)
    if context.cache is not None:
        k, v = context.cache.extend(k, v)
    shared = q.shape[1] // k.shape[1]  # query heads for each key head
    if shared > 1:
        k = k.repeat_interleave(shared, dim=1)
        v = v.repeat_interleave(shared, dim=1)
    mask = context.mask
    if sliding_window and k.shape[2] > sliding_window:
        mask = _within_window(mask, sliding_window, q, k)
    if context.see_weights:
        context.see_weights(attention_weights(q, k, scale, mask))
    return causal_attention(q, k, v, mask, dropout, scale).transpose(1, 2), None


def _within_window(mask: Tensor | None, window: int, q: Tensor, k: Tensor) -> Tensor:
    """Leave each query only the last `window` keys that it sees. Counting them passes over any padding."""
    queries = q.shape[2]
    keys = k.shape[2]
    if mask is None:  # the queries are the newest tokens
        everything = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        return everything.tril(keys - queries).triu(keys - queries - window + 1)
    if mask.is_floating_point():  # 0 where a key is seen
        mask = mask == 0
    so_far = mask.int()
    for power in range((keys - 1).bit_length()):  # a cumulative sum, which TorchTPU cannot always compile as such
        so_far = so_far + F.pad(so_far[..., : -(2**power)], (2**power, 0))
    return mask & (so_far > so_far[..., -1:] - window)

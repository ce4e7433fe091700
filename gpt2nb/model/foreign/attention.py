"""The attention that gpt2nb lends to transformers' layers, so that they take our masks and our cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import LayerCache, causal_attention

_QUERIES_AT_ONCE = 256  # where the attention matrix must be written out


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
    attention_mask: Tensor | None,
    *,
    context: Context | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Compute attention, as transformers' `AttentionInterface` asks. `q`, `k` and `v` are (B, heads, T, C / heads).

    Without a `context`, the model has made its own mask and used its own cache. `s_aux` is each head's sink: a score
    that takes a share of the attention and gives nothing.
    """
    scale = scaling or q.shape[-1] ** -0.5
    k = k.to(v.dtype)  # RoPE has undone autocast
    mask = attention_mask
    if context:
        if context.cache is not None:
            k, v = context.cache.extend(k, v)
        mask = context.mask
        if sliding_window and k.shape[2] > sliding_window:
            mask = _within_window(_as_booleans(mask), sliding_window, q, k)
    q = q.to(v.dtype)
    shared = q.shape[1] // k.shape[1]  # query heads for each key head
    is_fused = softcap is None and s_aux is None
    see_weights = context.see_weights if context else None
    if is_fused and not see_weights and q.shape[2] == 1 and shared > 1:
        return _one_query(q, k, v, mask, dropout, scale), None
    if shared > 1:
        k = k.repeat_interleave(shared, dim=1)
        v = v.repeat_interleave(shared, dim=1)
    if is_fused and not see_weights:
        return causal_attention(q, k, v, mask, dropout, scale).transpose(1, 2), None

    mask = _as_booleans(mask)
    if mask is None:
        mask = _within_window(None, k.shape[2], q, k)
    weights_of = partial(_weights, scale=scale, cap=softcap, sinks=s_aux)
    if see_weights:
        see_weights(weights_of(q, k, mask))
    return _written_out(weights_of, q, k, v, mask, dropout).transpose(1, 2), None


def _as_booleans(mask: Tensor | None) -> Tensor | None:
    """Return a mask in which True means seen. One of numbers, which is added to the scores, has 0 there."""
    return mask == 0 if mask is not None and mask.is_floating_point() else mask


def _one_query(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """Attend from one token. The heads that share keys ask as if they were tokens, so the cache is not copied."""
    queries = q.reshape(*k.shape[:2], -1, q.shape[3])
    answers = F.scaled_dot_product_attention(queries, k, v, mask, dropout, scale=scale)
    return answers.flatten(1, 2)[:, None]


def _weights(q: Tensor, k: Tensor, mask: Tensor, scale: float, cap: float | None, sinks: Tensor | None) -> Tensor:
    """Return how much each query takes from each key, as (B, heads, queries, keys)."""
    scores = ((q * scale) @ k.transpose(2, 3)).float()
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~mask, torch.finfo().min)
    if sinks is None:
        return scores.softmax(-1)
    sinks = sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _written_out(
    weights_of: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float
) -> Tensor:
    """Attend without the fused kernel, a few queries at a time, so that the whole attention matrix never exists."""
    from torch.utils.checkpoint import checkpoint

    def attended(queries: Tensor, seen: Tensor) -> Tensor:
        return F.dropout(weights_of(queries, k, seen), dropout).to(v.dtype) @ v

    if q.shape[2] <= _QUERIES_AT_ONCE:
        return attended(q, mask)
    recomputes = torch.is_grad_enabled() and q.device.type != "xla"  # where torch's checkpoint crashes
    call = partial(checkpoint, attended, use_reentrant=False) if recomputes else attended
    parts = zip(q.split(_QUERIES_AT_ONCE, 2), mask.split(_QUERIES_AT_ONCE, -2))
    return torch.cat([call(queries, seen) for queries, seen in parts], 2)


def _within_window(mask: Tensor | None, window: int, q: Tensor, k: Tensor) -> Tensor:
    """Leave each query only the last `window` keys that it sees. Counting them passes over any padding."""
    queries = q.shape[2]
    keys = k.shape[2]
    if mask is None:  # the queries are the newest tokens
        everything = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        return everything.tril(keys - queries).triu(keys - queries - window + 1)
    so_far = mask.int()
    for power in range((keys - 1).bit_length()):  # a cumulative sum, which TorchTPU cannot always compile as such
        so_far = so_far + F.pad(so_far[..., : -(2**power)], (2**power, 0))
    return mask & (so_far > so_far[..., -1:] - window)

"""Running the model one token at a time, on keys and values that are kept."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..model.base import CausalModel, padding_mask
from ..model.output import OutputLayer, compute_dtype
from .replay import Replayed

_ROUND_WIDTH, _ROUND_ROOM = 32, 64  # with fixed shapes, so that prompts of like length share theirs
_WORTH_RECORDING = 8  # tokens


class _Layer:
    def __init__(self, cache: "KVCache") -> None:
        self._cache = cache
        self._stores: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache = self._cache
        if not self._stores:
            shape = *keys.shape[:2], cache.room, keys.shape[3]
            self._stores = [keys.new_zeros(shape), keys.new_zeros(shape)]
        for store, new in zip(self._stores, (keys, values)):
            store.index_copy_(2, cache.slots, new)
        return self._stores[0][:, :, : cache.visible], self._stores[1][:, :, : cache.visible]


class KVCache:
    """Rows are padded on the left, and room for `more` tokens is set aside at once.

    With `fixed`, all calls but the first have the same shapes and read their place from a tensor. So XLA compiles
    them once, and a CUDA graph can replay them.
    """

    def __init__(self, module: CausalModel, lengths: Sequence[int], more: int, fixed: bool) -> None:
        self._module, self._fixed = module, fixed
        self._width = _round_up(max(lengths), _ROUND_WIDTH if fixed else 1)
        self.room = _round_up(self._width + more, _ROUND_ROOM if fixed else 1)
        self._used = 0
        self._gaps = torch.tensor([self._width - length for length in lengths])[:, None]
        self._masked = fixed or min(lengths) < self._width
        self._keep = (torch.arange(self.room) >= self._gaps).to(module.device)
        self._layers = [_Layer(self) for _ in module.blocks]
        dtype = compute_dtype(module.output_weight)
        self._logits = OutputLayer(module.output_weight, dtype).logits if dtype.itemsize < 4 else module.logits
        self._next_token: Callable[[Tensor], Tensor] = self._forward
        if fixed and more >= _WORTH_RECORDING and Replayed.suits(module):
            self._next_token = Replayed(self._forward)

    def feed(self, rows: Sequence[Sequence[int]], segments: Sequence[Sequence[int]] | None) -> Tensor:
        """The next token's logits (B, vocabulary). Feed the prompts first, then one token a row."""
        run, count = (self._next_token, 1) if self._used else (self._forward, self._width)
        slots = torch.arange(self._used, self._used + count).expand(len(rows), count)
        positions = (slots - self._gaps).clamp(min=0)
        self._used += count
        self.visible = self.room if self._fixed else self._used
        inputs = [_padded(rows, count), positions, slots]
        if segments:
            inputs.append(_padded(segments, count))
        # One transfer, of more than one number: XLA would make a lone 0 or 1 a constant and compile again.
        return run(torch.stack(inputs).to(self._module.device))

    def _forward(self, inputs: Tensor) -> Tensor:
        ids, positions, slots, *segments = inputs
        self.slots = slots[0]  # the same in every row
        mask = padding_mask(self._keep[:, : self.visible], self.slots) if self._masked else None
        hidden = self._module.hidden_states(
            ids, positions, segments[0] if segments else None, mask, caches=self._layers
        )
        return self._logits(hidden[:, -1])

    def close(self) -> None:
        """Free the keys and values now: what holds them points back here, and would wait for the garbage collector."""
        vars(self).clear()


def _padded(rows: Sequence[Sequence[int]], width: int) -> Tensor:
    return torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple

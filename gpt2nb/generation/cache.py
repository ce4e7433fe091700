"""Running the model one token at a time, on keys and values that are kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..model.gpt2 import GPT2, padding_mask


class _Layer:
    def __init__(self, cache: "Cache") -> None:
        self._cache = cache
        self._stores: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache = self._cache
        if not self._stores:
            shape = *keys.shape[:2], cache.keep.shape[1], keys.shape[3]
            self._stores = [keys.new_zeros(shape), keys.new_zeros(shape)]
        for store, new in zip(self._stores, (keys, values)):
            store.index_copy_(2, cache.slots, new)
        return self._stores[0][:, :, : cache.visible], self._stores[1][:, :, : cache.visible]


class Cache:
    """Rows are padded on the left, and room for `more` tokens is set aside at once.

    With `fixed`, all calls but the first have the same shapes and read their place from a tensor, so XLA compiles once.
    """

    def __init__(self, module: GPT2, lengths: Sequence[int], more: int, fixed: bool) -> None:
        self._module, self._fixed = module, fixed
        self._device = module.transformer.wpe.weight.device
        self._width, self._used = max(lengths), 0
        self._gaps = torch.tensor([self._width - length for length in lengths])[:, None]
        self._masked = fixed or min(lengths) < self._width
        self.keep = (torch.arange(self._width + more) >= self._gaps).to(self._device)
        self._layers = [_Layer(self) for _ in module.transformer.h]

    def feed(self, rows: Sequence[Sequence[int]], segments: Sequence[Sequence[int]] | None) -> Tensor:
        """The next token's logits (B, vocabulary). Feed the prompts first, then one token a row."""
        count = 1 if self._used else self._width
        slots = torch.arange(self._used, self._used + count)
        self._used += count
        self.visible = self.keep.shape[1] if self._fixed else self._used
        tables = [[[0] * (count - len(row)) + list(row) for row in each] for each in (rows, segments or rows)]
        positions = (slots - self._gaps).clamp(min=0)
        # One transfer, of more than one number: XLA would make a lone 0 or 1 a constant and compile again.
        inputs = torch.cat([torch.tensor(tables), torch.stack([positions, slots.expand_as(positions)])]).to(
            self._device
        )
        self.slots = inputs[3, 0]
        mask = padding_mask(self.keep[:, : self.visible], self.slots) if self._masked else None
        hidden = self._module.transformer(
            inputs[0], inputs[2], inputs[1] if segments else None, mask, caches=self._layers
        )
        return self._module.logits(hidden[:, -1])

    def close(self) -> None:
        """Free the keys and values now: the layers point back here, so they would wait for the garbage collector."""
        self._layers.clear()

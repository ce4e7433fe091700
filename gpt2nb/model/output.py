"""The output layer, made ready for many products in the current precision."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .products import side_by_side
from .quantize import ALIGNMENT, LONGEST_SUM, Matrix, is_in_host_memory

_CPU_TILE = 256  # ids a thread
_SAMPLED_ROWS = 1024  # whose mean stands for that of all


class Head(NamedTuple):
    """What turns hidden states into logits: `hidden @ weight.T + bias`, squashed to within `cap` by a tanh."""

    weight: Tensor
    """(vocabulary, C)"""
    bias: Tensor | None = None
    cap: float | None = None
    dtype: torch.dtype | None = None
    """The type of its products. None means autocast's, or else that of the hidden states."""

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else (scores.float() / self.cap).tanh() * self.cap


def output_layer(head: Head, dtype: torch.dtype) -> "OutputLayer":
    """Make the layer that suits how the head's weight is held, for products in `dtype`."""
    kind = LowPrecisionOutputLayer if head.weight.itemsize < torch.float32.itemsize else OutputLayer
    return kind(head, dtype)


class OutputLayer:
    """Computes scores and their gradient outside autograd. In half precision it copies, centres and pads the weight.

    GPT-2's logits lie near -105, where bf16 can tell only halves apart. Taking the mean embedding from every row moves
    all of a position's logits alike, to around 0, and leaves the softmax as it was. Capped logits must stay where they
    are, and have no place for padding.
    """

    def __init__(self, head: Head, dtype: torch.dtype) -> None:
        weight = head.weight.detach()
        self.vocabulary = len(weight)
        self.dtype = dtype
        self._head = head
        self._matrix = weight
        self._bias = None if head.bias is None else head.bias.detach().to(dtype)
        self._mean: Tensor | None = None
        self._extra = 0  # ids of padding
        if dtype.itemsize < torch.float32.itemsize:
            if head.cap is None:
                self._mean = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].mean(0, dtype=torch.float32)
                self._extra = -self.vocabulary % ALIGNMENT
            self._prepare_half_precision(weight)

    def _prepare_half_precision(self, weight: Tensor) -> None:
        if self._mean is None:
            self._matrix = weight.to(self.dtype)
            return
        if weight.is_cuda:  # which subtracts and rounds in one pass
            self._matrix = weight.new_zeros(self.vocabulary + self._extra, weight.shape[1], dtype=self.dtype)
            torch.sub(weight, self._mean, out=self._matrix[: self.vocabulary])
        else:
            tiles = [(tile - self._mean).to(self.dtype) for tile in weight.split(LONGEST_SUM)]
            self._matrix = torch.cat([*tiles, weight.new_zeros(self._extra, weight.shape[1], dtype=self.dtype)])
        bias = weight.new_zeros(self.vocabulary, dtype=self.dtype) if self._bias is None else self._bias
        self._bias = F.pad(bias, (0, self._extra), value=-torch.inf)

    def scores(self, hidden: Tensor) -> Tensor:
        """Return scores (N, padded vocabulary) that, once capped, have the logits' softmax. Padding scores -inf."""
        if not is_in_host_memory(hidden) or self.dtype != torch.float32:
            return F.linear(hidden, self._matrix, self._bias)
        scores = hidden.new_empty(len(hidden), self.vocabulary)
        tile = _CPU_TILE * torch.get_num_threads()  # MKL is a third slower on the whole vocabulary at once
        for part, place in zip(self._matrix.t().split(tile, 1), scores.split(tile, 1)):
            torch.mm(hidden, part, out=place)
        return scores if self._bias is None else scores.add_(self._bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits (N, vocabulary) in fp32. The mean is put back, as a repetition penalty depends on it."""
        hidden = hidden.to(self.dtype)
        logits = self.scores(hidden)[:, : self.vocabulary].float()
        return self._head.capped(logits) if self._mean is None else logits + self._shift(hidden)

    def _shift(self, hidden: Tensor) -> Tensor:
        """Return how far each position's scores lie below its logits, as (N, 1)."""
        assert self._mean is not None
        return (hidden * self._mean).sum(1, keepdim=True)

    def backward(self, gradient: Tensor) -> Tensor:
        """Turn the gradient of the scores into that of the hidden states, in fp32 or wider."""
        wide = torch.promote_types(self.dtype, torch.float32)
        total = gradient.new_zeros(len(gradient), self._matrix.shape[1], dtype=wide)
        for rows, tile in Matrix(self._matrix).wide_tiles(self.dtype):
            of_tile = gradient[:, rows][:, : len(tile)]
            for part, matrix in zip(of_tile.split(LONGEST_SUM, 1), tile.split(LONGEST_SUM)):
                total += part @ matrix
        return total


class LowPrecisionOutputLayer(OutputLayer):
    """The same for a weight in 16 bits. It may take gigabytes, so it is never copied.

    Its scores are centred within the product, which adds up in fp32 and rounds only the result.
    """

    def _prepare_half_precision(self, weight: Tensor) -> None:
        if self.vocabulary % 8 == 0:  # which is aligned enough, and not worth joining the padding on
            self._extra = 0

    def _shift(self, hidden: Tensor) -> Tensor:
        return super()._shift(hidden).to(self.dtype)

    def scores(self, hidden: Tensor) -> Tensor:
        tiles = Matrix(self._matrix).wide_tiles(self.dtype)
        if self._mean is None:
            scores = side_by_side(hidden, tiles, self.vocabulary)
        else:
            offset = -self._shift(hidden)
            parts = [torch.addmm(offset, hidden, part.t()) for _, tile in tiles for part in self._aligned(tile)]
            if self._extra:
                parts.append(hidden.new_full((len(hidden), self._extra), -torch.inf))
            scores = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return scores if self._bias is None else scores.add_(F.pad(self._bias, (0, self._extra)))

    def _aligned(self, tile: Tensor) -> tuple[Tensor, ...]:
        """Split off the few rows that would put a tile's product off the tensor cores' alignment."""
        return tile.split(max(ALIGNMENT, len(tile) - len(tile) % ALIGNMENT)) if self._extra else (tile,)

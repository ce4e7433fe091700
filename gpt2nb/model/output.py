"""The output layer's weights, made ready for many products in the current precision."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .quantize import LONGEST_SUM, Matrix, is_in_host_memory, side_by_side

_ALIGNMENT = 64  # tensor cores need multiples of 8 and do best with 64, and GPT-2's vocabulary is odd
_CPU_TILE = 256  # ids a thread


def output_layer(weight: Tensor, dtype: torch.dtype) -> "OutputLayer":
    """Make the layer that suits how `weight` is held, for products in `dtype`."""
    kind = LowPrecisionOutputLayer if weight.itemsize < torch.float32.itemsize else OutputLayer
    return kind(weight, dtype)


class OutputLayer:
    """Computes logits and their gradient outside autograd. In half precision it copies, centres and pads `weight`.

    GPT-2's logits lie near -105, where bf16 can tell only halves apart. Taking the mean embedding from every row moves
    all of a position's logits alike, to around 0, and leaves the softmax as it was.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.vocabulary = len(weight)
        self.dtype = dtype
        self._matrix = weight
        self._mean: Tensor | None = None
        self._padding: Tensor | None = None
        if dtype.itemsize < torch.float32.itemsize:
            self._prepare_half_precision(weight)

    def _prepare_half_precision(self, weight: Tensor) -> None:
        extra = -self.vocabulary % _ALIGNMENT
        self._mean = weight.mean(0, dtype=torch.float32)
        tiles = [(tile - self._mean).to(self.dtype) for tile in weight.split(LONGEST_SUM)]
        self._matrix = torch.cat([*tiles, weight.new_zeros(extra, weight.shape[1], dtype=self.dtype)])
        self._padding = F.pad(weight.new_zeros(self.vocabulary, dtype=self.dtype), (0, extra), value=-torch.inf)

    def scores(self, hidden: Tensor) -> Tensor:
        """Return scores (N, padded vocabulary) that have the same softmax as the logits. Padding scores -inf."""
        if not is_in_host_memory(hidden) or self.dtype != torch.float32:
            return F.linear(hidden, self._matrix, self._padding)
        scores = hidden.new_empty(len(hidden), self.vocabulary)
        tile = _CPU_TILE * torch.get_num_threads()  # MKL is a third slower on the whole vocabulary at once
        for part, place in zip(self._matrix.t().split(tile, 1), scores.split(tile, 1)):
            torch.mm(hidden, part, out=place)
        return scores

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits (N, vocabulary) in fp32. The mean is put back, as a repetition penalty depends on it."""
        logits = self.scores(hidden.to(self.dtype))[:, : self.vocabulary].float()
        return logits if self._mean is None else logits + (hidden * self._mean).sum(1, keepdim=True)

    def backward(self, gradient: Tensor) -> Tensor:
        """Turn the gradient of the scores into that of the hidden states, in fp32 or wider."""
        tiles = zip(gradient.split(LONGEST_SUM, 1), self._matrix.split(LONGEST_SUM))
        first, *rest = (part @ matrix for part, matrix in tiles)
        return sum(rest, first.to(torch.promote_types(self.dtype, torch.float32)))


class LowPrecisionOutputLayer(OutputLayer):
    """The same for a weight in 16 bits. It may take gigabytes, so each tile is widened or centred as it is used."""

    def _prepare_half_precision(self, weight: Tensor) -> None:
        self._mean = Matrix(weight).mean_row()

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        for rows, tile in Matrix(self._matrix).wide_tiles(torch.float32):
            yield rows, tile if self._mean is None else tile.sub_(self._mean).to(self.dtype)

    def scores(self, hidden: Tensor) -> Tensor:
        return side_by_side(hidden, self._tiles(), self.vocabulary)

    def backward(self, gradient: Tensor) -> Tensor:
        total = gradient.new_zeros(len(gradient), self._matrix.shape[1], dtype=torch.float32)
        for rows, tile in self._tiles():
            total += gradient[:, rows] @ tile
        return total

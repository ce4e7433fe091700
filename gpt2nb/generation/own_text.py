"""Text that a model writes when left to itself, which stands for all that it knew before it was tuned."""

from collections.abc import Iterator
from contextlib import closing

import torch

from ..model.base import CausalModel
from ..tokenizer import Tokenizer
from .decode import ROWS_AT_ONCE, allowed
from .kv_cache import Feed, cache_for


@torch.no_grad()
def own_rows(
    module: CausalModel, tokenizer: Tokenizer, count: int, length: int, seed: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield rows with their indices: the start token, and `length` more that the model drew by its plain odds.

    They stay ids. As text they would be cut into other tokens, which the model itself finds unlikely.
    """
    generator = torch.Generator().manual_seed(seed)
    for first in range(0, count, ROWS_AT_ONCE):
        rows = [[tokenizer.start_id] for _ in range(min(ROWS_AT_ONCE, count - first))]
        fixed = module.device.type != "cpu"
        with closing(cache_for(module, [1] * len(rows), length - 1, fixed)) as cache:
            for step in range(length):
                newest = [Feed((row[-1],), ()) for row in rows]
                logits = cache.start(newest) if step == 0 else cache.feed(newest)
                odds = allowed(logits, module, tokenizer).softmax(1)
                for row, token in zip(rows, torch.multinomial(odds, 1, generator=generator)):
                    row.append(int(token))
        yield from enumerate(rows, first)

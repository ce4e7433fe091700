"""Text that a model writes when left to itself, which stands for all that it knew before it was tuned."""

from collections.abc import Iterator
from dataclasses import replace

from ..model.base import CausalModel
from ..tokenizer import Tokenizer
from .decode import ROWS_AT_ONCE, Prompt, joined, write
from .sampling import Sampling


def own_rows(
    module: CausalModel, tokenizer: Tokenizer, count: int, length: int, seed: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield rows with their indices: the start token, and about `length` more that the model drew by its plain odds."""
    sampling = Sampling(length, min_new_tokens=length, temperature=1.0, top_k=0)
    for first in range(0, count, ROWS_AT_ONCE):
        prompts = [Prompt([])] * min(ROWS_AT_ONCE, count - first)
        pieces = write(module, tokenizer, prompts, replace(sampling, seed=seed + first))
        for index, text in enumerate(joined(pieces, len(prompts)), first):
            ids = tokenizer.encode(text)[:length] or [tokenizer.eos_id]
            yield index, [tokenizer.start_id, *ids]

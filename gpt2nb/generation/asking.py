"""Answering many independent questions, in batches."""

from collections.abc import Callable, Iterator, Sequence

from ..model.base import CausalModel
from .asker import Asker
from .decode import ROWS_AT_ONCE, Prompt, joined, write

Sync = Callable[[], None] | None
"""The `sync` of a worker whose device compiles."""


def replies(
    module: CausalModel, asker: Asker, prompts: Sequence[Prompt], sync: Sync = None
) -> Iterator[tuple[int, str]]:
    """Yield the index of each prompt with all that the model writes after it, as batches of like length finish."""
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    for start in range(0, len(prompts), ROWS_AT_ONCE):
        indices = by_length[start : start + ROWS_AT_ONCE]
        batch = [prompts[index] for index in indices]
        pieces = write(module, asker.turns.tokenizer, batch, asker.sampling, asker.segment, sync, each_alone=True)
        yield from zip(indices, joined(pieces, len(batch)))

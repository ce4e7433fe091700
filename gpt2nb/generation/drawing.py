"""Drawing tokens that are to be learned from.

They stay ids. As text they would be cut into other tokens, which the model itself finds unlikely.
"""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch
from torch import Tensor

from ..batching.turn_format import BOT
from ..model.base import CausalModel
from ..tokenizer import Tokenizer
from .decode import Prompt, allowed
from .kv_cache import Feed, cache_for

Pick = Callable[[list[int], Tensor], list[int]]
"""It takes the indices of the prompts that go on and their logits, and gives the next token of each."""


@torch.no_grad()
def draw(
    module: CausalModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    rooms: Sequence[int],
    ends: Sequence[int],
    pick: Pick,
    sync: Callable[[], None] | None = None,
) -> list[list[int]]:
    """Continue all prompts in one batch, each until it draws one of `ends` or has filled its room."""
    drawn: list[list[int]] = [[] for _ in prompts]
    segment = module.segments[BOT:]
    fixed = sync is not None  # a device that compiles keeps every row in the batch

    def goes_on(row: int) -> bool:
        return len(drawn[row]) < rooms[row] and not (drawn[row] and drawn[row][-1] in ends)

    batch = list(range(len(prompts)))
    with closing(cache_for(module, [len(each.ids) for each in prompts], max(rooms) - 1, fixed)) as cache:
        logits = cache.start([Feed(tuple(each.ids), tuple(each.segments or ())) for each in prompts])
        while True:
            if sync:
                sync()
            going = list(filter(goes_on, batch))
            scores = allowed(logits, module, tokenizer)
            for row, token in zip(going, pick(going, scores[going] if fixed else scores)):
                drawn[row].append(token)
            places = [place for place, row in enumerate(batch) if goes_on(row)]
            if not places:
                return drawn
            if not fixed:
                cache.select(places)
                batch = [batch[place] for place in places]
            logits = cache.feed([Feed((drawn[row][-1],), segment) for row in batch])


def by_chance(generators: Sequence[torch.Generator]) -> Pick:
    """Pick by the model's own probabilities. Each prompt has its own generator, and so draws the same in any batch."""

    def pick(rows: list[int], logits: Tensor) -> list[int]:
        so_far = logits.softmax(1).cumsum_(1)
        chances = torch.stack([torch.rand(1, generator=generators[row]) for row in rows])
        return torch.searchsorted(so_far, chances * so_far[:, -1:])[:, 0].tolist()

    return pick

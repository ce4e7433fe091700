"""What a model writes when left to itself, which stands for all that it knew before it was tuned.

A chat model writes whole exchanges: a user's turn, and then its answer. Any other writes text from its start token.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.replay import OwnRows
from ..batching.templated import TemplateFormat, turn_format
from ..batching.turn_format import ChatHistory
from ..model.base import CausalModel
from ..tokenizer import IGNORED, Tokenizer
from .decode import allowed
from .kv_cache import Feed, cache_for

EXCHANGE_TOKENS = 128
"""The room for a chat template's own text, a question, and an answer or its start."""

_QUESTION_TOKENS = 32
_QUESTION_TEMPERATURE = 0.8  # at 1, a small model asks much that is no question
_LIKELIEST = 15  # tokens whose probabilities are kept
_SLOT = "\ufdd4"  # Unicode reserves it for a program's internal use


class Written(NamedTuple):
    """One row of the model's own."""

    row: OwnRows
    question: str
    """The user's turn, if it is an exchange."""


class _Drawn(NamedTuple):
    """New tokens, and for each the ids and shares that stand for the distribution that it was drawn from."""

    tokens: list[int]
    ids: list[Tensor]
    shares: list[Tensor]


def chat_format(tokenizer: Tokenizer) -> TemplateFormat | None:
    """Return the model's own chat format, if it has one."""
    turns = turn_format(tokenizer, (), ())
    return turns if isinstance(turns, TemplateFormat) else None


@torch.no_grad()
def own_rows(
    module: CausalModel, tokenizer: Tokenizer, count: int, length: int, width: int, seed: int, at_once: int
) -> Iterator[tuple[int, Written]]:
    """Yield `count` rows with their indices. Each has up to `length` new tokens, and is at most `width` long.

    New tokens stay ids. As text they would be cut into other tokens, which the model itself finds unlikely.
    """
    turns = chat_format(tokenizer)
    for first in range(0, count, at_once):
        indices = range(first, min(first + at_once, count))
        generators = [torch.Generator().manual_seed(hash((seed, index))) for index in indices]
        questions = [""] * len(indices)
        prompts = [[tokenizer.start_id]] * len(indices)
        if turns:
            questions = _questions(module, turns, width, generators)
            histories = [ChatHistory.of((), [question]) for question in questions]
            prompts = [turns.flatten(turns.fitted(history, width * 3 // 4 + 1))[0] for history in histories]
        rooms = [min(length, width + 1 - len(prompt)) for prompt in prompts]
        answers = _draw(module, tokenizer, prompts, rooms, generators, ends=tokenizer.end_ids if turns else ())
        for index, prompt, answer, question in zip(indices, prompts, answers, questions):
            yield index, Written(_as_row(prompt, answer), question)


def _questions(module: CausalModel, turns: TemplateFormat, width: int, generators: list[torch.Generator]) -> list[str]:
    """Have the model go on from where its template opens a user's turn."""
    tokenizer = turns.tokenizer
    opening = turns.template.render([{"role": "user", "content": _SLOT}]).partition(_SLOT)[0]
    prompt = (tokenizer.encode(opening) or [tokenizer.start_id])[-(width // 2 + 1) :]
    room = max(1, min(_QUESTION_TOKENS, width // 4))
    count = len(generators)
    ends = tokenizer.end_ids
    drawn = _draw(module, tokenizer, [prompt] * count, [room] * count, generators, ends, _QUESTION_TEMPERATURE)
    return [tokenizer.decode([token for token in each.tokens if token not in ends]).strip() for each in drawn]


def _draw(
    module: CausalModel,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    rooms: list[int],
    generators: list[torch.Generator],
    ends: Sequence[int],
    temperature: float = 1.0,
) -> list[_Drawn]:
    """Continue each prompt by the model's own probabilities, until it draws one of `ends` or has filled its room."""
    drawn = [_Drawn([], [], []) for _ in prompts]
    going = list(range(len(prompts)))
    with closing(cache_for(module, list(map(len, prompts)), max(rooms) - 1, fixed=False)) as cache:
        logits = cache.start([Feed(tuple(prompt), ()) for prompt in prompts])
        while True:
            for row, probabilities in zip(going, (allowed(logits, module, tokenizer) / temperature).softmax(1)):
                token, ids, shares = _draw_token(probabilities, generators[row])
                drawn[row].tokens.append(token)
                drawn[row].ids.append(ids)
                drawn[row].shares.append(shares)
            has_room = [len(drawn[row].tokens) < rooms[row] and drawn[row].tokens[-1] not in ends for row in going]
            places = [place for place, goes_on in enumerate(has_room) if goes_on]
            if not places:
                return drawn
            cache.select(places)
            going = [going[place] for place in places]
            logits = cache.feed([Feed((drawn[row].tokens[-1],), ()) for row in going])


def _draw_token(probabilities: Tensor, generator: torch.Generator) -> tuple[int, Tensor, Tensor]:
    """Draw a token. Also return the likeliest ids with their probabilities, and one more that stands for all others.

    That one is drawn from the others and gets their whole share, so on average the few equal the whole distribution.
    """
    shares, ids = probabilities.topk(min(_LIKELIEST, len(probabilities)))
    others = probabilities.index_fill(0, ids, 0).cumsum(0)
    stand_in = torch.searchsorted(others, torch.rand(1, generator=generator) * others[-1])
    ids = torch.cat([ids, stand_in])
    shares = torch.cat([shares, others[-1:]])
    shares = shares / shares.sum()
    return int(ids[torch.multinomial(shares, 1, generator=generator)]), ids, shares


def _as_row(prompt: list[int], answer: _Drawn) -> OwnRows:
    """Lay out one row, in which only the answer is learned."""
    unlearned = len(prompt) - 1
    ids = torch.tensor([*prompt, *answer.tokens[:-1]])
    targets = torch.tensor([*[IGNORED] * unlearned, *answer.tokens])
    soft = [F.pad(torch.stack(each), (0, 0, unlearned, 0)) for each in (answer.ids, answer.shares)]
    return OwnRows(*(each[None] for each in (ids, targets, *soft)))

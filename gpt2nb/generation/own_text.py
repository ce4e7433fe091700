"""What a model writes when left to itself, which stands for all that it knew before it was tuned.

A chat model writes whole exchanges: a user's turn, and then its answer. Any other writes text from its start token.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.replay import OwnRows
from ..batching.templated import TemplateFormat, turn_format
from ..batching.turn_format import ChatHistory
from ..model.base import CausalModel
from ..tokenizer import IGNORED, Tokenizer
from .decode import Prompt
from .drawing import draw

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
    module: CausalModel,
    tokenizer: Tokenizer,
    count: int,
    length: int,
    width: int,
    seed: int,
    at_once: int,
    taught: Sequence[list[int]] = (),
) -> Iterator[tuple[int, Written]]:
    """Yield `count` rows with their indices. Each has up to `length` new tokens, and is at most `width` long.

    Every other row answers one of the prompts that an earlier stage `taught` it, if there are any.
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
        for place, index in enumerate(indices):
            if taught and index % 2 == 0:
                prompts[place] = taught[index // 2 % len(taught)]
        rooms = [min(length, width + 1 - len(prompt)) for prompt in prompts]
        answers = _draw(module, tokenizer, prompts, rooms, generators, tokenizer.end_ids if turns or taught else ())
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

    def pick(rows: list[int], logits: Tensor) -> list[int]:
        for row, probabilities in zip(rows, (logits / temperature).softmax(1)):
            token, ids, shares = _draw_token(probabilities, generators[row])
            drawn[row].tokens.append(token)
            drawn[row].ids.append(ids)
            drawn[row].shares.append(shares)
        return [drawn[row].tokens[-1] for row in rows]

    draw(module, tokenizer, list(map(Prompt, prompts)), rooms, ends, pick)
    return drawn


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

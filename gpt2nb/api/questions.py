"""Putting many questions to a model, on any device: the work of `ask`, `probabilities` and `evaluate`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from ..batching.turn_format import ChatHistory
from ..errors import Error, notice
from ..generation import asking, choosing
from ..generation.asker import Asker, report_unfinished, sentences
from ..generation.decode import ROWS_AT_ONCE, require_feasible
from ..model.base import CausalModel
from ..tokenizer.reasoning import AnswerStream
from .computing import computed

USUAL_REPLY = 20  # tokens, by which to judge whether repacking the weights would pay
_SMALL_TRIE = 128  # tokens. Probabilities are exact for choices that have no more
_TOLERANCE = 1e-3
_WITH_CHOICES = ("thinking", "tools", "precision")


def answers(
    module: CausalModel, asker: Asker, histories: Sequence[ChatHistory], device: str | None, label: str = "Answers"
) -> list[str]:
    """Return the model's answer to each history."""
    replies = _replies(module, asker, histories, device, label)
    report_unfinished(sum(stream.is_unfinished for _, stream in replies))
    return [answer for answer, _ in replies]


def probabilities(
    module: CausalModel,
    asker: Asker,
    histories: Sequence[ChatHistory],
    choices: Sequence[str],
    device: str | None,
    tolerance: float | None = _TOLERANCE,
) -> list[dict[str, float]]:
    """Return the probability of each choice after each history. `choosing.probabilities` explains the `tolerance`."""
    blocks = _reasoning(module, asker, histories, device) if asker.reasons else [""] * len(histories)
    asked = choosing.questions(asker, histories, choices, blocks)
    if tolerance == _TOLERANCE and asked and asked[0].trie.size <= _SMALL_TRIE:
        tolerance = 0
    config = module.config
    temperature = config.label_temperature if set(choices) <= set(config.labels) else 0
    work = partial(choosing.probabilities, asked=asked, tolerance=tolerance, temperature=temperature or 1)
    found = in_batches(module, work, len(asked), device, "Choices", asker.sampling.precision)
    return [dict(zip(choices, each)) for each in found]


def likeliest(shares: Mapping[str, float]) -> str:
    return max(shares, key=shares.__getitem__)


def checked_choices(
    choices: Sequence[str], asker: Asker, options: Mapping[str, Any], labels: Sequence[str]
) -> list[str]:
    """Return the different choices, and refuse an option that they would leave without effect."""
    found = sentences(choices, "choices")
    if isinstance(choices, str) or not found:
        raise Error(f"choices must be a list of the allowed answers, such as ['yes', 'no'], not {choices!r:.80}.")
    idle = [name for name, value in options.items() if value is not None and name not in _WITH_CHOICES]
    if idle and not asker.reasons:
        raise Error(f"With choices nothing is sampled, so {idle[0]} would have no effect. Leave it out.")
    untaught = [choice for choice in found if choice not in labels]
    for choice, label in product(untaught, labels):
        if choice.casefold() == label.casefold():
            notice(f"The model learned {label!r}, and {choice!r} is another text to it. Pass choices=model.labels.")
            break
    return list(dict.fromkeys(found))


def _reasoning(module: CausalModel, asker: Asker, histories: Sequence[ChatHistory], device: str | None) -> list[str]:
    """Have the model reason about each history, and return its blocks. One that does not end is closed for it."""
    replies = _replies(module, asker, histories, device, "Reasoning")
    unfinished = sum(stream.is_unfinished for _, stream in replies)
    if unfinished:
        notice(
            f"The model's reasoning did not end for {unfinished:,} of the questions, so it chose after only a part of "
            "that. Raise max_new_tokens."
        )
    opening, closing = asker.turns.marks
    blocks = [text + closing if stream.is_unfinished else stream.block for text, stream in replies]
    return [f"{opening}\n{each}" if each and not each.lstrip().startswith(opening) else each for each in blocks]


def _replies(
    module: CausalModel, asker: Asker, histories: Sequence[ChatHistory], device: str | None, label: str
) -> list[tuple[str, AnswerStream]]:
    require_feasible(len(histories), asker.sampling.max_new_tokens)
    prompts = asker.prompts(histories)
    work = partial(asking.replies, asker=asker, prompts=prompts)
    written = in_batches(module, work, len(prompts), device, label, asker.sampling.precision)
    return [asker.read(prompt, text) for prompt, text in zip(prompts, written)]


def in_batches(
    module: CausalModel, work: Any, count: int, device: str | None, label: str, precision: str = "fp32"
) -> list[Any]:
    """Run work on so many questions, with the weights made ready for batches of them."""
    if not count:
        return []
    tokens = USUAL_REPLY * math.ceil(count / ROWS_AT_ONCE)
    return computed(module, work, count, device, label, min(count, ROWS_AT_ONCE), tokens, precision)

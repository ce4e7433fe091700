"""Choosing the next token. It runs on the CPU, so that a seed means the same on every device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import Error, did_you_mean
from ..settings import Check, checked, natural, number, one_of, whole

_CHECKS: dict[str, Check] = {
    "max_new_tokens": natural,
    "min_new_tokens": natural,
    "no_repeat_ngram_size": natural,
    "min_p": number("from 0 to 1", lambda value: 0 <= value <= 1),
    "top_k": natural,
    "seed": partial(whole, least=0, most=2**128),
    "temperature": number("a number, 0 for greedy or more", lambda value: 0 <= value <= 1e9),
    "top_p": number("above 0 and at most 1", lambda value: 1e-9 <= value <= 1),
    "repetition_penalty": number("a number above 0, where 1 is none", lambda value: 1e-9 <= value <= 1e9),
    "precision": one_of("fp32", "fp16"),
}
_COLDEST = 1e-30  # the least temperature to divide by


@dataclass(frozen=True)
class Sampling:
    """The options of `generate`, `stream` and `chat`."""

    max_new_tokens: int = 100
    temperature: float = 0.8
    top_k: int | None = 50
    top_p: float | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    min_p: float | None = None
    precision: str = "fp32"
    """The precision of the weights that a CPU decodes with."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Sampling":
        """Check the options that a user gave. None means the default, except that `top_k=None` keeps every token."""
        names = [field.name for field in fields(cls)]
        unknown = [name for name in given if name not in names]
        if unknown:
            hint = did_you_mean(unknown[0], names)
            raise Error(f"There is no option {unknown[0]!r}.{hint} The options are: {', '.join(names)}.")
        sampling = cls(**{name: value for name, value in given.items() if value is not None or name == "top_k"})
        if sampling.min_new_tokens > sampling.max_new_tokens:
            raise Error(
                f"min_new_tokens={sampling.min_new_tokens} is more than max_new_tokens={sampling.max_new_tokens}. "
                "Raise max_new_tokens."
            )
        return sampling

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if getattr(self, name) is not None:
                checked(name, getattr(self, name), check)
        if not all(isinstance(each, str) and each for each in self.stops):
            raise Error(f"stop must be a string that is not empty, or a list of them, not {self.stop!r}.")

    @property
    def stops(self) -> Sequence[str]:
        if isinstance(self.stop, list | tuple):
            return self.stop
        return [] if self.stop is None else [self.stop]  # type: ignore[list-item]

    def penalised(self, logits: Tensor, seen: Sequence[int]) -> Tensor:
        """Return `logits` with the repetition penalty applied to the ids in `seen`."""
        penalty = float(self.repetition_penalty or 1)
        if penalty == 1:
            return logits
        index = torch.tensor(seen)
        old = logits[index]
        return logits.index_put((index,), torch.where(old < 0, old * penalty, old / penalty))

    def shortlist(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids that may be drawn, likeliest first, and their probabilities. It filters like transformers."""
        scores, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        probabilities = ((scores - scores[0]) / max(self.temperature, _COLDEST)).softmax(0)
        if self.top_p is not None and self.top_p < 1:
            probabilities = _renormalised(probabilities, keep=probabilities.cumsum(0) - probabilities < self.top_p)
        if self.min_p:
            probabilities = _renormalised(probabilities, keep=probabilities >= self.min_p * probabilities[0])
        return ids[: len(probabilities)], probabilities

    def banned(self, seen: Sequence[int], written: int, ends: Sequence[int]) -> list[int]:
        """Return the ids that would end the text too soon, or repeat an n-gram of `seen`, prompt included."""
        ids = list(ends) if written < self.min_new_tokens else []
        size = self.no_repeat_ngram_size
        if size:
            ending = seen[len(seen) - size + 1 :]
            ids += [seen[last] for last in range(size - 1, len(seen)) if seen[last - size + 1 : last] == ending]
        return ids

    def distribution(
        self, logits: Tensor, seen: Sequence[int], written: int, ends: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the `shortlist` after `seen`, whose last `written` ids are new. If all is banned, the text ends."""
        logits = self.penalised(logits, seen)
        if banned := self.banned(seen, written, ends):
            logits = logits.index_fill(0, torch.tensor(banned), -torch.inf)
            if logits.max() == -torch.inf:
                return torch.tensor(ends[:1]), torch.ones(1)
        if self.temperature == 0:
            return torch.tensor([int(logits.numpy().argmax())]), torch.ones(1)
        return self.shortlist(logits)

    def choose(
        self, logits: Tensor, seen: Sequence[int], written: int, ends: Sequence[int], generator: torch.Generator
    ) -> int:
        ids, probabilities = self.distribution(logits, seen, written, ends)
        return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


def _renormalised(probabilities: Tensor, keep: Tensor) -> Tensor:
    """Return as many of the first `probabilities` as `keep` has true values, scaled to a sum of 1."""
    kept = probabilities[: int(keep.sum())]
    return kept / kept.sum()


PLAIN = Sampling(temperature=1, top_k=None)
"""The model's own softmax."""

"""Choosing the next token. It runs on the CPU, so that a seed means the same on every device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..errors import Error, did_you_mean


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 100
    temperature: float = 0.8
    top_k: int | None = 50
    top_p: float | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Sampling":
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            raise Error(f"There is no option {name!r}.{did_you_mean(name, names)} The options are: {', '.join(names)}.")
        return cls(**{name: value for name, value in given.items() if value is not None or name == "top_k"})

    def __post_init__(self) -> None:
        whole = "a whole number, 0 or more"
        for name, kind, low, high, wanted in (
            ("max_new_tokens", Integral, 0, math.inf, whole),
            ("top_k", Integral, 0, math.inf, whole),
            ("seed", Integral, 0, math.inf, whole),
            ("temperature", Real, 0, 1e9, "a number, 0 for greedy or more"),
            ("top_p", Real, 1e-9, 1, "above 0 and at most 1"),
            ("repetition_penalty", Real, 1e-9, 1e9, "a number above 0, where 1 is none"),
        ):
            value: Any = getattr(self, name)
            if value is not None and (not isinstance(value, kind) or not low <= value <= high):  # type: ignore[operator]
                raise Error(f"{name} must be {wanted}, not {value!r}.")
        if not all(isinstance(each, str) and each for each in self.stops):
            raise Error(f"stop must be a string that is not empty, or a list of them, not {self.stop!r}.")

    @property
    def stops(self) -> Sequence[str]:
        if isinstance(self.stop, list | tuple):
            return self.stop
        return [] if self.stop is None else [self.stop]  # type: ignore[list-item]

    def penalised(self, logits: Tensor, seen: Sequence[int]) -> Tensor:
        if self.repetition_penalty in (None, 1):
            return logits
        index, penalty = torch.tensor(seen), float(self.repetition_penalty or 1)
        old = logits[index]
        return logits.index_put((index,), torch.where(old < 0, old * penalty, old / penalty))

    def shortlist(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The ids that may be drawn, likeliest first, and their probabilities. Filters go in transformers' order."""
        scores, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((scores - scores[0]) / max(self.temperature, 1e-30)).softmax(0)
        if self.top_p is not None and self.top_p < 1:
            kept = int((chances.cumsum(0) - chances < self.top_p).sum())
            ids, chances = ids[:kept], chances[:kept] / chances[:kept].sum()
        return ids, chances

    def choose(self, logits: Tensor, seen: Sequence[int], generator: torch.Generator) -> int:
        logits = self.penalised(logits, seen)
        if self.temperature == 0:
            return int(logits.numpy().argmax())
        ids, chances = self.shortlist(logits)
        return int(ids[torch.multinomial(chances, 1, generator=generator)])

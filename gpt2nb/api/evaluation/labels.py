"""A classifier's figures: for each label, and for each threshold of its confidence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

Example = Mapping[str, Any]
Confusion = dict[str, Counter[str]]

_THRESHOLDS = (0, 0.5, 0.7, 0.9, 0.99)


def confusion(examples: Sequence[Example]) -> Confusion:
    """Count, for each expected label, how often each answer was given."""
    counts: Confusion = {label: Counter() for label in sorted({each["expected"] for each in examples})}
    for example in examples:
        counts[example["expected"]][example["after"]] += 1
    return counts


def by_label(counts: Confusion, labels: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return the figures of each label. As in scikit-learn, a share of nothing is 0."""
    answered = sum(counts.values(), Counter[str]())
    figures = {}
    for label in sorted({*labels, *counts}):
        own = counts.get(label, Counter())
        right = own[label]
        figures[label] = {
            "precision": right / max(answered[label], 1),
            "recall": right / max(own.total(), 1),
            "f1": 2 * right / max(answered[label] + own.total(), 1),
            "support": own.total(),
        }
    return figures


class Threshold(NamedTuple):
    """What happens if only the rows with at least this `confidence` are answered, each with its likeliest label."""

    confidence: float
    answered: float
    accuracy: float


def thresholds(examples: Sequence[Example]) -> list[Threshold]:
    found = []
    for least in _THRESHOLDS:
        if sure := [each for each in examples if each["confidence"] >= least]:
            accuracy = fmean(each["label"] == each["expected"] for each in sure)
            found.append(Threshold(least, len(sure) / len(examples), accuracy))
    return found

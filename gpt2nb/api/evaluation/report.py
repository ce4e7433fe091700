"""An `Evaluation`: a run's base model and its result side by side, and how that is shown."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from ...display import PROSE, Card, Cell, Shown, counted, html_table, html_text, shortened

_Z = 1.96  # standard errors in half of a 95% interval
_FEW_EXAMPLES = 100
_MOST_SHOWN = 10
_MOST_SHOWN_AS_TEXT = 3
_MOST_LABELS = 12
_LONGEST_LABEL = 24  # characters
_LONGEST_TEXT = 240
_OTHER = "(other)"
_FORGETTING = ((0.05, "hardly anything"), (0.2, "a little"), (0.5, "much"))
"""Words for a rise of the loss that is below each limit."""


def is_exact(answer: str, expected: str) -> bool:
    """Return True if an answer is the expected reply, apart from white space at its ends."""
    return answer.strip() == expected.strip()


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return the 95% interval of a share among so many examples. Unlike the plain one, it has a width at 0 and at 1."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return max(0.0, centre - half), min(1.0, centre + half)


def margin_of_mean(sums: Sequence[float], counts: Sequence[int]) -> float | None:
    """Return half the 95% interval of sum(sums) / sum(counts), where each pair is one independent example."""
    if len(sums) < 2:
        return None
    mean = sum(sums) / sum(counts)
    residuals = [total - mean * count for total, count in zip(sums, counts)]
    return _Z * statistics.stdev(residuals) * math.sqrt(len(sums)) / sum(counts)


@dataclass(repr=False, eq=False)
class Evaluation(Shown):
    """What `run.evaluate` found. `before` is the base model, and `after` the run's."""

    title: str
    before: dict[str, float]
    after: dict[str, float]
    examples: list[dict[str, Any]]
    """Each has the `prompt`, the `expected` text, and what the models wrote `before` and `after`."""
    margins: dict[str, float | None] = field(default_factory=dict)
    """Half the 95% interval of the change in `loss` and in `score`."""
    notes: list[str] = field(default_factory=list)
    forgotten: float = 0.0
    """How much the loss has risen on text that the base model wrote itself."""
    lost: list[dict[str, str]] = field(default_factory=list)
    """After `memorize`: the base model's own questions whose answers changed most, with both models' answers."""

    @property
    def misses(self) -> list[dict[str, Any]]:
        """The examples whose expected reply the run's model did not give."""
        if "exact_match" not in self.after:
            return []
        return [each for each in self.examples if not is_exact(each["after"], each["expected"])]

    def _figures(self) -> list[tuple[str, str]]:
        rows = []
        for name, after in self.after.items():
            before = self.before[name]
            if name == "exact_match":
                rows.append(("exact match", f"{self._share(before)} before, {self._share(after)} after"))
                continue
            margin = self.margins.get(name)
            change = f"{after - before:+.3f}" + ("" if margin is None else f" ± {margin:.3f}")
            rows.append((name, f"{before:.3f} before, {after:.3f} after: a change of {change}"))
        return [*rows, ("forgotten", self._forgotten_in_words())]

    def _forgotten_in_words(self) -> str:
        verdict = next((words for limit, words in _FORGETTING if self.forgotten < limit), "a great deal")
        rarer = max(0.0, 1 - math.exp(-self.forgotten))
        change = f"{rarer:.0%} less likely a token ({self.forgotten:+.2f} in the loss)"
        return f"{verdict}. The base model's own text is now {change}"

    def _share(self, share: float) -> str:
        low, high = wilson_interval(share, len(self.examples))
        return f"{share:.0%} ({low:.0%} to {high:.0%})"

    def _notes(self) -> list[str]:
        caveat = "Ranges are 95% intervals."
        if "exact_match" in self.after and len(self.examples) < _FEW_EXAMPLES:
            caveat += f" With only {counted(len(self.examples), 'example')}, they are wide."
        return [caveat, *self.notes]

    def _misses_first(self) -> list[dict[str, Any]]:
        return sorted(self.examples, key=lambda each: (is_exact(each["after"], each["expected"]), each.get("score", 0)))

    def _card(self) -> Card:
        rows = self._figures()
        for example in (self.misses if "exact_match" in self.after else self.examples)[:_MOST_SHOWN_AS_TEXT]:
            lines = [f"{name}: {shortened(example[name], _LONGEST_TEXT)!r}" for name in ("expected", "before", "after")]
            rows.append(
                ("a miss" if self.misses else "a sample", "\n".join([repr(_end_of(example["prompt"])), *lines]))
            )
        for answers in self.lost:
            lines = [f"{name}: {shortened(answers[name], _LONGEST_TEXT)!r}" for name in ("before", "after")]
            rows.append(("most changed", "\n".join([repr(answers["prompt"]), *lines])))
        return Card(self.title, rows, self._notes())

    def _repr_html_(self) -> str:
        card = Card(self.title, self._figures(), self._notes())
        return card.html(after=self._confusion_html() + self._examples_html() + self._lost_html())

    def _examples_html(self) -> str:
        if not self.examples:
            return ""
        has_replies = "exact_match" in self.after
        rows = [["", "prompt", "expected" if has_replies else "the text", "before", "after"]]
        for example in self._misses_first()[:_MOST_SHOWN]:
            mark = "✓" if is_exact(example["after"], example["expected"]) else "✗"
            texts = [shortened(example[name], _LONGEST_TEXT) for name in ("expected", "before", "after")]
            rows.append([mark if has_replies else "", _end_of(example["prompt"]), *texts])
        heading = "Samples"
        if has_replies:
            heading = f"Missed {len(self.misses):,} of {len(self.examples):,}. Examples, the misses first"
        return _table(heading, rows, widths=["3%", "31%", "18%", "28%", "20%"] if has_replies else ["0", *["25%"] * 4])

    def _lost_html(self) -> str:
        if not self.lost:
            return ""
        rows = [["prompt", "before", "after"], *(list(answers.values()) for answers in self.lost)]
        return _table("The base model's own questions whose answers changed most", rows, widths=["33%"] * 3)

    def _confusion_html(self) -> str:
        """Return a table of each label against the answers given for it, if the replies are a few labels."""
        labels = sorted({each["expected"].strip() for each in self.examples})
        are_few = 2 <= len(labels) <= min(_MOST_LABELS, len(self.examples) // 2)
        if "exact_match" not in self.after or not are_few or max(map(len, labels)) > _LONGEST_LABEL:
            return ""
        counts: Counter[tuple[str, str]] = Counter()
        for example in self.examples:
            answer = example["after"].strip()
            counts[example["expected"].strip(), answer if answer in labels else _OTHER] += 1
        columns = labels + [_OTHER] * any(answer == _OTHER for _, answer in counts)
        rows = [[label, *(str(counts[label, answer] or "·") for answer in columns)] for label in labels]
        return _table("What the result answers", [["expected ↓ answered →", *columns], *rows])


def _end_of(prompt: str) -> str:
    """Shorten a prompt from its start, as its end is what the answer follows."""
    return prompt if len(prompt) <= _LONGEST_TEXT else "…" + prompt[1 - _LONGEST_TEXT :]


def _table(heading: str, rows: list[list[str]], widths: Sequence[str] = ()) -> str:
    """Return HTML of a heading over a table of texts, whose first row names the columns."""
    names = [
        Cell(html_text(name), f"{PROSE};opacity:.7;width:{width}")
        for name, width in zip_longest(rows[0], widths, fillvalue="auto")
    ]
    body = [[Cell(html_text(text), f"{PROSE};border-top:1px solid #8883") for text in row] for row in rows[1:]]
    layout = "table-layout:fixed;width:100%" if widths else ""
    return f'<div style="margin-top:8px"><b>{heading}</b></div>' + html_table(
        [names, *body], f"font-size:.92em;{layout}"
    )

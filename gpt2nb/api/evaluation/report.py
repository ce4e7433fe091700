"""An `Evaluation`: a run's base model and its result side by side, and how that is shown."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from ...display import PROSE, Card, Cell, Shown, counted, html_table, html_text, percent, shortened
from ...tokenizer.reasoning import answer_in
from . import labels as by

_Z = 1.96  # standard errors in half of a 95% interval
_FEW_EXAMPLES = 100
MOST_SHOWN = 10
_MOST_SHOWN_AS_TEXT = 3
_MOST_LABELS = 12  # in a table of each against each
_WEAKEST_LABELS = 5
_LONGEST_TEXT = 240
_SHARES = {"exact_match", "preferred_wins"}
_OTHER = "(other)"
_FORGETTING = ((0.05, "hardly anything"), (0.2, "a little"), (0.5, "much"))
"""Words for a rise of the loss that is below each limit."""


def is_exact(answer: str, expected: str | None) -> bool:
    """Return True if an answer is the expected reply, apart from white space at its ends that is no indentation."""
    return expected is not None and answer_in(answer) == answer_in(expected)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return the 95% interval of a share among so many examples. Unlike the plain one, it has a width at 0 and at 1."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return (centre - half if share > 0 else 0.0), (centre + half if share < 1 else 1.0)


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
    forgotten: float | None = None
    """How much the loss has risen on text that the base model wrote itself."""
    lost: list[dict[str, str]] = field(default_factory=list)
    """The base model's own questions whose answers changed most, with both models' answers."""
    seen: int = 0
    """How many of the replies or rows that it was given the model was trained on."""
    labels: list[str] = field(default_factory=list)
    earlier: "Evaluation | None" = None
    """For a later stage, the same on the data of the stage before."""

    def add(self, name: str, values: Mapping[str, Sequence[float]], counts: Sequence[int]) -> None:
        """Add a figure, from each model's sum for each example and the number of terms in that."""
        for when, own in values.items():
            getattr(self, when)[name] = math.fsum(own) / sum(counts)
        if "before" in values:
            changes = [new - old for old, new in zip(values["before"], values["after"])]
            self.margins[name] = margin_of_mean(changes, counts)

    @property
    def misses(self) -> list[dict[str, Any]]:
        """The examples that the run's model did not get right."""
        if "exact_match" not in self.after:
            return []
        is_right = self._judge()
        return [each for each in self.examples if not is_right(each)]

    def _judge(self) -> Callable[[dict[str, Any]], bool]:
        """Return what says if an example is right: a `score` that gives only 0 and 1, or else an exact match."""
        if all(each.get("score") in (0, 1) for each in self.examples):
            return lambda example: example["score"] == 1
        return lambda example: is_exact(example["after"], example["expected"])

    @property
    def confusion(self) -> by.Confusion:
        """For a classifier, `confusion[expected][answered]` counts the examples with that label and that answer."""
        return by.confusion(self.examples) if self.labels else {}

    @property
    def by_label(self) -> dict[str, dict[str, float]]:
        """For a classifier, each label's `precision`, `recall`, `f1` and `support`."""
        return by.by_label(self.confusion, self.labels)

    def misses_first(self) -> list[dict[str, Any]]:
        is_right = self._judge()
        return sorted(self.examples, key=lambda each: (is_right(each), each.get("score", 0)))

    @property
    def _models(self) -> tuple[str, ...]:
        return ("before", "after") if self.before else ("after",)

    @property
    def _with_confidence(self) -> list[dict[str, Any]]:
        return [each for each in self.examples if "confidence" in each]

    def _figures(self) -> list[tuple[str, str]]:
        rows = [(name.replace("_", " "), self._figure(name)) for name in self.after]
        if self.labels:
            confidence = statistics.fmean(each["confidence"] for each in self._with_confidence)
            text = f"{percent(confidence)} on average in the likeliest label"
            if len(self._with_confidence) < len(self.examples):
                text += f", on {len(self._with_confidence):,} of the rows"
            rows.append(("confidence", text))
        if self.forgotten is not None:
            rows.append(("forgotten", _forgotten_in_words(self.forgotten)))
        if self.earlier and self.earlier.after:
            lines = [f"{name}: {text}" for name, text in self.earlier._figures() if name != "confidence"]
            rows.append(("earlier stage", "\n".join(lines)))
        return rows

    def _figure(self, name: str) -> str:
        values = {when: getattr(self, when)[name] for when in self._models}
        if name in _SHARES:
            return ", ".join(f"{self._share(value)} {when}" for when, value in values.items())
        text = ", ".join(f"{value:.3f} {when}" for when, value in values.items())
        if not self.before:
            return text
        margin = self.margins.get(name)
        change = f"{values['after'] - values['before']:+.3f}" + ("" if margin is None else f" ± {margin:.3f}")
        return f"{text}: a change of {change}"

    def _share(self, share: float) -> str:
        low, high = wilson_interval(share, len(self.examples))
        return f"{percent(share)} ({percent(low)} to {percent(high)})"

    def _notes(self) -> list[str]:
        caveat = "Ranges are 95% intervals."
        if _SHARES & self.after.keys() and len(self.examples) < _FEW_EXAMPLES:
            caveat += f" With only {counted(len(self.examples), 'example')}, they are wide."
        return [caveat, *self.notes]

    def _weakest_labels(self) -> list[list[str]]:
        """Return a table of the labels with the lowest F1, among those that occur and are not always right."""
        confusion = self.confusion
        figures = {label: own for label, own in self.by_label.items() if own["support"] and own["f1"] < 1}
        rows = [["label", "F1", "precision", "recall", "rows", "most often taken for"]]
        for label in sorted(figures, key=lambda label: figures[label]["f1"])[:_WEAKEST_LABELS]:
            own = figures[label]
            mistakes = [answer for answer, _ in confusion[label].most_common() if answer != label]
            shares = [percent(own[name]) for name in ("f1", "precision", "recall")]
            rows.append([label, *shares, f"{own['support']:,}", shortened(mistakes[0]) if mistakes else ""])
        return rows

    def _thresholds(self) -> list[list[str]]:
        found = by.thresholds(self._with_confidence)
        return [
            ["confidence of at least", *(f"{each.confidence:g}" for each in found)],
            ["rows answered", *(percent(each.answered) for each in found)],
            ["of those, right", *(percent(each.accuracy) for each in found)],
        ]

    def _card(self) -> Card:
        rows = self._figures()
        if self.labels:
            if weakest := self._weakest_labels()[1:]:
                rows.append(("weakest labels", "\n".join(f"{label}: F1 {f1}" for label, f1, *_ in weakest)))
            _, *columns = zip(*self._thresholds())
            lines = ["from {}: {} of the rows answered, {} of those right".format(*column) for column in columns]
            rows.append(("by confidence", "\n".join(lines)))
        for example in (self.misses if "exact_match" in self.after else self.examples)[:_MOST_SHOWN_AS_TEXT]:
            lines = [f"{name}: {shortened(example[name], _LONGEST_TEXT)!r}" for name in self._columns()]
            rows.append(
                ("a miss" if self.misses else "a sample", "\n".join([repr(_end_of(example["prompt"])), *lines]))
            )
        for answers in self.lost:
            lines = [f"{name}: {shortened(answers[name], _LONGEST_TEXT)!r}" for name in ("before", "after")]
            rows.append(("most changed", "\n".join([repr(answers["prompt"]), *lines])))
        return Card(self.title, rows, self._notes())

    def _columns(self) -> list[str]:
        """Return the names of the texts that every example has, beside its prompt."""
        names = ("expected", "before", "after")
        return [name for name in names if all(each.get(name) is not None for each in self.examples)]

    def _repr_html_(self) -> str:
        card = Card(self.title, self._figures(), self._notes())
        return card.html(after=self._labels_html() + self._examples_html() + self._lost_html())

    def _examples_html(self) -> str:
        if not self.examples:
            return ""
        has_replies = "exact_match" in self.after
        columns = self._columns()
        is_text = "history" not in self.examples[0]
        rows = [["", "prompt", *("the text" if is_text and name == "expected" else name for name in columns)]]
        is_right = self._judge()
        for example in self.misses_first()[:MOST_SHOWN]:
            mark = "✓" if is_right(example) else "✗"
            texts = [shortened(example[name], _LONGEST_TEXT) for name in columns]
            rows.append([mark if has_replies else "", _end_of(example["prompt"]), *texts])
        heading = "Samples"
        if has_replies:
            heading = f"Missed {len(self.misses):,} of {len(self.examples):,}. Examples, the misses first"
        return _table(heading, rows, widths=["3%" if has_replies else "0", "28%"])

    def _lost_html(self) -> str:
        if not self.lost:
            return ""
        rows = [["prompt", "before", "after"], *(list(answers.values()) for answers in self.lost)]
        return _table("The base model's own questions whose answers changed most", rows, widths=["33%"] * 3)

    def _labels_html(self) -> str:
        if not self.labels:
            return ""
        weakest = self._weakest_labels()
        html = _table("The weakest labels", weakest) if weakest[1:] else ""
        return html + _table("If it answers only when it is sure", self._thresholds()) + self._confusion_html()

    def _confusion_html(self) -> str:
        """Return a table of each label against the answers given for it, if there are few labels."""
        labels = list(self.by_label)
        if len(labels) > _MOST_LABELS:
            return ""
        confusion = self.confusion
        others = {label: own.total() - sum(own[each] for each in labels) for label, own in confusion.items()}
        rows = [["expected ↓ answered →", *labels, _OTHER]]
        for label, own in confusion.items():
            rows.append([label, *(str(count or "·") for count in [*(own[each] for each in labels), others[label]])])
        return _table("What the result answers", rows if any(others.values()) else [row[:-1] for row in rows])


def _forgotten_in_words(rise: float) -> str:
    verdict = next((words for limit, words in _FORGETTING if rise < limit), "a great deal")
    rarer = max(0.0, 1 - math.exp(-rise))
    return f"{verdict}. The base model's own text is now {rarer:.0%} less likely a token ({rise:+.2f} in the loss)"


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

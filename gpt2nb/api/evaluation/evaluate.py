"""The work of `run.evaluate`: the same rows and questions are put to the base model and to the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from ...batching import survey
from ...batching.groups import preference_groups
from ...batching.rows import Rows, make_rows
from ...batching.turn_format import ChatHistory
from ...data.turns import Dialogue
from ...display import counted
from ...errors import Error
from ...generation import choosing, scoring
from ...generation.asker import Asker, sentences
from ...generation.rewards import Scorer, checked_scorer, score_of
from ...generation.sampling import Sampling
from ...generation.scoring import RowScore
from ...runs.description import Description
from ...tokenizer import CUT, Tokenizer, shared_length
from .. import questions as many
from ..language_model import LanguageModel
from .exam import Exam
from .report import MOST_SHOWN, Evaluation, is_exact

Models = Mapping[str, LanguageModel]
"""The run's model as "after" and, unless it is left out, the base model as "before"."""

_SAMPLES = 3
_SAMPLE_TOKENS = 32  # in a sample's prompt, and again in what follows
_CONFIDENCE_TOLERANCE = 0.02  # of the probability may stay unread. For a tuned model the error is far less
_ROWS_WITH_CONFIDENCE = 100  # at least, or else a quarter of all. Each costs more than its answer


@dataclass(frozen=True)
class Judge:
    """Puts an exam to the models, under the options of one call of `evaluate`."""

    models: Models
    description: Description
    score: Scorer | None
    device: str | None
    options: Mapping[str, Any]

    def __call__(self, exam: Exam) -> Evaluation:
        if self.score is not None:
            checked_scorer("score", self.score)
        if self.score and not exam.dialogues:
            raise Error("score compares answers with replies, and this is plain text. Pass what read_dialogues gives.")
        title = f"{self.description.identity.title}, judged on {exam.name}"
        found = Evaluation(title, {}, {}, [], notes=list(exam.notes), seen=exam.seen)
        if exam.text is not None:
            Sampling.of(self.options)  # which refuses a wrong option before any work
            self._add_losses(found, exam.text, exam.name)
            found.examples = self._samples(exam.text)
        else:
            self._judge_dialogues(found, exam)
        return found

    def _add_losses(self, found: Evaluation, rows: Rows, name: str) -> dict[str, list[RowScore]]:
        if not rows:
            raise Error(f"There is nothing to predict in {name}. Pass more data.")
        if rows.lost["prompt"] or rows.lost["ending"]:
            cut = counted(rows.lost["prompt"] + rows.lost["ending"], "turn")
            found.notes.append(f"For the loss, {cut} had to be cut to the run's context.")
        scores = self._row_scores(rows)
        counts = [len(each.targets) for each in scores["after"]]
        found.add("loss", {when: [each.loss for each in own] for when, own in scores.items()}, counts)
        return scores

    def _row_scores(self, rows: Rows) -> dict[str, list[RowScore]]:
        work = partial(scoring.row_scores, rows=rows)
        return {
            when: many.in_batches(model.module, work, len(rows), self.device, f"Loss {when}")
            for when, model in self.models.items()
        }

    # Dialogues

    def _judge_dialogues(self, found: Evaluation, exam: Exam) -> None:
        """Have each model give every reply, after the turns that came before it in the data."""
        options = {name: value for name, value in self.options.items() if value is not None}
        persona = options.pop("persona", None)
        choices = options.pop("choices", None)
        asker = self._asker(options)
        choices = (
            None if choices is None else many.checked_choices(choices, asker, options, self.models["after"].labels)
        )
        overrides: dict[str, Any] = {"tools": ()} if "tools" in options else {}
        if persona is not None:
            overrides["persona"] = tuple(sentences(persona, "persona"))
        dialogues = [asker.completed(replace(each, **overrides)) for each in exam.dialogues]

        histories = []
        for history, dialogue, index in asker.exchanges(dialogues):
            *earlier, prompt = (message["content"] for message in history.messages)
            expected = asker.expected(dialogue.turns[index])
            found.examples.append({"prompt": prompt, "expected": expected, "history": earlier})
            histories.append(history)
        expected_answers = [each["expected"] for each in found.examples if each["expected"] is not None]
        if "max_new_tokens" not in options:
            lengths = map(len, asker.turns.tokenizer.encode_batch(expected_answers))
            asker = asker.with_room(max(lengths, default=0) + 1)

        scores: dict[str, list[RowScore]] = {}
        if len(expected_answers) == len(histories):
            rows = self._rows(dialogues, asker)
            scores = self._add_losses(found, rows, exam.name)
            own_labels: Sequence[str] = self.models["after"].labels
            if set(own_labels).isdisjoint(expected_answers):  # then they are those of another task
                own_labels = (
                    [] if any(each.rejected for each in dialogues) else survey.labels_of(dialogues, asker.turns)
                )
            found.labels = list(choices or own_labels)
            is_plain = not (options or choices or asker.reasons or any(rows.lost.values()))
            has_a_row_each = all(len(each.turns) == 2 and each.replies == (1,) for each in dialogues)
            if not (found.labels and is_plain and has_a_row_each and len(rows) == len(histories)):
                scores = {}
        if not histories:
            return

        if any(each.rejected for each in dialogues):
            self._add_wins(found, asker, dialogues)
        if found.labels:
            self._add_confidences(found, asker, histories, is_forced=choices is not None)
        for when in reversed(list(self.models)):
            if choices is None:
                self._add_answers(found, when, asker, histories, scores.get(when))
            elif when == "before":
                self._add_choices(found, when, asker, histories, choices)
        self._add_figures(found)

    def _asker(self, options: Mapping[str, Any]) -> Asker:
        """Return how the run's model is asked. The base model is asked in just the same way."""
        rows = self.description.rows
        day = date.fromisoformat(rows["date"]) if "date" in rows else None
        model = self.models["after"]
        return Asker.of(model.module.config, model.tokenizer, options, greedy=True, day=day)

    def _rows(self, dialogues: Sequence[Dialogue], asker: Asker) -> Rows:
        """Lay dialogues out as the run did."""
        settings = self.description.settings
        return make_rows(dialogues, settings["context"], turns=asker.turns, replies_only=settings["replies_only"])

    def _add_wins(self, found: Evaluation, asker: Asker, dialogues: Sequence[Dialogue]) -> None:
        """Add how often each model finds the chosen reply likelier than the rejected one."""
        context = self.description.settings["context"]
        pairs = preference_groups(asker.exchanges(dialogues), asker.turns, context, shares_prompts=True).groups
        asked = [choosing.Question.of_pair(pair, asker.segment) for pair in pairs]
        work = partial(choosing.probabilities, asked=asked, tolerance=0)
        for when, model in self.models.items() if asked else ():
            shares = many.in_batches(model.module, work, len(asked), self.device, f"Preferences {when}")
            getattr(found, when)["preferred_wins"] = fmean(chosen > rejected for chosen, rejected in shares)

    def _add_confidences(self, found: Evaluation, asker: Asker, histories: list[ChatHistory], is_forced: bool) -> None:
        """Add the label that the run's model finds likeliest, with its probability. It may be forced to answer so."""
        total = len(histories)
        indices = _spread(total, total if is_forced else max(_ROWS_WITH_CONFIDENCE, total // 4))
        histories = [histories[index] for index in indices]
        module = self.models["after"].module
        if not module.config.label_temperature:
            found.notes.append("The confidence is not calibrated, so expect it to be too high.")
        shares = many.probabilities(module, asker, histories, found.labels, self.device, _CONFIDENCE_TOLERANCE)
        for index, own in zip(indices, shares):
            example = found.examples[index]
            example["label"] = many.likeliest(own)
            example["confidence"] = own[example["label"]]
            if is_forced:
                example["after"] = example["label"]

    def _add_choices(
        self, found: Evaluation, when: str, asker: Asker, histories: list[ChatHistory], choices: list[str]
    ) -> None:
        shares = many.probabilities(self.models[when].module, asker, histories, choices, self.device, None)
        for example, own in zip(found.examples, shares):
            example[when] = many.likeliest(own)

    def _add_answers(
        self, found: Evaluation, when: str, asker: Asker, histories: list[ChatHistory], scores: list[RowScore] | None
    ) -> None:
        """Add a model's answers. Any `scores` of the expected replies show many of them without writing a token."""
        examples = found.examples
        if scores:
            # The base model's answers are wanted whole only if they are scored, and their starts if they are shown.
            may_stop = when == "before" and self.score is None
            shown = found.misses_first()[:MOST_SHOWN] if may_stop else []
            for example, history, row in zip(examples, histories, scores):
                answer = _foreseen(asker, history, row, example["expected"], may_stop and example not in shown)
                if answer is not None:
                    example[when] = answer
            if may_stop:
                room = max(_SAMPLE_TOKENS, *(len(row.targets) for row in scores))
                asker = replace(
                    asker, sampling=replace(asker.sampling, max_new_tokens=min(room, asker.sampling.max_new_tokens))
                )
        unknown = [index for index, example in enumerate(examples) if when not in example]
        asked = [histories[index] for index in unknown]
        answers = many.answers(self.models[when].module, asker, asked, self.device, f"Answers {when}")
        for index, answer in zip(unknown, answers):
            examples[index][when] = answer

    def _add_figures(self, found: Evaluation) -> None:
        examples = found.examples
        if "loss" in found.after and "preferred_wins" not in found.after:  # a preferred reply is one of many good ones
            for when in self.models:
                getattr(found, when)["exact_match"] = fmean(is_exact(each[when], each["expected"]) for each in examples)
        if self.score:
            score = partial(score_of, "score", self.score)
            values = {when: [score(each[when], each["expected"]) for each in examples] for when in self.models}
            found.add("score", values, [1] * len(examples))
            for example, value in zip(examples, values["after"]):
                example["score"] = value

    # Plain text

    def _samples(self, rows: Rows) -> list[dict[str, Any]]:
        """Have each model continue the starts of a few rows, with the same seed."""
        tokenizer = self.models["after"].tokenizer
        examples = []
        for index in _spread(len(rows), _SAMPLES):
            pieces = tokenizer.pieces(_first_record(rows.ids_of(index), tokenizer))  # which hold whole characters
            cut = min(len(pieces) // 2, _SAMPLE_TOKENS)
            prompt = "".join(pieces[:cut]).lstrip(CUT)  # a row may begin or end inside a character
            examples.append({"prompt": prompt, "expected": "".join(pieces[cut : cut + _SAMPLE_TOKENS]).strip(CUT)})
        options = {"max_new_tokens": _SAMPLE_TOKENS, "seed": 0, **self.options}
        for when, model in self.models.items():
            texts = model.generate([each["prompt"] for each in examples], device=self.device, **options)
            for example, text in zip(examples, texts):
                example[when] = text
        return examples


def _spread(total: int, count: int) -> list[int]:
    """Return up to `count` indices from all through so many."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def _foreseen(asker: Asker, history: ChatHistory, row: RowScore, expected: str, may_stop: bool) -> str | None:
    """Return the greedy answer if the guesses for the expected reply show it, and else None.

    Greedy decoding writes the guesses, up to the first that is not the expected token. If it `may_stop` once it cannot
    match, that much is the answer, with an ellipsis.
    """
    given = len(asker.given_start(history))
    guesses = row.guesses[given:]
    right = shared_length([guesses, row.targets[given:]])
    tokenizer = asker.turns.tokenizer
    if right == len(guesses):
        return expected if right <= asker.sampling.max_new_tokens else None
    if not may_stop or guesses[right] in tokenizer.end_ids:
        return None
    start = tokenizer.continuation(guesses[: right + 1]).rstrip(CUT).strip()
    return None if expected.strip().startswith(start) else start + "…"


def general_answers(models: Models, questions: list[str], device: str | None) -> list[dict[str, str]]:
    """Have each model begin its answers to the first few questions, which are not about the run's data."""
    asked = questions[:_SAMPLES]
    before = models["before"].ask(asked, device=device, max_new_tokens=_SAMPLE_TOKENS)
    after = models["after"].ask(asked, device=device, max_new_tokens=_SAMPLE_TOKENS)
    return [{"prompt": prompt, "before": old, "after": new} for prompt, old, new in zip(asked, before, after)]


def _first_record(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Return a row's ids up to the end of its first record, without the tokens that open and end it."""
    record: list[int] = []
    for token in ids:
        if token not in (tokenizer.start_id, tokenizer.eos_id):
            record.append(token)
        elif record:
            break
    return record

"""The work of `run.evaluate`: the same rows and questions are put to the base model and to the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from ...batching.rows import Rows, make_rows, rows_of_ids
from ...batching.tokens import tokenize
from ...batching.turn_format import ChatHistory
from ...data.corpus import Corpus
from ...data.dialogues import read_dialogues
from ...data.loading import Data, fingerprint, load_data
from ...data.turns import Dialogue
from ...display import counted
from ...errors import Error
from ...generation import scoring
from ...generation.reply_options import format_for
from ...generation.sampling import Sampling
from ...runs.description import Description
from ...runs.held_out import HeldOut, exchanges
from ...tokenizer import Tokenizer
from ...tokenizer.reasoning import split_reply
from ..computing import computed
from ..language_model import LanguageModel
from .report import Evaluation, is_exact, margin_of_mean

Scorer = Callable[[str, str], float]

_SAMPLES = 3
_SAMPLE_TOKENS = 32  # in a sample's prompt, and again in what follows
_PASSAGES = 20  # that are looked for in the training text
_PASSAGE_TOKENS = 128
_PASSAGE_WORDS = 12
_TRAINED_ON = "so these figures show what was memorised, and not how the model does on new data."


@dataclass
class Exam:
    """Data to judge on: dialogues, or rows of plain text."""

    name: str
    dialogues: Sequence[Dialogue] = ()
    text: Rows | None = None
    is_validation: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_held_out(cls, held_out: HeldOut | None) -> "Exam":
        if held_out is None:
            raise Error(
                "This run's folder does not have its held-out data. Pass data to evaluate, or make the same finetune "
                "call again, which gives a run that has it."
            )
        if held_out.is_too_large:
            raise Error("This run's validation data was too large to keep. Pass it, or a part of it, to evaluate.")
        if not held_out.dialogues and not held_out.rows:
            raise Error("This run held out no data. Pass some that it has not seen: run.evaluate('test.csv').")
        text = rows_of_ids(held_out.rows) if held_out.rows else None
        return cls("its held-out data", held_out.dialogues, text, is_validation=True)

    @classmethod
    def of_data(
        cls, given: object, description: Description, tokenizer: Tokenizer, held_out: HeldOut, trained: Data | None
    ) -> "Exam":
        """Read the user's data, and find out whether the run has seen it."""
        if description.identity.chats and not isinstance(given, Data):
            given = read_dialogues(given)
        data, _ = load_data(given, 0.0, dialogues=False)
        sources = description.identity.sources
        exam = cls(data.name, is_validation=fingerprint(data) == sources["validation"].fingerprint)
        if isinstance(data, Corpus):
            exam.text = make_rows(tokenize(data, tokenizer), description.settings["context"])
        else:
            exam.dialogues = list(data)

        asked = exchanges(exam.dialogues)
        known = set(held_out.trained)
        seen = sum(each in known for each in asked)
        if seen:
            exam.notes.append(f"The run trained on {seen:,} of these {len(asked):,} replies, {_TRAINED_ON}")
        elif fingerprint(data) == sources["data"].fingerprint:
            exam.notes.append(f"The run trained on this data, {_TRAINED_ON}")
        elif exam.text and isinstance(trained, Corpus) and _mostly_copied(exam.text, tokenizer, trained):
            exam.notes.append(f"Much of this text is in the run's own data, {_TRAINED_ON}")
        return exam


def _mostly_copied(rows: Rows, tokenizer: Tokenizer, trained: Corpus) -> bool:
    """Return True if at least half of some passages from all through the rows are in the training text."""
    starts = rows.spans[_spread(rows, _PASSAGES), 0]
    passages = [tokenizer.decode(rows.stream.ids[start : start + _PASSAGE_TOKENS].tolist()) for start in starts]
    copied = [trained.copied(passage, _PASSAGE_WORDS).share > 0 for passage in passages]
    return fmean(copied) >= 0.5


def _spread(rows: Rows, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(rows) - 1, count).astype(int)).tolist()


def judge(
    models: Mapping[str, LanguageModel],
    exam: Exam,
    description: Description,
    score: Scorer | None,
    device: str | None,
    options: dict[str, Any],
) -> Evaluation:
    """Evaluate the models "before" and "after"."""
    if score is not None and not callable(score):
        raise Error(f"score must be a function of (answer, expected), not {type(score).__name__}.")
    if score and not exam.dialogues:
        raise Error("score compares answers with replies, and this is plain text. Pass what read_dialogues gives.")
    Sampling.of(options)  # which refuses a wrong option before any work
    result = models["after"]
    found = Evaluation(f"{description.identity.title}, judged on {exam.name}", {}, {}, [], notes=list(exam.notes))
    figures = {"before": found.before, "after": found.after}

    rows = exam.text or _dialogue_rows(exam.dialogues, result, description)
    if not rows:
        raise Error(f"There is nothing to predict in {exam.name}. Pass more data.")
    if rows.lost["prompt"] or rows.lost["ending"]:
        cut = counted(rows.lost["prompt"] + rows.lost["ending"], "turn")
        found.notes.append(f"For the loss, {cut} had to be cut to the run's context.")
    sums = {}
    for when, model in models.items():
        losses = computed(model.module, partial(scoring.row_losses, rows=rows), len(rows), device, f"Loss {when}")
        sums[when] = np.array([total for total, _ in losses])
        counts = [count for _, count in losses]
        figures[when]["loss"] = float(sums[when].sum() / sum(counts))
    found.margins["loss"] = margin_of_mean((sums["after"] - sums["before"]).tolist(), counts)

    if exam.text:
        found.examples = _samples(models, exam.text, device, options)
        return found
    found.examples = _answers(models, exam.dialogues, device, options)
    if not found.examples:
        return found
    for when in models:
        figures[when]["exact_match"] = fmean(is_exact(each[when], each["expected"]) for each in found.examples)
    if score:
        _add_scores(found, score)
    return found


def _dialogue_rows(dialogues: Sequence[Dialogue], model: LanguageModel, description: Description) -> Rows:
    """Lay dialogues out as the run did."""
    day = date.fromisoformat(description.rows["date"]) if "date" in description.rows else None
    turns = format_for(model.module.config, model.tokenizer, day=day)
    settings = description.settings
    return make_rows(dialogues, settings["context"], turns=turns, replies_only=settings["replies_only"])


def _answers(
    models: Mapping[str, LanguageModel], dialogues: Sequence[Dialogue], device: str | None, options: dict[str, Any]
) -> list[dict[str, Any]]:
    """Have each model give every reply, after the turns that came before it in the data."""
    result = models["after"]
    examples: list[dict[str, Any]] = []
    histories = []
    for dialogue in dialogues:
        for index in dialogue.replies:
            if index in dialogue.tool_steps:  # the reply needs a tool's result, which no model can know
                continue
            earlier = [] if result.module.config.single_turn else list(dialogue.turns[: index - 1])
            prompt = dialogue.turns[index - 1]
            _, expected = split_reply(dialogue.turns[index], result.module.config.thinking)
            examples.append({"prompt": prompt, "expected": expected, "history": earlier})
            histories.append(ChatHistory.of(dialogue.persona, [*earlier, prompt])._replace(tools=dialogue.tools))
    longest = max((len(result.tokenizer.encode(each["expected"])) for each in examples), default=0)
    for when, model in models.items():
        answers = model.replies_to(histories, options, device=device, label=f"Answers {when}", room=longest + 1)
        for example, answer in zip(examples, answers):
            example[when] = answer
    return examples


def general_answers(
    models: Mapping[str, LanguageModel], questions: list[str], device: str | None
) -> list[dict[str, str]]:
    """Have each model begin its answers to the first few questions, which are not about the run's data."""
    asked = questions[:_SAMPLES]
    before = models["before"].ask(asked, device=device, max_new_tokens=_SAMPLE_TOKENS)
    after = models["after"].ask(asked, device=device, max_new_tokens=_SAMPLE_TOKENS)
    return [{"prompt": prompt, "before": old, "after": new} for prompt, old, new in zip(asked, before, after)]


def _add_scores(found: Evaluation, score: Scorer) -> None:
    def checked(answer: str, expected: str) -> float:
        value: Any = score(answer, expected)
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise Error(f"score(answer, expected) must return a finite number, not {value!r:.60}, for {answer!r:.60}.")
        return float(value)

    before = [checked(each["before"], each["expected"]) for each in found.examples]
    after = [checked(each["after"], each["expected"]) for each in found.examples]
    for example, value in zip(found.examples, after):
        example["score"] = value
    found.before["score"] = fmean(before)
    found.after["score"] = fmean(after)
    found.margins["score"] = margin_of_mean(np.subtract(after, before).tolist(), [1] * len(after))


def _samples(
    models: Mapping[str, LanguageModel], rows: Rows, device: str | None, options: dict[str, Any]
) -> list[dict[str, Any]]:
    """Have each model continue the starts of a few rows, with the same seed."""
    tokenizer = models["after"].tokenizer
    examples = []
    for index in _spread(rows, _SAMPLES):
        ids = _first_record(rows.ids_of(index), tokenizer)
        cut = min(len(ids) // 2, _SAMPLE_TOKENS)
        expected = tokenizer.continuation(ids[cut : cut + _SAMPLE_TOKENS])
        examples.append({"prompt": tokenizer.decode(ids[:cut]), "expected": expected})
    options = {"max_new_tokens": _SAMPLE_TOKENS, "seed": 0} | options
    for when, model in models.items():
        texts = model.generate([each["prompt"] for each in examples], device=device, **options)
        for example, text in zip(examples, texts):
            example[when] = text
    return examples


def _first_record(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Return a row's ids up to the end of its first record, without the tokens that open and end it."""
    record: list[int] = []
    for token in ids:
        if token not in (tokenizer.start_id, tokenizer.eos_id):
            record.append(token)
        elif record:
            break
    return record

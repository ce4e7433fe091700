"""Fields that hold several rival answers to one question, of which one is learned."""

import math
from typing import Any

from ..read.columns import Row, as_number, has_content, is_list, is_mapping, is_scalar, leave_out, plain
from ..turns import Reader
from .cells import are_messages, unpacked
from .messages import TEXTS, is_unwanted

PLURALS = ("answers", "responses", "completions", "outputs")
_SCORES = ("score", "rating", "votes", "upvotes")


def may_be_rivals(column: str) -> bool:
    """Return True if a list under this column, such as "answers" or "answers.text", may hold alternatives."""
    return any(plain(name) in ("answer", *PLURALS) for name in column.split("."))


def chosen(column: str, value: Any, reader: Reader) -> Any:
    """Return the answer to learn: the best of several, or else the whole value."""
    if not may_be_rivals(column):
        return value
    is_plural = plain(column) in PLURALS
    if is_plural:
        value = unpacked(value)
    fields = Row(value)
    if is_list(fields.get("text")) and (is_plural or "answerstart" in fields):  # SQuAD's answers, as columns
        value = _text_of(fields, column, reader)
    if not is_list(value) or are_messages(value):
        return value
    if not all(_is_rival(answer, is_plural) for answer in value):  # one answer, which is a list of objects
        return value
    count_rivals(column, value, reader)
    answer = best(value)
    return _text_of(Row(answer), column, reader) if is_mapping(answer) else answer


def count_rivals(column: str, rivals: Any, reader: Reader) -> None:
    if may_be_rivals(column):
        reader.notes.add("learns one answer to each question, and left out {}", "other", max(len(rivals) - 1, 0))


def best(rivals: Any) -> Any:
    """Return the answer that the file rates highest, or else the first."""
    return max(filter(has_content, rivals), key=lambda answer: rating(Row(answer)), default=None)


def rating(row: Row) -> tuple[bool, float, float]:
    """Return what the file says of one of several rival replies. Higher is better."""
    rank = as_number(row.get("rank"), math.inf)
    score = as_number(row.get(row.key(_SCORES)), -math.inf)
    return not is_unwanted(row), -rank, score


def _is_rival(answer: Any, is_plural: bool) -> bool:
    """Return True for a text, or for an object around one: under `answers` any, and under `answer` only SQuAD's."""
    fields = Row(answer)
    has_text = bool(fields.key((*TEXTS, "answer")))
    return is_scalar(answer) or (has_text and (is_plural or "answerstart" in fields))


def _text_of(answer: Row, column: str, reader: Reader) -> Any:
    """Return an answer's text, and name those of its fields that played no part."""
    text = answer.take(*TEXTS, "answer")
    answer.take("rank")
    answer.take(*_SCORES)
    leave_out([{column: answer.rest}], reader.notes)
    return text

"""Calling the user's function that scores an answer: the `score` of `evaluate`, or the `reward` of `finetune`."""

import linecache
import math
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import Error, is_the_users

Scorer = Callable[[str, Any], float]
"""It takes an answer and the expected one, which is None if the data has none."""


def checked_scorer(name: str, function: object) -> None:
    if not callable(function):
        raise Error(f"{name} must be a function of (answer, expected), not {type(function).__name__}.")


def score_of(name: str, function: Scorer, answer: str, expected: str | None) -> float:
    """Return the function's number for an answer, or raise an error that shows the answer and the user's line."""
    call = f"{name}({answer!r:.200}, {expected!r:.80})"
    try:
        value: Any = function(answer, expected)
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if is_the_users(each.filename)]
        where = _place(frames[-1].filename, frames[-1].lineno, frames[-1].line) if frames else _start_of(function)
        raise Error(
            f"{call} raised {type(error).__name__}: {error}{where}\nIt must take both arguments, and return a number "
            "for any answer, even an empty or a malformed one."
        ) from error
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
        raise Error(f"{call} must return a finite number, not {value!r:.60}.{_start_of(function)}")
    return float(value)


def _start_of(function: Scorer) -> str:
    code = getattr(function, "__code__", None)
    if code is None:
        return ""
    return _place(code.co_filename, code.co_firstlineno, linecache.getline(code.co_filename, code.co_firstlineno))


def _place(filename: str, number: int | None, line: str | None) -> str:
    return f"\n  {filename}, line {number}" + (f": {line.strip()}" if line else "")

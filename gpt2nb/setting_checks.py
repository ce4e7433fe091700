"""The values that each setting may have. Each check returns its value as a plain Python type, or raises `_Wanted`."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

from .errors import Error, did_you_mean

PRECISIONS = ("fp32", "bf16", "fp16")
QUANTIZATIONS = ("int8", "nf4")

_LEAST_MEMORY = 2**20  # bytes. A smaller number was surely meant in other units.
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
_NAMES_IN_TRANSFORMERS = {
    "bf16": "precision",
    "block_size": "context",
    "eval_steps": "eval_every",
    "fp16": "precision",
    "gradient_accumulation_steps": "micro_batch",
    "gradient_checkpointing": "recompute",
    "learning_rate": "lr",
    "load_in_4bit": "quantize",
    "load_in_8bit": "quantize",
    "max_grad_norm": "clip",
    "max_length": "context",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "per_device_train_batch_size": "batch_size",
    "save_steps": "save_every",
}


class _Wanted(Exception):
    """Says what a value should have been."""


def checked(name: str, value: Any) -> Any:
    """Return a setting's value as a plain Python type, or raise an error that says what is allowed."""
    try:
        return _CHECKS[name](value)
    except _Wanted as wanted:
        raise Error(f"{name} must be {wanted}, not {value!r}.") from None


def unknown_setting(name: str, names: Sequence[str]) -> Error:
    """Return the error for a setting that does not exist, with the likeliest one that does."""
    if name in _NAMES_IN_TRANSFORMERS:
        hint = f" Here it is {_NAMES_IN_TRANSFORMERS[name]!r}."
    else:
        hint = did_you_mean(name, [*names, "out"]) or f" The settings are: {', '.join(names)}"
    return Error(f"There is no setting {name!r}.{hint}")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _whole(value: Any, least: int = 1) -> int:
    if _is_number(value) and isinstance(value, Integral) and least <= int(value) < 2**63:
        return int(value)
    raise _Wanted(f"a whole number, {least} or more")


def _positive(value: Any) -> float:
    if _is_number(value) and 0 < value < math.inf:
        return float(value)
    raise _Wanted("a number above 0")


def _not_negative(value: Any) -> float:
    if _is_number(value) and 0 <= value < math.inf:
        return float(value)
    raise _Wanted("a number, 0 or more")


def _fraction(value: Any) -> float:
    if _is_number(value) and 0 <= value < 1:
        return float(value)
    raise _Wanted("a fraction, at least 0 and below 1")


def _flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise _Wanted("True or False")


def _one_of(choices: Sequence[str], value: Any) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise _Wanted("one of " + ", ".join(map(repr, choices)))


def _speakers(value: Any) -> tuple[str, ...]:
    if isinstance(value, list | tuple) and len(value) in (0, 2) and all(isinstance(each, str) for each in value):
        return tuple(value)
    raise _Wanted("two strings, such as ('User: ', 'Bot: ')")


def _validation(value: Any) -> object:
    if not isinstance(value, Real):
        return value  # data, which the readers check
    if 0 <= float(value) < 1:
        return float(value)
    raise _Wanted("a fraction below 1, 0 for none, or data")


def _prompt(value: Any) -> str | bool:
    if isinstance(value, str | bool):
        return value
    raise _Wanted("a string, or False for no samples")


def _memory(value: Any) -> int:
    count = 0.0
    if isinstance(value, Real):
        count = float(value)
    elif size := _SIZE.fullmatch(str(value).strip().lower()):
        base = 1024 if size["binary"] else 1000
        count = float(size["number"]) * base ** _POWERS[size["prefix"]]
    if _LEAST_MEMORY <= count < math.inf:
        return int(count)
    raise _Wanted("a number of bytes, or a size such as '6GiB'")


_CHECKS: dict[str, Callable[[Any], object]] = {
    "steps": _whole,
    "epochs": _positive,
    "minutes": _positive,
    "batch_size": _whole,
    "context": _whole,
    "lr": _positive,
    "warmup": _fraction,
    "weight_decay": _not_negative,
    "clip": _not_negative,
    "dropout": _fraction,
    "seed": partial(_whole, least=0),
    "optimizer": partial(_one_of, ("adamw", "deflated", "adafactor")),
    "lora": _whole,
    "step_in_backward": _flag,
    "shortlist": _flag,
    "freeze": partial(_one_of, ("embeddings",)),
    "quantize": partial(_one_of, QUANTIZATIONS),
    "replay": _fraction,
    "head": partial(_one_of, ("lm", "double")),
    "replies_only": _flag,
    "speakers": _speakers,
    "candidates": partial(_whole, least=2),
    "choice_weight": _not_negative,
    "validation": _validation,
    "eval_every": _whole,
    "patience": _whole,
    "save_every": _whole,
    "save_minutes": _positive,
    "prompt": _prompt,
    "workers": partial(_whole, least=0),
    "device": lambda value: value,  # the back ends know which there are
    "precision": partial(_one_of, PRECISIONS),
    "memory": _memory,
    "micro_batch": _whole,
    "loss_chunk": _whole,
    "recompute": partial(_whole, least=0),
}

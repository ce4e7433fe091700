"""Every setting of a run, declared once. `Settings` is what the user gave, and `Resolved` what training reads.

A check returns its value as a plain Python type, or raises `_Wanted`. training/defaults.py fills in what is left out.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Generic, NoReturn, TypeVar

from .errors import Error, did_you_mean

Check = Callable[[Any], Any]
Open = TypeVar("Open")
"""The type of a setting that is left open: None in `Settings`, and none at all in `Resolved`."""

PRECISIONS = ("fp32", "bf16", "fp16")
QUANTIZATIONS = ("int8", "nf4")

_REPLAY_WITH_PREFERENCES = 0.25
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
    "max_completion_length": "max_new_tokens",
    "max_grad_norm": "clip",
    "max_length": "context",
    "max_steps": "steps",
    "num_generations": "samples",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "per_device_train_batch_size": "batch_size",
    "reward_funcs": "reward",
    "save_steps": "save_every",
    "torch_compile": "compile",
}


class _Wanted(Exception):
    """Says what a value should have been."""


def checked(name: str, value: Any, check: Check) -> Any:
    """Return an argument's value as a plain Python type, or raise an error that says what is allowed."""
    try:
        return check(value)
    except _Wanted as wanted:
        raise Error(f"{name} must be {wanted}, not {value!r:.80}.") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def whole(value: Any, least: int = 1, most: int | None = None) -> int:
    if _is_number(value) and isinstance(value, Integral) and least <= int(value) <= (most or 2**63 - 1):
        return int(value)
    raise _Wanted(f"a whole number from {least} to {most:,}" if most else f"a whole number, {least} or more")


def number(wanted: str, is_allowed: Callable[[float], bool]) -> Check:
    """Make a check for a finite number. `wanted` says in words which are allowed."""

    def check(value: Any) -> float:
        if _is_number(value) and -math.inf < value < math.inf and is_allowed(value):
            return float(value)
        raise _Wanted(wanted)

    return check


natural = partial(whole, least=0)
positive = number("a number above 0", lambda value: value > 0)
not_negative = number("a number, 0 or more", lambda value: value >= 0)
_fraction = number("a fraction, at least 0 and below 1", lambda value: 0 <= value < 1)


def one_of(*choices: str) -> Check:
    def check(value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise _Wanted("one of " + ", ".join(map(repr, choices)))

    return check


def flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise _Wanted("True or False")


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
    raise _Wanted("a size of 1 MiB or more, such as '6GiB' or a number of bytes")


def _setting(check: Check, tags: str = "", default: object = None, off: object = 0) -> Any:
    """Declare a setting. `off` is what training reads if it is left open and no default is chosen for it.

    The tags are "length" (sets the run's length), "learning" (decides what is learned, so cannot change within a run),
    "planned" (changes only memory and speed), "language" (only for language models) and "dialogues" (only for those).
    """
    return field(default=default, metadata={"check": check, "tags": tags.split(), "off": off})


@dataclass(frozen=True)
class _Declared(Generic[Open]):
    """docs/api.md explains each."""

    steps: int | Open = _setting(whole, "length")
    epochs: float | Open = _setting(positive, "length")
    minutes: float | Open = _setting(positive, "length")

    batch_size: int | Open = _setting(whole, "learning")
    context: int | Open = _setting(whole, "learning language")
    lr: float | Open = _setting(positive, "learning")
    warmup: float = _setting(_fraction, "learning", default=0.05)
    weight_decay: float = _setting(not_negative, "learning", default=0.01)
    clip: float | Open = _setting(not_negative, "learning")
    dropout: float = _setting(_fraction, "learning language", default=0.0)
    seed: int = _setting(natural, "learning", default=0)
    optimizer: str | Open = _setting(one_of("adamw", "adamw-0.5", "deflated", "adafactor"), "learning")
    lora: int | Open = _setting(whole, "learning language")
    step_in_backward: bool = _setting(flag, "learning", default=False)
    shortlist: bool = _setting(flag, "learning language", default=False)
    freeze: str | Open = _setting(one_of("embeddings"), "learning language", off="")
    quantize: str | Open = _setting(one_of(*QUANTIZATIONS), "learning language", off="")
    replay: float = _setting(_fraction, "learning language", default=0.0)

    head: str = _setting(one_of("lm", "double"), "learning language dialogues", default="lm")
    replies_only: bool = _setting(flag, "learning language dialogues", default=True)
    speakers: tuple[str, ...] | None = _setting(_speakers, "learning language dialogues", off=None)
    memorize: bool = _setting(flag, "learning language dialogues", default=False)
    candidates: int = _setting(partial(whole, least=2), "learning language dialogues", default=4)
    choice_weight: float = _setting(not_negative, "learning language dialogues", default=1.0)

    objective: str | Open = _setting(one_of("dpo", "grpo"), "learning language dialogues", off="")
    beta: float | None = _setting(not_negative, "learning language dialogues", off=None)
    anchor: float | None = _setting(not_negative, "learning language dialogues", off=None)
    samples: int | Open = _setting(partial(whole, least=2), "learning language dialogues")
    max_new_tokens: int | Open = _setting(whole, "learning language dialogues")

    validation: object = _setting(_validation, off=None)
    eval_every: int | Open = _setting(whole)
    patience: int | Open = _setting(whole)
    save_every: int | Open = _setting(whole)
    save_minutes: float = _setting(positive, default=5.0)
    prompt: str | bool = _setting(_prompt, "language", default=True)

    workers: int | None = _setting(natural, off=None)
    device: str | None = _setting(lambda value: value, off=None)  # the back ends know which there are
    precision: str | Open = _setting(one_of(*PRECISIONS))
    memory: int | None = _setting(_memory, off=None)
    micro_batch: int | Open = _setting(whole, "planned")
    loss_chunk: int | Open = _setting(whole, "planned language")
    recompute: int | Open = _setting(natural, "planned language")
    selective: int | Open = _setting(natural, "planned language")
    compile: bool | Open = _setting(flag, "planned language", off=False)


_FIELDS = {each.name: each for each in fields(_Declared)}
NAMES = tuple(_FIELDS)
SWITCHES = tuple(name for name in NAMES if _FIELDS[name].metadata["check"] is flag)


def _tagged(tag: str) -> tuple[str, ...]:
    return tuple(name for name in NAMES if tag in _FIELDS[name].metadata["tags"])


LENGTH = _tagged("length")
LEARNING = _tagged("learning")
PLANNED = _tagged("planned")
LANGUAGE = _tagged("language")
DIALOGUE = _tagged("dialogues")


def checked_setting(name: str, value: Any) -> Any:
    return checked(name, value, _FIELDS[name].metadata["check"])


@dataclass(frozen=True)
class Settings(_Declared[None]):
    """The settings as the user gave them. None means chosen to suit the model, the data or the machine."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Make settings from a user's keyword arguments, in which None stands for the default."""
        for name in given:
            if name in _NAMES_IN_TRANSFORMERS:
                raise Error(f"There is no setting {name!r}. Here it is {_NAMES_IN_TRANSFORMERS[name]!r}.")
            if name not in NAMES:
                hint = did_you_mean(name, [*NAMES, "out"]) or f" The settings are: {', '.join(NAMES)}"
                raise Error(f"There is no setting {name!r}.{hint}")
        # This default is set here, where a replay of 0 can still be told from none.
        usual: dict[str, Any] = {"replay": _REPLAY_WITH_PREFERENCES} if given.get("objective") == "dpo" else {}
        return cls(**usual | {name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, checked_setting(name, value))
        lengths = [name for name in LENGTH if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise Error(f"{' and '.join(lengths)} each set the length of the run. Give just one.")

    @property
    def has_length(self) -> bool:
        """Whether one of `steps`, `epochs` and `minutes` is given."""
        return any(getattr(self, name) for name in LENGTH)

    def changed(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        defaults = {name: _FIELDS[name].default for name in given}
        return {name: value for name, value in given.items() if defaults[name] is None or value != defaults[name]}

    def resolved(self, **chosen: Any) -> "Resolved":
        """Return the settings with these choices made. Whatever else was left open is off."""
        values = {name: _FIELDS[name].metadata["off"] if value is None else value for name, value in vars(self).items()}
        values["validation"] = None  # which may hold the raw data
        return Resolved(**values | chosen)


@dataclass(frozen=True)
class Resolved(_Declared[NoReturn]):
    """The settings with every choice made. 0 means off, or for `eval_every` a few times a run."""

    @property
    def learning(self) -> dict[str, Any]:
        """The settings that decide what is learned, as a user would give them."""
        values = {name: getattr(self, name) for name in LEARNING}
        may_be_off = ("context", "lora", "freeze", "quantize", "objective", "samples", "max_new_tokens")
        return values | {name: values[name] or None for name in may_be_off}

    @property
    def replayed_rows(self) -> int:
        """How many rows of a batch are replayed."""
        return replayed_rows(self.replay, self.batch_size)

    @property
    def data_rows(self) -> int:
        """How many rows of a batch come from the data."""
        return self.batch_size - self.replayed_rows

    @property
    def trains_embeddings(self) -> bool:
        return not (self.lora or self.freeze)


def replayed_rows(share: float, batch_size: int) -> int:
    """Return how many rows of a batch are replayed, for that share."""
    if not share:
        return 0
    if batch_size < 2:
        raise Error("replay needs a row of its own in each batch. Pass a batch_size of 2 or more.")
    return min(max(1, round(share * batch_size)), batch_size - 1)


def as_arguments(settings: Mapping[str, object]) -> str:
    """Write settings as a user would type them in a call."""
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())

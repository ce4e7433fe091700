"""Every setting of a run. `Settings` is what the user gave, and `resolve` makes the `Resolved` that training reads.

A new setting is a field in both, and a line in one of the tables of checks. If it changes what is learned, it is
in `LEARNING` too.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from .errors import Error, did_you_mean, notice

DIALOGUE = ("head", "replies_only", "speakers", "candidates", "choice_weight")
LEARNING = ("batch_size", "context", "lr", "warmup", "weight_decay", "clip", "dropout", "seed", "optimizer", "lora",
            "step_in_backward", "shortlist", "freeze", *DIALOGUE)  # fmt: skip
"""The settings that decide what is learned, and so cannot change within a run."""
LENGTH = ("steps", "epochs", "minutes")
PLANNED = ("micro_batch", "loss_chunk", "recompute")
"""The settings that change only memory and speed, and that the planner chooses when they are left out."""

CONTEXT, BATCH_SIZE = 256, 8
"""Small data gets a smaller batch, and records a context that suits their length."""

_LOSS_CHUNK = 512
_LEARNING_RATES = {"adamw": 1e-4, "adafactor": 3e-4, "lora": 3e-3}  # measured in docs/memory.md
_UNTRAINED_LR_TIMES_WIDTH, _UNTRAINED_MOST_LR = 0.4, 5e-3  # measured in docs/inside.md
_UNTRAINED_BATCH_SIZE, _UNTRAINED_EPOCHS, _UNTRAINED_LEAST_STEPS = 16, 10, 200
_FULL_RATE_FROM = 8192  # tokens of prose; judged by benchmarks/scorecard.py
_MOST_STEPS = 2000  # by default
_CHOICES = {
    "precision": ("fp32", "bf16", "fp16"),
    "optimizer": ("adamw", "adafactor"),
    "head": ("lm", "double"),
    "freeze": ("embeddings",),
}
_WHOLE_FROM = {"steps": 1, "batch_size": 1, "context": 1, "seed": 0, "eval_every": 1, "save_every": 1, "patience": 1,
               "workers": 0, "lora": 1, "micro_batch": 1, "loss_chunk": 1, "recompute": 0, "candidates": 2}  # fmt: skip
_POSITIVE = ("epochs", "minutes", "lr", "save_minutes")
_FROM_ZERO_BELOW = {"dropout": 1, "warmup": 1, "weight_decay": math.inf, "clip": math.inf, "choice_weight": math.inf}
_ELSEWHERE = {"learning_rate": "lr", "max_steps": "steps", "num_train_epochs": "epochs", "block_size": "context",
              "max_length": "context", "output_dir": "out", "per_device_train_batch_size": "batch_size",
              "gradient_checkpointing": "recompute", "gradient_accumulation_steps": "micro_batch", "fp16": "precision",
              "bf16": "precision", "eval_steps": "eval_every", "save_steps": "save_every",
              "max_grad_norm": "clip"}  # fmt: skip


@dataclass(frozen=True)
class Settings:
    """docs/api.md explains each. None means chosen to suit the data or the machine."""

    steps: int | None = None
    epochs: float | None = None
    minutes: float | None = None

    batch_size: int | None = None
    context: int | None = None
    lr: float | None = None
    warmup: float = 0.05
    weight_decay: float = 0.01
    clip: float | None = None
    dropout: float = 0.0
    seed: int = 0
    optimizer: str = "adamw"
    lora: int | None = None
    step_in_backward: bool = False
    shortlist: bool = False
    freeze: str | None = None

    head: str = "lm"
    replies_only: bool = True
    speakers: tuple[str, ...] | None = None
    candidates: int = 4
    choice_weight: float = 1.0

    validation: object = None
    eval_every: int | None = None
    patience: int | None = None
    save_every: int | None = None
    save_minutes: float = 5.0
    prompt: str | bool = True

    workers: int | None = None
    device: str | None = None
    precision: str | None = None
    memory: int | None = None
    micro_batch: int | None = None
    loss_chunk: int | None = None
    recompute: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """Settings from a user's keyword arguments, in which None stands for the default."""
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            hint = f" Here it is {_ELSEWHERE[name]!r}." if name in _ELSEWHERE else did_you_mean(name, [*names, "out"])
            raise Error(f"There is no setting {name!r}.{hint or ' The settings are: ' + ', '.join(names)}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        if len(lengths := [name for name in LENGTH if getattr(self, name) is not None]) > 1:
            raise Error(f"{' and '.join(lengths)} each set the length of the run. Give just one.")

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name: value for name, value in given.items() if defaults[name] is None or value != defaults[name]}


@dataclass(frozen=True)
class Resolved:
    """The settings with every choice made. 0 means off, or for `eval_every` a few times a run."""

    steps: int
    minutes: float

    batch_size: int
    context: int
    lr: float
    warmup: float
    weight_decay: float
    clip: float
    dropout: float
    seed: int
    optimizer: str
    lora: int
    step_in_backward: bool
    shortlist: bool
    freeze: str

    head: str
    candidates: int
    choice_weight: float

    eval_every: int
    patience: int
    save_every: int
    save_minutes: float
    prompt: str | bool

    precision: str
    micro_batch: int
    loss_chunk: int
    recompute: int

    @property
    def planned(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PLANNED}

    @property
    def trains_embeddings(self) -> bool:
        return not (self.lora or self.freeze)


def resolve(
    given: Settings, examples: int, workers: int = 1, precisions: Sequence[str] = _CHOICES["precision"]
) -> Resolved:
    """Fill in what suits so many examples, on a device that has these `precisions`, its default first.

    The planned settings get their plainest values, which the planner then replaces.
    """
    batch_size = given.batch_size or (1 if given.step_in_backward else max(1, min(BATCH_SIZE, examples // 4)))
    chosen = {
        "steps": _steps(given, epoch=math.ceil(examples / batch_size)),
        "batch_size": batch_size,
        "lr": given.lr or _usual_rate(given),
        "clip": (0.0 if given.step_in_backward else 1.0) if given.clip is None else given.clip,
        "precision": _precision(given, precisions),
        "micro_batch": given.micro_batch or math.ceil(batch_size / workers),
        "loss_chunk": given.loss_chunk or _LOSS_CHUNK,
        "freeze": given.freeze or "",
    }
    values = {field.name: getattr(given, field.name) for field in fields(Resolved)} | chosen
    resolved = Resolved(**{name: 0 if value is None else value for name, value in values.items()})  # type: ignore[arg-type]
    if resolved.step_in_backward and (conflict := _in_backward_conflict(resolved, workers)):
        raise Error(f"step_in_backward=True {conflict}.")
    return resolved


def for_untrained(given: Settings, width: int, examples: int) -> Settings:
    """A model that has nothing to forget takes far larger steps, and many more of them."""
    batch_size = 1 if given.step_in_backward else max(1, min(_UNTRAINED_BATCH_SIZE, examples // 4))
    lr = min(_UNTRAINED_LR_TIMES_WIDTH / width, _UNTRAINED_MOST_LR)
    batch_size, lr = given.batch_size or batch_size, given.lr or lr
    if any(getattr(given, name) for name in LENGTH):
        return replace(given, batch_size=batch_size, lr=lr)
    steps = max(_UNTRAINED_EPOCHS * math.ceil(examples / batch_size), _UNTRAINED_LEAST_STEPS)
    return replace(given, batch_size=batch_size, lr=lr, steps=min(steps, _MOST_STEPS))


def for_prose(given: Settings, tokens: int) -> Settings:
    """Lower the default rate for a few pages. At the usual one, a model learns them by heart and gets worse at more."""
    share = min(1.0, math.sqrt(tokens / _FULL_RATE_FROM))
    return replace(given, lr=given.lr or float(f"{share * _usual_rate(given):.2g}"))


def _usual_rate(given: Settings) -> float:
    return _LEARNING_RATES["lora" if given.lora else given.optimizer]


def announce_unread(given: Settings, settings: Resolved, examples: int) -> None:
    """Say so if a run of the default length will not read all of so many examples."""
    epoch = math.ceil(examples / settings.batch_size)
    if settings.steps < epoch and not any(getattr(given, name) for name in LENGTH):
        percent = min(100 * settings.steps / epoch, 99)
        notice(
            f"By default a run takes {settings.steps:,} steps at most, which read {percent:.2g}% of this data. "
            f"To read it all, in {epoch:,} steps, pass epochs=1."
        )


def _steps(given: Settings, epoch: int) -> int:
    if given.epochs:
        return math.ceil(given.epochs * epoch)
    if given.steps or given.minutes:
        return given.steps or 0
    return min(_MOST_STEPS, max(epoch, min(60, 4 * epoch)))  # one pass over large data, a few over small


def _precision(given: Settings, offered: Sequence[str]) -> str:
    if given.precision is None:
        return "fp32" if given.step_in_backward and offered[0] == "fp16" else offered[0]
    if given.precision not in offered:
        raise Error(f"This device has no {given.precision}. Pass precision='bf16', which needs no scaling.")
    return given.precision


def _in_backward_conflict(settings: Resolved, workers: int) -> str | None:
    """Why these settings cannot step inside the backward pass, where no whole gradient ever exists."""
    if workers > 1:
        return f"cannot add up the gradients of {workers} workers. Pass workers=1"
    if settings.micro_batch < settings.batch_size:
        return "cannot accumulate over micro-batches. Lower batch_size in place of micro_batch"
    if settings.precision == "fp16":
        return "cannot take back a step that overflows in fp16. Pass precision='bf16' or 'fp32'"
    return "cannot clip by the norm of all gradients. Leave `clip` out" if settings.clip else None


def as_arguments(settings: Mapping[str, object]) -> str:
    """As a user would type them in a call."""
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _checked(name: str, value: Any) -> Any:
    """The value as a plain Python type, or an error that says what is allowed."""
    number = isinstance(value, Real) and not isinstance(value, bool)
    if name in _CHOICES:
        if isinstance(value, str) and value in _CHOICES[name]:
            return value
        wanted = "one of " + ", ".join(map(repr, _CHOICES[name]))
    elif name in _WHOLE_FROM:
        if number and isinstance(value, Integral) and _WHOLE_FROM[name] <= int(value) < 2**63:
            return int(value)
        wanted = f"a whole number, {_WHOLE_FROM[name]} or more"
    elif name in _POSITIVE:
        if number and 0 < value < math.inf:
            return float(value)
        wanted = "a number above 0"
    elif name in _FROM_ZERO_BELOW:
        if number and 0 <= value < _FROM_ZERO_BELOW[name]:
            return float(value)
        wanted = "a fraction, at least 0 and below 1" if _FROM_ZERO_BELOW[name] == 1 else "a number, 0 or more"
    elif name == "validation":
        if not isinstance(value, Real):
            return value
        if value is False or (number and 0 <= float(value) < 1):
            return float(value)
        wanted = "a fraction below 1, 0 for none, or data"
    elif name == "memory":
        if (count := _bytes(value)) >= 2**20:
            return count
        wanted = "a number of bytes, or a size such as '6GiB'"
    elif name == "device":
        return value  # the back ends know which there are
    elif name == "speakers":
        if isinstance(value, list | tuple) and len(value) in (0, 2) and all(isinstance(each, str) for each in value):
            return tuple(value)
        wanted = "two strings, such as ('User: ', 'Bot: ')"
    elif isinstance(value, bool) or (name == "prompt" and isinstance(value, str)):
        return value
    else:
        wanted = "a string, or False for no samples" if name == "prompt" else "True or False"
    raise Error(f"{name} must be {wanted}, not {value!r}.")


def _bytes(value: Any) -> int:
    """0 if `value` is no size."""
    if isinstance(value, Real):
        return int(float(value)) if math.isfinite(value) else 0
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        return 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1 if match[2] else 0))

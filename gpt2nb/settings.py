"""Every setting of a run. `Settings` is what the user gave, and `resolve` makes the `Resolved` that training reads.

A new setting is a field in both, and a line in the table of setting_checks.py. If it changes what is learned, it
is in `LEARNING` too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from .errors import Error, notice
from .setting_checks import PRECISIONS, checked, unknown_setting

DIALOGUE = ("head", "replies_only", "speakers", "candidates", "choice_weight")
LEARNING = ("batch_size", "context", "lr", "warmup", "weight_decay", "clip", "dropout", "seed", "optimizer", "lora",
            "step_in_backward", "shortlist", "freeze", "quantize", "replay", *DIALOGUE)  # fmt: skip
"""The settings that decide what is learned, and so cannot change within a run."""
LENGTH = ("steps", "epochs", "minutes")
PLANNED = ("micro_batch", "loss_chunk", "recompute")
"""The settings that change only memory and speed, and that the planner chooses when they are left out."""
_OFF_AT_ZERO = ("minutes", "context", "lora", "eval_every", "patience", "save_every", "recompute")

CONTEXT = 256
SHORTEST_CONTEXT = 32
"""Records get a context that suits their length, down to this."""

_BATCH_SIZE = 8
_LEAST_BATCHES = 4  # in an epoch: small data gets a smaller batch
_CLIP = 1.0
_LOSS_CHUNK = 512
_LEARNING_RATES = {"adamw": 1e-4, "deflated": 2e-4, "adafactor": 3e-4, "lora": 3e-3}
"""As measured in docs/memory.md and docs/training.md."""
_SHORT_RUN = 150  # steps, up to which the deflated optimizer keeps its whole rate
_FEW_PAGES = 8192  # tokens of prose; judged by benchmarks/scorecard.py

# A run takes one pass over large data, and a few over small.
_MOST_STEPS = 2000
_SMALL_DATA_STEPS = 60
_SMALL_DATA_EPOCHS = 4

# For a model from `new`, as measured in docs/inside.md.
_UNTRAINED_LR_TIMES_WIDTH = 0.4
_UNTRAINED_MOST_LR = 5e-3
_UNTRAINED_BATCH_SIZE = 16
_UNTRAINED_EPOCHS = 10
_UNTRAINED_LEAST_STEPS = 200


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
    optimizer: str | None = None
    lora: int | None = None
    step_in_backward: bool = False
    shortlist: bool = False
    freeze: str | None = None
    quantize: str | None = None
    replay: float = 0.0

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
        """Make settings from a user's keyword arguments, in which None stands for the default."""
        names = [field.name for field in fields(cls)]
        for name in given:
            if name not in names:
                raise unknown_setting(name, names)
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, checked(name, value))
        lengths = [name for name in LENGTH if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise Error(f"{' and '.join(lengths)} each set the length of the run. Give just one.")

    @property
    def has_length(self) -> bool:
        """Whether one of `steps`, `epochs` and `minutes` is given."""
        return any(getattr(self, name) for name in LENGTH)

    def changed(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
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
    quantize: str
    replay: float

    head: str
    replies_only: bool
    speakers: tuple[str, ...] | None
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
    def learning(self) -> dict[str, Any]:
        """The settings that decide what is learned, as a user would give them."""
        values = {name: getattr(self, name) for name in LEARNING}
        return values | {name: values[name] or None for name in ("context", "lora", "freeze", "quantize")}

    @property
    def planned(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PLANNED}

    @property
    def replayed_rows(self) -> int:
        """How many rows of a batch are replayed."""
        return _replayed_rows(self.replay, self.batch_size)

    @property
    def data_rows(self) -> int:
        """How many rows of a batch come from the data."""
        return self.batch_size - self.replayed_rows

    @property
    def trains_embeddings(self) -> bool:
        return not (self.lora or self.freeze)


def resolve(given: Settings, examples: int, workers: int = 1, precisions: Sequence[str] = PRECISIONS) -> Resolved:
    """Fill in what suits so many examples, on a device that has these `precisions`, its default first.

    The planned settings get their plainest values, which the planner then replaces.
    """
    batch_size = _batch_size(given, examples, usual=_BATCH_SIZE)
    steps = _steps(given, _epoch(examples, batch_size, given.replay))
    usual_clip = 0.0 if given.step_in_backward else _CLIP
    chosen: dict[str, Any] = {
        "steps": steps,
        "batch_size": batch_size,
        "lr": given.lr or _usual_rate(given, steps),
        "optimizer": _optimizer(given),
        "clip": usual_clip if given.clip is None else given.clip,
        "freeze": given.freeze or "",
        "quantize": given.quantize or "",
        "precision": _precision(given, precisions),
        "micro_batch": given.micro_batch or math.ceil(batch_size / workers),
        "loss_chunk": given.loss_chunk or _LOSS_CHUNK,
    }
    as_given = {field.name: getattr(given, field.name) for field in fields(Resolved)}
    off: dict[str, Any] = {name: 0 for name in _OFF_AT_ZERO if as_given[name] is None}
    resolved = Resolved(**(as_given | off | chosen))
    if resolved.step_in_backward:
        _check_step_in_backward(resolved, workers)
    return resolved


def for_untrained(given: Settings, width: int, examples: int) -> Settings:
    """Give a model that has nothing to forget far larger steps, and many more of them."""
    batch_size = _batch_size(given, examples, usual=_UNTRAINED_BATCH_SIZE)
    lr = given.lr or min(_UNTRAINED_LR_TIMES_WIDTH / width, _UNTRAINED_MOST_LR)
    if given.has_length:
        return replace(given, batch_size=batch_size, lr=lr)
    steps = max(_UNTRAINED_EPOCHS * _epoch(examples, batch_size, given.replay), _UNTRAINED_LEAST_STEPS)
    return replace(given, batch_size=batch_size, lr=lr, steps=min(steps, _MOST_STEPS))


def for_pretrained(given: Settings) -> Settings:
    """Give a model that has something to forget the optimizer that forgets least. An adapter is too thin for it."""
    return given if given.optimizer or given.lora else replace(given, optimizer="deflated")


def for_prose(given: Settings, tokens: int, examples: int) -> Settings:
    """Lower the default rate for a text that a run reads several times, and further for a few pages.

    At the usual rate, a model learns such a text by heart and gets worse at more of it.
    """
    batch_size = _batch_size(given, examples, usual=_BATCH_SIZE)
    epoch = _epoch(examples, batch_size, given.replay)
    steps = _steps(given, epoch)
    passes = 1 if given.minutes else min(max(steps / epoch, 1), _SMALL_DATA_EPOCHS)  # by the clock, they are not known
    share = math.sqrt(min(1 / passes, tokens / _FEW_PAGES))
    return replace(given, lr=given.lr or _rounded(share * _usual_rate(given, steps)))


def _batch_size(given: Settings, examples: int, usual: int) -> int:
    if given.batch_size:
        return given.batch_size
    if given.step_in_backward:
        return 1
    least = 2 if given.replay else 1
    return max(least, min(usual, examples // _LEAST_BATCHES))


def _epoch(examples: int, batch_size: int, replay: float) -> int:
    """Return the steps that read the data once."""
    data_rows = batch_size - _replayed_rows(replay, batch_size)
    return math.ceil(examples / data_rows)


def _replayed_rows(share: float, batch_size: int) -> int:
    if not share:
        return 0
    if batch_size < 2:
        raise Error("replay needs a row of its own in each batch. Pass a batch_size of 2 or more.")
    return min(max(1, round(share * batch_size)), batch_size - 1)


def _optimizer(given: Settings) -> str:
    return given.optimizer or "adamw"


def _usual_rate(given: Settings, steps: int) -> float:
    """Return the optimizer's rate. The deflated one's falls to AdamW's in a long run, or the run would forget more."""
    name = "lora" if given.lora else _optimizer(given)
    rate = _LEARNING_RATES[name]
    if name != "deflated" or steps <= _SHORT_RUN:
        return rate
    lowered = rate * math.sqrt(_SHORT_RUN / steps)
    return _rounded(max(lowered, _LEARNING_RATES["adamw"]))


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def announce_unread(given: Settings, settings: Resolved, examples: int) -> None:
    """Say so if a run of the default length will not read all of so many examples."""
    epoch = _epoch(examples, settings.batch_size, settings.replay)
    if settings.steps < epoch and not given.has_length:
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
    for_small_data = min(_SMALL_DATA_STEPS, _SMALL_DATA_EPOCHS * epoch)
    return min(_MOST_STEPS, max(epoch, for_small_data))


def _precision(given: Settings, offered: Sequence[str]) -> str:
    if given.precision is None:
        usual = offered[0]
        return "fp32" if given.step_in_backward and usual == "fp16" else usual
    if given.precision not in offered:
        raise Error(f"This device has no {given.precision}. Pass precision='bf16', which needs no scaling.")
    return given.precision


def _check_step_in_backward(settings: Resolved, workers: int) -> None:
    """Refuse what cannot be done when weights step inside the backward pass, where no whole gradient ever exists."""
    if workers > 1:
        conflict = f"add up the gradients of {workers} workers. Pass workers=1"
    elif settings.micro_batch < settings.batch_size:
        conflict = "accumulate over micro-batches. Lower batch_size in place of micro_batch"
    elif settings.precision == "fp16":
        conflict = "take back a step that overflows in fp16. Pass precision='bf16' or 'fp32'"
    elif settings.clip:
        conflict = "clip by the norm of all gradients. Leave `clip` out"
    else:
        return
    raise Error(f"step_in_backward=True cannot {conflict}.")


def as_arguments(settings: Mapping[str, object]) -> str:
    """Write settings as a user would type them in a call."""
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())

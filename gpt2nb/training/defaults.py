"""The defaults: what the settings that were left open become, for `finetune`, `train`, `plan` and `profile` alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import Error, notice
from ..model.config import Config
from ..runtime.backends import Backend
from ..settings import PRECISIONS, Resolved, Settings, replayed_rows

CONTEXT = 256
SHORTEST_CONTEXT = 32
"""Records get a context that suits their length, down to this."""

_BATCH_SIZE = 8
_LEAST_BATCHES = 4  # in an epoch: small data gets a smaller batch
_CLIP = 1.0
_LOSS_CHUNK = 512
_RATES = {"adamw": 1e-4, "adamw-0.5": 1e-4, "deflated": 2e-4, "adafactor": 3e-4}
"""For the modules of `train`. A pretrained language model's rate comes from rate.py."""
_LORA_RATE = 1e-3

# A run takes one pass over large data, and a few over small.
_MOST_STEPS = 2000
_SMALL_DATA_STEPS = 60
_SMALL_DATA_EPOCHS = 4

_CLASSIFIER_EPOCHS = 4  # a label is a few tokens, so one pass teaches little

# With memorize=True, a run ends as soon as the model gives every reply back.
_MEMORIZING_EPOCHS = 30
_MEMORIZING_LEAST_STEPS = 100
_MEMORIZING_EPOCHS_A_LOOK = 2
_MEMORIZING_REPLAY = 0.25

# For preferences and rewards, as measured in docs/preferences.md.
_OF_EACH_OBJECTIVE: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 0.1, "anchor": 1.0},
    "grpo": {"beta": 0.04, "samples": 8, "max_new_tokens": 48},
}
_CALLS = {"dpo": "objective='dpo'", "grpo": "reward="}
_ONLY_FOR_NEXT_TOKENS = ("head", "memorize", "replies_only", "shortlist")
_PROMPTS_A_STEP = 4
_REWARD_STEPS = 30
RATE_SHARES = {"": 1.0, "dpo": 0.1, "grpo": 0.2}
"""Of the rate at which the model would learn next tokens."""

# For a model from `new`, as measured in docs/inside.md.
_UNTRAINED_LR_TIMES_WIDTH = 0.4
_UNTRAINED_MOST_LR = 5e-3
_UNTRAINED_BATCH_SIZE = 16
_UNTRAINED_EPOCHS = 10
_UNTRAINED_LEAST_STEPS = 200


def for_this_model(wanted: Settings, config: Config) -> Settings:
    """Check the settings against the model. An untrained one gets its whole window, as it must learn every position."""
    wanted = _with_objective(_with_quantize(wanted, config), config)
    if wanted.memorize:
        wanted = _with_memorize(wanted, config)
    if wanted.context and wanted.context > config.n_positions:
        raise Error(
            f"context={wanted.context:,} is more than the {config.n_positions:,} tokens that this model reads. "
            "Lower it."
        )
    if wanted.replay and (wanted.head != "lm" or config.segments):
        raise Error("A model with a ranking head or segments cannot replay its own text. Leave `replay` out.")
    if not config.untrained:
        return wanted
    for name in ("lora", "freeze", "replay"):
        if getattr(wanted, name):
            raise Error(f"{name} builds on what a model already knows, and this one is untrained. Leave `{name}` out.")
    return replace(wanted, context=wanted.context or config.n_positions)


def for_these_rows(wanted: Settings, config: Config, backend: Backend, rows: int) -> Resolved:
    """Fill in every setting that is still open, to suit the model and the amount and kind of data."""
    if backend.compiles and config.has_experts:
        raise Error(
            f"A {config.kind!r} model is a mixture of experts, whose shapes change with each batch, so a TPU would "
            "compile every step anew. Choose another model, or pass device='cpu'."
        )
    if wanted.memorize:
        wanted = for_memorizing(wanted, rows)
    if wanted.objective == "grpo":
        wanted = for_rewards(wanted, rows)
    if config.untrained:
        wanted = for_untrained(wanted, config.n_embd, rows)
    elif config.labels and not wanted.objective:
        wanted = for_pretrained(for_classifying(wanted, rows))
    else:
        wanted = for_pretrained(wanted)
    precisions = backend.precisions
    if config.from_fp16 and precisions[0] == "bf16":
        precisions = ("fp16" if "fp16" in precisions else "fp32", *precisions)
    return resolve(wanted, rows, backend.workers, precisions)


def _with_objective(wanted: Settings, config: Config) -> Settings:
    """Fill in the settings of preferences or of a reward, and refuse those that the objective has no use for."""
    usual = dict(_OF_EACH_OBJECTIVE.get(wanted.objective or "", {}))
    for name in wanted.changed():
        users = [_CALLS[objective] for objective, own in _OF_EACH_OBJECTIVE.items() if name in own]
        if users and name not in usual:
            raise Error(f"{name} is a setting of {' and of '.join(users)}. Pass that too, or leave {name} out.")
        if wanted.objective and name in _ONLY_FOR_NEXT_TOKENS:
            raise Error(
                f"{name} is for learning next tokens, and does not go with {_CALLS[wanted.objective]}. Leave it out."
            )
    if wanted.objective == "grpo" and wanted.replay:
        raise Error("replay does not go with reward=, where beta keeps the model near its start. Leave it out.")
    if wanted.objective == "dpo" and not _can_replay(wanted, config):
        wanted = replace(wanted, replay=0.0)
    if wanted.objective == "dpo" and wanted.beta == 0:
        raise Error("With beta=0, DPO's loss is a constant. Pass a beta above 0, such as 0.1.")
    if "max_new_tokens" in usual:
        window = wanted.context or config.n_positions
        usual["max_new_tokens"] = min(max(usual["max_new_tokens"], config.longest_reply), window // 2)
    return replace(wanted, **{name: value for name, value in usual.items() if getattr(wanted, name) is None})


def group_width(settings: Settings, context: int) -> int:
    """Return the most tokens in a row, where a prompt with one of its replies has at most `context`."""
    if settings.objective == "dpo":
        return 2 * context
    return context + ((settings.samples or 1) - 1) * (settings.max_new_tokens or 0)


def for_rewards(given: Settings, examples: int) -> Settings:
    """Give a run that writes its own examples a few prompts a step, and a length that does not follow from the data."""
    given = replace(given, batch_size=given.batch_size or min(_PROMPTS_A_STEP, examples))
    return given if given.has_length else replace(given, steps=_REWARD_STEPS)


def _with_memorize(wanted: Settings, config: Config) -> Settings:
    """Turn replay on where the model can replay, and refuse what does not go with learning by heart."""
    if wanted.validation not in (None, 0.0):
        raise Error("memorize=True trains on every example, and validates on the same. Leave `validation` out.")
    if wanted.head != "lm":
        raise Error("memorize=True learns replies, and no ranking of them. Leave `head` out.")
    return replace(wanted, replay=wanted.replay or _MEMORIZING_REPLAY) if _can_replay(wanted, config) else wanted


def _can_replay(wanted: Settings, config: Config) -> bool:
    return not config.untrained and not config.segments and wanted.batch_size != 1


def _with_quantize(wanted: Settings, config: Config) -> Settings:
    """Return the settings with `quantize` as the model has it already, and refuse what cannot learn so."""
    if wanted.quantize and config.quantize not in ("", wanted.quantize):
        raise Error(f"The model is already quantised to {config.quantize}. Leave `quantize` out, or load it anew.")
    quantize = wanted.quantize or config.quantize or None
    if quantize and not wanted.lora:
        raise Error(f"Weights in {quantize} cannot learn, but an adapter on top of them can. Pass lora=16 as well.")
    return replace(wanted, quantize=quantize)


def resolve(given: Settings, examples: int, workers: int = 1, precisions: Sequence[str] = PRECISIONS) -> Resolved:
    """Fill in what suits so many examples, on a device that has these `precisions`, its default first.

    The planned settings get their plainest values, which the planner then replaces.
    """
    batch_size = _batch_size(given, examples, usual=_BATCH_SIZE)
    steps = _steps(given, steps_an_epoch(examples, batch_size, given.replay))
    usual_clip = 0.0 if given.step_in_backward else _CLIP
    resolved = given.resolved(
        steps=steps,
        batch_size=batch_size,
        lr=given.lr or (_LORA_RATE if given.lora else _RATES[_optimizer(given)]),
        optimizer=_optimizer(given),
        clip=usual_clip if given.clip is None else given.clip,
        precision=_precision(given, precisions),
        micro_batch=given.micro_batch or math.ceil(batch_size / workers),
        loss_chunk=given.loss_chunk or _LOSS_CHUNK,
    )
    if resolved.step_in_backward:
        _check_step_in_backward(resolved, workers)
    return resolved


def for_untrained(given: Settings, width: int, examples: int) -> Settings:
    """Give a model that has nothing to forget far larger steps, and many more of them."""
    batch_size = _batch_size(given, examples, usual=_UNTRAINED_BATCH_SIZE)
    lr = given.lr or min(_UNTRAINED_LR_TIMES_WIDTH / width, _UNTRAINED_MOST_LR)
    if given.has_length:
        return replace(given, batch_size=batch_size, lr=lr)
    steps = max(_UNTRAINED_EPOCHS * steps_an_epoch(examples, batch_size, given.replay), _UNTRAINED_LEAST_STEPS)
    return replace(given, batch_size=batch_size, lr=lr, steps=min(steps, _MOST_STEPS))


def for_pretrained(given: Settings) -> Settings:
    """Give a model whose own weights learn less momentum, with which it learns more and forgets less."""
    return given if given.optimizer or given.lora else replace(given, optimizer="adamw-0.5")


def for_classifying(given: Settings, examples: int) -> Settings:
    """Give a classifier several epochs."""
    epoch = steps_an_epoch(examples, _batch_size(given, examples, usual=_BATCH_SIZE), given.replay)
    return given if given.has_length else replace(given, steps=min(_CLASSIFIER_EPOCHS * epoch, _MOST_STEPS))


def for_memorizing(given: Settings, examples: int) -> Settings:
    """Give a run that is to learn its replies by heart many epochs, and look often whether it has."""
    epoch = steps_an_epoch(examples, _batch_size(given, examples, usual=_BATCH_SIZE), given.replay)
    given = replace(given, eval_every=given.eval_every or _MEMORIZING_EPOCHS_A_LOOK * epoch)
    return given if given.has_length else replace(given, steps=max(_MEMORIZING_EPOCHS * epoch, _MEMORIZING_LEAST_STEPS))


def least_batch_size(given: Settings) -> int:
    return 2 if given.replay else 1  # a row of the data, and a replayed one


def _batch_size(given: Settings, examples: int, usual: int) -> int:
    if given.batch_size:
        return given.batch_size
    least = least_batch_size(given)
    if given.step_in_backward:
        return least
    return max(least, min(usual, examples // _LEAST_BATCHES))


def steps_an_epoch(examples: int, batch_size: int, replay: float) -> int:
    """Return the steps that read the data once."""
    data_rows = batch_size - replayed_rows(replay, batch_size)
    return math.ceil(examples / data_rows)


def _optimizer(given: Settings) -> str:
    return given.optimizer or "adamw"


def announce_unread(given: Settings, settings: Resolved, examples: int) -> None:
    """Say so if a run of the default length will not read all of so many examples."""
    epoch = steps_an_epoch(examples, settings.batch_size, settings.replay)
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

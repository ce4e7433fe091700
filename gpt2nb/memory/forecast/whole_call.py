"""How long a whole call of `finetune` takes: starting, loading, training, validating, sampling and saving."""

import time
from dataclasses import dataclass, replace

import numpy as np

from ...display import MiB, counted
from ...model.meta import shapes_of
from ...runs.state import TrainState
from ...runtime.spares import seconds_ahead
from ...training.job import Job
from ...training.schedule import validation_due
from ...training.text_job import SAMPLE_TOKENS, TextJob
from .costs import Cost
from .planner import step_seconds, step_width, usual_width
from .timing import Rates, about, rates_of

# As measured by benchmarks/calls.py.
_SECONDS_TO_IMPORT = 2.0
_SECONDS_TO_IMPORT_TRANSFORMERS = 2.5
_LOADED_A_SECOND = 1000 * MiB
_SAVED_A_SECOND = 450 * MiB
_SECONDS_TO_SET_UP = 1.0  # the tokenizer, the kernels and the folder
_OPERATORS_A_BLOCK = 60  # while a sample is written
_FRESH_MEMORY = 1.3  # how much slower a validation is for its page faults
_DECODING_OVERHEAD = 1.5  # times its products, in a large batch

_PASSES_A_STEP = 3  # times the forward pass's work. Frozen weights need no gradient, which saves one
_MOST_STEPS_FOLLOWED = 5000


@dataclass(frozen=True, repr=False)
class Expectation:
    """What a run says before its first step."""

    steps: int
    seconds: float
    may_end_sooner: bool = False

    def __repr__(self) -> str:
        steps = counted(self.steps, "step")
        text = f"Expect about {about(self.seconds)} for {steps}, with loading, validating and saving."
        return f"{text} It stops early once every reply is learned." if self.may_end_sooner else text


def expected(job: Job, state: TrainState, began: float, has_opening: bool) -> Expectation | None:
    """Forecast a call that `began` at that time and goes on from `state`, or return None if the device is unknown."""
    step = step_seconds(job)
    rates = rates_of(job.backend)
    if not step or not rates or not job.architecture or not state.steps:
        return None
    config = job.architecture.config
    sizes = job.checkpoint_sizes()

    importing = _SECONDS_TO_IMPORT + _SECONDS_TO_IMPORT_TRANSFORMERS * bool(config.modules)
    starting = 0 if job.backend.inline else max(0, importing - seconds_ahead())
    loading = _SECONDS_TO_SET_UP + (sizes.weights + sizes.optimizer) / _LOADED_A_SECOND
    saving = (sizes.base + sizes.trained + sizes.optimizer) / _SAVED_A_SECOND

    validating = _seconds_to_validate(job, step)
    a_token = Cost(moved=sizes.weights, operators=_OPERATORS_A_BLOCK * config.n_layer)
    sampling = 0 if job.settings.prompt is False else SAMPLE_TOKENS * rates.seconds(a_token, "fp32")
    looks = _validations(job, state) + (state.step == 0 and not has_opening)

    steps = state.steps - state.step
    writing = 0 if state.step else _seconds_to_write_replay(job, rates)
    ahead = starting + loading + writing + steps * step + looks * (validating + sampling) + saving
    return Expectation(steps, time.monotonic() - began + ahead, may_end_sooner=bool(job.settings.memorize))


def _seconds_to_write_replay(job: Job, rates: Rates) -> float:
    if not isinstance(job, TextJob) or not job.settings.replay:
        return 0
    config = job.architecture.config
    tokens = job.replayed_count() * job.replayed_width()
    products = Cost(products=2 * shapes_of(config).total * tokens)
    on_a_gpu = rates.launch is not None
    return _DECODING_OVERHEAD * rates.seconds(products, job.settings.precision if on_a_gpu else "fp32")


def _seconds_to_validate(job: Job, step: float) -> float:
    """Price a validation by its tokens, from the seconds of a `step`."""
    if not job.validation:
        return 0
    tokens = len(job.validation) * usual_width(job, job.validation)
    tokens_a_step = job.settings.batch_size * step_width(job)
    passes = _PASSES_A_STEP - bool(job.settings.lora)
    return _FRESH_MEMORY * step / passes * tokens / tokens_a_step


def _validations(job: Job, state: TrainState) -> float:
    """Count the validations that are still to come."""
    assert state.steps
    epoch = len(job.training) / job.settings.data_rows if job.validation else np.inf
    followed = range(state.step, state.steps)[:_MOST_STEPS_FOLLOWED]
    validated = [state.step]
    for step in followed:
        before = replace(state, step=step)
        if validation_due(before, replace(state, step=step + 1), validated[-1], job.settings.eval_every, epoch):
            validated.append(step + 1)
    return (len(validated) - 1) * (state.steps - state.step) / len(followed)

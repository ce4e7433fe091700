"""The self-test's trials of a GPU's fast paths. Each is compared with the plain computation in fp32, and timed."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Error, Notice
from ..generation.kv_cache import Feed, KVCache
from ..generation.uploading import Form, uploaded
from ..memory.forecast.forecast import Forecaster
from ..memory.forecast.random_job import RandomJob, random_job
from ..memory.forecast.timing import about, published_rates_of, rates_of
from ..model.base import CausalModel
from ..model.config import Config
from ..model.frozen import quantize
from ..model.hf_config import AdaptedConfig
from ..model.meta import random_module
from ..runtime.backends import Backend
from ..runtime.launch import run_on
from ..runtime.worker import HALF_TYPES, Worker
from ..settings import Settings
from ..training.job import ready_to_train
from ..training.step import Stepper

_TOLERANCE = 0.05
_TIMED = 3  # steps or tokens
_LONG_TEXT = 1000  # tokens, for which compiling is worth while
_TRAINING: dict[str, dict[str, Any]] = {
    "all weights": {},
    "LoRA": {"lora": 16},
    "LoRA in int8": {"lora": 16, "quantize": "int8"},
    "LoRA in NF4": {"lora": 16, "quantize": "nf4"},
    "LoRA, recomputed": {"lora": 16, "recompute": 1, "selective": 1},
    "LoRA in NF4, compiled": {"lora": 16, "quantize": "nf4", "compile": True},
}
_DECODING = {"decoding in 16 bits": "", "decoding in NF4, compiled": "nf4"}


class Outcome(NamedTuple):
    error: float
    """How far the result lies from the plain one, as a share of that."""
    seconds: float
    notices: list[str]


def small_model(width: int) -> Config:
    """Describe a Llama of two blocks in bf16 or, without transformers, such a GPT-2."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2, "vocab_size": 8 * width}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    with suppress(Error):
        return AdaptedConfig.from_json({"model_type": "llama", "dtype": "bfloat16"} | sizes | heads, Path())
    return Config(n_layer=2, n_embd=width, n_head=8, vocab_size=8 * width, dtype="bfloat16")


def trials(backend: Backend, precision: str, width: int = 1024) -> dict[str, tuple[bool, str]]:
    """Run every trial in one worker. Return whether each passed, and what it found."""
    backend = replace(backend, workers=1)
    config = small_model(width)
    batch = {"batch_size": 8, "micro_batch": 8, "context": width // 4, "precision": precision}
    jobs = {name: random_job(name, config, Settings.of(batch | more), backend) for name, more in _TRAINING.items()}
    work: dict[str, Callable[[Worker], Outcome]] = {name: partial(_training, job) for name, job in jobs.items()}
    if precision in HALF_TYPES:
        work |= {name: partial(_decoding, config, bits, HALF_TYPES[precision]) for name, bits in _DECODING.items()}
    outcomes = run_on(backend, _each, (work,))[0]

    rates = published_rates_of(backend) or rates_of(backend)
    found = {}
    for name, outcome in outcomes.items():
        speed = f"{about(outcome.seconds)} a {'step' if name in jobs else 'token'}"
        if rates and name in jobs:
            simulated = rates.seconds(Forecaster.of(jobs[name]).cost(jobs[name]), precision)
            speed += f", and {about(simulated)} simulated"
        text = " ".join([f"{speed}. It differs from fp32 by {outcome.error:.1e}.", *outcome.notices])
        found[name] = outcome.error <= _TOLERANCE, text
    return found


def _each(worker: Worker, work: dict[str, Callable[[Worker], Outcome]]) -> dict[str, Outcome]:
    outcomes = {}
    for name, trial in work.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            outcome = trial(worker)
        outcomes[name] = outcome._replace(notices=[str(each.message) for each in caught if each.category is Notice])
    return outcomes


@torch.no_grad()
def _drawn(config: Config, bits: str) -> CausalModel:
    """Return the same random model each time, with norms of 1 as in a new one."""
    torch.default_generator.manual_seed(0)
    module = random_module(replace(config, quantize=""))
    for name, weight in module.named_parameters():
        if weight.dim() == 1 and name.endswith("weight"):
            weight.fill_(1)
    quantize(module, bits)
    return module


def _training(job: RandomJob, worker: Worker) -> Outcome:
    plain = replace(job, settings=replace(job.settings, precision="fp32", compile=False, recompute=0, selective=0))
    gradients = []
    for each in (plain, job):
        module = _drawn(each.architecture.held, each.settings.quantize)
        if each is job:
            job.made_for_the_device(module)
        stepper = Stepper(worker, ready_to_train(worker, module, each.adaptation, each.objective), each.settings)
        step = partial(stepper.step, each.training, range(each.settings.batch_size), 0.0, 0)
        step().wait()
        state = stepper.update.optimizer.state_dict()
        gradients.append(torch.cat([state[name].flatten() for name in state if name.endswith(".mean")]))
    return Outcome(_error(*gradients), _seconds(lambda: step().wait()), [])


@torch.no_grad()
def _decoding(config: Config, bits: str, dtype: torch.dtype, worker: Worker) -> Outcome:
    module = _drawn(config, bits).eval()

    def started(ready: CausalModel) -> Callable[[], Tensor]:
        cache = KVCache(ready, [3], _LONG_TEXT, fixed=True)
        cache.start([Feed((1, 2, 3), ())])
        return lambda: cache.feed([Feed((4,), ())]).cpu()

    wanted = started(worker.move(deepcopy(module)))()
    with uploaded(module, worker.device, Form(dtype), _LONG_TEXT) as twin:
        next_token = started(twin)
        return Outcome(_error(wanted, next_token()), _seconds(next_token), [])


def _error(wanted: Tensor, found: Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    for _ in range(_TIMED):
        action()
    return (time.perf_counter() - began) / _TIMED

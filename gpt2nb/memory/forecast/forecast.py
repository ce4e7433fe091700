"""What a job's step will take: its tensors and work from a trace, and the runtime's share from measured constants."""

import math
from dataclasses import dataclass, replace

import torch

from ...display import MiB
from ...model.config import Config
from ...model.meta import shapes_of
from ...runtime.backends import Backend
from ...runtime.hardware.host import tunable_allocator
from ...training.job import Architecture, Job
from .costs import Cost
from .module_tracing import ModuleTracer
from .text_tracing import trace_text
from .trace import Trace, Values

# Resident in a worker before its first tensor.
_CPU_TORCH = 350 * MiB
_CUDA_TORCH = 680 * MiB
_CUDA_ON_HOST = 1500 * MiB  # more, once a GPU or TPU is in use
_TRANSFORMERS = 100 * MiB
_XLA = 500 * MiB
_THREAD_BUFFERS = 24 * MiB  # for each thread of the matrix library
_MOST_THREADS = 8

# Taken on the device besides the tensors.
_GPU_CONTEXT = 500 * MiB
_TPU_PROGRAMS = 100 * MiB

# What allocators waste, as shares of all tensors or of those that come and go within a step.
_GPU_ROUNDING = 0.02
_GPU_HOLES = 0.2
_XLA_COPIES = 0.5
_HEAP_HOLES = 1 / 6
_LEAST_HEAP_HOLES = 40 * MiB

_COARSE_ACTIVATIONS = 2.5  # times those of a GPT-2 of the same width and depth
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Forecaster:
    """Forecasts a job, or the same job under other settings."""

    module_tracer: ModuleTracer | None
    """It keeps the traces of a user's module. Those of language models are shared by the whole process."""

    @classmethod
    def of(cls, job: Job) -> "Forecaster":
        return cls(ModuleTracer(job, job.items) if job.items else None)

    def parts(self, job: Job) -> dict[str, int]:
        """Return one worker's bytes at the step's worst moment, by part."""
        tensors = self._tensors(job)
        if job.keeps_start:
            tensors = tensors | {"weights": tensors["weights"] + _trained_bytes(job)}
        runtime = _runtime(job, tensors)
        if self.module_tracer and job.backend.runtime.kind == "cpu":
            runtime += self.module_tracer.examples.bytes_held
        if job.settings.shortlist:  # validation scores the whole vocabulary, so it can take more than a step
            whole = self._tensors(replace(job, settings=replace(job.settings, shortlist=False)))
            runtime += max(0, whole["loss"] - passing(tensors))
        return {**tensors, "runtime": runtime}

    def peak(self, job: Job) -> int:
        return sum(self.parts(job).values())

    def cost(self, job: Job) -> Cost:
        """Return one worker's work in a step."""
        trace, values = self._trace(job)
        cost = trace.cost(values)
        returns_freed = job.memory.keep_freed is False
        if job.settings.compile and not job.backend.compiles:
            cost = cost.compiled(bool(job.settings.lora))
        return cost if returns_freed else cost._replace(fresh=0)

    def is_coarse(self, job: Job) -> bool:
        """Return True for a language model whose step cannot be traced."""
        return job.architecture is not None and trace_text(job, job.architecture) is None

    def _trace(self, job: Job) -> tuple[Trace, Values]:
        if job.architecture:
            traced = trace_text(job, job.architecture) or trace_text(job, _as_a_gpt2(job.architecture))
            assert traced, "GPT-2's step can be traced"
            return traced
        assert self.module_tracer
        return self.module_tracer.trace(job)

    def _tensors(self, job: Job) -> dict[str, int]:
        trace, values = self._trace(job)
        # How much a compiler saves by fusing is known for language models only.
        share = job.backend.activation_share if job.architecture else 1.0
        is_coarse = self.is_coarse(job)
        activations = share * _COARSE_ACTIVATIONS if is_coarse else share
        in_the_trace = trace.parts_at_peak(values, {"activations": activations, "loss": share})
        if is_coarse:
            sizes = job.checkpoint_sizes()
            in_the_trace |= {"weights": sizes.weights, "gradients": _trained_bytes(job), "optimizer": sizes.optimizer}
        if job.architecture and job.leaves_tables_on_host:
            in_the_trace["weights"] -= shapes_of(job.architecture.held).table_bytes
        if not job.backend.gradient_copies:
            return in_the_trace
        copies = job.backend.gradient_copies * _trained_bytes(job)
        in_the_update = in_the_trace | {"optimizer": in_the_trace["optimizer"] + copies, "activations": 0, "loss": 0}
        return max(in_the_trace, in_the_update, key=lambda parts: sum(parts.values()))


def _as_a_gpt2(sizes: Architecture) -> Architecture:
    """Return a GPT-2 of a model's width, depth and vocabulary, whose trace stands in for one that cannot be made."""
    held = sizes.held
    stand_in = Config(held.n_layer, held.n_embd, math.gcd(held.n_head, held.n_embd), sizes.width, held.vocab_size)
    stand_in = replace(stand_in, dtype=held.dtype, quantize=held.quantize)
    return Architecture(stand_in, stand_in, sizes.width)


def _trained_bytes(job: Job) -> int:
    """Return the bytes of the weights that get gradients. A checkpoint has frozen embeddings too."""
    stored = job.checkpoint_sizes().trained
    if job.architecture is None or job.settings.lora or not job.settings.freeze:
        return stored
    return stored - _FLOAT_BYTES * sum(map(math.prod, shapes_of(job.architecture.held).embeddings))


def passing(parts: dict[str, int]) -> int:
    """Return the bytes that come and go within a step."""
    return parts["activations"] + parts["loss"]


def process_size(backend: Backend) -> int:
    """Return a worker's resident memory before it has any tensor."""
    if backend.runtime.kind != "cpu":
        return _CUDA_TORCH + _CUDA_ON_HOST
    return _CUDA_TORCH if torch.version.cuda and backend.runtime.present else _CPU_TORCH


def _runtime(job: Job, tensors: dict[str, int]) -> int:
    """Return the bytes of code, libraries and the allocator's waste."""
    backend = job.backend
    total = sum(tensors.values())
    if backend.runtime.kind == "tpu":  # whose compiler lays all tensors out beforehand
        return _TPU_PROGRAMS
    if backend.runtime.kind != "cpu":
        return _GPU_CONTEXT + int(_GPU_ROUNDING * total + _GPU_HOLES * passing(tensors))

    threads = min(_MOST_THREADS, backend.runtime.host.cores // backend.workers)
    runtime = process_size(backend) + threads * _THREAD_BUFFERS
    if job.architecture:
        config = job.architecture.config
        if config.kind != "gpt2":
            runtime += _TRANSFORMERS
        if job.settings.precision != "fp32" and job.settings.trains_embeddings:
            # Within one operator, which no trace sees, the CPU widens the embedding's gradient before it adds it.
            runtime += config.vocab_size * config.n_embd * _FLOAT_BYTES
    if backend.compiles:
        return runtime + _XLA + int(_XLA_COPIES * total)
    if job.memory.keep_freed is False and tunable_allocator():
        return runtime
    return runtime + _LEAST_HEAP_HOLES + int(_HEAP_HOLES * passing(tensors))

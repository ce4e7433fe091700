"""What a training step will take, from sizes alone. docs/memory.md compares it with measurements."""

from dataclasses import dataclass

import torch

from ..display import MiB
from ..model.config import Config
from ..runtime.backends import Backend
from ..runtime.host import tunable_allocator
from ..settings import Resolved
from ..training import shortlist
from ..training.text_job import text_sizes
from .blocks import traced_block

_FLOAT = 4
_CPU_TORCH, _CUDA_TORCH, _XLA = 350 * MiB, 660 * MiB, 500 * MiB  # resident in a worker before its first tensor
_TRANSFORMERS = 100 * MiB  # more, once that is imported
_CUDA_ON_HOST = 1500 * MiB  # more, once a GPU or TPU is in use
_DEVICE_CONTEXT, _TPU_PROGRAMS = 500 * MiB, 100 * MiB


@dataclass(frozen=True)
class Workload:
    """Everything that memory depends on."""

    config: Config
    settings: Resolved
    backend: Backend
    width: int
    """The tokens in the longest row."""
    naive: frozenset[str] = frozenset()
    keep_freed: bool = False
    """Whether the CPU's allocator keeps what is freed, which is faster but leaves holes."""


def scored_tokens(work: Workload) -> int:
    """How much of the vocabulary a training step scores."""
    return min(work.config.vocab_size, shortlist.SIZE) if work.settings.shortlist else work.config.vocab_size


def forecast(work: Workload, rows: int, chunk: int, recompute: int) -> dict[str, int]:
    """The bytes of each part at the step's worst moment, for micro-batches of so many rows."""
    config, settings, naive = work.config, work.settings, work.naive
    own = text_sizes(config, settings)
    tokens, half = rows * work.width, settings.precision != "fp32"
    item = 2 if half else _FLOAT
    stream = tokens * config.n_embd * _FLOAT  # one tensor between blocks
    embedding = config.vocab_size * config.n_embd * _FLOAT
    full = settings.trains_embeddings

    # What the forward pass leaves for the backward pass: a recomputed block leaves only its input.
    block, scratch = _block(work, rows, item)
    always = 2 * stream + _mask(work, rows) * item + (stream if settings.dropout else 0)
    always += ("cache" in naive) * config.n_layer * 2 * tokens * config.n_embd * item
    kept = always + recompute * stream + (config.n_layer - recompute) * block
    in_backward = max(kept, always + (recompute - 1) * stream + block if recompute else 0) + scratch

    if "logits" in naive:  # the logits, their log-softmax, and the gradient of each
        held = tokens * config.vocab_size * item
        loss = held + max(3 * tokens * config.vocab_size * _FLOAT, held + full * embedding) + half * embedding // 2
        held += full * embedding
    else:
        chunk, held = min(chunk, tokens) * config.vocab_size, 0
        in_place = work.backend.uses_host_allocator
        loss = chunk * (_FLOAT if in_place else 2 * _FLOAT) + stream
        if half:  # a chunk in both types, or beside the embedding's gradient; and the embedding's own copy
            loss = max(loss, chunk * 6, chunk * 2 + full * embedding // 2, embedding // 2) + embedding // 2
    validating = loss
    if (drawn := scored_tokens(work)) < config.vocab_size:  # the scores, and three more on the way back
        loss = tokens * drawn * (4 * _FLOAT + 1) + drawn * config.n_embd * item + 2 * stream

    gradients, update = own.trained, own.trained * work.backend.gradient_copies
    if settings.step_in_backward:
        gradients = full * embedding
    kept, loss, in_backward = (int(each * work.backend.activation_share) for each in (kept, loss, in_backward))
    moments = [
        {"optimizer": own.optimizer, "activations": kept, "loss": loss},
        {"optimizer": own.optimizer, "activations": in_backward, "loss": held},
        {"optimizer": own.optimizer + update, "activations": 0, "loss": 0},
    ]
    if "logits" in naive and full:  # the tied embedding gets a gradient from each of its uses, and then their sum
        moments[1] |= {"gradients": gradients + embedding, "loss": held - embedding}
        cache = ("cache" in naive) * config.n_layer * 2 * tokens * config.n_embd * item
        moments.append(moments[1] | {"gradients": gradients + 3 * embedding, "activations": cache})
    moments = [{"gradients": gradients, **each} for each in moments]
    parts = {"weights": own.weights, **max(moments, key=lambda each: sum(each.values()))}
    passing = parts["activations"] + parts["loss"]
    # Validation scores the whole vocabulary, so it can take more than a step with a shortlist does.
    beyond = max(0, validating + stream - passing) if drawn < config.vocab_size else 0
    return {**parts, "runtime": runtime_size(work, sum(parts.values()), passing) + beyond}


def _block(work: Workload, rows: int, item: int) -> tuple[int, int]:
    """The bytes that one block keeps, and the most that its backward pass needs on top of them."""
    config, settings, kind = work.config, work.settings, work.backend.runtime.kind
    fused = "attention" not in work.naive and work.backend.fuses_attention(bool(settings.dropout))
    if config.kind != "gpt2":
        return traced_block(config, rows, work.width, settings.precision, settings.lora, settings.dropout, fused)
    tokens = rows * work.width
    narrow, wide = tokens * config.n_embd, tokens * config.inner
    # The inputs of both norms; their outputs, queries, keys, values and the attention's output; both sides of GELU.
    kept = 2 * narrow * _FLOAT + (6 * narrow + 2 * wide) * item + 4 * tokens * settings.lora * item
    if item != _FLOAT:
        kept += sum(inputs * outputs for inputs, outputs in config.projections) * item
    scratch = (narrow * _FLOAT + wide * item) + (
        wide * item if settings.lora else config.n_embd * config.inner * _FLOAT
    )
    if settings.dropout:
        kept += 2 * narrow * (1 if kind == "cuda" else item)
    if not fused:  # the matrix is written out, in fp32
        matrix = tokens * work.width * config.n_head * _FLOAT
        kept += matrix * (3 if settings.dropout else 1) + 3 * narrow * (_FLOAT - item)
        kept += 2 * narrow * _FLOAT if rows == 1 and item == _FLOAT else 0  # the values stay a view of all three
        scratch = max(scratch, 2 * matrix - 2 * wide * item)
    return kept, scratch


def _mask(work: Workload, rows: int) -> int:
    return rows * work.width**2 if work.config.head == "double" else 0


def runtime_size(work: Workload, tensors: int, passing: int) -> int:
    """Code, libraries and the allocator's waste. `passing` is the bytes that come and go within a step."""
    if work.backend.runtime.kind == "tpu":  # whose compiler lays all tensors out beforehand
        return _TPU_PROGRAMS
    if work.backend.runtime.kind != "cpu":
        return _DEVICE_CONTEXT + tensors // 50 + passing // 5
    base = process_size(work.backend) + 24 * MiB * min(8, work.backend.runtime.host.cores // work.backend.workers)
    if (
        work.settings.precision != "fp32" and work.settings.trains_embeddings
    ):  # the CPU widens a gradient before it adds it
        base += work.config.vocab_size * work.config.n_embd * _FLOAT
    if work.config.kind != "gpt2":
        base += _TRANSFORMERS
    if work.backend.compiles:
        return base + _XLA + tensors // 2
    if work.keep_freed or not tunable_allocator():
        return base + 40 * MiB + passing // 6
    return base


def process_size(backend: Backend) -> int:
    """A worker's resident memory before it has any tensor."""
    if backend.runtime.kind != "cpu":
        return _CUDA_TORCH + _CUDA_ON_HOST
    return _CUDA_TORCH if torch.version.cuda and backend.runtime.present else _CPU_TORCH

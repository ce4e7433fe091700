"""Tracing a language model's step once, for every size of batch, chunk and depth.

The real step runs on fake tensors, on the model cut to a few blocks: one of each kind, in each way of keeping its
activations. A replay repeats each as often as it should. The batch's sizes are large primes, so dividing a tensor's
bytes by them tells how it grows with the batch.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ...batching.batches import TextBatch
from ...model.base import CausalModel
from ...model.config import Config
from ...model.foreign.blocks import keep_only
from ...model.hf import Adapted
from ...model.meta import meta_model
from ...runs.module_state import trainable
from ...runtime.tpu_free import TpuFree
from ...runtime.worker import Worker
from ...settings import Settings
from ...training.defaults import resolve
from ...training.job import Adaptation, Architecture, Job, ready_to_train
from ...training.objectives import MakeObjective
from ...training.recomputing import PLAIN, RECOMPUTED, SELECTIVE, in_mode, modes_of
from ...training.step import Stepper
from ..measure.allocations import Allocation, block_of
from .fakes import fake_copy
from .naive import attention_kernel, with_naive_options
from .random_job import RandomRows
from .recording import PASS, UPDATE, AsOnAccelerator, FakeWorker, StepRecorder, on_fake_tensors
from .trace import Amount, MemoryEvent, Trace, Values

_PRIMES = {"rows": 10_007, "tokens": 10_009, "scored": 10_037}
"""The traced batch: its rows, the tokens in each, and the positions in all that the loss scores."""
_MOST_KEPT = 256  # traces


class _Structure(NamedTuple):
    """All that decides which operators a step runs. Jobs that differ only in their sizes share it."""

    config: Config
    settings: Settings
    objective: MakeObjective
    naive_options: frozenset[str]
    device: str
    """"cpu" if the job runs the CPU's own operators, "cuda", or "other"."""
    modes: tuple[str, ...]
    tokens: int
    """The tokens in a row: a prime, unless the operators depend on that number."""


class TextTrace(NamedTuple):
    trace: Trace
    block_shares: dict[int, float]
    """For each kind of block, one block's share of the weights that the traced model trains."""


def trace_text(job: Job, sizes: Architecture) -> tuple[Trace, Values] | None:
    """Return the trace of the job's step and the values that the job gives its symbols, or None if there is none."""
    if sizes.config.has_experts:  # whose work depends on the tokens
        return None
    settings = job.settings
    kinds = sizes.config.block_kinds
    modes = modes_of(settings, len(kinds))
    structure = _structure_of(job, sizes, SELECTIVE in modes)
    traced = _cached_trace(structure)
    if traced is None:
        return None
    scored = settings.micro_batch * sizes.width
    copies = len(structure.modes)
    untraced = sum((kinds.count(kind) - copies) * share for kind, share in traced.block_shares.items())
    values = {
        "rows": settings.micro_batch,
        "tokens": sizes.width,
        "scored": scored,
        "chunk": min(settings.loss_chunk, scored),
        "chunks": math.ceil(scored / settings.loss_chunk),
        "micro-batches": job.backend.share(settings.batch_size) / settings.micro_batch,
        "depth": len(kinds) / (copies * len(set(kinds))),  # this and the next are multiples of the traced model's
        "trained": 1 + untraced,
        PASS: 1,
        UPDATE: 1,
    }
    counts = Counter(map(_section, kinds, modes))
    sections = (_section(kind, mode) for kind in set(kinds) for mode in structure.modes)
    return traced.trace, values | {section: counts[section] for section in sections}


def _section(kind: int, mode: str) -> str:
    return f"{mode} block like number {kind}"


def _structure_of(job: Job, sizes: Architecture, has_selective: bool) -> _Structure:
    """Find what to trace for a job."""
    settings = job.settings
    naive_options = job.naive_options
    if not job.backend.fuses_attention(bool(settings.dropout)):
        naive_options |= {"attention"}
    device = "cuda" if job.backend.runtime.kind == "cuda" else "other"
    if job.backend.uses_host_allocator:
        device = "cpu"
    # Written-out attention copies the values of several rows, but keeps those of one row as a view of a larger tensor.
    one_row = settings.micro_batch == 1 and "attention" in naive_options and device == "cpu"
    traced_settings = Settings(
        precision=settings.precision,
        optimizer=settings.optimizer,
        step_in_backward=settings.step_in_backward,
        lora=settings.lora or None,
        freeze=settings.freeze or None,
        shortlist=settings.shortlist,
        candidates=settings.candidates,
        dropout=settings.dropout,
        batch_size=1 if one_row else _PRIMES["rows"],
        loss_chunk=_PRIMES["scored"],
    )
    config = replace(sizes.held, untrained=False, single_turn=False)
    if len(set(config.block_kinds)) == 1:
        config = replace(config, n_layer=1)
    if settings.precision == "fp16" and config.dtype == "bfloat16":  # as `hold_in_fp16` leaves it
        config = replace(config, dtype="float16")
    modes = (RECOMPUTED, SELECTIVE, PLAIN) if has_selective else (RECOMPUTED, PLAIN)
    tokens = _PRIMES["tokens"] if config.suits_any_length else sizes.width
    return _Structure(config, traced_settings, job.objective, naive_options, device, modes, tokens)


def _record(structure: _Structure) -> TextTrace | None:
    config = structure.config
    settings = resolve(structure.settings, examples=1)
    examples = _PartlyScored(config, structure.tokens, settings.candidates)
    kinds = sorted(set(config.block_kinds))
    meta = meta_model(config)
    meta.config = replace(config, n_positions=max(config.n_positions, structure.tokens))  # or it would refuse the rows
    if isinstance(meta, Adapted):
        keep_only(meta.layers, kinds)
    if structure.device == "cuda":
        meta.fuse_norms()
    as_on_device: Any = nullcontext()
    if structure.device != "cpu":
        as_on_device = AsOnAccelerator(structure.device == "cuda", "attention" not in structure.naive_options)
    with on_fake_tensors(), attention_kernel(structure.naive_options):
        worker = FakeWorker(as_on_device)
        objective: Any = ready_to_train(worker, fake_copy(meta), Adaptation(settings), structure.objective)
        with _disable_current_modes():  # a shortlist counts real tokens before its first step
            objective.begin_step(examples, 0)
        module = objective.module
        blocks = _in_every_mode(module, kinds, structure.modes)
        stepper = Stepper(worker, with_naive_options(objective, structure.naive_options), settings)
        recorder = StepRecorder(stepper, answers_no=True)
        for kind in kinds:
            objective.blocks[kind] = partial(_each_in_turn, recorder, worker, kind, blocks[kind])
        try:
            with as_on_device:
                recorder.record(examples, settings.batch_size)
        except RuntimeError:  # the step asks for values, or for sizes that depend on them
            return None
    chunk = _chunk_operators(recorder, config)
    trace = Trace(list(_events(recorder, chunk, _sections_by_name(module, blocks))), _work(recorder, chunk))
    return TextTrace(trace, {kind: _trained_bytes(module.blocks[kind]) / _trained_bytes(module) for kind in kinds})


_cached_trace = lru_cache(_MOST_KEPT)(TpuFree(_record))


class _PartlyScored(RandomRows):
    """Rows of which only some positions have a target, so that the loss's tensors have a size of their own."""

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        return super().batch(rows, among, fixed)._replace(labelled=torch.arange(_PRIMES["scored"]))


_Blocks = dict[int, dict[str, nn.Module]]
"""The traced blocks, by their kind and their mode."""


def _in_every_mode(module: CausalModel, kinds: list[int], modes: tuple[str, ...]) -> _Blocks:
    """Give the model a copy of each kind of block for each further mode."""
    blocks = {kind: {modes[0]: module.blocks[kind]} for kind in kinds}
    copies = nn.ModuleList()
    for kind, mode in product(kinds, modes[1:]):
        blocks[kind][mode] = fake_copy(module.blocks[kind])
        copies.append(blocks[kind][mode])
    module.add_module("copies", copies)
    return blocks


def _sections_by_name(module: CausalModel, blocks: _Blocks) -> dict[str, str]:
    names = {weight: name for name, weight in module.named_parameters()}
    in_modes = ((kind, mode, block) for kind in blocks for mode, block in blocks[kind].items())
    return {block_of(names[next(block.parameters())]): _section(kind, mode) for kind, mode, block in in_modes}


def _each_in_turn(
    recorder: StepRecorder, worker: Worker, kind: int, blocks: dict[str, nn.Module], x: Tensor, *inputs: object
) -> Tensor:
    """Run one kind of block in each mode, and tell the recorder when each forward and backward pass runs."""
    if kind == 0:
        x.requires_grad_()  # the first block stands for later ones too, which pass a gradient on
        x.register_hook(lambda _: setattr(recorder, "section", PASS))
    for mode, block in blocks.items():
        section = recorder.section = _section(kind, mode)
        x = in_mode(worker, block, mode)(x, *inputs)
        x.register_hook(lambda _, section=section: setattr(recorder, "section", section))
    recorder.section = PASS
    return x


def _in_symbols(number: int) -> Amount:
    """Divide the primes out of a number. 48 x 10,007 x 10,009 x 10,009 becomes (48, ("rows", "tokens", "tokens"))."""
    symbols: list[str] = []
    for symbol, prime in _PRIMES.items():
        while number and number % prime == 0:
            number //= prime
            symbols.append(symbol)
    return Amount(number, tuple(symbols))


def _chunk_operators(recorder: StepRecorder, config: Config) -> range:
    """Find the operators of the loss's one chunk, which are those that run while its logits exist."""

    def is_logits(allocation: Allocation) -> bool:
        if len(allocation.shape) != 2:
            return False
        positions, width = allocation.shape
        return positions == _PRIMES["scored"] and width >= config.vocab_size and width != config.n_embd

    logits = [each for each in recorder.allocations if is_logits(each)]
    if not logits:  # a shortlist and the naive recipe have no chunks
        return range(0)
    first = recorder.operator_at(min(each.born for each in logits))
    last = recorder.operator_at(max(each.died for each in logits))
    return range(first, last + 1)


def _events(recorder: StepRecorder, chunk: range, sections: dict[str, str]) -> Iterator[MemoryEvent]:
    for allocation in recorder.allocations:
        size = _in_symbols(allocation.bytes)
        if recorder.operator_at(allocation.born) in chunk and recorder.operator_at(allocation.died) in chunk:
            size = Amount(size.factor, tuple("chunk" if each == "scored" else each for each in size.symbols))
        # A block's weights, with their gradients and state, are repeated with the block.
        yield from recorder.events_of(allocation, size, sections.get(block_of(allocation.owner), PASS))


def _work(recorder: StepRecorder, chunk: range) -> Iterator[tuple[str, Amount]]:
    for index, operator in enumerate(recorder.operators):
        for kind, number in operator.work:
            factor, symbols = _in_symbols(number)
            if operator.section == UPDATE:
                symbols += ("depth" if kind == "operators" else "trained",)
            else:
                symbols += (operator.section, "micro-batches")
            if index in chunk and "scored" not in symbols:  # such as reading the output layer, which each chunk does
                symbols += ("chunks",)
            yield kind, Amount(factor, symbols)


def _trained_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in trainable(module).values())

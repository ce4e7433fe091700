"""Tracing a language model's step once, for every size of batch, chunk and depth.

The real step runs on fake tensors, on the model cut to two blocks: one that is recomputed and one that is not. A replay
repeats each as often as it should. The batch's sizes are large primes, so dividing a tensor's bytes by them tells how
it grows with the batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ...batching.batches import TextBatch
from ...errors import Error
from ...model.base import CausalModel
from ...model.config import Config
from ...model.meta import meta_model
from ...model.state import trainable
from ...runtime.tpu_free import TpuFree
from ...settings import Settings
from ...training.defaults import resolve
from ...training.job import Adaptation, Architecture, Job, ready_to_train
from ...training.objectives import MakeObjective
from ...training.step import Stepper
from ..measure.allocations import Allocation, block_of
from .fakes import fake_copy
from .naive import attention_kernel, with_naive_options
from .random_job import RandomRows
from .recording import PASS, PLAIN_BLOCK, RECOMPUTED_BLOCK, UPDATE, FakeWorker, StepRecorder, on_fake_tensors
from .trace import Amount, MemoryEvent, Trace, Values

_PRIMES = {"rows": 10_007, "tokens": 10_009, "scored": 10_037}
"""The traced batch: its rows, the tokens in each, and the positions in all that the loss scores."""
_BLOCKS = (RECOMPUTED_BLOCK, PLAIN_BLOCK)
_MOST_KEPT = 256  # traces


class _Structure(NamedTuple):
    """All that decides which operators a step runs. Jobs that differ only in their sizes share it."""

    config: Config
    settings: Settings
    objective: MakeObjective
    naive_options: frozenset[str]
    on_cpu: bool
    """Whether the job runs the CPU's own operators."""


class TextTrace(NamedTuple):
    trace: Trace
    block_share: float
    """One block's share of the weights that the traced model trains."""


def trace_text(job: Job, sizes: Architecture) -> tuple[Trace, Values]:
    """Return the trace of the job's step, and the values that the job gives its symbols."""
    traced = _cached_trace(_structure_of(job, sizes))
    settings = job.settings
    layers = sizes.config.n_layer
    scored = settings.micro_batch * sizes.width
    values = {
        "rows": settings.micro_batch,
        "tokens": sizes.width,
        "scored": scored,
        "chunk": min(settings.loss_chunk, scored),
        "chunks": math.ceil(scored / settings.loss_chunk),
        "micro-batches": job.backend.share(settings.batch_size) / settings.micro_batch,
        "depth": layers / len(_BLOCKS),  # this and the next are multiples of the traced model's
        "trained": 1 + (layers - len(_BLOCKS)) * traced.block_share,
        PASS: 1,
        RECOMPUTED_BLOCK: settings.recompute,
        PLAIN_BLOCK: layers - settings.recompute,
        UPDATE: 1,
    }
    return traced.trace, values


def _structure_of(job: Job, sizes: Architecture) -> _Structure:
    """Find what to trace for a job."""
    settings = job.settings
    naive_options = job.naive_options
    if not job.backend.fuses_attention(bool(settings.dropout)):
        naive_options |= {"attention"}
    on_cpu = job.backend.uses_host_allocator
    # Written-out attention copies the values of several rows, but keeps those of one row as a view of a larger tensor.
    one_row = settings.micro_batch == 1 and "attention" in naive_options and on_cpu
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
        recompute=1,
    )
    config = replace(sizes.held, n_layer=len(_BLOCKS), untrained=False, single_turn=False)
    return _Structure(config, traced_settings, job.objective, naive_options, on_cpu)


def _record(structure: _Structure) -> TextTrace:
    config = structure.config
    settings = resolve(structure.settings, examples=1)
    examples = _PartlyScored(config, _PRIMES["tokens"], settings.candidates)
    meta = meta_model(config)
    meta.config = replace(config, n_positions=_PRIMES["tokens"])  # or it would refuse rows that long
    as_on_device = nullcontext() if structure.on_cpu else _AsOnAccelerator("attention" not in structure.naive_options)
    with on_fake_tensors(), attention_kernel(structure.naive_options), as_on_device:
        worker = FakeWorker(as_on_device)
        objective: Any = ready_to_train(worker, fake_copy(meta), Adaptation(settings), structure.objective)
        with _disable_current_modes():  # a shortlist counts real tokens before its first step
            objective.begin_step(examples, 0)
        recorder = StepRecorder(Stepper(worker, with_naive_options(objective, structure.naive_options), settings))
        objective.blocks = [_announced(recorder, block, index) for index, block in enumerate(objective.blocks)]
        try:
            recorder.record(examples, settings.batch_size)
        except RuntimeError as error:
            raise Error(
                f"A {config.kind!r} model's step cannot be traced for rows of any length ({error!s:.160}), so it "
                "cannot be planned. Choose another model, or train this one with gpt2nb.train."
            ) from error
    chunk = _chunk_operators(recorder, config)
    trace = Trace(list(_events(recorder, chunk)), _work(recorder, chunk))
    return TextTrace(trace, _block_share(objective.module))


_cached_trace = lru_cache(_MOST_KEPT)(TpuFree(_record))


class _PartlyScored(RandomRows):
    """Rows of which only some positions have a target, so that the loss's tensors have a size of their own."""

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> TextBatch:
        return super().batch(rows, among, fixed)._replace(labelled=torch.arange(_PRIMES["scored"]))


class _AsOnAccelerator(TorchFunctionMode):
    """Makes the CPU's operators keep the tensors that those of another device would."""

    def __init__(self, fuses_attention: bool) -> None:
        super().__init__()
        self._fuses_attention = fuses_attention

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.log_softmax:  # which only the CPU can do in place
            kwargs.pop("out", None)
        if func is F.scaled_dot_product_attention and self._fuses_attention:
            args = args[:4]  # without dropout, for which the CPU would write the attention matrix out
        return func(*args, **kwargs)


def _announced(recorder: StepRecorder, block: Callable[..., Tensor], index: int) -> Callable[..., Tensor]:
    """Wrap a block so that the recorder knows when its forward and its backward pass run."""
    section = _BLOCKS[index]

    def call(x: Tensor, *inputs: object) -> Tensor:
        if index == 0:
            x.requires_grad_()  # the first block stands for later ones too, which pass a gradient on
            x.register_hook(lambda _: setattr(recorder, "section", PASS))
        recorder.section = section
        y = block(x, *inputs)
        recorder.section = PASS
        y.register_hook(lambda _: setattr(recorder, "section", section))
        return y

    return call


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


def _events(recorder: StepRecorder, chunk: range) -> Iterator[MemoryEvent]:
    for allocation in recorder.allocations:
        size = _in_symbols(allocation.bytes)
        if recorder.operator_at(allocation.born) in chunk and recorder.operator_at(allocation.died) in chunk:
            size = Amount(size.factor, tuple("chunk" if each == "scored" else each for each in size.symbols))
        # A block's weights, with their gradients and state, are repeated with the block.
        number = block_of(allocation.owner).rpartition(".")[2]
        yield from recorder.events_of(allocation, size, _BLOCKS[int(number)] if number.isdigit() else PASS)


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


def _block_share(module: CausalModel) -> float:
    in_one_block = sum(weight.nbytes for weight in trainable(module.blocks[0]).values())
    return in_one_block / sum(weight.nbytes for weight in trainable(module).values())

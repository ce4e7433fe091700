"""The work in a training step, counted in a few kinds: by a formula for GPT-2, and operator by operator otherwise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..display import MiB
from ..training.text_job import text_sizes
from .forecast import Workload, scored_tokens

_FLOAT = 4
_CURVED = ("gelu", "softmax", "tanh", "sigmoid", "silu", "exp", "erf", "elu", "log", "pool2d")
_DRAWN = ("bernoulli", "dropout", "normal", "uniform", "rand")


class Cost(NamedTuple):
    products: float = 0
    """Floating-point operations in matrix products and convolutions."""
    moved: float = 0
    """Bytes read or written."""
    fresh: float = 0
    """Bytes that come from the system anew, and so cost page faults."""
    curved: float = 0
    """Numbers that go through a function such as exp."""
    drawn: float = 0
    """Random numbers."""
    operators: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other)))

    def times(self, factor: float) -> "Cost":
        return Cost(*(factor * each for each in self))


def text_step_cost(work: Workload) -> Cost:
    """One worker's share of a step of `finetune`."""
    config, settings = work.config, work.settings
    share = work.backend.share(settings.batch_size)
    forward, backward = _block_costs(work)
    passes = forward.times(config.n_layer + settings.recompute).plus(backward.times(config.n_layer))
    cost = passes.plus(_loss_cost(work)).times(share / settings.micro_batch)

    own = text_sizes(config, settings)
    # The gradient's norm and its clearing, and then AdamW's one pass over four tensors or Adafactor's many over two.
    sweeps, operators = (9, 0) if settings.optimizer == "adamw" else (30, 30)
    fresh = own.trained if settings.step_in_backward else 0
    cost = cost.plus(Cost(moved=sweeps * own.trained, fresh=fresh, operators=operators * len(config.shapes)))
    return cost._replace(fresh=0) if work.keep_freed or work.backend.inline else cost


def _block_costs(work: Workload) -> tuple[Cost, Cost]:
    """Of one block's forward and backward pass, on a micro-batch."""
    config, settings = work.config, work.settings
    tokens, item = settings.micro_batch * work.width, _FLOAT if settings.precision == "fp32" else 2
    narrow, wide, scores = tokens * config.n_embd, tokens * config.inner, tokens * work.width * config.n_head
    weights = sum(inputs * outputs for inputs, outputs in config.projections)
    projections, attention = 2 * tokens * weights, 4 * narrow * work.width
    made = (10 * narrow + 2 * wide + (2 * (5 * narrow + wide) if settings.lora else 0)) * item
    if "attention" in work.naive or not work.backend.fuses_attention(bool(settings.dropout)):
        made += (5 if settings.dropout else 2) * scores * _FLOAT
    drawn = scores + 2 * narrow if settings.dropout else 0
    read = _sweeps_a_product(work) * weights * _FLOAT
    gradients = 0 if settings.lora else weights * _FLOAT
    forward = Cost(projections + attention, 2.5 * made + read, made, wide + scores, drawn, 20)
    products = (1 if settings.lora else 2) * projections + 2.5 * attention
    backward = Cost(products, 3 * made + read + 4 * gradients, made + gradients, wide + scores, 0, 50)
    return forward, backward


def _sweeps_a_product(work: Workload) -> int:
    """A CPU reads a weight, writes it in its kernel's order, which takes as long as two sweeps, and reads that."""
    return 4 if work.backend.runtime.kind == "cpu" else 1


def _loss_cost(work: Workload) -> Cost:
    config, settings = work.config, work.settings
    tokens, embedding = settings.micro_batch * work.width, scored_tokens(work) * config.n_embd
    logits, products = tokens * scored_tokens(work), 3 if settings.trains_embeddings else 2
    chunks = 1 if "logits" in work.naive else math.ceil(tokens / settings.loss_chunk)
    fresh = (4 * logits + 3 * embedding if "logits" in work.naive else logits) * _FLOAT
    moved = (8 * logits + chunks * products * _sweeps_a_product(work) * embedding) * _FLOAT + fresh
    return Cost(2 * products * tokens * embedding, moved, fresh, logits, 0, 20 * chunks)


class CostCounter(TorchDispatchMode):
    """Adds up the operators that run, those of the update apart from the rest."""

    def __init__(self, updating: Callable[[], bool], returns_freed: bool) -> None:
        super().__init__()
        self._least_fresh = MiB // 4 if returns_freed else 32 * MiB  # the C library reuses what is smaller
        self.passes, self.update, self._updating = Cost(), Cost(), updating

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.prim.device.default or func.is_view or "view" in func.__name__:
            return result
        cost = _operator_cost(func, args, kwargs or {}, result)
        if cost.fresh < self._least_fresh:
            cost = cost._replace(fresh=0)
        if self._updating():
            self.update = self.update.plus(cost)
        else:
            self.passes = self.passes.plus(cost)
        return result


def _operator_cost(func: Any, args: Any, kwargs: Any, result: Any) -> Cost:
    name, in_place = func.__name__, func._schema.is_mutable
    inputs, outputs = ([t for t in tree_leaves(each) if isinstance(t, Tensor)] for each in ((args, kwargs), result))
    read, written = (sum(each.numel() * each.itemsize for each in tensors) for tensors in (inputs, outputs))
    numbers = max((each.numel() for each in outputs), default=0)
    if name.startswith(("embedding.", "index", "gather")):  # which read only the rows that they give
        read = written
    return Cost(
        products=_products(func, args, kwargs, result),
        moved=read + (written or (read * 3 // 4 if in_place else 0)),
        fresh=0 if in_place else written,
        curved=numbers if any(word in name for word in _CURVED) else 0,
        drawn=numbers if any(word in name for word in _DRAWN) and "backward" not in name else 0,
        operators=1,
    )


def _products(func: Any, args: Any, kwargs: Any, result: Any) -> float:
    """torch's own counts, and those of the CPU's operators that it has none for."""
    from torch.utils.flop_counter import flop_registry

    name, backward = func.__name__, "backward" in func.__name__
    if func.overloadpacket in flop_registry:
        return float(flop_registry[func.overloadpacket](*args, **kwargs, out_val=result))
    if name.startswith("mkldnn_rnn_layer"):
        inputs, input_weights, hidden_weights = args[:3]
        return (4 if backward else 2) * inputs.shape[:2].numel() * (input_weights.numel() + hidden_weights.numel())
    if "attention_for_cpu" in name:
        queries, keys = args[1:3] if backward else args[:2]
        return (10 if backward else 4) * queries.numel() * keys.shape[-2]
    return 0

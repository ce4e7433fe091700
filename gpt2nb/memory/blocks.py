"""The memory of one block of a model that has no formula, from a trace of it on fake tensors."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from ..model.base import CausalModel
from ..model.config import Config
from ..model.folder import outline_of
from ..model.lora import add_lora
from ..runtime.tpu_free import TpuFree
from ..runtime.worker import Worker, own_random_state
from .fakes import fake_copy
from .measured import Profile
from .naive import attention_kernel
from .tracking import Tracker


def _measure_block(
    config: Config, rows: int, width: int, precision: str, lora: int, dropout: float, fused: bool
) -> tuple[int, int]:
    """Return the bytes that one block keeps, and the most that its backward pass needs on top of them."""
    with ExitStack() as stack:
        for context in (own_random_state(), _disable_current_modes(), torch.enable_grad()):
            stack.enter_context(context)
        outline = outline_of(replace(config, n_layer=1, new_tokens=()))
        if lora:
            add_lora(outline, lora, seed=0)
        outline.train().set_dropout(0.0 if fused else dropout)  # with which the CPU would not fuse
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(attention_kernel(frozenset() if fused else frozenset(["attention"])))
        module = fake_copy(outline)
        forward, both = (_trace(module, rows, width, precision, backward) for backward in (False, True))
    kept = sum(each.bytes for each in forward.alive_at(math.nextafter(math.inf, 0)) if each.part != "weights")
    return kept, both.peak - both.parts["weights"] - kept


traced_block = cache(TpuFree(_measure_block))


def _trace(module: CausalModel, rows: int, width: int, precision: str, backward: bool) -> Profile:
    """Trace one pass through the first block. What was there before it ran counts as weights."""
    profile, tracker = Profile("One block"), Tracker(one_step=True, fakes=True)
    block: Callable[..., Tensor] = module.blocks[0]
    tracker.learn(module)

    def watched(x: Tensor, *inputs: Tensor | None) -> Tensor:
        x = x.detach().requires_grad_()
        tracker.label({str(index): each for index, each in enumerate((x, *inputs))}, "weights")
        with tracker.watching():
            y = block(x, *inputs)
            if backward:  # in training, each weight's gradient is added to the sum and freed at once
                torch.autograd.grad(y, x, torch.empty_like(y))
        tracker.report(profile)
        return y

    with Worker(0, 1, torch.device("cpu")).autocast(precision):
        module.hidden_states(torch.zeros(rows, width, dtype=torch.long), blocks=[watched])
    return profile

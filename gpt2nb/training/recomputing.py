"""Which blocks keep their activations for the backward pass, and which compute them again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..model.base import CausalModel
from ..model.products import keeping_products
from ..runtime.worker import Worker
from ..settings import Resolved

RECOMPUTED = "recomputed"
"""The block keeps only its input."""
SELECTIVE = "selective"
"""It also keeps the results of its frozen products, and so repeats only norms, activations and attention."""
PLAIN = "plain"


def modes_of(settings: Resolved, blocks: int) -> list[str]:
    """Return each block's mode. The first keep least, as the last ones' activations are gone by then."""
    # Only frozen products can be kept, and not within a compiled block.
    selective = SELECTIVE if settings.lora and not settings.compile else RECOMPUTED
    modes = [RECOMPUTED] * settings.recompute + [selective] * settings.selective + [PLAIN] * blocks
    return modes[:blocks]


def in_mode(worker: Worker, block: Any, mode: str) -> Callable[..., Tensor]:
    if mode == PLAIN:
        return block
    return worker.recomputed(block, keeping_products if mode == SELECTIVE else None)


def blocks_for_training(worker: Worker, module: CausalModel, settings: Resolved) -> list[Callable[..., Tensor]]:
    blocks = module.fusable_blocks if settings.compile and not worker.compiles else module.blocks
    return [in_mode(worker, block, mode) for block, mode in zip(blocks, modes_of(settings, len(blocks)))]

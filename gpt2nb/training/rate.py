"""The default learning rate of a pretrained model. It follows the model's weights, and a long run lowers it."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..model.base import CausalModel
from ..model.config import Config
from ..model.gpt2 import INITIAL_STD
from ..model.meta import shapes_of
from ..model.weight_files import sampled_matrices
from ..settings import Resolved

_PER_UNIT = {"adamw-0.5": 0.028, "adamw": 0.024, "deflated": 0.044, "adafactor": 0.028}
_LORA_PER_UNIT = 0.65
"""Rates as multiples of the weights' size over the square root of the width, as measured in docs/training.md."""
_USUAL_RANK = 16
_LEAST_SIZE_FOR_LORA = 0.027  # an adapter starts at a size of its own, and must move however small the weights are

_LARGE_MODEL = 3.5e9  # weights
_LARGE_MODELS_LORA_RATES = (3e-4, 1.2e-3)

_SHORT_RUN = 150  # steps at the full rate
_FEW_PAGES = 8192  # tokens of prose
_MOST_PASSES = 4  # at the full rate


class RateRule(NamedTuple):
    """Gives the peak learning rate for a run of any length. Stored runs resume by it, so it is part of their format."""

    full: float
    """The rate of a short run that reads its data once."""
    epoch: int
    """The steps that read the data once."""
    prose_tokens: int = 0
    """How many tokens there are, if the data is running text."""
    limits: tuple[float, float] = (0, math.inf)

    def peak(self, steps: float) -> float:
        """Lower the rate for a long run, and for data that would be learned by heart."""
        steps = max(steps, 1)
        passes = max(steps / self.epoch, 1)
        brevity = math.sqrt(min(1, self.prose_tokens / _FEW_PAGES)) if self.prose_tokens else 1
        shares = [
            max(math.sqrt(_SHORT_RUN / steps), 0.5),
            brevity / math.sqrt(passes) if self.prose_tokens else 1,  # it has no new form to learn, unlike dialogues
            brevity * _MOST_PASSES / passes,  # more passes take smaller steps, and go no farther in all
        ]
        least, most = self.limits
        return float(f"{min(max(self.full * min(shares), least), most):.2g}")


def full_rate(model: Path | CausalModel, config: Config, settings: Resolved) -> float:
    """Return the rate that suits a model. Adam moves each weight by about the rate, so it follows their size."""
    sizes = [float(rows.square().mean().sqrt()) for rows in sampled_matrices(model)]
    sizes = [size for size in sizes if 0 < size < math.inf] or [INITIAL_STD]
    weight_size = float(np.quantile(sizes, 0.25))  # a rate that is too high harms the smaller matrices first
    if not settings.lora:
        return _PER_UNIT[settings.optimizer] * weight_size / math.sqrt(config.n_embd)
    unit = max(weight_size, _LEAST_SIZE_FOR_LORA) / math.sqrt(config.n_embd)
    return _LORA_PER_UNIT * unit * math.sqrt(_USUAL_RANK / settings.lora)  # each rank adds its own step to a matrix


def rate_limits(config: Config, settings: Resolved) -> tuple[float, float]:
    """Return the least and the greatest default rate. For large models, published trials count for more than ours."""
    is_large = shapes_of(config).total >= _LARGE_MODEL
    return _LARGE_MODELS_LORA_RATES if settings.lora and is_large else (0, math.inf)

"""Finding the tokens that pretraining never met, such as a base model's turn tokens."""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..tokenizer import Tokenizer
from .base import CausalModel
from .folder import read_config
from .meta import meta_model
from .weight_files import stored_weights

_ALIKE = 0.1
"""Rows are alike if they are closer than this share of a usual row's distance from the mean. SmolLM2's turn tokens
are 0.03 from their nearest twin in the base model, and 0.17 once it is tuned to chat."""
_ORDINARY_ROWS = 4096  # about so many are sampled to find the mean and the usual distance


@torch.no_grad()
def untrained_tokens(model: Path | CausalModel, tokenizer: Tokenizer, among: Collection[int]) -> range:
    """Return the shortest range of ids that holds those `among` the added tokens whose embeddings are untrained.

    Rows that never occurred all got the same updates. So they are nearly equal to one another, to zero or to the mean.
    """
    found = []
    for weight in _embeddings(model):
        added = [each for each in tokenizer.added_tokens.values() if each < len(weight)]
        unused = [*added, *range(len(tokenizer), len(weight))]
        ordinary = weight[:: max(1, len(weight) // _ORDINARY_ROWS)].float()
        mean = ordinary.mean(0)
        usual = (ordinary - mean).norm(dim=1).median()
        for token in set(among) & set(added):
            others = weight[[each for each in unused if each != token]].float()
            twins = torch.cat([others, torch.stack([mean, torch.zeros_like(mean)])])
            if (twins - weight[token].float()).norm(dim=1).min() < _ALIKE * usual:
                found.append(token)
    return range(min(found), max(found) + 1) if found else range(0)


def _embeddings(model: Path | CausalModel) -> Iterator[Tensor]:
    """Yield the token embedding and any separate output layer. Of a folder, nothing else is read."""
    if isinstance(model, CausalModel):
        yield from (each.weight.cpu() for each in model.embeddings)
        return
    meta = meta_model(read_config(model))
    stored = stored_weights(model, meta)
    for name, module in meta.named_modules():
        weight = stored.get(f"{name}.weight")
        if weight and module in meta.embeddings:
            yield weight.mapped()

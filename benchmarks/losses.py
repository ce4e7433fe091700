"""The exact loss of our model, or of transformers', on rows from all through a text."""

from statistics import fmean

import torch
import torch.nn.functional as F


def spread_rows(ids: list[int], count: int, context: int) -> torch.Tensor:
    """Return evenly spaced rows of `context` tokens, each with one more to predict."""
    starts = torch.linspace(0, len(ids) - context - 1, count).long().tolist()
    return torch.tensor([ids[start : start + context + 1] for start in starts])


@torch.no_grad()
def loss_on(module: torch.nn.Module, rows: torch.Tensor) -> float:
    return fmean(F.cross_entropy(module(ids[None, :-1]).logits[0], ids[1:]).item() for ids in rows)

"""What the loop minimises: a summed loss, and the count that it is to be divided by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Choices, TextBatch
from ..errors import Error
from ..model.gpt2 import GPT2
from ..model.loss import chunked_loss, lookup
from ..runtime.worker import Worker
from ..settings import Settings
from ..tokenizer import IGNORED


@dataclass
class Measure:
    loss: Tensor
    count: Tensor
    extras: Sequence[Tensor] = ()
    """Further sums, which `Objective.report` turns into figures."""


class Objective:
    module: nn.Module
    extras = 0

    def __call__(self, batch: Any, scale: float) -> Measure:
        """`scale` is what the loss will be multiplied by before the backward pass."""
        raise NotImplementedError

    def report(self, count: float, extras: Sequence[float]) -> dict[str, Any]:
        return {}


class NextToken(Objective):
    module: GPT2

    def __init__(self, worker: Worker, module: GPT2, settings: Settings) -> None:
        self.module, self._chunk = module, settings.loss_chunk or 1
        # The first blocks are recomputed, as the last ones' activations are gone by the time theirs are needed.
        recompute = settings.recompute or 0
        self.blocks = [worker.recomputed(b) if i < recompute else b for i, b in enumerate(module.transformer.h)]

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        return self.language(self.hidden(batch), batch, scale)

    def hidden(self, batch: TextBatch, positions: Tensor | None = None, **options: Any) -> Tensor:
        body = self.module.transformer
        blocks = self.blocks if torch.is_grad_enabled() else None
        return body(
            batch.ids, positions, batch.segments, embed=partial(lookup, body.wte.weight), blocks=blocks, **options
        )

    def language(self, hidden: Tensor, batch: TextBatch, scale: float) -> Measure:
        hidden, targets = hidden.flatten(0, 1), batch.targets.flatten()
        if batch.labelled is not None:
            hidden, targets = hidden.index_select(0, batch.labelled), targets[batch.labelled]
        loss = chunked_loss(hidden, self.module.transformer.wte.weight, targets, self._chunk, scale)
        return Measure(loss, (targets != IGNORED).sum().float())


class NextTokenAndChoice(NextToken):
    """The mean loss of a reply's tokens, plus `choice_weight` times the mean loss of picking that reply."""

    extras = 3

    def __init__(self, worker: Worker, module: GPT2, settings: Settings) -> None:
        super().__init__(worker, module, settings)
        self._weight = settings.choice_weight

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        choices, head = batch.choices, self.module.multiple_choice_head
        assert choices is not None and head is not None
        hidden = self.hidden(batch, choices.positions, mask=_branch_mask(choices))
        language = self.language(hidden, batch, scale)
        # The bias cancels among candidates. Left in, Adam would turn its gradient's rounding noise into steps.
        scores = (
            F.linear(hidden, head.summary.weight)[..., 0]
            .float()
            .gather(1, choices.ends.flatten(1))
            .view_as(choices.ends)
        )
        choice = -(F.log_softmax(scores, -1)[..., 0] * choices.present * choices.tokens_per_reply).sum()
        hits = ((scores[..., 0] > scores[..., 1:].amax(-1)) * choices.present).sum()
        extras = language.loss.detach(), hits, choices.present.sum()
        return Measure(language.loss + self._weight * choice, language.count, extras)

    def report(self, count: float, extras: Sequence[float]) -> dict[str, Any]:
        return {"reply_loss": extras[0] / count, "hits_at_1": extras[1] / max(extras[2], 1)}


def _branch_mask(choices: Choices) -> Tensor:
    """(B, 1, T, T): a token sees its own branch so far, and the dialogue up to where that branch left it."""
    place = torch.arange(choices.branches.shape[1], device=choices.branches.device)
    own = (choices.branches[:, :, None] == choices.branches[:, None, :]) & (place <= place[:, None])
    seen = own | (place < choices.forks[:, :, None])
    kind = seen.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    # As numbers, one mask serves all blocks. From booleans, attention would make and keep one in each.
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)[:, None]


class UserLoss(Objective):
    def __init__(self, module: nn.Module, loss: Callable[[Any, Any], Any]) -> None:
        self.module, self._loss = module, loss

    def __call__(self, batch: tuple[Any, int], scale: float) -> Measure:
        data, rows = batch
        result = self._loss(self.module, data)
        loss, count = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise Error(f"loss(module, batch) must return a tensor with one number, or (sum, count), not {got}.")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise Error("The loss does not depend on any trainable weight. Remove .detach() or no_grad() from it.")
        loss = loss.float().reshape(())
        if count is None:
            loss, count = loss * rows, rows
        return Measure(loss, torch.as_tensor(count).to(loss.device, torch.float32).reshape(()))

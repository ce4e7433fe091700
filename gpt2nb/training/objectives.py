"""What the loop minimises: a summed loss, and the count that it is to be divided by."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..batching.batches import Examples, TextBatch
from ..batching.groups import GroupBatch
from ..errors import Error
from ..events import ACCURACY
from ..model.base import CausalModel, LayerCache, as_scores
from ..model.log_probs import log_probs_and_guesses, token_log_probs
from ..model.lora import NewRows, new_rows, write_new_rows
from ..model.loss import chunked_loss, lookup
from ..model.quantize import compute_dtype
from ..runs.module_state import has_batch_norm
from ..runtime.worker import Worker, own_random_state
from ..settings import Resolved
from ..tokenizer import IGNORED
from . import shortlist
from .recomputing import blocks_for_training

GIVEN_BACK = "share given back"
"""The metric of a run that learns by heart."""

Loss = Callable[[Any, Any], object]
Metrics = Callable[[Any, Any], Mapping[str, object]]
"""Both take the user's module and a batch."""


@dataclass
class Measure:
    """The summed loss of one micro-batch, and the number of tokens or items in that sum."""

    loss: Tensor
    count: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Further sums, which `Objective.report` turns into figures."""

    def stacked(self) -> tuple[list[str], Tensor]:
        """Return the names of all its sums, and their values as one tensor."""
        sums = {"loss": self.loss, "count": self.count, **self.extras}
        return list(sums), torch.stack([each.float() for each in sums.values()])


class Objective(ABC):
    """Computes the loss of `module` on a micro-batch."""

    module: nn.Module
    same_on_all_ranks = True
    """Whether every rank runs the same operations."""
    one_backward = True
    """Whether a backward pass reaches each weight once at most."""
    uses_every_weight = True
    """Whether each trainable weight gets a gradient in every step."""
    has_batch_norm = False
    """Whether the module has batch norm, and so cannot be trained on one row alone."""

    def examples_for(self, examples: Examples, rows: Sequence[int], step: int | None) -> Examples:
        """Return what to compute this worker's `rows` on, in that `step` or, for None, in a validation.

        An objective that learns from the model's own replies has the model write them here.
        """
        return examples

    def step_report(self) -> dict[str, Any]:
        """Return further fields for the event of the latest step, and any `remark`."""
        return {}

    def begin_step(self, examples: Examples, number: int) -> None:  # noqa: B027
        """Prepare whatever the micro-batches of step `number` share."""

    @abstractmethod
    def __call__(self, batch: Any, scale: float) -> Measure:
        """Measure the loss. `scale` is what the loss will be multiplied by before the backward pass."""

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        """Return further fields for a validation's event, and any `remark`, from the sums over all its batches."""
        return {}


MakeObjective = Callable[[Worker, Any, Resolved], Objective]
"""Takes the module, once that is on the worker's device."""


class NextToken(Objective):
    """The cross-entropy of each next token."""

    module: CausalModel

    def __init__(self, worker: Worker, module: CausalModel, settings: Resolved) -> None:
        self.module = module
        self._worker = worker
        self.chunk = settings.loss_chunk
        self._seed = settings.seed
        self.blocks = blocks_for_training(worker, module, settings)
        self._uses_shortlist = settings.shortlist and module.config.vocab_size > shortlist.SIZE
        if self._uses_shortlist and (module.head.bias is not None or module.head.cap):
            raise Error("A shortlist cannot score logits that have a bias or a cap, as these do. Leave it out.")
        self._shortlist: shortlist.Shortlist | None = None

    def begin_step(self, examples: Examples, number: int) -> None:
        if self._uses_shortlist:
            self._shortlist = self._shortlist or shortlist.Shortlist(examples, self.module.config.vocab_size)
            self._draw = self._worker.move(self._shortlist.draw(self._seed, number))

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        return self.language(self.hidden(batch), batch, scale)

    def hidden(
        self,
        batch: TextBatch,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        caches: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        """Run the model up to its output layer, and return the hidden states, of shape (B, T, width)."""
        blocks = self.blocks if torch.is_grad_enabled() else None
        write_new_rows(self.module)
        embed = partial(_rows, new_rows(self.module.embeddings[0]))
        return self.module.hidden_states(
            batch.ids, positions, batch.segments, mask, caches=caches, blocks=blocks, lookup=embed
        )

    def language(self, hidden: Tensor, batch: TextBatch, scale: float) -> Measure:
        """Measure the next-token loss from the hidden states."""
        hidden = scored(hidden, batch)
        targets = scored(batch.targets, batch)
        soft = (scored(batch.soft.ids, batch), scored(batch.soft.shares, batch)) if batch.soft else None
        head = self.module.head
        new = new_rows(self.module.embeddings[-1])
        if self._uses_shortlist and torch.is_grad_enabled():
            loss = shortlist.sampled_loss(hidden, targets, self._draw, partial(_rows, new, head.weight))
        else:
            # The summed cross-entropy. It computes the output layer's gradient at once, so that no logits are kept.
            loss = chunked_loss(hidden, head, targets, self.chunk, scale, in_place=True, new=new, soft=soft)
        return Measure(loss, (targets != IGNORED).sum().float())

    def hidden_of_groups(self, batch: GroupBatch) -> Tensor:
        dtype = compute_dtype(batch.values)
        mask = None if batch.forks is None else branch_mask(batch.replies, batch.forks, dtype)
        return self.hidden(batch.text, batch.positions, mask)

    def log_probs(self, batch: GroupBatch, hidden: Tensor | None = None) -> Tensor:
        """Return the log-probability (B, T) of each token of the groups' replies, and 0 at other positions."""
        text = batch.text
        hidden = scored(self.hidden_of_groups(batch) if hidden is None else hidden, text)
        new = new_rows(self.module.embeddings[-1])
        found = token_log_probs(hidden, self.module.head, scored(text.targets, text), self.chunk, new)
        return by_position(found, text)


def scored(values: Tensor, batch: TextBatch) -> Tensor:
    """Flatten values (B, T, ...), and keep the positions that have a target, since the others need no logits."""
    values = values.flatten(0, 1)
    return values if batch.labelled is None else values.index_select(0, batch.labelled)


def by_position(values: Tensor, batch: TextBatch) -> Tensor:
    """Undo `scored` for one number a position. Those without a target get 0."""
    if batch.labelled is not None:
        values = values.new_zeros(batch.targets.numel()).index_copy(0, batch.labelled, values)
    return values.view_as(batch.targets)


def _rows(new: NewRows | None, weight: Tensor, ids: Tensor) -> Tensor:
    """Look up the embeddings of `ids`. Those of added tokens get a gradient even where `weight` is frozen."""
    rows = lookup(weight, ids)
    if rows.itemsize < torch.float32.itemsize:
        rows = rows.float()
    return rows if new is None else new.attach(rows, ids)


class NextTokenByHeart(NextToken):
    """The same loss. While validating, it also counts the rows whose replies the model gives back."""

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        if torch.is_grad_enabled():
            return super().__call__(batch, scale)
        losses = []
        for hidden, targets in zip(self.hidden(batch), batch.targets):
            if batch.labelled is not None:  # shapes may vary, so the prompt needs no logits
                hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
            losses.append(chunked_loss(hidden, self.module.head, targets, self.chunk))
        loss = torch.stack(losses)
        counts = (batch.targets != IGNORED).sum(1)
        # A reply with a probability above one half is likelier than all others together, so greedy decoding gives it.
        is_given_back = (loss < math.log(2)) & (counts > 0)
        extras = {"given back": is_given_back.sum(), "rows": (counts > 0).sum()}
        return Measure(loss.sum(), counts.sum().float(), extras)

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        return {"metrics": {GIVEN_BACK: sums["given back"] / sums["rows"]}}


class NextTokenOfALabel(NextToken):
    """The same loss. While validating, it also counts the rows whose label the model would write."""

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        if torch.is_grad_enabled():
            return super().__call__(batch, scale)
        targets = scored(batch.targets, batch)
        hidden = scored(self.hidden(batch), batch)
        log_probs, guesses = log_probs_and_guesses(hidden, self.module.head, targets, self.chunk)
        is_wrong = (guesses != targets) & (targets != IGNORED)
        mistakes = by_position(is_wrong.float(), batch).sum(1)
        counts = (batch.targets != IGNORED).sum(1)
        extras = {"right": ((mistakes == 0) & (counts > 0)).sum(), "rows": (counts > 0).sum()}
        return Measure(-log_probs.sum(), counts.sum().float(), extras)

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        return {"metrics": {ACCURACY: sums["right"] / sums["rows"]}}


class NextTokenAndChoice(NextToken):
    """The mean loss of a reply's tokens, plus `choice_weight` times the mean loss of picking that reply."""

    def __init__(self, worker: Worker, module: CausalModel, settings: Resolved) -> None:
        super().__init__(worker, module, settings)
        self._weight = settings.choice_weight

    def __call__(self, batch: TextBatch, scale: float) -> Measure:
        choices = batch.choices
        head = self.module.ranking_head
        assert choices is not None and head is not None
        hidden = self.hidden(
            batch, choices.positions, branch_mask(choices.branches, choices.forks, compute_dtype(head.weight))
        )
        language = self.language(hidden, batch, scale)
        # The bias cancels among candidates. Left in, Adam would turn its gradient's rounding noise into steps.
        scores = F.linear(hidden, head.weight)[..., 0].float()
        scores = scores.gather(1, choices.ends.flatten(1)).view_as(choices.ends)  # (B, replies, candidates)
        # The true reply is candidate 0.
        choice = -(F.log_softmax(scores, -1)[..., 0] * choices.present * choices.tokens_per_reply).sum()
        hits = ((scores[..., 0] > scores[..., 1:].amax(-1)) * choices.present).sum()
        extras = {"reply_loss": language.loss.detach(), "hits": hits, "replies": choices.present.sum()}
        return Measure(language.loss + self._weight * choice, language.count, extras)

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        return {"reply_loss": sums["reply_loss"] / sums["count"], "hits_at_1": sums["hits"] / max(sums["replies"], 1)}


def next_token_objective(worker: Worker, module: CausalModel, settings: Resolved) -> NextToken:
    """Return the loss of the next token, with that of the ranking head if the model has one."""
    module.set_dropout(settings.dropout)
    if settings.memorize:
        return NextTokenByHeart(worker, module, settings)
    if module.ranking_head is not None:
        return NextTokenAndChoice(worker, module, settings)
    writes_only_labels = module.config.labels and not module.config.thinking
    return (NextTokenOfALabel if writes_only_labels else NextToken)(worker, module, settings)


def branch_mask(branches: Tensor, forks: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask, (B, 1, T, T), by which a token sees its own branch and the tokens before its fork."""
    place = torch.arange(branches.shape[1], device=branches.device)
    own = (branches[:, :, None] == branches[:, None, :]) & (place <= place[:, None])
    seen = own | (place < forks[:, :, None])
    # As numbers, one mask serves all blocks. From booleans, attention would make and keep one in each.
    return as_scores(seen, dtype)[:, None]


class UserLoss(Objective):
    """The loss that the user gave to `train`, with any metrics while validating."""

    same_on_all_ranks = False
    one_backward = False
    uses_every_weight = False

    def __init__(self, loss: Loss, metrics: Metrics | None, worker: Worker, module: nn.Module, _: Resolved) -> None:
        self.module = module
        self._loss = loss
        self._metrics = metrics
        self._worker = worker
        self._untried: Examples | None = None  # the data, during the first step, until the loss has returned a pair
        self.has_batch_norm = has_batch_norm(module)

    def begin_step(self, examples: Examples, number: int) -> None:
        self._untried = examples if number == 0 else None

    def __call__(self, batch: tuple[object, int], scale: float) -> Measure:
        data, rows = batch
        result = self._loss(self.module, data)
        loss, count = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise Error(f"loss(module, batch) must return a tensor with one number, or (sum, count), not {got}.")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise Error("The loss does not depend on any trainable weight. Remove .detach() or no_grad() from it.")
        loss = loss.float().reshape(())
        if count is None:  # the loss is a mean over the rows
            loss = loss * rows
            count = rows
        elif self._untried:
            examples, self._untried = self._untried, None
            self._require_a_sum(examples)
        extras = {} if torch.is_grad_enabled() else self._metric_sums(data, rows, loss.device)
        return Measure(loss, _number(count, "The loss's count", loss.device), extras)

    def _require_a_sum(self, examples: Examples) -> None:
        """Refuse a pair whose first number is a mean, which shows when each item is given twice."""
        rows = [0, len(examples) - 1]
        batches = (self._worker.move(examples.batch(each, each, fixed=False)) for each in (rows, rows * 2))
        self.module.eval()
        try:
            with torch.no_grad(), own_random_state():
                once, twice = (self(batch, scale=1.0) for batch in batches)
        except RuntimeError:  # a loss that takes gradients itself cannot be tried so
            return
        finally:
            self.module.train()
        is_a_mean = float(once.loss) != 0 and math.isclose(once.loss, twice.loss, rel_tol=1e-4)
        has_fixed_weight = once.count == twice.count and once.count > 1
        if is_a_mean and not has_fixed_weight:
            raise Error(
                "The loss returned a pair, which must be (sum, count), but its first number is a mean. Return the mean "
                "alone, and pass any accuracy as metrics=. If items differ in size, return (mean * count, count)."
            )

    def _metric_sums(self, data: object, rows: int, device: torch.device) -> dict[str, Tensor]:
        values = self._metrics(self.module, data) if self._metrics else {}
        if not isinstance(values, Mapping):
            raise Error(f"metrics(module, batch) must return a dict of numbers, not {type(values).__name__}.")
        sums = {}
        for name, value in values.items():
            number = _number(value, f"The metric {name!r}", device)
            has_value = ~number.isnan()  # as recall has none in a batch without positives
            sums[f"sum of {name}"] = rows * torch.where(has_value, number, 0)
            sums[f"rows of {name}"] = rows * has_value
            sums[f"gaps in {name}"] = ~has_value
        return sums

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        names = [key.removeprefix("sum of ") for key in sums if key.startswith("sum of ")]
        means = {name: sums[f"sum of {name}"] / (sums[f"rows of {name}"] or math.nan) for name in names}
        with_gaps = ", ".join(repr(name) for name in names if sums[f"gaps in {name}"])
        remark = with_gaps and f"The metric {with_gaps} was NaN in some batches, so it is the mean of the others."
        return {"metrics": means, "remark": remark} if means else {}


def _number(value: object, what: str, device: torch.device) -> Tensor:
    try:
        return torch.as_tensor(value).detach().reshape(()).to(device, torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{what} must be one number, not {value!r:.60}.") from error

"""Direct preference optimisation (Rafailov et al., 2023): learning from a chosen and a rejected reply to a prompt."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.batches import PADDING, Examples, micro_batches
from ..batching.groups import GroupBatch, Groups, GroupsWithReplay
from ..events import PREFERRED_WINS
from ..files import Content
from ..runs import weights
from ..runs.checkpoints import Checkpoint
from ..runtime.worker import Worker
from ..settings import Resolved
from .job import ModelInTraining
from .objectives import Measure, NextToken, Objective
from .text_job import TextJob

_REPLAYED_TOKENS = 48  # in a row


def reply_log_probs(model: NextToken, batch: GroupBatch, hidden: Tensor | None = None) -> Tensor:
    """Return the log-probability of each whole reply, as (groups, replies)."""
    sums = batch.values.new_zeros(batch.values.numel() + 1)  # the last is for the positions of no reply
    sums = sums.index_add(0, batch.replies.flatten(), model.log_probs(batch, hidden).flatten())
    return sums[:-1].view_as(batch.values)


class PreferenceLoss(Objective):
    """DPO's loss. Two more terms add to its gradient, and are left out of the value that is reported.

    DPO alone only widens a gap, which it can do by making both replies unlikely. So the chosen reply's own gain has a
    loss of the same form, times `anchor`. And replayed rows hold the model to its start on other prompts.
    """

    def __init__(self, model: NextToken, settings: Resolved, training: Examples, validation: Examples | None) -> None:
        self.module = model.module
        self._model = model
        self._beta = settings.beta or 0.0
        self._anchor = settings.anchor or 0.0
        self._training = training
        self._validation = validation or training

    def examples_for(self, examples: Examples, rows: object, step: int | None) -> Examples:
        """Return the pairs with the starting model's scores."""
        return self._validation if step is None else self._training

    def __call__(self, batch: GroupBatch, scale: float) -> Measure:
        hidden = self._model.hidden_of_groups(batch)
        now = reply_log_probs(self._model, batch, hidden)
        chosen, rejected = now.unbind(1)
        chosen_gain, rejected_gain = (now - batch.values).unbind(1)  # since the start
        loss = -(F.logsigmoid(self._beta * (chosen_gain - rejected_gain)) * batch.present).sum()

        anchors = -self._anchor * (F.logsigmoid(self._beta * chosen_gain) * batch.present).sum()
        if batch.replayed:
            anchors = anchors + self._model.language(hidden, batch.replayed, scale).loss
        wins = ((chosen > rejected) * batch.present).sum()
        return Measure(loss + (anchors - anchors.detach()), batch.present.sum(), {"wins": wins})

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        return {"metrics": {PREFERRED_WINS: sums["wins"] / sums["count"]}}


@dataclass(frozen=True, kw_only=True, eq=False)
class PreferenceJob(TextJob):
    """Scores every pair once with the starting model, and keeps those scores in each checkpoint."""

    training: Groups  # type: ignore[assignment]
    validation: Groups | None = None  # type: ignore[assignment]

    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        built = super().build(worker, checkpoint)
        model = built.objective
        assert isinstance(model, NextToken)
        parts = {"training": self.training} | ({"validation": self.validation} if self.validation else {})
        if checkpoint:
            reference = weights.read_reference(checkpoint)
        else:
            reference = {name: _scores(worker, model, groups, self.settings) for name, groups in parts.items()}
        scored = {name: _with_values(groups, reference[name]) for name, groups in parts.items()}
        files = partial(_with_files, built, reference)
        training = GroupsWithReplay(scored["training"], self.replayed) if self.replayed else scored["training"]
        objective = PreferenceLoss(model, self.settings, training, scored.get("validation"))
        return replace(built, objective=objective, files=files)

    def replayed_length(self) -> int:
        return min(_REPLAYED_TOKENS, self.training.width)


@torch.no_grad()
def _scores(worker: Worker, model: NextToken, groups: Groups, settings: Resolved) -> Tensor:
    """Return the log-probability of every reply. The workers share the work, in the precision of training."""
    assert groups.lengths is not None
    worker.set_precision(settings.precision)
    model.module.eval()
    longest_first = np.argsort(-groups.lengths, kind="stable").tolist()
    own: dict[int, list[float]] = {}
    for part in micro_batches(longest_first, worker.rank, worker.size, settings.micro_batch, worker.fixed_shapes):
        rows = [row for row in part if row != PADDING]
        if rows:
            with worker.autocast(settings.precision):
                found = reply_log_probs(model, worker.move(groups.batch(part, rows, worker.fixed_shapes)))
            worker.sync()
            own.update(zip(rows, found.cpu().tolist()))
    by_row = {row: scores for share in worker.gather(own) for row, scores in share.items()}
    return torch.tensor([by_row[row] for row in range(len(groups))])


def _with_values(groups: Groups, values: Tensor) -> Groups:
    scored = [group._replace(values=own) for group, own in zip(groups.groups, values.tolist(), strict=True)]
    return replace(groups, groups=scored)


@contextmanager
def _with_files(built: ModelInTraining, reference: Mapping[str, Tensor]) -> Iterator[dict[str, Content]]:
    with built.files() as files:
        yield files | weights.reference_files(reference)

"""What watching a training step needs, whether its tensors are real or fake: a tracker that knows it, and batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

from ...batching.batches import DatasetExamples
from ...runtime.worker import own_random_state
from ...training.step import Stepper
from .tracker import Tracker

_SAMPLE = 64  # items whose sizes are compared


@dataclass
class LargestFirst:
    """A dataset with its largest items in front, as far as a sample shows them: a padded batch follows its longest."""

    examples: DatasetExamples
    vary: bool
    """Whether the items differ in size."""
    bytes_held: int
    """The size of the dataset, if it is known to be in memory. A worker has a copy of it."""
    lengths: np.ndarray | None = None

    @classmethod
    def of(cls, examples: DatasetExamples) -> "LargestFirst":
        count = len(examples)
        sample = np.unique(np.linspace(0, count - 1, _SAMPLE).astype(int))
        with own_random_state(), _disable_current_modes():
            sizes = np.array([_bytes_in(examples.batch([row], [], False)) for row in sample])
        largest_first = sample[np.argsort(-sizes, kind="stable")]
        order = np.concatenate([largest_first, np.setdiff1d(np.arange(count), sample)])
        is_in_memory = isinstance(examples.dataset, list | tuple | Tensor | np.ndarray | TensorDataset)
        held = int(sizes.mean() * len(examples.dataset)) if is_in_memory else 0
        return cls(replace(examples, indices=examples.indices[order]), vary=len(set(sizes)) > 1, bytes_held=held)

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> Any:
        """Make a batch out of the tracker's sight, or one row of a tensor would make the whole dataset count."""
        with _disable_current_modes():
            return self.examples.batch(rows, among, fixed)


def _bytes_in(batch: object) -> int:
    leaves = tree_leaves(batch)
    nested = sum(_bytes_in(list(each.values())) for each in leaves if isinstance(each, Mapping))
    return nested + sum(each.nbytes for each in leaves if isinstance(each, Tensor | np.ndarray))


def tracker_of(stepper: Stepper, fakes: bool = False) -> Tracker:
    """Make a tracker that knows the stepper's weights and optimizer state from the start."""
    tracker = Tracker(one_step=True, fakes=fakes)
    tracker.learn(stepper.objective.module)
    tracker.labels.our_state(stepper.update.optimizer)
    return tracker

"""Reading a tree of tokens, in which texts that start alike share their start, and each token is read once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.base import CausalModel

_ROUND_WIDTH = 64  # where each shape is compiled


@dataclass(eq=False)
class Branch:
    """Tokens that follow those of their parent, and see only the branches that lead to them."""

    ids: Sequence[int]
    segments: Sequence[int]
    """One for each id, or none."""
    parent: "Branch | None" = None
    slots: range = field(init=False)
    """Its places among all the tokens that the tree has read."""

    def path(self) -> list["Branch"]:
        """Return the branches from the root to this one."""
        return [*(self.parent.path() if self.parent else ()), self]


class _GrowingCache:
    """One layer's keys and values for all tokens so far. It is a `LayerCache`."""

    def __init__(self) -> None:
        self._held: tuple[Tensor, Tensor] | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._held:
            keys = torch.cat([self._held[0], keys], 2)
            values = torch.cat([self._held[1], values], 2)
        self._held = keys, values
        return self._held


class TokenTree:
    """Runs a model on branches, which lie side by side in one row. `sync` is that of a device that compiles."""

    def __init__(self, module: CausalModel, sync: Callable[[], None] | None = None) -> None:
        self._module = module
        self._sync = sync
        self._caches = [_GrowingCache() for _ in module.blocks]
        self._used = 0

    @torch.no_grad()
    def log_probabilities(self, branches: Sequence[Branch], wanted: Sequence[tuple[int, int]]) -> list[float]:
        """Read branches, each after its parent. Return the log-probability of each wanted token after its place.

        A place counts the tokens of these branches, in their order.
        """
        module = self._module
        hidden = self._read(branches) if module.takes_masks else torch.cat(list(map(self._read_alone, branches)))
        places = list(dict.fromkeys(place for place, _ in wanted))
        row_of = {place: row for row, place in enumerate(places)}
        scores = module.logits(hidden[self._on_device(places)]).float().log_softmax(1)
        rows = self._on_device([row_of[place] for place, _ in wanted])
        found = scores[rows, self._on_device([token for _, token in wanted])]
        if self._sync:
            self._sync()
        return found.cpu().tolist()[: len(wanted)]

    def _read(self, branches: Sequence[Branch]) -> Tensor:
        """Return the hidden states (T, C) of the branches, and keep their keys and values."""
        first = self._used
        count = sum(len(branch.ids) for branch in branches)
        width = count + self._padding(count)
        visible = F.pad(torch.eye(width, dtype=torch.bool), (first, 0))  # padding sees only itself
        positions: list[int] = []
        for branch in branches:
            branch.slots = range(self._used, self._used + len(branch.ids))
            self._used = branch.slots.stop
            rows = visible[branch.slots.start - first : branch.slots.stop - first]
            path = branch.path()
            for each in path:
                rows[:, each.slots.start : each.slots.stop] = True
            end = sum(len(each.ids) for each in path)
            positions += range(end - len(branch.ids), end)
        self._used = first + width

        ids = self._on_device([token for branch in branches for token in branch.ids])
        segments = [segment for branch in branches for segment in branch.segments]
        return self._module.hidden_states(
            ids[None],
            self._on_device(positions)[None],
            self._on_device(segments)[None] if segments else None,
            visible.tril(first)[None, None].to(ids.device),
            caches=self._caches,
        )[0]

    def _read_alone(self, branch: Branch) -> Tensor:
        """Return the hidden states of one branch by reading all that leads to it, for a model that takes no mask."""
        ids = [token for each in branch.path() for token in each.ids]
        return self._module.hidden_states(self._on_device(ids)[None])[0, len(ids) - len(branch.ids) : len(ids)]

    def _padding(self, count: int) -> int:
        return -count % _ROUND_WIDTH if self._sync else 0

    def _on_device(self, values: list[int]) -> Tensor:
        return torch.tensor(values + [0] * self._padding(len(values))).to(self._module.device)

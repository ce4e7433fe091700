"""The key/value cache, with which the model reads each token only once while it writes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.base import CausalModel, padding_mask
from ..model.output import output_layer
from ..model.quantize import compute_dtype
from .cuda_graph import GraphedStep

# With fixed shapes, sizes are rounded up to these, so that prompts of similar length share a compiled program.
_ROUND_WIDTH = 32
_ROUND_ROOM = 64
_WORTH_SHARING = 8  # tokens at the start of all prompts, such as a system message
_WORTH_RECORDING = 8  # new tokens, from which a CUDA graph saves time


class Feed(NamedTuple):
    """The tokens that one row has yet to read."""

    ids: tuple[int, ...]
    segments: tuple[int, ...]
    """One for each id, or none."""


@dataclass
class Prefix:
    """The prompt that was read last, with each layer's keys and values for it."""

    tokens: list[tuple[int, ...]] = field(default_factory=list)
    stores: list[list[Tensor]] = field(default_factory=list)


class _Layer:
    """One layer's keys and values, each (B, heads, room, C / heads). It is a `LayerCache`."""

    def __init__(self, cache: "KVCache") -> None:
        self._cache = cache
        self.stores: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache = self._cache
        if not self.stores:
            self.stores = [each.new_zeros(*each.shape[:2], cache.room, each.shape[3]) for each in (keys, values)]
        for store, new in zip(self.stores, (keys, values)):
            store.index_copy_(2, cache.slots, new.to(store.dtype))  # a block may have been guarded since
        return self.stores[0][:, :, : cache.visible], self.stores[1][:, :, : cache.visible]


class KVCache:
    """Runs a model on a batch of prompts, and then one token at a time.

    Rows are padded on the left, and room for `more` tokens is set aside at once. With `fixed`, all calls but the first
    have the same shapes and read their position from a tensor. So XLA compiles them once, and a CUDA graph can replay
    them.
    """

    slots: Tensor
    """The places in the cache that the current call writes."""
    visible: int
    """How many places of the cache the current call reads."""

    def __init__(self, module: CausalModel, lengths: Sequence[int], more: int, fixed: bool) -> None:
        self._module = module
        self._fixed = fixed
        self._width = _round_up(max(lengths), _ROUND_WIDTH if fixed else 1)
        self.room = _round_up(self._width + more, _ROUND_ROOM if fixed else 1)
        self._used = 0
        self._padding = torch.tensor([self._width - length for length in lengths])[:, None]
        self._masked = fixed or min(lengths) < self._width
        self._keep = (torch.arange(self.room) >= self._padding).to(module.device)
        self._layers = [_Layer(self) for _ in module.blocks]
        dtype = module.product_dtype or compute_dtype(torch.empty(0, dtype=module.dtype, device=module.device))
        is_half = dtype.itemsize < torch.float32.itemsize
        self._logits = output_layer(module.head, dtype).logits if is_half else module.logits
        self._next_token: Callable[[Tensor], Tensor] = self._forward
        if fixed and more >= _WORTH_RECORDING and GraphedStep.suits(module):
            self._next_token = GraphedStep(self._forward)

    def start(self, prompts: Sequence[Feed], prefix: Prefix | None = None) -> Tensor:
        """Return the logits (B, vocabulary) after the prompts. With free shapes, what they share is read once."""
        if self._fixed:
            return self._run(self._forward, prompts, self._width)
        distinct = list(dict.fromkeys(prompts))
        self.select([prompts.index(each) for each in distinct])
        if prefix is not None and len(distinct) == 1:
            logits = self._read_after(prefix, distinct[0])
        elif (shared := _common_start(distinct)) >= _WORTH_SHARING:
            logits = self._read_after_common_start(distinct, shared)
        else:
            logits = self._run(self._forward, distinct, self._width)
        copies = [distinct.index(each) for each in prompts]
        self.select(copies)
        return logits[copies]

    def feed(self, newest: Sequence[Feed]) -> Tensor:
        """Return the logits after one more token in each row."""
        return self._run(self._next_token, newest, 1)

    def select(self, rows: list[int]) -> None:
        """Go on with only these rows. One that is named twice is copied."""
        if rows == list(range(len(self._padding))):
            return
        self._padding = self._padding[rows]
        self._keep = self._keep[rows]
        for layer in self._layers:
            layer.stores = [store[rows] for store in layer.stores]

    def close(self) -> None:
        """Free the keys and values now. The layers point back here, so they would wait for the garbage collector."""
        vars(self).clear()

    def _read_after(self, prefix: Prefix, prompt: Feed) -> Tensor:
        """Reuse what the prompt shares with `prefix`, read the rest, and make the whole prompt the new `prefix`."""
        tokens: list[tuple[int, ...]] = list(zip_longest(*prompt))
        most = min(len(tokens) - 1, len(prefix.tokens))  # the last token is always read, for its logits
        shared = 0
        while shared < most and tokens[shared] == prefix.tokens[shared]:
            shared += 1
        for layer, stores in zip(self._layers, prefix.stores):
            layer.stores = [F.pad(each[:, :, :shared], (0, 0, 0, self.room - shared)) for each in stores]
        self._used = shared
        rest = Feed(prompt.ids[shared:], prompt.segments[shared:])
        logits = self._run(self._forward, [rest], len(rest.ids))
        prefix.tokens = tokens
        prefix.stores = [layer.stores for layer in self._layers]
        return logits

    def _read_after_common_start(self, prompts: Sequence[Feed], shared: int) -> Tensor:
        """Read the first `shared` tokens for one row and copy them. The padding then stands after those."""
        padding = self._padding
        self._padding = torch.zeros_like(padding[:1])
        self._keep = torch.ones_like(self._keep[:1])
        self._run(self._forward, [Feed(prompts[0].ids[:shared], prompts[0].segments[:shared])], shared)
        self.select([0] * len(prompts))
        self._padding = padding
        places = torch.arange(self.room)
        self._keep = ((places < shared) | (places >= shared + padding)).to(self._module.device)
        rests = [Feed(each.ids[shared:], each.segments[shared:]) for each in prompts]
        return self._run(self._forward, rests, self._width - shared)

    def _run(self, forward: Callable[[Tensor], Tensor], rows: Sequence[Feed], count: int) -> Tensor:
        """Pad each row to `count` tokens, and pass them to `forward` with their positions and slots."""
        slots = torch.arange(self._used, self._used + count).expand(len(rows), count)
        positions = (slots - self._padding).clamp(min=0)
        self._used += count
        self.visible = self.room if self._fixed and self._used > count else self._used
        inputs = [_padded([row.ids for row in rows], count), positions, slots]
        if rows[0].segments:
            inputs.append(_padded([row.segments for row in rows], count))
        # One transfer, of more than one number: XLA would make a lone 0 or 1 a constant and compile again.
        return forward(torch.stack(inputs).to(self._module.device))

    def _forward(self, inputs: Tensor) -> Tensor:
        ids, positions, slots, *optional = inputs
        segments = optional[0] if optional else None
        self.slots = slots[0]  # the same in every row
        is_plain = not self._masked and len(self.slots) in (1, self.visible)  # one token sees all, or all are new
        mask = None if is_plain else padding_mask(self._keep[:, : self.visible], self.slots)
        hidden = self._module.hidden_states(ids, positions, segments, mask, caches=self._layers)
        return self._logits(hidden[:, -1])


class _Group:
    """Rows that run together through the model's own cache."""

    def __init__(self, module: CausalModel, lengths: list[int]) -> None:
        self._module = module
        self._state: dict[str, object] = {}
        self._keep: Tensor | None = None
        if len(set(lengths)) > 1:
            self._keep = _padded([[1] * length for length in lengths], max(lengths)).to(module.device)

    def read(self, rows: list[Sequence[int]]) -> Tensor:
        """Return each row's last hidden state, after these tokens."""
        ids = _padded(rows, max(map(len, rows))).to(self._module.device)
        if self._keep is not None and self._state:
            self._keep = F.pad(self._keep, (0, ids.shape[1]), value=1)
        return self._module.continued(ids, self._state, self._keep)[:, -1]


class OwnCaches:
    """Does a `KVCache`'s work for a model that remembers more than keys and values, such as a convolution's inputs.

    All rows run together if the model is known to pass over padding, and otherwise those of one length do. Its cache
    cannot drop a row, so one that has ended is fed padding until its whole group has.
    """

    def __init__(self, module: CausalModel) -> None:
        self._module = module
        self._groups: list[tuple[_Group, list[int]]] = []
        self._going: list[int] = []

    def start(self, prompts: Sequence[Feed], prefix: Prefix | None = None) -> Tensor:
        by_length = defaultdict(list)
        for row, prompt in enumerate(prompts):
            by_length[0 if self._module.passes_over_padding else len(prompt.ids)].append(row)
        for rows in by_length.values():
            self._groups.append((_Group(self._module, [len(prompts[row].ids) for row in rows]), rows))
        self._going = list(range(len(prompts)))
        return self.feed(prompts)

    def feed(self, newest: Sequence[Feed]) -> Tensor:
        unread = {row: feed.ids for row, feed in zip(self._going, newest)}
        hidden: dict[int, Tensor] = {}
        for group, rows in self._groups:
            if not unread.keys().isdisjoint(rows):
                hidden.update(zip(rows, group.read([unread.get(row, (0,)) for row in rows])))
        return self._module.logits(torch.stack([hidden[row] for row in self._going]))

    def select(self, rows: list[int]) -> None:
        """Go on with only these rows, each named once."""
        self._going = [self._going[row] for row in rows]

    def close(self) -> None:
        self._groups = []


def cache_for(module: CausalModel, lengths: Sequence[int], more: int, fixed: bool) -> KVCache | OwnCaches:
    """Make the kind of cache that a model can use. The arguments are `KVCache`'s."""
    return KVCache(module, lengths, more, fixed) if module.takes_masks else OwnCaches(module)


def _common_start(prompts: Sequence[Feed]) -> int:
    """Count the tokens with which several prompts all start. Each keeps its last token, for its logits."""
    if len(prompts) < 2:
        return 0
    most = min(len(each.ids) for each in prompts) - 1
    for index in range(most):
        if len({(each.ids[index], each.segments[index : index + 1]) for each in prompts}) > 1:
            return index
    return most


def _padded(rows: Sequence[Sequence[int]], width: int) -> Tensor:
    return torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def bytes_a_token(module: CausalModel) -> int:
    """Measure the keys and values of one token. A model with a cache of its own is taken to keep two of its width."""
    if not module.takes_masks:
        return 2 * module.config.n_layer * module.config.n_embd * module.dtype.itemsize
    with torch.no_grad(), closing(KVCache(module, [1], more=0, fixed=False)) as cache:
        cache.start([Feed((0,), ())])
        return sum(store.nbytes for layer in cache._layers for store in layer.stores)

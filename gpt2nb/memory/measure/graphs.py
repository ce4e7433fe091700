"""Following what autograd saves for the backward pass, by reading its graph.

torch's `saved_tensors_hooks` would be shorter, but they change the program: under them `torch.func` refuses to run,
and autograd no longer notices that a saved tensor was overwritten.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from .allocations import Allocation, Pass
from .storages import Storages, Timestamps


def saved_tensors(node: Any) -> Iterator[Tensor]:
    """Yield what a node of a graph has saved. This runs the unpack hooks of any tensors that have them."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # it was freed by a backward pass, or overwritten
            continue
        for saved_tensor in saved if isinstance(saved, tuple) else [saved]:
            if isinstance(saved_tensor, Tensor):
                yield saved_tensor


@cache
def _saved_names(kind: type) -> list[str]:
    """List the attributes under which a kind of node shows its saved tensors."""
    if hasattr(kind, "saved_tensors"):  # a `torch.autograd.Function`
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


class _NodeNote:
    """What is known of one node. The node owns its note, so the note lets go of the records when the node dies."""

    def __init__(self, owner: str, clock: Timestamps) -> None:
        self.owner = owner
        self.records: list[Allocation] = []
        self._clock = clock

    def hold(self, record: Allocation, since: float) -> None:
        if record.savers == 0:
            record.saved.append(max([since, *record.saved[-1:]]))
        record.savers += 1
        self.records.append(record)

    def release(self) -> None:
        for record in self.records:
            record.savers -= 1
            if record.savers == 0:
                record.saved.append(self._clock.now())
        self.records = []

    __del__ = release


class Graphs:
    """Notes in each record when autograd saved it, and to which graph and forward pass it belongs."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._key = object()  # of our note, among a node's metadata
        self._graph_numbers = count(1)
        self._pass = Pass()
        self._pass_before = Pass()
        self._graph_of_last_loss = 0
        self._unread: tuple[Sequence[Tensor], str, float, bool] | None = None
        self._running = _NodeNote("", storages.clock)
        self._keeps_graph = False

    def recorded(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], owner: str, began: float) -> None:
        """Note an operator that autograd records. Its node is made once it returns, so `catch_up` reads that."""
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        self._unread = (outputs, owner, began, has_hooks)

        sources = [self._storages.find(each) for each in inputs if each.requires_grad]
        earlier = [each.graph for each in sources if each and each.graph and each.part != "weights"]
        graph = min(earlier) if earlier else next(self._graph_numbers)
        for record in filter(None, map(self._storages.find, outputs)):
            record.graph = graph
            record.forward_pass = self._pass

        is_loss = outputs[0].dim() == 0 and any(each.dim() for each in inputs)
        if is_loss and graph != self._graph_of_last_loss:
            self._graph_of_last_loss = graph
            self._pass_before.next_loss = self._storages.clock.now()
            self._pass_before = self._pass
            self._pass = Pass()

    def catch_up(self) -> None:
        """Read what the last recorded operator has saved."""
        if self._unread is None:
            return
        outputs, owner, began, has_hooks = self._unread
        self._unread = None
        for node in {each.grad_fn for each in outputs} - {None}:
            note = self._note_of(node, owner)
            if has_hooks:  # as under `checkpoint`, where reading them would run the forward pass again
                continue
            for tensor in saved_tensors(node):
                self._hold(note, tensor, since=began)

    def enter(self, node: Any) -> str:
        """Note which node the backward pass is running, or None outside it. Return the module that made the node."""
        note = None if node is None else self._note_of(node, self._running.owner)
        if note is not self._running and not self._keeps_graph:
            self._running.release()
        if note is None:
            return ""
        if note is not self._running:
            self._running = note
            self._keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
            for record in note.records:
                record.backward_at = self._storages.clock.now()
        return note.owner

    def read_in_backward(self, tensor: Tensor, record: Allocation) -> None:
        """Note an input of the running node. If the forward pass made it, it was saved, though we did not see that."""
        if record.savers or record.made_in_backward:
            return
        if self._hold(self._running, tensor, since=record.born):
            record.backward_at = self._storages.clock.now()

    def _note_of(self, node: Any, owner: str) -> _NodeNote:
        if self._key not in node.metadata:
            node.metadata[self._key] = _NodeNote(owner, self._storages.clock)
        return node.metadata[self._key]

    def _hold(self, note: _NodeNote, tensor: Tensor, since: float) -> bool:
        """Count a tensor as saved, and return True, unless it is no activation."""
        record = self._storages.find(tensor)
        if record is None or record.part in ("weights", "gradients", "optimizer"):
            return False
        is_slice_of_data = not record.graph and tensor.nbytes < record.bytes  # a batch does not make its dataset one
        if not is_slice_of_data:
            note.hold(record, since)
        return not is_slice_of_data

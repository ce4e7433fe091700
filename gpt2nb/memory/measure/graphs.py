"""Following what autograd saves for the backward pass, by reading its graph.

torch's `saved_tensors_hooks` would be shorter, but they change the program: under them `torch.func` refuses to run,
and autograd no longer notices that a saved tensor was overwritten.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .allocations import Allocation, Backward, Graph, Place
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
        self.graph: Graph | None = None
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
    """Notes in each record when autograd saved it, to which graph it belongs, and which backward passes reached it."""

    def __init__(self, storages: Storages) -> None:
        self.backward_passes = 0
        self._storages = storages
        self._key = object()  # of our note, among a node's metadata
        self._unread: tuple[Sequence[Tensor], Graph, str, float, bool] | None = None
        self._running = _NodeNote("", storages.clock)
        self._in_backward = False
        self._keeps_graph = False

    def recorded(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], owner: str, begun: Graph) -> None:
        """Note an operator that autograd records. `begun` is its graph, unless it continues an earlier one.

        Its node is made once it returns, so `catch_up` reads that.
        """
        graph = self.continued_by(inputs) or begun
        for record in filter(None, map(self._storages.find, outputs)):
            record.graph = graph
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        self._unread = (outputs, graph, owner, begun.began, has_hooks)

    def continued_by(self, inputs: Sequence[Tensor]) -> Graph | None:
        """Return the oldest graph that an operator's inputs are part of."""
        sources = [self._storages.find(each) for each in inputs if each.requires_grad]
        graphs = [each.graph for each in sources if each and each.graph and each.part != "weights"]
        return min(graphs, key=lambda each: each.began, default=None)

    def note_carried(self, tensor: Tensor, record: Allocation) -> bool:
        """Note an input of a recorded operator, and return True if it newly brings in an earlier step's graph."""
        is_from_earlier_step = record.graph is not None and record.step < self.backward_passes
        if record.carried or self._in_backward or tensor.is_leaf or record.part == "weights":
            return False
        record.carried = is_from_earlier_step
        return record.carried

    def catch_up(self) -> None:
        """Read what the last recorded operator has saved."""
        if self._unread is None:
            return
        outputs, graph, owner, began, has_hooks = self._unread
        self._unread = None
        for node in {each.grad_fn for each in outputs} - {None}:
            note = self._note_of(node, owner)
            note.graph = graph
            if has_hooks:  # as under `checkpoint`, where reading them would run the forward pass again
                continue
            for tensor in saved_tensors(node):
                self._hold(note, tensor, since=began)

    def enter(self, node: Any, place: Place | None = None) -> str:
        """Note which node the backward pass is running, or None outside it. Return the module that made the node."""
        if node is not None and not self._in_backward:
            self.backward_passes += 1
        self._in_backward = node is not None
        note = None if node is None else self._note_of(node, self._running.owner)
        if note is not self._running and not self._keeps_graph:
            self._running.release()
        if note is None:
            return ""
        if note is not self._running:
            self._running = note
            self._keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
            if note.graph:
                note.graph.reached = True
            for record in note.records:
                self._reach(record, place)
        return note.owner

    def read_in_backward(self, tensor: Tensor, record: Allocation, place: Place | None) -> None:
        """Note an input of the running node. If the forward pass made it, it was saved, though we did not see that."""
        if record.savers or record.made_in_backward:
            return
        if self._hold(self._running, tensor, since=record.born):
            self._reach(record, place)

    def saved_by(self, tensor: Tensor, seen: set[Any]) -> Iterator[Allocation]:
        """Yield what the graph behind a tensor has saved, apart from the nodes in `seen`, to which this adds."""
        nodes: list[Any] = [tensor.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if self._key in node.metadata:
                yield from node.metadata[self._key].records
            nodes += [earlier for earlier, _ in node.next_functions]

    def _reach(self, record: Allocation, place: Place | None) -> None:
        first = [each for each in record.backwards[:1] if each.number != self.backward_passes]
        last = Backward(self.backward_passes, place, self._storages.clock.now(), self._keeps_graph)
        record.backwards = (*first, last)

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

"""Activations that a graph keeps though no backward pass needs them, and numbers that are wider than they need be."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from .allocations import Allocation, Graph, Place
from .lines import Line
from .naming import commonest_holder, variable_of
from .replay import Remedy, Replay
from .source import line_that_mentions
from .variables import LEAST_KEPT, ends_without_graphs

_WORTH_A_MENTION = 0.05  # of the peak


def unused_graphs(replay: Replay) -> Remedy | None:
    """Find the graphs that no backward pass used, or was about to use."""
    unused = [each for each in _never_used(replay) if each.graph and not each.graph.reached]
    bytes_by_place: Counter[Place | None] = Counter()
    for record in unused:
        assert record.graph
        bytes_by_place[record.graph.place] += replay.at_peak[record]
    if not bytes_by_place.total():
        return None
    (first, _), *rest = bytes_by_place.most_common()
    others = [place for place, count in rest if place and count >= _WORTH_A_MENTION * replay.peak]
    also = "".join(f" Do the same at {Line.at(each).place}." for each in others)
    holder = holder_of_graphs(replay, unused)
    kept = f", which `{holder}` keeps," if holder else ","
    text = (
        f"Autograd saved activations here{kept} and no backward pass used them. Unless one comes after this code, put "
        f"this line and those that use its result under `with torch.no_grad():`.{also}"
    )
    return Remedy("no_grad", first, text, ends=ends_without_graphs(replay, unused))


def carried_state(replay: Replay) -> Remedy | None:
    """Find a tensor that links each step's graph to the next, so that every backward pass goes through all of them."""
    chains = _chains(replay)
    carried = [each for each in replay.records if each.carried and each.paths and each.shape]
    carried = [each for each in carried if each.graph in chains]
    if not carried:
        return None
    state = max(carried, key=lambda each: each.bytes)
    path = min(state.paths, key=len)
    name, _, index = path.removesuffix("]").rpartition("[")
    if index.isdigit():  # such as an LSTM's pair
        statement = f"{name} = [each.detach() for each in {name}]"
    else:
        name = path
        statement = f"{name} = {name}.detach()"
    text = (
        f"`{name}` brings the graph of all earlier steps into each new one. Cut that link after each step with "
        f"`{statement}`, and drop `retain_graph=True`. Gradients then go back one step only."
    )
    linked = [each for each in replay.records if each.graph is state.graph and each.is_activation and each.backwards]
    return Remedy("detach", state.origin, text, ends={each: each.backwards[0].seconds for each in linked})


def retained_graphs(replay: Replay) -> Remedy | None:
    """Find activations that outlive the last backward pass that uses them."""
    still_needed = _chains(replay) | {each.graph for each in replay.awaiting_backward}
    used = [each for each in replay.records if each.is_activation and each.backwards]
    retained = [each for each in used if each.backwards[-1].retains and each.graph not in still_needed]
    stale = [each for each in retained if replay.at_peak[each] and each.backwards[-1].seconds < replay.peak_time]
    may_be_used_again = not replay.ending.finished and len({each.step for each in retained}) == 1
    if not stale or may_be_used_again:
        return None
    holder = holder_of_graphs(replay, stale)
    text = (
        f"This backward pass retains its graph, so {f'`{holder}`' if holder else 'its loss'} keeps the activations "
        "after their last use. Take `retain_graph=True` or `create_graph=True` out of the last `backward` of each step."
    )
    ends = {each: each.backwards[-1].seconds for each in retained}
    return Remedy("retain_graph", replay.largest(stale).backwards[-1].place, text, ends=ends)


def kept_graphs(replay: Replay) -> Remedy | None:
    """Find a variable that keeps results of several passes, and with them activations that nothing will use."""
    unused = _never_used(replay)
    holder = holder_of_graphs(replay, unused)
    stale = [each for each in unused if replay.at_peak[each] and is_kept_by(each, holder)]
    if len(by_pass(stale)) < LEAST_KEPT:
        return None
    origin = replay.largest(stale).origin
    text = (
        f"`{holder}` keeps results with their graphs, and so the activations of every pass. Put into it only "
        "numbers, as in `loss.item()`, or tensors without a graph, as in `out.detach()`."
    )
    places = {each.graph.place for each in stale if each.graph}
    ends: dict[Allocation, float] = {}
    for earlier, later in pairwise(by_pass(each for each in unused if each.graph and each.graph.place in places)):
        ends |= dict.fromkeys(earlier, later[-1].born)  # when the next pass takes over the loop's variables
    ends = {record: end for record, end in ends.items() if variable_of(holder) not in map(variable_of, record.paths)}
    return Remedy("kept losses", origin and line_that_mentions(holder, origin), text, ends=ends)


def float64(replay: Replay) -> Remedy | None:
    doubles = [each for each in replay.records if each.dtype == "float64"]
    first = next((each for each in doubles if each.place and each.shape), None)
    if first is None:
        return None
    text = (
        "Tensors are float64 from here on, which is NumPy's default and twice the size of float32. "
        "Unless you need that, make the data with `dtype=np.float32`, and drop any `.double()`."
    )
    return Remedy("float64", first.place, text, scales=dict.fromkeys(doubles, 1 / 2))


def holder_of_graphs(replay: Replay, activations: Iterable[Allocation]) -> str:
    """Return the name that keeps most of these activations at the peak, or "" if none is known to."""
    return commonest_holder(path for each in activations if replay.at_peak[each] for path in each.graph_paths)


def is_kept_by(activation: Allocation, holder: str) -> bool:
    return variable_of(holder) in map(variable_of, activation.graph_paths)


def by_pass(records: Iterable[Allocation]) -> list[list[Allocation]]:
    """Group tensors by the forward pass that made them."""
    groups: dict[tuple[Graph | None, int], list[Allocation]] = defaultdict(list)
    for record in records:
        groups[record.graph, record.step].append(record)
    return list(groups.values())


def _never_used(replay: Replay) -> list[Allocation]:
    """List the activations that no backward pass reached, or would have reached."""
    unreached = [each for each in replay.records if each.is_activation and not each.backwards]
    return [each for each in unreached if each not in replay.awaiting_backward]


def _chains(replay: Replay) -> set[Graph | None]:
    """Return the graphs that step after step adds to, and whose backward passes go through earlier steps again."""
    steps: dict[Graph | None, set[int]] = defaultdict(set)
    for record in replay.records:
        if record.carried and record.shape:
            steps[record.graph].add(record.step)
    used_again = {each.graph for each in replay.records if each.is_activation and len(each.backwards) > 1}
    return {graph for graph in used_again if len(steps[graph]) > 1}

"""Tensors that the user's variables hold: one that grows, and one that is no longer used."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...display import size
from .allocations import Allocation
from .naming import commonest_holder, variable_of
from .replay import Remedy, Replay, Span
from .source import line_that_mentions

LEAST_KEPT = 3
"""How many results of one line a variable must keep, to count as growing."""
_SMALL_SLICE = 0.5  # of its tensor
_JOINS = ("cat", "stack")
_KEEP_LESS = "Keep only what you need of each, such as a mean or an argmax, or write each to disk and let it go."


class Results(NamedTuple):
    """What one operator at one line made, time after time, and those of them that a variable keeps at the peak."""

    made: list[Allocation]
    kept: list[Allocation]
    variable: str

    @property
    def is_read_later(self) -> bool:
        return any(earlier.last_used > later.born for earlier, later in zip(self.kept, self.kept[2:]))


def unread_results(replay: Replay) -> Remedy | None:
    """Find a variable that grows by results which the code did not come back to."""
    return _kept_results(replay, [each for each in _growing(replay) if not each.is_read_later])


def results_with_graphs(replay: Replay) -> Remedy | None:
    """Find a variable that grows by unread results which were not even detached."""
    return _kept_results(replay, [each for each in _growing(replay) if each.kept[0].graph and not each.is_read_later])


def results_read_later(replay: Replay) -> Remedy | None:
    """Find a variable that grows by results which the code does use, so that keeping less takes some thought."""
    return _kept_results(replay, [each for each in _growing(replay) if each.is_read_later])


def _kept_results(replay: Replay, growing: Sequence[Results]) -> Remedy | None:
    if not growing:
        return None
    largest = max(growing, key=lambda each: replay.bytes_at_peak(each.kept))
    of_variable = [each for each in growing if each.variable == largest.variable]
    first = largest.kept[0]
    name = commonest_holder(path for each in largest.kept for path in each.paths)
    origin = max((each.kept[0] for each in of_variable), key=lambda each: each.born).origin
    place = origin and line_that_mentions(name, origin)
    ends: dict[Allocation, float] = {}
    for series in of_variable:
        ends |= _until_replaced(replay, series.made)

    if first.viewed_bytes <= _SMALL_SLICE * first.bytes:
        text = (
            f"`{name}` holds slices of {size(first.viewed_bytes)}, and each keeps its whole tensor of "
            f"{size(first.bytes)} alive. Keep a copy of the slice instead: add `.clone()`."
        )
        copies = [Span(None, first.viewed_bytes, each.born, each.died) for each in largest.made]
        return Remedy("slices", place, text, ends=ends, added=copies)

    is_data = not first.computed and first.part == "other"
    growth = sum(each.kept[0].bytes for each in of_variable)
    remedy = "Make or load each only when it is needed." if is_data else _KEEP_LESS
    text = f"`{name}` grows by {size(growth)} each time, and keeps all of it. {remedy}"
    joined = [each for each in replay.records if _is_joined(each) and each.bytes >= len(largest.kept) * first.bytes]
    return Remedy("kept results", place, text, scales=dict.fromkeys(joined, 0), ends=ends)


def growing_tensor(replay: Replay) -> Remedy | None:
    """Find a variable that is joined to more rows again and again, as in `rows = torch.cat([rows, more])`."""
    for made in _by_operator(filter(_is_joined, replay.records)):
        grows = len(made) >= LEAST_KEPT and all(earlier.bytes < later.bytes for earlier, later in pairwise(made[:-1]))
        name = commonest_holder(path for each in made for path in each.paths)
        if not grows or not name or not replay.bytes_at_peak(made):
            continue
        growth = made[1].bytes - made[0].bytes
        grown = f"`{name}` grows by {size(growth)} each time, and exists twice while it is copied."
        whole = Span(None, made[-1].bytes, made[0].born, math.inf)
        gone = dict.fromkeys(made, 0.0)
        remedies = [Remedy("kept results", made[0].place, f"{grown} {_KEEP_LESS}", scales=gone)]
        if replay.ending.finished:  # so its final size is known
            text = f"{grown} Make it once, with `torch.empty` at its full size, and write each part into its rows."
            remedies.insert(0, Remedy("preallocate", made[0].place, text, scales=gone, added=[whole]))
        return replay.mildest(remedies)
    return None


def idle_variables(replay: Replay) -> Remedy | None:
    """Find the variables whose tensors were last used before the line of the peak first ran."""
    if not replay.at_peak:
        return None
    origin = max(replay.at_peak, key=lambda each: each.born).origin
    first_ran = min((each.born for each in replay.records if each.born and each.origin == origin), default=0.0)

    def is_idle(record: Allocation) -> bool:
        is_a_result = record.born and not record.last_used and record.part == "other"
        is_done_with = record.computed_with_until < first_ran and not record.is_saved_at(first_ran)
        return is_done_with and not is_a_result

    by_variable: dict[str, list[Allocation]] = defaultdict(list)
    for record in replay.at_peak:
        for variable in set(map(variable_of, record.paths)):
            by_variable[variable].append(record)
    idle = {name for name, records in by_variable.items() if all(map(is_idle, records))} - replay.ending.ahead
    freed = [each for each in replay.at_peak if each.paths and idle.issuperset(map(variable_of, each.paths))]
    freed = [each for each in freed if each.shape]
    if not freed:
        return None
    names = ", ".join(sorted({variable_of(path) for each in freed for path in each.paths}))
    text = (
        f"From this line on, nothing uses the {size(replay.bytes_at_peak(freed))} in `{names}`. Unless later code "
        f"needs that, run `del {names}` before this line, and before any loop that it is in."
    )
    return Remedy("del", origin, text, ends=dict.fromkeys(freed, first_ran))


def ends_without_graphs(replay: Replay, activations: Sequence[Allocation]) -> dict[Allocation, float]:
    """Return when each of some activations would be freed if only variables held it."""
    ends = {each: each.computed_with_until for each in activations}
    for made in _by_operator(activations):
        if any(each.paths for each in made):
            ends |= {earlier: max(ends[earlier], later.born) for earlier, later in pairwise(made)}
            del ends[made[-1]]
    for record in kept_by_growing(replay):
        ends.pop(record, None)
    return ends


def kept_by_growing(replay: Replay) -> set[Allocation]:
    """Return the results that variables collect, which take as much in all whatever the size of each."""
    return {record for series in _growing(replay) for record in series.made}


def _by_operator(records: Iterable[Allocation]) -> list[list[Allocation]]:
    """Group tensors by the line, the module and the operator that made them."""
    groups: dict[object, list[Allocation]] = defaultdict(list)
    for record in records:
        is_unknown_weight = record.part == "weights" and not record.owner
        if record.born and not is_unknown_weight:
            groups[record.origin, record.place, record.name, record.part].append(record)
    return list(groups.values())


def _growing(replay: Replay) -> Iterator[Results]:
    for made in _by_operator(replay.records):
        named = [each for each in made if each.paths and replay.at_peak[each]]
        variable = variable_of(commonest_holder(path for each in named for path in each.paths))
        kept = [each for each in named if variable in map(variable_of, each.paths)]
        if len(kept) >= LEAST_KEPT:
            yield Results(made, kept, variable)


def _until_replaced(replay: Replay, made: Sequence[Allocation]) -> dict[Allocation, float]:
    """Return when each tensor would be freed if a variable kept only the newest. A backward pass may need it longer."""
    ends = {}
    for earlier, later in pairwise(made):
        if earlier not in replay.awaiting_backward:
            ends[earlier] = max([math.nextafter(later.born, math.inf), *(each.seconds for each in earlier.backwards)])
    return ends


def _is_joined(record: Allocation) -> bool:
    return record.operation in _JOINS and record.is_outside_models

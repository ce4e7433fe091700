"""Allowing for the part of the code that never ran, with tensors that stand in for those that it would have made."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .allocations import Allocation
from .replay import Ending, Replay

_MOST_REPEATS = 16
_TICK = 1e-6  # seconds


def never_made(records: Sequence[Allocation], ending: Ending) -> list[Allocation]:
    """Estimate what the rest of the step would have added to the tensors that were alive when one was refused."""
    refused = ending.refused
    if refused is None:
        return []
    alive = [each for each in records if each.died == math.inf]
    if refused.owner == "update":
        return list(_rest_of_update(alive, refused))
    found = [] if refused.made_in_backward else _rest_of_forward(alive, refused, ending)
    awaiting = Replay.of([*records, *found], ending).awaiting_backward
    if not awaiting and not refused.made_in_backward:
        return found
    end = max(each.born for each in [refused, *found])
    largest = refused if refused.made_in_backward else max(awaiting, key=lambda each: each.bytes)
    for _ in range(2):  # its gradient, and the one that is computed from that
        found.append(replace(largest, born=end, made_in_backward=True, graph=None, saved=[], paths=()))
    return [*found, *_missing(alive, refused, "gradients", end), *_missing(alive, refused, "optimizer", end)]


def _rest_of_forward(alive: Sequence[Allocation], refused: Allocation, ending: Ending) -> list[Allocation]:
    """Return the refused tensor, and those of the modules that have not run, which are taken to be like the others."""
    seen = [each for each in alive if each.is_activation and refused.call and each.call is refused.call]
    coming = [refused, refused]  # the second is for the result of whatever reads it
    times_more = 1 / ending.share_of_model - 1
    repeats = min(math.ceil(times_more), _MOST_REPEATS)
    for _ in range(repeats if refused.call and refused.graph else 0):
        assert refused.call
        call = replace(refused.call)  # of its own, so that each repeat has blocks of its own
        scale = times_more / repeats
        coming += [replace(each, bytes=round(scale * each.bytes), call=call) for each in [*seen, refused]]
    coming += _scores([*seen, refused], ending.widest_layer)

    # They come one after another, and each is read by the next.
    found = []
    for index, record in enumerate(coming):
        born = refused.born + index * _TICK
        saved = [born] if record.graph else []
        found.append(replace(record, born=born, last_used=born + 1.5 * _TICK, saved=saved, paths=()))
    return found


def _scores(seen: Sequence[Allocation], layer: tuple[int, int] | None) -> list[Allocation]:
    """Return the result of the widest layer still to run, such as a language model's logits, and its softmax."""
    inputs = [each for each in seen if layer and each.batched and each.shape[-1:] == layer[:1]]
    if not inputs or not layer:
        return []
    hidden = inputs[-1]
    width, outputs = layer
    shape = (*hidden.shape[:-1], outputs)
    scores = replace(hidden, bytes=hidden.bytes * outputs // width, shape=shape, owner="rest")
    return [scores, scores]


def _rest_of_update(alive: Sequence[Allocation], refused: Allocation) -> Iterator[Allocation]:
    yield from _missing(alive, refused, "optimizer", refused.born)
    largest = max([refused, *(each for each in alive if each.trained)], key=lambda each: each.bytes)
    for _ in range(2):  # such as the root of an average, and the quotient
        yield replace(refused, bytes=largest.bytes, shape=largest.shape)


def _missing(alive: Sequence[Allocation], refused: Allocation, part: str, born: float) -> Iterator[Allocation]:
    """Yield the gradients, or the optimizer's state, that did not exist yet."""
    weights = [each for each in alive if each.trained]
    sizes = [each.bytes * (1 if part == "gradients" else each.moments or 0) for each in weights]
    existing = sum(each.bytes for each in alive if each.part == part)
    for weight, count in zip(weights, sizes):
        missing = round(count * (1 - existing / sum(sizes))) if count else 0
        if missing > 0:
            yield Allocation(missing, weight.shape, weight.dtype, part, weight.owner, born, place=refused.place)

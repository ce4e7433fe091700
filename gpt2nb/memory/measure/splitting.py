"""Work that could be done a piece at a time: passes, a batch, the logits, or one huge result."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ...display import counted, size
from .allocations import Allocation, Place
from .lines import Line
from .mistakes import by_pass, holder_of_graphs
from .replay import Remedy, Replay, Span
from .source import line_that_mentions
from .variables import LEAST_KEPT, kept_by_growing

_USUAL_MICRO_BATCHES = 4
_USUAL_CHUNKS = 8
_MANY_CLASSES = 1000
_MODEL_PARTS = ("weights", "gradients", "optimizer")
_LARGE_SHARE = 1 / 16  # of the largest tensor, for another to be cut into chunks with it


def summed_losses(replay: Replay) -> Remedy | None:
    """Find several passes, each with a loss of its own, whose graphs all wait for one backward pass."""
    waiting = [each for each in replay.at_peak if each.is_activation and replay.is_trained(each)]
    losses = {each.graph: each for each in replay.records if each.graph and each.shape == ()}
    waiting = [each for each in waiting if each.graph in losses]
    if not waiting:
        return None
    largest = replay.largest(waiting)
    alike = [each for each in replay.records if each.is_activation and _began_alike(each, largest)]
    alike = [each for each in alike if each.graph in losses and replay.is_trained(each)]
    if len({each.graph for each in alike if replay.at_peak[each] and each.step == largest.step}) < LEAST_KEPT:
        return None
    holder = holder_of_graphs(replay, waiting)
    text = (
        f"{f'`{holder}`' if holder else 'A sum of losses'} keeps the graph of every pass until one backward pass. Call "
        "`backward` on each loss as soon as it is computed, with any weight that it has in the sum, and keep only "
        "`loss.item()`. The gradients add up to the same."
    )
    ends: dict[Allocation, float] = {}
    for earlier, later in pairwise(by_pass(alike)):
        if earlier[0].step == later[0].step:
            ends |= dict.fromkeys(earlier, later[0].born)
    added_up, summed = _summed_gradients(replay)
    place = largest.origin and line_that_mentions(holder, largest.origin)
    return Remedy("summed losses", place, text, ends=ends | added_up, added=[summed])


def _began_alike(first: Allocation, second: Allocation) -> bool:
    return bool(first.graph and second.graph and first.graph.place == second.graph.place)


def large_batch(replay: Replay) -> Remedy | None:
    """Find the tensors that grow with the batch, of training or of evaluation, whichever has more at the peak."""
    kept = kept_by_growing(replay)
    batched = [each for each in replay.records if _grows_with_batch(each) and each not in kept]
    at_peak = [each for each in batched if replay.at_peak[each] and (each.call or each.graph)]
    if not at_peak:
        return None
    largest = replay.largest(at_peak)
    rows = largest.call.rows if largest.call else largest.shape[0]
    trained_calls = {each.call for each in batched if each.call and replay.is_trained(each)}

    def is_of_training(record: Allocation) -> bool:
        return replay.is_trained(record) or record.call in trained_calls

    trains = is_of_training(largest)
    batched = [each for each in batched if is_of_training(each) == trains]
    if rows < 2 or (not trains and not largest.call):
        return None
    place = largest.call.place if largest.call else largest.place
    splits = replay.splits(rows, _USUAL_MICRO_BATCHES)
    if not trains:
        inner = [each for each in batched if each.last_used or each.died < math.inf or not replay.ending.finished]
        return replay.mildest(_in_parts(inner, place, rows, part) for part in splits)
    summed = replay.mildest(_accumulated(replay, batched, place, rows, part) for part in splits)
    if replay.after(summed).fits:
        return summed
    smaller = replay.mildest(_smaller(batched, place, rows, part) for part in splits)  # which sums no gradients
    return smaller if replay.after(smaller).fits else summed


def _in_parts(batched: Sequence[Allocation], place: Place | None, rows: int, part: int) -> Remedy:
    text = (
        f"This runs {rows:,} items at once. Run {part:,} at a time, as far as the last result that you need, and join "
        "those results with `torch.cat`."
    )
    return Remedy("micro-batch", place, text, scales=dict.fromkeys(batched, part / rows))


def _accumulated(replay: Replay, batched: Sequence[Allocation], place: Place | None, rows: int, part: int) -> Remedy:
    count = math.ceil(rows / part)
    text = (
        f"Split the batch of {rows:,} into {count:,} micro-batches of {part:,}, and run one at a time. Divide each "
        f"loss by {count:,}, call `backward` on it, and step once after all. "
        f"In `finetune` and `train`, that is `micro_batch={part}`."
    )
    ends, summed = _summed_gradients(replay)
    return Remedy("micro-batch", place, text, dict.fromkeys(batched, part / rows), ends, [summed])


def _smaller(batched: Sequence[Allocation], place: Place | None, rows: int, part: int) -> Remedy:
    text = f"Use a batch of {part:,}, not {rows:,}. That changes what is learned, as each step sees less."
    return Remedy("smaller batch", place, text, scales=dict.fromkeys(batched, part / rows))


def _grows_with_batch(record: Allocation) -> bool:
    is_of_a_pass = record.graph or record.made_in_backward or record.call
    is_of_the_model = record.part in _MODEL_PARTS or record.owner == "update"
    is_passing = record.born and record.shape and record.owner != "input" and not is_of_the_model
    has_the_rows = not record.call or not record.call.rows or math.prod(record.shape) % record.call.rows == 0
    return bool(is_of_a_pass and is_passing and record.batched and has_the_rows)


def huge_result(replay: Replay) -> Remedy | None:
    """Find the largest tensors that the user's own lines compute, which could be computed a few rows at a time."""
    own = [each for each in replay.records if each.is_outside_models and each.born and each.part == "other"]
    at_peak = [each for each in own if replay.at_peak[each] and math.prod(each.shape) > 1]
    if not at_peak:
        return None
    largest = replay.largest([each for each in at_peak if each.computed] or at_peak)
    rows = next(length for length in largest.shape if length > 1)
    large = [each for each in own if rows in each.shape and each.bytes >= _LARGE_SHARE * largest.bytes]
    places = {each.place for each in large if each.computed == largest.computed}
    large = [each for each in large if each.place in places]  # and not the data that those lines work on
    if any(each.call and each.operation == "log_softmax" for each in large):  # which `full_logits` deals with
        return None
    forward = [each for each in large if not each.made_in_backward] or large
    largest = max(forward, key=lambda each: each.bytes)
    first = forward[0].place
    last = forward[-1].place
    span = "This line makes" if last in (first, None) else f"From here to {Line.at(last).place}, the code makes"
    shape = " × ".join(f"{length:,}" for length in largest.shape)
    found = f"{span} tensors of up to {shape} numbers, or {size(largest.bytes)}."
    trains = any(replay.is_trained(each) for each in large)
    saving = " Run each chunk under `torch.utils.checkpoint.checkpoint`, or autograd keeps them all." if trains else ""
    result = forward[-1] if forward[-1].died == math.inf and replay.ending.finished else None

    def remedies() -> Iterator[Remedy]:
        if result and not trains:  # which the code may want whole
            whole = Span(None, result.bytes, forward[0].born, math.inf)
            for part in replay.splits(rows, _USUAL_CHUNKS):
                text = f"{found} Compute {part:,} of the {rows:,} rows at a time, each into its part of one result."
                yield Remedy("chunks", first, text, scales=dict.fromkeys(large, part / rows), added=[whole])
        for part in replay.splits(rows, _USUAL_CHUNKS):
            text = (
                f"{found} Work on {part:,} of the {rows:,} rows at a time. Reduce each chunk to what you need of it, "
                f"and join only that.{saving}"
            )
            yield Remedy("chunks", first, text, scales=dict.fromkeys(large, part / rows))

    return replay.mildest(remedies())


def full_logits(replay: Replay) -> Remedy | None:
    """Find a loss over many classes, whose scores exist several times over."""
    softmaxes = [each for each in replay.records if each.operation == "log_softmax" and len(each.shape) > 1]
    softmaxes = [each for each in softmaxes if each.shape[-1] >= _MANY_CLASSES]
    if not softmaxes:
        return None
    largest = max(softmaxes, key=lambda each: each.bytes)
    classes = largest.shape[-1]
    positions = math.prod(largest.shape[:-1])
    if positions < _USUAL_CHUNKS:
        return None
    logits = [each for each in replay.records if _grows_with_batch(each) and each.shape[-1:] == (classes,)]
    # Each chunk makes a gradient for the output layer, beside their sum.
    head = max((each.bytes for each in replay.records if each.part == "gradients" and classes in each.shape), default=0)
    summed = [Span(None, 2 * head, each.born, each.died) for each in softmaxes]
    saving = ", each under `torch.utils.checkpoint.checkpoint`" if replay.is_trained(largest) else ""

    def remedy(part: int) -> Remedy:
        text = (
            f"The loss holds {classes:,} scores for each of {positions:,} positions, several times over. Run the "
            f"output layer and the loss on {counted(part, 'position')} at a time{saving}, and add up the losses. "
            "`finetune` always works in chunks."
        )
        return Remedy("logits", largest.place, text, dict.fromkeys(logits, part / positions), added=summed)

    return replay.mildest(map(remedy, replay.splits(positions, _USUAL_CHUNKS)))


def _summed_gradients(replay: Replay) -> tuple[dict[Allocation, float], Span]:
    """Return what accumulating does to gradients: each is freed once it is added, and their sum always exists."""
    gradients = [each for each in replay.records if each.part == "gradients"]
    # A tied weight has earlier gradients too, which wait for its last.
    last = list({(each.owner, each.shape, each.step): each for each in gradients}.values())
    last.sort(key=lambda each: each.born)
    total = Replay.of(last, replay.ending).peak
    ends = {each: later.born for each, later in zip(last, last[2:])}
    return ends | {each: 0.0 for each in last if not each.born}, Span(None, total, 0, math.inf)

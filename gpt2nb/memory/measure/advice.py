"""What to change? Findings from a profile, each priced by replaying the tensors as they would be after the change."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...display import MiB, html_text, size
from .allocations import Allocation, Place, block_of
from .lines import Line

# A mistake is always worth mending. A trade costs time or changes the result, so it must save more.
_MISTAKE_SHARE = 0.1  # of the peak
_MISTAKE_BYTES = MiB
_TRADE_SHARE = 0.3
_TRADE_BYTES = 64 * MiB
_MOST_ADVICE = 3

_MICRO_BATCHES = 4
_CHUNKS = 8
_MANY_CLASSES = 1000


@dataclass(frozen=True)
class Advice:
    """One change, the line to make it at, and the bytes by which it alone would lower the peak."""

    kind: str
    line: Line
    change: str
    bytes: int

    def __str__(self) -> str:
        return f"To save {size(self.bytes)} at {self.line.place}: {self.change}"

    def html(self) -> str:
        """Return the advice as HTML, with the words between backquotes set as code."""
        pieces = [html_text(piece) for piece in self.change.split("`")]
        code = '<span style="font-family:monospace;background:#8882">{}</span>'
        change = "".join(code.format(piece) if index % 2 else piece for index, piece in enumerate(pieces))
        return (
            '<div style="margin-top:8px;padding:2px 10px;border-left:4px solid #009E73;overflow-wrap:anywhere">'
            f"<b>To save {size(self.bytes)}</b> at {html_text(self.line.place)}: "
            f"{code.format(html_text(self.line.text.strip()))}<div>{change}</div></div>"
        )


class Span(NamedTuple):
    """Some bytes, and when they are taken."""

    bytes: float
    born: float
    died: float


class Finding(NamedTuple):
    """A change as it would affect the tensors: those in `removed` go, and the spans in `added` take their place."""

    place: Place | None
    change: str
    removed: Sequence[Allocation]
    added: Iterable[Span]


class Evidence(NamedTuple):
    allocations: Sequence[Allocation]
    at_peak: Sequence[Allocation]
    peak_time: float
    failed: bool


def advise(allocations: Sequence[Allocation], peak_time: float, failed: bool, out_of_memory: bool) -> list[Advice]:
    """Return the mistakes that cost much memory or, if there are none, the trades that would save much."""
    at_peak = [each for each in allocations if each.born <= peak_time < each.died]
    evidence = Evidence(allocations, at_peak, peak_time, failed)
    peak = sum(each.bytes for each in at_peak)
    if peak < _MISTAKE_BYTES:
        return []
    mistakes = _priced(_MISTAKES, evidence, peak, least=max(_MISTAKE_SHARE * peak, _MISTAKE_BYTES))
    if mistakes:
        return mistakes
    least = _MISTAKE_SHARE * peak if out_of_memory else max(_TRADE_SHARE * peak, _TRADE_BYTES)
    trades = _priced(_TRADES, evidence, peak, least)
    return sorted(trades, key=lambda advice: -advice.bytes)[:_MOST_ADVICE]


def _priced(
    rules: Mapping[str, Callable[[Evidence], Finding | None]], evidence: Evidence, peak: int, least: float
) -> list[Advice]:
    """Try each rule, and return the findings that save at least so many bytes."""
    found = []
    for kind, rule in rules.items():
        finding = rule(evidence)
        if finding is None or finding.place is None:
            continue
        removed = set(finding.removed)
        kept = [_span(each) for each in evidence.allocations if each not in removed]
        saving = peak - _peak([*kept, *finding.added])
        if saving >= least:
            found.append(Advice(kind, Line.at(finding.place), finding.change, saving))
    return found


def _span(allocation: Allocation) -> Span:
    return Span(allocation.bytes, allocation.born, allocation.died)


def _shrunk(allocations: Iterable[Allocation], times: int) -> list[Span]:
    return [Span(each.bytes / times, each.born, each.died) for each in allocations]


def _ended(allocation: Allocation, by: float) -> Span:
    return Span(allocation.bytes, allocation.born, min(by, allocation.died))


def _peak(spans: Sequence[Span]) -> int:
    sizes, births, deaths = np.array(spans, float).reshape(-1, 3).T
    times = np.concatenate([deaths, births])
    changes = np.concatenate([-sizes, sizes])
    return round(changes[np.argsort(times, kind="stable")].cumsum().max(initial=0))


def _place_of_call(allocations: Sequence[Allocation]) -> Place | None:
    """Return the line that called the model which made the largest of these tensors, or else that tensor's line."""
    largest = max(allocations, key=lambda each: each.bytes)
    return (largest.call and largest.call.place) or largest.place


def _activations(allocations: Iterable[Allocation]) -> list[Allocation]:
    """Return the tensors that a forward pass made and saved."""
    return [each for each in allocations if each.graph and each.saved and each.born]


# Mistakes


def _kept_losses(evidence: Evidence) -> Finding | None:
    """Find graphs that are still alive, and of no more use, after the next loss was computed."""

    def end_of_use(activation: Allocation) -> float:
        """Return when the next loss takes over the variable, unless a backward pass comes after that."""
        next_loss = activation.forward_pass.next_loss if activation.forward_pass else math.inf
        return next_loss if activation.backward_at < next_loss else math.inf

    stale = [each for each in _activations(evidence.at_peak) if end_of_use(each) < evidence.peak_time]
    losses = [each for each in evidence.at_peak if each.graph and each.shape == ()]
    if len({each.forward_pass for each in stale}) < 2 or not losses:
        return None
    change = (
        "Each loss from this line is kept with its graph, which holds all its activations. "
        "Keep only the number: add up or append `loss.item()`. To train on several losses, call `backward` on each."
    )
    changed = _activations(evidence.allocations)
    first_loss = min(losses, key=lambda each: each.born)
    return Finding(first_loss.place, change, changed, [_ended(each, end_of_use(each)) for each in changed])


def _evaluation_with_gradients(evidence: Evidence) -> Finding | None:
    """Find activations that no backward pass ever used."""
    activations = _activations(evidence.allocations)
    unused = [each for each in activations if not each.backward_at]
    if evidence.failed and unused:  # then the last pass may have been on its way to one
        last_pass = max(activations, key=lambda each: each.born).forward_pass
        unused = [each for each in unused if each.forward_pass is not last_pass or _is_evaluation(each)]
    at_peak = list(set(unused).intersection(evidence.at_peak))
    if not at_peak:
        return None
    change = (
        "Autograd saved activations here, and no backward pass used them. "
        "If this is evaluation, put it under `with torch.no_grad():`."
    )
    return Finding(_place_of_call(at_peak), change, unused, [_ended(each, each.last_used) for each in unused])


def _is_evaluation(allocation: Allocation) -> bool:
    return allocation.call is not None and not allocation.call.training


def _float64(evidence: Evidence) -> Finding | None:
    doubles = [each for each in evidence.allocations if each.dtype == "float64"]
    with_a_place = [each for each in doubles if each.place and each.shape]
    if not with_a_place:
        return None
    change = (
        "Tensors are float64 from here on, which is NumPy's default and twice the size of float32. "
        "Unless you need that, make the data with `dtype=np.float32`, and drop any `.double()`."
    )
    first = min(with_a_place, key=lambda each: each.born)
    return Finding(first.place, change, doubles, _shrunk(doubles, 2))


# Trades


def _grows_with_batch(allocation: Allocation) -> bool:
    is_of_a_pass = allocation.graph or allocation.made_in_backward or allocation.call
    return bool(is_of_a_pass and allocation.batched and allocation.born and allocation.owner not in ("update", "input"))


def _large_batch(evidence: Evidence) -> Finding | None:
    at_peak = [each for each in evidence.at_peak if _grows_with_batch(each) and each.shape]
    if not at_peak:
        return None
    largest = max(at_peak, key=lambda each: each.bytes)
    rows = largest.call.rows if largest.call else largest.shape[0]
    count = min(_MICRO_BATCHES, rows)
    if count < 2:
        return None
    change = (
        f"Split the batch into {count} micro-batches, and run one at a time. In training, divide each loss by {count}, "
        "call `backward` on it, and step once after all. "
        f"In `finetune` and `train`, that is `micro_batch={math.ceil(rows / count)}`."
    )
    batched = [each for each in evidence.allocations if _grows_with_batch(each)]
    # The gradients then exist during every forward pass, and each new one exists for a moment beside its sum.
    gradients = [each for each in evidence.allocations if each.part == "gradients"]
    all_gradients = _peak([_span(each) for each in gradients])
    one_more = max((each.bytes for each in gradients), default=0)
    is_summed_already = len({each.owner for each in gradients if not each.born}) > 0
    summed = Span(all_gradients + (0 if is_summed_already else one_more), 0, math.inf)
    return Finding(_place_of_call(at_peak), change, [*batched, *gradients], [*_shrunk(batched, count), summed])


def _deep_stack(evidence: Evidence) -> Finding | None:
    """Find activations that only one numbered block uses, which recomputing that block would not keep."""
    by_block: dict[object, list[Allocation]] = defaultdict(list)
    for activation in _activations(evidence.allocations):
        block = block_of(activation.owner)
        if block != "other" and block == block_of(activation.last_user) and activation.saved[0] <= activation.last_used:
            by_block[block, activation.forward_pass].append(activation)
    inner = [each for group in by_block.values() for each in group]
    at_peak = list(set(inner).intersection(evidence.at_peak))
    if not at_peak:
        return None
    spans = [_ended(each, each.last_used) for each in inner]
    for group in by_block.values():
        recomputed_at = min(each.backward_at or math.inf for each in group)
        spans += [Span(each.bytes, recomputed_at, each.died) for each in group if recomputed_at < each.died]
    blocks = len({block_of(each.owner) for each in inner})
    change = (
        f"Keep only the input of each of the {blocks} blocks, and compute the rest again in the backward pass, which "
        "takes about a third more time: `x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)`. "
        "In `finetune`, that is `recompute=`."
    )
    return Finding(_place_of_call(at_peak), change, inner, spans)


def _full_logits(evidence: Evidence) -> Finding | None:
    def is_over_many_classes(allocation: Allocation) -> bool:
        return (
            allocation.operation == "log_softmax"
            and len(allocation.shape) > 1
            and allocation.shape[-1] >= _MANY_CLASSES
        )

    softmaxes = list(filter(is_over_many_classes, evidence.allocations))
    if not softmaxes:
        return None
    largest = max(softmaxes, key=lambda each: each.bytes)
    classes = largest.shape[-1]
    positions = math.prod(largest.shape[:-1])
    if positions < _CHUNKS:
        return None
    logits = [each for each in evidence.allocations if _grows_with_batch(each) and each.shape[-1:] == (classes,)]
    # Each chunk makes a gradient for the output layer, beside their sum.
    heads = [each.bytes for each in evidence.allocations if each.part == "gradients" and classes in each.shape]
    summed = [Span(2 * max(heads, default=0), each.born, each.died) for each in softmaxes]
    change = (
        f"The loss holds {classes:,} scores for each of {positions:,} positions, several times over. Run the output "
        f"layer and the loss on {_CHUNKS} chunks of the positions, each under `torch.utils.checkpoint.checkpoint`, "
        "and add up the losses. `finetune` always works in chunks."
    )
    return Finding(largest.place, change, logits, [*_shrunk(logits, _CHUNKS), *summed])


def _optimizer_state(evidence: Evidence) -> Finding | None:
    """Find running averages that are as large as their matrices."""

    def is_moment(allocation: Allocation) -> bool:
        is_state = allocation.part == "optimizer" and allocation.owner != "update"
        is_matrix = sum(size > 1 for size in allocation.shape[-2:]) == 2
        return is_state and is_matrix and not allocation.owner.endswith(".master")

    moments = list(filter(is_moment, evidence.allocations))
    place = next((each.place for each in moments if each.place), None)
    change = (
        "The optimizer keeps averages as large as the weights. `torch.optim.Adafactor` keeps one number for each row "
        'and column, but changes what is learned. In `finetune` and `train`, that is `optimizer="adafactor"`.'
    )
    return Finding(place, change, moments, [])


_MISTAKES = {"kept losses": _kept_losses, "no_grad": _evaluation_with_gradients, "float64": _float64}
_TRADES = {
    "micro-batch": _large_batch,
    "recomputation": _deep_stack,
    "logits": _full_logits,
    "optimizer": _optimizer_state,
}

"""What to change? Each remedy is priced by a replay, and those that make the code fit come first."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...display import MiB, html_text, size
from ..parts import sizes_apart
from . import mistakes, splitting, trades, variables
from .allocations import Allocation
from .cuda import DEFRAGMENT
from .lines import Line
from .replay import Ending, Remedy, Replay
from .unseen import never_made

Rule = Callable[[Replay], Remedy | None]

# A mistake is always worth mending. A trade costs time or changes the result, so it must save more.
_MISTAKE_SHARE = 0.1  # of the peak
_MISTAKE_BYTES = MiB
_TRADE_SHARE = 0.3
_TRADE_BYTES = 64 * MiB
_HELPFUL_SHARE = 0.03  # for one of several changes
_CLOSE_SHARE = 0.95  # of the limit, above which a replay cannot promise a fit
_MOST_ADVICE = 3
_MOST_TOGETHER = 4

_MISTAKES: list[Rule] = [
    mistakes.unused_graphs,
    mistakes.carried_state,
    mistakes.retained_graphs,
    mistakes.kept_graphs,
    mistakes.float64,
]
_GROWTH: list[Rule] = [variables.unread_results, variables.growing_tensor]
"""These count as mistakes once memory has run out: what else is saved, they would take in the end."""
_TRADES: list[Rule] = [
    variables.idle_variables,
    splitting.summed_losses,
    trades.weights_not_updated,
    trades.attention_matrix,
    splitting.large_batch,
    splitting.full_logits,
    splitting.huge_result,
    trades.deep_stack,
    variables.results_read_later,
    trades.optimizer_state,
    trades.wide_weights,
]
"""The mildest first."""
_UNASKED: list[Rule] = [
    variables.results_with_graphs,
    trades.attention_matrix,
    splitting.large_batch,
    splitting.full_logits,
    trades.deep_stack,
    trades.optimizer_state,
]
"""What is offered for code that did not run out of memory. The other trades would fault what it means to keep."""
_SIZED: list[Rule] = [splitting.large_batch, splitting.full_logits, splitting.huge_result]
"""These cut the work as finely as the limit demands."""


@dataclass(frozen=True)
class Advice:
    """One change, the line to make it at, and the bytes by which it would lower the peak."""

    kind: str
    line: Line
    change: str
    bytes: int
    enough: bool | None = None
    """Whether this change alone makes the code fit, or None if it did not run out of memory under a known limit."""
    along_with: tuple[str, ...] = ()
    """The kinds of the other changes with which it does fit."""
    verdict: str = ""
    """Those two in words."""

    def __str__(self) -> str:
        return f"To save {size(self.bytes)} at {self.line.place}: {self.change} {self.verdict}".rstrip()

    def html(self) -> str:
        """Return the advice as HTML, with the words between backquotes set as code."""
        pieces = [html_text(piece) for piece in self.change.split("`")]
        code = '<span style="font-family:monospace;background:#8882">{}</span>'
        change = "".join(code.format(piece) if index % 2 else piece for index, piece in enumerate(pieces))
        colour = "#E69F00" if self.enough is False else "#009E73"
        return (
            f'<div style="margin-top:8px;padding:2px 10px;border-left:4px solid {colour};overflow-wrap:anywhere">'
            f"<b>To save {size(self.bytes)}</b> at {html_text(self.line.place)}: "
            f"{code.format(html_text(self.line.text.strip()))}<div>{change}</div>"
            f"<div><i>{html_text(self.verdict)}</i></div></div>"
        )


class _Priced(NamedTuple):
    """A rule's remedy, with the tensors before and after it."""

    rule: Rule
    remedy: Remedy
    before: Replay
    after: Replay

    @property
    def saving(self) -> int:
        return self.before.peak - self.after.peak

    @property
    def relief(self) -> float:
        """What it saves at the moment of the peak, even if another moment is then as high."""
        return self.before.peak - self.after.level_at(self.before.peak_time)

    def advice(self, saving: int, enough: bool | None = None, others: Iterable[str] = (), verdict: str = "") -> Advice:
        assert self.remedy.place
        line = Line.at(self.remedy.place)
        return Advice(self.remedy.kind, line, self.remedy.text, saving, enough, tuple(others), verdict)


def advise(allocations: Sequence[Allocation], ending: Ending) -> list[Advice]:
    """Return the changes that would make the code fit or, if it did fit, those that would save much."""
    replay = Replay.of([*allocations, *never_made(allocations, ending)], ending)
    if replay.peak < _MISTAKE_BYTES:
        return []
    if ending.limit and not replay.fits:
        return [*_fragmentation(ending), *_to_fit(replay)]
    return [*_fragmentation(ending), *_to_save(replay)]


def _priced(rules: Iterable[Rule], replay: Replay) -> Iterator[_Priced]:
    for rule in rules:
        remedy = rule(replay)
        if remedy and remedy.place:
            yield _Priced(rule, remedy, replay, replay.after(remedy))


def _mistakes(replay: Replay) -> list[_Priced]:
    rules = _MISTAKES + _GROWTH if replay.ending.out_of_memory else _MISTAKES
    least = max(_MISTAKE_SHARE * replay.peak, _MISTAKE_BYTES)
    return [each for each in _priced(rules, replay) if each.saving >= least]


def _to_save(replay: Replay) -> list[Advice]:
    """Return the mistakes that cost much memory or, if there are none, the trades that would save much."""
    ending = replay.ending
    found = _mistakes(replay)
    is_within_budget = ending.budget and not ending.out_of_memory
    least = _MISTAKE_SHARE * replay.peak if ending.out_of_memory else max(_TRADE_SHARE * replay.peak, _TRADE_BYTES)
    if not found and not is_within_budget and replay.peak >= least:
        rules = _TRADES if ending.out_of_memory else _UNASKED
        found = [each for each in _priced(rules, replay) if each.saving >= least]
        found.sort(key=lambda each: -each.saving)
    return [each.advice(each.saving) for each in found[:_MOST_ADVICE]]


def _to_fit(replay: Replay) -> list[Advice]:
    """Return the changes that are each enough or, if there are none, those to make together."""
    found = _mistakes(replay) or list(_priced(_TRADES, replay))
    enough = [each for each in found if each.after.fits]
    if enough:
        enough.sort(key=lambda each: _is_close(each.after))
        return [each.advice(each.saving, True, (), _verdict("Enough", each.after)) for each in enough[:_MOST_ADVICE]]

    steps = _combined(replay)
    if not steps:
        return []
    end = steps[-1].after
    all_changes = "both changes" if len(steps) == 2 else f"all {len(steps)} changes"
    if len(steps) == 1:
        verdict = _verdict("Not enough, and no other change is known", end)
    elif end.fits:
        verdict = _verdict(f"Not enough alone. Make {all_changes}, which together are enough", end)
    else:
        verdict = _verdict(f"Not enough, even with {all_changes}", end)
    advice = []
    for step in steps:
        others = [each.remedy.kind for each in steps if each is not step and end.fits]
        lowers_the_peak = step.saving >= _HELPFUL_SHARE * step.before.peak  # another moment may be just as high
        advice.append(step.advice(step.saving if lowers_the_peak else round(step.relief), False, others, verdict))
    return advice


def _combined(replay: Replay) -> list[_Priced]:
    """Mend the mistakes, and then take trade after trade, each on the tensors that the one before leaves."""
    steps: list[_Priced] = []
    now = replay
    while not now.fits and len(steps) < _MOST_TOGETHER:
        found = _mistakes(now) or list(_priced(_TRADES, now))
        taken = {each.remedy.kind for each in steps}
        found = [each for each in found if each.remedy.kind not in taken and each.relief >= _HELPFUL_SHARE * now.peak]
        if not found:
            break
        is_mistake = found[0].rule not in _TRADES
        best = found[0] if is_mistake else max(found, key=lambda each: (each.after.fits, each.relief))
        steps.append(next((each for each in found if each.after.fits), best))
        now = steps[-1].after

    # A batch that was cut first was cut as if nothing else would be done. So the cutting is tried again, last.
    again: list[_Priced] = []
    now = replay
    for step in sorted(steps, key=lambda each: each.rule in _SIZED):
        for priced in _priced([] if now.fits else [step.rule], now):
            again.append(priced)
            now = priced.after
    return again if now.fits else steps


def _is_close(replay: Replay) -> bool:
    return replay.peak > _CLOSE_SHARE * (replay.ending.limit or 0)


def _verdict(opening: str, replay: Replay) -> str:
    """Say what the peak would be against the limit, and how much of the code that is known for."""
    ending = replay.ending
    peak, limit = sizes_apart(replay.peak, ending.limit or 0)
    room = f"the budget is {limit}" if ending.limit == ending.budget else f"{limit} is known to fit"
    if ending.refused:
        opening = f"Probably {opening[0].lower()}{opening[1:]}"
    text = f"{opening}: the peak would be about {peak}, and {room}."
    if replay.fits and _is_close(replay):
        text += " That is closer than this estimate can promise."
    if ending.refused:
        return f"{text} The rest of the step is estimated, and what comes after it is not counted."
    return text if ending.finished else f"{text} That is as far as the code ran."


def _fragmentation(ending: Ending) -> list[Advice]:
    """Find a tensor that CUDA refused though torch had reserved enough for it."""
    cuda = ending.cuda
    if not (cuda and ending.real_room and ending.refused and ending.failure) or cuda.unused < ending.refused.bytes:
        return []
    change = (
        f"The memory is fragmented: torch has reserved {size(cuda.unused)} that holds no tensor, but in pieces that "
        f"are each smaller than the {size(ending.refused.bytes)} asked for here. {DEFRAGMENT}"
    )
    return [Advice("fragmentation", Line.at(ending.failure), change, cuda.unused)]

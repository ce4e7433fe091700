"""The split of a format 1 run, which stored none."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..data.batches import held_out
from ..data.split import Span, continues, first_turns, spans_of
from ..data.tokens import Tokens
from ..data.turns import Dialogue


def held_out_spans(examples: Tokens | Sequence[Dialogue], share: float | None, seed: int) -> list[Span]:
    """Return what a format 1 run held out. It stored no split, so this repeats the rule that it followed."""
    if isinstance(examples, Tokens):
        return _held_out_text(examples, share, seed)
    share = min(0.1, 100 / len(examples)) if share is None else share
    groups = np.cumsum([0, *(not continues(*pair) for pair in pairwise(examples))])
    count = int(groups[-1]) + 1
    if not share or count < 2:
        return []
    return spans_of(held_out(count, share * count, seed)[groups], first_turns(examples))


def _held_out_text(tokens: Tokens, share: float | None, seed: int) -> list[Span]:
    """Runs of whole records if there were enough, and else the end of the text."""
    total = len(tokens.ids) - 1
    records = len(tokens.starts) - 1
    wanted = min(0.1 * total, 4096) if share is None else share * total
    if not wanted or total < 2 or (share is None and wanted < 4):
        return []
    if records == 1 or total / records > max(2 * wanted, 1024):
        return [(min(max(total - round(wanted), 1), total - 1), total)]
    records_a_run = max(1, int(records * wanted / total / 16))
    edges = np.append(tokens.starts[:-1:records_a_run], total)
    runs = len(edges) - 1
    return spans_of(held_out(runs, runs * wanted / total, seed), edges)

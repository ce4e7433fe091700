"""Text that the starting model wrote itself: to replay in training, and to measure what training made it forget."""

import json
from contextlib import suppress
from functools import partial

from ...batching.replay import replayed_length
from ...batching.rows import Rows, rows_of_ids
from ...errors import Error
from ...files import MALFORMED
from ...generation.decode import ROWS_AT_ONCE, own_rows
from ...generation.scoring import row_losses
from ...model.base import CausalModel
from ...model.hub import fetch
from ...model.reading import load_for_use
from ...runs.folder import RunFolder
from ...tokenizer import Tokenizer
from ...training.text_job import TextJob
from ..computing import computed

_MOST_REPLAYED = 128  # rows, after which they come round again
_JUDGED_ROWS = 8
_JUDGED_TOKENS = 32  # in each
_JUDGING_SEED = 2**63 + 2**31  # which no run can have, so that this text was never replayed


def rows_to_replay(job: TextJob, folder: RunFolder, is_resumed: bool) -> list[list[int]]:
    """Return the rows to replay: those that its run has stored, or else new ones, which are then stored."""
    if is_resumed:
        with suppress(OSError, *MALFORMED):
            return [list(map(int, row)) for row in json.loads(folder.replay.read_bytes())]
    if job.start is None:
        raise Error(f"{folder.replay} is lost, and so is the model that wrote it. Put either back, or start afresh.")
    settings = job.settings
    module = job.start if isinstance(job.start, CausalModel) else load_for_use(fetch(job.start), settings.quantize)
    length = replayed_length(job.training, settings.replay, settings.replayed_rows, settings.batch_size)
    count = min(_MOST_REPLAYED, settings.steps * settings.replayed_rows or _MOST_REPLAYED)
    rows = _sampled(module, job.tokenizer, count, length, settings.seed, "Sampling text to replay")
    folder.write_replay(rows)
    return rows


def _sampled(
    module: CausalModel, tokenizer: Tokenizer, count: int, length: int, seed: int, label: str
) -> list[list[int]]:
    work = partial(own_rows, tokenizer=tokenizer, count=count, length=length, seed=seed)
    return computed(module, work, count, None, label, min(count, ROWS_AT_ONCE), length)


def forgotten(before: CausalModel, after: CausalModel, tokenizer: Tokenizer) -> float:
    """Return how much higher the loss of `after` is than that of `before`, on text that `before` wrote."""
    length = min(_JUDGED_TOKENS, before.window)
    rows = rows_of_ids(_sampled(before, tokenizer, _JUDGED_ROWS, length, _JUDGING_SEED, "The base model's own text"))
    return _mean_loss(after, rows) - _mean_loss(before, rows)


def _mean_loss(module: CausalModel, rows: Rows) -> float:
    totals, counts = zip(*computed(module, partial(row_losses, rows=rows), len(rows), None))
    return sum(totals) / sum(counts)

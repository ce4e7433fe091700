"""Having the starting model write the rows that a run replays, on the run's device and within its memory."""

import math
from dataclasses import replace
from itertools import islice

import torch

from ..batching.replay import OwnRows
from ..errors import Error
from ..generation.asker import Asker
from ..generation.kv_cache import bytes_a_token
from ..generation.own_text import own_rows
from ..runs.folder import RunFolder
from ..runtime.hardware.host import returning_freed_memory
from ..runtime.launch import run_on
from ..runtime.worker import Worker
from ..training.job import MemoryUse
from ..training.text_job import TextJob
from ..widgets.progress import counting

_MOST_AT_ONCE = 64  # rows
_CACHE_COPIES = 3  # a cache is copied as rows leave it, and attention repeats its heads
_LOGIT_COPIES = 4


def rows_to_replay(job: TextJob, memory: MemoryUse, folder: RunFolder, is_resumed: bool) -> OwnRows:
    """Return the rows to replay: those that its run has stored, or else new ones, which are then stored."""
    stored = folder.read_replay() if is_resumed else None
    if stored:
        return stored
    if job.start is None:
        raise Error(f"{folder.replay} is lost, and so is the model that wrote it. Put either back, or start afresh.")
    backend = job.backend
    arguments = job.for_workers(needs_start=True), memory
    if backend.compiles:  # which would compile a program for each number of rows
        rows = _write(_worker_here(torch.device("cpu")), *arguments)
    elif backend.joined:  # only rank 0 is here
        rows = _write(_worker_here(torch.device(backend.runtime.kind)), *arguments)
    else:
        rows = run_on(replace(backend, workers=1), _write, arguments)[0]
    folder.write_replay(rows)
    return rows


def _worker_here(device: torch.device) -> Worker:
    worker = Worker(0, 1, device)
    worker.in_caller = True
    return worker


def _write(worker: Worker, job: TextJob, memory: MemoryUse) -> OwnRows:
    """Load the starting model, and have it write as many rows at once as there is room for beside its weights."""
    settings = job.settings
    width = job.architecture.width
    length = job.replayed_length()
    count = job.replayed_count()

    with returning_freed_memory(then_keep=None if memory.keep_freed is None else False):
        module = job.starting_model(worker)
        config = module.config
        tokens = width if job.replays_exchanges else length
        a_token = _CACHE_COPIES * bytes_a_token(module) + 3 * config.inner * module.dtype.itemsize
        a_row = tokens * a_token + _LOGIT_COPIES * config.vocab_size * torch.float32.itemsize
        at_once = min(max(1, memory.spare // a_row), _MOST_AT_ONCE)
        turns = Asker.of(config, job.tokenizer).turns
        taught = [turns.flatten(turns.fitted(history, width * 3 // 4))[0] for history in job.taught]
        written = own_rows(module, job.tokenizer, count, length, width, settings.seed, at_once, taught)
        rows = (each.row for _, each in written)
        batches = (OwnRows.joined(list(islice(rows, at_once))) for _ in range(0, count, at_once))
        return OwnRows.joined(list(counting(batches, math.ceil(count / at_once), "Writing text to replay")))

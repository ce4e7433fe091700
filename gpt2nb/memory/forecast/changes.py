"""Changes of settings that a plan tries out, to say what would fit and what each technique costs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...errors import Error
from ...settings import PLANNED, QUANTIZATIONS
from ...training.defaults import resolve
from ...training.job import Job
from .random_job import random_job

Change = dict[str, Any]
"""Settings by name. None gives a setting back to the planner."""

_USUAL_RANK = 8
_SMALL_CHUNK = 128
_SHORTEST_CONTEXT = 64
QUANTIZING_COSTS = {
    "int8": "int8 raised SmolLM2-135M's perplexity by under 1%.",
    "nf4": "NF4 raised SmolLM2-135M's perplexity by about a tenth, before tuning.",
}
"""As measured in docs/large-models.md."""


def with_change(job: Job, change: Change) -> Job:
    """Return the job as it would be if the user had made this change. It is not planned yet."""
    given = replace(job.given, **{"batch_size": job.settings.batch_size, **change})
    backend = replace(job.backend, workers=change.get("workers", job.backend.workers))
    if sizes := job.architecture:
        given = replace(given, context=given.context or job.settings.context)
        width = min(sizes.width, change.get("context", sizes.width))
        changed = random_job(job.name, sizes.config, given, backend, width, job.naive_options)
        return replace(changed, objective=job.objective)
    if job.make_optimizer and (change.get("optimizer") or change.get("step_in_backward")):
        raise Error("That is a setting of gpt2nb's own optimizers. Leave it out, or leave out your optimizer.")
    settings = resolve(given, len(job.training), backend.workers, backend.precisions)
    return replace(job, given=given, backend=backend, settings=settings)


def leaner_changes(job: Job) -> Iterator[list[Change]]:
    """Yield the changes that save memory, the mildest first. Within each list, the first that fits is enough."""
    alone: Change = {"workers": 1} if job.backend.workers > 1 and not job.backend.joined else {}
    one_row: Change = {"batch_size": 1} if job.settings.batch_size != 1 else {}
    in_backward: Change = {"step_in_backward": True, **alone}
    adafactor: Change = {"optimizer": "adafactor"}
    ladders: list[list[Change]] = [
        [{}],
        [{"memory": None}],
        [alone],
        [adafactor],
        [in_backward],
        [in_backward | one_row],
        [adafactor | in_backward | one_row],
    ]
    if sizes := job.architecture:
        lora: Change = {"lora": job.settings.lora or _USUAL_RANK}
        quantized = [lora | {"quantize": kind} for kind in QUANTIZATIONS]
        powers_of_two = [2**power for power in reversed(range(sizes.width.bit_length()))]
        shorter = [{"context": each} for each in powers_of_two if _SHORTEST_CONTEXT <= each < sizes.width]
        ladders += [[{"freeze": "embeddings"}], [lora], quantized, shorter]
        ladders += [[base | change for change in ({}, *shorter)] for base in (lora, quantized[-1])]

    replanned = dict.fromkeys(PLANNED)
    for ladder in ladders:
        yield [_what_differs(job, replanned | change) for change in ladder]


def _what_differs(job: Job, change: Change) -> Change:
    return {name: value for name, value in change.items() if getattr(job.given, name) != value}


def techniques(job: Job) -> dict[str, tuple[Change, Change]]:
    """Return, for each way of saving memory, the settings without it and with it."""
    settings = job.settings
    share = job.backend.share(settings.batch_size)
    rows = settings.micro_batch if settings.micro_batch < share else math.ceil(share / 2)
    adam = None if settings.optimizer == "adafactor" else settings.optimizer
    whole: Change = {"micro_batch": share, "step_in_backward": False}
    found: dict[str, tuple[Change, Change]] = {
        f"micro_batch={rows}": (whole, whole | {"micro_batch": rows}),
        "step_in_backward=True": (whole, whole | {"step_in_backward": True}),
        "optimizer='adafactor'": ({"optimizer": adam}, {"optimizer": "adafactor"}),
    }
    sizes = job.architecture
    if sizes is None:
        return found
    chunk = min(settings.loss_chunk, _SMALL_CHUNK)
    one_chunk = max(settings.micro_batch * sizes.width, chunk)
    blocks = settings.recompute or sizes.config.n_layer
    rank = settings.lora or _USUAL_RANK
    bits = settings.quantize or QUANTIZATIONS[0]
    return found | {
        f"loss_chunk={chunk}": ({"loss_chunk": one_chunk}, {"loss_chunk": chunk}),
        f"recompute={blocks}": ({"recompute": 0}, {"recompute": blocks}),
        f"lora={rank}": ({"lora": None, "quantize": None}, {"lora": rank, "quantize": None}),
        f"quantize={bits!r}": ({"quantize": None}, {"quantize": bits}),
        "freeze='embeddings'": ({"freeze": None}, {"freeze": "embeddings"}),
        "shortlist=True": ({"shortlist": False}, {"shortlist": True}),
    }

"""A run's opening: its starting model's validation and sample. Runs that differ only in how they learn share it."""

from dataclasses import asdict

from ..events import Event
from ..runs.description import Description
from ..training.job import Job
from ..training.text_job import TextJob

_OF_LEARNING_ALONE = (
    *("steps", "epochs", "minutes", "lr", "warmup", "weight_decay", "clip", "optimizer"),
    *("eval_every", "patience", "save_every", "save_minutes"),
)
_MOST_KEPT = 32
_openings: dict[str, list[Event]] = {}


def _key(job: Job, description: Description) -> str | None:
    """Return all that decides an opening, or None where that cannot be known or the workers need to compute it."""
    if type(job) is not TextJob or job.backend.inline:
        return None
    settings = {name: value for name, value in vars(job.settings).items() if name not in _OF_LEARNING_ALONE}
    rows = description.rows.get("held_out"), description.rows.get("date")
    return repr([asdict(description.identity), job.config, rows, settings, job.backend.label, job.backend.workers])


def remember(job: Job, description: Description, events: list[Event]) -> None:
    if key := _key(job, description):
        _openings[key] = [each for each in events if each.step == 0 and each.kind in ("validation", "sample")]
        for oldest in list(_openings)[:-_MOST_KEPT]:
            del _openings[oldest]


def recall(job: Job, description: Description) -> list[Event]:
    """Return the opening of an earlier run in this process, or nothing."""
    return _openings.get(_key(job, description) or "", [])

"""Several runs side by side: in what they differ, and whether their losses mean the same."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ..errors import Error
from ..events import Event, History
from ..model.config import Config
from ..model.folder import read_config
from ..tokenizer import Tokenizer
from .description import Description, Source
from .folder import RunFolder
from .weights import model_folder

_PART_OF_THE_LOSS = ("context", "head", "replies_only", "speakers", "candidates", "choice_weight")


@runtime_checkable
class HeldRun(Protocol):
    """What is needed of a `Run`, which is in a layer above."""

    out: Path

    @property
    def description(self) -> Description: ...

    @property
    def history(self) -> list[dict[str, Any]]: ...


@dataclass(frozen=True)
class Entry:
    name: str
    description: Description
    history: History
    config: Config | None
    vocabulary: str | None
    """A fingerprint. Like `config`, it is None for a module from `train`, and where no checkpoint is left."""

    @classmethod
    def of(cls, folder: RunFolder, description: Description, events: Iterable[Event]) -> "Entry":
        config = vocabulary = None
        for checkpoint in folder.checkpoints.listed()[:1] if description.identity.kind == "finetune" else ():
            with suppress(Error):
                config = read_config(model_folder(checkpoint))
                vocabulary = Tokenizer.from_folder(model_folder(checkpoint)).vocabulary_fingerprint
        return cls(folder.path.name, description, History(events, description.identity.kind), config, vocabulary)

    @property
    def settings(self) -> dict[str, object]:
        found: dict[str, object] = {**self.description.identity.sources}
        if config := self.config:
            found |= {"layers": config.n_layer, "heads": config.n_head, "width": config.n_embd}
            found["vocabulary"] = config.vocab_size
        return found | {"steps": len(self.history.steps), **self.description.settings, **self.description.plan}


def entries(given: object) -> list[Entry]:
    """Of a run, a run's folder, a folder of runs, or a list of any of those."""
    if isinstance(given, HeldRun):
        return [Entry.of(RunFolder(given.out), given.description, (Event(**each) for each in given.history))]
    if isinstance(given, list | tuple):
        return [entry for each in given for entry in entries(each)]
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise Error(f"compare takes runs, or the path of a folder of runs, not {type(given).__name__}.")
    top = RunFolder.at(given)
    folders = [top] if top.looks_like_run() else [RunFolder(each) for each in sorted(top.path.glob("*"))]
    runs = [(folder, folder.description()) for folder in folders if folder.path.is_dir() and folder.holds_run()]
    if not runs:
        raise Error(f"There is no run in {top.path}. Pass the `out` of a run, or the folder that holds several.")
    return [Entry.of(folder, description, folder.history()) for folder, description in runs if description]


def differing_settings(runs: Sequence[Entry]) -> dict[str, list[str]]:
    """By setting, its value in each run."""
    settings = [run.settings for run in runs]
    table = {}
    for name in dict.fromkeys(name for each in settings for name in each):
        values = [each.get(name) for each in settings]
        if _differ(value.fingerprint if isinstance(value, Source) else value for value in values):
            table[name] = [_shown(value, values) for value in values]
    return table


def why_incomparable(runs: Sequence[Entry]) -> list[str]:
    """Each is a reason why a lower loss need not mean a better model."""
    identities = [run.description.identity for run in runs]
    reasons = []
    if _differ(each.kind for each in identities):
        reasons.append("the runs have different loss functions")
    if any("loss" in one.changes(other) for one, other in combinations(identities, 2)):
        reasons.append("the same weights give different losses, so the loss functions or the modules differ")
    if _differ(run.vocabulary for run in runs if run.vocabulary):
        reasons.append("the tokenizers differ, and a loss is counted by the token")
    for name in _PART_OF_THE_LOSS:
        if _differ(run.description.settings.get(name) for run in runs):
            reasons.append(f"{name} differs, which changes what is predicted or from what")
    if _differ(map(_validation_data, runs)) or (not reasons and _split_differently(runs)):
        reasons.append("the runs were not validated on the same data")
    return reasons


def _validation_data(run: Entry) -> list[str]:
    sources = run.description.identity.sources
    held_out = sources.get("validation", Source("", ""))
    is_a_share = held_out.name == held_out.fingerprint
    return [each.fingerprint or each.name for each in ([held_out, sources["data"]] if is_a_share else [held_out])]


def _split_differently(runs: Sequence[Entry]) -> bool:
    """Another seed holds out other records. Then the counts differ, or one model starts from different losses."""
    firsts = [(run.description.identity.sources["model"], each) for run in runs for each in run.history.validations[:1]]
    seeds_differ = _differ(run.description.settings.get("seed") for run in runs)
    return seeds_differ and any(
        one.tokens != other.tokens or (model == other_model and abs((one.loss or 0) - (other.loss or 0)) > 1e-3)
        for model, one in firsts
        for other_model, other in firsts
    )


def _differ(values: Iterable[object]) -> bool:
    return len(set(map(repr, values))) > 1


def _shown(value: object, among: Sequence[object]) -> str:
    if isinstance(value, Source):
        has_namesake = any(isinstance(each, Source) and each.name == value.name and each != value for each in among)
        name = "the default" if value.name == "None" else value.name
        return f"{name} ({value.fingerprint[:6]})" if has_namesake else name
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)

"""Several runs side by side: in what they differ, and whether their losses mean the same."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import Error, notice
from ..events import Event, History
from ..model.config import Config
from ..model.folder import read_config
from ..tokenizer import Tokenizer
from .checkpoints import Checkpoint
from .description import Description, RunInput
from .folder import RunFolder
from .weights import model_folder

_PART_OF_THE_LOSS = (
    "context",
    "head",
    "replies_only",
    "speakers",
    "candidates",
    "choice_weight",
    "beta",
    "anchor",
)
_OBJECTIVES = {"": "Next-token loss", "dpo": "Preferences (DPO)", "grpo": "Rewards (GRPO)"}


@dataclass(frozen=True)
class ComparedRun:
    """One of the runs that are compared."""

    name: str
    description: Description
    history: History
    is_damaged: bool
    """Whether its newest checkpoint has lost a file or a part of one."""
    config: Config | None
    vocabulary: str | None
    """The tokenizer's fingerprint. It and `config` are None for a run of `train`, and where no checkpoint is left."""

    @classmethod
    def of(cls, folder: RunFolder, description: Description, events: Iterable[Event]) -> "ComparedRun":
        config = vocabulary = None
        checkpoints = folder.checkpoints.listed()
        if checkpoints and description.identity.kind == "finetune":
            with suppress(Error):
                config = read_config(model_folder(checkpoints[0]))
                vocabulary = Tokenizer.from_folder(model_folder(checkpoints[0])).vocabulary_fingerprint
        newest = [Checkpoint.open(path) for path in folder.checkpoints.folders()[:1]]
        is_damaged = any(each is None or each.damage(verify=False) for each in newest)
        history = description.history(events)
        return cls(folder.path.name, description, history, is_damaged, config, vocabulary)

    @property
    def state(self) -> str:
        if self.is_damaged:
            return "damaged"
        return self.history.ending if self.history.ending in ("finished", "stopped early") else "unfinished"

    @property
    def objective(self) -> str:
        """What the run optimises, in words. Losses of different objectives are not on one scale."""
        if self.description.identity.kind == "train":
            return "Your own loss"
        return _OBJECTIVES[self.description.settings["objective"] or ""]

    @property
    def settings(self) -> dict[str, object]:
        found: dict[str, object] = {**self.description.identity.sources}
        if self.config:
            found |= {"layers": self.config.n_layer, "heads": self.config.n_head, "width": self.config.n_embd}
            found["vocabulary"] = self.config.vocab_size
        return found | {"steps": len(self.history.steps), **self.description.settings, **self.description.plan}

    def record(self) -> dict[str, object]:
        """Return its results and settings as plain values, for a table of the user's own."""
        best = self.history.best
        results: dict[str, object] = {"run": self.name, "state": self.state, "seconds": self.history.seconds}
        results |= {"best_loss": best and best.loss, "best_step": best and best.step}
        results["peak_memory"] = max(self.history.memory, default=None)
        return results | {key: each.name if isinstance(each, RunInput) else each for key, each in self.settings.items()}


def entries(given: Any) -> list[ComparedRun]:
    """Return an entry for each run in `given`: a run, a run's folder, a folder of runs, or a list of any of those."""
    if isinstance(getattr(given, "description", None), Description):  # a `Run`, whose class is in a layer above
        return [ComparedRun.of(RunFolder(given.out), given.description, (Event(**each) for each in given.history))]
    if isinstance(given, list | tuple):
        return [entry for each in given for entry in entries(each)]
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise Error(f"compare takes runs, or the path of a folder of runs, not {type(given).__name__}.")
    top = RunFolder.at(given)
    folders = [top] if top.looks_like_run() else [RunFolder(each) for each in sorted(top.path.glob("*"))]
    found = []
    for folder in filter(RunFolder.looks_like_run, folders):
        try:
            description = folder.description()
        except Error:
            if folder == top:
                raise
            notice(f"{folder.path.name} is left out, since its description is damaged or from a newer gpt2nb.")
            continue
        if description:
            found.append(ComparedRun.of(folder, description, folder.history()))
    if not found:
        raise Error(f"There is no run in {top.path}. Pass the `out` of a run, or the folder that holds several.")
    return found


def differing_settings(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """Return each setting that differs among the runs, with its value in each run."""
    settings = [run.settings for run in runs]
    table = {}
    for name in dict.fromkeys(name for each in settings for name in each):
        values = [each.get(name) for each in settings]
        if _differ(value.fingerprint if isinstance(value, RunInput) else value for value in values):
            table[name] = [_shown(value, values) for value in values]
    return table


def why_incomparable(runs: Sequence[ComparedRun]) -> list[str]:
    """Return the reasons why, among runs of one objective, a lower loss need not mean a better model."""
    reasons = []
    if _differ(run.vocabulary for run in runs if run.vocabulary):
        reasons.append("the tokenizers differ, and a loss is counted by the token")
    for name in _PART_OF_THE_LOSS:
        if _differ(run.description.settings.get(name) for run in runs):
            reasons.append(f"{name} differs, which changes what is predicted or from what")
    if _differ(_validation_data(run, with_split=not reasons) for run in runs):  # another tokenizer moves the spans
        reasons.append("the runs were not validated on the same data")
    return reasons


def _validation_data(run: ComparedRun, with_split: bool) -> list[object]:
    """Identify what a run was validated on: data of its own, or a share of the training data."""
    sources = run.description.identity.sources
    validation = sources.get("validation", RunInput("", ""))
    if validation.name != validation.fingerprint:  # a share is its own fingerprint
        return [validation.fingerprint or validation.name]
    split = run.description.rows.get("held_out", run.description.settings.get("seed"))  # `train` splits by the seed
    is_split = with_split and bool(run.history.validations)
    return [validation.name, sources["data"].fingerprint or sources["data"].name, split if is_split else None]


def _differ(values: Iterable[object]) -> bool:
    return len(set(map(repr, values))) > 1


def _shown(value: object, among: Sequence[object]) -> str:
    """Return a value as the table shows it. Different sources of one name get a part of their fingerprint."""
    if isinstance(value, RunInput):
        has_namesake = any(isinstance(each, RunInput) and each.name == value.name and each != value for each in among)
        name = "the default" if value.name == "None" else value.name
        return f"{name} ({value.fingerprint[:6]})" if has_namesake else name
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)

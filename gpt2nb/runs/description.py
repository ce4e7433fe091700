"""What `run.json` says, and whether a call means the run that it describes."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Error
from ..events import Event, History
from ..settings import LEARNING, Resolved, Settings
from . import fingerprints, older_formats

FORMAT = 3
FULL_RATE = "full_rate"
"""The key in `rows` of the rate that suits the model, which each length of the run lowers in its own way."""
READS_ALIKE = "reads_alike"
"""A key in `rows` if the run reads its validation data with the options of its data, as earlier releases did not."""
SAME_ADAPTER = "same_adapter"
"""A key in `rows` if the run trains an earlier stage's adapter further."""
SEEN = "seen"
"""The key in `rows` of the number of validation replies that the model was also trained on."""


class RunInput(NamedTuple):
    """One of the things that a run is made from, such as its model or its data."""

    name: str
    fingerprint: str

    def matches(self, other: "RunInput") -> bool:
        if fingerprints.UNKNOWN in (self.fingerprint, other.fingerprint):
            return self.name == other.name
        return self.fingerprint == other.fingerprint


@dataclass(frozen=True)
class Identity:
    """What a run is made from, apart from its settings."""

    kind: str
    """"finetune" or "train"."""
    sources: dict[str, RunInput]
    """The model, the data, the validation data, and any optimizer or schedule of the user's own."""
    details: dict[str, str] = field(default_factory=dict)
    """Fingerprints of what `sources` leave out, such as the model's chat template."""
    origin: str = ""
    """A fingerprint of the path of the model's folder, by which the model is known once that is gone."""
    base: dict[str, Any] = field(default_factory=dict)
    """The name, revision and subfolder of the model on the Hub that it descends from, if that is known."""
    chats: bool = False
    """Whether the data is dialogues."""

    @property
    def title(self) -> str:
        return f"{self.sources['model'].name} on {self.sources['data'].name}"

    def folder_names(self, given: Settings) -> tuple[str, str]:
        """Return the name of its default folder, and one that an older release may have used."""
        settings = {name: value for name, value in given.changed().items() if name != "validation"}
        hashed: list[object] = [self.sources, settings, ""]  # stored runs are found by this very form
        words = [re.sub(r"[^\w.-]+", "_", self.sources[what].name)[:40] for what in ("model", "data")]
        name = "-".join([*words, fingerprints.of_json(hashed)[:8]])
        return name, older_formats.second_folder_name(name, hashed, self.details)

    def changes(self, other: "Identity") -> set[str]:
        """Return the names of the details that differ, among those that both have."""
        return {what for what, detail in self.details.items() if other.details.get(what, detail) != detail}

    def anonymous(self) -> "Identity":
        """Return it without the names that may come from the user's files."""
        if self.kind == "train":  # which names only classes and lengths
            return self
        sources = dict(self.sources)
        for what, (name, fingerprint) in self.sources.items():
            if name != fingerprint.rpartition("/")[2]:  # a share, or a model on the Hub, is its own fingerprint
                sources[what] = RunInput(f"unnamed {what}", fingerprint)
        return replace(self, sources=sources)


@dataclass(frozen=True)
class Description:
    """The content of `run.json`."""

    identity: Identity
    settings: dict[str, Any]
    """The settings that decide what is learned, as JSON holds them."""
    given: list[str]
    """The names of those that the user gave."""
    plan: dict[str, Any] = field(default_factory=dict)
    """The precision, and how the work was cut up, in the latest call that trained."""
    attempt: str = ""
    """The lock token of the call that last trained in the folder."""
    rows: dict[str, str] = field(default_factory=dict)
    """What `finetune` chose when it first made rows of the data, such as the split. A resumed run keeps it."""

    @classmethod
    def of(
        cls, identity: Identity, given: Settings, resolved: Resolved, rows: dict[str, str] | None = None
    ) -> "Description":
        """Describe the run that a call asks for."""
        settings = json.loads(json.dumps(resolved.learning))
        return cls(identity, settings, [name for name in given.changed() if name in LEARNING], rows=rows or {})

    def continuing(self, stored: "Description | None", path: Path) -> "Description":
        """Take over the choices of the run that has begun in `path`, or raise an error if that is another run."""
        if stored is None:
            return self
        stored.require_same(self, path)
        return replace(self, given=stored.given, plan=stored.plan)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], path: Path) -> "Description":
        """Read the content of a `run.json`. Raise one of `MALFORMED` if it is no description."""
        check_format(stored["gpt2nb"]["format"], path)
        stored = older_formats.upgraded(stored)
        sources = {what: RunInput(*map(str, source)) for what, source in stored["sources"].items()}
        if stored["kind"] not in ("finetune", "train") or not {"model", "data"} <= sources.keys():
            raise ValueError("it names no kind of run, or no model and data")
        try:
            Settings.of({**stored["settings"], **stored["plan"]})
        except Error as error:
            raise ValueError(str(error)) from error
        base = {key: stored["base"][key] for key in ("name", "revision", "subfolder")} if stored["base"] else {}
        identity = Identity(
            kind=stored["kind"],
            sources=sources,
            details=dict(stored["details"]),
            origin=str(stored["origin"]),
            base=base,
            chats=stored["chats"] is True,
        )
        given = list(map(str, stored["given"]))
        return cls(identity, stored["settings"], given, stored["plan"], stored["attempt"], dict(stored["rows"]))

    def to_json(self) -> dict[str, object]:
        fields = asdict(self)
        identity = fields.pop("identity")
        return {"gpt2nb": {"format": FORMAT}, **identity, **fields}

    def history(self, events: Iterable[Event]) -> History:
        """Sort the run's events."""
        objective = self.settings["objective"] or ""
        is_plain = not self.settings["memorize"] and self.settings["head"] == "lm" and not objective
        return History(events, self.identity.kind, self.identity.chats and is_plain, objective)

    def defaults_for(self, given: Settings) -> Settings:
        """Fill in the settings that neither call gave with this run's values, since a default may have changed."""
        chosen = {*self.given, *given.changed()}
        return replace(given, **{name: value for name, value in self.settings.items() if name not in chosen})

    def differences(self, now: "Description") -> list[str]:
        """Return a phrase for each thing that is known to make `now` learn something else."""
        old = self.identity
        new = now.identity
        found = [] if old.kind == new.kind else [f"it was made by {old.kind}, not {new.kind}"]
        changes = old.changes(new)
        absent = RunInput("the default", fingerprints.UNKNOWN)
        for what in old.sources | new.sources:
            before = old.sources.get(what, absent)
            after = new.sources.get(what, absent)
            if what in changes or not before.matches(after):
                how = "has changed" if before.name == after.name else f"was {before.name}, not {after.name}"
                found.append(f"the {what} {how}")
        found += [f"the {what} has changed" for what in sorted(changes - new.sources.keys())]
        rate_follows_length = FULL_RATE in self.rows and FULL_RATE in now.rows
        for name, value in now.settings.items():
            if self.settings.get(name, value) != value and not (name == "lr" and rate_follows_length):
                found.append(f"{name} was {self.settings[name]!r}, not {value!r}")
        return found

    def require_same(self, now: "Description", path: Path) -> None:
        differences = self.differences(now)
        if differences:
            raise Error(
                f"{path} holds a different run: {'; '.join(differences)}. Nothing was changed. To resume that run, go "
                "back to what it had. To start afresh, pass another `out` or delete the folder. To build on its model, "
                f"pass gpt2nb.open_run({str(path)!r}).model with another `out`."
            )


def check_format(version: object, path: Path) -> None:
    if version not in (*older_formats.FORMATS, FORMAT):
        raise Error(f"{path} has format {version!r}, and this gpt2nb reads format {FORMAT}. Upgrade gpt2nb to open it.")

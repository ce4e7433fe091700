"""What `run.json` says, and whether a call means the run that it describes."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Error, notice
from ..settings import LEARNING, Resolved, Settings

FORMAT = 1
_WHEN_NOT_STORED: dict[str, Any] = {"shortlist": False, "freeze": None}


class Source(NamedTuple):
    name: str
    fingerprint: str


@dataclass(frozen=True)
class Identity:
    """What a run is made from, apart from its settings."""

    kind: str
    """"finetune" or "train"."""
    sources: dict[str, Source]
    """The model, the data, the validation data, and any optimizer or schedule of the user's own."""
    details: dict[str, str] = field(default_factory=dict)
    """Fingerprints of what `sources` leave out. Runs that were stored without them match any."""
    salt: str = ""
    """Whatever else gives another default folder, but does not stop a named one from resuming."""
    origin: str = ""
    """The name of the folder that the model came from, by which it is known once that is gone."""
    base: dict[str, Any] = field(default_factory=dict)
    """The name, revision and subfolder of the model on the Hub that it descends from, if that is known."""
    chats: bool = False
    """Whether the data is dialogues."""

    @property
    def title(self) -> str:
        return f"{self.sources['model'].name} on {self.sources['data'].name}"

    def folder_name(self, given: Settings, detailed: bool = False) -> str:
        settings = {name: value for name, value in given.changed().items() if name != "validation"}
        hashed = [self.sources, settings, self.salt, *([self.details] if detailed else [])]
        digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()
        words = (re.sub(r"[^\w.-]+", "_", self.sources[what].name)[:40] for what in ("model", "data"))
        return "-".join([*words, digest[:8]])


@dataclass(frozen=True)
class Description:
    identity: Identity
    settings: dict[str, Any]
    """Those that decide what is learned, as JSON holds them."""
    given: list[str]
    """Which of them the user gave."""
    plan: dict[str, int] = field(default_factory=dict)
    attempt: str = ""
    """The lock's token, of the call that last trained in the folder."""
    rows: dict[str, str] = field(default_factory=dict)
    """What `finetune` chose when it first made rows of the data, such as the split. A resumed run keeps it."""

    @classmethod
    def of(cls, identity: Identity, given: Settings, wanted: Settings, resolved: Resolved) -> "Description":
        """`wanted` is what was `given`, with a stored run's defaults."""
        settings = {name: getattr(wanted, name) for name in LEARNING}
        settings |= {"batch_size": resolved.batch_size, "lr": resolved.lr, "clip": resolved.clip}
        settings["context"] = resolved.context or None
        settings = {name: value for name, value in settings.items() if (name, value) not in _WHEN_NOT_STORED.items()}
        return cls(identity, json.loads(json.dumps(settings)), [name for name in given.changed() if name in LEARNING])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], path: Path) -> "Description":
        """Raises one of `MALFORMED` if `stored` is no description."""
        check_format(stored["gpt2nb"]["format"], path)
        sources = {what: Source(*map(str, source)) for what, source in stored["sources"].items()}
        if stored["kind"] not in ("finetune", "train") or not {"model", "data"} <= sources.keys():
            raise ValueError("it names no kind of run, or no model and data")
        identity = Identity(
            stored["kind"],
            sources,
            dict(stored.get("details", {})),
            origin=str(stored.get("origin", "")),
            base={key: stored["base"][key] for key in ("name", "revision", "subfolder")} if stored.get("base") else {},
            chats=stored.get("chats") is True,
        )
        try:
            Settings.of({**stored["settings"], **stored["plan"]})
        except Error as error:
            raise ValueError(str(error)) from error
        given = list(map(str, stored["given"]))
        rows = {name: str(value) for name, value in stored.get("rows", {}).items()}
        return cls(identity, stored["settings"], given, stored["plan"], stored.get("attempt", ""), rows)

    def to_json(self) -> dict[str, object]:
        identity = self.identity
        made_from = {"sources": identity.sources, "details": identity.details, "origin": identity.origin}
        for_the_card = {"base": identity.base, "chats": identity.chats}
        how = {"settings": self.settings, "given": self.given, "plan": self.plan, "attempt": self.attempt}
        header = {"gpt2nb": {"format": FORMAT}, "kind": identity.kind}
        return {**header, **made_from, **for_the_card, **how, "rows": self.rows}

    def defaults_for(self, given: Settings) -> Settings:
        """What was left out then and is left out now keeps its value, even if the default has changed since."""
        chosen = {*self.given, *given.changed()}
        return replace(given, **{name: value for name, value in self.settings.items() if name not in chosen})

    def differences(self, now: "Description") -> list[str]:
        old, new = self.identity, now.identity
        found = [] if old.kind == new.kind else [f"it was made by {old.kind}, not {new.kind}"]
        for what in {**old.sources, **new.sources}:
            before, after = (each.sources.get(what, Source("the default", "")) for each in (old, new))
            same_details = what != "model" or what not in old.details.keys() & new.details.keys()
            if before.fingerprint == after.fingerprint and (same_details or old.details[what] == new.details[what]):
                continue
            same_name = before.name == after.name
            found.append(f"the {what} has changed" if same_name else f"the {what} was {before.name}, not {after.name}")
        then = _WHEN_NOT_STORED | self.settings
        for name, value in (_WHEN_NOT_STORED | now.settings).items():
            if (stored := then.get(name, value)) != value:
                found.append(f"{name} was {stored!r}, not {value!r}")
        return found

    def require_same(self, now: "Description", path: Path) -> None:
        if differences := self.differences(now):
            raise Error(
                f"{path} holds a different run: {'; '.join(differences)}. Nothing was changed. To resume that run, go "
                "back to what it had. To start afresh, pass another `out` or delete the folder. To build on its model, "
                f"pass gpt2nb.open_run({str(path)!r}).model with another `out`."
            )

    def warn_of_changed_code(self, now: "Description", path: Path) -> None:
        """Not an error, since a new Python or a variable that has nothing to do with the result can change it too."""
        before, after = self.identity.details.get("loss"), now.identity.details.get("loss")
        if before and before != after:
            notice(
                f"The loss, or something that it reads, has changed since the run in {path} began. What was learned "
                "with the old one is kept. To start afresh, pass another `out`."
            )


def check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise Error(f"{path} has format {version!r}, and this gpt2nb reads format {FORMAT}. Upgrade gpt2nb to open it.")

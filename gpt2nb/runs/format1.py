"""All that runs of format 1 need. They are upgraded as they are read, so no other file knows of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..events import Event, read_events
from .fingerprints import UNKNOWN, of_json

_LATER_FIELDS = {"details": {}, "origin": "", "base": {}, "chats": False, "attempt": "", "rows": {}, "behaviour": {}}
_LATER_SETTINGS = {"shortlist": False, "freeze": None}


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` as format 2 has it."""
    run = {**_LATER_FIELDS, **stored, "settings": _LATER_SETTINGS | stored["settings"]}
    if run["kind"] == "train":  # which knew all but the module by fingerprints that are no longer taken
        by_name = {what: (name, UNKNOWN) for what, (name, _) in run["sources"].items()}
        run["details"] = {}
        run["sources"] = by_name | {"model": run["sources"]["model"]}
    return run


def archived_events(run: Path, manifest: Mapping[str, Any]) -> list[Event]:
    """Read the events before those in a checkpoint, which a long run kept in blocks under `history/`."""
    return [event for name in manifest.get("archive", ()) for event in read_events(run / "history" / name)]


def second_folder_name(name: str, hashed: list[object], details: dict[str, str]) -> str:
    """Return the default folder's name for a run that found `name` taken by one with other `details`."""
    return f"{name.rpartition('-')[0]}-{of_json([*hashed, details])[:8]}"


def began_from(folder: Path, name: str, fingerprint: str) -> bool:
    """Return True if a run that has no `origin`, but a model of this name and fingerprint, began from `folder`."""
    is_from_the_hub = fingerprint.rpartition("/")[2] == name
    return folder.name == name and not is_from_the_hub

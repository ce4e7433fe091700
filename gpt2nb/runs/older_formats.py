"""All that is known of formats 1 and 2, in which earlier releases stored runs. Other files know only the newest."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..batching.batches import held_out
from ..batching.replay import OwnRows
from ..batching.split import Span, continues, first_turns, spans_of
from ..batching.tokens import Tokens
from ..data.turns import Dialogue
from ..events import Event, read_events
from .fingerprints import UNKNOWN, of_json

FORMATS = (1, 2)
_LATER_FIELDS = {"details": {}, "origin": "", "base": {}, "chats": False, "attempt": "", "rows": {}}
_LATER_SETTINGS = {"shortlist": False, "freeze": None, "quantize": None, "replay": 0.0, "memorize": False}


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` of any format that can be read, as the newest format has it."""
    stored = {**stored, "settings": {"objective": None, **stored["settings"]}}
    if stored["gpt2nb"]["format"] not in FORMATS:
        return dict(stored)
    run = {**_LATER_FIELDS, **stored, "settings": _LATER_SETTINGS | stored["settings"]}
    # Format 1 knew all but the module by fingerprints that are no longer taken.
    if run["kind"] == "train" and stored["gpt2nb"]["format"] == 1:
        by_name = {what: (name, UNKNOWN) for what, (name, _) in run["sources"].items()}
        run["details"] = {}
        run["sources"] = by_name | {"model": run["sources"]["model"]}
    return run


def archived_events(run: Path, manifest: Mapping[str, Any]) -> list[Event]:
    """Read the events before those in a checkpoint, which a long run kept in blocks under `history/`."""
    return [event for name in manifest.get("archive", ()) for event in read_events(run / "history" / name)]


def replayed_rows(run: Path) -> OwnRows:
    """Read the rows that a run of format 2 replays, which have the tokens that were drawn and no probabilities."""
    return OwnRows.of_tokens(json.loads((run / "replay.json").read_bytes()))


def second_folder_name(name: str, hashed: list[object], details: dict[str, str]) -> str:
    """Return the default folder's name for a run that found `name` taken by one with other `details`."""
    known_then = {what: detail for what, detail in details.items() if what == "model"}
    return f"{name.rpartition('-')[0]}-{of_json([*hashed, known_then])[:8]}"


def began_from(folder: Path, details: dict[str, str], name: str, fingerprint: str) -> bool:
    """Return True if a run from before `details` and `origin`, with a model of this name, began from `folder`."""
    is_from_the_hub = fingerprint.rpartition("/")[2] == name
    return not details and folder.name == name and not is_from_the_hub


def held_out_spans(examples: Tokens | Sequence[Dialogue], share: float | None, seed: int) -> list[Span]:
    """Return what a run held out. Format 1 stored no split, so this repeats its rule."""
    if isinstance(examples, Tokens):
        return _held_out_text(examples, share, seed)
    share = min(0.1, 100 / len(examples)) if share is None else share
    groups = np.cumsum([0, *(not continues(*pair) for pair in pairwise(examples))])
    count = int(groups[-1]) + 1
    if not share or count < 2:
        return []
    return spans_of(held_out(count, share * count, seed)[groups], first_turns(examples))


def _held_out_text(tokens: Tokens, share: float | None, seed: int) -> list[Span]:
    """Return stretches of whole records, or the text's end if records were few or long. The numbers are format 1's."""
    total = len(tokens.ids) - 1
    records = len(tokens.starts) - 1
    wanted = min(0.1 * total, 4096) if share is None else share * total
    if not wanted or total < 2 or (share is None and wanted < 4):
        return []
    if records == 1 or total / records > max(2 * wanted, 1024):
        return [(min(max(total - round(wanted), 1), total - 1), total)]
    records_a_stretch = max(1, int(records * wanted / total / 16))
    edges = np.append(tokens.starts[:-1:records_a_stretch], total)
    stretches = len(edges) - 1
    return spans_of(held_out(stretches, stretches * wanted / total, seed), edges)

"""Which of a folder's files are for training, validation and testing, by the names that `datasets` documents."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath

from ...errors import Error
from ...files import MALFORMED
from ..notes import Notes, listed
from .decoding import File

Files = Mapping[str, File]
"""Files by their place in a folder."""

_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")


def splits_of(files: Files, notes: Notes) -> dict[str, Files]:
    """Return the files by split, as their folders' names or else their own tell. Without two splits, all is "train"."""
    groups = _grouped(files)
    others = groups.pop("", {})
    is_coincidence = bool(others) and "train" not in groups  # such as a team's channels "dev" and "test"
    if len(groups) < 2 or is_coincidence:
        note_mixing(files, notes)
        return {"train": files}
    if len(others) > len(files) / 2:
        examples = listed(next(iter(group)) for group in groups.values())
        raise Error(
            f"In {notes.place}, {examples} are named as splits of a dataset, but most files are not. "
            "Pass the file to train on; or, to read them all, pass a glob that ends in /**/*."
        )
    if others:
        notes.add(f"left out {listed(others)}, whose names give no split")
    return groups


def note_mixing(files: Files, notes: Notes) -> None:
    """Report the files that are named for validation or testing, if they are read along with others."""
    groups = _grouped(files)
    held_out = [place for split in ("validation", "test") for place in groups.get(split, ())]
    if held_out and len(groups) > 1:
        notes.add(f"reads {listed(held_out)} with the rest", detail=". If that is held-out data, name only the rest")


def saved_splits(files: Files, notes: Notes) -> dict[str, Files]:
    """Return the splits that `save_to_disk` wrote, if it did. Their lists of files leave out what `map` cached."""
    splits: dict[str, Files] = {}
    for name, file in files.items():
        folder = PurePosixPath(name).parent
        if file.name == "state.json" and str(folder / "dataset_info.json") in files:
            try:
                shards = [str(folder / shard["filename"]) for shard in json.loads(file.read_bytes())["_data_files"]]
                splits[str(folder)] = {shard: files[shard] for shard in shards}
            except (OSError, *MALFORMED) as error:
                raise Error(f"The dataset in {notes.place} is not whole ({error}). Copy or save it again.") from error
    if splits:
        outside = [name for name in files if str(PurePosixPath(name).parent) not in splits]
        others = [name for name in outside if files[name].name != "dataset_dict.json"]
        notes.add("skipped {} beside the saved dataset", "file", len(others), f" ({listed(others)})")
    by_name = {_SPLIT_OF.get(PurePosixPath(folder).name, folder): shards for folder, shards in splits.items()}
    return by_name if len(by_name) == len(splits) else splits  # two with one name are for the user to choose from


def training_split(names: Collection[str], place: str) -> str:
    """Return the name of the split to train on."""
    if "train" not in names and len(names) > 1:
        raise Error(f"{place} has no split 'train', only {listed(names)}. Pass the one that you want.")
    return "train" if "train" in names else next(iter(names))


def _grouped(files: Files) -> dict[str, Files]:
    """Return the files by the split that their folders name, if those name several, or else that they name."""
    by_folder = _by_split(files, lambda place: str(place.parent))
    by_name = _by_split(files, lambda place: place.name)
    return by_folder if len(by_folder.keys() - {""}) > 1 else by_name


def _by_split(files: Files, words_of: Callable[[PurePosixPath], str]) -> dict[str, Files]:
    """Group files by the last word that names a split, as in "training_data_test.csv". Those without one get ""."""
    groups: defaultdict[str, dict[str, File]] = defaultdict(dict)
    for place, file in files.items():
        words = _BETWEEN_WORDS.split(words_of(PurePosixPath(place)).lower())
        named = [_SPLIT_OF[word] for word in words if word in _SPLIT_OF]
        groups[named[-1] if named else ""][place] = file
    return dict(groups)

"""What a source names: files, in a fixed order, or data in memory."""

import glob
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...display import shortened
from ...errors import Error, did_you_mean
from ..notes import Notes, listed
from .arrow import dataset_rows
from .decoding import File
from .splits import Files, note_mixing, saved_splits, splits_of, training_split

# Such as Jupyter's checkpoints, which would double the text.
_HIDDEN = re.compile(r"\..*|~\$.*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini")
_EXACT_IN_A_FLOAT = 2**53
_PAPERWORK = re.compile(r"(readme|licen[cs]e|dataset_infos?|_success|_(common_)?metadata)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """Files, by what messages call them, or else `items` in memory. `name` is a short word for the files."""

    name: str = ""
    label: str = "The data"
    paths: Mapping[str, File] = field(default_factory=dict)
    items: Iterable[Any] = ()
    splits: tuple[str, ...] = ()  # all that a folder has


class Formats(NamedTuple):
    """The formats that a folder's files may have."""

    by_suffix: Mapping[str, str]
    side_files: tuple[str, ...]  # those that are read only if the folder has no other


@dataclass(frozen=True)
class FolderSplit:
    """The path of a folder or zip whose "train" and "validation" are both read, with the one of them that is meant."""

    path: str
    name: str

    def __fspath__(self) -> str:
        return self.path


def find(source: Any, formats: Formats, notes: Notes) -> Source:
    """Find the files of a path, a glob or several `Path`s, or else the items in memory."""
    if isinstance(source, str | os.PathLike):
        return _named(os.fsdecode(source), formats, notes, source.name if isinstance(source, FolderSplit) else None)
    if isinstance(source, Iterator):  # of paths, if it comes from Path.glob
        start = list(islice(source, 1))
        source = {*start, *source} if start and isinstance(start[0], os.PathLike) else chain(start, source)
    if isinstance(source, list | tuple | set | frozenset) and source:
        if all(isinstance(item, os.PathLike) for item in source):
            names = source if isinstance(source, list | tuple) else sorted(source, key=_natural)
            paths = [path for name in names for path in find(name, formats, notes).paths.values()]
            return Source(_unpacked(paths[0]).stem, "the list of files", {str(path): path for path in paths})
        if all(isinstance(item, str) and "." in item[-20:] and os.path.isfile(item) for item in source):
            notes.add("these strings name files, but were taken as text. To read the files, pass Path objects")
    return Source(items=_in_memory(source, notes))


def suffix(path: File) -> str:
    """Return the suffix that tells a file's format, such as ".csv" for "A.CSV.gz"."""
    return _unpacked(path).suffix.lower()


def has_splits(source: Any) -> bool:
    """Return True for Hugging Face datasets by the names of their splits."""
    return isinstance(source, Mapping) and any(hasattr(each, "column_names") for each in source.values())


def _in_memory(source: Any, notes: Notes) -> Iterable[Any]:
    """Return the items of a source that is no file. The rows of a DataFrame come as dicts, and its gaps as None."""
    if has_splits(source):
        split = training_split(source, "The dataset")
        if others := [name for name in source if name != split]:
            notes.add(f"read the split 'train', and left out {listed(others)}")
        source = source[split]
    if hasattr(source, "with_format"):
        return dataset_rows(source)
    if hasattr(source, "isna"):
        source = _with_whole_numbers(source).astype(object).where(~source.isna(), None)
    if hasattr(source, "itertuples"):
        return (dict(zip(map(str, source.columns), row)) for row in source.itertuples(index=False, name=None))
    is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if not is_iterable or isinstance(source, bytes | bytearray | memoryview):
        raise Error(f"Cannot read from {type(source).__name__}. Pass a path, a list of strings or a DataFrame.")
    if isinstance(source, set | frozenset):
        return sorted(source, key=str)  # a set's own order differs from process to process
    return [source] if isinstance(source, Mapping) else source


def _with_whole_numbers(table: Any) -> Any:
    """Return a DataFrame or Series with integers again where pandas made floats of them, to have room for a gap."""
    if hasattr(table, "columns"):
        table = table.copy(deep=False)
        for position in range(len(table.columns)):
            table.isetitem(position, _with_whole_numbers(table.iloc[:, position]))
        return table
    if table.dtype.kind != "f" or not table.hasnans:
        return table
    numbers = table.dropna()
    are_whole = ((numbers % 1 == 0) & (numbers.abs() <= _EXACT_IN_A_FLOAT)).all()
    return table.astype("Int64") if are_whole else table


def _named(name: str, formats: Formats, notes: Notes, split: str | None) -> Source:
    """Find the files of a file's, zip's or folder's path, or of a glob."""
    if not name.strip() or "\0" in name:
        raise Error(f"{shortened(name)!r} is not a path. Name a file or a folder, or pass text in a list: [text].")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path) and suffix(path) == ".zip":
        return _one_split(path.stem, _members(path), formats, notes.at(path.name), split)
    if os.path.isfile(path):
        return Source(_unpacked(path).stem, path.name, {path.name: path})
    if os.path.isdir(path):
        files = _by_place(_walk(path, notes), path)
        return _one_split(path.resolve().name or "text", files, formats, notes.at(name), split)
    may_be_glob = "\n" not in name and len(name) < 1000
    matches = glob.glob(str(path), recursive=True) if may_be_glob else []
    found = [Path(match) for match in matches if os.path.isfile(match)]
    if not found:
        raise _missing(name, path)
    root = Path(os.path.commonpath([file.parent for file in found]))
    stem = _unpacked(found[0]).stem if len(found) == 1 else root.resolve().name
    files = _by_place(found, root)
    note_mixing(files, notes.at(name))
    return Source(stem or "text", name, files)


def _one_split(name: str, files: Files, formats: Formats, notes: Notes, split: str | None) -> Source:
    """Return the split of a folder or zip that a `FolderSplit` asks for, or else the one to train on."""
    if split == "validation":  # all that there is to say of the folder is said with its other split
        notes = Notes(notes.place)
    splits = saved_splits(files, notes) or splits_of(_data_files(files, formats, notes), notes)
    chosen = training_split(splits, notes.place) if split in (None, "train") else "validation"
    if chosen not in splits:
        raise Error(f"The validation files of {notes.place} are of another kind than the rest. Pass validation=.")
    used = (chosen, "validation") if split else (chosen,)
    if others := [other for other in splits if other not in used]:
        notes.add(f"read the split {chosen!r}, and left out {listed(others)}")
    return Source(name, notes.place, splits[chosen], splits=tuple(splits))


def _data_files(files: Files, formats: Formats, notes: Notes) -> Files:
    """Keep the files of a folder or zip that have a known format, without side files or a dataset's paperwork."""
    kinds = {place: formats.by_suffix.get(suffix(file)) for place, file in files.items()}
    known = {place: file for place, file in files.items() if kinds[place]}
    others = sorted({Path(place).suffix for place in files if place not in known})
    if not known:
        hint = f", only {listed(others)}" if others else ""
        if others and os.path.isdir(notes.place):
            pattern = Path(glob.escape(notes.place), "**", f"*{others[0]}").as_posix()
            hint += f". To read those as text, use a glob such as {pattern!r}"
        raise Error(f"{notes.place} has no text, tables, JSON or documents{hint}.")
    notes.add("skipped {} of other kinds", "file", len(files) - len(known), f" ({listed(others)})")
    paperwork = {place for place, file in known.items() if _PAPERWORK.match(file.name)}
    data = known.keys() - paperwork
    data = {place for place in data if kinds[place] not in formats.side_files} or data
    if not data or any(kinds[place] == "text" for place in data):
        data |= paperwork
    if beside := [known[place].name for place in known if place not in data]:
        notes.add(f"skipped {listed(beside)} beside the data", detail=". To read one, pass its own path")
    return {place: file for place, file in known.items() if place in data}


def _members(path: Path) -> dict[str, File]:
    """Return the files in a zip, without hidden ones. They are read in place."""
    try:
        archive = zipfile.ZipFile(path)
        names = [name for name in archive.namelist() if not name.endswith("/")]
        if names:
            archive.open(names[0]).close()  # which fails if it has a password or a rare compression
    except (zipfile.BadZipFile, OSError, RuntimeError) as error:
        raise Error(f"Cannot open {path.name}: {error}. Download it again, or unpack it and pass the folder.") from None
    visible = [name for name in names if not any(map(_HIDDEN.fullmatch, PurePosixPath(name).parts))]
    return {name: zipfile.Path(archive, name) for name in sorted(visible, key=_natural)}


def _walk(folder: Path, notes: Notes) -> Iterator[Path]:
    """Yield every file below a folder, but for hidden ones."""
    try:
        paths = [path for path in folder.iterdir() if not _HIDDEN.fullmatch(path.name)]
    except OSError as error:
        notes.at(str(folder)).add(f"skipped ({error.strerror})")
        return
    for path in paths:
        if os.path.isfile(path):
            yield path
        elif os.path.isdir(path) and not path.is_symlink():
            yield from _walk(path, notes)
        else:
            notes.at(str(path)).add("skipped, being a link or a special file")


def _by_place(paths: Iterable[Path], root: Path) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in sorted(paths, key=_natural)}


def _natural(path: object) -> tuple[str, str]:
    """Return a key that sorts alike on every system, with chapter 2 before chapter 10."""
    name = str(path).replace(os.sep, "/")
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _missing(name: str, path: Path) -> Error:
    if re.match(r"\w+://", name):
        return Error(f"{shortened(name, 200)} is an address, not a file. Download it first, and pass its path.")
    if "\n" in name or len(name) > 1000 or (" " in name and not re.search(r"\.\w{1,8}$|[/\\]", name)):
        return Error(f"There is no file {shortened(name)!r}. A string is always a path; pass text in a list: [text].")
    try:
        hint = did_you_mean(path.name, os.listdir(path.parent))
    except OSError:
        hint = f" The folder {path.parent} is not there either."
    where = "" if path.is_absolute() else f" The working folder is {Path.cwd()}."
    return Error(f"{'No file matches' if '*' in name else 'There is no file'} {name}.{hint}{where}")


def _unpacked(file: File) -> Path:
    path = Path(file.name)
    return Path(path.stem) if path.suffix.lower() in (".gz", ".bz2", ".xz") else path

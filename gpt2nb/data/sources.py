"""Which files a source names, and which format each of them holds."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from ..errors import Error, did_you_mean
from .decoding import NotText, text_pieces
from .notes import Notes, excerpt, listed

Format = Literal["text", "table", "json"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ""), "text"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
}
_PACKED = (".gz", ".bz2", ".xz")
_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Opened:
    """A file that is being read. `notes.place` is what messages call it."""

    format: Format
    pieces: Iterator[str]
    notes: Notes


@dataclass(frozen=True)
class Files:
    """The files of a source, by what messages call them."""

    name: str
    label: str
    paths: dict[str, Path]

    def open(self, encoding: str | None, notes: Notes) -> Iterator[Opened]:
        for place, path in self.paths.items():
            pieces = text_pieces(path, encoding, notes.at(place))
            try:
                head = next(pieces, "") + next(pieces, "")
            except NotText:
                if len(self.paths) == 1:
                    raise
                notes.at(place).add("skipped, not being text")
                continue
            if head.strip() or (head := head + next((piece for piece in pieces if piece.strip()), "")).strip():
                yield Opened(_format(path, head, notes.at(place)), chain([head], pieces), notes.at(place))
            elif len(self.paths) > 1:
                notes.at(place).add("skipped, being empty")


def settled(source: Any) -> Any:
    """The source, with an iterator of paths, such as `Path.glob` gives, made into a sorted list."""
    if not isinstance(source, Iterator):
        return source
    start = list(islice(source, 1))
    if start and isinstance(start[0], os.PathLike):
        return sorted([*start, *source], key=_natural)
    return chain(start, source)


def find_files(source: Any, notes: Notes) -> Files | None:
    """The files that a path, a glob or a list of `Path`s names. None if the source is data in memory."""
    if isinstance(source, str | os.PathLike):
        return _named(os.fsdecode(source), notes)
    if not isinstance(source, list | tuple | set | frozenset) or not source:
        return None
    if all(isinstance(item, os.PathLike) for item in source):
        names = source if isinstance(source, list | tuple) else sorted(source, key=_natural)
        paths = [path for name in names for path in _named(os.fsdecode(name), notes).paths.values()]
        return Files(_stem(paths[0]), "the list of files", {str(path): path for path in paths})
    if all(isinstance(item, str) and _suffix(Path(item[-20:])) and os.path.isfile(item) for item in source):
        notes.add("these strings name files, but were taken as the text itself. To read the files, pass Path objects")
    return None


def in_memory(source: Any) -> Iterable[Any]:
    """The items of a source that is no file. The rows of a DataFrame come as dicts, and its gaps as None."""
    if hasattr(source, "isna") and hasattr(source, "astype"):
        source = source.astype(object).where(~source.isna(), None)
        if hasattr(source, "itertuples"):
            return (dict(zip(map(str, source.columns), row)) for row in source.itertuples(index=False, name=None))
    if isinstance(source, bytes | bytearray | memoryview) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise Error(f"Cannot read from {type(source).__name__}. Pass a path, a list of strings or a DataFrame.")
    if isinstance(source, set | frozenset):
        return sorted(source, key=str)  # a set's own order differs from process to process
    return [source] if isinstance(source, Mapping) else source


def _named(name: str, notes: Notes) -> Files:
    if not name.strip() or "\0" in name:
        raise Error(f"{excerpt(name)!r} is not a path. Name a file or a folder, or pass text in a list: [text].")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return Files(_stem(path), path.name, {path.name: path})
    if os.path.isdir(path):
        found = list(_walk(path, notes))
        known = [each for each in found if _suffix(each) in _FORMATS]
        others = sorted({each.suffix for each in set(found) - set(known)})
        if not known:
            hint = (
                f", only {listed(others)}. To read those as text, use a glob such as '*{others[0]}'" if others else ""
            )
            raise Error(f"The folder {name} has no text, Markdown, CSV or JSON files{hint}.")
        notes.at(name).add("skipped {} of other kinds", "file", len(found) - len(known), f" ({listed(others)})")
        return Files(path.resolve().name or "text", name, _by_place(known, path))
    if re.search(r"[*?[]", name) and "\n" not in name and len(name) < 1000:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True) if os.path.isfile(match)]
        if matches:
            root = Path(os.path.commonpath([match.parent for match in matches]))
            stem = _stem(matches[0]) if len(matches) == 1 else root.resolve().name
            return Files(stem or "text", name, _by_place(matches, root))
    raise _missing(name, path)


def _walk(folder: Path, notes: Notes) -> Iterator[Path]:
    """Every file below `folder`, but for hidden ones such as Jupyter's checkpoints, which would double the text."""

    def refused(error: OSError) -> None:
        notes.at(str(error.filename)).add(f"skipped ({error.strerror})")

    for parent, folders, names in os.walk(folder, onerror=refused):
        for group in folders, names:
            group[:] = [name for name in group if not name.startswith((".", "~$")) and name not in _LITTER]
        for path in (Path(parent, name) for name in folders + names):
            if path.is_file():
                yield path
            elif path.is_symlink() or not path.is_dir():
                notes.at(str(path)).add("skipped, being a link or a special file")


def _by_place(paths: list[Path], root: Path) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in sorted(paths, key=_natural)}


def _natural(path: object) -> tuple[str, str]:
    """An order that is the same on every system, with chapter 2 before chapter 10."""
    name = str(path).replace(os.sep, "/")
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _missing(name: str, path: Path) -> Error:
    if re.match(r"\w+://", name):
        return Error(f"{excerpt(name, 200)} is an address, not a file. Download it first, and pass its path.")
    if "\n" in name or len(name) > 1000 or (" " in name and not re.search(r"\.\w{1,8}$|[/\\]", name)):
        return Error(f"There is no file {excerpt(name)!r}. A string is always a path; pass text in a list: [text].")
    try:
        hint = did_you_mean(path.name, os.listdir(path.parent))
    except OSError:
        hint = f" The folder {path.parent} is not there either."
    where = "" if path.is_absolute() else f" The working folder is {Path.cwd()}."
    return Error(f"{'No file matches' if '*' in name else 'There is no file'} {name}.{hint}{where}")


def _unpacked(path: Path) -> Path:
    return Path(path.stem) if path.suffix.lower() in _PACKED else path


def _stem(path: Path) -> str:
    return _unpacked(path).stem


def _suffix(path: Path) -> str:
    return _unpacked(path).suffix.lower()


def _format(path: Path, head: str, notes: Notes) -> Format:
    """What the suffix says, unless the first line plainly says otherwise."""
    named = _FORMATS.get(_suffix(path), "text")
    first = head.lstrip().partition("\n")[0]
    if named != "json" and re.match(r'\[?\s*[{[]\s*"', first):
        try:
            json.loads(first)
        except (ValueError, RecursionError):
            return named
        notes.add("read as JSON, which its first line is")
        return "json"
    if named == "text" and "\t" in first and {"text", "response"} & set(first.lower().split("\t")):
        notes.add("read as a table, since its first line is a header with tabs")  # Excel's "Unicode Text"
        return "table"
    return named

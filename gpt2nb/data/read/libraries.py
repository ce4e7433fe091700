"""What all formats that a library parses have in common: the import, the limit on their size, and a damaged file."""

import importlib
import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from ...display import MiB, shortened, size
from ...errors import Error
from . import decoding
from .decoding import File

UNPACKED_LIMIT = 128 * MiB  # bytes of a document or workbook, which is parsed in memory
MARKUP_LIMIT = 16 * MiB  # characters of HTML or YAML, whose parsers need far more time and memory for each


def imported(module: str, package: str, place: str) -> ModuleType:
    """Import a module that only some formats need, or raise an error with the line that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        others = "" if package == "pyarrow" else " The extra gpt2nb[documents] has it, with those for other documents."
        raise Error(
            f"Reading {place} needs {package}. Run `pip install {package}`, and then this again.{others}"
        ) from None


def whole_file(path: File, place: str) -> io.BytesIO:
    """Return a file's bytes, unless they pass the limit."""
    file = io.BytesIO()
    for block in decoding.blocks(path, place):
        file.write(block)
        check_size(file.tell(), UNPACKED_LIMIT, place)
    file.seek(0)
    return file


def whole_zip(path: File, place: str) -> io.BytesIO:
    """Return the bytes of a zipped format, unless its parts pass the limit. None unpacks to more than it declares."""
    file = whole_file(path, place)
    with zipfile.ZipFile(file) as archive:
        check_size(sum(part.file_size for part in archive.infolist()), UNPACKED_LIMIT, place)
    return file


def whole_text(pieces: Iterable[str], place: str) -> str:
    """Return a file's text, unless it passes the limit."""
    text = io.StringIO()
    for piece in pieces:
        text.write(piece)
        check_size(text.tell(), MARKUP_LIMIT, place)
    return text.getvalue()


def check_size(unpacked: int, limit: int, place: str) -> None:
    if unpacked > limit:
        raise Error(
            f"{place} unpacks to more than the limit of {size(limit)} for its format. "
            "Split it up, or save it as .txt, .csv or .jsonl, which can be of any size."
        )


@contextmanager
def parsing(place: str, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a bad file, which can be any exception, into an error that names the file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(
            f"{place} is no {kind}, or is damaged or has a password ({shortened(str(error), 200)}). "
            "Copy it again, or open it and save a copy in that format, without a password."
        ) from error

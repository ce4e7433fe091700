"""A file's bytes as clean text, piece by piece: unpacked, decoded, with Unix line ends and composed accents."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from ..display import MiB
from ..errors import Error
from .notes import Notes

File = Path | zipfile.Path

PIECE = MiB
"""Bytes or characters read at a time."""

RECORD_LIMIT = 16 * MiB
"""The most characters in one record of a file. A continuous text has no limit."""

END = b"\xff"
"""What follows each document in a stream of them. No UTF-8 text holds this byte."""

_PACKED: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_HEAD = 8192  # bytes by which to tell what kind of file it is
_SAMPLE = 200_000  # bytes, which is as many as chardet looks at
_LONG_ASCII = re.compile(rb"([\0-\x7f]{100})[\0-\x7f]+([\0-\x7f]{100})")
_NAMES = {".doc": "a Word file", ".docx": "a Word file", ".xls": "an Excel file", ".xlsx": "an Excel file"}
_NAMES |= {".odt": "an OpenDocument file", ".ods": "an OpenDocument file", ".epub": "an EPUB book"}
_NAMES |= dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zst", ".zip"), "an archive")
_LOOKS_LIKE_TEXT = {b"%PDF-": "a PDF", b"{\\rtf": "a Rich Text (RTF) file"}
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]")
_ODDITIES = {"\xa0": "no-break space", "\x1b": "terminal escape code", "\ufffd": "replacement character"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class NotData(Error):
    """A file holds nothing of the kind that is being read. Among several files it is skipped; alone it is refused."""


@contextmanager
def opened(path: File, place: str) -> Iterator[IO[bytes]]:
    """Open a file, unpacking it if it is compressed."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
            file.seek(0)
            unpack = next((unpack for magic, unpack in _PACKED.items() if re.match(magic, start)), None)
            yield unpack(file) if unpack else file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise Error(f"{place} is damaged or cut short ({error}). Copy or download it again.") from error
    except OSError as error:
        raise Error(f"Cannot read {place}: {error.strerror or error}. Check that it is whole and yours.") from error


def blocks(path: File, place: str) -> Iterator[bytes]:
    with opened(path, place) as file:
        while block := file.read(PIECE):
            yield block


def text_pieces(path: File, given: str | None, notes: Notes) -> Iterator[str]:
    """Yield the text of a file, in pieces that are not empty. Each ends with a line, unless that is very long."""
    encoding = _encoding(path, given, notes)
    with opened(path, notes.place) as file:
        if _is_binary(file.read(_HEAD).decode(encoding, "replace")):
            raise _not_text(path, notes.place)
        file.seek(0)
        text_file = io.TextIOWrapper(file, encoding)
        try:
            while text := text_file.read(PIECE) + text_file.readline(MiB):
                if piece := cleaned(text, notes):
                    yield piece
        except UnicodeError:
            text_file.seek(0)
            text_file.reconfigure(errors="replace")
            number = next((number for number, line in enumerate(text_file, 1) if "\ufffd" in line), 1)
            raise Error(
                f"Line {number:,} of {notes.place} is not valid {encoding}. If it mixes encodings or is cut short, "
                'mend that line. If all of it has another encoding, pass that, as in encoding="cp1251".'
            ) from None


def lines(pieces: Iterable[str], place: str) -> Iterator[str]:
    """Yield lines without their ends. Unlike `splitlines`, it leaves form feeds and the like inside a line."""
    held, number = "", 1
    for piece in pieces:
        parts = (held + piece).split("\n")
        if len(parts[0]) > RECORD_LIMIT:
            raise too_long(f"Line {number:,} of {place}")
        held = parts.pop()
        number += len(parts)
        yield from parts
    if held:
        yield held


def too_long(what: str, limit: int | None = None) -> Error:
    return Error(
        f"{what} is longer than the limit of {limit or RECORD_LIMIT:,} characters for one record. Check its quotes "
        "and separators, or split it up. A plain text file, read without separator=, can be of any length."
    )


def cleaned(text: str, notes: Notes) -> str:
    """Return text without the traces of the program that saved it."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii() and "\0" not in text:
        return text
    for character, noun in ("\0", "NUL character"), ("\ufeff", "stray byte-order mark"):
        if character in text:
            notes.add("removed {}", noun, text.count(character))
            text = text.replace(character, "")
    if unicodedata.is_normalized("NFC", text):
        return text
    notes.add("joined letters with their accents (Unicode NFC)")
    return unicodedata.normalize("NFC", text)


def utf8(text: str, notes: Notes) -> bytes:
    """Encode a finished text. Half a surrogate pair, as left by cutting an emoji in two, cannot be encoded."""
    if text.isascii() and "\x1b" not in text:
        return text.encode()
    for oddity, noun in _ODDITIES.items():
        if oddity in text:
            notes.add("kept {}, which the model will learn to write", noun, text.count(oddity))
    try:
        return text.encode()
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        notes.add("put U+FFFD in place of {} (half a surrogate pair)", "broken character", count)
        return text.encode()


def _encoding(path: File, given: str | None, notes: Notes) -> str:
    """Return the encoding that a byte-order mark or the user names; or else UTF-8 if it fits, or chardet's guess."""
    try:
        "a".encode("utf-8" if given is None else given)
    except (LookupError, TypeError, ValueError):
        raise Error(f'{given!r} is not a text encoding. Try "utf-8" or "cp1252", or leave it out.') from None
    with opened(path, notes.place) as file:
        head = file.read(_HEAD)
    for start, kind in _LOOKS_LIKE_TEXT.items():
        if head.startswith(start):
            raise _not_text(path, notes.place, kind)
    has_mark = head.startswith(_BYTE_ORDER_MARKS)
    if given and not has_mark:
        name = codecs.lookup(given).name
        order = "be" if head.startswith(b"\0") else "le"  # without a mark, the first character shows it
        return f"{name}-{order}" if name in ("utf-16", "utf-32") else name
    is_wide = head.count(0) > 1 + len(head) / 30  # UTF-16 can be valid UTF-8 too, with a NUL beside each letter
    sample = head if has_mark or is_wide else _sample_unless_utf8(path, notes.place)
    if not sample:
        return "utf-8"
    guess = chardet.detect(sample)["encoding"]
    if guess is None:
        raise _not_text(path, notes.place)
    name = codecs.lookup("cp1252" if guess == "ISO-8859-1" else guess).name  # which adds curly quotes to it
    if not has_mark:
        word = re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample.decode(name, "ignore"))
        check = f". If {word[0]!r} looks wrong, pass encoding=" if word else ""
        notes.add(f"not UTF-8, so read as {name}", detail=check)
    elif given and codecs.lookup(given).name[:5] != name[:5]:
        notes.add(f"read as {name}, as its byte-order mark says, and not as {given}")
    return name


def _sample_unless_utf8(path: File, place: str) -> bytes:
    """Return the bytes outside ASCII, wherever they lie, with those around them. UTF-8 gives none, even if damaged."""
    sample = b""
    for block in blocks(path, place):
        if block.isascii() and sample.isascii():
            sample = (sample + block[-100:])[-100:]
            continue
        sample += _LONG_ASCII.sub(rb"\1\2", block)
        text = sample.decode("utf-8", "ignore")
        invalid_bytes = len(sample) - len(text.encode())
        if len(text) - len(text.encode("ascii", "ignore")) >= invalid_bytes:
            return b""
        if len(sample) > _SAMPLE:
            break
    return b"" if sample.isascii() else sample[:_SAMPLE]


def _is_binary(sample: str) -> bool:
    return len(_CONTROL.findall(sample)) > 1 + len(sample) / 50 or sample.count("\0") > len(sample) * 0.4


def _not_text(path: File, place: str, kind: str = "a binary file") -> NotData:
    kind = next((_NAMES[suffix] for suffix in Path(path.name.lower()).suffixes if suffix in _NAMES), kind)
    remedy = "Unpack it and pass the folder" if kind == "an archive" else "Save or export it as text (.txt) or CSV"
    check = " If it is text, pass its encoding=." if kind == "a binary file" else ""
    return NotData(f"{place} is {kind}, not text. {remedy}.{check}")

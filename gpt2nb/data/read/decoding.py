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
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from ...display import MiB
from ...errors import Error
from ..notes import Notes

File = Path | zipfile.Path

PIECE = MiB  # bytes or characters read at a time
RECORD_LIMIT = 16 * MiB  # characters in one line or record, past which a quote or a separator is surely wrong
END = b"\xff"  # follows each document in a stream of them, since no UTF-8 text holds this byte

_PACKED: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_DOCUMENTS = {b"%PDF-": "a PDF", b"{\\rtf": "a Rich Text (RTF) file"}  # which can pass for text
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_HEAD = 8192  # bytes that tell text from binary
_SAMPLE_BLOCKS = 4
_SAMPLE_BYTES = 200_000  # as many as chardet looks at
_LONG_ASCII = re.compile(rb"([\0-\x7f]{100})[\0-\x7f]+([\0-\x7f]{100})")
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]|\0\0")
_REMOVED = {"\0": "NUL character", "\ufeff": "stray byte-order mark"}
_REPORTED = {"\xa0": "no-break space", "\x1b": "terminal escape code", "\ufffd": "replacement character"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class NotData(Error):
    """A file holds nothing of the kind that is being read. Among several files it is skipped; alone it is refused."""


@contextmanager
def _opened(path: File, place: str) -> Iterator[IO[bytes]]:
    """Open a file, and unpack it if its first bytes say that it is compressed."""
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
    """Yield the unpacked bytes of a file, in blocks that end with a line unless that is very long."""
    with _opened(path, place) as file:
        while block := file.read(PIECE) + file.readline(MiB):
            yield block


def text_pieces(path: File, given: str | None, notes: Notes) -> Iterator[str]:
    """Yield the text of a file, in pieces that are not empty. Each ends with a line, unless that is very long."""
    with _opened(path, notes.place) as file:
        head = file.read(_HEAD)
        encoding = _encoding(path, head, given, notes)
        file.seek(0)
        text_file = io.TextIOWrapper(file, encoding)
        try:
            yield from pieces_of(text_file, notes)
        except UnicodeError:
            text_file.seek(0)
            text_file.reconfigure(errors="replace")
            number = next((number for number, line in enumerate(text_file, 1) if "\ufffd" in line), 1)
            raise Error(
                f"Line {number:,} of {notes.place} is not valid {encoding}. If it mixes encodings or is cut short, "
                'mend that line. If all of it has another encoding, pass that, as in encoding="cp1251".'
            ) from None


def pieces_of(file: IO[str], notes: Notes) -> Iterator[str]:
    while text := file.read(PIECE) + file.readline(MiB):
        if piece := cleaned(text, notes):
            yield piece


def _encoding(path: File, head: bytes, given: str | None, notes: Notes) -> str:
    """Return the encoding that a byte-order mark or the user names; or else UTF-8 if it fits, or chardet's guess."""
    try:
        "a".encode("utf-8" if given is None else given)
    except (LookupError, TypeError, ValueError):
        raise Error(f'{given!r} is not a text encoding. Try "utf-8" or "cp1252", or leave it out.') from None
    has_mark = head.startswith(_BYTE_ORDER_MARKS)
    is_wide = head.count(0) > 1 + len(head) / 30  # UTF-16 can be valid UTF-8 too, with a NUL beside each letter
    sample = b""
    if has_mark or not given:
        sample = head if has_mark or is_wide else _sample_unless_utf8(path, notes.place)
    guess = chardet.detect(sample)["encoding"] if sample else given or "utf-8"
    if guess is None or head[:5] in _DOCUMENTS or _is_binary(head.decode(guess, "replace")):
        raise NotData(
            f"{notes.place} is {_DOCUMENTS.get(head[:5], 'a binary file')}, not text. Save a document or spreadsheet "
            "as .docx, .pdf, .xlsx, .txt or .csv, with that ending, or unpack an archive and pass the folder. "
            "If it is text after all, pass its encoding=."
        )
    if sample and guess == "ISO-8859-1":
        guess = "cp1252"  # which adds curly quotes to it
    name = codecs.lookup(guess).name
    if has_mark:
        if given and codecs.lookup(given).name[:5] != name[:5]:
            notes.add(f"read as {name}, as its byte-order mark says, and not as {given}")
        return name
    if sample:
        word = re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample.decode(name, "ignore"))
        check = f". If {word[0]!r} looks wrong, pass encoding=" if word else ""
        notes.add(f"not UTF-8, so read as {name}", detail=check)
    if name in ("utf-16", "utf-32"):  # without a mark, the first character shows the order of the bytes
        return name + ("-be" if head.startswith(b"\0") else "-le")
    return name


def _sample_unless_utf8(path: File, place: str) -> bytes:
    """Return the first bytes outside ASCII, wherever they lie, with those around them. UTF-8 gives none."""
    telling = islice((block for block in blocks(path, place) if not block.isascii()), _SAMPLE_BLOCKS)
    sample = b"".join(telling)
    text = sample.decode("utf-8", "ignore")
    valid_letters = len(text) - len(text.encode("ascii", "ignore"))
    invalid_bytes = len(sample) - len(text.encode())
    if valid_letters >= invalid_bytes:  # stray bytes in UTF-8 are refused later, with their line
        return b""
    return _LONG_ASCII.sub(rb"\1\2", sample)[:_SAMPLE_BYTES]


def _is_binary(start: str) -> bool:
    return len(_CONTROL.findall(start)) > 1 + len(start) / 50


def lines(pieces: Iterable[str], place: str) -> Iterator[str]:
    """Yield lines without their ends. Unlike `splitlines`, it leaves form feeds and the like inside a line."""
    unfinished = ""
    for piece in pieces:
        *whole, unfinished = (unfinished + piece).split("\n")
        yield from whole
        if len(unfinished) > RECORD_LIMIT:
            raise too_long(f"A line of {place}", RECORD_LIMIT)
    if unfinished:
        yield unfinished


def too_long(what: str, limit: int) -> Error:
    return Error(
        f"{what} is longer than the limit of {limit:,} characters for one record. Check its quotes and separators, "
        "or split it up. A plain text file, read without separator=, can be of any length."
    )


def cleaned(text: str, notes: Notes) -> str:
    """Return text without the traces of the program that saved it."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii() and "\0" not in text:
        return text
    for character, noun in _REMOVED.items():
        if character in text:
            notes.add("removed {}", noun, text.count(character))
            text = text.replace(character, "")
    composed = unicodedata.normalize("NFC", text)
    if composed != text:
        notes.add("joined letters with their accents (Unicode NFC)")
    return composed


def utf8(text: str, notes: Notes) -> bytes:
    """Encode a finished text, and report its odd characters."""
    if text.isascii() and "\x1b" not in text:
        return text.encode()
    for character, noun in _REPORTED.items():
        if character in text:
            notes.add("kept {}, which the model will learn to write", noun, text.count(character))
    try:
        return text.encode()
    except UnicodeEncodeError:  # as left by cutting an emoji in two
        text, count = _SURROGATE.subn("\ufffd", text)
        notes.add("put U+FFFD in place of {} (half a surrogate pair)", "broken character", count)
        return text.encode()

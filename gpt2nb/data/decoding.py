"""A file's bytes as clean text, piece by piece: unpacked, decoded, with Unix line ends and composed accents."""

import bz2
import codecs
import gzip
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import charset_normalizer

from ..display import MiB
from ..errors import Error
from .notes import Notes

PIECE = MiB
"""Bytes read at a time."""

RECORD_LIMIT = 16 * MiB
"""The most characters in one record of a file. A continuous text has no limit."""

END = b"\xff"
"""What follows each document in a stream of them. No UTF-8 text holds this byte."""

_PACKED: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts like the UTF-16 mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_EXPORT, _UNPACK = "Save or export it as plain text (.txt) or CSV.", "Unpack it and pass the folder."
_OFFICE = {".docx": "a Word file", ".doc": "a Word file", ".xlsx": "an Excel file", ".xls": "an Excel file"}
_OFFICE |= {".odt": "an OpenDocument file", ".ods": "an OpenDocument file", ".epub": "an EPUB book"}
_SIGNATURES = {
    rb"%PDF-": ("a PDF", _EXPORT),
    rb"\{\\rtf": ("a Rich Text (RTF) file", _EXPORT),
    rb"\xd0\xcf\x11\xe0": ("a Microsoft Office file", _EXPORT),
    rb"PK\x03\x04|PK\x05\x06": ("a zip archive", _UNPACK),
    rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|(?s:.{257})ustar[\0 ]": ("an archive", _UNPACK),
    rb"PAR1[\0-\x1f]": ("a Parquet file", "Unpack it if it is packed, and name it .parquet."),
    rb"SQLite format 3\0": ("an SQLite database", _EXPORT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": ("an image", "Pass a text file."),
}
_ODDITIES = {"\xa0": "no-break space", "\x1b": "terminal escape code", "\ufffd": "replacement character"}
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]")
_MOST_MESS = 1.2  # by charset_normalizer's measure. Its default refuses short texts such as "Ça a été créé à Noël"
_SURROGATE = re.compile("[\ud800-\udfff]")


class NotText(Error):
    """A file is binary. In a folder it is skipped; alone it is refused."""


def text_pieces(path: Path, encoding: str | None, notes: Notes) -> Iterator[str]:
    """The text of a file, in pieces that are not empty. The first is long enough to tell its format by."""
    blocks = _blocks(path, notes.place)
    head = next(blocks, b"")
    for signature, (kind, remedy) in _SIGNATURES.items():
        if re.match(signature, head):
            if path.suffix.lower() in _OFFICE:
                kind, remedy = _OFFICE[path.suffix.lower()], _EXPORT
            raise NotText(f"{notes.place} is {kind}, not text. {remedy}")
    held = ""
    for number, text in enumerate(_decoded(chain([head], blocks), _declared(head, encoding, notes), notes)):
        text = held + (text if number else text.removeprefix("\ufeff"))
        cut = _last_letter(text)
        held = text[cut:]
        if piece := cleaned(text[:cut], notes):
            yield piece
    if piece := cleaned(held, notes):
        yield piece


def lines(pieces: Iterable[str], place: str) -> Iterator[str]:
    """Lines without their ends. Unlike `splitlines`, it leaves form feeds and the like inside a line."""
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
    """Text without the traces of the program that saved it."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    for character, noun in ("\0", "NUL character"), ("\ufeff", "stray byte-order mark"):
        if character in text:
            notes.add("removed {}", noun, text.count(character))
            text = text.replace(character, "")
    if unicodedata.is_normalized("NFC", text):
        return text
    notes.add("joined letters with their accents (Unicode NFC)")
    parts, start = [], 0
    while start < len(text):  # in short parts, since the time is quadratic in a pile of accents
        part = text[start : start + 1024]
        part = part[: _last_letter(part)] if start + 1024 < len(text) else part
        parts.append(unicodedata.normalize("NFC", part))
        start += len(part)
    return "".join(parts)


def utf8(text: str, notes: Notes) -> bytes:
    """The bytes of a finished text. Half a surrogate pair, as left by cutting an emoji in two, has none."""
    for oddity, noun in _ODDITIES.items():
        if oddity in text:
            notes.add("kept {}, which the model will learn to write", noun, text.count(oddity))
    try:
        return text.encode()
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        notes.add("put U+FFFD in place of {} (half a surrogate pair)", "broken character", count)
        return text.encode()


def _blocks(path: Path, place: str) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        opener = next((opener for magic, opener in _PACKED.items() if re.match(magic, start)), open)
        with opener(path, "rb") as file:
            while block := file.read(PIECE):
                yield block
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise Error(f"{place} is damaged or cut short ({error}). Copy or download it again.") from error
    except OSError as error:
        raise unreadable(place, error) from error


def unreadable(place: str, error: OSError) -> Error:
    return Error(f"Cannot read {place}: {error.strerror or error}. Check that it is whole and that you may read it.")


def _declared(head: bytes, given: str | None, notes: Notes) -> str | None:
    """The encoding that a byte-order mark names, or else the user."""
    try:
        if given is not None:
            "a".encode(given)
            given = codecs.lookup(given).name
    except (LookupError, TypeError, ValueError):
        raise Error(f'{given!r} is not a text encoding. Try "utf-8" or "cp1252", or leave it out.') from None
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            if given and given[:5] != name[:5]:
                notes.add(f"read as {name}, as its byte-order mark says, and not as {given}")
            return name
    if given in ("utf-16", "utf-32"):  # without a mark, the first character shows the order of the bytes
        return f"{given}-be" if head.startswith(b"\0") else f"{given}-le"
    return given


def _guessed(sample: bytes, notes: Notes) -> str:
    """Almost any bytes are valid UTF-16 and cp1252, so those two are offered only where they can be meant."""
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    text = sample.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    offered = ["utf_8", "cp1252"] if invalid > 10 * valid else ["utf_8"]
    if max(even, odd) > 1 + 8 * min(even, odd) + len(sample) / 30:
        offered = ["utf_16_le", "utf_16_be"]
    best = charset_normalizer.from_bytes(sample, cp_isolation=offered, threshold=_MOST_MESS).best()
    if best is None or best.encoding == "utf_8":
        return "utf-8"
    name, word = best.encoding.replace("_", "-"), re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", str(best))
    notes.add(f"not UTF-8, so read as {name}", detail=f". If {word[0]!r} looks wrong, pass encoding=" if word else "")
    return name


def _decoded(blocks: Iterable[bytes], encoding: str | None, notes: Notes) -> Iterator[str]:
    """Without an encoding, the first block that is not plain ASCII decides."""
    decoder, line = codecs.getincrementaldecoder(encoding or "ascii")(), 1
    for number, (block, following) in enumerate(pairwise(chain(blocks, [b""]))):
        if encoding is None and (not block.isascii() or (number == 0 and b"\0" in block)):
            encoding = _guessed(block + following, notes)  # a block can end in half a character
            decoder = codecs.getincrementaldecoder(encoding)()
        if number == 0 and _is_binary(block[:8192].decode(encoding or "ascii", "replace")):
            raise NotText(f"{notes.place} is a binary file, not text. {_EXPORT} If it is text, check encoding=.")
        try:
            text = decoder.decode(block, final=not following)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding or "ascii", "replace").count("\n")
            raise Error(
                f"Line {line:,} of {notes.place} is not valid {encoding} "
                f'(byte 0x{error.object[error.start]:02x}). Pass its encoding, as in encoding="cp1251" or '
                '"shift_jis". If it mixes encodings or is cut short, mend that line and save it as UTF-8.'
            ) from None
        line += text.count("\n")
        yield text


def _is_binary(sample: str) -> bool:
    return len(_CONTROL.findall(sample)) > 1 + len(sample) / 50 or sample.count("\0") > len(sample) * 0.4


def _last_letter(text: str) -> int:
    """Where the last character starts that the next piece may yet add to: with an accent, or a CR with its LF."""
    for index in range(len(text) - 1, max(len(text) - 64, -1), -1):
        character = text[index]
        if character == "\n":
            return index + 1
        if unicodedata.category(character)[0] != "M" and not "\u1160" <= character <= "\u11ff":  # Hangul vowels, finals
            return index
    return len(text) if len(text) >= 64 else 0

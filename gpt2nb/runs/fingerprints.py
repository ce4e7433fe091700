"""Fingerprints of what a run is made from. They are part of the stored format: a change here loses users their runs."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..files import Content, checksum, file_content
from ..tensorfile import tensor_content

UNKNOWN = ""
"""Stands for a fingerprint that cannot be taken."""

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")


def of_weights(weights: Mapping[str, Tensor]) -> int:
    return checksum(tensor_content(weights))["crc32"]


def of_weight_files(folder: Path) -> str:
    files = sorted(each for each in folder.iterdir() if each.suffix in (".safetensors", ".bin"))
    return "-".join(f"{checksum(file_content(each))['crc32']:08x}" for each in files)


def of_tokenizer_files(folder: Path) -> str:
    return digest([(folder / name).read_bytes() for name in _TOKENIZER_FILES if (folder / name).is_file()])


def of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest(value: object) -> str:
    """Hash bytes, and whatever JSON can hold, alike in every process."""
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        hashed.update(piece)
    return hashed.hexdigest()


def _pieces(value: Any) -> Content:
    """Yield the bytes that stand for `value` in a digest."""
    if isinstance(value, int | float | str | bytes):
        yield ascii(value).encode() + b","
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
        yield b";"
    else:
        assert value is None
        yield b"'NoneType',"

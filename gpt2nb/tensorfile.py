"""Reading and writing the safetensors format, one tensor at a time.

The safetensors package reads. The writer is ours, since the package's wants every tensor on the host at once, and
these bytes are also what fingerprints of weights are taken from.
"""

import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from .display import MiB
from .errors import Error
from .files import Content

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_MOST_MAPPED = 16 * MiB
_LEAST_MAPPED = MiB
_WRITTEN_AT_ONCE = 8 * MiB
_ROUNDING_SEED = 2**31 + 16  # none from which a new model's weights are likely to have been drawn
_ALIGNMENT = 8  # bytes


class Deferred(NamedTuple):
    """A tensor whose values are worked out only while it is written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Callable[[], Iterable[torch.Tensor]]
    """Gives its rows, in order, in any number of pieces."""


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's bytes, without a copy if it is contiguous and on the CPU."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data


def tensor_content(
    tensors: Mapping[str, torch.Tensor | Deferred], dtype: torch.dtype | None = None, by_chance: bool = False
) -> Content:
    """Yield the bytes of a safetensors file that holds `tensors`. Given a `dtype`, each is converted in its turn.

    It is rounded to the nearest number or, for weights that have been tuned, `by_chance`.
    """
    dtypes = {name: dtype or tensor.dtype for name, tensor in tensors.items()}
    names = sorted(tensors, key=lambda name: -dtypes[name].itemsize)  # widest first keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start = end
        end += math.prod(tensor.shape) * dtypes[name].itemsize
        header[name] = {"dtype": DTYPES[dtypes[name]], "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % _ALIGNMENT)
    yield len(encoded).to_bytes(8, "little") + encoded
    generator = torch.Generator().manual_seed(_ROUNDING_SEED)  # the same weights always give the same bytes
    for name in names:
        tensor = tensors[name]
        for piece in tensor.pieces() if isinstance(tensor, Deferred) else [tensor]:
            numbers = piece.detach().cpu().reshape(-1)
            for part in numbers.split(_WRITTEN_AT_ONCE // dtypes[name].itemsize):
                yield _bytes_of(_rounded(part, dtypes[name], generator) if by_chance else part.to(dtypes[name]))


def _rounded(numbers: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Convert to `dtype`. In 16 bits, a number goes to either neighbour by chance, so that on average it stays.

    A model that was published in 16 bits lies on their grid, and a short run moves most weights by less than half a
    step. Rounding to the nearest would put them all back.
    """
    nearest = numbers.to(dtype)
    if dtype.itemsize >= numbers.itemsize or dtype not in (torch.bfloat16, torch.float16):
        return nearest
    error = numbers - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error).to(dtype))
    chance_of_other = error / (other.float() - nearest)
    return torch.where(torch.rand(len(numbers), generator=generator) < chance_of_other, other, nearest)


class TensorFile(Mapping[str, torch.Tensor]):
    """A safetensors file. Each look-up reads that tensor from the disk.

    The package maps the file, and what is read counts as a second resident copy until that is closed. So tensors are
    copied out some rows at a time, and the file is opened anew every few megabytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open()
        self._names = dict.fromkeys(self._file.keys())

    def _open(self) -> None:
        try:
            self._file = safe_open(self.path, "pt")
        except (OSError, SafetensorError, RuntimeError) as error:
            if unknown := re.search(r"unknown variant `(\w+)`", str(error)):
                raise Error(
                    f"{self.path} holds {unknown[1]} tensors, which are unsupported. Use a model in fp32, fp16 or bf16."
                ) from error
            raise Error(f"{self.path} is missing or damaged: {error}. Copy or download it again.") from error
        self._mapped = 0

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise KeyError(name)
        tensor = torch.empty_like(self._file.get_tensor(name))
        self.read_into(name, tensor)
        return tensor

    def mapped(self, name: str) -> torch.Tensor:
        """Return a tensor that stays in the file. The system reads it when it is used, and can drop it again."""
        return self._mapping.get_tensor(name)

    def kept(self, name: str) -> torch.Tensor:
        """Return a tensor like `mapped`, which stays what it is even if this file is overwritten."""
        in_this_file = self.mapped(name)
        # Windows lets nobody write a mapped file, and the Hub's cache names each file by a hash of its content.
        if os.name == "nt" or self.path.resolve().parent.name == "blobs":
            return in_this_file
        if in_this_file.nbytes >= _LEAST_MAPPED:
            with suppress(OSError), tempfile.NamedTemporaryFile(prefix="gpt2nb-") as copy:  # its mapping outlives it
                copy.writelines(_bytes_of(piece) for piece in self.pieces(name))
                copy.flush()
                flat = torch.from_file(copy.name, size=in_this_file.numel(), dtype=in_this_file.dtype)
                return flat.view_as(in_this_file)
        return self[name]

    @cached_property
    def _mapping(self) -> Any:
        return safe_open(self.path, "pt")

    def read_into(self, name: str, target: torch.Tensor) -> None:
        """Overwrite `target` with the tensor `name`, on whatever device it is."""
        shape = self._file.get_slice(name).get_shape()
        target = target.detach()
        if list(target.shape) != shape:
            raise Error(f"{name} has the shape {shape} in {self.path}, but {list(target.shape)} in this model.")
        if target.device.type != "cpu":  # whole, since a TPU would compile a program for each part
            target.copy_(self[name])
            return
        for part, piece in zip(_in_parts(target, self._count_of_pieces(name)), self.pieces(name), strict=True):
            part.copy_(piece)

    def pieces(self, name: str) -> Iterator[torch.Tensor]:
        """Yield a tensor's rows, a few megabytes at a time. Use each piece before asking for the next."""
        count = self._count_of_pieces(name)
        for index in range(count):
            piece = _in_parts(self._file.get_tensor(name), count)[index]
            yield piece
            self._mapped += piece.nbytes
            if self._mapped > _MOST_MAPPED // 2:
                self._open()

    def _count_of_pieces(self, name: str) -> int:
        return 1 + self._file.get_tensor(name).nbytes // _MOST_MAPPED

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _in_parts(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    return tensor.tensor_split(count) if count > 1 else (tensor,)

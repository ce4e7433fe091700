"""The safetensors format, one tensor at a time.

The safetensors package wants every tensor on the host at once to write, and maps the file to read, which counts as
a second resident copy. Here the extra memory is one tensor at most, and none for tensors that are on the CPU.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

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
_BY_CODE = {code: dtype for dtype, code in DTYPES.items()}


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def tensor_content(tensors: Mapping[str, torch.Tensor]) -> Content:
    """The bytes of a safetensors file that holds `tensors`."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # widest first keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield len(encoded).to_bytes(8, "little") + encoded
    for name in names:
        data = _bytes_of(tensors[name].detach().cpu().resolve_conj().resolve_neg().contiguous())
        for start in range(0, len(data), 64 * MiB):
            yield data[start : start + 64 * MiB]


class TensorFile(Mapping[str, torch.Tensor]):
    """A safetensors file. Each look-up reads that tensor from the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[str, tuple[torch.dtype, list[int], int]] = {}
        try:
            length = path.stat().st_size
            with path.open("rb") as file:
                data_start = 8 + int.from_bytes(file.read(8), "little")
                if data_start > length:
                    raise ValueError("it does not start with a header")
                header = json.loads(file.read(data_start - 8))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                dtype, (start, end) = _BY_CODE[entry["dtype"]], entry["data_offsets"]
                if end - start != math.prod(entry["shape"]) * dtype.itemsize or not 0 <= start <= end:
                    raise ValueError(f"the size of {name} does not match its shape")
                if data_start + end > length:
                    raise ValueError(f"it is cut short at {length:,} bytes")
                self._entries[name] = dtype, entry["shape"], data_start + start
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(f"{path} is missing or damaged: {error}. Copy or download it again.") from error

    def __getitem__(self, name: str) -> torch.Tensor:
        dtype, shape, _ = self._entries[name]
        tensor = torch.empty(shape, dtype=dtype)
        self.read_into(name, tensor)
        return tensor

    def read_into(self, name: str, target: torch.Tensor) -> None:
        """Overwrite `target`, on whatever device it is."""
        dtype, shape, offset = self._entries[name]
        target = target.detach()
        if list(target.shape) != shape:
            raise Error(f"{name} has the shape {shape} in {self.path}, but {list(target.shape)} in this model.")
        if target.device.type != "cpu" or target.dtype != dtype or not target.is_contiguous():
            target.copy_(self[name])
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            if target.numel() and file.readinto(_bytes_of(target)) != target.nbytes:
                raise Error(f"{self.path} was cut short while it was being read. Copy or download it again.")

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

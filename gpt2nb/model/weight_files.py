"""Finding the tensors in a model's files, whatever they are called there, and reading them."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..tensorfile import TensorFile
from .base import CausalModel
from .folder import WEIGHT_FILES, first_file, read_config, shard_names
from .frozen import PARTS, Frozen, matrices
from .meta import plain_meta_model
from .quantize import Matrix

HEAD = "lm_head.weight"
_OTHER_HEADS = ("lm_head.decoder.weight", "embed_out.weight")  # DialoGPT's name for it, and GPT-NeoX's
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_COMPARED_ROWS = 1024
_SAMPLED_ROWS = 32
_TEXT_PART = "language_model."


class Stored(NamedTuple):
    """A tensor that is still on the disk."""

    file: Mapping[str, Tensor]
    key: str

    def read(self) -> Tensor:
        """Read the tensor, in fp32."""
        return self.checked(self.copied()).float()

    def copied(self) -> Tensor:
        """Read the tensor, in its own type."""
        tensor = self.file[self.key]
        # A pickle's tensors map its file, which must not stay in use.
        return tensor if isinstance(self.file, TensorFile) else tensor.clone(memory_format=torch.contiguous_format)

    def mapped(self) -> Tensor:
        """Return the tensor in its own type, for use at once, without reading it if its file allows that."""
        return self.file.mapped(self.key) if isinstance(self.file, TensorFile) else self.copied()

    def kept(self) -> Tensor:
        """Return the tensor in its own type, on the disk if it can be, and safe from any later change to its file."""
        return self.file.kept(self.key) if isinstance(self.file, TensorFile) else self.copied()

    def checked(self, tensor: Tensor) -> Tensor:
        """Return the tensor's values in 16 or 32 bits, or raise an error if they are no floats."""
        if tensor.dtype not in _FLOATS:
            raise Error(
                f"{self.key} is stored as {str(tensor.dtype).removeprefix('torch.')}, which is unsupported: gpt2nb "
                "reads weights in fp32, fp16 or bf16. Use a version of the model that is not quantised."
            )
        return tensor.float() if tensor.dtype == torch.float64 else tensor


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Return True if two tensors have the same values, in whatever types. It widens only some rows at a time."""
    if first.shape != second.shape:
        return False
    pairs = zip(torch.atleast_1d(first).split(_COMPARED_ROWS), torch.atleast_1d(second).split(_COMPARED_ROWS))
    return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pairs)


def stored_weights(folder: Path, module: CausalModel) -> dict[str, Stored]:
    """Find the weights in `folder`, by the names that `module` has for them, without reading them."""
    return by_our_names(stored_tensors(folder), module)


def sampled_matrices(model: Path | CausalModel) -> Iterator[Tensor]:
    """Yield a few rows of each matrix in a model's blocks, in fp32. Of a folder, nothing else is read."""
    if isinstance(model, CausalModel):
        found: Iterator[Matrix] = (Frozen.of(layer).matrix for layer in matrices(model).values())
    else:
        found = _stored_matrices(model)
    for matrix in found:
        outputs, _ = matrix.shape
        yield matrix.widened(slice(None, None, max(1, outputs // _SAMPLED_ROWS))).detach()


def _stored_matrices(folder: Path) -> Iterator[Matrix]:
    """Yield the matrices of the blocks, still in their files. Loading reports any that is missing."""
    meta = plain_meta_model(read_config(folder))
    stored = stored_weights(folder, meta)
    for name, layer in matrices(meta).items():
        parts = {part: stored[f"{name}.{part}"].mapped() for part in PARTS if f"{name}.{part}" in stored}
        if "weight" in parts and parts["weight"].dim() == 2:
            yield Frozen(Frozen.of(layer).is_projection, **parts).matrix


def stored_tensors(folder: Path) -> dict[str, Stored]:
    first = first_file(folder, WEIGHT_FILES)
    if first is None:
        raise Error(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, sharded or not.")
    files = (read_weights(folder / shard) for shard in shard_names(first))
    stored = {key: Stored(file, key) for file in files for key in file}
    if any(_TEXT_PART in key for key in stored):  # a model that also sees images
        stored = {key: each for key, each in stored.items() if _TEXT_PART in key or key == HEAD}
    return {our_name(key): each for key, each in stored.items()}


def by_our_names(stored: Mapping[str, Stored], module: CausalModel) -> dict[str, Stored]:
    """Add the prefix that a file lacks if it was saved from the model's body alone."""
    prefix = module.embedding_name.partition(".")[0]
    known = module.state_dict()
    return {f"{prefix}.{name}" if f"{prefix}.{name}" in known else name: each for name, each in stored.items()}


def our_name(key: str) -> str:
    """Return our name for the parameter that a file calls `key`."""
    name = key.removeprefix("module.").removeprefix("_orig_mod.")  # left by DDP and torch.compile
    name = name.replace(_TEXT_PART, "", 1)
    if name in _OTHER_HEADS:
        return HEAD
    return "transformer." + name if name.startswith(("wte.", "wpe.", "h.", "ln_f.")) else name


def read_weights(path: Path) -> Mapping[str, Tensor]:
    """Open one file of weights, safetensors or pickle, without running any code from it."""
    if path.suffix == ".safetensors":
        return TensorFile(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Error(
            f"{path} is damaged, or holds code as well as weights, which gpt2nb never runs. "
            "Copy or download it again, or save the model as safetensors."
        ) from error

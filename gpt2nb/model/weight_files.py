"""Finding the tensors in a model's files, whatever they are called there, and reading them."""

import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..tensorfile import TensorFile
from .base import CausalModel
from .folder import WEIGHT_FILES, first_file, read_config, shard_names
from .foreign.experts import Unstacked, stacks_in
from .foreign.prequantized import Nf4Layer, layers_in
from .foreign.renaming import Converted, in_the_model, is_ignored
from .foreign.text_part import IN_A_NAME
from .frozen import PARTS, Frozen, adaptable
from .hf import Adapted
from .hub import fetch, published_as
from .meta import plain_meta_model
from .quantize import Matrix

HEAD = "lm_head.weight"
_OTHER_HEADS = ("lm_head.decoder.weight", "embed_out.weight")  # DialoGPT's name for it, and GPT-NeoX's
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_COMPARED_ROWS = 1024
_SAMPLED_ROWS = 32


class Stored(NamedTuple):
    """A tensor that is still on the disk."""

    file: Mapping[str, Tensor]
    key: str

    def read(self) -> Tensor:
        """Read the tensor, in fp32."""
        return self.floats().float()

    def floats(self) -> Tensor:
        """Read the tensor in 16 or 32 bits, also if bitsandbytes has quantised it."""
        if isinstance(self.file, Nf4Layer):
            return Matrix(**self.file).widened(slice(None))
        return self.checked(self.copied())

    def copied(self) -> Tensor:
        """Read the tensor, in its own type."""
        tensor = self.file[self.key]
        # A pickle's tensors map its file, which must not stay in use, and an expert's is a part of its stack.
        return tensor if isinstance(self.file, TensorFile) else tensor.clone(memory_format=torch.contiguous_format)

    def mapped(self) -> Tensor:
        """Return the tensor in its own type, for use at once, without reading it if its file allows that."""
        return self.file.mapped(self.key) if isinstance(self.file, TensorFile) else self.copied()

    def kept(self) -> Tensor:
        """Return the tensor in its own type, on the disk if it can be, and safe from any later change to its file."""
        return self.file.kept(self.key) if isinstance(self.file, TensorFile) else self.copied()

    def equals(self, tensor: Tensor) -> bool:
        """Return True if it has the values of `tensor`. Only a few megabytes of it are in memory at a time."""
        if not isinstance(self.file, TensorFile):
            return are_equal(tensor, self.copied())
        if self.mapped().shape != tensor.shape:
            return False
        rest = tensor.reshape(-1)
        for piece in self.file.pieces(self.key):
            if not torch.equal(rest[: piece.numel()].float(), piece.reshape(-1).float()):
                return False
            rest = rest[piece.numel() :]
        return True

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
    published = published_as(folder)
    if published is None:
        return _by_our_names(stored_tensors(folder), module)
    try:
        theirs = stored_weights(fetch(published), module)
    except Error as error:
        raise Error(f"The run in {folder.parent} takes its frozen weights from {published.name!r}. {error}") from error
    own = own_tensors(folder)
    if module.embedding_name in own and len(module.embeddings) == 1:  # so that a tied copy is not the older one
        theirs.pop(HEAD, None)
    return theirs | own


def own_tensors(folder: Path) -> dict[str, Stored]:
    """Find the tensors in `folder` itself. One that names a model on the Hub may have none."""
    has_none = published_as(folder) and not first_file(folder, WEIGHT_FILES)
    return {} if has_none else stored_tensors(folder)


def sampled_matrices(model: Path | CausalModel) -> Iterator[Tensor]:
    """Yield a few rows of each matrix in a model's blocks, in fp32. Of a folder, nothing else is read."""
    if isinstance(model, CausalModel):
        found: Iterator[Matrix] = (Frozen.of(layer).matrix for layer in adaptable(model).values())
    else:
        found = _stored_matrices(model)
    for matrix in found:
        outputs, _ = matrix.shape
        yield matrix.widened(slice(None, None, max(1, outputs // _SAMPLED_ROWS))).detach()


def _stored_matrices(folder: Path) -> Iterator[Matrix]:
    """Yield the matrices of the blocks, still in their files. Loading reports any that is missing."""
    meta = plain_meta_model(read_config(folder))
    stored = stored_weights(folder, meta)
    for name, layer in adaptable(meta).items():
        parts = {part: stored[f"{name}.{part}"].mapped() for part in PARTS if f"{name}.{part}" in stored}
        if "weight" in parts and parts["weight"].dim() == 2:
            yield Frozen(Frozen.of(layer).is_projection, **parts).matrix


def stored_tensors(folder: Path) -> dict[str, Stored]:
    first = first_file(folder, WEIGHT_FILES)
    if first is None:
        raise Error(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, sharded or not.")
    files = (read_weights(folder / shard) for shard in shard_names(first))
    file_of = {key: file for file in files for key in file}
    stored = {key: Stored(file, key) for key, file in file_of.items()}
    if quantized := set(layers_in(file_of)):
        stored = {key: each for key, each in stored.items() if key.partition(".weight.")[0] not in quantized}
        for layer in quantized:
            parts = Nf4Layer(file_of, layer)
            stored |= {f"{layer}.{part}": Stored(parts, part) for part in parts}
    if any(map(IN_A_NAME.search, stored)):  # a model that also sees images
        stored = {key: each for key, each in stored.items() if IN_A_NAME.search(key) or key == HEAD}
    return {our_name(key): each for key, each in stored.items()}


def _by_our_names(stored: Mapping[str, Stored], module: CausalModel) -> dict[str, Stored]:
    """Find the tensors of a file by the names that `module` has for them."""
    if isinstance(module, Adapted):
        return _as_transformers_reads(stored, module)
    prefix = module.embedding_name.partition(".")[0]  # which a file lacks if it was saved from the model's body alone
    known = module.state_dict()
    return {f"{prefix}.{name}" if f"{prefix}.{name}" in known else name: each for name, each in stored.items()}


def _as_transformers_reads(stored: Mapping[str, Stored], module: Adapted) -> dict[str, Stored]:
    theirs = module.config.survey.model
    layers = dict(module.named_modules())
    # A run's frozen model has its experts one by one and its quantised matrices in parts, under our own names.
    own_layers = {key.rpartition(".")[0] for key in stored if key.endswith(".scales")} & layers.keys()
    own_layers |= {f"{path}.{number}" for path, _, _ in stacks_in(module) for number in range(len(layers[path]))}
    found = {key: each for key, each in stored.items() if key.rpartition(".")[0] in own_layers}

    others = [key for key in stored if key not in found and not key.endswith((".scales", ".levels"))]
    renamed, converted = in_the_model(theirs, others, lambda key: stored[key].floats())
    for name, key in renamed.items():
        file = stored[key].file
        if isinstance(file, Nf4Layer):  # whose scales and levels follow its codes
            found |= {our_name(name).removesuffix("weight") + part: Stored(file, part) for part in file}
        elif not is_ignored(theirs, name) or name.rpartition(".")[0] in layers:
            found[our_name(name)] = stored[key]
    found |= {our_name(name): Stored(group, name) for group in converted for name in group}
    for part in ("weight", "bias"):
        if head := found.pop(f"{module.their_head}.{part}", None):
            found[f"lm_head.{part}"] = head
    for path, owner, _ in stacks_in(module):
        if stack := found.pop(path, None):
            read = partial(stack.file.__getitem__, stack.key) if isinstance(stack.file, Converted) else stack.mapped
            matrices = Unstacked(read, len(layers[path]), owner.is_transposed)
            found |= {f"{path}.{number}.weight": Stored(matrices, number) for number in matrices}
    return found


def our_name(key: str) -> str:
    """Return our name for the parameter that a file calls `key`."""
    name = key.removeprefix("module.").removeprefix("_orig_mod.")  # left by DDP and torch.compile
    name = IN_A_NAME.sub("", name, 1)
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

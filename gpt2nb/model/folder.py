"""Reading and writing the weights of a Hugging Face folder."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..files import MALFORMED, Content, replace_files
from ..tensorfile import TensorFile
from ..tokenizer_files import SETTINGS, VOCABULARIES
from .base import CausalModel
from .config import Config, kind_of, read_json
from .gpt2 import GPT2
from .hf import Adapted, AdaptedConfig

CONFIG, ADAPTER_CONFIG, CARD = "config.json", "adapter_config.json", "README.md"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
HEAD = "lm_head.weight"
_OTHER_HEADS = ("lm_head.decoder.weight", "embed_out.weight")  # DialoGPT's name for it, and GPT-NeoX's
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Stored(NamedTuple):
    """A tensor that is still on the disk."""

    file: Mapping[str, Tensor]
    key: str

    def read(self) -> Tensor:
        """In fp32."""
        tensor = self.file[self.key]
        if tensor.dtype not in _FLOATS:
            raise Error(
                f"{self.key} is stored as {str(tensor.dtype).removeprefix('torch.')}, which is unsupported: gpt2nb "
                "reads weights in fp32, fp16 or bf16. Use a version of the model that is not quantised."
            )
        # A pickle's tensors map its file, which must not stay in use.
        return tensor.to(torch.float32, copy=not isinstance(self.file, TensorFile)).contiguous()


def read_config(folder: Path) -> Config:
    stored = read_json(path := folder / CONFIG)
    return (Config if kind_of(stored) == "gpt2" else AdaptedConfig).from_json(stored, path)


def shard_names(path: Path) -> list[str]:
    """The files that an index lists, or the file's own name if it holds the weights itself."""
    if path.suffix != ".json":
        return [path.name]
    try:
        return sorted({Path(shard).name for shard in json.loads(path.read_text("utf-8"))["weight_map"].values()})
    except (OSError, *MALFORMED) as error:
        raise Error(f"{path} is damaged: {error!r}. Copy or download it again.") from error


def outline_of(config: Config) -> CausalModel:
    """A model whose weights have shapes and no memory."""
    with torch.device("meta"):
        return Adapted(config) if isinstance(config, AdaptedConfig) else GPT2(config)


def random_module(config: Config) -> CausalModel:
    return Adapted(config) if isinstance(config, AdaptedConfig) else GPT2(config).randomise()


def load_module(folder: Path) -> CausalModel:
    """The model in `folder`, on the CPU in fp32. Each tensor is read once and becomes the parameter."""
    config, stored = read_config(folder), stored_tensors(folder)
    if "multiple_choice_head.summary.weight" in stored:
        config = replace(config, head="double")
    _require_as_many_blocks(folder, stored, config)
    module = outline_of(config)
    expected = module.state_dict()
    if HEAD in stored and HEAD not in expected:
        _require_tied(folder, stored.setdefault(module.embedding_name, stored[HEAD]), stored[HEAD])
    if missing := [name for name in expected if name not in stored]:
        more = f" and {len(missing) - 1} more weights" if len(missing) > 1 else ""
        raise Error(f"{folder} lacks {missing[0]}{more}. Copy or download the model again, with its own config.json.")
    weights = {}
    for name, blank in expected.items():
        weights[name] = stored[name].read()
        if weights[name].shape != blank.shape:
            raise Error(
                f"{name} in {folder} has the shape {list(weights[name].shape)}, but config.json implies "
                f"{list(blank.shape)}. Use the config.json that was saved with these weights."
            )
    module.load_state_dict(weights, assign=True)
    return module.eval()


def _require_as_many_blocks(folder: Path, stored: Mapping[str, Stored], config: Config) -> None:
    """Before so many are built."""
    numbers = (next((int(part) for part in name.split(".") if part.isdecimal()), -1) for name in stored)
    if (count := max(numbers, default=-1) + 1) != config.n_layer:
        raise Error(
            f"{folder} holds {count} blocks, but config.json says n_layer={config.n_layer}. "
            "Use the config.json that was saved with these weights."
        )


def _require_tied(folder: Path, embedding: Stored, head: Stored) -> None:
    if head is not embedding and not torch.equal(embedding.read(), head.read()):
        raise Error(
            f"{head.key} in {folder} differs from the token embedding, but in this model they are one matrix. "
            "The two came untied while it was trained; open it in transformers with tie_word_embeddings=False."
        )


def save_folder(folder: Path, files: Mapping[str, Content], kind: str) -> None:
    """All or nothing. Only the files of an earlier model of this `kind` are replaced, and others stay as they are."""
    stale = [name for name in (*SETTINGS, *VOCABULARIES) if name not in files]  # they would overrule the new tokenizer
    try:
        ours = (*files, *stale, *WEIGHT_FILES, CONFIG, ADAPTER_CONFIG)
        if taken := [name for name in ours if name != CARD and (folder / name).exists()]:
            _require_kind(folder, taken[0], kind)
        replace_files(folder, files, stale)
    except OSError as error:
        raise Error(f"Could not save to {folder}: {error}. The model is still in memory; save it elsewhere.") from error


def _require_kind(folder: Path, taken: str, kind: str) -> None:
    try:
        found = "LoRA" if (folder / ADAPTER_CONFIG).exists() else read_config(folder).kind
        reason = f"the folder holds a {found!r} model"
    except Error as error:
        found, reason = "", str(error).partition(". ")[0]
    if found != kind:
        label = "GPT-2" if kind == "gpt2" else kind
        raise Error(
            f"{folder / taken} is not part of a {label} model, so it is left alone: {reason}. Save to another folder."
        )


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """By our parameter names."""
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if first is None:
        raise Error(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, sharded or not.")
    files = (read_weights(folder / shard) for shard in shard_names(first))
    return {our_name(key): Stored(file, key) for file in files for key in file}


def our_name(key: str) -> str:
    name = key.removeprefix("module.").removeprefix("_orig_mod.")  # left by DDP and torch.compile
    if name in _OTHER_HEADS:
        return HEAD
    return "transformer." + name if name.startswith(("wte.", "wpe.", "h.", "ln_f.")) else name


def read_weights(path: Path) -> Mapping[str, Tensor]:
    if path.suffix == ".safetensors":
        return TensorFile(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Error(
            f"{path} is damaged, or holds code as well as weights, which gpt2nb never runs. "
            "Copy or download it again, or save the model as safetensors."
        ) from error

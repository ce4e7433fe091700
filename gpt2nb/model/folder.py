"""Reading and writing the weights of a Hugging Face folder."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import Error
from ..files import MALFORMED, replace_files
from ..tensorfile import TensorFile
from ..tokenizer import Tokenizer
from .base import CausalModel
from .config import Config
from .gpt2 import GPT2

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_EMBEDDING = "transformer.wte.weight"
_TIED_COPIES = ("lm_head.weight", "lm_head.decoder.weight")


def shard_names(path: Path) -> list[str]:
    """The files that an index lists, or the file's own name if it holds the weights itself."""
    if path.suffix != ".json":
        return [path.name]
    try:
        return sorted({Path(shard).name for shard in json.loads(path.read_text("utf-8"))["weight_map"].values()})
    except (OSError, *MALFORMED) as error:
        raise Error(f"{path} is damaged: {error!r}. Copy or download it again.") from error


def load_module(folder: Path) -> GPT2:
    """The model in `folder`, on the CPU in fp32. Each tensor is read once and becomes the parameter."""
    config = Config.read(folder / "config.json")
    stored = _stored_tensors(folder)
    if "multiple_choice_head.summary.weight" in stored:
        config = replace(config, head="double")
    copies = [stored.pop(name) for name in _TIED_COPIES if name in stored]
    if copies and _EMBEDDING not in stored:
        stored[_EMBEDDING] = copies.pop()
    for file, key in copies:
        if not torch.equal(file[key], stored[_EMBEDDING][0][stored[_EMBEDDING][1]]):
            raise Error(
                f"{key} in {folder} differs from the token embedding, but in GPT-2 they are one matrix. "
                "The two came untied while that model was trained; open it in transformers with "
                "tie_word_embeddings=False."
            )
    if f"transformer.h.{config.n_layer - 1}.ln_1.weight" not in stored:  # before so many blocks are built
        raise Error(
            f"{folder} lacks transformer.h.{config.n_layer - 1}, but config.json says n_layer={config.n_layer}."
        )
    with torch.device("meta"):
        module = GPT2(config)
    expected = module.state_dict()
    if missing := [name for name in expected if name not in stored]:
        more = f" and {len(missing) - 1} more weights" if len(missing) > 1 else ""
        raise Error(f"{folder} lacks {missing[0]}{more}. Copy or download the model again, with its own config.json.")
    if any(name.startswith(f"transformer.h.{config.n_layer}.") for name in stored):
        raise Error(f"{folder} holds transformer.h.{config.n_layer}, but config.json says n_layer={config.n_layer}.")
    weights = {}
    for name, blank in expected.items():
        file, key = stored[name]
        # A pickle's tensors map its file, which must not stay in use.
        weights[name] = file[key].to(torch.float32, copy=not isinstance(file, TensorFile)).contiguous()
        if weights[name].shape != blank.shape:
            raise Error(
                f"{name} in {folder} has the shape {list(weights[name].shape)}, but config.json implies "
                f"{list(blank.shape)}. Use the config.json that was saved with these weights."
            )
    module.load_state_dict(weights, assign=True)
    return module.eval()


def save_folder(folder: Path, module: CausalModel, tokenizer: Tokenizer) -> None:
    """All or nothing. Only the files of an earlier model of this kind are replaced, and others stay as they are."""
    files = module.files(tokenizer)
    try:
        if taken := [name for name in (*files, *WEIGHT_FILES) if (folder / name).exists()]:
            _require_own_kind(folder, taken[0])
        replace_files(folder, files)
    except OSError as error:
        raise Error(f"Could not save to {folder}: {error}. The model is still in memory; save it elsewhere.") from error


def _require_own_kind(folder: Path, taken: str) -> None:
    try:
        Config.read(folder / "config.json")
    except Error as error:
        reason = str(error).partition(". ")[0]
        raise Error(
            f"{folder / taken} is not part of a GPT-2 model, so it is left alone: {reason}. Save to another folder."
        ) from error


def _stored_tensors(folder: Path) -> dict[str, tuple[Mapping[str, Tensor], str]]:
    """For each of our parameter names, the file that holds it and its key there."""
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if first is None:
        raise Error(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, sharded or not.")
    stored = {}
    for shard in shard_names(first):
        file = TensorFile(folder / shard) if shard.endswith(".safetensors") else _read_pickle(folder / shard)
        for key in file:
            name = key.removeprefix("module.").removeprefix("_orig_mod.")  # left by DDP and torch.compile
            stored["transformer." + name if name.startswith(("wte.", "wpe.", "h.", "ln_f.")) else name] = file, key
    return stored


def _read_pickle(path: Path) -> Mapping[str, Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Error(
            f"{path} is damaged, or holds code as well as weights, which gpt2nb never runs. "
            "Copy or download it again, or save the model as safetensors."
        ) from error

"""Reading and writing the weights of a Hugging Face folder."""

import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..files import MALFORMED, Content, damaged, replace_files
from ..tensorfile import TensorFile
from ..tokenizer_files import DEFINITION, SETTINGS, VOCABULARIES
from .base import CausalModel
from .config import Config, kind_of, read_json
from .gpt2 import GPT2
from .hf import Adapted, AdaptedConfig

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
CARD = "README.md"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
BASE = "base"
"""The subfolder in which an adapter keeps a copy of its base model, if the Hub does not have that model."""
EXTRAS = "gpt2nb.json"
"""The file that holds an adapter's turn format. peft would warn of unknown keys in its own config."""
HEAD = "lm_head.weight"
_OTHER_HEADS = ("lm_head.decoder.weight", "embed_out.weight")  # DialoGPT's name for it, and GPT-NeoX's
_OTHER_WEIGHTS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin", *WEIGHT_FILES[1:], *ADAPTER_WEIGHTS[1:])
"""Patterns for the files of weights that gpt2nb never writes."""
_MODEL_FILES = (CONFIG, WEIGHT_FILES[0], DEFINITION, *SETTINGS, *VOCABULARIES)
_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0], EXTRAS)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Stored(NamedTuple):
    """A tensor that is still on the disk."""

    file: Mapping[str, Tensor]
    key: str

    def read(self) -> Tensor:
        """Read the tensor, in fp32."""
        tensor = self.file[self.key]
        if tensor.dtype not in _FLOATS:
            raise Error(
                f"{self.key} is stored as {str(tensor.dtype).removeprefix('torch.')}, which is unsupported: gpt2nb "
                "reads weights in fp32, fp16 or bf16. Use a version of the model that is not quantised."
            )
        # A pickle's tensors map its file, which must not stay in use.
        return tensor.to(torch.float32, copy=not isinstance(self.file, TensorFile)).contiguous()


def read_config(folder: Path) -> Config:
    stored = read_json(folder / CONFIG)
    kind = Config if kind_of(stored) == "gpt2" else AdaptedConfig
    return kind.from_json(stored, folder / CONFIG)


def first_file(folder: Path, names: Iterable[str]) -> Path | None:
    """Return the first of `names` that is in `folder`."""
    return next((folder / name for name in names if (folder / name).exists()), None)


def shard_names(path: Path) -> list[str]:
    """Return the files that an index lists, or the file's own name if it holds the weights itself."""
    if path.suffix != ".json":
        return [path.name]
    try:
        return sorted({Path(shard).name for shard in read_json(path)["weight_map"].values()})
    except MALFORMED as error:
        raise damaged(path, repr(error)) from error


def outline_of(config: Config) -> CausalModel:
    """Build a model on the meta device, where weights have shapes and take no memory."""
    with torch.device("meta"):
        return Adapted(config) if isinstance(config, AdaptedConfig) else GPT2(config)


def random_module(config: Config) -> CausalModel:
    return Adapted(config) if isinstance(config, AdaptedConfig) else GPT2(config).randomise()


def load_module(folder: Path) -> CausalModel:
    """Load the model in `folder`, on the CPU in fp32. Each tensor is read once and becomes the parameter."""
    config = read_config(folder)
    stored = stored_tensors(folder)
    if "multiple_choice_head.summary.weight" in stored:
        config = replace(config, head="double")
    _require_as_many_blocks(folder, stored, config)
    module = outline_of(config)
    expected = module.state_dict()
    if HEAD in stored and HEAD not in expected:
        embedding = stored.setdefault(module.embedding_name, stored[HEAD])  # a file may hold a tied matrix as either
        _require_tied(folder, embedding, stored[HEAD])
    missing = [name for name in expected if name not in stored]
    if missing:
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
    """Check the number of blocks before building them."""
    count = 0
    for name in stored:
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        if numbers:
            count = max(count, numbers[0] + 1)
    if count != config.n_layer:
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
    """Write all of `files` or none. They replace, whole, an earlier model of this `kind` that gpt2nb saved there.

    A folder with any other model is refused. Files that are no part of a model stay as they are.
    """
    patterns = [*_MODEL_FILES, *_ADAPTER_FILES, *_OTHER_WEIGHTS]
    if kind == "LoRA":
        patterns += [f"{BASE}/{pattern}" for pattern in (*_MODEL_FILES, *_OTHER_WEIGHTS)]
    try:
        earlier = [path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)]
        if earlier:
            _require_replaceable(folder, earlier, kind)
        replace_files(folder, files, removed=[name for name in earlier if name not in files])
    except OSError as error:
        raise Error(f"Could not save to {folder}: {error}. The model is still in memory; save it elsewhere.") from error
    if kind == "LoRA":
        with suppress(OSError):
            (folder / BASE).rmdir()  # only if it is empty now


def _require_replaceable(folder: Path, earlier: list[str], kind: str) -> None:
    """Raise an error unless the `earlier` files in `folder` are a model of this `kind` that gpt2nb saved."""
    found, is_ours = _model_in(folder)
    others = [name for name in earlier if any(map(Path(name).match, _OTHER_WEIGHTS))]
    if found == kind and is_ours and not others:
        return
    label = "GPT-2" if kind == "gpt2" else kind
    reason = "" if found in (kind, "unnamed") else f": the folder holds a {found!r} model"
    raise Error(
        f"{folder / (others or earlier)[0]} is not part of a {label} model that gpt2nb saved, so it is left "
        f"alone{reason}. Save to another folder."
    )


def _model_in(folder: Path) -> tuple[object, bool]:
    """Return the kind of model in `folder`, and whether gpt2nb was the last to write it.

    transformers and peft keep our marks when they save such a model again, but they add their own.
    """
    try:
        if (folder / ADAPTER_CONFIG).exists():
            is_ours = (folder / EXTRAS).exists() and "auto_mapping" not in read_json(folder / ADAPTER_CONFIG)
            return "LoRA", is_ours and not (folder / CONFIG).exists()
        config = read_json(folder / CONFIG)
    except Error:
        return "unnamed", False
    return kind_of(config), "gpt2nb" in config and "transformers_version" not in config


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """Find the weights in `folder`, by our names for them, without reading them."""
    first = first_file(folder, WEIGHT_FILES)
    if first is None:
        raise Error(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, sharded or not.")
    files = (read_weights(folder / shard) for shard in shard_names(first))
    return {our_name(key): Stored(file, key) for file in files for key in file}


def our_name(key: str) -> str:
    """Return our name for the parameter that a file calls `key`."""
    name = key.removeprefix("module.").removeprefix("_orig_mod.")  # left by DDP and torch.compile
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

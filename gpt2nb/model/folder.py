"""The files of a Hugging Face folder: their names, the config, and writing them. reading.py loads the weights."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from ..errors import Error
from ..files import MALFORMED, Content, damaged, json_content
from ..tensorfile import tensor_content
from ..tokenizer import Tokenizer
from ..tokenizer.files import DEFINITION, SETTINGS, VOCABULARIES
from .base import CausalModel
from .config import Config, kind_of, read_json
from .foreign.prequantized import refuse_other_formats
from .frozen import plain_weights
from .hf_config import AdaptedConfig
from .lora import frozen_weights
from .replacing import replace_files, undo_broken_saves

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
PUBLISHED_AS = "published.json"
"""The file by which a run's frozen model names the commit on the Hub that has its weights."""
EXTRAS = "gpt2nb.json"
"""The file that holds an adapter's turn format. peft would warn of unknown keys in its own config."""
_OTHER_WEIGHTS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin", *WEIGHT_FILES[1:], *ADAPTER_WEIGHTS[1:])
"""Patterns for the files of weights that gpt2nb never writes."""
_MODEL_FILES = (CONFIG, WEIGHT_FILES[0], DEFINITION, *SETTINGS, *VOCABULARIES)
_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0], EXTRAS)


def read_config(folder: Path) -> Config:
    stored = read_json(folder / CONFIG)
    refuse_other_formats(stored, folder / CONFIG)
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


def model_files(module: CausalModel, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32) -> dict[str, Content]:
    """Return the files of a folder that transformers opens, by name. The weights are rounded to `dtype`."""
    config = module.current_config().to_json(tokenizer)
    if dtype != torch.float32:
        config["dtype"] = str(dtype).removeprefix("torch.")
    weights = tensor_content(plain_weights(module), dtype, by_chance=True)
    return {WEIGHT_FILES[0]: weights, **tokenizer.files(), CONFIG: json_content(config)}


def frozen_files(module: CausalModel, tokenizer: Tokenizer) -> dict[str, Content]:
    """Return the files of the model that LoRA trains on, with its weights in the bits in which they are held."""
    config = module.current_config()
    stored = config.to_json(tokenizer)
    if config.is_low_precision:
        held = {"quantize": config.quantize} | ({} if config.left_exact is None else {"left_exact": config.left_exact})
        stored |= {"dtype": config.dtype, "gpt2nb": config.own_json() | held}
    weights = tensor_content(frozen_weights(module))
    return {WEIGHT_FILES[0]: weights, **tokenizer.files(), CONFIG: json_content(stored)}


def save_folder(folder: Path, files: Mapping[str, Content], kind: str) -> None:
    """Write all of `files` or none. They replace, whole, an earlier model of this `kind` that gpt2nb saved there.

    A folder with any other model is refused. Files that are no part of a model stay as they are.
    """
    patterns = [*_MODEL_FILES, *_ADAPTER_FILES, *_OTHER_WEIGHTS]
    if kind == "LoRA":
        patterns += [f"{BASE}/{pattern}" for pattern in (*_MODEL_FILES, *_OTHER_WEIGHTS)]
    try:
        undo_broken_saves(folder)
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

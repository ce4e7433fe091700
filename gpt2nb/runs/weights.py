"""How a checkpoint holds each kind of model: as files to write, and read back."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..errors import Error
from ..files import Content, file_content
from ..model.base import CausalModel
from ..model.folder import load_module
from ..model.lora import merge_lora
from ..runtime.backends import LAZY_DEVICE_TYPES
from ..runtime.placement import copy_on_cpu
from ..tensorfile import TensorFile, tensor_content
from .checkpoints import Checkpoint
from .folder import RunFolder

_ADAPTER, _STATE, _PRETRAINED = "adapter.safetensors", "state.safetensors", "pretrained"


# From finetune: a folder that transformers opens or, with LoRA, an adapter for the run's base


def model_folder(checkpoint: Checkpoint) -> Path:
    """Where the config, the tokenizer and the full weights are."""
    return RunFolder(checkpoint.run).base if checkpoint.has(_ADAPTER) else checkpoint.path


def adapter_files(module: nn.Module) -> dict[str, Content]:
    return {_ADAPTER: tensor_content(trainable(module))}


def restore_adapter(checkpoint: Checkpoint, module: nn.Module) -> None:
    _restore(checkpoint.path / _ADAPTER, trainable(module))


def read_adapter(checkpoint: Checkpoint) -> TensorFile | None:
    """What a LoRA run has trained, once its base is known to be whole."""
    if not checkpoint.has(_ADAPTER):
        return None
    if not (run := RunFolder(checkpoint.run)).base_is_sound():
        raise Error(
            f"{run.base} is damaged or missing, and a LoRA checkpoint needs it. Keep the checkpoint in its run, and "
            "make the same finetune call again, which writes it anew."
        )
    return TensorFile(checkpoint.path / _ADAPTER)


def read_language_module(checkpoint: Checkpoint) -> CausalModel:
    """With any adapter merged in."""
    adapter, module = read_adapter(checkpoint), load_module(model_folder(checkpoint))
    if adapter is not None:
        merge_lora(module, adapter)
    return module


def sound_description(run: RunFolder) -> Path | None:
    """A folder in which the run's own config and tokenizer are whole, whatever the state of the weights."""
    for checkpoint in run.checkpoints.listed():
        holder = Checkpoint.open(folder := model_folder(checkpoint))
        if holder and holder.has("config.json") and not holder.description_damage():
            return folder
    return None


# From train: the state dict, to resume from exactly, and the class's own files if it has a way to save and load them


@contextmanager
def module_files(module: Any) -> Iterator[dict[str, Content]]:
    files = {_STATE: tensor_content(state_of(module))}
    if not has_own_format(module):
        yield files
        return
    with tempfile.TemporaryDirectory(prefix="gpt2nb-") as name:
        unreadable = any(each.device.type in LAZY_DEVICE_TYPES for each in module.parameters())
        try:
            (copy_on_cpu(module) if unreadable else module).save_pretrained(name)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
        for path in filter(Path.is_file, Path(name).rglob("*")):
            files[f"{_PRETRAINED}/{path.relative_to(name).as_posix()}"] = file_content(path)
        yield files


def restore_module(checkpoint: Checkpoint, module: nn.Module) -> None:
    _restore(checkpoint.path / _STATE, state_of(module))


def read_module(checkpoint: Checkpoint, like: nn.Module | type | None) -> nn.Module:
    """Through its class's own loader, or else as a copy of `like`."""
    kind: Any = like if isinstance(like, type) else type(like)
    if (checkpoint.path / _PRETRAINED).is_dir() and _loads_from_a_folder(kind):
        return kind.from_pretrained(str(checkpoint.path / _PRETRAINED)).eval()
    if not isinstance(like, nn.Module):
        name = checkpoint.description.identity.sources["model"].name
        raise Error(f"This run holds only the weights of a {name}. Pass one: open_run(out, module={name}(...)).")
    module = copy_on_cpu(like)
    restore_module(checkpoint, module)
    return module.eval()


def has_own_format(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(type(module), "from_pretrained")


def _loads_from_a_folder(kind: Any) -> bool:
    """peft's `from_pretrained` needs a model as well."""
    try:
        signature(kind.from_pretrained).bind("folder")
    except (AttributeError, TypeError):
        return False
    return True


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The tensors of the state dict, a tied one under its first name only."""
    first = {id(each): (name, each) for name, each in reversed(module.state_dict(keep_vars=True).items())}
    return {name: each for name, each in reversed(first.values()) if isinstance(each, Tensor)}


@torch.no_grad()
def _restore(path: Path, tensors: Mapping[str, Tensor]) -> None:
    stored = TensorFile(path)
    if odd := sorted(stored.keys() ^ tensors.keys()):
        raise Error(f"{odd[0]} is in only one of this module and {path}. Pass the kind of module that was trained.")
    for name, tensor in tensors.items():
        stored.read_into(name, tensor)

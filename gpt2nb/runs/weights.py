"""How a checkpoint holds each kind of model: as files to write, and read back."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error, loading_in_memory
from ..files import Content, file_content
from ..generation.device import memory_to_generate_in
from ..model.base import CausalModel
from ..model.linear_adapters import add_adapters, is_adapters, linear_layers, merge_adapters
from ..model.lora import merge_lora
from ..model.reading import load_for_use
from ..runtime.backends import LAZY_DEVICE_TYPES
from ..runtime.placement import copy_on_cpu
from ..tensorfile import TensorFile, tensor_content
from .checkpoints import HISTORY, Checkpoint
from .fingerprints import of_weights
from .folder import RunFolder
from .module_state import has_own_format, load_state, loaded_by_its_class, stored_state, trainable

_ADAPTER = "adapter.safetensors"
_START = "start.safetensors"
_REFERENCE = "reference.safetensors"
_CHECKSUM = ".crc32"
_STATE = "state.safetensors"
_PRETRAINED = "pretrained"


# From finetune: a folder that transformers opens or, with LoRA, an adapter for the run's base


def model_folder(checkpoint: Checkpoint) -> Path:
    """Return the folder that has the config, the tokenizer and the full weights."""
    return RunFolder(checkpoint.run).base if checkpoint.has(_ADAPTER) else checkpoint.path


def adapter_files(module: nn.Module) -> dict[str, Content]:
    return {_ADAPTER: tensor_content(trainable(module))}


def restore_adapter(checkpoint: Checkpoint, module: nn.Module) -> None:
    stored = TensorFile(checkpoint.path / _ADAPTER)
    for name, parameter in trainable(module).items():
        stored.read_into(name, parameter)


def adapted_weights(checkpoint: Checkpoint) -> set[str]:
    """Return the names of the matrices that a LoRA checkpoint has an adapter for."""
    return {name.replace(".lora_a", ".weight") for name in TensorFile(checkpoint.path / _ADAPTER) if ".lora_a" in name}


def read_adapter(checkpoint: Checkpoint) -> TensorFile | None:
    """Open the adapter of a LoRA checkpoint, after checking its base. Return None for any other checkpoint."""
    if not checkpoint.has(_ADAPTER):
        return None
    run = RunFolder(checkpoint.run)
    if not run.base_is_sound():
        raise Error(
            f"{run.base} is damaged or missing, and a LoRA checkpoint needs it. Keep the checkpoint in its run, and "
            "make the same finetune call again, which writes it anew."
        )
    return TensorFile(checkpoint.path / _ADAPTER)


def start_files(start: Mapping[str, Tensor]) -> dict[str, Content]:
    """Return the file, for a run's base, of the first values of the weights that learn."""
    return {_START: tensor_content(start)} if start else {}


def read_start(base: Path, is_needed: bool = False) -> dict[str, Tensor]:
    """Read what `start_files` stored in a run's base. Most runs have nothing there."""
    folder = Checkpoint.open(base)
    if is_needed and (folder is None or folder.damage()):
        raise Error(
            f"{base} is damaged or missing, and the run needs its starting weights. Put it back, or start afresh."
        )
    return dict(TensorFile(base / _START)) if folder and folder.has(_START) else {}


def reference_files(scores: Mapping[str, Tensor]) -> dict[str, Content]:
    """Return the file of the starting model's scores of some preferences."""
    return {_REFERENCE: tensor_content(scores)}


def read_reference(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return dict(TensorFile(checkpoint.path / _REFERENCE))


def usable_memory() -> int:
    """Return the bytes that a loaded model may use in all, within any container's limit and any GPU's."""
    return memory_to_generate_in()


@loading_in_memory()
def read_language_module(checkpoint: Checkpoint, quantize: str = "") -> tuple[CausalModel, dict[str, Tensor] | None]:
    """Load the checkpoint's language model, with any adapter merged in. Also return that adapter."""
    stored = read_adapter(checkpoint)
    adapter = None if stored is None else dict(stored)
    module = load_for_use(model_folder(checkpoint), quantize, usable_memory())
    if adapter is not None:
        merge_lora(module, adapter)
    return module, adapter


def sound_description(run: RunFolder) -> Path | None:
    """Find a folder in which the run's config and tokenizer are whole, whatever the state of the weights."""
    for checkpoint in run.checkpoints.listed():
        holder = Checkpoint.open(model_folder(checkpoint))
        if holder and holder.has("config.json"):
            small_files = [name for name in holder.manifest["files"] if not name.endswith((".safetensors", HISTORY))]
            if not holder.damage_in(small_files):
                return holder.path
    return None


# From train: the module's whole state, and its class's own files if it has a way to save and load them


@contextmanager
def module_files(module: Any) -> Iterator[dict[str, Content]]:
    """Yield the files that store `module`. They can be read only within the `with` block."""
    files = {_STATE: tensor_content(stored_state(module))}
    if not has_own_format(module):
        yield files
        return
    with tempfile.TemporaryDirectory(prefix="gpt2nb-") as name:
        on_a_tpu = any(each.device.type in LAZY_DEVICE_TYPES for each in module.parameters())
        with suppress(Exception):  # a class may refuse a module that was changed, and the state alone is enough
            (copy_on_cpu(module) if on_a_tpu else module).save_pretrained(name)
            for path in filter(Path.is_file, Path(name).rglob("*")):
                files[f"{_PRETRAINED}/{path.relative_to(name).as_posix()}"] = file_content(path)
        yield files


def frozen_checksums(module: nn.Module) -> dict[str, Tensor]:
    """Return a checksum for each weight of a module that is not an adapter's. Checkpoints hold those in their place."""
    frozen = {name: each for name, each in module.named_parameters() if not is_adapters(name)}
    return {name + _CHECKSUM: torch.tensor([of_weights({"": each})]) for name, each in frozen.items()}


def adapted_module_files(
    module: nn.Module, checksums: Mapping[str, Tensor]
) -> AbstractContextManager[dict[str, Content]]:
    """Return the file that stores a module's adapter and its buffers, and none of its frozen weights."""
    changing = {name: each for name, each in stored_state(module).items() if name + _CHECKSUM not in checksums}
    return nullcontext({_STATE: tensor_content({**changing, **checksums})})


def module_adapter(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the adapter in a checkpoint of `train`, which is empty if it has none."""
    stored = TensorFile(checkpoint.path / _STATE)
    is_adapted = bool(checkpoint.description.settings["lora"])
    return {name: stored[name] for name in stored if is_adapted and is_adapters(name)}


def restore_module(checkpoint: Checkpoint, module: nn.Module) -> None:
    """Load a checkpoint into a module. Under LoRA, that must have the frozen weights, and gets the adapter."""
    stored = TensorFile(checkpoint.path / _STATE)
    if not checkpoint.description.settings["lora"]:
        load_state(module, stored)
        return
    if name := changed_frozen_weight(checkpoint, module):
        raise Error(
            f"The run stores only its adapter, and {name} is not the weight that this was trained on. Pass the module "
            "with the weights that it had then. If a layer starts at random, call torch.manual_seed before making it."
        )
    adapter = module_adapter(checkpoint)
    without_one = [
        f"{name}.weight".lstrip(".") for name in linear_layers(module) if f"{name}.lora_a".lstrip(".") not in adapter
    ]
    add_adapters(module, checkpoint.description.settings["lora"], 0, without_one)
    checksums = [name for name in stored if name.endswith(_CHECKSUM)]
    load_state(module, stored, passed_over={*checksums, *(name.removesuffix(_CHECKSUM) for name in checksums)})


def changed_frozen_weight(checkpoint: Checkpoint, module: nn.Module) -> str:
    """Return the name of a weight that differs from those on which a checkpoint's adapter was trained, or ""."""
    stored = TensorFile(checkpoint.path / _STATE)
    differing = (name for name, own in frozen_checksums(module).items() if name not in stored or stored[name] != own)
    return next(differing, "").removesuffix(_CHECKSUM)


def read_module(checkpoint: Checkpoint, like: nn.Module | type | None) -> nn.Module:
    """Load the module through its class's own loader if that gives it back whole, or else into a copy of `like`."""
    module = loaded_by_its_class(like, checkpoint.path / _PRETRAINED, TensorFile(checkpoint.path / _STATE))
    if module is None:
        if not isinstance(like, nn.Module):
            name = checkpoint.description.identity.sources["model"].name
            raise Error(f"This run holds only the weights of a {name}. Pass one: open_run(out, module={name}(...)).")
        module = copy_on_cpu(like)
        restore_module(checkpoint, module)
        if checkpoint.description.settings["lora"]:
            merge_adapters(module)
            for name, weight in like.named_parameters():
                with suppress(AttributeError):  # an adapter that it came with has been merged too
                    module.get_parameter(name).requires_grad_(weight.requires_grad)
    return module.eval()

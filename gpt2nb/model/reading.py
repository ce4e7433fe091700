"""Making a model from the weights in a folder, one tensor at a time, in fp32 or in the few bits that they came in."""

import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..display import stream_for_bars
from ..errors import Error, notice
from ..files import Content
from ..tensorfile import Deferred, TensorFile, tensor_content
from .base import CausalModel
from .config import Config
from .folder import read_config
from .foreign.renaming import forget_converted
from .frozen import PARTS, Frozen, matrices
from .gpt2 import Projection
from .hf import Adapted
from .meta import plain_meta_model, shapes_of
from .parity import blocks_to_prove, prove
from .quantize import PLAIN_NF4
from .replacing import unchanged
from .weight_files import HEAD, Stored, are_equal, own_tensors, stored_weights

_WIDE_SHARE = 0.5  # of the memory that the process may use, up to which a model is used in fp32
_SECONDS_BEFORE_A_BAR = 10
_CONSTANTS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # masks, and rotary frequencies
_BESIDE_CODES = (".scales", ".levels")

Placement = Callable[[nn.Module], nn.Module]
"""Takes a frozen layer as soon as it is read, and returns what the model keeps: the same on a device, for example."""


class _Bar(tqdm):
    """A bar without tqdm's lock between processes, which a worker that ends quickly would be reported to leak."""

    _lock = threading.RLock()
    monitor_interval = 0


def load_for_use(folder: Path, quantize: str, memory: int) -> CausalModel:
    """Load a model to generate with. It is in fp32, which is fastest, unless it is quantised or large for `memory`."""
    config = read_config(folder)
    wide_bytes = shapes_of(config).total * torch.float32.itemsize if config.is_low_precision else 0
    is_small = wide_bytes <= _WIDE_SHARE * memory
    wide = is_small and not quantize and not config.quantize
    return load_module(folder, wide=wide, quantize=quantize, mapped=not wide)


def load_module(
    folder: Path,
    wide: bool = True,
    quantize: str = "",
    place: Placement | None = None,
    mapped: bool = False,
    rounding_on: torch.device | None = None,
) -> CausalModel:
    """Load the model in `folder`. Each tensor is read once and becomes the parameter.

    Unless it is to be `wide`, its matrices and embeddings stay in the bits that the folder has, or are quantised.
    With `mapped`, those stay on the disk. All is on the CPU, but for what `place` moves. A GPU quantises far
    faster than a CPU, if it is given as `rounding_on`.
    """
    with unchanged(folder):
        try:
            return _load_module(folder, wide, quantize, place, mapped, rounding_on)
        finally:
            forget_converted()


def _load_module(
    folder: Path, wide: bool, rounding: str, place: Placement | None, mapped: bool, rounding_on: torch.device | None
) -> CausalModel:
    config = _config_with_head(folder)
    quantize = "nf4" if rounding == PLAIN_NF4 else rounding
    if quantize and config.quantize not in ("", quantize):
        raise Error(f"{folder} is already quantised to {config.quantize}. Leave `quantize` out.")
    module = plain_meta_model(config)
    stored = stored_weights(folder, module)
    _require_as_many_blocks(folder, stored, module)
    _require_complete(folder, stored, module)
    module.config = config.wide() if wide else replace(config, quantize=quantize or config.quantize)

    reader = _Reader(folder, stored, module.config.dtype, mapped)
    layers = matrices(module)
    in_layers = {f"{name}.{part}" for name in layers for part in PARTS}
    _report_unused(folder, stored.keys() - in_layers - module.state_dict().keys())
    embeddings = [each.weight for each in (*module.embeddings, *module.tables)]
    others = {}
    for name, blank in module.state_dict(keep_vars=True).items():
        if name not in in_layers:
            others[name] = reader.tensor(name, blank, is_large=any(blank is each for each in embeddings))
    module.load_state_dict(others, assign=True, strict=False)

    rounding = (rounding or config.quantize) if config.left_exact is None else ""
    blocks = module.blocks
    proven = {each for number in blocks_to_prove(config) for each in blocks[number].modules()}
    bar = _Bar(layers.items(), "Loading", delay=_SECONDS_BEFORE_A_BAR, leave=False, file=stream_for_bars())
    for name, blank in bar:
        frozen = reader.layer(name, blank, rounding, rounding_on)
        layer = frozen if module.config.is_low_precision else frozen.plain()
        module.set_submodule(name, place(layer) if place and blank not in proven else layer)
    if module.config.is_low_precision:
        module.requires_grad_(False)
    if isinstance(module, Adapted):
        prove(module)
    return module.eval()


def _config_with_head(folder: Path) -> Config:
    config = read_config(folder)
    return replace(config, head="double") if "multiple_choice_head.summary.weight" in own_tensors(folder) else config


def frozen_base_file(folder: Path) -> tuple[Content, str]:
    """Return the frozen model in a run's `folder` as a file that transformers opens, and the type of its weights.

    They are read, widened and written a tensor at a time, in the model's 16 bits unless an adapter is merged into it.
    """
    config = _config_with_head(folder)
    meta = plain_meta_model(config)
    stored = stored_weights(folder, meta)
    reader = _Reader(folder, stored, config.dtype, mapped=False)
    layers = matrices(meta)
    rounding = config.quantize if config.left_exact is None else ""

    def pieces(key: str) -> Iterable[Tensor]:
        owner = key.removesuffix(".weight")
        if owner in layers:
            return [reader.layer(owner, layers[owner], rounding).plain_weight()]
        file, key = stored[key]
        return file.pieces(key) if isinstance(file, TensorFile) else [file[key]]

    shapes = {key: tuple(each.shape) for key, each in meta.stored_weights().items()}
    has_merged = any(name.endswith(".merged_a") for name in stored)
    dtype = "float32" if has_merged else config.dtype
    weights = {key: Deferred(shape, getattr(torch, dtype), partial(pieces, key)) for key, shape in shapes.items()}
    return tensor_content(meta.as_published({**weights})), dtype


def bytes_on_the_way(config: Config) -> int:
    """Return the most that the host holds while `load_module` places a low-precision model on a device."""
    shapes = shapes_of(config)
    itemsize = getattr(torch, config.dtype).itemsize
    embeddings = itemsize * sum(map(math.prod, shapes.embeddings))
    proven = shapes.first_blocks_bytes if blocks_to_prove(config) else 0
    being_read = 2 * itemsize * max(map(math.prod, shapes.matrices))  # with its codes
    return embeddings + proven + being_read


class _Reader(NamedTuple):
    folder: Path
    stored: Mapping[str, Stored]
    dtype: str
    """What the model holds its large tensors in. One that is stored in more bits is never rounded to that."""
    mapped: bool

    def tensor(self, name: str, blank: Tensor, is_large: bool = False) -> Tensor:
        stored = self.stored[name]
        shape = blank.shape
        if not blank.is_floating_point():  # a table of ids, for example
            tensor = stored.copied()
        elif is_large and self.dtype != "float32":
            tensor = stored.checked(stored.kept() if self.mapped else stored.copied())
        else:
            tensor = stored.read()
        if tensor.shape != shape:
            raise Error(
                f"{name} in {self.folder} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that was saved with these weights."
            )
        return tensor

    def layer(self, name: str, blank: nn.Module, quantize: str, rounding_on: torch.device | None = None) -> Frozen:
        """Read one linear layer of a block. If it is stored as floats, quantise it as asked."""
        found = {part: self.stored[f"{name}.{part}"] for part in PARTS if f"{name}.{part}" in self.stored}
        parts = {part: each.copied() for part, each in found.items() if part not in ("weight", "bias")}
        if blank.bias is not None:
            parts["bias"] = self.tensor(f"{name}.bias", blank.get_parameter("bias"))
        if "scales" in parts:
            parts["weight"] = found["weight"].kept() if self.mapped else found["weight"].copied()
        else:
            reader = self._replace(mapped=False) if quantize else self  # since it is read only once
            parts["weight"] = reader.tensor(f"{name}.weight", blank.get_parameter("weight"), is_large=True)
        return Frozen(isinstance(blank, Projection), **parts).quantize(quantize, rounding_on)


def _require_as_many_blocks(folder: Path, stored: Mapping[str, Stored], module: CausalModel) -> None:
    config = module.config
    first_weight = next(module.blocks[0].parameters())
    blocks, _, _ = next(name for name, each in module.named_parameters() if each is first_weight).partition(".0.")
    numbered = re.compile(rf"{re.escape(blocks)}\.(\d+)\.")
    count = 1 + max((int(found[1]) for name in stored if (found := numbered.match(name))), default=-1)
    if count != config.n_layer:
        raise Error(
            f"{folder} holds {count} blocks, but config.json says n_layer={config.n_layer}. "
            "Use the config.json that was saved with these weights."
        )


def _require_complete(folder: Path, stored: dict[str, Stored], module: CausalModel) -> None:
    expected = module.state_dict()
    if HEAD in stored and HEAD not in expected:
        embedding = stored.setdefault(module.embedding_name, stored[HEAD])  # a file may hold a tied matrix as either
        _require_tied(folder, embedding, stored[HEAD])
    missing = [name for name in expected if name not in stored]
    if missing:
        more = f" and {len(missing) - 1} more weights" if len(missing) > 1 else ""
        raise Error(f"{folder} lacks {missing[0]}{more}. Copy or download the model again, with its own config.json.")


def _report_unused(folder: Path, names: Iterable[str]) -> None:
    """Name the stored tensors that the model has no place for. Older files also hold constants, which are no loss."""
    unused = sorted(name for name in names if name != HEAD and not name.endswith(_CONSTANTS + _BESIDE_CODES))
    if unused:
        more = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
        notice(
            f"{folder.name} holds {unused[0]}{more}, for which its config.json has no place, so the model computes "
            "without them. Check that the config was saved with these weights."
        )


def _require_tied(folder: Path, embedding: Stored, head: Stored) -> None:
    if head is not embedding and not are_equal(embedding.copied(), head.copied()):
        raise Error(
            f"{head.key} in {folder} differs from the token embedding, but in this model they are one matrix. "
            "The two came untied while it was trained; open it in transformers with tie_word_embeddings=False."
        )

"""Checkpoints that another program quantised. bitsandbytes' NF4 has our levels, so its codes are taken as they are."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from ...errors import Error
from ...files import MALFORMED
from ..quantize import two_to_a_byte

_STATE = ".weight.quant_state.bitsandbytes__nf4"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def is_nf4(stored: dict[str, Any]) -> bool:
    """Return True if a `config.json` says that bitsandbytes quantised the model to NF4."""
    how = stored.get("quantization_config")
    return isinstance(how, dict) and bool(how.get("load_in_4bit")) and how.get("bnb_4bit_quant_type") == "nf4"


def is_unreadable(stored: dict[str, Any]) -> bool:
    return stored.get("quantization_config") is not None and not is_nf4(stored)


def refuse_other_formats(stored: dict[str, Any], path: Path) -> None:
    """Raise an error if the config at `path` is that of a model which is quantised in any other way."""
    if not is_unreadable(stored):
        return
    how = stored["quantization_config"]
    method = how.get("quant_method", "another program") if isinstance(how, dict) else "another program"
    plain = _plain_repository(stored, path.parent)
    source = f"the plain model, {plain!r}" if plain else "the plain model that it was made from, which its page names"
    raise Error(
        f"{path} describes a model that {method} quantised, and of such formats gpt2nb reads only bitsandbytes' NF4. "
        f"Use {source}, with quantize='int8' or quantize='nf4'. For an adapter, make that its base_model_name_or_path."
    )


def _plain_repository(stored: dict[str, Any], folder: Path) -> str | None:
    """Return the model that the card in `folder`, or else the config, names as this one's source."""
    names = [stored.get("_name_or_path")]
    with suppress(OSError, yaml.YAMLError, *MALFORMED, IndexError):
        header = yaml.safe_load((folder / "README.md").read_text("utf-8").split("---")[1])
        base = header["base_model"]
        names = [*(base if isinstance(base, list) else [base]), *names]
    return next((name for name in names if isinstance(name, str) and _HUB_NAME.fullmatch(name)), None)


def layers_in(keys: Iterable[str]) -> list[str]:
    """Return the layers that bitsandbytes quantised, among the keys of a checkpoint."""
    return [key.removesuffix(_STATE) for key in keys if key.endswith(_STATE)]


class Nf4Layer(Mapping[str, Tensor]):
    """The parts of a `Matrix`, made from a layer's tensors in bitsandbytes' form when they are asked for."""

    def __init__(self, files: Mapping[str, Mapping[str, Tensor]], layer: str) -> None:
        """`files` has the file of each key."""
        self._files = files
        self._layer = layer

    def _read(self, ending: str) -> Tensor:
        key = self._layer + ending
        if key not in self._files:
            raise Error(f"The model's files lack {key}. Copy or download them again.")
        return self._files[key][key]

    def __iter__(self) -> Iterator[str]:
        return iter(("weight", "scales", "levels"))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, part: str) -> Tensor:
        if part == "levels":
            return self._read(".weight.quant_map")
        state = json.loads(self._read(_STATE).numpy().tobytes())
        outputs, inputs = state["shape"]
        if part == "weight":  # a byte holds two neighbours
            packed = self._read(".weight").flatten().view(torch.uint8)
            return two_to_a_byte(torch.stack([packed >> 4, packed & 15], 1).view(outputs, inputs))
        sizes = self._read(".weight.absmax")
        if "nested_blocksize" in state:  # the sizes are themselves quantised
            outer = self._read(".weight.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(sizes)]
            sizes = self._read(".weight.nested_quant_map")[sizes.long()] * outer + state["nested_offset"]
        group = math.gcd(inputs, state["blocksize"])  # its blocks may run on from one row into the next
        sizes = sizes.repeat_interleave(state["blocksize"] // group)[: outputs * inputs // group]
        return sizes.view(outputs, -1).float()

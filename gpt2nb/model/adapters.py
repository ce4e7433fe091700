"""LoRA adapters in peft's format: writing ours, and merging one into the model that it was trained on."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from ..files import MALFORMED, Content, json_content
from ..tensorfile import tensor_content
from .base import CausalModel
from .config import Config, own_fields, read_json
from .folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE,
    EXTRAS,
    HEAD,
    Stored,
    our_name,
    read_config,
    read_weights,
    stored_tensors,
)
from .grow import grow_vocabulary
from .lora import as_projection

_PREFIX, _ROWS = "base_model.model.", ".token_adapter.trainable_tokens_delta"
_PEFTS_ENDINGS = {".lora_a": ".lora_A.weight", ".lora_b": ".lora_B.weight"}
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model


def adapter_files(
    trained: Mapping[str, Tensor], config: Config, rank: int, base: str, revision: str | None
) -> dict[str, Content]:
    """What a run `trained` on a model of `config`, which peft will look for under the name `base`."""
    tensors, targets, tokens, whole = {}, set(), {}, set()
    for name, tensor in trained.items():
        owner, dot, ending = name.rpartition(".")
        if dot + ending in _PEFTS_ENDINGS:
            tensors[owner + _PEFTS_ENDINGS[dot + ending]] = tensor.t()
            targets.add(owner)
        elif owner.endswith(".lora_tokens"):
            tensors[(owner := owner.removesuffix(".lora_tokens")) + _ROWS] = tensor
            tokens[owner.rpartition(".")[2]] = list(range(*config.new_tokens))
        else:  # the ranking head
            tensors[name] = tensor
            whole.add(name.partition(".")[0])
    settings = {
        "peft_type": "LORA",
        "task_type": None if whole else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(targets),
        "fan_in_fan_out": config.kind == "gpt2",
        "modules_to_save": sorted(whole) or None,
        # A plain list is for a tied embedding.
        "trainable_token_indices": tokens if len(tokens) > 1 else next(iter(tokens.values()), None),
        "inference_mode": True,
    }
    return {
        ADAPTER_WEIGHTS[0]: tensor_content({_PREFIX + name: tensor for name, tensor in tensors.items()}),
        EXTRAS: json_content({"gpt2nb": replace(config, new_tokens=()).own_json()}),
        ADAPTER_CONFIG: json_content(settings),
    }


def is_same_base(ours: Path, theirs: Path) -> bool:
    """Whether two folders hold the same weights, but for our new tokens."""
    config, own, other = read_config(ours), stored_tensors(ours), stored_tensors(theirs)
    first, end = config.new_tokens or (config.vocab_size, config.vocab_size)
    for name, stored in own.items():
        if name not in other:
            return False
        mine, published = stored.read(), other[name].read()
        parts = [slice(first), slice(end, len(mine))] if len(mine) == config.vocab_size else [slice(None)]
        if not all(torch.equal(mine[part], published[part]) for part in parts):
            return False
    return True


class Adapter:
    """A folder that peft or `save_adapter` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = settings = read_json(folder / ADAPTER_CONFIG)
        variants = [name for name, value in settings.items() if value and self._is_a_variant(name)]
        if settings.get("peft_type") != "LORA":
            raise self._unsupported(f"is of the type {settings.get('peft_type')!r}")
        if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise self._unsupported(f"uses init_lora_weights={settings['init_lora_weights']!r}")
        if variants:
            raise self._unsupported(f"uses {variants[0]}")

    @staticmethod
    def _is_a_variant(setting: str) -> bool:
        return setting in _VARIANTS or (setting.endswith("_config") and setting != "eva_config")

    def _unsupported(self, reason: str) -> Error:
        return Error(
            f"The adapter in {self.folder} {reason}, and gpt2nb merges only plain LoRA. "
            "Save it as a whole model with peft's merge_and_unload(), and load that."
        )

    @property
    def base(self) -> tuple[Path | str, str | None]:
        """The name or folder of its model, and that one's revision."""
        name = self._settings.get("base_model_name_or_path")
        if isinstance(name, str) and name.endswith(BASE) and (self.folder / BASE).is_dir():  # wherever it was then
            return self.folder / BASE, None
        if not name:
            raise Error(f"{self.folder / ADAPTER_CONFIG} names no model. Set its base_model_name_or_path.")
        return name, self._settings.get("revision")

    @torch.no_grad()
    def merge_into(self, module: CausalModel) -> None:
        path = next((self.folder / name for name in ADAPTER_WEIGHTS if (self.folder / name).exists()), None)
        if path is None:
            raise Error(f"{self.folder} has no weights. It needs {ADAPTER_WEIGHTS[0]}.")
        file = read_weights(path)
        tensors = {key.removeprefix(_PREFIX).replace(".base_layer.", "."): Stored(file, key) for key in file}
        try:
            self._merge({name.replace("embed_out.", "lm_head."): each for name, each in tensors.items()}, module)
        except (RuntimeError, IndexError, re.error, *MALFORMED) as error:
            raise Error(
                f"The adapter in {self.folder} does not fit its model: {error}. Check the base_model_name_or_path in "
                f"its {ADAPTER_CONFIG}."
            ) from error
        module.config = replace(module.config, new_tokens=())
        if (extras := self.folder / EXTRAS).exists():
            module.config = replace(module.config, **own_fields(read_json(extras), extras)).checked(extras)

    def _merge(self, tensors: dict[str, Stored], module: CausalModel) -> None:
        embedding, is_tied = module.embedding_name, len(module.embeddings) == 1
        whole = {our_name(name): each for name, each in tensors.items() if ".lora_" not in name and _ROWS not in name}
        head = whole.pop(HEAD, None) if is_tied else None
        for name, stored in whole.items():
            if name in (embedding, HEAD):
                grow_vocabulary(module, len(stored.read()))
            if name not in dict(module.named_parameters()):
                raise self._unsupported(f"holds {stored.key}")
            if is_tied and name == embedding and head is None and not torch.equal(stored.read(), module.output_weight):
                raise self._unsupported("unties the token embedding from the output layer")
            module.get_parameter(name).copy_(stored.read())
        if head and not torch.equal(head.read(), module.output_weight):
            raise self._unsupported("unties the token embedding from the output layer")

        for name, stored in tensors.items():
            owner = name.partition(".lora_")[0].removesuffix(_ROWS)
            if name.endswith(_ROWS):
                if not (is_tied and owner == "lm_head"):
                    grow_vocabulary(module, max(ids := self._new_ids(owner)) + 1)
                    module.get_parameter(our_name(f"{owner}.weight"))[ids] = stored.read()
            elif ".lora_" in name:
                if is_tied and our_name(f"{owner}.weight") in (embedding, HEAD):
                    raise self._unsupported("unties the token embedding from the output layer")
                self._add_correction(module, owner, name.removeprefix(owner), tensors)

    def _add_correction(self, module: CausalModel, owner: str, part: str, tensors: Mapping[str, Stored]) -> None:
        layer = module.get_submodule(our_name(owner))
        if part == ".lora_A.weight" or part == ".lora_embedding_A":
            a, b = (tensors[owner + each].read() for each in (part, part.replace("_A", "_B")))
            as_projection(layer).addmm_(a.t(), b.t(), alpha=self._scale(owner, rank=len(a)))
        elif part == ".lora_B.bias":
            rank = len(tensors[f"{owner}.lora_A.weight"].read())
            layer.get_parameter("bias").add_(tensors[owner + part].read(), alpha=self._scale(owner, rank))
        elif part not in (".lora_B.weight", ".lora_embedding_B"):
            raise self._unsupported(f"holds {owner}{part}")

    def _scale(self, owner: str, rank: int) -> float:
        patterns: dict[str, float] = self._settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", owner))
        alpha = next(matching, self._settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _new_ids(self, owner: str) -> list[int]:
        ids: Any = self._settings["trainable_token_indices"]
        if isinstance(ids, list):
            return ids
        by_layer = {name.replace("embed_out", "lm_head").rpartition(".")[2]: each for name, each in ids.items()}
        return by_layer[owner.rpartition(".")[2]]

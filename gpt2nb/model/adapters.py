"""LoRA adapters in peft's format: writing ours, and merging one into the model that it was trained on."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ..files import MALFORMED, Content, json_content
from ..settings import QUANTIZATIONS
from ..tensorfile import TensorFile, tensor_content
from .base import CausalModel
from .config import Config, own_fields, read_json
from .folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE, CONFIG, EXTRAS, WEIGHT_FILES, first_file, read_config
from .foreign.text_part import text_body
from .frozen import Frozen, matrices, widened_layer
from .grow import grow_vocabulary
from .hub import HubModel
from .lora import add_correction
from .meta import plain_meta_model
from .quantize import PLAIN_NF4, Matrix
from .weight_files import HEAD, Stored, are_equal, our_name, own_tensors, read_weights, stored_weights

# peft's names for its tensors
_PREFIX = "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_MATRICES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}

_STAMPED_ROWS = 4
_DEFAULT_ALPHA = 8  # peft's
_UNTIES = "unties the token embedding from the output layer"
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model


class Published(NamedTuple):
    """How the model that an adapter names differs from the one that it was trained on."""

    body: str = ""
    """The name of its text part's body, if it also sees or hears."""
    rounding: str = ""
    """How it was quantised for training."""

    @classmethod
    def of(cls, theirs: Path, ours: Path) -> "Published":
        """Compare the published model in one folder with a run's frozen model in another."""
        stored = read_json(theirs / CONFIG)
        rounding = "" if stored.get("quantization_config") else read_config(ours).quantize
        parts = {name.rpartition(".")[2] for name in own_tensors(ours)}
        if rounding == "nf4" and "levels" in parts and "columns" not in parts:
            rounding = PLAIN_NF4
        return cls(text_body(stored), rounding)


def adapter_files(
    trained: Mapping[str, Tensor],
    config: Config | None,
    rank: int,
    base: str | None,
    revision: str | None,
    published: Published | None = None,
) -> dict[str, Content]:
    """Return the files of an adapter that holds the `trained` tensors. peft will look for its model as `base`.

    That is the very model that was trained on, unless `published` says how they differ. Only a language model of
    ours has a `config`.
    """
    body, rounding = published or Published()
    tensors = {}
    targets = set()  # the layers that have a low-rank correction
    tokens = {}  # the ids that each embedding trained
    whole = set()  # the modules that were trained in full
    for own_name, tensor in trained.items():
        name = f"{body}.{own_name.partition('.')[2]}" if body and not own_name.startswith("lm_head.") else own_name
        owner, _, ending = name.rpartition(".")
        if ending in _MATRICES:
            tensors[f"{owner}.{_MATRICES[ending]}"] = tensor.t()
            targets.add(owner)
        elif config and owner.endswith(".lora_tokens"):
            embedding = owner.removesuffix(".lora_tokens")
            tensors[embedding + _TOKEN_ROWS] = tensor
            tokens[embedding.rpartition(".")[2]] = list(range(*config.new_tokens))
        else:  # the ranking head
            tensors[name] = tensor
            whole.add(name.partition(".")[0])
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if config and not whole else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(targets),
        "fan_in_fan_out": config is not None and config.kind == "gpt2",
        "modules_to_save": sorted(whole) or None,
        # A plain list is for a tied embedding.
        "trainable_token_indices": tokens if len(tokens) > 1 else next(iter(tokens.values()), None),
        "inference_mode": True,
    }
    return {
        ADAPTER_WEIGHTS[0]: tensor_content({_PREFIX + name: tensor for name, tensor in tensors.items()}),
        EXTRAS: json_content(
            {"gpt2nb": replace(config, new_tokens=()).own_json() | {"quantize": rounding}} if config else {}
        ),
        ADAPTER_CONFIG: json_content(settings),
    }


def is_same_base(ours: Path, theirs: Path) -> bool:
    """Return True if `ours` holds the weights of `theirs`, perhaps quantised, apart from those of our new tokens."""
    config = read_config(ours)
    meta = plain_meta_model(config)
    own = stored_weights(ours, meta)
    other = stored_weights(theirs, meta)
    first, end = config.new_tokens or (config.vocab_size, config.vocab_size)
    for name, stored in own.items():
        if name.endswith((".scales", ".levels", ".columns")):  # which are compared with their codes
            continue
        if name not in other:
            return False
        if isinstance(stored.file, TensorFile) and stored.file.path == getattr(other[name].file, "path", None):
            continue
        mine = stored.copied()
        published = other[name].copied()
        if mine.is_floating_point() or not published.is_floating_point():
            is_embedding = mine.dim() > 0 and len(mine) == config.vocab_size
            if is_embedding:  # any rows beyond the published ones are their mean
                mine = mine[: len(published)]
            parts: list[Any] = [slice(first), slice(end, len(mine))] if is_embedding else [...]
            is_same = all(are_equal(mine[part], published[part]) for part in parts)
        else:
            owner = name.removesuffix("weight")
            codes = Matrix._make(own[owner + part].copied() if owner + part in own else None for part in Matrix._fields)
            is_same = codes.is_rounding_of(Frozen(config.kind == "gpt2", weight=published).matrix)
        if not is_same:
            return False
    return True


class MergedAdapter(NamedTuple):
    """What a model was made of, so that the adapter can be taken off again, or trained further."""

    base: Path
    """The folder of the model without it."""
    trained: Mapping[str, Tensor]
    """Its tensors, by the names that they have in training."""
    new_tokens: tuple[int, ...]
    hub: HubModel | None
    """The model on the Hub that `base` descends from."""
    stamp: object
    """By which a later change of the merged model, or of the base's files, shows."""

    @classmethod
    def within(
        cls,
        module: CausalModel,
        base: Path,
        trained: Mapping[str, Tensor],
        new_tokens: tuple[int, ...],
        hub: HubModel | None,
    ) -> "MergedAdapter":
        return cls(base.resolve(), trained, new_tokens, hub, _stamp(module, base))

    def is_still_in(self, module: CausalModel) -> bool:
        """Return True if `module` is still the base with this adapter, and nothing else."""
        return self.stamp == _stamp(module, self.base)

    @property
    def ranks(self) -> set[int]:
        return {each.shape[1] for name, each in self.trained.items() if name.endswith(".lora_a")}


def _stamp(module: CausalModel, base: Path) -> object:
    """Return what changes when a weight is written or replaced. torch does not count writes to `.data`, so sample."""
    weights = [each.detach() for each in module.parameters()]
    files = [(each.name, each.stat().st_mtime_ns) for name in WEIGHT_FILES for each in base.glob(name)]
    samples = [
        each[:: 1 + len(each) // _STAMPED_ROWS].sum(dtype=torch.float32).item() for each in weights if each.dim()
    ]
    return [(each._version, each.shape) for each in weights], str(samples), files


class Adapter:
    """A LoRA adapter in a folder that peft or `save_adapter` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = read_json(folder / ADAPTER_CONFIG)
        kind = self._settings.get("peft_type")
        if kind != "LORA":
            raise self._unsupported(f"is of the type {kind!r}")
        start = self._settings.get("init_lora_weights", True)
        if start not in _PLAIN_STARTS:
            raise self._unsupported(f"uses init_lora_weights={start!r}")
        for name, value in self._settings.items():
            is_variant = name in _VARIANTS or (name.endswith("_config") and name != "eva_config")
            if value and is_variant:
                raise self._unsupported(f"uses {name}")

    def _unsupported(self, reason: str) -> Error:
        return Error(
            f"The adapter in {self.folder} {reason}, and gpt2nb merges only plain LoRA. "
            "Save it as a whole model with peft's merge_and_unload(), and load that."
        )

    @property
    def base(self) -> tuple[Path | str, str | None]:
        """The name or folder of the model that it was trained on, and that model's revision."""
        name = self._settings.get("base_model_name_or_path")
        if isinstance(name, str) and name.endswith(BASE) and (self.folder / BASE).is_dir():
            return self.folder / BASE, None  # the folder may have moved since the name was written
        if not name:
            raise Error(f"{self.folder / ADAPTER_CONFIG} names no model. Set its base_model_name_or_path.")
        return name, self._settings.get("revision")

    def rounding(self, asked: str | None) -> str:
        """Return how to quantise its base: as `asked` or, given None, as it was trained."""
        extras = self.folder / EXTRAS
        if not extras.exists():
            return asked or ""
        # Earlier releases did not record it, and their NF4 was the plain one.
        recorded = read_json(extras).get("gpt2nb", {}).get("quantize")
        if asked is None:
            return recorded if recorded in (*QUANTIZATIONS, PLAIN_NF4) else ""
        return PLAIN_NF4 if asked == "nf4" and recorded in (None, PLAIN_NF4) else asked

    @torch.no_grad()
    def merge_into(self, module: CausalModel) -> None:
        """Change the weights and the config of `module`, the base model, into those of the trained model."""
        tensors = self._tensors()
        try:
            self._replace_whole_weights(module, tensors)
            for name, stored in tensors.items():
                if name.endswith(_TOKEN_ROWS):
                    self._replace_token_rows(module, name.removesuffix(_TOKEN_ROWS), stored)
                elif ".lora_" in name:
                    self._add_correction(module, name, tensors)
        except (RuntimeError, IndexError, re.error, *MALFORMED) as error:
            raise Error(
                f"The adapter in {self.folder} does not fit its model: {error}. Check the base_model_name_or_path in "
                f"its {ADAPTER_CONFIG}."
            ) from error
        module.config = replace(module.config, new_tokens=())
        extras = self.folder / EXTRAS
        if extras.exists() and read_json(extras):
            module.config = replace(module.config, **own_fields(read_json(extras), extras)).checked(extras)

    def as_trained(self, module: CausalModel) -> tuple[dict[str, Tensor], tuple[int, ...]] | None:
        """Return its tensors as `finetune` trains them, and the range of its tokens, or None if it has others."""
        tensors = self._tensors()
        layers = matrices(module)
        trained: dict[str, Tensor] = {}
        new_tokens: tuple[int, ...] = ()
        for name, stored in tensors.items():
            owner, _, part = name.partition(".lora_")
            if part == "A.weight" and our_name(owner) in layers:
                a = stored.read()
                b = tensors[f"{owner}.{_MATRICES['lora_b']}"].read() * self._scale(owner, rank=len(a))
                trained |= {
                    f"{our_name(owner)}.lora_a": a.t().contiguous(),
                    f"{our_name(owner)}.lora_b": b.t().contiguous(),
                }
            elif name.endswith(_TOKEN_ROWS):
                owner = name.removesuffix(_TOKEN_ROWS)
                ids = self._token_ids(owner)
                if ids != list(range(*(new_tokens or (ids[0], ids[-1] + 1)))):
                    return None
                new_tokens = ids[0], ids[-1] + 1
                trained[our_name(f"{owner}.lora_tokens.rows")] = stored.read()
            elif name.startswith("multiple_choice_head."):
                trained[name] = stored.read()
            elif part != "B.weight":
                return None
        return (trained, new_tokens) if any(name.endswith(".lora_a") for name in trained) else None

    def _token_ids(self, owner: str) -> list[int]:
        """Return the tokens whose rows the embedding or output layer `owner` has trained."""
        ids: Any = self._settings["trainable_token_indices"]
        if isinstance(ids, list):
            return ids
        by_layer = {name.replace("embed_out", "lm_head").rpartition(".")[2]: each for name, each in ids.items()}
        return by_layer.get(owner.rpartition(".")[2]) or by_layer[next(iter(by_layer))]

    def _tensors(self) -> dict[str, Stored]:
        """Find the adapter's tensors, by their names without peft's wrappers."""
        path = first_file(self.folder, ADAPTER_WEIGHTS)
        if path is None:
            raise Error(f"{self.folder} has no weights. It needs {ADAPTER_WEIGHTS[0]}.")
        file = read_weights(path)
        return {
            key.removeprefix(_PREFIX).replace(".base_layer.", ".").replace("embed_out.", "lm_head."): Stored(file, key)
            for key in file
        }

    def _replace_whole_weights(self, module: CausalModel, tensors: Mapping[str, Stored]) -> None:
        """Load the weights that were trained in full, such as biases and `modules_to_save`."""
        whole = {our_name(name): each for name, each in tensors.items() if not _is_partial(name)}
        # Of a tied matrix, the output layer must end up equal to the embedding.
        tied_head = whole.pop(HEAD, None) if _is_tied(module) else None
        for name, stored in whole.items():
            weight = stored.read()
            if name in (module.embedding_name, HEAD):
                grow_vocabulary(module, len(weight))
            if name not in dict(module.named_parameters()):
                raise self._unsupported(f"holds {stored.key}")
            widened_layer(module, name.rpartition(".")[0])
            is_embedding_alone = _is_tied(module) and name == module.embedding_name and tied_head is None
            if is_embedding_alone and not torch.equal(weight, module.output_weight):
                raise self._unsupported(_UNTIES)
            module.get_parameter(name).copy_(weight)
        if tied_head and not are_equal(tied_head.read(), module.output_weight):
            raise self._unsupported(_UNTIES)

    def _replace_token_rows(self, module: CausalModel, owner: str, rows: Stored) -> None:
        """Load the trained rows of the embedding or output layer `owner`."""
        if _is_tied(module) and owner == "lm_head":
            return
        ids = self._token_ids(owner)
        grow_vocabulary(module, max(ids) + 1)
        weight = module.get_parameter(our_name(f"{owner}.weight"))
        weight[ids] = rows.read().to(weight.dtype)

    def _add_correction(self, module: CausalModel, name: str, tensors: Mapping[str, Stored]) -> None:
        """Add the low-rank correction that the tensor `name` belongs to. A matrix B is added with its A."""
        owner, _, part = name.partition(".lora_")
        if _is_tied(module) and our_name(f"{owner}.weight") in (module.embedding_name, HEAD):
            raise self._unsupported(_UNTIES)
        layer = module.get_submodule(our_name(owner))
        if part in ("A.weight", "embedding_A"):
            a = tensors[name].read()
            b = tensors[f"{owner}.lora_{part.replace('A', 'B')}"].read()
            add_correction(layer, a.t(), b.t() * self._scale(owner, rank=len(a)))
        elif part == "B.bias":
            rank = len(tensors[f"{owner}.lora_A.weight"].read())
            layer.get_parameter("bias").add_(tensors[name].read(), alpha=self._scale(owner, rank))
        elif part not in ("B.weight", "embedding_B"):
            raise self._unsupported(f"holds {name}")

    def _scale(self, owner: str, rank: int) -> float:
        """Return the factor of a layer's correction: alpha over the rank or, in rank-stabilised LoRA, over its root."""
        patterns: dict[str, float] = self._settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", owner))
        alpha = next(matching, self._settings.get("lora_alpha", _DEFAULT_ALPHA))
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)


def _is_tied(module: CausalModel) -> bool:
    return len(module.embeddings) == 1


def _is_partial(name: str) -> bool:
    """Return True for a tensor that corrects a weight or holds some of its rows, and False for a whole weight."""
    return ".lora_" in name or _TOKEN_ROWS in name

"""The config of a model other than GPT-2, and building transformers' model from it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import Error
from ..files import damaged
from ..tokenizer import Tokenizer
from .config import Config, held_fields, own_fields
from .foreign.building import (
    OURS,
    OURS_WITH_THEIR_MASKS,
    fill_buffers,
    is_causal,
    on_meta,
    require_transformers,
    their_config,
)
from .foreign.experts import split_stacks
from .foreign.survey import Survey, Unsupported, survey
from .foreign.text_part import as_text_alone, text_config

_CHANGING_ROTATIONS = ("dynamic", "longrope")  # which change once a text is longer than those of pretraining
_UNSTATED_WINDOW = 2048
_NOT_OF_THE_MODEL = ("gpt2nb", "_name_or_path", "transformers_version", "torch_dtype", "dtype")


@dataclass(frozen=True)
class AdaptedConfig(Config):
    """The config of such a model. gpt2nb reads `Config`'s sizes, and transformers reads `definition`."""

    definition: str = "{}"
    """The text of its own `config.json` or, if it also sees images, of the part for text."""
    text_part: str | None = None
    """That part as it was published, if `definition` describes it as a model of another family."""

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> "AdaptedConfig":
        own = text_config(stored)
        require_transformers(own.get("model_type", "unnamed"))
        try:
            alone = None if own is stored or is_causal(own.get("model_type")) else as_text_alone(own)
            _refuse_by_config(stored | (alone or own), path)
            definition = _definition(alone or own)
            theirs = their_config(definition)
            inner = getattr(theirs, "intermediate_size", None)
            config = cls(
                n_layer=theirs.num_hidden_layers,
                n_embd=theirs.hidden_size,
                n_head=getattr(theirs, "num_attention_heads", 1),
                n_positions=_window(theirs),
                vocab_size=theirs.vocab_size,
                n_inner=(max(inner) if isinstance(inner, list) else inner) or None,
                definition=definition,
                text_part=_definition(own) if alone else None,
                **own_fields(stored, path),
                **held_fields(stored),
            ).checked(path)
            survey(definition)
        except Unsupported as lacking:
            raise _refusal(path, config.kind, f"with {lacking}, which gpt2nb does not support") from None
        except Error:
            raise
        except Exception as error:  # transformers' checks have classes of their own
            raise damaged(path, f"transformers says {error}") from error
        return config

    @property
    def kind(self) -> str:
        return str(json.loads(self.definition)["model_type"])

    @property
    def survey(self) -> Survey:
        return survey(self.definition)

    @property
    def modules(self) -> list[str]:
        return [type(self.survey.model).__module__]

    @property
    def block_kinds(self) -> tuple[int, ...]:
        return self.survey.block_kinds[: self.n_layer]

    @property
    def has_experts(self) -> bool:
        return self.survey.has_experts

    @property
    def takes_masks(self) -> bool:
        return self.survey.takes_masks

    @property
    def scans(self) -> bool:
        return bool(self.survey.scanning_blocks)

    @property
    def suits_any_length(self) -> bool:
        return self.survey.fuses_attention and not self.scans and not self.has_experts

    @property
    def computation(self) -> list[tuple[str, object]]:
        sliding_window = getattr(their_config(self.definition), "sliding_window", None)
        window = min(self.n_positions, sliding_window or self.n_positions)  # as stored runs know it
        return [(name, window if name == "n_positions" else value) for name, value in super().computation]

    def with_sliding_window(self, tokens: int) -> "AdaptedConfig":
        """Return the config with a sliding window of that length, if it has one at all."""
        if not getattr(their_config(self.definition), "sliding_window", None) or self.text_part:
            return self
        return replace(self, definition=json.dumps(json.loads(self.definition) | {"sliding_window": tokens}))

    def to_json(self, tokenizer: Tokenizer) -> dict[str, object]:
        own = {"vocab_size": self.vocab_size, "dtype": "float32", "gpt2nb": self.own_json()}
        return json.loads(self.definition) | {"architectures": [type(self.survey.model).__name__]} | own


def _definition(stored: dict[str, Any]) -> str:
    left_out = (*_NOT_OF_THE_MODEL, "quantization_config") if stored.get("quantization_config") else _NOT_OF_THE_MODEL
    return json.dumps({key: stored[key] for key in sorted(stored) if key not in left_out})


def _refusal(path: Path, kind: object, reason: str) -> Error:
    return Error(f"{path} describes a {kind!r} model {reason}. Choose another, or train this one with gpt2nb.train.")


def _refuse_by_config(stored: dict[str, Any], path: Path) -> None:
    """Raise an error if the config alone shows that the model cannot be used."""
    kind = stored.get("model_type", "unnamed")
    # A family that transformers has taken in often still names the code that it first came with.
    if not is_causal(kind) or stored.get("is_encoder_decoder"):
        if "AutoModelForCausalLM" in (stored.get("auto_map") or {}):
            raise _refusal(path, kind, "with code of its own, which gpt2nb never runs")
        raise _refusal(path, kind, "that this version of transformers does not know as a causal language model")


def _window(theirs: Any) -> int:
    """Return the most tokens that the model reads, with the rotations that it has for short texts."""
    rope = getattr(theirs, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(theirs, "max_position_embeddings", None) or _UNSTATED_WINDOW


def build_for_us(config: AdaptedConfig) -> Any:
    """Build transformers' model on the meta device, with our attention and our experts wherever it takes them."""
    found = config.survey
    attention = OURS if found.takes_masks else OURS_WITH_THEIR_MASKS
    model = _built(config, config.definition, attention if found.takes_our_attention else None)
    split_stacks(model, OURS)
    return model


def build_theirs(config: AdaptedConfig) -> Any:
    """Build the same with nothing but the family's own code. Only its written-out attention has every cap."""
    model = _built(config, config.definition, "eager")
    if config.text_part:
        setattr(model, model.base_model_prefix, _built(config, config.text_part, "eager", "AutoModel"))
    return model


def _built(config: AdaptedConfig, definition: str, *options: Any) -> Any:
    require_transformers(config.kind)
    theirs = their_config(definition)
    theirs.vocab_size = config.vocab_size
    if theirs.num_hidden_layers != config.n_layer:
        theirs.num_hidden_layers = config.n_layer
    if (getattr(theirs, "pad_token_id", None) or 0) >= config.vocab_size:
        theirs.pad_token_id = None
    model = on_meta(theirs, *options)
    fill_buffers(model)
    for module in model.modules():
        # Within our window they never change, and asking whether they should would wait for the device.
        if getattr(module, "rope_type", None) in _CHANGING_ROTATIONS:
            module.rope_type = "default"
    return model

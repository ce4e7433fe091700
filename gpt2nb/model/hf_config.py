"""The config of a model other than GPT-2, and building transformers' model from it. Only this file imports that."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import Error
from ..files import damaged
from ..tokenizer import Tokenizer
from .attention import attend
from .config import Config, held_fields, own_fields

_REFUSED = {
    "final_logit_softcapping": "capped logits",
    "attn_logit_softcapping": "capped attention scores",
    "quantization_config": "weights that another program quantised",
}
_ATTENTION = "gpt2nb"
_ORDINARY_LAYERS = {"full_attention", "sliding_attention"}
_CHANGING_ROTATIONS = ("dynamic", "longrope")  # which change once a text is longer than those of pretraining
_UNSTATED_WINDOW = 2048
_NOT_OF_THE_MODEL = ("gpt2nb", "_name_or_path", "transformers_version", "torch_dtype", "dtype")


@dataclass(frozen=True)
class AdaptedConfig(Config):
    """The config of such a model. gpt2nb reads `Config`'s sizes, and transformers reads `definition`."""

    definition: str = "{}"
    """The text of its own `config.json` or, if it also sees images, of the part for text."""

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> "AdaptedConfig":
        own = stored
        if isinstance(stored.get("text_config"), dict):
            own = {key: stored[key] for key in stored if key == "tie_word_embeddings"} | stored["text_config"]
        _refuse_by_config(stored | own, path)
        definition = json.dumps({key: own[key] for key in sorted(own) if key not in _NOT_OF_THE_MODEL})
        try:
            theirs = _their_config(definition)
            config = cls(
                n_layer=theirs.num_hidden_layers,
                n_embd=theirs.hidden_size,
                n_head=getattr(theirs, "num_attention_heads", 1),
                n_positions=_window(theirs),
                vocab_size=theirs.vocab_size,
                n_inner=getattr(theirs, "intermediate_size", None),
                definition=definition,
                **own_fields(stored, path),
                **held_fields(stored),
            ).checked(path)
            lacking = _survey(definition).lacking
        except Error:
            raise
        except Exception as error:  # transformers' checks have classes of their own
            raise damaged(path, f"transformers says {error}") from error
        if lacking:
            raise _refusal(path, config.kind, f"with {lacking}, which gpt2nb does not support")
        return config

    @property
    def kind(self) -> str:
        return str(json.loads(self.definition)["model_type"])

    @property
    def takes_masks(self) -> bool:
        """Whether ordinary attention is all that mixes its tokens, so that it can use ours."""
        return _survey(self.definition).takes_masks

    @property
    def logit_scale(self) -> float:
        return _survey(self.definition).logit_scale

    @property
    def layer_types(self) -> list[str]:
        return list(getattr(_their_config(self.definition), "layer_types", None) or ())

    @property
    def computation(self) -> list[tuple[str, object]]:
        sliding_window = getattr(_their_config(self.definition), "sliding_window", None)
        window = min(self.n_positions, sliding_window or self.n_positions)  # as stored runs know it
        return [(name, window if name == "n_positions" else value) for name, value in super().computation]

    def with_sliding_window(self, tokens: int) -> "AdaptedConfig":
        """Return the config with a sliding window of that length, if it has one at all."""
        if not getattr(_their_config(self.definition), "sliding_window", None):
            return self
        return replace(self, definition=json.dumps(json.loads(self.definition) | {"sliding_window": tokens}))

    def to_json(self, tokenizer: Tokenizer) -> dict[str, object]:
        own = {"vocab_size": self.vocab_size, "dtype": "float32", "gpt2nb": self.own_json()}
        return json.loads(self.definition) | own


def _refusal(path: Path, kind: object, reason: str) -> Error:
    return Error(f"{path} describes a {kind!r} model {reason}. Choose another, or train this one with gpt2nb.train.")


def _refuse_by_config(stored: dict[str, Any], path: Path) -> None:
    """Raise an error if the config alone shows that the model cannot be used."""
    kind = stored.get("model_type", "unnamed")
    require_transformers(kind)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    # A family that transformers has taken in often still names the code that it first came with.
    if not isinstance(kind, str) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or stored.get("is_encoder_decoder"):
        if "AutoModelForCausalLM" in (stored.get("auto_map") or {}):
            raise _refusal(path, kind, "with code of its own, which gpt2nb never runs")
        raise _refusal(path, kind, "that this version of transformers does not know as a causal language model")
    found = [f"{what} ({key})" for key, what in _REFUSED.items() if stored.get(key) is not None]
    if found:
        raise _refusal(path, kind, f"with {' and '.join(found)}")


def require_transformers(kind: str) -> None:
    """Check that transformers 5 is installed, and register our attention function with it."""
    try:
        from transformers import AttentionInterface, TokenizersBackend  # noqa: F401 - which came with version 5
    except ImportError as error:
        raise Error(f"A {kind!r} model needs transformers 5. Install it with: pip install 'gpt2nb[hf]'") from error
    AttentionInterface.register(_ATTENTION, attend)


def _their_config(definition: str) -> Any:
    from transformers import AutoConfig

    stored = json.loads(definition)
    stored.pop("auto_map", None)  # so that no code from the Hub is ever asked for
    return AutoConfig.for_model(**stored)


def _window(theirs: Any) -> int:
    """Return the most tokens that the model reads, with the rotations that it has for short texts."""
    rope = getattr(theirs, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(theirs, "max_position_embeddings", None) or _UNSTATED_WINDOW


def _on_meta(theirs: Any, attention: str | None) -> Any:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(theirs, attn_implementation=attention, dtype=torch.float32)


def build_theirs(config: AdaptedConfig, our_attention: bool) -> Any:
    """Build transformers' model with its weights on the meta device, and real values for what no file holds."""
    require_transformers(config.kind)
    theirs = _their_config(config.definition)
    theirs.vocab_size = config.vocab_size
    theirs.num_hidden_layers = config.n_layer
    if (getattr(theirs, "pad_token_id", None) or 0) >= config.vocab_size:
        theirs.pad_token_id = None
    model = _on_meta(theirs, _ATTENTION if our_attention else None)
    with torch.device("cpu"):
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.init_weights()  # which fills those buffers in, such as RoPE's frequencies
    for module in model.modules():
        # Within our window they never change, and asking whether they should would wait for the device.
        if getattr(module, "rope_type", None) in _CHANGING_ROTATIONS:
            module.rope_type = "default"
    return model


def layers_of(model: nn.Module, count: int) -> str:
    """Return the name of a model's list of layers, or "" if it has none of that length."""
    lists = (name for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each) == count)
    return next(lists, "")


@dataclass(frozen=True)
class _Survey:
    """What the parts of a family's model show."""

    takes_masks: bool
    logit_scale: float
    lacking: str
    """What it has that the adapter cannot compute, if anything."""


@cache
def _survey(definition: str) -> _Survey:
    theirs = _their_config(definition)
    model = _on_meta(theirs, None)
    layer_types = set(getattr(theirs, "layer_types", None) or ())
    convolves = any(isinstance(each, nn.Conv1d) for each in model.modules())
    takes_masks = model.is_backend_compatible() and layer_types <= _ORDINARY_LAYERS and not convolves
    scale = (getattr(theirs, "logit_scale", None) or 1) / (getattr(theirs, "logits_scaling", None) or 1)
    return _Survey(takes_masks, scale, _lacking(model))


def _lacking(model: Any) -> str:
    for key, what in _REFUSED.items():  # which may be a default of the family, and so not in the file
        if getattr(model.config, key, None) is not None:
            return f"{what} ({key})"
    if not layers_of(model, model.config.num_hidden_layers):
        return "no single list of layers"
    if any("experts" in name for name, _ in model.named_modules()):
        return "a mixture of experts"
    other_types = set(getattr(model.config, "layer_types", None) or ()) - _ORDINARY_LAYERS - {"conv"}
    if other_types or getattr(model, "_is_stateful", False):
        return f"{min(other_types, default='recurrent')} layers"
    known = {*model.base_model.parameters(), model.get_output_embeddings().weight}
    others = [name for name, each in model.named_parameters() if each not in known]
    return f"an output layer that is more than one matrix ({others[0]})" if others else ""

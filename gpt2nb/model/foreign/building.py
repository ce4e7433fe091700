"""Building transformers' config and model from a definition, which is the text of a `config.json`."""

import json
from typing import Any

import torch
from torch import nn

from ...errors import Error
from .attention import attend
from .experts import mix

OURS = "gpt2nb"
"""The name by which transformers knows our attention and our mixing of experts. It makes no mask for that attention."""
OURS_WITH_THEIR_MASKS = "gpt2nb_masked"


def require_transformers(kind: str) -> None:
    """Check that transformers 5 is installed, and register our functions with it."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.moe import ExpertsInterface  # which came with version 5
    except ImportError as error:
        raise Error(f"A {kind!r} model needs transformers 5. Install it with: pip install 'gpt2nb[hf]'") from error
    AttentionInterface.register(OURS, attend)
    AttentionInterface.register(OURS_WITH_THEIR_MASKS, attend)
    AttentionMaskInterface.register(OURS_WITH_THEIR_MASKS, AttentionMaskInterface()["sdpa"])
    ExpertsInterface.register(OURS, mix)


def is_causal(kind: object) -> bool:
    """Return True if transformers has a causal language model of that `model_type`."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return isinstance(kind, str) and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def their_config(definition: str) -> Any:
    from transformers import AutoConfig

    def decoded(value: dict[str, Any]) -> object:
        """Undo transformers' way of writing infinity, which JSON lacks."""
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    stored = json.loads(definition, object_hook=decoded)
    stored.pop("auto_map", None)  # so that no code from the Hub is ever asked for
    return AutoConfig.for_model(**stored)


def on_meta(config: Any, attention: str | None = None, auto_class: str = "AutoModelForCausalLM") -> Any:
    """Build transformers' model with its weights on the meta device."""
    import transformers

    options = {"attn_implementation": attention, "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        return getattr(transformers, auto_class).from_config(config, **options)


def fill_buffers(model: Any) -> None:
    """Give a meta model real values for what no file holds, such as RoPE's frequencies."""
    with torch.device("cpu"):
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.init_weights()


def layers_of(model: nn.Module, count: int) -> str:
    """Return the name of a model's list of layers, or "" if it has none of that length."""
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    of_blocks = (name for name, each in lists.items() if len(each) == count and next(each[0].children(), None))
    return next(of_blocks, "")

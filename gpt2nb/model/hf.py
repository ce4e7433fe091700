"""The adapter for language models other than GPT-2. Only this file imports transformers, and only when it must.

Their embeddings, layers and norms are transformers' own. We call them in turn, and supply the attention function, so
the step and generation work on them as on GPT-2.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import Error
from ..files import damaged
from ..tokenizer import Tokenizer
from .base import CausalModel, LayerCache, Output, attention_weights, causal_attention, next_token_loss, padding_mask
from .config import LARGEST, Config, own_fields


class _Names(NamedTuple):
    """What a family calls the parts of its model."""

    body: str
    embedding: str
    norm: str
    stored_head: str


_AS_LLAMA = _Names("model", "embed_tokens", "norm", "lm_head.weight")
FAMILIES = {
    "llama": _AS_LLAMA,
    "mistral": _AS_LLAMA,
    "qwen2": _AS_LLAMA,
    "qwen3": _AS_LLAMA,
    "gpt_neox": _Names("gpt_neox", "embed_in", "final_layer_norm", "embed_out.weight"),
}
"""The families that load, by `model_type`. Each is tested against transformers: a stage left out gives no error."""

_REFUSED = {
    "final_logit_softcapping": "capped logits",
    "attn_logit_softcapping": "capped attention scores",
    "logit_scale": "scaled logits",
    "logits_scaling": "scaled logits",
    "quantization_config": "quantised weights",
}
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change with the length of the text
_ATTENTION = "gpt2nb"
_NOT_OF_THE_MODEL = ("gpt2nb", "_name_or_path", "transformers_version", "torch_dtype", "dtype")


@dataclass(frozen=True)
class AdaptedConfig(Config):
    """The config of such a model. gpt2nb reads `Config`'s sizes, and transformers reads `definition`."""

    definition: str = "{}"
    """The text of its own `config.json`."""

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> "AdaptedConfig":
        _refuse_what_would_be_wrong(stored, path)
        definition = json.dumps({key: stored[key] for key in sorted(stored) if key not in _NOT_OF_THE_MODEL})
        _require_transformers(stored["model_type"])
        try:
            theirs = _their_config(definition)
            sliding_window = getattr(theirs, "sliding_window", None) or LARGEST["n_positions"]
            config = cls(
                n_layer=theirs.num_hidden_layers,
                n_embd=theirs.hidden_size,
                n_head=theirs.num_attention_heads,
                n_positions=min(theirs.max_position_embeddings, sliding_window),  # within which attention is plain
                vocab_size=theirs.vocab_size,
                n_inner=theirs.intermediate_size,
                definition=definition,
                **own_fields(stored, path),
            )
            _outline(config.checked(path))
        except Error:
            raise
        except Exception as error:  # transformers' checks have classes of their own
            raise damaged(path, f"transformers says {error}") from error
        rotation = theirs.rope_parameters["rope_type"]
        if rotation not in _FIXED_ROTATIONS:
            raise Error(f"{path} asks for {rotation!r} RoPE, which gpt2nb does not apply. Choose another model.")
        return config

    @property
    def kind(self) -> str:
        return str(json.loads(self.definition)["model_type"])

    @property
    def projections(self) -> list[tuple[int, int]]:
        linear = (each for each in _outline(self).blocks[0].modules() if isinstance(each, nn.Linear))
        return [(each.in_features, each.out_features) for each in linear]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        outline = _outline(self)
        more = [*outline.blocks[0].parameters()] * (self.n_layer - 1)
        return [tuple(each.shape) for each in (*outline.parameters(), *more)]

    @property
    def embedding_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(each.weight.shape) for each in _outline(self).embeddings]

    def to_json(self, tokenizer: Tokenizer) -> dict[str, object]:
        own = {"vocab_size": self.vocab_size, "dtype": "float32", "gpt2nb": self.own_json()}
        return json.loads(self.definition) | own


def _refuse_what_would_be_wrong(stored: dict[str, Any], path: Path) -> None:
    """Raise an error if the model has code of its own, or a stage that the adapter would leave out."""
    kind = stored.get("model_type", "unnamed")
    if "AutoModelForCausalLM" in (stored.get("auto_map") or {}):
        raise Error(f"{path} describes a {kind!r} model with code of its own, which gpt2nb never runs. Choose another.")
    found = [f"{what} ({key})" for key, what in _REFUSED.items() if stored.get(key) not in (None, 1)]
    if found or not isinstance(kind, str) or kind not in FAMILIES:
        having = f" with {' and '.join(found)}" if found else ""
        raise Error(
            f"{path} describes a {kind!r} model{having}. gpt2nb loads plain models of the types gpt2, "
            f"{', '.join(FAMILIES)}. For any other module, use gpt2nb.train."
        )


def _require_transformers(kind: str) -> None:
    """Check that transformers 5 is installed, and register our attention function with it."""
    try:
        from transformers import AttentionInterface, TokenizersBackend  # noqa: F401 - which came with version 5
    except ImportError as error:
        raise Error(f"A {kind!r} model needs transformers 5. Install it with: pip install 'gpt2nb[hf]'") from error
    AttentionInterface.register(_ATTENTION, _attend)


def _their_config(definition: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**json.loads(definition))


@cache
def _outline(config: AdaptedConfig) -> "Adapted":
    """Build the model with one block on the meta device, where weights have shapes and take no memory."""
    with torch.device("meta"):
        return Adapted(replace(config, n_layer=1))


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    dropout: float,
    layer_cache: LayerCache | None,
    see_weights: Callable[[Tensor], object] | None,
    **_: object,
) -> tuple[Tensor, None]:
    """Compute attention for transformers' layers. `q`, `k` and `v` are (B, heads, T, C / heads)."""
    q = q.to(v.dtype)  # RoPE has undone autocast
    k = k.to(v.dtype)
    if layer_cache is not None:
        k, v = layer_cache.extend(k, v)
    shared = q.shape[1] // k.shape[1]  # query heads for each key head
    if shared > 1:
        k = k.repeat_interleave(shared, dim=1)
        v = v.repeat_interleave(shared, dim=1)
    if see_weights:
        see_weights(attention_weights(q, k, scaling))
    return causal_attention(q, k, v, mask, dropout, scaling).transpose(1, 2), None


class _Block(nn.Module):
    """Wraps one of transformers' layers so that it takes positional arguments, as recomputation needs."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __call__(  # and not `forward`, since hooks are for the layer
        self, x: Tensor, mask: Tensor | None, cache: LayerCache | None, cos: Tensor, sin: Tensor, see: object = None
    ) -> Tensor:
        return self.layer(x, attention_mask=mask, position_embeddings=(cos, sin), layer_cache=cache, see_weights=see)


class Adapted(CausalModel):
    """A model of transformers' layers, with its parameter names. A tied output layer has no weight of its own."""

    config: AdaptedConfig

    def __init__(self, config: AdaptedConfig) -> None:
        super().__init__()
        _require_transformers(config.kind)
        from transformers import AutoModel

        self.config = config
        self._names = FAMILIES[config.kind]
        theirs = _their_config(config.definition)
        theirs.vocab_size = config.vocab_size
        theirs.num_hidden_layers = config.n_layer
        body = AutoModel.from_config(theirs, attn_implementation=_ATTENTION, dtype=torch.float32)
        with torch.device("cpu"):  # no file holds RoPE's frequencies, so even a meta model needs real ones
            body.rotary_emb = type(body.rotary_emb)(theirs)
        self.add_module(self._names.body, body)
        self.lm_head = None if theirs.tie_word_embeddings else nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.set_dropout(0.0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _require_transformers(self.config.kind)  # a new process does not know our attention yet

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, attention_mask: Tensor | None = None) -> Output:
        """Compute full logits, from transformers' arguments."""
        places = self.places_of(input_ids)
        mask = None if attention_mask is None else padding_mask(attention_mask.bool(), places)
        logits = self.logits(self.hidden_states(input_ids, mask=mask))
        return Output(None if labels is None else next_token_loss(logits, labels), logits)

    @property
    def _body(self) -> Any:
        return self.get_submodule(self._names.body)

    @property
    def _final_norm(self) -> Callable[[Tensor], Tensor]:
        return getattr(self._body, self._names.norm)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [_Block(layer) for layer in self._body.layers]

    @property
    def embeddings(self) -> Sequence[nn.Embedding | nn.Linear]:
        embedding = self._body.get_submodule(self._names.embedding)
        return [embedding] if self.lm_head is None else [embedding, self.lm_head]

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        caches: Sequence[LayerCache] | None = None,
        blocks: Sequence[Callable[..., Tensor]] | None = None,
        lookup: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        body = self._body
        embedding = body.get_submodule(self._names.embedding)
        x = embedding(ids) if lookup is None else lookup(embedding.weight, ids)
        if embedding.padding_idx is not None and x.requires_grad:  # as an input, the pad token gets no gradient
            x = torch.where((ids == embedding.padding_idx)[..., None], x.detach(), x)
        if hasattr(body, "emb_dropout"):
            x = body.emb_dropout(x)
        cos, sin = body.rotary_emb(x, self.places_of(ids)[None] if positions is None else positions)
        chosen: Sequence[Callable[..., Tensor]] = blocks or self.blocks
        for layer, block in enumerate(chosen):
            x = block(x, mask, caches[layer] if caches else None, cos, sin)
        return self._final_norm(x)

    def watch_layers(self, ids: Tensor, watch: Callable[[Tensor, Tensor], object]) -> None:
        def watched(block: nn.Module, *inputs: object) -> Tensor:
            seen: list[Tensor] = []
            after = block(*inputs, seen.append)
            watch(seen[0], self._final_norm(after))
            return after

        self.hidden_states(ids, blocks=[partial(watched, block) for block in self.blocks])

    def set_dropout(self, probability: float) -> None:
        super().set_dropout(probability)
        for module in self.modules():
            if hasattr(module, "attention_dropout"):
                module.attention_dropout = probability  # type: ignore[assignment]

    def stored_weights(self) -> dict[str, Tensor]:
        weights = super().stored_weights()
        if self.lm_head is not None:
            weights[self._names.stored_head] = weights.pop("lm_head.weight")
        return weights

"""The adapter for language models other than GPT-2. It knows no family by name.

The body of the model is transformers' own, and gives the hidden states. We look up the embeddings before it, and
multiply by the output layer after it. Where every layer has ordinary attention, we also lend it ours. parity.py tests
that all this computes what the model's own code does.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Error
from .attention import Context
from .base import CausalModel, LayerCache, Output, next_token_loss, padding_mask
from .hf_config import AdaptedConfig, build_theirs, layers_of, require_transformers

_STORED_HEADS = {"gpt_neox": "embed_out.weight"}  # the name that other programs expect in a file


class _Names(NamedTuple):
    """What a family calls the parts of its model."""

    body: str
    embedding: str
    layers: str
    stored_head: str


def _names_in(model: nn.Module, config: AdaptedConfig) -> _Names:
    body, _, layers = layers_of(model, config.n_layer).rpartition(".")
    embedding = model.get_submodule(body).get_input_embeddings()  # type: ignore[operator]
    name = next(name for name, each in model.get_submodule(body).named_modules() if each is embedding)
    return _Names(body, name, layers, _STORED_HEADS.get(config.kind, "lm_head.weight"))


@dataclass
class _Call:
    """What the body passes to a layer besides the hidden states, and whatever else the layer gives back."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    others: tuple[object, ...] | None = None


class _Block(nn.Module):
    """Wraps one of transformers' layers so that it takes and gives one tensor, as recomputation needs."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __call__(self, x: Tensor, call: _Call) -> Tensor:  # and not `forward`, since hooks are for the layer
        result = self.layer(x, *call.args, **call.kwargs)
        if isinstance(result, Tensor):
            return result
        call.others = tuple(result[1:])
        return result[0]


class _StandIn:
    """Takes the place of a layer in one call of the body, and runs `block` there."""

    def __init__(self, layer: nn.Module, block: Callable[..., Tensor], context: Context | None) -> None:
        self._layer = layer
        self._block = block
        self._extra: dict[str, object] = {} if context is None else {"context": context}

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)

    def __call__(self, hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        call = _Call(args, kwargs | self._extra)
        after = self._block(hidden_states, call)
        return after if call.others is None else (after, *call.others)


def _with(module: nn.Module, **attributes: object) -> Any:
    """Return a module that shares all with `module` but for these attributes. Other threads see no change."""
    twin = copy.copy(module)
    vars(twin).update(attributes)
    return twin


class Adapted(CausalModel):
    """A model of transformers' layers, with its parameter names. A tied output layer has no weight of its own.

    A new one's weights are on the meta device: load some into it.
    """

    config: AdaptedConfig

    def __init__(self, config: AdaptedConfig) -> None:
        super().__init__()
        self.config = config
        theirs = build_theirs(config, our_attention=config.takes_masks)
        self._names = _names_in(theirs, config)
        self.add_module(theirs.base_model_prefix, theirs.base_model)
        head = theirs.get_output_embeddings()
        self.lm_head = None if head.weight is theirs.get_input_embeddings().weight else head
        self.set_dropout(0.0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        require_transformers(self.config.kind)  # a new process does not know our attention yet
        self._names = _names_in(self, self.config)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, attention_mask: Tensor | None = None) -> Output:
        """Compute full logits, from transformers' arguments."""
        places = self.places_of(input_ids)
        if attention_mask is None:
            hidden = self.hidden_states(input_ids)
        elif self.takes_masks:
            hidden = self.hidden_states(input_ids, mask=padding_mask(attention_mask.bool(), places))
        else:
            hidden = self._scaled(self._body(inputs_embeds=self._embed(input_ids), attention_mask=attention_mask))
        logits = self.logits(hidden)
        return Output(None if labels is None else next_token_loss(logits, labels), logits)

    @property
    def takes_masks(self) -> bool:
        return self.config.takes_masks

    @property
    def _body(self) -> Any:
        return self.get_submodule(self._names.body)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [_Block(layer) for layer in self._body.get_submodule(self._names.layers)]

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
        see_weights: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        assert self.takes_masks or mask is None
        layers = self._body.get_submodule(self._names.layers)
        stand_ins = []
        chosen: Sequence[Callable[..., Tensor]] = blocks or self.blocks
        for index, block in enumerate(chosen):
            context = Context(mask, caches[index] if caches else None, see_weights) if self.takes_masks else None
            stand_ins.append(_StandIn(layers[index], block, context))
        inputs = {"inputs_embeds": self._embed(ids, lookup)}
        if self.takes_masks:
            inputs["position_ids"] = self.places_of(ids)[None] if positions is None else positions
        else:  # without a mask, transformers searches the positions for the starts of packed texts
            inputs["attention_mask"] = torch.ones_like(ids)
        body = _with(self._body, **{self._names.layers: stand_ins})
        return self._scaled(body.forward(**inputs, use_cache=False))

    def continued(self, ids: Tensor, state: dict[str, object]) -> Tensor:
        output = self._body(inputs_embeds=self._embed(ids), use_cache=True, **state)
        # The cache comes back under the name by which it is passed, which differs between families and versions.
        state.update({name: value for name, value in output.items() if name != "last_hidden_state"})
        return self._scaled(output)

    def _embed(self, ids: Tensor, lookup: Callable[[Tensor, Tensor], Tensor] | None = None) -> Tensor:
        """Look up the embeddings of `ids`, widened, and with whatever the model's own layer does to them."""
        embedding = self.embeddings[0]
        assert isinstance(embedding, nn.Embedding)
        if lookup is None and embedding.weight.dtype == self.dtype:
            return embedding(ids)
        rows = F.embedding(ids, embedding.weight) if lookup is None else lookup(embedding.weight, ids)
        rows = rows.to(self.dtype)
        if embedding.padding_idx is not None and rows.requires_grad:  # as an input, the pad token gets no gradient
            rows = torch.where((ids == embedding.padding_idx)[..., None], rows.detach(), rows)
        if type(embedding) is nn.Embedding:
            return rows
        only_these = _with(embedding, weight=rows.flatten(0, -2), padding_idx=None)
        return only_these.forward(torch.arange(ids.numel(), device=ids.device).view_as(ids))

    def _scaled(self, output: Any) -> Tensor:
        """Take the hidden states from the body's output. Scaling them is the same as scaling the logits."""
        scale = self.config.logit_scale
        return output.last_hidden_state if scale == 1 else output.last_hidden_state * scale

    def watch_layers(self, ids: Tensor, watch: Callable[[Tensor, Tensor], object]) -> None:
        if not self.takes_masks:
            raise Error(f"The layers of a {self.config.kind!r} model do not show their attention. Try `surprise`.")
        seen: list[Tensor] = []

        def watched(block: nn.Module, x: Tensor, call: _Call) -> Tensor:
            after = block(x, call)
            as_if_last = self.hidden_states(ids, blocks=[lambda *_: after] * self.config.n_layer)
            watch(seen.pop(), as_if_last)
            return after

        self.hidden_states(ids, blocks=[partial(watched, block) for block in self.blocks], see_weights=seen.append)

    def set_dropout(self, probability: float) -> None:
        super().set_dropout(probability)
        for module in self.modules():
            for name, value in vars(module).items():
                if name.endswith(("dropout", "pdrop")) and type(value) in (int, float):
                    vars(module)[name] = probability

    def stored_weights(self) -> dict[str, Tensor]:
        weights = super().stored_weights()
        if self.lm_head is not None:
            weights[self._names.stored_head] = weights.pop("lm_head.weight")
        return weights

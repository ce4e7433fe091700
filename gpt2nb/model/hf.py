"""The adapter for language models other than GPT-2. It knows no family by name.

The body of the model is transformers' own, and gives the hidden states. We look up its embeddings, and multiply by the
output layer after it. Where it takes them, we also lend it our attention and our mixing of experts. parity.py tests
that all this computes what the model's own code does.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import Error
from ..tensorfile import Deferred
from .base import CausalModel, LayerCache, Output, next_token_loss, padding_mask
from .foreign.attention import Context
from .foreign.blocks import Call, StandIn, WrappedLayer
from .foreign.building import layers_of, require_transformers
from .foreign.experts import restacked, routers_in
from .foreign.norms import fuse_norms
from .foreign.renaming import in_a_file
from .foreign.survey import handed_to_kernels, with_parts
from .hf_config import AdaptedConfig, build_for_us
from .output import Head
from .quantize import compute_dtype

Lookup = Callable[[Tensor, Tensor], Tensor]

_TOKENS_READ = "tokens read"
_THINNEST = 8  # inputs or outputs of a matrix. A thinner layer is a gate or a coefficient


class _Names(NamedTuple):
    """What a family calls the parts of its model."""

    body: str
    embedding: str
    layers: str
    head: str


def _names_in(model: nn.Module, config: AdaptedConfig) -> _Names:
    body, _, layers = layers_of(model, config.n_layer).rpartition(".")
    embedding = model.get_submodule(body).get_input_embeddings()  # type: ignore[operator]
    name = next(name for name, each in model.get_submodule(body).named_modules() if each is embedding)
    theirs = config.survey.model
    head = next(name for name, each in theirs.named_modules() if each is theirs.get_output_embeddings())
    return _Names(body, name, layers, head)


class Adapted(CausalModel):
    """A model of transformers' layers, with its parameter names. A tied output layer has no weight of its own.

    A new one's weights are on the meta device: load some into it.
    """

    config: AdaptedConfig

    def __init__(self, config: AdaptedConfig) -> None:
        super().__init__()
        self.config = config
        theirs = build_for_us(config)
        self._names = _names_in(theirs, config)
        prefix = self._names.body.partition(".")[0]
        self.add_module(prefix, theirs.get_submodule(prefix))
        head = theirs.get_output_embeddings()
        if head.weight is theirs.get_input_embeddings().weight:
            head = None if head.bias is None else nn.ParameterDict({"bias": head.bias})
        self.lm_head = head
        self.guarded = set(config.survey.scanning_blocks)
        """The blocks that are guarded from overflow in fp16: those that scan, and any that has been seen to need it."""
        self.set_dropout(0.0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        require_transformers(self.config.kind)  # a new process does not know our attention yet
        self._names = _names_in(self, self.config)
        vars(self).setdefault("guarded", set(self.config.survey.scanning_blocks))

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, attention_mask: Tensor | None = None) -> Output:
        """Compute full logits, from transformers' arguments."""
        places = self.places_of(input_ids)
        if attention_mask is None:
            hidden = self.hidden_states(input_ids)
        elif self.takes_masks:
            hidden = self.hidden_states(input_ids, mask=padding_mask(attention_mask.bool(), places))
        else:
            hidden = self._scaled(self._through(self.blocks, input_ids, attention_mask=attention_mask, use_cache=False))
        logits = self.logits(hidden)
        return Output(None if labels is None else next_token_loss(logits, labels), logits)

    @property
    def takes_masks(self) -> bool:
        return self.config.survey.takes_masks

    @property
    def _body(self) -> Any:
        return self.get_submodule(self._names.body)

    @property
    def their_head(self) -> str:
        """What the family calls its output layer, which is `lm_head` here."""
        return self._names.head

    @property
    def layers(self) -> nn.ModuleList:
        """transformers' own layers, which `blocks` wraps."""
        return self._body.get_submodule(self._names.layers)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [WrappedLayer(layer, number, self.guarded) for number, layer in enumerate(self.layers)]

    @property
    def fusable_blocks(self) -> Sequence[Callable[..., Tensor]]:
        return self.blocks

    @property
    def exact_layers(self) -> set[nn.Module]:
        linear = (each for each in self.layers.modules() if isinstance(each, nn.Linear))
        thin: set[nn.Module] = {each for each in linear if min(each.weight.shape) < _THINNEST}
        routers = routers_in(self.layers) if self.config.has_experts else set()
        return thin | routers | (handed_to_kernels(self.layers) if self.config.scans else set())

    @property
    def embeddings(self) -> Sequence[nn.Embedding | nn.Linear]:
        embedding = self._body.get_submodule(self._names.embedding)
        return [embedding, self.lm_head] if isinstance(self.lm_head, nn.Linear) else [embedding]

    @property
    def _further_tables(self) -> dict[str, nn.Embedding]:
        """Any other embeddings of tokens, such as one for each layer, by their names in the body."""
        first = self.embeddings[0]
        children: dict[str, Any] = dict(self._body.named_children())
        alike: dict[str, Any] = {name: each for name, each in children.items() if type(each) is type(first)}
        return {name: each for name, each in alike.items() if each is not first and len(each.weight) != self.window}

    @property
    def tables(self) -> Sequence[nn.Embedding]:
        untied: Sequence[Any] = self.embeddings[:-1]
        return [*untied, *self._further_tables.values()]

    @property
    def head(self) -> Head:
        bias = getattr(self.lm_head, "bias", None)
        return Head(self.output_weight, bias, self.config.survey.logit_cap, self.product_dtype)

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        caches: Sequence[LayerCache] | None = None,
        blocks: Sequence[Callable[..., Tensor]] | None = None,
        lookup: Lookup | None = None,
        see_weights: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        assert self.takes_masks or mask is None
        inputs: dict[str, Any] = {"use_cache": False}
        contexts = None
        if self.takes_masks:
            inputs["position_ids"] = self.places_of(ids)[None] if positions is None else positions
            contexts = [Context(mask, caches[n] if caches else None, see_weights) for n in range(len(self.layers))]
        else:  # without a mask, transformers searches the positions for the starts of packed texts
            inputs["attention_mask"] = torch.ones_like(ids)

        def through(blocks: Sequence[Callable[..., Tensor]]) -> Tensor:
            return self._scaled(self._through(blocks, ids, contexts, lookup, **inputs))

        hidden = through(blocks or self.blocks)
        if _has_overflowed(hidden):
            del hidden
            with torch.no_grad():
                through([partial(WrappedLayer.guarded_if_needed, block) for block in self.blocks])
            hidden = through(blocks or self.blocks)
        return hidden

    def continued(self, ids: Tensor, state: dict[str, object], keep: Tensor | None = None) -> Tensor:
        inputs: dict[str, Any] = dict(state)
        earlier = inputs.pop(_TOKENS_READ, 0)
        state[_TOKENS_READ] = earlier + ids.shape[1]
        positions = torch.arange(earlier, earlier + ids.shape[1], device=ids.device).expand_as(ids)
        if keep is not None:
            inputs["attention_mask"] = keep
            positions = (keep.cumsum(1) - 1).clamp(min=0)[:, earlier:]
        if "position_ids" in inspect.signature(self._body.forward).parameters:
            inputs["position_ids"] = positions
        # The model's own cache cannot take a token back, so no block may overflow and then try again.
        guarded = set(range(len(self.layers)))
        blocks = [WrappedLayer(layer, number, guarded) for number, layer in enumerate(self.layers)]
        output = self._through(blocks, ids, use_cache=True, **inputs)
        # The cache comes back under the name by which it is passed, which differs between families and versions.
        state.update({name: value for name, value in output.items() if name != "last_hidden_state"})
        return self._scaled(output)

    def _through(
        self,
        blocks: Sequence[Callable[..., Tensor]],
        ids: Tensor,
        contexts: Sequence[Context] | None = None,
        lookup: Lookup | None = None,
        **inputs: object,
    ) -> Any:
        """Call the body, with `blocks` in the place of its layers, and with our way of looking up embeddings."""
        layers = []
        for number, (layer, block) in enumerate(zip(self.layers, blocks)):
            extra: dict[str, Any] = {"context": contexts[number]} if contexts else {}
            layers.append(StandIn(layer, partial(Call.through, block, **extra)))
        parts: dict[str, object] = {self._names.layers: layers}
        parts[self._names.embedding] = StandIn(self.embeddings[0], partial(self._embed, self.embeddings[0], lookup))
        for name, table in self._further_tables.items():
            parts[name] = StandIn(table, partial(self._embed, table, None))
        return with_parts(self._body, parts).forward(input_ids=ids, **inputs)

    def _embed(self, table: Any, lookup: Lookup | None, ids: Tensor) -> Tensor:
        """Look up the embeddings of `ids`, widened, and with whatever the model's own layer does to them."""
        weight = table.weight
        if lookup is None and weight.dtype == self.dtype and weight.device == ids.device:
            return table(ids)
        rows = nn.functional.embedding(ids.to(weight.device), weight) if lookup is None else lookup(weight, ids)
        rows = rows.to(ids.device).to(self.dtype)
        if table.padding_idx is not None and rows.requires_grad:  # as an input, the pad token gets no gradient
            rows = torch.where((ids == table.padding_idx)[..., None], rows.detach(), rows)
        if type(table) is nn.Embedding:
            return rows
        only_these = with_parts(table, {"weight": rows.flatten(0, -2), "padding_idx": None})
        return only_these.forward(torch.arange(ids.numel(), device=ids.device).view_as(ids))

    def _scaled(self, output: Any) -> Tensor:
        """Take the hidden states from the body's output. Scaling them is the same as scaling the logits."""
        scale = self.config.survey.logit_scale
        return output.last_hidden_state if scale == 1 else output.last_hidden_state * scale

    def watch_layers(self, ids: Tensor, watch: Callable[[Tensor, Tensor], object]) -> None:
        if not self.takes_masks:
            raise Error(f"The layers of a {self.config.kind!r} model do not show their attention. Try `surprise`.")
        if self.product_dtype == torch.float16:  # so that any overflow is guarded before a layer is watched
            self.hidden_states(ids)
        seen: list[Tensor] = []

        def watched(block: nn.Module, x: Tensor, call: Call) -> Tensor:
            after = block(x, call)

            def skipped(_: Tensor, later: Call) -> Tensor:
                later.others = call.others
                return after

            as_if_last = self.hidden_states(ids, blocks=[skipped] * self.config.n_layer)
            watch(seen.pop(), as_if_last)
            return after

        self.hidden_states(ids, blocks=[partial(watched, block) for block in self.blocks], see_weights=seen.append)

    def fuse_norms(self) -> None:
        fuse_norms(self.layers)

    def set_dropout(self, probability: float) -> None:
        super().set_dropout(probability)
        for module in self.modules():
            for name, value in vars(module).items():
                if name.endswith(("dropout", "pdrop")) and type(value) in (int, float):
                    vars(module)[name] = probability

    def as_published(self, weights: dict[str, Tensor | Deferred]) -> dict[str, Tensor | Deferred]:
        stacked = restacked(self, weights)
        theirs = {name.replace("lm_head.", f"{self.their_head}.", 1): each for name, each in stacked.items()}
        keys = in_a_file(self.config.survey.model, theirs)
        return {keys[name]: each for name, each in theirs.items()}


def _has_overflowed(hidden: Tensor) -> bool:
    """Return True if a pass in fp16 gave numbers that are not finite. A CUDA graph cannot ask, so its user must."""
    if compute_dtype(hidden) != torch.float16:
        return False
    is_recorded = hidden.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not is_recorded and bool(~hidden.detach().sum().isfinite())

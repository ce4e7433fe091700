"""Proving, on a few tokens, that the adapter computes what a model's own code does. A stage left out gives no error.

Both sides use the loaded weights, cut to the first block of each kind and to the first tokens of the vocabulary. So
the proof takes a moment for a model of any size. A sliding window is shortened until those few tokens outrun it.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import Error
from .config import Config
from .foreign.blocks import keep_only
from .foreign.building import layers_of
from .foreign.experts import stacks_in
from .frozen import Frozen, adaptable
from .hf import Adapted
from .hf_config import AdaptedConfig, build_theirs

_TOKENS = 9
_PADDING = 3  # tokens
_SLIDING_WINDOW = 4
_VOCABULARY = 256
_TOLERANCE = 1e-3  # of the largest logit
_passes_over_padding: dict[tuple[str, str | None, bool], bool] = {}  # for each model that has been proved


class _GrowingCache:
    def __init__(self) -> None:
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._keys.append(keys)
        self._values.append(values)
        return torch.cat(self._keys, 2), torch.cat(self._values, 2)


class _Stack(NamedTuple):
    """Stands for a stack of experts' matrices, and widens only those that are asked for."""

    layers: nn.ModuleList
    transposed: bool

    def __getitem__(self, number: Any) -> Tensor:  # type: ignore[override]
        weight = Frozen.of(self.layers[int(number)]).plain_weight()
        return weight.t() if self.transposed else weight


def prove(module: Adapted) -> None:
    """Raise an error unless our logits equal the model's own, both in one pass and through the cache."""
    config = module.config
    case = config.definition, config.text_part, config.is_low_precision
    if case not in _passes_over_padding:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                passes = _compare(module)
        except Error:
            raise
        except Exception as error:  # a family may need inputs that no other does
            raise _mismatch(config, f"trying it raised {error!r:.200}") from error
        if passes is None:
            return
        _passes_over_padding[case] = passes
    module.passes_over_padding = _passes_over_padding[case]


def _mismatch(config: Config, problem: str) -> Error:
    return Error(
        f"gpt2nb cannot compute this {config.kind!r} model as its own code does: {problem}. "
        "Choose another model, or train this one with gpt2nb.train."
    )


def _compare(module: Adapted) -> bool | None:
    """Raise an error if the adapter differs from the model's own code, or return None if they cannot be compared.

    Otherwise return whether the model's own cache passes over padding.
    """
    config = _cut(module.config)
    ours = _sharing(module, Adapted(config))
    theirs = _sharing(module, build_theirs(config))
    _share_head(module, ours.embeddings[-1], ours.lm_head)
    _share_head(module, theirs.get_output_embeddings(), theirs.get_output_embeddings())
    uncalled = {name for name, each in adaptable(ours).items() if isinstance(each, Frozen)}
    for name in uncalled:
        ours.get_submodule(name).register_forward_hook(lambda *_, name=name: uncalled.discard(name))

    ids = torch.linspace(1, config.vocab_size - 1, _TOKENS).long()[None, : config.n_positions]
    wanted = theirs(ids, use_cache=False).logits
    if not wanted.isfinite().all():
        return None  # damaged weights, which whatever uses them will report

    def gap(hidden: Tensor) -> Tensor:
        return (ours.logits(hidden) - wanted).abs().max()

    allowed = _TOLERANCE * wanted.abs().max()
    for how, hidden in (("logits", ours.hidden_states(ids)), ("logits through the cache", _in_two_calls(ours, ids))):
        if not gap(hidden) <= allowed:
            raise _mismatch(config, f"its {how} differ by up to {gap(hidden):.2g}")
    if uncalled:
        raise _mismatch(config, f"it reads the weight of {min(uncalled)} directly, which it cannot in few bits")
    with suppress(Exception):  # such a model then generates only with rows of one length together
        return not ours.takes_masks and bool(gap(_after_padding(ours, ids)) <= allowed)
    return False


def blocks_to_prove(config: Config) -> set[int]:
    """Return the numbers of the blocks that the proof uses, which must be on the CPU."""
    return set(config.block_kinds) if isinstance(config, AdaptedConfig) else set()


def _cut(config: AdaptedConfig) -> AdaptedConfig:
    vocabulary = min(config.vocab_size, _VOCABULARY)
    kinds = blocks_to_prove(config)
    small = replace(config.wide(), vocab_size=vocabulary, n_layer=config.n_layer if len(kinds) > 1 else 1)
    return small.with_sliding_window(_SLIDING_WINDOW)


def _sharing(loaded: Adapted, meta: Any) -> Any:
    """Give a meta model the weights that the proof uses of the `loaded` model. Only embeddings are copied."""
    count = meta.config.n_layer if isinstance(meta, Adapted) else meta.config.num_hidden_layers
    keep_only(meta.get_submodule(layers_of(meta, count)), blocks_to_prove(loaded.config))
    layers = dict(loaded.named_modules())
    tables = {loaded.embeddings[0], *loaded.tables}
    for path, owner, name in list(stacks_in(meta)):
        if owner._parameters.pop(name, None) is not None:
            vars(owner)[name] = _Stack(layers[path], owner.is_transposed)
    for name, layer in list(meta.named_modules()):
        source = layers.get(name)
        if isinstance(source, Frozen):
            meta.set_submodule(name, Frozen(source.is_projection, **source._parameters))
        elif source in tables:
            layer.weight = nn.Parameter(source.weight[:_VOCABULARY].float())
            layer.padding_idx = None
        elif source is not None:
            layer._parameters.update({key: source._parameters[key] for key in layer._parameters})
            for stored in layer._buffers.keys() - source._non_persistent_buffers_set:
                layer._buffers[stored] = source._buffers[stored]
    return meta.eval()


def _share_head(loaded: Adapted, with_weight: Any, with_bias: Any) -> None:
    head = loaded.head
    with_weight.weight = nn.Parameter(head.weight[:_VOCABULARY].float())
    if head.bias is not None:
        with_bias.bias = nn.Parameter(head.bias[:_VOCABULARY])


def _in_two_calls(module: Adapted, ids: Tensor) -> Tensor:
    """Return the hidden states as generation finds them: all tokens but the last at once, and then that one."""
    parts = slice(-1), slice(-1, None)
    if not module.takes_masks:
        state: dict[str, object] = {}
        return torch.cat([module.continued(ids[:, part], state) for part in parts], 1)
    caches = [_GrowingCache() for _ in module.blocks]
    positions = module.places_of(ids)[None]
    return torch.cat([module.hidden_states(ids[:, part], positions[:, part], caches=caches) for part in parts], 1)


def _after_padding(module: Adapted, ids: Tensor) -> Tensor:
    """Return the same for a row that is padded on the left, through the model's own cache."""
    padded = nn.functional.pad(ids, (_PADDING, 0))
    keep = nn.functional.pad(torch.ones_like(ids), (_PADDING, 0))
    state: dict[str, object] = {}
    first = module.continued(padded[:, :-1], state, keep[:, :-1])
    return torch.cat([first[:, _PADDING:], module.continued(padded[:, -1:], state, keep)], 1)

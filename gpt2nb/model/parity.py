"""Proving, on a few tokens, that the adapter computes what a model's own code does. A stage left out gives no error.

Both sides use the loaded weights, cut to the first layer of each type and to the first tokens of the vocabulary. So
the proof takes a moment for a model of any size. A sliding window is shortened until those few tokens outrun it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error
from .config import Config
from .frozen import Frozen
from .hf import Adapted
from .hf_config import AdaptedConfig, build_theirs

_TOKENS = 9
_SLIDING_WINDOW = 4
_VOCABULARY = 256
_TOLERANCE = 1e-3  # of the largest logit
_proven: set[tuple[str, bool]] = set()


class _GrowingCache:
    def __init__(self) -> None:
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._keys.append(keys)
        self._values.append(values)
        return torch.cat(self._keys, 2), torch.cat(self._values, 2)


def prove(module: Adapted) -> None:
    """Raise an error unless our logits equal the model's own, both in one pass and through the cache."""
    config = module.config
    case = config.definition, config.is_low_precision
    if case in _proven:
        return
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            was_compared = _compare(module)
    except Error:
        raise
    except Exception as error:  # a family may need inputs that no other does
        raise _mismatch(config, f"trying it raised {error!r:.200}") from None
    if was_compared:
        _proven.add(case)


def _mismatch(config: Config, problem: str) -> Error:
    return Error(
        f"gpt2nb cannot compute this {config.kind!r} model as its own code does: {problem}. "
        "Choose another model, or train this one with gpt2nb.train."
    )


def _compare(module: Adapted) -> bool:
    """Raise an error if the adapter differs from the model's own code. Return whether a comparison was possible."""
    config = _cut(module.config)
    ours = _sharing(module, Adapted(config))
    theirs = _sharing(module, build_theirs(config, our_attention=False))
    for kept in (ours.embeddings, (theirs.get_input_embeddings(), theirs.get_output_embeddings())):
        for layer, whole in zip(kept, (module.embeddings[0], module.embeddings[-1])):
            layer.weight = nn.Parameter(whole.weight[: config.vocab_size].float())
    uncalled = {name for name, each in ours.named_modules() if isinstance(each, Frozen)}
    for name in uncalled:
        ours.get_submodule(name).register_forward_hook(lambda *_, name=name: uncalled.discard(name))

    ids = torch.linspace(1, config.vocab_size - 1, _TOKENS).long()[None, : config.n_positions]
    wanted = theirs(ids, use_cache=False).logits
    if not wanted.isfinite().all():
        return False  # damaged weights, which whatever uses them will report
    for how, hidden in (("logits", ours.hidden_states(ids)), ("logits through the cache", _in_two_calls(ours, ids))):
        gap = (ours.logits(hidden) - wanted).abs().max()
        if not gap <= _TOLERANCE * wanted.abs().max():
            raise _mismatch(config, f"its {how} differ by up to {gap:.2g}")
    if uncalled:
        raise _mismatch(config, f"it reads the weight of {min(uncalled)} directly, which it cannot in few bits")
    return True


def blocks_to_prove(config: Config) -> int:
    """Count the blocks that the proof uses, which must be on the CPU."""
    if not isinstance(config, AdaptedConfig):
        return 0
    types = config.layer_types
    return 1 + max(map(types.index, types), default=0)


def _cut(config: AdaptedConfig) -> AdaptedConfig:
    vocabulary = min(config.vocab_size, _VOCABULARY)
    small = replace(config.wide(), n_layer=blocks_to_prove(config), vocab_size=vocabulary)
    return small.with_sliding_window(_SLIDING_WINDOW)


def _sharing(loaded: Adapted, meta: Any) -> Any:
    """Give a meta model the weights of the `loaded` model, without a copy."""
    layers = dict(loaded.named_modules())
    for name, layer in list(meta.named_modules()):
        source = layers.get(name)
        if isinstance(source, Frozen):
            meta.set_submodule(name, Frozen(source.is_projection, **source._parameters))
        elif source is not None:
            layer._parameters.update(source._parameters)
            for stored in source._buffers.keys() - source._non_persistent_buffers_set:
                layer._buffers[stored] = source._buffers[stored]
    return meta.eval()


def _in_two_calls(module: Adapted, ids: Tensor) -> Tensor:
    """Return the hidden states as generation finds them: all tokens but the last at once, and then that one."""
    parts = slice(-1), slice(-1, None)
    if not module.takes_masks:
        state: dict[str, object] = {}
        return torch.cat([module.continued(ids[:, part], state) for part in parts], 1)
    caches = [_GrowingCache() for _ in module.blocks]
    positions = module.places_of(ids)[None]
    return torch.cat([module.hidden_states(ids[:, part], positions[:, part], caches=caches) for part in parts], 1)

"""Finding the model that a run began from, to compare the result with."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from torch import nn

from ...errors import Error
from ...files import Name
from ...model.base import CausalModel
from ...model.folder import read_config
from ...model.grow import grow_into
from ...model.hub import canonical
from ...model.lora import shift_by_lora
from ...model.weight_files import stored_weights
from ...runs import fingerprints, weights
from ...runs.description import Description
from ..language_model import LanguageModel

Load = Callable[..., LanguageModel]
"""`gpt2nb.load`. It opens runs too, so it is passed in and not imported."""


def fingerprint_of(model: LanguageModel) -> str:
    """Return the fingerprint by which a run knows a starting model that was in memory."""
    return f"{fingerprints.of_weights(model.module.state_dict()):08x}-{model.tokenizer.fingerprint[:8]}"


def without_adapter(result: LanguageModel) -> CausalModel | None:
    """Return the model that a LoRA run began from, which shares the weights of its `result`. For any other, None."""
    adapter = result.adapter
    if adapter is None:
        return None
    base = _sharing_weights(result.module)
    start = weights.read_start(adapter.base)  # the adapter as an earlier stage left it
    shift_by_lora(base, adapter.trained, -1)
    shift_by_lora(base, start, 1)
    if adapter.new_tokens:  # rows of the embeddings were trained too
        stored = stored_weights(adapter.base, base)
        for layer, name in zip(base.embeddings, _embedding_names(base)):
            untrained = stored[name].kept() if base.config.is_low_precision else stored[name].read()
            rows = start.get(name.replace(".weight", ".lora_tokens.rows"))
            if rows is not None:
                untrained = untrained.slice_scatter(rows.to(untrained.dtype), 0, *adapter.new_tokens)
            layer.weight = nn.Parameter(untrained, requires_grad=False)
    return base


def began_on_the_hub(description: Description) -> bool:
    """Return True if the run was given the name of a model on the Hub, and not a folder or a loaded model."""
    hub = description.identity.base
    return bool(hub) and description.identity.sources["model"].fingerprint == canonical(hub["name"])


def starting_model(description: Description, start: LanguageModel | str, load: Load) -> LanguageModel:
    """Return the model that a run began from. `start` is that model or its folder, as far as the run knows."""
    wanted = description.identity.sources["model"]
    hub = description.identity.base
    if began_on_the_hub(description):
        return load(hub["name"], hub["revision"], hub["subfolder"])

    def candidates() -> Iterator[LanguageModel]:
        if isinstance(start, LanguageModel):
            yield start
        elif start and Path(start).is_dir():
            with suppress(Error):
                yield load(start)
        if hub:  # which it may have been loaded from
            yield load(hub["name"], hub["revision"], hub["subfolder"])

    with suppress(Error, OSError):
        if isinstance(start, str) and start and _is_unchanged(Path(start), description):
            return load(start)
    for model in candidates():
        if fingerprint_of(model) == wanted.fingerprint:
            return model
    raise Error(
        f"The model that this run began from, {wanted.name}, is gone or has changed, or the run has lost its record of "
        "where it is. Pass that model, its name or its folder as evaluate(base=...), or base=False to do without."
    )


def _is_unchanged(folder: Path, description: Description) -> bool:
    """Return True if a folder still has the weights, the config and the tokenizer that a run began from."""
    identity = description.identity
    details = fingerprints.digest([read_config(folder).computation, fingerprints.of_tokenizer_files(folder)])
    has_the_weights = fingerprints.of_weight_files(folder) == identity.sources["model"].fingerprint
    return has_the_weights and identity.details.get("model", details) == details


def as_before_training(start: LanguageModel | Name, result: CausalModel, seed: int, load: Load) -> CausalModel:
    """Return a starting model as its run's first step found it: with the run's added tokens and its turn format."""
    module = (start if isinstance(start, LanguageModel) else load(start)).module
    if (module.config.n_layer, module.config.n_embd) != (result.config.n_layer, result.config.n_embd):
        raise Error("That base has other sizes than this run's model. Pass the model that the run began from.")
    gains_segments = result.segments and not module.segments  # whose embeddings are written in place
    module = copy.deepcopy(module) if gains_segments else _sharing_weights(module)
    grow_into(module, result.config, seed)
    return module


def _sharing_weights(module: CausalModel) -> CausalModel:
    """Copy a module's structure, with parameters of its own that use the same memory."""
    return copy.deepcopy(module, {id(each): nn.Parameter(each.detach(), False) for each in module.parameters()})


def _embedding_names(module: CausalModel) -> list[str]:
    names = {id(each): name for name, each in module.named_parameters()}
    return [names[id(layer.weight)] for layer in module.embeddings]

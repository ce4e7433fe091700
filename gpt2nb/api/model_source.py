"""Finding the model that `finetune` starts from: its config, tokenizer and fingerprint, but not yet its weights."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import Tensor

from ..errors import Error, notice
from ..files import Name
from ..generation.own_text import chat_format
from ..model.adapters import MergedAdapter
from ..model.base import CausalModel
from ..model.config import PUBLISHED, Config
from ..model.folder import ADAPTER_CONFIG, read_config
from ..model.grow import missing_tokens
from ..model.hub import HubModel, canonical, describe, fetch, folder_of, local_folder, published_as
from ..runs import fingerprints, older_formats
from ..runs.checkpoints import Checkpoint
from ..runs.description import SAME_ADAPTER, Description, Identity, RunInput
from ..runs.folder import RunFolder, is_run_folder
from ..runs.held_out import Stage
from ..runs.weights import model_folder, sound_description
from ..settings import Settings
from ..tokenizer import Tokenizer
from ..training.text_job import StartingWeights
from .evaluation.baseline import fingerprint_of
from .language_model import LanguageModel
from .loading import checkpoint_at, load
from .run import Run, stages_of
from .sharing import Provenance

_CONVENTIONS = "chat template or a special token"


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    name: str
    fingerprint: str
    details: dict[str, str]
    """Fingerprints of what else the model computes with: its config, its tokenizer's files, its frozen weights."""
    config: Config
    weights: StartingWeights | None
    """None if they are gone, and the run must do with its own."""
    tokenizer: Tokenizer | None
    """None for a model on the Hub, until `pinned` fetches it."""
    conventions: str = ""
    """A fingerprint of its chat template and special tokens. A commit on the Hub needs none."""
    origin: str = ""
    """A fingerprint of the path of the model's folder."""
    frozen: frozenset[str] = frozenset()
    base: HubModel | None = None
    """The model on the Hub that it descends from."""
    stages: tuple[Stage, ...] = ()
    """The runs that made it, as far as they are known."""
    adapter: MergedAdapter | None = None
    """The adapter that is merged into it, unless the model has been changed since."""
    start_adapter: Mapping[str, Tensor] | None = None
    """That adapter's tensors, if the run trains them further. `weights` is then the model without them."""

    def identity(self, data: dict[str, RunInput]) -> Identity:
        """Return the identity of a run of this model on that data."""
        sources = {"model": RunInput(self.name, self.fingerprint), **data}
        base = asdict(self.base) if self.base else {}
        conventions = {_CONVENTIONS: self.conventions} if self.conventions else {}
        return Identity("finetune", sources, self.details | conventions, origin=self.origin, base=base)

    def pinned(self, folder: RunFolder, stored: Description | None) -> "ModelSource":
        """Fix the model's commit on the Hub, config and tokenizer. A run that has begun keeps those that it had."""
        if stored is None or stored.identity.sources["model"].fingerprint != self.fingerprint:
            return self._as_published()
        source = self._at(HubModel(**stored.identity.base)) if stored.identity.base else self
        own_files = sound_description(folder)
        if own_files is None:
            return source._as_published()

        config = replace(read_config(own_files), untrained=self.config.untrained)
        tokenizer = Tokenizer.from_folder(own_files)
        is_accepted = not stored.identity.changes(self.identity({}))  # if not, the call is refused later
        if is_accepted and self.tokenizer and _conventions(self.tokenizer) != _conventions(tokenizer):
            if _template_of(tokenizer):  # older runs have no fingerprint of it, but they do have their own copy
                raise Error(
                    f"{folder.path} holds a different run: the {_CONVENTIONS} has changed. To resume that run, go back "
                    "to what it had. To start afresh, pass another `out`."
                )
            notice(
                f"The special tokens or the chat template of {self.name} are not those that the run began "
                "with, and it keeps its own. To train with the new ones, pass another `out`."
            )
        return replace(source, config=config, tokenizer=tokenizer)

    def going_on(self, wanted: Settings, stored: Description | None) -> "ModelSource":
        """Take an earlier stage's adapter off again, if the run can train that further in the place of a new one."""
        adapter = self.adapter
        if adapter is None or not wanted.lora or (stored and SAME_ADAPTER not in stored.rows):
            return self
        if adapter.ranks != {wanted.lora}:
            notice(
                f"{self.name} has an adapter of rank {max(adapter.ranks)}, which is merged into the model before one "
                f"of rank {wanted.lora} is added. To train the same adapter further, pass lora={max(adapter.ranks)}."
            )
            return self
        config = self.config
        if stored is None:
            new_tokens = adapter.new_tokens or config.new_tokens
            config = replace(config, dtype=read_config(adapter.base).dtype, new_tokens=new_tokens)
        adapted = {name.replace(".lora_a", ".weight") for name in adapter.trained}
        return replace(
            self,
            config=config,
            weights=adapter.base,
            frozen=self.frozen - adapted,
            base=adapter.hub,
            start_adapter=adapter.trained,
        )

    @property
    def published(self) -> HubModel | None:
        """The commit on the Hub that its weights are read from, if they are."""
        if isinstance(self.weights, HubModel):
            return self.weights
        if not isinstance(self.weights, Path):
            return None
        is_in_the_cache = self.base and self.weights.name == self.base.revision
        return self.base if is_in_the_cache else published_as(self.weights)

    def fetched(self) -> Path | CausalModel:
        """Return the model in memory, or its folder, downloaded if need be."""
        assert self.weights is not None, "only a run that has begun can have lost them"
        return self.weights if isinstance(self.weights, CausalModel) else fetch(self.weights)

    def _at(self, commit: HubModel) -> "ModelSource":
        weights = commit if isinstance(self.weights, HubModel) else self.weights
        return replace(self, base=commit, weights=weights)

    def _as_published(self) -> "ModelSource":
        source = self
        if isinstance(self.weights, HubModel):
            files = fetch(self.weights, weights=False)
            source = self._at(self.weights.as_in(files))
            source = replace(source, config=read_config(files), tokenizer=Tokenizer.from_folder(files))
        assert source.tokenizer is not None
        new_tokens = missing_tokens(source.config, source.tokenizer)
        return replace(source, config=source.config.with_new_tokens(new_tokens))


def find_model(
    model: Name | LanguageModel | Run, data: dict[str, RunInput], out: Name | None, given: Settings
) -> ModelSource:
    """Find the model to start from. The other arguments find its run, in case the model's folder is gone."""
    if isinstance(model, Run):
        return _in_memory(model.language_model())
    if isinstance(model, LanguageModel):
        return _in_memory(model)
    earlier = _as_an_earlier_run_had_it(Path(model), data, out, given) if isinstance(model, str | os.PathLike) else None
    if earlier is None:
        return _as_with_its_optimizer(_by_name(model), out)
    notice(f"{model} is gone since the run began from it, so the run goes on from its own checkpoint.")
    return earlier


def _by_name(model: Name) -> ModelSource:
    if is_run_folder(model) or checkpoint_at(model) or _is_adapter(model):
        return replace(_in_memory(load(model)), origin=_origin(model))
    name, config = describe(model)
    folder = local_folder(model)
    if folder is None:  # a model on the Hub is known by its name, so that resuming needs no download
        hub = HubModel(str(model))
        fingerprint = canonical(str(model))
        return ModelSource(
            name=name, fingerprint=fingerprint, details={}, config=config, weights=hub, tokenizer=None, base=hub
        )
    tokenizer = Tokenizer.from_folder(folder)
    return ModelSource(
        name=name,
        fingerprint=fingerprints.of_weight_files(folder),
        details={"model": fingerprints.digest([config.computation, fingerprints.of_tokenizer_files(folder)])},
        config=config,
        weights=model,
        tokenizer=tokenizer,
        conventions=_conventions(tokenizer),
        origin=_origin(model),
        base=Provenance.of_folder(folder).base,
        stages=stages_of(Checkpoint.open(folder.resolve())),
    )


def _in_memory(model: LanguageModel) -> ModelSource:
    module = model.module
    frozen = [name for name, weight in module.named_parameters() if not weight.requires_grad]
    if len(frozen) == len(list(module.parameters())):
        frozen = []  # that is done for inference, and is no choice among the weights
    return ModelSource(
        name=model.name,
        fingerprint=fingerprint_of(model),
        details={"model": fingerprints.digest([module.config.computation, frozen])},
        config=module.current_config(),
        weights=module,
        tokenizer=model.tokenizer,
        conventions=_conventions(model.tokenizer),
        frozen=frozenset(frozen),
        base=model.provenance.base,
        stages=model.stages,
        adapter=model.adapter if model.adapter and model.adapter.is_still_in(module) else None,
    )


def _as_an_earlier_run_had_it(
    model: Path, data: dict[str, RunInput], out: Name | None, given: Settings
) -> ModelSource | None:
    """Find a run that began from the folder `model`, if that is gone.

    A checkpoint is enough to go on, so a run outlives the model that it began from.
    """
    if model.expanduser().exists() or canonical(str(model)) in PUBLISHED:
        return None
    for folder, newest, stored in begun_runs(out):
        if not _began_from(stored.identity, model):
            continue
        identity = replace(stored.identity, sources=stored.identity.sources | data)
        if out is None and folder != RunFolder.default(identity, given):
            continue
        own_files = model_folder(newest)
        if (own_files / "config.json").exists():
            return ModelSource(
                name=identity.sources["model"].name,
                fingerprint=identity.sources["model"].fingerprint,
                details=identity.details,
                config=replace(read_config(own_files), head=stored.settings["head"]),
                weights=None,
                tokenizer=Tokenizer.from_folder(own_files),
                origin=identity.origin,
            )
    return None


def _as_with_its_optimizer(source: ModelSource, out: Name | None) -> ModelSource:
    """Give a checkpoint whose optimizer was dropped the fingerprint by which a run knows it, which covers that file."""
    if not isinstance(source.weights, str | os.PathLike) or not Checkpoint.open(Path(source.weights).expanduser()):
        return source
    for _, _, stored in begun_runs(out):
        known = stored.identity.sources["model"].fingerprint
        if known.startswith(f"{source.fingerprint}-"):
            return replace(source, fingerprint=known)
    return source


def begun_runs(out: Name | None) -> Iterator[tuple[RunFolder, Checkpoint, Description]]:
    """Yield the runs that a call with this `out` could mean, each with its newest checkpoint."""
    for folder in RunFolder.defaults() if out is None else [RunFolder.at(out)]:
        checkpoints = folder.checkpoints.listed()
        stored = folder.description() if checkpoints else None
        if stored:
            yield folder, checkpoints[0], stored


def _began_from(identity: Identity, model: Path) -> bool:
    return identity.origin == _origin(model) or older_formats.began_from(
        model, identity.details, *identity.sources["model"]
    )


def _is_adapter(model: Name) -> bool:
    is_published = not local_folder(model) and canonical(str(model)) in PUBLISHED
    return not is_published and (folder_of(model) / ADAPTER_CONFIG).exists()


def _origin(folder: Name) -> str:
    """Return a fingerprint of a path. It tells one path from another, and gives none away to whoever gets the run."""
    return fingerprints.digest([os.path.abspath(os.path.expanduser(folder))])


def _template_of(tokenizer: Tokenizer) -> str | None:
    turns = chat_format(tokenizer)
    return turns.template.source if turns else None


def _conventions(tokenizer: Tokenizer) -> str:
    """Return a fingerprint of what decides the tokens of a run's data, beside the vocabulary."""
    return fingerprints.digest([tokenizer.start_id, tokenizer.eos_id, tokenizer.encode("a"), _template_of(tokenizer)])

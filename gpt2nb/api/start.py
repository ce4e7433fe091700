"""The model that `finetune` starts from, as far as it is known before any weights are read."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..data.templated import TemplateFormat, turn_format
from ..errors import Error, notice
from ..files import Name
from ..memory.planner import describe
from ..model.base import CausalModel
from ..model.config import PUBLISHED, Config
from ..model.folder import ADAPTER_CONFIG, read_config
from ..model.grow import missing_tokens
from ..model.hub import HubModel, canonical, fetch, folder_of, local_folder
from ..runs import fingerprints, format1
from ..runs.description import Description, Identity, Source
from ..runs.folder import RunFolder, is_run_folder, owning_run
from ..runs.weights import model_folder, sound_description
from ..settings import Settings
from ..tokenizer import Tokenizer
from .language_model import LanguageModel
from .loading import checkpoint_at, load
from .recipe import FoundRun
from .run import Run
from .sharing import Provenance


@dataclass(frozen=True)
class Start:
    source: Source
    details: dict[str, str]
    config: Config
    weights: Name | HubModel | CausalModel | None
    """None if they are gone, and the run must do with its own."""
    tokenizer: Tokenizer | None
    """None while it is still on the Hub."""
    origin: str = ""
    frozen: frozenset[str] = frozenset()
    base: HubModel | None = None

    def identity(self, data: dict[str, Source]) -> Identity:
        base = asdict(self.base) if self.base else {}
        return Identity("finetune", {"model": self.source, **data}, self.details, origin=self.origin, base=base)

    def settled(self, found: FoundRun) -> tuple["Start", Tokenizer]:
        """With its commit on the Hub. A stored run keeps the commit, config and tokenizer that it began with."""
        stored = found.stored.identity if found.stored else None
        if stored is None or stored.sources["model"].fingerprint != self.source.fingerprint:
            return self._as_published()
        start = self._at(HubModel(**stored.base)) if stored.base else self
        if not (own := sound_description(found.folder)):
            return start._as_published()
        config, tokenizer = replace(read_config(own), untrained=self.config.untrained), Tokenizer.from_folder(own)
        is_accepted = stored.details == self.details  # otherwise the trainer refuses the model
        if is_accepted and self.tokenizer and _conventions(self.tokenizer) != _conventions(tokenizer):
            notice(
                f"The special tokens or the chat template of {self.source.name} are not those that the run began "
                "with, and it keeps its own. To train with the new ones, pass another `out`."
            )
        return replace(start, config=config), tokenizer

    def _at(self, base: HubModel) -> "Start":
        return replace(self, base=base, weights=base if isinstance(self.weights, HubModel) else self.weights)

    def _as_published(self) -> tuple["Start", Tokenizer]:
        start, tokenizer = self, self.tokenizer
        if tokenizer is None:
            assert isinstance(self.weights, HubModel)
            folder = fetch(self.weights, weights=False)
            start = replace(self._at(self.weights.as_in(folder)), config=read_config(folder))
            tokenizer = Tokenizer.from_folder(folder)
        return replace(start, config=start.config.with_new_tokens(missing_tokens(start.config, tokenizer))), tokenizer


def _conventions(tokenizer: Tokenizer) -> tuple[object, ...]:
    """What a run's fingerprint leaves out, and yet decides the tokens of its data."""
    turns = turn_format(tokenizer, (), ())
    template = turns.template.source if isinstance(turns, TemplateFormat) else None
    return tokenizer.start_id, tokenizer.eos_id, tokenizer.encode("a"), template


def find_start(model: Name | LanguageModel | Run, data: dict[str, Source], out: Name | None, given: Settings) -> Start:
    """`data`, `out` and `given` serve to find the run that is meant, where its model has gone or moved on."""
    if isinstance(model, Run):
        return _in_memory(model.language_model())
    if isinstance(model, LanguageModel):
        return _in_memory(model)
    earlier = _from_earlier_run(Path(model), data, out, given) if isinstance(model, str | os.PathLike) else None
    if earlier is None:
        return _by_name(model)
    with suppress(Error):
        if Path(model).expanduser().exists() and (now := _by_name(model)).source.matches(earlier.source):
            return now
    notice(f"{model} has changed or is gone since the run began from it, so the run goes on from its own checkpoint.")
    return earlier


def _by_name(model: Name) -> Start:
    if is_run_folder(model) or checkpoint_at(model) or _is_adapter(model):
        return replace(_in_memory(load(model)), origin=_origin(model))
    name, config = describe(model)
    if not (folder := local_folder(model)):  # a model from the hub goes by its name, so that resuming needs no download
        hub = HubModel(str(model))
        return Start(Source(name, canonical(str(model))), {}, config, hub, None, base=hub)
    details = {"model": fingerprints.digest([config.computation, fingerprints.of_tokenizer_files(folder)])}
    source, base = Source(name, fingerprints.of_weight_files(folder)), Provenance.of_folder(folder).base
    return Start(source, details, config, model, Tokenizer.from_folder(folder), _origin(model), base=base)


def _is_adapter(model: Name) -> bool:
    is_published = not local_folder(model) and canonical(str(model)) in PUBLISHED
    return not is_published and (folder_of(model) / ADAPTER_CONFIG).exists()


def _origin(folder: Name) -> str:
    """Tells one path from another, and does not give it away to whoever gets the run."""
    return fingerprints.digest([os.path.abspath(os.path.expanduser(folder))])


def _in_memory(model: LanguageModel) -> Start:
    module, tokenizer = model.module, model.tokenizer
    frozen = [name for name, each in module.named_parameters() if not each.requires_grad]
    if len(frozen) == len(list(module.parameters())):
        frozen = []  # as for inference, and no choice among the weights
    source = Source(model.name, f"{fingerprints.of_weights(module.state_dict()):08x}-{tokenizer.fingerprint[:8]}")
    details = {"model": fingerprints.digest([module.config.computation, frozen])}
    config, base = module.current_config(), model.provenance.base
    return Start(source, details, config, module, tokenizer, frozen=frozenset(frozen), base=base)


def _from_earlier_run(model: Path, data: dict[str, Source], out: Name | None, given: Settings) -> Start | None:
    """A checkpoint is enough to go on. So a run outlives its model's folder, and a run that it began from."""
    gone = not model.expanduser().exists() and canonical(str(model)) not in PUBLISHED
    if not gone and (out is None or not owning_run(model)):
        return None
    for folder in RunFolder.defaults() if out is None else [RunFolder.at(out)]:
        checkpoints = folder.checkpoints.listed()
        stored = folder.description() if checkpoints else None
        if not stored or not _began_from(stored, model):
            continue
        identity = replace(stored.identity, sources=stored.identity.sources | data)
        if out is None and folder != RunFolder.default(identity, given):
            continue
        own = model_folder(checkpoints[0])
        if not (own / "config.json").exists():
            continue
        config = replace(read_config(own), head=stored.settings["head"])
        tokenizer = Tokenizer.from_folder(own)
        return Start(identity.sources["model"], identity.details, config, None, tokenizer, identity.origin)
    return None


def _began_from(stored: Description, model: Path) -> bool:
    identity = stored.identity
    if identity.kind == "finetune" and not identity.details:
        return format1.began_from(model, *identity.sources["model"])
    return identity.origin == _origin(model)

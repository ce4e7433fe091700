"""`load` and `open_run`: opening a model or a run from the Hub or from a disk."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torch import nn

from ..errors import Error, loading_in_memory, stoppable
from ..files import Name
from ..model.adapters import Adapter, MergedAdapter
from ..model.folder import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES, first_file
from ..model.grow import add_new_tokens, missing_tokens
from ..model.hub import HubModel, fetch, local_folder
from ..model.reading import load_for_use
from ..model.replacing import unchanged
from ..runs.checkpoints import Checkpoint
from ..runs.folder import RunFolder, is_run_folder
from ..runs.weights import usable_memory
from ..settings import checked_setting
from ..tokenizer import Tokenizer
from ..tokenizer.files import DEFINITION, VOCABULARIES
from .language_model import LanguageModel
from .run import Run, model_in
from .sharing import Provenance

_MOST_RUNS_NAMED = 10


@stoppable()
@loading_in_memory()
def load(
    name_or_folder: Name,
    revision: str | None = None,
    subfolder: str | None = None,
    *,
    quantize: str | Literal[False] | None = None,
) -> LanguageModel:
    """Load a model or a LoRA adapter from the Hugging Face Hub or a folder, a run's best model, or a checkpoint.

    `revision` is a branch, a tag or a commit on the Hub, and `subfolder` the model's place within the whole.
    `quantize="int8"` or `"nf4"` rounds the matrices to so many bits as they are read. An adapter's base is
    rounded as it was for training, unless `quantize` is False.
    """
    bits: str | None = None
    if quantize is not None:
        bits = "" if quantize is False else checked_setting("quantize", quantize)
    for what, value in (("revision", revision), ("subfolder", subfolder)):
        if not isinstance(value, str | None):
            raise Error(f"{what} must be a string, not {value!r:.80}.")
    place = name_or_folder
    if subfolder and isinstance(place, str | os.PathLike) and Path(place).expanduser().is_dir():
        place = Path(place, subfolder)
    is_run = is_run_folder(place)
    checkpoint = None if is_run else checkpoint_at(place)
    if not (is_run or checkpoint or local_folder(place)):
        hub = HubModel(str(place), revision or None, subfolder or None)
        folder = fetch(hub)
        model = _read(folder, Path(place).name, bits, is_local=False)
        model.provenance = Provenance(hub.as_in(folder))
        if not subfolder:
            vars(model.module)["name_or_path"] = hub.name  # as in transformers, for an adapter from `train` to name
        return model
    if revision:
        raise Error(f"revision is for a model on the Hugging Face Hub, and {place} is a folder. Leave it out.")
    if is_run:
        return open_run(place).language_model(bits or "")
    if checkpoint:
        return _read_checkpoint(checkpoint, bits or "")
    folder = Path(place).expanduser()
    with unchanged(folder):
        return _read(folder, folder.resolve().name, bits, is_local=True)


def checkpoint_at(name: object) -> Checkpoint | None:
    """Return the checkpoint at `name` if it is not a whole model's folder in itself, as a LoRA run's is not."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        return None
    folder = Path(name).expanduser().resolve()
    return None if (folder / CONFIG).exists() else Checkpoint.open(folder)


def _read_checkpoint(checkpoint: Checkpoint, quantize: str) -> LanguageModel:
    if damage := checkpoint.damage():
        raise Error(f"The checkpoint {checkpoint.path} is damaged: {damage}. Load another, or the run's folder.")
    if checkpoint.description.identity.kind != "finetune":
        raise Error(f"{checkpoint.path} holds a module from train, and no language model. Use open_run(out, module).")
    return model_in(checkpoint, quantize=quantize)


def _read(folder: Path, name: str, quantize: str | None, is_local: bool) -> LanguageModel:
    """Read the model in `folder`, with its adapter merged in if it has one."""
    adapter = None
    if not (folder / ADAPTER_CONFIG).exists():
        module = load_for_use(folder, quantize or "", usable_memory())
        tokenizer = Tokenizer.from_folder(folder)
    else:
        adapter = Adapter(folder)
        # As in transformers, only local weights beside an adapter are its base. On the Hub they often have it merged.
        has_own_base = is_local and first_file(folder, WEIGHT_FILES)
        base, hub = (folder, None) if has_own_base else _base_of(adapter)
        has_tokenizer = first_file(folder, (DEFINITION, *VOCABULARIES))
        module = load_for_use(base, adapter.rounding(quantize), usable_memory())
        tokenizer = Tokenizer.from_folder(folder if has_tokenizer else base).with_ends_of(base)
        adapter.merge_into(module)
    add_new_tokens(module, missing_tokens(module.config, tokenizer))
    if checkpoint := Checkpoint.open(folder):
        module.config = replace(module.config, label_temperature=checkpoint.label_temperature)
    model = LanguageModel(module, tokenizer, name)
    model.provenance = Provenance.of_folder(folder)
    if adapter and (trained := adapter.as_trained(module)):
        model.adapter = MergedAdapter.within(module, base, *trained, hub)
    return model


def _base_of(adapter: Adapter) -> tuple[Path, HubModel | None]:
    """Return the folder of the model that an adapter names, downloaded if need be, and where the Hub has that."""
    name, revision = adapter.base
    try:
        if folder := local_folder(name):
            return folder, Provenance.of_folder(folder).base
        hub = HubModel(str(name), revision)
        folder = fetch(hub)
        return folder, hub.as_in(folder)
    except Error as error:
        raise Error(f"{adapter.folder / ADAPTER_CONFIG} names its model as base_model_name_or_path. {error}") from error


@stoppable()
def open_run(out: Name, module: nn.Module | type | None = None) -> Run:
    """Open the run stored in `out`. To load a `train` run's models, pass a `module` like the one that was trained."""
    folder = RunFolder.at(out)
    description = folder.description() if folder.looks_like_run() else None
    if description is None:
        others = [f"\n  {os.path.relpath(each.path)}" for each in RunFolder.defaults()[:_MOST_RUNS_NAMED]]
        raise Error(
            f"There is no run in {folder.path}. Pass the `out` of a run; for a saved model, use gpt2nb.load."
            + ("".join([" Runs that had no `out` include:", *others]) if others else "")
        )
    return Run(folder, description, folder.history(), load, module)

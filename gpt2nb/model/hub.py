"""Finding a model's local folder from its name. huggingface_hub resolves, retries, caches and works offline."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import Error, did_you_mean, stoppable
from ..files import Name
from ..tokenizer.files import DEFINITION, SETTINGS, VOCABULARIES
from .config import PUBLISHED, Config, read_json
from .folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE,
    CARD,
    CONFIG,
    EXTRAS,
    PUBLISHED_AS,
    WEIGHT_FILES,
    read_config,
    shard_names,
)
from .foreign.prequantized import is_unreadable
from .replacing import undo_broken_saves

_OTHER_NAMES = {
    "gpt2": ("117M", "124M", "GPT2-SMALL"),
    "gpt2-medium": ("345M", "355M"),
    "gpt2-large": ("762M", "774M"),
    "gpt2-xl": ("1542M", "1558M", "1.5B"),
}
"""What papers and other toolkits call each size of GPT-2."""


@dataclass(frozen=True)
class HubModel:
    """A model's address on the Hub."""

    name: str
    revision: str | None = None
    subfolder: str | None = None

    def path_of(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder or "", file))

    def as_in(self, folder: Path) -> "HubModel":
        """Return this model, pinned to the commit that its `folder` in the cache belongs to."""
        depth = len(PurePosixPath(self.subfolder or "").parts)
        return replace(self, revision=folder.parts[-1 - depth])


def describe(model: Any) -> tuple[str, Config]:
    """Return the short name and the sizes of a `LanguageModel`, a folder or a name on the Hub."""
    config = getattr(getattr(model, "module", None), "config", None)
    if isinstance(config, Config):
        return model.name, config
    config = config_of(model)
    return Path(model).resolve().name, config


def config_of(name: Name) -> Config:
    """Return a model's sizes. It downloads no weights, and for a published GPT-2 nothing at all."""
    if not local_folder(name) and canonical(str(name)) in PUBLISHED:
        return PUBLISHED[canonical(str(name))]
    folder = folder_of(name)
    if not (folder / CONFIG).exists():
        raise Error(f"{name} is an adapter, which has no sizes of its own. Pass gpt2nb.load({str(name)!r}).")
    return read_config(folder)


def folder_of(name: Name) -> Path:
    """Return a folder that has at least the config of a model, of an adapter, or both."""
    return local_folder(name) or _fetch_configs(HubModel(str(name)))


def canonical(name: str) -> str:
    """Return the short name of a published GPT-2, which the Hub has under two."""
    short = name.removeprefix("openai-community/").removeprefix("distilbert/")
    return short if short in PUBLISHED else name


def fetch(name: Name | HubModel, weights: bool = True) -> Path:
    """Return the folder of a model or an adapter, downloaded if need be."""
    if not isinstance(name, HubModel):
        return local_folder(name) or fetch(HubModel(str(name)), weights)
    folder = _fetch_configs(name)
    model = name.as_in(folder)  # so that every file comes from one commit
    has_model = (folder / CONFIG).exists()
    if has_model:
        read_config(folder)  # refuses another architecture before the long download
    vocabularies = () if _download(model, DEFINITION) else VOCABULARIES
    for file in (*SETTINGS, *vocabularies):
        _download(model, file)
    if (folder / ADAPTER_CONFIG).exists():
        _download(model, EXTRAS)
        if _download(model, f"{BASE}/{CONFIG}"):
            fetch(replace(model, subfolder=model.path_of(BASE)), weights)
        if weights:
            _fetch_weights(model, folder, ADAPTER_WEIGHTS)
    if has_model and weights:  # last, so that a download that broke off never passes for a whole model
        _fetch_weights(model, folder, WEIGHT_FILES)
    return folder


def published_as(folder: Path) -> HubModel | None:
    """Return the model on the Hub whose weights a run's frozen model in `folder` names, if it has no copy."""
    return HubModel(**read_json(folder / PUBLISHED_AS)) if (folder / PUBLISHED_AS).exists() else None


def local_folder(name: Name) -> Path | None:
    """Return the model folder that `name` is, or None if it is a name for the Hub."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise Error(f"A model is a name such as 'gpt2' or a folder, not {name!r:.80}.")
    folder = Path(name).expanduser()
    undo_broken_saves(folder)
    if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
        return folder
    if name in PUBLISHED:
        return None
    if folder.is_file():
        raise Error(f"{folder} is a file, but a model is a name or a whole folder. It comes before the data in a call.")
    if folder.exists():
        raise Error(f"{folder} is not a model folder: it has no config.json. Pass the folder that `save` wrote.")
    for known, others in _OTHER_NAMES.items():
        if str(name).upper() in others:
            raise Error(f"{name!r} is a size of GPT-2. On the Hugging Face Hub that model is {known!r}, so pass that.")
    is_path = not isinstance(name, str) or folder.is_absolute() or name.startswith((".", "~")) or len(folder.parts) > 2
    if is_path:
        raise Error(f"There is no folder {folder}. Check the path, or use a name such as 'gpt2'.")
    return None


def _fetch_configs(model: HubModel) -> Path:
    """Download the model's config and the adapter's, of which one may be missing. Return their folder."""
    # Without a network, only a file in the cache gets an answer, so a cached one is asked for first.
    is_cached_adapter = isinstance(_in_cache(model, ADAPTER_CONFIG), str)
    first, second = (ADAPTER_CONFIG, CONFIG) if is_cached_adapter else (CONFIG, ADAPTER_CONFIG)
    config = _download(model, first)
    if config:
        _download(model.as_in(config.parent), second)
    else:
        config = _download(model, second)
    if config is None:
        raise _not_found(model, CONFIG)
    if config.name == CONFIG and is_unreadable(read_json(config)):
        _download(model.as_in(config.parent), CARD)  # from which the refusal names the plain model
    return config.parent


def _fetch_weights(model: HubModel, folder: Path, formats: Iterable[str]) -> None:
    """Download the weights in the first of `formats` that the model has."""
    for file in formats:
        if _download(model, file):
            for shard in shard_names(folder / file):
                if not _download(model, shard):
                    raise _not_found(model, shard)
            return
    raise _not_found(model, "weights")


_missing: set[tuple[str, HubModel, str]] = set()
"""Files that were asked for in vain. The Hub's cache notes them too, but not behind every mirror."""


@stoppable("Stopped while downloading. Whole files are kept. Run the cell again to fetch the rest.")
def _download(model: HubModel, file: str) -> Path | None:
    """Return a file's place in the cache, or None if there is no such file. Any other failure is an error."""
    from huggingface_hub import constants, errors, hf_hub_download

    name = model.name
    revision = model.revision
    is_commit = re.fullmatch("[0-9a-f]{40}", revision or "")
    address = constants.ENDPOINT, model, file
    is_known_missing = address in _missing or not isinstance(_in_cache(model, file), str | None)
    if is_commit and is_known_missing:  # a commit never gains a file
        return None
    try:
        return Path(hf_hub_download(name, model.path_of(file), revision=revision))
    except errors.GatedRepoError as error:
        raise Error(
            f"{name!r} is gated. Accept its terms on its page on the Hugging Face Hub, and log in to that account "
            f"with `hf auth login`.{_in_its_words(error)}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Error(f"{name!r} has no revision {revision!r}. Pass one of its branches, tags or commits.") from error
    except Exception as error:  # the HTTP library, and so its exceptions, differ between versions
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        if status == 403 and _in_its_words(cause) and not is_unknown:
            raise Error(
                f"The Hugging Face Hub refused {name!r}.{_in_its_words(cause)} Check your token's permissions, and "
                "log in again with `hf auth login`."
            ) from error
        if is_unknown or (not is_commit and status in (401, 403)):
            raise Error(
                f"{name!r} is neither a folder nor a model that the Hugging Face Hub offers here."
                f"{did_you_mean(name, PUBLISHED.keys() - {name})} Check the name. If the model is private, log in to "
                f"an account that may read it, with `hf auth login`.{_in_its_words(cause)}"
            ) from error
        if status == 404:
            _missing.add(address)
        if status == 404 or constants.HF_HUB_OFFLINE:
            return None
        raise Error(
            f"Could not download {file} of {name!r}: {cause}\n"
            "Check the network and the free disk space. To use only what is in the cache, set HF_HUB_OFFLINE=1."
        ) from error


def _in_its_words(error: BaseException) -> str:
    """Quote the Hub's own reason for an error, if it gave one."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    reason = headers.get("X-Error-Message")
    return f' It says: "{reason:.300}"' if reason else ""


def _in_cache(model: HubModel, file: str) -> object:
    """Return a file's cached path, None if the cache knows nothing of it, or another object if it is missing."""
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):  # `_download` explains a malformed name
        return try_to_load_from_cache(model.name, model.path_of(file), revision=model.revision)
    return None


def _not_found(model: HubModel, what: str) -> Error:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return Error(
            f"The cache has no {what} of {model.name!r}, and HF_HUB_OFFLINE is set. Check the network and unset that. "
            f"To work offline, run `gpt2nb fetch {model.name}` once while connected, or pass a model folder."
        )
    return Error(
        f"{model.name!r} has no {what} on the Hugging Face Hub. Check the name. If its model is in a folder there, "
        "pass gpt2nb.load(name, subfolder=...). GGUF and ONNX files cannot be fine-tuned."
    )

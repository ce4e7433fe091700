"""From a model's name to a local folder. huggingface_hub downloads and caches.

The Hub is asked once which commit a name means now, and every file comes from that commit. If it gives no answer, the
cache serves what it has.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import Error, did_you_mean
from ..files import Name
from ..tokenizer_files import DEFINITION, SETTINGS, VOCABULARIES
from .adapters import ADAPTER_WEIGHTS, BASE, EXTRAS
from .config import PUBLISHED, Config
from .folder import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES, read_config, shard_names

_BY_SIZE = {"117M": "gpt2", "124M": "gpt2", "345M": "gpt2-medium", "355M": "gpt2-medium", "762M": "gpt2-large",
            "774M": "gpt2-large", "1542M": "gpt2-xl", "1558M": "gpt2-xl", "1.5B": "gpt2-xl",
            "GPT2-SMALL": "gpt2"}  # fmt: skip


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None = None
    subfolder: str | None = None

    def path_of(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder or "", file))

    def as_in(self, folder: Path) -> "HubModel":
        """With the commit that its `folder` in the cache is of."""
        return replace(self, revision=folder.parts[-1 - len(PurePosixPath(self.subfolder or "").parts)])


def config_of(name: Name) -> Config:
    """A model's sizes, with no weights and, for a published or cached model, no network."""
    if not local_folder(name) and canonical(str(name)) in PUBLISHED:
        return PUBLISHED[canonical(str(name))]
    folder = folder_of(name)
    if not (folder / CONFIG).exists():
        raise Error(f"{name} is an adapter, which has no sizes of its own. Pass gpt2nb.load({str(name)!r}).")
    return read_config(folder)


def folder_of(name: Name) -> Path:
    """A folder that has at least the config of a model or an adapter."""
    if folder := local_folder(name):
        return folder
    model = HubModel(str(name))
    return (_cached_config(model) or _Snapshot(model).config).parent


def canonical(name: str) -> str:
    """The hub has the first GPT-2 models under two names."""
    short = name.removeprefix("openai-community/").removeprefix("distilbert/")
    return short if short in PUBLISHED else name


def fetch(name: Name | HubModel, weights: bool = True) -> Path:
    """The folder of a model or an adapter."""
    if not isinstance(name, HubModel) and (folder := local_folder(name)):
        return folder
    model = name if isinstance(name, HubModel) else HubModel(str(name))
    snapshot = _Snapshot(model)
    is_adapter = snapshot.config.name == ADAPTER_CONFIG
    if not is_adapter:
        read_config(snapshot.config.parent)  # refuses another architecture before the long download
    wanted = [*SETTINGS, *([] if snapshot.first_of([DEFINITION]) else VOCABULARIES), *([EXTRAS] if is_adapter else [])]
    for file in wanted:
        snapshot.first_of([file])
    if is_adapter and snapshot.first_of([f"{BASE}/{CONFIG}"]):
        fetch(replace(snapshot.model, subfolder=model.path_of(BASE)), weights)
    if weights:
        snapshot.fetch_weights(ADAPTER_WEIGHTS if is_adapter else WEIGHT_FILES)
    if snapshot.problem is None and (weights or not _cached_config(model)):
        # Only now does the cache learn what the name means, so a broken download leaves the older commit in use.
        _download(model, snapshot.config.name)
    return snapshot.config.parent


def local_folder(name: Name) -> Path | None:
    """None if `name` is for the hub to answer."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise Error(f"A model is a name such as 'gpt2' or a folder, not {name!r:.80}.")
    folder = Path(name).expanduser()
    if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
        return folder
    if name in PUBLISHED:
        return None
    if folder.is_file():
        raise Error(f"{folder} is a file, but a model is a name or a whole folder. It comes before the data in a call.")
    if folder.exists():
        raise Error(f"{folder} is not a model folder: it has no config.json. Pass the folder that `save` wrote.")
    if known := _BY_SIZE.get(str(name).upper()):
        raise Error(f"{name!r} is a size of GPT-2. On the Hugging Face Hub that model is {known!r}, so pass that.")
    if not isinstance(name, str) or folder.is_absolute() or name.startswith((".", "~")) or len(folder.parts) > 2:
        raise Error(f"There is no folder {folder}. Check the path, or use a name such as 'gpt2'.")
    return None


class _Snapshot:
    """The files of one commit."""

    def __init__(self, wanted: HubModel) -> None:
        self.problem: Exception | None = None
        """Why the Hub is not asked for files."""
        try:
            self.model = replace(wanted, revision=_commit_of(wanted))
        except Exception as error:  # the HTTP library, and so its exceptions, differ between versions
            if not (cached := _cached_config(wanted)):
                raise _explained(error, wanted, CONFIG) from error
            self.model, self.problem = wanted.as_in(cached.parent), error
        if not (config := self.first_of([CONFIG, ADAPTER_CONFIG])):
            raise _lacking(wanted)
        self.config = config

    def first_of(self, files: Sequence[str]) -> Path | None:
        """The first of `files` that is in the cache, or else the first that the hub has."""
        found = [_cached(self.model, file) for file in files]
        unknown = [file for file, each in zip(files, found) if each is None and self.problem is None]
        if cached := [each for each in found if isinstance(each, str)]:
            return Path(cached[0])
        return next(filter(None, (_download(self.model, file) for file in unknown)), None)

    def fetch_weights(self, choices: Sequence[str]) -> None:
        index = self.first_of(choices)
        is_whole = index is not None and all([self.first_of([shard]) for shard in shard_names(index)])  # noqa: C419
        if self.problem and not is_whole:
            raise _explained(self.problem, self.model, "the weights") from self.problem


def _commit_of(model: HubModel) -> str | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    for file in (CONFIG, ADAPTER_CONFIG):
        with suppress(errors.EntryNotFoundError):
            url = hf_hub_url(model.name, model.path_of(file), revision=model.revision)
            return get_hf_file_metadata(url).commit_hash
    raise _lacking(model)


def _cached(model: HubModel, file: str) -> Any:
    """A path as a string, None if the cache does not know, or else a sign that the commit has no such file."""
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):
        return try_to_load_from_cache(model.name, model.path_of(file), revision=model.revision)


def _cached_config(model: HubModel) -> Path | None:
    found = (_cached(model, file) for file in (CONFIG, ADAPTER_CONFIG))
    return next((Path(each) for each in found if isinstance(each, str)), None)


def _download(model: HubModel, file: str) -> Path | None:
    """The file, or None if the hub says that it has none."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model.name, model.path_of(file), revision=model.revision))
    except Exception as error:
        if _status(error) in (403, 404) and not isinstance(error, errors.GatedRepoError):  # mirrors answer 403
            return None
        raise _explained(error, model, file) from error


def _status(error: Exception) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _lacking(model: HubModel) -> Error:
    return Error(
        f"{model.name!r} is on the Hugging Face Hub, but has no {model.path_of(CONFIG)}. If its model is in a folder "
        "there, pass gpt2nb.load(name, subfolder=...). GGUF and ONNX files cannot be fine-tuned."
    )


def _explained(error: Exception, model: HubModel, what: str) -> Error:
    from huggingface_hub import errors

    name = model.name
    if isinstance(error, Error):
        return error
    if isinstance(error, errors.GatedRepoError):
        return Error(
            f"{name!r} is gated. Accept its terms on its page on the Hugging Face Hub, and log in to that account "
            "with `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return Error(f"{name!r} has no revision {model.revision!r}. Pass one of its branches, tags or commits.")
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        # The Hub answers alike for a model that is missing and for one that it will not show.
        return Error(
            f"{name!r} is neither a folder nor a model that the Hugging Face Hub offers here."
            f"{did_you_mean(name, PUBLISHED.keys() - {name})} Check the name. If the model is private, log in to an "
            "account that may read it, with `hf auth login`."
        )
    return Error(
        f"Could not download {what} of {name!r}: {error.__cause__ or error}\n"
        "Check the network, the free disk space and that HF_HUB_OFFLINE is not set. To work offline, run "
        f"`gpt2nb fetch {name}` once while connected, or pass a model folder."
    )

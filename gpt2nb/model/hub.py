"""From a model's name to a local folder. huggingface_hub downloads and caches; what it has is used without asking."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import Error, did_you_mean
from ..files import Name
from .config import PUBLISHED, Config
from .folder import WEIGHT_FILES, shard_names


def config_of(name: Name) -> Config:
    """A model's sizes, with no weights and, for the published models, no network."""
    if folder := local_folder(name):
        return Config.read(folder / "config.json")
    return PUBLISHED.get(canonical(str(name))) or Config.read(_config_file(str(name)))


def canonical(name: str) -> str:
    """The hub has the first GPT-2 models under two names."""
    short = name.removeprefix("openai-community/").removeprefix("distilbert/")
    return short if short in PUBLISHED else name


def fetch(name: Name, weights: bool = True) -> Path:
    """The folder of a model."""
    if folder := local_folder(name):
        return folder
    name = str(name)
    config = _config_file(name)
    Config.read(config)  # refuses another architecture before the long download
    vocabulary = _first_of(name, ["tokenizer.json", "vocab.json"])
    if vocabulary and vocabulary.name == "vocab.json" and not (config.parent / "merges.txt").exists():
        _download(name, "added_tokens.json")
        _download(name, "merges.txt")
    if weights and (index := _first_of(name, WEIGHT_FILES)):
        for shard in shard_names(index):
            _first_of(name, [shard])
    return config.parent


def local_folder(name: Name) -> Path | None:
    """None if `name` is for the hub to answer."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise Error(f"A model is a name such as 'gpt2' or a folder, not {name!r:.80}.")
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return folder
    if name in PUBLISHED:
        return None
    if folder.is_file():
        raise Error(f"{folder} is a file, but a model is a name or a whole folder. It comes before the data in a call.")
    if folder.exists():
        raise Error(f"{folder} is not a model folder: it has no config.json. Pass the folder that `save` wrote.")
    if not isinstance(name, str) or folder.is_absolute() or name.startswith((".", "~")) or len(folder.parts) > 2:
        raise Error(f"There is no folder {folder}. Check the path, or use a name such as 'gpt2'.")
    return None


def _config_file(name: str) -> Path:
    if found := _first_of(name, ["config.json"]):
        return found
    raise Error(
        f"{name!r} is neither a folder nor a model that the Hugging Face Hub offers here."
        f"{did_you_mean(name, PUBLISHED.keys() - {name})} Check the name, or for a private model run `hf auth login`."
    )


def _first_of(name: str, files: Sequence[str]) -> Path | None:
    """The first of `files` that is in the cache, or else the first that the hub has."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        cached = [Path(found) for file in files if isinstance(found := try_to_load_from_cache(name, file), str)]
        return cached[0] if cached else next(filter(None, (_download(name, file) for file in files)), None)
    except errors.HFValidationError:
        return None


def _download(name: str, file: str) -> Path | None:
    """The file, or None if the hub says that it has none."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.HFValidationError:
        return None
    except Exception as error:  # the HTTP library, and so its exceptions, differ between versions
        for each in (error, error.__cause__):
            if getattr(getattr(each, "response", None), "status_code", None) in (401, 403, 404):
                return None
        raise Error(
            f"Could not download {file} of {name!r}: {error.__cause__ or error}\n"
            "Check the network, the free disk space and that HF_HUB_OFFLINE is not set. To work offline, run "
            f"`gpt2nb fetch {name}` once while connected, or pass a model folder."
        ) from error

"""From a model's name to a local folder."""

import os
from pathlib import Path

from ..errors import Error, did_you_mean
from .config import PUBLISHED, Config
from .folder import WEIGHT_FILES, shard_names

Name = str | os.PathLike[str]


def config_of(name: Name) -> Config:
    """A model's sizes, with no weights and, for the published models, no network."""
    if folder := _local_folder(name):
        return Config.read(folder / "config.json")
    name = canonical(str(name))
    return PUBLISHED.get(name) or Config.read((_cached_folder(name) or _fetch_config(name)) / "config.json")


def canonical(name: str) -> str:
    """The hub has the first GPT-2 models under two names."""
    short = name.removeprefix("openai-community/").removeprefix("distilbert/")
    return short if short in PUBLISHED else name


def fetch(name: Name, weights: bool = True) -> Path:
    """The folder of a model. What is in the Hugging Face cache is used without asking the network."""
    if folder := _local_folder(name):
        return folder
    name = str(name)
    folder = _cached_folder(name)
    if folder and _has_tokenizer(folder) and (not weights or _has_weights(folder)):
        return folder
    folder = _fetch_config(name)
    Config.read(folder / "config.json")  # refuses another architecture before the long download
    if not _download(name, "tokenizer.json"):
        for file in ("vocab.json", "merges.txt", "added_tokens.json"):
            _download(name, file)
    if weights and (found := next(filter(None, (_download(name, file) for file in WEIGHT_FILES)), None)):
        for shard in shard_names(found):
            _download(name, shard)
    return folder


def _local_folder(name: Name) -> Path | None:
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


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json")
    except ValueError:  # not a well-formed name, which the download will explain
        return None
    return Path(found).parent if isinstance(found, str) else None


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or all((folder / f).exists() for f in ("vocab.json", "merges.txt"))


def _has_weights(folder: Path) -> bool:
    present = [folder / file for file in WEIGHT_FILES if (folder / file).exists()]
    return bool(present) and all((folder / shard).exists() for shard in shard_names(present[0]))


def _fetch_config(name: str) -> Path:
    if found := _download(name, "config.json"):
        return found.parent
    raise Error(
        f"{name!r} is neither a folder nor a model that the Hugging Face Hub offers here."
        f"{did_you_mean(name, PUBLISHED.keys() - {name})} Check the name, or for a private model run `hf auth login`."
    )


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

"""`load` and `open_run`: what is on the hub or on a disk, as the objects that users hold."""

from pathlib import Path

from torch import nn

from ..errors import Error
from ..files import Name
from ..model.folder import load_module
from ..model.hub import fetch
from ..runs.folder import RunFolder, is_run_folder
from ..tokenizer import Tokenizer
from .language_model import LanguageModel
from .run import Run


def load(name_or_folder: Name) -> LanguageModel:
    """A model by its name on the Hugging Face Hub, from a folder that `save` or transformers wrote, or a run's best."""
    if is_run_folder(name_or_folder):
        return open_run(name_or_folder).language_model()
    folder = fetch(name_or_folder)
    return LanguageModel(load_module(folder), Tokenizer.from_folder(folder), Path(name_or_folder).resolve().name)


def open_run(out: Name, module: nn.Module | type | None = None) -> Run:
    """The run stored in `out`. For the models of a `train` run, `module` is a module like the one that was trained."""
    folder = RunFolder.at(out)
    description = folder.description() if folder.looks_like_run() else None
    if description is None:
        raise Error(f"There is no run in {folder.path}. Pass the `out` of a run; for a saved model, use gpt2nb.load.")
    return Run(folder, description, folder.history(), module)

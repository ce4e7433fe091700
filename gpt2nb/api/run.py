"""A `Run`: what `finetune` and `train` give, and `open_run` finds again."""

import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..display import Card, Shown, size
from ..errors import Error
from ..events import Event, Record
from ..model.folder import load_module
from ..model.hub import Name
from ..model.lora import merge_lora
from ..tensorfile import TensorFile
from ..tokenizer import Tokenizer
from ..training.checkpoints import Checkpoint
from ..training.tasks import ADAPTER, BASE, PRETRAINED, STATE, copy_on_cpu, restore, state_of
from .language_model import LanguageModel
from .marker import claimed
from .run_folder import RunFolder


def open_run(out: Name, module: nn.Module | type | None = None) -> "Run":
    """The run stored in `out`. For the models of a `train` run, `module` is a module like the one that was trained."""
    folder = RunFolder(Path(out).expanduser().resolve())
    try:
        description = folder.description()
    except Error:
        if (folder.path / "run.json").exists():
            raise
        description = None
    if description is None:
        raise Error(f"There is no run in {folder.path}. Pass the `out` of a run; for a saved model, use gpt2nb.load.")
    return Run(folder, description, folder.history(), module)


class Run(Shown):
    """Models are read from the folder when they are first used."""

    def __init__(
        self,
        folder: RunFolder,
        description: dict[str, Any],
        events: list[Event],
        module: Any = None,
        resumed_from: int | None = None,
        data: Any = None,
    ) -> None:
        self._folder, self._description, self._module, self._data = folder, description, module, data
        self._record, self._events = Record(events, description["kind"]), events
        self.out = folder.path
        self.resumed_from = self._record.resumed_from if resumed_from is None else resumed_from
        self._loaded: dict[Path, Any] = {}

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every event as a dict, as in `history.jsonl`."""
        return [event.record() for event in self._events]

    @property
    def losses(self) -> list[float]:
        """The training loss of each step, over all sittings."""
        return [math.nan if each.loss is None else each.loss for each in self._record.steps]

    @property
    def validation_losses(self) -> dict[int, float]:
        """By step. Step 0 is the model before training."""
        return {each.step: each.loss for each in self._record.validations if each.loss is not None}

    @property
    def settings(self) -> dict[str, Any]:
        """Those that decide what is learned, with their defaults filled in, and those that the planner chose."""
        return {**self._description["settings"], **self._description["plan"]}

    @property
    def peak_memory(self) -> int:
        """The most that a worker took in the latest sitting: resident bytes on a CPU, else the device's."""
        return max(self._record.memory, default=0)

    @property
    def tokens_per_second(self) -> float:
        return self._record.tokens_per_second()

    @cached_property
    def model(self) -> Any:
        """The best by validation loss, or else the last."""
        shelf = self._folder.shelf
        return self._first_whole([*(each.path for each in shelf.by_validation()), *shelf.folders()])

    @cached_property
    def last(self) -> Any:
        return self._first_whole(self._folder.shelf.folders())

    def plot(self) -> Any:
        """The training and validation loss, as a matplotlib figure."""
        from ..widgets.charts import loss_chart
        from ..widgets.figures import figure

        return figure(loss_chart(self._record))

    def drop_optimizer(self) -> None:
        """Free the disk of all but the last and the best weights. Training can still go on, though not exactly."""
        with claimed(self.out):
            if last := next(self._folder.shelf.whole(self._folder.shelf.folders(), optimizer=False), None):
                self._folder.shelf.keep_weights_only(last)

    if not TYPE_CHECKING:  # or any name would pass the type checker

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(LanguageModel, name):
                raise AttributeError(f"A run has no {name!r}, but its model does. Write run.model.{name}.")
            return self.__getattribute__(name)

    def _first_whole(self, folders: list[Path]) -> Any:
        checkpoint = next(self._folder.shelf.whole(list(dict.fromkeys(folders)), optimizer=False), None)
        if checkpoint is None:
            raise Error(f"{self.out} has no whole checkpoint. Make the same call again to train it.")
        if checkpoint.path not in self._loaded:
            read = self._language_model if self._description["kind"] == "finetune" else self._users_module
            self._loaded[checkpoint.path] = read(checkpoint)
        return self._loaded[checkpoint.path]

    def _language_model(self, checkpoint: Checkpoint) -> LanguageModel:
        adapted = ADAPTER in checkpoint.manifest["files"]
        folder = self.out / BASE if adapted else checkpoint.path
        if adapted and not any(self._folder.shelf.whole([folder], optimizer=False)):
            raise Error(f"{folder} is damaged. Make the same finetune call again, which writes it anew.")
        module = load_module(folder)
        if adapted:
            merge_lora(module, TensorFile(checkpoint.path / ADAPTER))
        sources = self._description["sources"]
        model = LanguageModel(module, Tokenizer.from_folder(folder), f"{sources['model'][0]} on {sources['data'][0]}")
        model._trained_on = self._data
        return model

    def _users_module(self, checkpoint: Checkpoint) -> Any:
        kind = self._module if isinstance(self._module, type) else type(self._module)
        if (checkpoint.path / PRETRAINED).is_dir() and hasattr(kind, "from_pretrained"):
            return kind.from_pretrained(str(checkpoint.path / PRETRAINED)).eval()
        if not isinstance(self._module, nn.Module):
            name = self._description["sources"]["model"][0]
            raise Error(f"This run holds only the weights of a {name}. Pass one: open_run(out, module={name}(...)).")
        module = copy_on_cpu(self._module)
        restore(checkpoint.path / STATE, state_of(module))
        return module.eval()

    def _card(self) -> Card:
        record, sources = self._record, self._description["sources"]
        rows = [("training", record.outline()), *record.summary()]
        rows += [("memory", f"{size(self.peak_memory)} at the peak")] * bool(self.peak_memory)
        folder = self.out.relative_to(Path.cwd()) if self.out.is_relative_to(Path.cwd()) else self.out
        return Card(f"Run: {sources['model'][0]} on {sources['data'][0]}", [*rows, ("folder", str(folder))])

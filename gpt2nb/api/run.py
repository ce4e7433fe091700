"""A `Run`: what `finetune` and `train` give, and `open_run` finds again."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import nn

from ..data.loading import Data
from ..display import Card, Shown, size
from ..errors import STOPPED_SAVING, Error, notice, stoppable
from ..events import Event, History
from ..files import Name
from ..generation.rewards import Scorer
from ..model.adapters import MergedAdapter, adapter_files
from ..model.base import CausalModel
from ..model.folder import read_config, save_folder
from ..runs import weights
from ..runs.checkpoints import Checkpoint
from ..runs.description import Description
from ..runs.folder import RunFolder
from ..runs.held_out import HeldOut, Stage
from ..runtime.worker import own_random_state
from ..tokenizer import Tokenizer
from .calibration import can_calibrate, label_temperature
from .evaluation.baseline import Load, as_before_training, began_on_the_hub, starting_model, without_adapter
from .evaluation.evaluate import Judge, general_answers
from .evaluation.exam import Exam
from .evaluation.forgetting import Forgetting, forgetting
from .evaluation.report import Evaluation
from .language_model import LanguageModel
from .sharing import Provenance, destination, write_adapter

if TYPE_CHECKING:
    from ..widgets.figures import Picture


class Inputs(NamedTuple):
    """What `finetune` was given. A run that is opened later has only what its folder holds."""

    data: Data
    held_out: HeldOut
    model: LanguageModel | None
    """The starting model, if that was in memory and the run's folder has no copy."""
    earlier: tuple[Stage, ...]
    """The runs that made the starting model."""
    reward: Scorer | None = None


class Run(Shown):
    """A training run: its history, settings and models. A model is read from the folder when it is first used."""

    def __init__(
        self,
        folder: RunFolder,
        description: Description,
        events: list[Event],
        load: Load,
        module: nn.Module | type | None = None,
        resumed_from: int | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        self._folder = folder
        self._description = description
        self._module = module
        self._load = load
        self._inputs = inputs
        self._data = inputs.data if inputs else None
        self._events = events
        self._history = description.history(events)
        self._steps = max((each.step for each in self._history.steps), default=0)
        best = folder.checkpoints.best(until=self._steps)
        if best:
            self._history.stored = best.validation
        self.out = folder.path
        self.resumed_from = self._history.resumed_from if resumed_from is None else resumed_from
        self._forgetting: Forgetting | None = None
        self._loaded: dict[Path, LanguageModel | nn.Module] = {}

    @property
    def description(self) -> Description:
        """What the run was made from: its model, data and settings."""
        return self._description

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every event as a dict, as in `history.jsonl`."""
        return [event.record() for event in self._events]

    def send_events(self, on_event: Callable[[Event], object]) -> None:
        """Call `on_event` with each event of the run so far, as `finetune` and `train` do while it trains."""
        for event in self._events:
            on_event(event)

    @property
    def losses(self) -> list[float]:
        """The training loss of each step, over all calls."""
        return [math.nan if each.loss is None else each.loss for each in self._history.steps]

    @property
    def validation_losses(self) -> dict[int, float]:
        """The validation loss by step. Step 0 is the model before training."""
        return {each.step: each.loss for each in self._history.validations if each.loss is not None}

    @property
    def best_step(self) -> int:
        """The step from which `model` comes."""
        return self._history.kept_step

    @property
    def prompt(self) -> str:
        """The prompt of the run's samples. It is "" if they start from nothing, or were turned off."""
        samples = self._history.samples
        prompt = (samples[-1].prompt or "") if samples else ""
        return prompt.removesuffix("\n") if self._description.identity.chats else prompt  # which precedes a reply

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that decide what is learned, with defaults filled in, and the precision and plan last used."""
        return {**self._description.settings, **self._description.plan}

    @property
    def peak_memory(self) -> int:
        """The most bytes that a worker took in the latest call: resident memory on a CPU, and else the device's."""
        return max(self._history.memory, default=0)

    @property
    def tokens_per_second(self) -> float:
        return self._history.tokens_per_second()

    @cached_property
    def model(self) -> Any:
        """The model that did best on the validation data or, in a run without validation, the last."""
        checkpoint = self._best()
        self._history.stored = checkpoint.validation  # another, if the best has been damaged or replaced
        return self._model_of(checkpoint)

    @cached_property
    def last(self) -> Any:
        """The model after the last step that was saved."""
        return self._model_of(self._first_whole(self._folder.checkpoints.folders()))

    def calibrate(self, device: str | None) -> None:
        """Fit a classifier's probabilities to its held-out rows, unless that is done or there are too few."""
        held_out = self._inputs.held_out if self._inputs else None
        if held_out is None or not can_calibrate(held_out) or self._best().label_temperature:
            return
        module = self.model.module
        module.config = replace(module.config, label_temperature=label_temperature(self.model, held_out, device))
        self._best().note_label_temperature(module.config.label_temperature)

    def language_model(self, quantize: str = "") -> LanguageModel:
        """Return `model`, or a quantised one. Refuse a run of `train`, which has no language model."""
        if self._description.identity.kind != "finetune":
            raise Error(f"{self.out} holds a module from train, and no language model. Use open_run(out, module).")
        return model_in(self._best(), self._description, quantize) if quantize else self.model

    @stoppable()
    def evaluate(
        self,
        data: object = None,
        *,
        score: Scorer | None = None,
        base: Name | LanguageModel | Literal[False] | None = None,
        device: str | None = None,
        **options: Any,
    ) -> Evaluation:
        """Compare `model` with the model that the run began from, on its held-out data or on any other.

        `score(answer, expected)` gives a number for one answer. `base` is needed only where the run cannot find the
        model that it began from, and `base=False` judges the result alone. The options are those of `ask`.
        """
        result = self.language_model()
        held_out = self._inputs.held_out if self._inputs else HeldOut.read(self.out)
        exam = self._exam(data, held_out, result)
        models = {"after": result}
        if base is not False:
            models = {"before": LanguageModel(self._base(base, held_out), result.tokenizer), **models}
        settings = self._description.settings
        if settings["objective"] == "grpo":  # whose reward has judged replies of that length
            if "choices" not in options:
                options.setdefault("max_new_tokens", settings["max_new_tokens"])
            score = score or (self._inputs.reward if self._inputs else None)
            if score is None:
                exam.notes.append("A run's folder does not hold its reward. To see that too, pass it as score=.")
        if base is None and settings["quantize"]:
            exam.notes.append(
                f"The base model is judged in {settings['quantize']}, as it was trained on. To compare the result with "
                "the exact one, pass that as base=."
            )
        judge = Judge(models, self._description, score, device, options)
        found = judge(exam)
        if held_out and held_out.earlier and (held_out.earlier.dialogues or held_out.earlier.rows):
            found.earlier = self._on_the_earlier_stage(judge, held_out.earlier)
        if base is False:
            return found

        forgot = self._forgetting if base is None else None  # it is the same for any data
        forgot = forgot or forgetting(models["before"].module, result.module, result.tokenizer)
        if base is None:
            self._forgetting = forgot
        found.forgotten = forgot.loss
        if settings["memorize"] or settings["objective"]:
            found.lost = general_answers(models, forgot.questions, device)
        return found

    def _exam(self, data: object, held_out: HeldOut | None, result: LanguageModel) -> Exam:
        if data is None:
            exam = Exam.of_held_out(held_out)
        else:
            exam = Exam.of_data(data, self._description, result.tokenizer, held_out or HeldOut())
        if data is None and self._description.settings["memorize"]:
            note = "It trained on these very examples. Pass reworded ones to see what carries over."
            return replace(exam, name="what it was taught", notes=[note])
        if exam.is_validation and sum(each.step > 0 for each in self._history.validations) > 1:
            exam.notes.append("This data also picked the run's best step, so new data may show a little less.")
        return exam.unseen(result.stages, result.tokenizer)

    def _base(self, given: Name | LanguageModel | None, held_out: HeldOut | None) -> CausalModel:
        """Return the model that the run began from, or the one that is `given` in its place."""
        if given is True:
            raise Error("base takes a model, its name or its folder, or False to judge the result alone.")
        before = without_adapter(self.model) if given is None else None
        if before is not None:
            return before
        known = (self._inputs and self._inputs.model) or (held_out.start if held_out else "")
        start = given or starting_model(self._description, known, self._load)
        return as_before_training(start, self.model.module, self._description.settings["seed"], self._load)

    def _on_the_earlier_stage(self, judge: Judge, earlier: HeldOut) -> Evaluation:
        """Judge on what the stage before held out. Of the call's options, only the length of a reply applies."""
        options = {name: value for name, value in judge.options.items() if name == "max_new_tokens"}
        exam = replace(Exam.of_held_out(earlier), name="the earlier stage's data")
        return replace(judge, score=None, options=options)(exam)

    @stoppable(STOPPED_SAVING)
    def save_adapter(self, folder: Name) -> Path:
        """Write the best model of a LoRA run as an adapter, which `load` and peft open."""
        path = destination(folder)
        checkpoint = self._best()
        rank = self._description.settings["lora"]
        if not rank:
            raise Error("This run has no adapter, as it was made without lora=. Save run.model whole.")
        if self._description.identity.kind != "finetune":
            config = self._module.config if isinstance(self._module, CausalModel) else None
            files = adapter_files(weights.module_adapter(checkpoint), config, rank, self._hub_name(checkpoint), None)
            save_folder(path, files, "LoRA")
            return path
        trained = weights.read_adapter(checkpoint)
        assert trained is not None
        base = weights.model_folder(checkpoint)
        provenance = _provenance(checkpoint, self._description)
        config = replace(read_config(base), label_temperature=checkpoint.label_temperature)
        write_adapter(path, trained, rank, base, config, provenance, began_on_the_hub(self._description))
        return path

    def _hub_name(self, checkpoint: Checkpoint) -> str | None:
        """Return the name on the Hub that the trained module carries. One of our own must still have those weights."""
        name = getattr(self._module, "name_or_path", None)
        if not isinstance(name, str) or not name or Path(name).expanduser().exists():
            return None
        if isinstance(self._module, CausalModel):
            published = self._load(name, quantize=self._module.config.quantize or None).module
            return None if weights.changed_frozen_weight(checkpoint, published) else name
        return name

    def plot(self) -> "Picture":
        """Draw the training and validation loss, as a matplotlib figure."""
        from ..widgets.charts import loss_chart
        from ..widgets.figures import figure

        return figure(loss_chart(self._history))

    def drop_optimizer(self) -> None:
        """Delete all but the last and the best weights. Training can still go on, though not exactly."""
        checkpoints = self._folder.checkpoints.listed()
        if checkpoints:
            self._require_own(checkpoints[0])
        self._folder.drop_optimizer()

    if not TYPE_CHECKING:  # or any name would pass the type checker

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(LanguageModel, name):
                raise AttributeError(f"A run has no {name!r}, but its model does. Write run.model.{name}.")
            return self.__getattribute__(name)

    def _best(self) -> Checkpoint:
        store = self._folder.checkpoints
        return self._first_whole([*(each.path for each in store.by_validation()), *store.folders()])

    def _first_whole(self, folders: list[Path]) -> Checkpoint:
        """Return the first whole checkpoint among `folders`. Those that a later call has saved are a last resort."""
        store = self._folder.checkpoints
        later = {each.path for each in store.listed() if each.state.step > self._steps}
        candidates = sorted(dict.fromkeys(folders), key=lambda path: path in later)
        checkpoint = next(store.whole(candidates), None)
        if checkpoint is None:
            raise Error(f"{self.out} has no whole checkpoint. Make the same call again to train it.")
        self._require_own(checkpoint)
        step = checkpoint.state.step
        is_our_best = self._history.best is not None and step == self._history.best.step
        if later and step != self._steps and not is_our_best:
            notice(f"A later call has trained on in {self.out}, so this is the model of step {step}.")
        return checkpoint

    def _model_of(self, checkpoint: Checkpoint) -> LanguageModel | nn.Module:
        if checkpoint.path not in self._loaded:
            self._loaded[checkpoint.path] = self._read(checkpoint)
        return self._loaded[checkpoint.path]

    def _require_own(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint of another run that has taken this run's folder."""
        # Two runs of `train` can be described alike and yet differ in their first weights, so a loss is compared too.
        ours = {each.step: str(each.loss) for each in self._history.steps}  # as text, so that NaN equals NaN
        shared = [each for each in History(checkpoint.history()).steps if each.step in ours]
        same_start = not shared or str(shared[0].loss) == ours[shared[0].step]
        # Best weights can outlive an error. The steps that led to them are then taken again, with other losses.
        outlived_an_error = checkpoint.is_only_best and checkpoint.validation == self._history.stored
        if checkpoint.description.differences(self._description) or not (same_start or outlived_an_error):
            raise Error(f"{self.out} now holds another run, and this one's models are gone. Open that with open_run.")

    @stoppable()
    def _read(self, checkpoint: Checkpoint) -> LanguageModel | nn.Module:
        if self._description.identity.kind != "finetune":
            with own_random_state():  # a class's own loader draws first weights
                return weights.read_module(checkpoint, self._module)
        model = model_in(checkpoint, self._description)
        model.trained_on = self._data
        if self._inputs:
            model.stages = (*self._inputs.earlier, Stage(self._inputs.held_out, self._data))
        return model

    def _card(self) -> Card:
        rows = [("training", self._history.overview()), *self._history.summary()]
        if self.peak_memory:
            rows.append(("memory", f"{size(self.peak_memory)} at the peak"))
        folder = self.out
        with suppress(OSError, ValueError):
            folder = self.out.relative_to(Path.cwd())
        return Card(f"Run: {self._description.identity.title}", [*rows, ("folder", str(folder))])


def model_in(checkpoint: Checkpoint, description: Description | None = None, quantize: str = "") -> LanguageModel:
    """Load the language model from a checkpoint of `finetune`. Only its run's `description` has the data's name."""
    description = description or checkpoint.description
    module, trained = weights.read_language_module(checkpoint, quantize)
    module.config = replace(module.config, label_temperature=checkpoint.label_temperature)
    tokenizer = Tokenizer.from_folder(weights.model_folder(checkpoint))
    model = LanguageModel(module, tokenizer, description.identity.title)
    model.provenance = _provenance(checkpoint, description)
    model.stages = stages_of(checkpoint)
    if trained is not None:
        base = weights.model_folder(checkpoint)
        model.adapter = MergedAdapter.within(module, base, trained, read_config(base).new_tokens, model.provenance.base)
    return model


def stages_of(checkpoint: Checkpoint | None) -> tuple[Stage, ...]:
    """Return what the folder of a checkpoint's run knows of the data, if it is still in that folder."""
    held_out = HeldOut.read(checkpoint.run) if checkpoint else None
    return (Stage(held_out),) if held_out else ()


def _provenance(checkpoint: Checkpoint, description: Description) -> Provenance:
    return Provenance.of_run(description, History(checkpoint.history()), checkpoint.state.step)

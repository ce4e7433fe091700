"""What differs between fine-tuning GPT-2 and training any module: how it is built, stored and sampled."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..data.conversations import TurnFormat
from ..errors import Error
from ..files import Content, file_content
from ..generation.chat import Conversation, answer
from ..generation.decode import joined, write
from ..generation.sampling import Sampling
from ..model.config import Config
from ..model.folder import load_module, model_files
from ..model.gpt2 import GPT2
from ..model.grow import grow_into
from ..model.lora import add_lora
from ..runtime.worker import Worker
from ..settings import Settings
from ..tensorfile import TensorFile, tensor_content
from ..tokenizer import Tokenizer
from .checkpoints import publish
from .objectives import NextToken, NextTokenAndChoice, Objective, UserLoss

BASE, ADAPTER, STATE, PRETRAINED = "base", "adapter.safetensors", "state.safetensors", "pretrained"
_SAMPLE_TOKENS = 40


class Task(Protocol):
    def build(self, worker: Worker, settings: Settings, checkpoint: Path | None) -> Objective:
        """The module on the worker's device, with the checkpoint's weights if there is one."""

    def files(self) -> Any:
        """A context manager that gives the files that hold the weights in a checkpoint, by name."""

    def base_files(self) -> dict[str, Content]:
        """What every checkpoint needs but none changes."""

    def sample(self, worker: Worker, settings: Settings) -> tuple[str, str] | None:
        """A prompt, and what the model makes of it."""


@dataclass
class TextTask:
    start: Path | GPT2 | None
    """The pretrained model, or None if the run's folder has what is needed."""
    config: Config
    tokenizer: Tokenizer
    chats: bool = False

    def build(self, worker: Worker, settings: Settings, checkpoint: Path | None) -> Objective:
        stored = checkpoint and (checkpoint.parents[1] / BASE if settings.lora else checkpoint)
        module = self._grown(self.start or stored, settings.seed, copied=worker.in_caller)
        objective = text_objective(worker, module, settings)
        self._module, self._adapted = module, bool(settings.lora)
        if settings.lora and checkpoint:
            restore(checkpoint / ADAPTER, _trainable(module))
        return objective

    def _grown(self, start: Path | GPT2 | None, seed: int, copied: bool) -> GPT2:
        assert start is not None
        module = load_module(start) if isinstance(start, Path) else copy_on_cpu(start) if copied else start
        grow_into(module.float().requires_grad_(), self.config, seed)
        return module

    def write_base(self, run: Path, seed: int) -> None:
        publish(run / BASE, model_files(self._grown(self.start, seed, copied=True), self.tokenizer), {})

    @contextmanager
    def files(self) -> Iterator[dict[str, Content]]:
        if self._adapted:
            yield {ADAPTER: tensor_content(_trainable(self._module))}
        else:
            yield model_files(self._module, self.tokenizer)

    def base_files(self) -> dict[str, Content]:
        return model_files(self._module, self.tokenizer) if self._adapted else {}

    def sample(self, worker: Worker, settings: Settings) -> tuple[str, str] | None:
        if settings.prompt is False:
            return None
        prompt = settings.prompt if isinstance(settings.prompt, str) else ""
        module, sync = self._module.eval(), worker.sync if worker.compiles else None
        sampling = Sampling(_SAMPLE_TOKENS, seed=settings.seed)
        if self.chats:
            turn_format = TurnFormat(self.tokenizer, self.config.speakers, self.config.segments)
            return prompt + "\n", "".join(answer(module, turn_format, Conversation(), prompt, sampling, 1, sync))
        pieces = write(module, self.tokenizer, [(self.tokenizer.encode(prompt), None)], sampling, sync=sync)
        return prompt, joined(pieces, 1)[0]


def text_objective(worker: Worker, module: GPT2, settings: Settings) -> NextToken:
    """Make `module` ready to train, on the worker's device."""
    module.set_dropout(settings.dropout)
    if settings.lora:
        add_lora(module, settings.lora, settings.seed)
    return (NextTokenAndChoice if module.config.head == "double" else NextToken)(worker, worker.move(module), settings)


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


@dataclass
class ModuleTask:
    module: nn.Module
    loss: Callable[[Any, Any], Any]

    def build(self, worker: Worker, settings: Settings, checkpoint: Path | None) -> Objective:
        if worker.in_caller:
            self.module = copy_on_cpu(self.module)
        if checkpoint:
            restore(checkpoint / STATE, state_of(self.module))
        return UserLoss(worker.move(self.module), self.loss)

    @contextmanager
    def files(self) -> Iterator[dict[str, Content]]:
        """The state dict, to resume from exactly, and the class's own files if it has a way to save and load them."""
        files = {STATE: tensor_content(state_of(self.module))}
        with tempfile.TemporaryDirectory(prefix="gpt2nb-") as name:
            if has_own_format(self.module):
                module: Any = self.module
                if any(each.device.type == "xla" for each in module.parameters()):  # savers cannot read these
                    module = copy_on_cpu(module)
                module.save_pretrained(name)
                for path in filter(Path.is_file, Path(name).rglob("*")):
                    files[f"{PRETRAINED}/{path.relative_to(name).as_posix()}"] = file_content(path)
            yield files

    def base_files(self) -> dict[str, Content]:
        return {}

    def sample(self, worker: Worker, settings: Settings) -> None:
        return None


def has_own_format(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(type(module), "from_pretrained")


def copy_on_cpu(module: nn.Module) -> Any:
    """A deep copy that never has a second set of weights on the device."""
    memo: dict[int, Any] = {id(each): each.detach().to("cpu", copy=True) for each in module.buffers()}
    for each in module.parameters():
        memo[id(each)] = nn.Parameter(each.detach().to("cpu", copy=True), each.requires_grad)
    return copy.deepcopy(module, memo)


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The tensors of the state dict, a tied one under its first name only."""
    first = {id(each): (name, each) for name, each in reversed(module.state_dict(keep_vars=True).items())}
    return {name: each for name, each in reversed(first.values()) if isinstance(each, Tensor)}


@torch.no_grad()
def restore(path: Path, tensors: dict[str, Tensor]) -> None:
    """Overwrite `tensors` from a file, one at a time."""
    stored = TensorFile(path)
    if odd := sorted(stored.keys() ^ tensors.keys()):
        raise Error(f"{odd[0]} is in only one of this module and {path}. Pass the kind of module that was trained.")
    for name, tensor in tensors.items():
        stored.read_into(name, tensor)

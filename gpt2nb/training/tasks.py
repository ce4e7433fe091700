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

    def sample(self, worker: Worker, settings: Settings) -> str | None: ...


@dataclass
class TextTask:
    start: Path | GPT2 | None
    """The pretrained model. Not needed when there is a checkpoint."""
    config: Config
    tokenizer: Tokenizer
    chats: bool = False

    def build(self, worker: Worker, settings: Settings, checkpoint: Path | None) -> Objective:
        start = (checkpoint.parents[1] / BASE if settings.lora else checkpoint) if checkpoint else self.start
        assert start is not None
        module = load_module(start) if isinstance(start, Path) else start.float().requires_grad_()
        self.start = None
        grow_into(module, self.config, settings.seed)
        module.set_dropout(settings.dropout)
        if settings.lora:
            add_lora(module, settings.lora, settings.seed)
        if settings.lora and checkpoint:
            restore(checkpoint / ADAPTER, _trainable(module))
        self._module, self._adapted = worker.move(module), bool(settings.lora)
        return (NextTokenAndChoice if self.config.head == "double" else NextToken)(worker, module, settings)

    @contextmanager
    def files(self) -> Iterator[dict[str, Content]]:
        if self._adapted:
            yield {ADAPTER: tensor_content(_trainable(self._module))}
        else:
            yield model_files(self._module, self.tokenizer)

    def base_files(self) -> dict[str, Content]:
        return model_files(self._module, self.tokenizer) if self._adapted else {}

    def sample(self, worker: Worker, settings: Settings) -> str | None:
        if settings.prompt is False:
            return None
        prompt = settings.prompt if isinstance(settings.prompt, str) else ""
        module, sync = self._module.eval(), worker.sync if worker.compiles else None
        sampling = Sampling(_SAMPLE_TOKENS, seed=settings.seed)
        if self.chats:
            turn_format = TurnFormat(self.tokenizer, self.config.speakers, self.config.segments)
            return prompt + "\n" + "".join(answer(module, turn_format, Conversation(), prompt, sampling, 1, sync))
        return prompt + joined(write(module, self.tokenizer, [(self.tokenizer.encode(prompt), None)], sampling, sync=sync), 1)[0]


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


@dataclass
class ModuleTask:
    module: nn.Module
    loss: Callable[[Any, Any], Any]

    def build(self, worker: Worker, settings: Settings, checkpoint: Path | None) -> Objective:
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

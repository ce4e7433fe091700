"""`load`, and the `LanguageModel` that it gives."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..data.conversations import TurnFormat
from ..display import Card, Shown, counted, size
from ..errors import Error, notice
from ..generation import scoring
from ..generation.chat import Conversation, answer, sentences
from ..generation.decode import Prompt, joined, write
from ..generation.products import decoding
from ..generation.sampling import Sampling
from ..model.folder import load_module, save_folder
from ..model.gpt2 import GPT2
from ..model.grow import grow_vocabulary
from ..model.hub import Name, fetch
from ..runtime.detect import detect
from ..runtime.launch import run_on
from ..runtime.target import choose_target
from ..runtime.worker import Worker
from ..tokenizer import Tokenizer
from ..training.saving import RUN_FILE

_USUAL_REPLY = 20  # tokens


def load(name_or_folder: Name) -> "LanguageModel":
    """A model by its name on the Hugging Face Hub, from a folder that `save` or transformers wrote, or a run's best."""
    if is_run_folder(name_or_folder):
        from .run import open_run

        return open_run(name_or_folder).model  # type: ignore[no-any-return]
    folder = fetch(name_or_folder)
    return LanguageModel(load_module(folder), Tokenizer.from_folder(folder), Path(name_or_folder).resolve().name)


def is_run_folder(name: Any) -> bool:
    if not isinstance(name, str | os.PathLike):
        return False
    folder = Path(name).expanduser()
    return (folder / RUN_FILE).is_file() and not (folder / "config.json").is_file()


class LanguageModel(Shown):
    """A GPT-2 with its tokenizer. `module` stays on the CPU; a GPU holds a copy only for the length of a call."""

    def __init__(self, module: GPT2, tokenizer: Tokenizer, name: str = "model") -> None:
        if len(tokenizer) > module.config.vocab_size:
            raise Error(
                f"The tokenizer has {len(tokenizer):,} tokens, but the model only {module.config.vocab_size:,}. "
                "Use the tokenizer that was saved with these weights."
            )
        self.module, self.tokenizer, self.name = module, tokenizer, name
        self.conversation = Conversation()
        self._trained_on: Any = None  # so that the playground can mark what is copied

    def generate(
        self, prompt: str | Sequence[str] = "", *, samples: int | None = None, device: str | None = None, **options: Any
    ) -> Any:
        """The new text alone: a string for a string, a list for a list. With `samples`, each is a list of so many.

        The options are `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `repetition_penalty`, `stop`
        and `seed`.
        """
        sampling, each = Sampling.of(options), _at_least_one(1 if samples is None else samples, "samples")
        prompts = [self._prompt(text) for text in sentences(prompt, "prompt") for _ in range(each)]
        if device in ("xla", "tpu"):
            work = self.module, self.tokenizer, prompts, sampling
            texts = run_on(choose_target(device, 1), _generate_on_worker, work, seed=int(torch.randint(2**31, ())))[0]
        else:
            with self._running(device, len(prompts), sampling.max_new_tokens) as module:
                texts = joined(write(module, self.tokenizer, prompts, sampling), len(prompts))
        results: list[Any] = texts if samples is None else [texts[i : i + each] for i in range(0, len(texts), each)]
        return results[0] if isinstance(prompt, str) else results

    def stream(self, prompt: str = "", *, device: str | None = None, **options: Any) -> Iterator[str]:
        """What `generate` would give, piece by piece as it is written."""
        sampling, prompts = Sampling.of(options), [self._prompt(prompt)]

        def pieces() -> Iterator[str]:
            with self._running(device, 1, sampling.max_new_tokens) as module:
                yield from (piece for _, piece in write(module, self.tokenizer, prompts, sampling))

        return pieces()

    def chat(
        self,
        message: str,
        *,
        persona: str | Sequence[str] | None = None,
        reset: bool = False,
        best_of: int = 1,
        device: str | None = None,
        **options: Any,
    ) -> str:
        """The reply to `message`, which joins `conversation`. `best_of` samples several and keeps the top by `rank`."""
        conversation = Conversation(self.conversation.persona if persona is None else persona)
        conversation.turns = [] if reset else self.conversation.turns
        reply = "".join(self._reply(conversation, message, best_of, device, **options)).rstrip()
        self.conversation.persona, self.conversation.turns = conversation.persona, conversation.turns
        return reply

    def rank(
        self,
        history: str | Sequence[str],
        candidates: Sequence[str],
        *,
        persona: str | Sequence[str] | None = None,
        device: str | None = None,
    ) -> list[float]:
        """One score for each candidate reply to the last turn of `history`, in the order given. Higher is better."""
        turns, replies = sentences(history, "history"), sentences(candidates, "candidates")
        about = sentences(persona, "persona")
        self._warn_if_unfit_to_rank()
        with self._running(device) as module:
            return [scoring.reply_score(module, self._turn_format, about, turns, reply) for reply in replies]

    def perplexity(self, text: str, stride: int | None = None, *, device: str | None = None) -> float:
        """Per predicted token. A `stride` below the model's window gives tokens more context, and takes longer."""
        with self._running(device) as module:
            return scoring.perplexity(module, self.tokenizer.encode(text), stride)

    def add_tokens(self, tokens: str | Sequence[str]) -> list[int]:
        """Make each string one token, and return their ids. The model says the same as before until it is trained."""
        wanted = sentences(tokens, "tokens")
        if not all(wanted):
            raise Error("A token cannot be an empty string.")
        self.tokenizer = self.tokenizer.with_tokens(wanted)
        grow_vocabulary(self.module, len(self.tokenizer))
        return [self.tokenizer.encode(token)[0] for token in wanted]

    def save(self, folder: Name) -> Path:
        """Write a folder that `load` and transformers open."""
        path = Path(folder).expanduser()
        save_folder(path, self.module, self.tokenizer)
        return path

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trained_on": None}

    def _reply(
        self, conversation: Conversation, message: str, best_of: int = 1, device: str | None = None, **options: Any
    ) -> Iterator[str]:
        sampling = Sampling.of(options)
        if not isinstance(message, str):
            raise Error(f"A message is one string, not {type(message).__name__}.")
        if _at_least_one(best_of, "best_of") > 1:
            self._warn_if_unfit_to_rank()
        with self._running(device, best_of, min(sampling.max_new_tokens, _USUAL_REPLY)) as module:
            yield from answer(module, self._turn_format, conversation, message, sampling, best_of)

    @property
    def _turn_format(self) -> TurnFormat:
        return TurnFormat(self.tokenizer, self.module.config.speakers, self.module.config.segments)

    def _prompt(self, text: str) -> Prompt:
        return self.tokenizer.encode(text), None

    def _warn_if_unfit_to_rank(self) -> None:
        head, remedy = self.module.multiple_choice_head, "Train one with finetune(model, dialogues, head='double')."
        if head is None:
            problem = "This model has no trained ranking head, so replies are scored by their mean log-probability."
        elif not self.module.config.segments and not head.summary.bias.any():  # as transformers initialises it
            problem = "This model's ranking head looks untrained, so its scores mean nothing."
        else:
            return
        notice(f"{problem} {remedy}")

    @contextmanager
    def _running(self, device: str | None, rows: int = 0, tokens: int = 0) -> Iterator[GPT2]:
        """The module to compute with: in eval mode, on the device, and if `rows` are to be decoded, ready for that."""
        if device in ("xla", "tpu"):
            raise Error(f"Only `generate` runs on device={device!r}. Leave `device` out to use this machine's CPU.")
        module, runtime = self.module, choose_target(device, 1, detect()).runtime if device else detect()
        weights, home = sum(each.nbytes for each in module.parameters()), module.transformer.wte.weight.device.type
        usable = home == "cpu" and runtime.kind in ("cuda", "mps") and not runtime.fix and 1.3 * weights < runtime.free
        place = device or (runtime.kind if usable else home)
        modes = [(each, each.training) for each in module.modules()]
        moved = {id(p): nn.Parameter(p.detach().to(place), False) for p in module.parameters()} if place != home else {}
        try:
            module = copy.deepcopy(module.eval(), dict(moved)) if moved else module.eval()
            with decoding(module, rows, tokens, runtime.host.free) if rows else nullcontext(module) as ready:
                yield ready
        finally:
            for each, training in modes:
                each.training = training
            for parameter in moved.values():  # freed even while a traceback holds the copy
                parameter.data = parameter.new_empty(0)
            if moved and place != "cpu":
                torch.get_device_module(place).empty_cache()

    def _card(self) -> Card:
        config, weights = self.module.config, list(self.module.parameters())
        rows = [
            ("weights", f"{sum(each.numel() for each in weights):,}, {size(sum(each.nbytes for each in weights))}"),
            ("shape", f"{counted(config.n_layer, 'block')} of width {config.n_embd:,}"),
            ("tokens", f"{config.n_positions:,} at a time, {len(self.tokenizer):,} different ones"),
        ]
        return Card(f"LanguageModel: {self.name}", rows + [("heads", "language and ranking")] * (config.head != "lm"))


def _at_least_one(count: Any, name: str) -> int:
    if not isinstance(count, int) or count < 1:
        raise Error(f"{name} must be a whole number, 1 or more, not {count!r}.")
    return count


def _generate_on_worker(
    worker: Worker, module: GPT2, tokenizer: Tokenizer, prompts: list[Prompt], sampling: Sampling
) -> list[str]:
    return joined(write(worker.move(module).eval(), tokenizer, prompts, sampling, sync=worker.sync), len(prompts))

"""A `LanguageModel`: what `load` and a run give."""

import os
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from ..data.conversations import TurnFormat
from ..data.corpus import Corpus, read
from ..data.loading import Data
from ..data.templated import turn_format
from ..display import Card, Shown, counted, size
from ..errors import Error, notice
from ..files import Name
from ..generation import inside, scoring
from ..generation.chat import Conversation, answer, sentences
from ..generation.decode import Prompt, joined, write
from ..generation.placing import last_read, placed
from ..generation.sampling import PLAIN, Sampling
from ..model.base import CausalModel
from ..model.folder import save_folder
from ..model.grow import add_new_tokens
from ..runtime.backends import needs_worker
from ..runtime.choice import choose_backend
from ..runtime.launch import run_on
from ..runtime.worker import Worker
from ..tokenizer import Tokenizer
from .sharing import Provenance, companions, destination

_USUAL_REPLY = 20  # tokens


class LanguageModel(Shown):
    """A model with its tokenizer. `module` stays on the CPU; a GPU keeps a copy until training needs the room."""

    trained_on: Data | None = None
    """So that the playground can mark what is copied."""
    provenance = Provenance()
    """For the model card."""

    def __init__(self, module: CausalModel, tokenizer: Tokenizer, name: str = "model") -> None:
        if len(tokenizer) > module.config.vocab_size:
            raise Error(
                f"The tokenizer has {len(tokenizer):,} tokens, but the model only {module.config.vocab_size:,}. "
                "Use the tokenizer that was saved with these weights."
            )
        self.module, self.tokenizer, self.name = module, tokenizer, name
        self.conversation = Conversation()

    def generate(
        self, prompt: str | Sequence[str] = "", *, samples: int | None = None, device: str | None = None, **options: Any
    ) -> Any:
        """The new text alone: a string for a string, a list for a list. With `samples`, each is a list of so many.

        The options are `max_new_tokens`, `min_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `no_repeat_ngram_size`, `stop` and `seed`. On a CPU, `precision="fp16"` is faster.
        """
        sampling, each = Sampling.of(options), _at_least_one(1 if samples is None else samples, "samples")
        prompts = [Prompt.of(text, self.tokenizer) for text in sentences(prompt, "prompt") for _ in range(each)]
        if needs_worker(device):
            work = self.module, self.tokenizer, prompts, sampling
            texts = run_on(choose_backend(device, 1), _generate_on_worker, work, seed=int(torch.randint(2**31, ())))[0]
        else:
            with placed(self.module, device, len(prompts), sampling.max_new_tokens, sampling.precision) as module:
                texts = joined(write(module, self.tokenizer, prompts, sampling), len(prompts))
        results: list[Any] = texts if samples is None else [texts[i : i + each] for i in range(0, len(texts), each)]
        return results[0] if isinstance(prompt, str) else results

    def stream(self, prompt: str = "", *, device: str | None = None, **options: Any) -> Iterator[str]:
        """What `generate` would give, piece by piece as it is written."""
        sampling, prompts = Sampling.of(options), [Prompt.of(prompt, self.tokenizer)]

        def pieces() -> Iterator[str]:
            with placed(self.module, device, 1, sampling.max_new_tokens, sampling.precision) as module:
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
        reply = "".join(self.stream_reply(conversation, message, best_of, device, **options)).rstrip()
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
        with placed(self.module, device) as module:
            return [scoring.reply_score(module, self._turn_format, about, turns, reply) for reply in replies]

    def perplexity(self, text: str | Path | Corpus, stride: int | None = None, *, device: str | None = None) -> float:
        """Per predicted token. A `stride` below the model's window gives tokens more context, and takes longer."""
        if isinstance(text, os.PathLike | Corpus):
            text = self.tokenizer.decode([self.tokenizer.eos_id]).join(text if isinstance(text, Corpus) else read(text))
        elif isinstance(text, str) and os.path.isfile(text):
            notice(f"This scores the string {text!r}. To score the file of that name, pass Path({text!r}).")
        with placed(self.module, device) as module:
            return scoring.perplexity(module, self._opened(text), stride)

    def tokens(self, text: str) -> list[str]:
        """One piece for each token. They join to `text`: a character that spans several is in the last of them."""
        return self.tokenizer.pieces(self.tokenizer.encode(text))

    def next_tokens(
        self, prompt: str = "", k: int = 10, *, device: str | None = None, **options: Any
    ) -> list[tuple[str, float]]:
        """The `k` likeliest next pieces, with their probabilities.

        With no options these are the plain softmax. With any, they are what `generate` would draw from with the same
        options, so its defaults count for the others.
        """
        sampling, count = Sampling.of(options) if options else PLAIN, _at_least_one(k, "k")
        ids = self._opened(prompt) or [self.tokenizer.start_id]
        with placed(self.module, device) as module:
            return inside.likeliest(
                inside.next_logits(module, self.tokenizer, ids), self.tokenizer, ids, sampling, count
            )

    def surprise(self, text: str, *, device: str | None = None) -> list[tuple[str, float]]:
        """Each predicted piece with its loss. Their mean is the log of `perplexity(text)`."""
        ids = self._opened(text)
        pieces = self.tokenizer.pieces(ids)
        with placed(self.module, device) as module:
            return [(pieces[index], loss) for index, loss in scoring.token_losses(module, ids).items()]

    def attention(self, text: str, *, device: str | None = None) -> torch.Tensor:
        """(layers, heads, tokens, tokens). Each row says how much that token takes from each one, and sums to 1."""
        with placed(self.module, device) as module:
            return inside.attention(module, self.tokenizer.encode(text))

    def inspect(self, ids: list[int]) -> inside.Inspection:
        """All that `widgets.inspector` shows."""
        with placed(self.module, None) as module:
            return inside.inspect(module, self.tokenizer, self.tokenizer.opened(ids))

    def add_tokens(self, tokens: str | Sequence[str]) -> list[int]:
        """Make each string one token, and return their ids. The model says the same as before until it is trained."""
        wanted = sentences(tokens, "tokens")
        if not all(wanted):
            raise Error("A token cannot be an empty string.")
        known, self.tokenizer = len(self.tokenizer), self.tokenizer.with_tokens(wanted)
        add_new_tokens(self.module, range(known, len(self.tokenizer)))
        return [self.tokenizer.encode(token)[0] for token in wanted]

    def save(self, folder: Name) -> Path:
        """Write a folder that `load` and transformers open, with a model card. It replaces only a model of its kind."""
        path = destination(folder)
        files = self.module.files(self.tokenizer) | companions(path, self._turn_format, self.provenance)
        save_folder(path, files, self.module.config.kind)
        return path

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trained_on": None}

    def stream_reply(
        self, conversation: Conversation, message: str, best_of: int = 1, device: str | None = None, **options: Any
    ) -> Iterator[str]:
        """`chat` in pieces, for a conversation that need not be the model's own."""
        sampling = Sampling.of(options)
        if not isinstance(message, str):
            raise Error(f"A message is one string, not {type(message).__name__}.")
        if (best_of := _at_least_one(best_of, "best_of")) > 1:
            self._warn_if_unfit_to_rank()
        tokens = min(sampling.max_new_tokens, _USUAL_REPLY)
        with placed(self.module, device, best_of, tokens, sampling.precision) as module:
            prefix = last_read(self.module, sampling.precision) if module.device.type == "cpu" else None
            yield from answer(module, self._turn_format, conversation, message, sampling, best_of, prefix=prefix)

    @property
    def _turn_format(self) -> TurnFormat:
        return turn_format(self.tokenizer, self.module.speakers, self.module.segments)

    def _opened(self, text: str) -> list[int]:
        return self.tokenizer.opened(self.tokenizer.encode(text))

    def _warn_if_unfit_to_rank(self) -> None:
        head, remedy = self.module.ranking_head, "Train one with finetune(model, dialogues, head='double')."
        if head is None:
            problem = "This model has no trained ranking head, so replies are scored by their mean log-probability."
        elif not self.module.segments and not head.bias.any():  # as transformers initialises it
            problem = "This model's ranking head looks untrained, so its scores mean nothing."
        else:
            return
        notice(f"{problem} {remedy}")

    def _card(self) -> Card:
        config, weights = self.module.config, list(self.module.parameters())
        rows = [
            ("weights", f"{sum(each.numel() for each in weights):,}, {size(sum(each.nbytes for each in weights))}"),
            ("shape", f"{counted(config.n_layer, 'block')} of width {config.n_embd:,}"),
            ("tokens", f"{config.n_positions:,} at a time, {len(self.tokenizer):,} different ones"),
        ]
        if self.module.ranking_head is not None:
            rows.append(("heads", "language and ranking"))
        return Card(f"LanguageModel: {self.name}", rows)


def _at_least_one(count: object, name: str) -> int:
    if not isinstance(count, Integral) or int(count) < 1:
        raise Error(f"{name} must be a whole number, 1 or more, not {count!r}.")
    return int(count)


def _generate_on_worker(
    worker: Worker, module: CausalModel, tokenizer: Tokenizer, prompts: list[Prompt], sampling: Sampling
) -> list[str]:
    worker.set_precision("fp32")
    return joined(write(worker.move(module).eval(), tokenizer, prompts, sampling, sync=worker.sync), len(prompts))

"""`LanguageModel`: a model with its tokenizer, as `load` and a run give it."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..batching.tokens import encode_long, tokenize
from ..batching.turn_format import ChatHistory
from ..data.corpus import read
from ..data.loading import Data, is_a_path
from ..display import Card, Shown, counted, shortened, size
from ..errors import STOPPED_SAVING, Error, notice, stoppable
from ..files import Name
from ..generation import asking, inside, scoring
from ..generation.asker import Asker, report_unfinished, sentences
from ..generation.chat import Conversation, answer
from ..generation.decode import Prompt, joined, require_feasible, write
from ..generation.device import last_read, placed
from ..generation.sampling import PLAIN, Sampling
from ..generation.window import visible_part
from ..model.adapters import MergedAdapter
from ..model.base import CausalModel
from ..model.folder import model_files, save_folder
from ..model.grow import add_new_tokens
from ..model.meta import shapes_of
from ..runs.held_out import Stage
from ..settings import checked, whole
from ..tokenizer import Tokenizer
from . import questions as many
from .computing import computed
from .sharing import Provenance, companions, destination, saved_dtype

_STOPPED_WRITING = "Stopped, and the text so far was not kept. Run the cell again, perhaps with fewer max_new_tokens."
_SHOWN_CHARACTERS = 160


class LanguageModel(Shown):
    """A model with its tokenizer. `module` stays on the CPU; a GPU keeps a copy until training needs the room."""

    trained_on: Data | None = None
    """The training data, in which the playground looks for copied text. It is never pickled."""
    stages: tuple[Stage, ...] = ()
    """The runs that made it, from which a later one learns what it has seen. They are never pickled either."""
    adapter: MergedAdapter | None = None
    """The LoRA adapter that was merged into it, if there was one."""
    provenance = Provenance()
    """Where the model came from, for its card."""

    def __init__(self, module: CausalModel, tokenizer: Tokenizer, name: str = "model") -> None:
        if len(tokenizer) > module.config.vocab_size:
            raise Error(
                f"The tokenizer has {len(tokenizer):,} tokens, but the model only {module.config.vocab_size:,}. "
                "Use the tokenizer that was saved with these weights."
            )
        self.module = module
        self.tokenizer = tokenizer
        self.name = name
        self.conversation = Conversation()

    @stoppable(_STOPPED_WRITING)
    def generate(
        self, prompt: str | Sequence[str] = "", *, samples: int | None = None, device: str | None = None, **options: Any
    ) -> Any:
        """Continue a prompt, and return the new text alone: a string for a string, and a list for a list.

        With `samples`, each text becomes a list of so many. The options are `max_new_tokens`, `min_new_tokens`,
        `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `repetition_penalty`, `no_repeat_ngram_size`, `stop` and
        `seed`. On a CPU, `precision="fp16"` is faster.
        """
        sampling = Sampling.of(options)
        count = 1 if samples is None else checked("samples", samples, whole)
        given = sentences(prompt, "prompt")
        require_feasible(len(given) * count, sampling.max_new_tokens)
        prompts = []
        for text in given:
            prompts += [Prompt.of(text, self.tokenizer)] * count
        self._report_cut([prompt.ids for prompt in prompts[::count]])
        work = partial(_continuations, tokenizer=self.tokenizer, prompts=prompts, sampling=sampling)
        rows = len(prompts)
        texts = computed(
            self.module, work, rows, device, rows=rows, tokens=sampling.max_new_tokens, precision=sampling.precision
        )
        results: list[Any] = texts if samples is None else [texts[i : i + count] for i in range(0, len(texts), count)]
        return results[0] if isinstance(prompt, str) else results

    def stream(self, prompt: str = "", *, device: str | None = None, **options: Any) -> Iterator[str]:
        """Return what `generate` would, as pieces that arrive while it is written."""
        sampling = Sampling.of(options)
        prompts = [Prompt.of(prompt, self.tokenizer)]
        self._report_cut([prompts[0].ids])

        def pieces() -> Iterator[str]:  # apart, so that a bad option fails at the call and not at the first piece
            with (
                stoppable("Stopped. The pieces so far have been given. Run the cell again to start over."),
                placed(self.module, device, 1, sampling.max_new_tokens, sampling.precision) as module,
            ):
                yield from (piece for _, piece in write(module, self.tokenizer, prompts, sampling))

        return pieces()

    @stoppable("Stopped, and the conversation is as it was. Run the cell again to send the message.")
    def chat(
        self,
        message: str,
        *,
        persona: str | Sequence[str] | None = None,
        reset: bool = False,
        best_of: int = 1,
        device: str | None = None,
        thinking: bool | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        history: bool | None = None,
        **options: Any,
    ) -> str:
        """Return the reply to `message`, and add both to `conversation`.

        `best_of` samples several replies and keeps the one that `rank` puts first. `thinking` turns a model's
        reasoning on or off. What it thought is in `conversation.reasoning`. `tools` are the schemas of those that it
        may call, and `history` says whether it reads the earlier turns. What is left out is as the model was taught.
        """
        conversation = Conversation(self.conversation.persona if persona is None else persona)
        conversation.turns = [] if reset else self.conversation.turns
        options |= {"thinking": thinking, "tools": tools, "history": history}
        reply = "".join(self.stream_reply(conversation, message, best_of, device, **options)).rstrip()
        vars(self.conversation).update(vars(conversation))  # only now, so that a failed call changes nothing
        return reply

    @stoppable(_STOPPED_WRITING)
    def ask(
        self,
        questions: str | Sequence[str],
        *,
        choices: Sequence[str] | None = None,
        persona: str | Sequence[str] | None = None,
        device: str | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        **options: Any,
    ) -> Any:
        """Answer each question as `chat` would after a reset: a string for a string, and a list for a list.

        It is greedy unless you pass a `temperature`, and leaves `conversation` alone. With `choices`, each answer is
        the one of them that the model is likeliest to give.
        """
        asker = self.asker(options | {"tools": tools}, greedy=True)
        histories = self._histories(asker, questions, persona)
        if choices is None:
            found = many.answers(self.module, asker, histories, device)
        else:
            allowed = many.checked_choices(choices, asker, options, self.labels)
            found = list(map(many.likeliest, many.probabilities(self.module, asker, histories, allowed, device, None)))
        return found[0] if isinstance(questions, str) else found

    @property
    def labels(self) -> list[str]:
        """The replies that it was taught to choose among, sorted. There are none unless it is a classifier."""
        return list(self.module.config.labels)

    @stoppable()
    def probabilities(
        self,
        questions: str | Sequence[str],
        choices: Sequence[str] | None = None,
        *,
        persona: str | Sequence[str] | None = None,
        device: str | None = None,
        **options: Any,
    ) -> Any:
        """Return how likely each of the `choices`, by default the `labels`, is as the answer. They add up to 1.

        It is a dict for a string, and a list of dicts for a list. The options are those of `ask`.
        """
        if choices is None and not self.labels:
            raise Error("This model has no labels, as it was not tuned as a classifier. Pass choices=['yes', 'no'].")
        asker = self.asker(options, greedy=True)
        allowed = many.checked_choices(self.labels if choices is None else choices, asker, options, self.labels)
        found = many.probabilities(self.module, asker, self._histories(asker, questions, persona), allowed, device)
        return found[0] if isinstance(questions, str) else found

    def asker(self, options: dict[str, Any] | None = None, greedy: bool = False) -> Asker:
        """Return how the model is asked, under the options of one call."""
        return Asker.of(self.module.config, self.tokenizer, options, greedy=greedy)

    def _histories(
        self, asker: Asker, questions: str | Sequence[str], persona: str | Sequence[str] | None
    ) -> list[ChatHistory]:
        instructions = self.conversation.persona if persona is None else sentences(persona, "persona")
        return [asker.history(instructions, [each]) for each in sentences(questions, "questions")]

    @stoppable()
    def rank(
        self,
        history: str | Sequence[str],
        candidates: Sequence[str],
        *,
        persona: str | Sequence[str] | None = None,
        device: str | None = None,
    ) -> list[float]:
        """Return a score for each candidate reply to the last turn of `history`, in order. Higher is better."""
        asker = self.asker({"history": True})
        before = asker.history(sentences(persona, "persona"), sentences(history, "history"))
        replies = sentences(candidates, "candidates")
        self._warn_if_unfit_to_rank()
        with placed(self.module, device) as module:
            return [scoring.reply_score(module, asker.turns, before, reply) for reply in replies]

    @stoppable()
    def perplexity(self, text: object, stride: int | None = None, *, device: str | None = None) -> float:
        """Return the perplexity of a text, or of anything that `read` takes. A string that names a file is that file.

        A `stride` below the model's window gives tokens more context, and takes longer.
        """
        ids = self._ids_to_score(text)
        with placed(self.module, device) as module:
            return scoring.perplexity(module, ids, stride)

    def tokens(self, text: str) -> list[str]:
        """Split `text` into one piece for each token. A character that spans several tokens is in the last of them."""
        return self.tokenizer.pieces(self.tokenizer.encode(text))

    @stoppable()
    def next_tokens(
        self, prompt: str = "", k: int = 10, *, device: str | None = None, **options: Any
    ) -> list[tuple[str, float]]:
        """Return the `k` likeliest next pieces, with their probabilities.

        With no options these are the plain softmax. With any, they are what `generate` would draw from with the same
        options, so its defaults count for the others.
        """
        sampling = Sampling.of(options) if options else PLAIN
        count = checked("k", k, whole)
        ids = self.tokenizer.opened(self.tokenizer.encode(prompt)) or [self.tokenizer.start_id]
        self._report_cut([ids])
        with placed(self.module, device) as module:
            logits = inside.next_logits(module, self.tokenizer, ids)
        return inside.likeliest(logits, self.tokenizer, ids, sampling, count)

    @stoppable()
    def surprise(self, text: object, *, device: str | None = None) -> list[tuple[str, float]]:
        """Return each predicted piece with its loss. The mean loss is the log of `perplexity(text)`."""
        ids = self._ids_to_score(text).tolist()
        pieces = self.tokenizer.pieces(ids)
        with placed(self.module, device) as module:
            return [(pieces[index], loss) for index, loss in scoring.token_losses(module, ids).items()]

    @stoppable()
    def attention(self, text: str, *, device: str | None = None) -> torch.Tensor:
        """Return how much each token takes from each one, as (layers, heads, tokens, tokens). A row sums to 1."""
        with placed(self.module, device) as module:
            return inside.attention(module, self.tokenizer.encode(text))

    def inspect(self, ids: list[int]) -> inside.Inspection:
        """Compute all that `widgets.inspector` shows for the tokens `ids`."""
        with placed(self.module, None) as module:
            return inside.inspect(module, self.tokenizer, self.tokenizer.opened(ids))

    def add_tokens(self, tokens: str | Sequence[str]) -> list[int]:
        """Make each string one token, and return their ids. The model says the same as before until it is trained."""
        wanted = sentences(tokens, "tokens")
        if not all(wanted):
            raise Error("A token cannot be an empty string.")
        known = len(self.tokenizer)
        self.tokenizer = self.tokenizer.with_tokens(wanted)
        add_new_tokens(self.module, range(known, len(self.tokenizer)))
        return [self.tokenizer.encode(token)[0] for token in wanted]

    @stoppable(STOPPED_SAVING)
    def save(self, folder: Name, dtype: str | None = None) -> Path:
        """Write a folder that `load` and transformers open, with a model card. It replaces only what gpt2nb saved.

        `dtype="bf16"` or `"fp16"` rounds the weights to 16 bits, which halves their size.
        """
        path = destination(folder)
        files = model_files(self.module, self.tokenizer, saved_dtype(dtype, self.module))
        files |= companions(path, self.module.config, self.tokenizer, self.provenance)
        save_folder(path, files, self.module.config.kind)
        return path

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trained_on": None, "stages": (), "adapter": None}

    def stream_reply(
        self,
        conversation: Conversation,
        message: str,
        best_of: int = 1,
        device: str | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yield the reply that `chat` would give in pieces, for a conversation that need not be the model's own."""
        asker = self.asker(options)
        sampling = asker.sampling
        if not isinstance(message, str):
            raise Error(f"A message is one string, not {type(message).__name__}.")
        best_of = checked("best_of", best_of, whole)
        require_feasible(best_of, sampling.max_new_tokens)
        if best_of > 1:
            self._warn_if_unfit_to_rank()
        tokens = min(sampling.max_new_tokens, many.USUAL_REPLY)
        with placed(self.module, device, best_of, tokens, sampling.precision) as module:
            prefix = last_read(self.module, sampling.precision) if module.device.type == "cpu" else None
            is_answer = yield from answer(module, asker, conversation, message, best_of, prefix=prefix)
        report_unfinished(not is_answer)

    def _report_cut(self, prompts: Sequence[list[int]]) -> None:
        """Say so if the model cannot see the start of a prompt."""
        seen = [len(visible_part(ids, self.module.window, self.tokenizer)) for ids in prompts]
        cut = [count for count, ids in zip(seen, prompts) if count < len(ids)]
        if cut:
            notice(
                f"The start of {counted(len(cut), 'prompt')} is left out: of a text that fills its window, "
                f"the model reads only the last {cut[0]:,} tokens."
            )

    def _ids_to_score(self, source: object) -> np.ndarray:
        """Return the ids of a text or of data: after a BOS if the model expects one, and with no EOS at the end."""
        tokenizer = self.tokenizer
        if isinstance(source, str) and not is_a_path(source):
            ids = encode_long(source, tokenizer)
            opening = tokenizer.opened(ids[:1].tolist())
            return np.concatenate([np.array(opening, ids.dtype), ids[1:]])
        ids = tokenize(read(source), tokenizer).ids
        # A corpus begins with the start token. It ends with EOS and, if that is another token, the start token again.
        first = 1 if tokenizer.bos_id is None else 0
        closing = 1 if tokenizer.start_id == tokenizer.eos_id else 2
        return ids[first:-closing]

    def _warn_if_unfit_to_rank(self) -> None:
        head = self.module.ranking_head
        if head is None:
            problem = "This model has no trained ranking head, so replies are scored by their mean log-probability."
        elif not self.module.segments and not head.bias.any():  # as transformers initialises it
            problem = "This model's ranking head looks untrained, so its scores mean nothing."
        else:
            return
        notice(f"{problem} Train one with finetune(model, dialogues, head='double').")

    def _card(self) -> Card:
        config = self.module.config
        held = size(sum(each.nbytes for each in self.module.parameters()))
        bits = f" in {config.quantize or config.dtype}" if config.is_low_precision else ""
        rows = [
            ("weights", f"{shapes_of(config).total:,}, {held}{bits}"),
            ("shape", f"{counted(config.n_layer, 'block')} of width {config.n_embd:,}"),
            ("tokens", f"{config.n_positions:,} at a time, {len(self.tokenizer):,} different ones"),
        ]
        if self.module.ranking_head is not None:
            rows.append(("heads", "language and ranking"))
        if config.labels:
            rows.append(("labels", f"{len(config.labels):,}: {shortened(', '.join(config.labels), _SHOWN_CHARACTERS)}"))
        if config.persona:
            rows.append(("persona", shortened(config.persona, _SHOWN_CHARACTERS)))
        return Card(f"LanguageModel: {self.name}", rows)


def _continuations(
    module: CausalModel, tokenizer: Tokenizer, prompts: list[Prompt], sampling: Sampling, sync: asking.Sync = None
) -> Iterator[tuple[int, str]]:
    return enumerate(joined(write(module, tokenizer, prompts, sampling, sync=sync), len(prompts)))

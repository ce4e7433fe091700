"""The decoding loop: from prompts to new tokens, and from those to text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from ..display import MiB, counted
from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer import CUT, Tokenizer
from .kv_cache import Feed, KVCache, OwnCaches, Prefix, cache_for
from .sampling import Sampling
from .window import longest_exchange, visible_part

ROWS_AT_ONCE = 16
_BATCH_BYTES = 512 * MiB
"""The memory that one batch may take beside the weights. A large model's batch may take half as much as its weights."""
_ROOM_AT_ONCE = 1024
"""The new tokens that one cache has room for, unless the prompt is longer. After those, a new cache reads it all."""
_MOST_TEXTS = 10**6  # in one call
_MOST_TOKENS = 10**8


class Prompt(NamedTuple):
    ids: list[int]
    segments: list[int] | None = None
    owes_space: bool = False
    """Whether the text ended in a space that `ids` leave out, so that the first new token must begin with one."""

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> "Prompt":
        """Tokenize a prompt, without a space at its end.

        A word's token holds the space before it, so after a space that stands alone a model expects no word.
        """
        if isinstance(text, str) and text.endswith(" ") and len(tokenizer.spaced_ids) > 1:
            return cls(tokenizer.opened(tokenizer.encode(text[:-1])), owes_space=True)
        return cls(tokenizer.opened(tokenizer.encode(text)))


class TextStream:
    """Turns ids into text as they come. It holds back half a character, and what may be the start of a stop string.

    `opens` says that no tokens come before these, and `after_space` that the first one's space is written already.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), opens: bool = False, after_space: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._opens = opens and not after_space
        self._written = " " if after_space else ""
        self._ids: list[int] = []  # since the last whole character
        self._held = ""
        self.ended = False

    def add(self, token: int, last: bool = False) -> str:
        """Take the next token, and return the text that is now certain."""
        is_end = token in self._tokenizer.end_ids
        self.ended = last or is_end
        if not is_end:
            self._ids.append(token)
        decode = self._tokenizer.decode if self._opens else self._tokenizer.continuation
        new = decode(self._ids).removeprefix(self._written)
        text = self._held + new
        stopped_at = [text.index(stop) for stop in self._stops if stop in text]
        if stopped_at:
            self.ended = True
            return text[: min(stopped_at)]
        if self.ended:
            return text.rstrip(CUT)
        if new.endswith(CUT):
            return ""
        self._ids = []
        self._opens = False
        self._written = ""
        self._held = self._possible_stop(text)
        return text.removesuffix(self._held)

    def _possible_stop(self, text: str) -> str:
        """Return the longest ending of `text` that a stop string begins with."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[start:]
        return ""


class _Draft:
    """One text that is being written."""

    def __init__(self, index: int, prompt: Prompt, seed: int, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self.index = index
        self.ids = list(prompt.ids) or [tokenizer.start_id]
        self.segments = list(prompt.segments or ())
        self.text = TextStream(tokenizer, sampling.stops, self.ids == [tokenizer.start_id], prompt.owes_space)
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._owes_space = prompt.owes_space
        self._generator = torch.Generator().manual_seed(seed)
        self._visible = list(self.ids)
        self._written = 0

    def slide(self, window: int) -> int:
        """Move the window on if it is full, and return how many tokens the model sees."""
        self._visible = visible_part(self._visible, window, self._tokenizer)
        return len(self._visible)

    def unread(self, whole: bool) -> Feed:
        """Return all that the model sees, or the newest token alone."""
        count = len(self._visible) if whole else 1
        return Feed(tuple(self._visible[-count:]), tuple(self.segments[-count:]))

    def add(self, logits: torch.Tensor, segment: int | None) -> str:
        """Draw the next token, and return the text that is now certain."""
        if self._owes_space and not self._written:
            spaced = torch.tensor(self._tokenizer.spaced_ids)
            logits = torch.full_like(logits, -torch.inf).index_copy_(0, spaced, logits[spaced])
        token = self._sampling.choose(logits, self.ids, self._written, self._tokenizer.end_ids, self._generator)
        self.ids.append(token)
        self._visible.append(token)
        self._written += 1
        if self.segments and segment is not None:
            self.segments.append(segment)
        return self.text.add(token, last=self._written == self._sampling.max_new_tokens)


@torch.no_grad()
def write(
    module: CausalModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    segment: int | None = None,
    sync: Callable[[], None] | None = None,
    prefix: Prefix | None = None,
    each_alone: bool = False,
) -> Iterator[tuple[int, str]]:
    """Yield pieces of new text, each with the index of its prompt. What a prompt draws does not depend on the others.

    New tokens get `segment`. On a device that compiles, pass its `sync`. A `prefix` carries what has been read from one
    call to the next. With `each_alone`, a seed gives each prompt what it would draw in a call of its own.
    """
    seed = random_seed() if sampling.seed is None else sampling.seed
    seeds = np.random.SeedSequence(seed).generate_state(len(prompts))
    if each_alone and sampling.seed is not None:
        seeds[:] = seeds[:1]
    if sync and (not module.takes_masks or module.config.has_experts):
        raise Error(
            f"A {module.config.kind!r} model changes its tensors' shapes with each token, which a TPU would "
            "compile anew each time. Generate on the CPU, by leaving `device` out."
        )
    fixed = module.takes_masks and (sync is not None or module.device.type != "cpu")

    def fill(cache: KVCache | OwnCaches, rows: list[_Draft], steps: int) -> Iterator[tuple[int, str]]:
        """Add up to `steps` tokens to each row."""
        for step in range(steps):
            unread = [row.unread(whole=step == 0) for row in rows]
            logits = cache.start(unread, prefix) if step == 0 else cache.feed(unread)
            if sync:
                sync()
            for row, scores in zip(rows, allowed(logits, module, tokenizer)):
                piece = "" if row.text.ended else row.add(scores, segment)
                if piece:
                    yield row.index, piece
            going = [place for place, row in enumerate(rows) if not row.text.ended]
            if not going:
                return
            if not fixed:  # a row that has ended leaves the batch
                cache.select(going)
                rows = [rows[place] for place in going]

    for batch in _batches(module, prompts, sampling.max_new_tokens):
        rows = [_Draft(index, prompts[index], int(seeds[index]), tokenizer, sampling) for index in batch]
        left = sampling.max_new_tokens
        while left and rows:  # once for each filling of the window
            lengths = [row.slide(module.window) for row in rows]
            steps = min(left, longest_exchange(module.window) - max(lengths), max(_ROOM_AT_ONCE, *lengths))
            with closing(cache_for(module, lengths, steps - 1, fixed)) as cache:
                yield from fill(cache, rows, steps)
            left -= steps
            rows = [row for row in rows if not row.text.ended]


def random_seed() -> int:
    """Draw a seed from torch's own generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(2**31, ()))


def require_feasible(texts: int, max_new_tokens: int) -> None:
    """Refuse a call that could not end in any useful time."""
    if texts > _MOST_TEXTS or texts * max_new_tokens > _MOST_TOKENS:
        raise Error(
            f"That asks for {counted(texts, 'text')} of up to {max_new_tokens:,} tokens. One call writes at most "
            f"{_MOST_TEXTS:,} texts and {_MOST_TOKENS:,} tokens. Ask for fewer samples, or lower max_new_tokens."
        )


def _batches(module: CausalModel, prompts: Sequence[Prompt], new_tokens: int) -> Iterator[range]:
    """Group neighbouring prompts, as many as fit in memory together when they are padded to the longest."""
    config = module.config
    keys_and_values = 2 * config.n_layer * config.n_embd
    while_reading = 3 * config.inner  # an MLP's activations
    bytes_a_token = (keys_and_values + while_reading) * module.dtype.itemsize
    budget = max(_BATCH_BYTES, sum(each.nbytes for each in module.parameters()) // 2)
    first = 0
    longest = 0
    for index, prompt in enumerate(prompts):
        length = min(len(prompt.ids) + new_tokens, module.window)
        longest = max(longest, length)
        rows = index - first + 1
        if rows > ROWS_AT_ONCE or (rows > 1 and rows * longest * bytes_a_token > budget):
            yield range(first, index)
            first = index
            longest = length
    if prompts:
        yield range(first, len(prompts))


def joined(pieces: Iterator[tuple[int, str]], count: int) -> list[str]:
    """Join the pieces that `write` yields into one text for each of `count` prompts."""
    texts = [""] * count
    for index, piece in pieces:
        texts[index] += piece
    return texts


def allowed(logits: torch.Tensor, module: CausalModel, tokenizer: Tokenizer) -> torch.Tensor:
    """Return `logits` on the CPU, without the spare rows of the vocabulary and with the segment tokens banned."""
    logits = logits.cpu().float()[:, : len(tokenizer)]
    if not logits.sum().isfinite():
        raise Error("The model gives NaN or infinite logits, so its weights are damaged. Train again with a lower lr.")
    logits[:, list(module.segments)] = -torch.inf
    return logits

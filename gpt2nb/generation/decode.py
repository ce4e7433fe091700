"""From prompts to new tokens, and from those to text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..display import MiB, counted
from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer import CUT, Tokenizer
from .cache import Feed, KVCache, Prefix
from .sampling import Sampling

_ROWS_AT_ONCE = 16
_BATCH_BYTES = 512 * MiB
"""What one batch may take beside the weights, or half as much as those if that is more."""
_ROOM_AT_ONCE = 1024
"""New tokens that keys and values are set aside for, unless the prompt is longer. After those, it is all read anew."""
_MOST_TEXTS, _MOST_TOKENS = 10**6, 10**8  # in one call


class Prompt(NamedTuple):
    ids: list[int]
    segments: list[int] | None = None
    owes_space: bool = False
    """Whether the text ended in a space that `ids` leave out, so that the first new token must begin with one."""

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> "Prompt":
        """A word's token holds the space before it. After a space that stands alone, a model expects no word."""
        if isinstance(text, str) and text.endswith(" ") and len(tokenizer.spaced_ids) > 1:
            return cls(tokenizer.opened(tokenizer.encode(text[:-1])), owes_space=True)
        return cls(tokenizer.opened(tokenizer.encode(text)))


class TextStream:
    """Turns ids into text as they come. It holds back half a character, and what may be the start of a stop string.

    If it `opens` a text, no tokens come before. With `after_space`, the first token's space is written already.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), opens: bool = False, after_space: bool = False
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._opens, self._written = opens and not after_space, " " if after_space else ""
        self._ids: list[int] = []
        self._held = ""
        self.ended = False

    def add(self, token: int, last: bool = False) -> str:
        """The text that is now certain."""
        is_end = token in self._tokenizer.end_ids
        self.ended = last or is_end
        if not is_end:
            self._ids.append(token)
        decode = self._tokenizer.decode if self._opens else self._tokenizer.continuation
        new = decode(self._ids).removeprefix(self._written)
        text = self._held + new
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.ended = True
            return text[: min(places)]
        if self.ended:
            return text.rstrip(CUT)
        if new.endswith(CUT):
            return ""
        self._ids, self._opens, self._written = [], False, ""
        sure = next(i for i in range(len(text) + 1) if not text[i:] or any(s.startswith(text[i:]) for s in self._stops))
        self._held = text[sure:]
        return text[:sure]


@dataclass
class _Row:
    index: int
    ids: list[int]
    segments: list[int] | None
    generator: torch.Generator
    text: TextStream
    end_ids: Sequence[int]
    first_ids: list[int] | None
    """What the first new token must be one of."""
    start: int = 0
    """Where the part that the model sees begins."""
    written: int = 0

    @classmethod
    def after(cls, prompt: Prompt, index: int, seed: int, tokenizer: Tokenizer, sampling: Sampling) -> "_Row":
        ids = list(prompt.ids) or [tokenizer.start_id]
        text = TextStream(tokenizer, sampling.stops, ids == [tokenizer.start_id], prompt.owes_space)
        generator, segments = torch.Generator().manual_seed(seed), prompt.segments and list(prompt.segments)
        first_ids = tokenizer.spaced_ids if prompt.owes_space else None
        return cls(index, ids, segments, generator, text, tokenizer.end_ids, first_ids)

    def slide(self, window: int) -> int:
        """How many tokens the model sees."""
        self.start = len(self.ids) - len(visible_part(self.ids[self.start :], window))
        return len(self.ids) - self.start

    def unread(self, whole: bool) -> Feed:
        """All that the model sees, or the newest token alone."""
        first = self.start if whole else -1
        return Feed(tuple(self.ids[first:]), tuple((self.segments or [])[first:]))

    def add(self, logits: torch.Tensor, sampling: Sampling, segment: int | None, last: bool) -> str:
        """Draw the next token, and return the text that is now certain."""
        if self.first_ids and not self.written:
            kept = torch.tensor(self.first_ids)
            logits = torch.full_like(logits, -torch.inf).index_copy_(0, kept, logits[kept])
        self.ids.append(sampling.choose(logits, self.ids, self.written, self.end_ids, self.generator))
        self.written += 1
        if self.segments and segment is not None:
            self.segments.append(segment)
        return self.text.add(self.ids[-1], last)


@torch.no_grad()
def write(
    module: CausalModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    segment: int | None = None,
    sync: Callable[[], None] | None = None,
    prefix: Prefix | None = None,
) -> Iterator[tuple[int, str]]:
    """Pieces of new text, each with the index of its prompt. Each prompt draws as it would alone in that place.

    New tokens get `segment`. On a device that compiles, pass its `sync`. A `prefix` carries what has been read from one
    call to the next.
    """
    seed = int(torch.randint(2**31, ())) if sampling.seed is None else sampling.seed
    seeds = np.random.SeedSequence(seed).generate_state(len(prompts))
    fixed = sync is not None or module.device.type != "cpu"
    for batch in _batches(module, prompts, sampling.max_new_tokens):
        rows = [_Row.after(prompts[index], index, int(seeds[index]), tokenizer, sampling) for index in batch]
        left = sampling.max_new_tokens
        while left and rows:  # once for each filling of the window
            lengths = [row.slide(module.window) for row in rows]
            steps = min(left, module.window + 1 - max(lengths), max(_ROOM_AT_ONCE, *lengths))
            with closing(KVCache(module, lengths, steps - 1, fixed)) as cache:
                for step in range(steps):
                    unread = [row.unread(whole=step == 0) for row in rows]
                    logits = cache.feed(unread) if step else cache.start(unread, prefix)
                    if sync:
                        sync()
                    left -= 1
                    for row, scores in zip(rows, allowed(logits, module, tokenizer)):
                        if not row.text.ended and (piece := row.add(scores, sampling, segment, last=not left)):
                            yield row.index, piece
                    if not (going := [place for place, row in enumerate(rows) if not row.text.ended]):
                        break
                    if not fixed:
                        cache.select(going)
                        rows = [rows[place] for place in going]
            rows = [row for row in rows if not row.text.ended]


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
    while_reading = 3 * config.inner
    bytes_a_token = (keys_and_values + while_reading) * module.output_weight.element_size()
    budget = max(_BATCH_BYTES, sum(each.nbytes for each in module.parameters()) // 2)
    first = longest = 0
    for index, prompt in enumerate(prompts):
        length = min(len(prompt.ids) + new_tokens, module.window)
        longest = max(longest, length)
        rows = index - first + 1
        if rows > _ROWS_AT_ONCE or (rows > 1 and rows * longest * bytes_a_token > budget):
            yield range(first, index)
            first, longest = index, length
    if prompts:
        yield range(first, len(prompts))


def joined(pieces: Iterator[tuple[int, str]], count: int) -> list[str]:
    texts = [""] * count
    for index, piece in pieces:
        texts[index] += piece
    return texts


def visible_part(ids: Sequence[int], window: int) -> Sequence[int]:
    """What the model sees. A full window drops its oldest quarter, so it is seldom computed anew."""
    return ids if len(ids) <= window else ids[-max(1, window * 3 // 4) :]


def allowed(logits: torch.Tensor, module: CausalModel, tokenizer: Tokenizer) -> torch.Tensor:
    """On the CPU, without the ids that are no text."""
    logits = logits.cpu().float()[:, : len(tokenizer)]
    if not logits.sum().isfinite():
        raise Error("The model gives NaN or infinite logits, so its weights are damaged. Train again with a lower lr.")
    logits[:, list(module.segments)] = -torch.inf
    return logits

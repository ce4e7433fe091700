"""From prompts to new tokens, and from those to text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer import Tokenizer
from .cache import KVCache
from .sampling import Sampling

_ROWS_AT_ONCE = 16

Prompt = tuple[list[int], list[int] | None]
"""Its ids, and their segments if it has any."""


class TextStream:
    """Turns ids into text as they come. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._ids: list[int] = []
        self._held = ""
        self.ended = False

    def add(self, token: int, last: bool = False) -> str:
        """The text that is now certain."""
        self.ended = last or token == self._tokenizer.eos_id
        if token != self._tokenizer.eos_id:
            self._ids.append(token)
        new = self._tokenizer.decode(self._ids)
        text = self._held + new
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.ended = True
            return text[: min(places)]
        if self.ended:
            return text
        if new.endswith("\ufffd"):
            return ""
        self._ids.clear()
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
    eos_id: int
    start: int = 0
    """Where the part that the model sees begins."""
    written: int = 0

    def slide(self, window: int) -> int:
        """How many tokens the model sees."""
        self.start = len(self.ids) - len(visible_part(self.ids[self.start :], window))
        return len(self.ids) - self.start

    def unread(self, whole: bool) -> tuple[list[int], list[int]]:
        """The ids and segments to feed: all that the model sees, or the newest alone."""
        first = self.start if whole else -1
        return self.ids[first:], (self.segments or [])[first:]

    def add(self, logits: torch.Tensor, sampling: Sampling, segment: int | None, last: bool) -> str:
        """Draw the next token, and return the text that is now certain."""
        self.ids.append(sampling.choose(logits, self.ids, self.written, self.eos_id, self.generator))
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
) -> Iterator[tuple[int, str]]:
    """Pieces of new text, each with the index of its prompt. Each prompt draws as it would alone in that place.

    New tokens get `segment`. On a device that compiles, pass its `sync`.
    """
    seed = int(torch.randint(2**31, ())) if sampling.seed is None else sampling.seed
    seeds = np.random.SeedSequence(seed).generate_state(len(prompts))
    fixed = sync is not None or module.device.type != "cpu"
    for first in range(0, len(prompts), _ROWS_AT_ONCE):
        rows = [
            _Row(
                index,
                list(ids) or [tokenizer.eos_id],
                segments and list(segments),
                torch.Generator().manual_seed(int(seeds[index])),
                TextStream(tokenizer, sampling.stops),
                tokenizer.eos_id,
            )
            for index, (ids, segments) in enumerate(prompts[first : first + _ROWS_AT_ONCE], first)
        ]
        left = sampling.max_new_tokens
        while left and rows:  # once for each filling of the window
            lengths = [row.slide(module.window) for row in rows]
            steps = min(left, module.window + 1 - max(lengths))
            with closing(KVCache(module, lengths, steps - 1, fixed)) as cache:
                for step in range(steps):
                    ids, segments = zip(*(row.unread(whole=step == 0) for row in rows))
                    logits = cache.feed(ids, segments if segments[0] else None)
                    if sync:
                        sync()
                    left -= 1
                    for row, scores in zip(rows, allowed(logits, module, tokenizer)):
                        if not row.text.ended and (piece := row.add(scores, sampling, segment, last=not left)):
                            yield row.index, piece
                    if all(row.text.ended for row in rows):
                        break
            rows = [row for row in rows if not row.text.ended]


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

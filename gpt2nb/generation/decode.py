"""From prompts to new tokens, and from those to text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import Error
from ..model.gpt2 import GPT2
from ..tokenizer import Tokenizer
from .cache import Cache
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
    ids: list[int]
    segments: list[int] | None
    generator: torch.Generator
    text: TextStream
    start: int = 0
    """Where the part that the model sees begins."""


@torch.no_grad()
def write(
    module: GPT2,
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
    for first in range(0, len(prompts), _ROWS_AT_ONCE):
        rows = {
            index: _Row(
                list(ids) or [tokenizer.eos_id],
                segments and list(segments),
                torch.Generator().manual_seed(int(seeds[index])),
                TextStream(tokenizer, sampling.stops),
            )
            for index, (ids, segments) in enumerate(prompts[first : first + _ROWS_AT_ONCE], first)
        }
        left = sampling.max_new_tokens
        while left and rows:
            seen = _slide(list(rows.values()), module.config.n_positions)
            steps = min(left, module.config.n_positions + 1 - max(map(len, seen)))
            marks = [row.segments[row.start :] for row in rows.values() if row.segments]
            with closing(Cache(module, [len(each) for each in seen], steps - 1, sync is not None)) as cache:
                for _ in range(steps):
                    logits = cache.feed(seen, marks or None)
                    if sync:
                        sync()
                    logits, left = _allowed(logits, module, tokenizer), left - 1
                    for scores, (index, row) in zip(logits, rows.items()):
                        if not row.text.ended:
                            row.ids.append(sampling.choose(scores, row.ids, row.generator))
                            if row.segments and segment is not None:
                                row.segments.append(segment)
                            if piece := row.text.add(row.ids[-1], last=not left):
                                yield index, piece
                    if all(row.text.ended for row in rows.values()):
                        break
                    seen, marks = [row.ids[-1:] for row in rows.values()], [each[-1:] for each in _segments(rows)]
            rows = {index: row for index, row in rows.items() if not row.text.ended}


def joined(pieces: Iterator[tuple[int, str]], count: int) -> list[str]:
    texts = [""] * count
    for index, piece in pieces:
        texts[index] += piece
    return texts


def _segments(rows: dict[int, _Row]) -> list[list[int]]:
    return [row.segments for row in rows.values() if row.segments]


def _slide(rows: list[_Row], window: int) -> list[list[int]]:
    """What the model sees of each row. A full window drops its oldest quarter, so it is seldom computed anew."""
    for row in rows:
        if len(row.ids) - row.start > window:
            row.start = len(row.ids) - max(1, window * 3 // 4)
    return [row.ids[row.start :] for row in rows]


def _allowed(logits: torch.Tensor, module: GPT2, tokenizer: Tokenizer) -> torch.Tensor:
    """On the CPU, without the ids that are no text."""
    logits = logits.cpu().float()[:, : len(tokenizer)]
    if not logits.sum().isfinite():
        raise Error("The model gives NaN or infinite logits, so its weights are damaged. Train again with a lower lr.")
    logits[:, list(module.config.segments)] = -torch.inf
    return logits

"""How likely a model finds a text, or a reply."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.rows import Rows
from ..batching.turn_format import BOT, ChatHistory, Reply, TokenSpan, TurnFormat
from ..errors import Error
from ..model.base import CausalModel
from ..model.loss import chunked_loss
from ..tokenizer import IGNORED
from .window import longest_exchange

_CHUNK = 512  # positions whose logits exist at once
_SMALL_CHUNK = 128  # the same where a cross-entropy copies them
_LONGEST_WINDOW = 8192
"""Memory grows with the window, and time with its square. So a longer one is used only if a stride asks for it."""
_MOST_TOKENS_READ = 10**9
_LONGEST_REPLY = 0.75  # of the window, so that some of the history fits before it


def _hidden(module: CausalModel, ids: Sequence[int], segments: Sequence[int] | None) -> Tensor:
    row = torch.tensor([ids], device=module.device)
    return module.hidden_states(row, segments=row.new_tensor([segments]) if segments else None)[0]


def _summed_loss(module: CausalModel, ids: Sequence[int], count: int, segments: Sequence[int] | None = None) -> float:
    """Return the summed loss of the last `count` ids, given those before them."""
    hidden = _hidden(module, ids, segments)[-count - 1 : -1]
    return float(chunked_loss(hidden, module.head, torch.tensor(ids[-count:], device=hidden.device), _CHUNK))


def _windows(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's start and end, and how many of its last tokens it scores: those that no earlier one did."""
    reached = 0
    for start in range(0, length, stride):
        end = min(start + window, length)
        count = end - max(reached, start + 1)
        if count > 0:
            yield start, end, count
        reached = end


@torch.no_grad()
def token_losses(module: CausalModel, ids: Sequence[int]) -> dict[int, float]:
    """Return, by index, the loss of each token that `perplexity` predicts: all but the first of each window."""
    losses: dict[int, float] = {}
    window = min(module.window, _LONGEST_WINDOW)
    for start, end, _ in _windows(len(ids), window, window):
        hidden = _hidden(module, ids[start:end], None)[:-1]
        targets = torch.tensor(ids[start + 1 : end], device=hidden.device)
        chunks = zip(hidden.split(_SMALL_CHUNK), targets.split(_SMALL_CHUNK))
        found = [F.cross_entropy(module.logits(part).float(), wanted, reduction="none") for part, wanted in chunks]
        losses.update(enumerate(torch.cat(found).tolist(), start + 1))
    return losses


@torch.no_grad()
def perplexity(module: CausalModel, ids: np.ndarray, stride: int | None) -> float:
    """Return the perplexity of `ids`, read in windows that start `stride` tokens apart.

    They are whole, with the last positions that `longest_input` avoids, since published figures are measured so.
    """
    if stride is not None and not (isinstance(stride, Integral) and 1 <= stride <= module.window):
        raise Error(f"stride must be a whole number from 1 to the model's window of {module.window:,}, not {stride!r}.")
    window = min(module.window, max(stride or 0, _LONGEST_WINDOW))
    stride = stride or window
    if len(ids) < 2:
        raise Error("Perplexity needs at least two tokens, as the first is not predicted. Give a longer text.")
    read = (len(ids) - window) // stride * window
    if read > _MOST_TOKENS_READ:
        raise Error(
            f"At a stride of {stride:,} the model would read {read:,} tokens, and the limit is {_MOST_TOKENS_READ:,}. "
            "Give a part of the text, or a longer stride."
        )
    total = 0.0
    predicted = 0
    for start, end, count in _windows(len(ids), window, stride):
        total += _summed_loss(module, ids[start:end].tolist(), count)
        predicted += count
    loss = total / predicted
    if math.isnan(loss) or loss >= math.log(sys.float_info.max):
        raise Error(
            f"The model's loss on this text is {loss:.4g}, which gives no finite perplexity. Its weights "
            "are damaged: load it again, or train again with a lower lr."
        )
    return math.exp(loss)


class RowScore(NamedTuple):
    """How a model does on the tokens that a row has it learn."""

    loss: float
    """Their sum."""
    targets: list[int]
    guesses: list[int]
    """The likeliest token in the place of each."""


@torch.no_grad()
def row_scores(
    module: CausalModel, rows: Rows, sync: Callable[[], None] | None = None
) -> Iterator[tuple[int, RowScore]]:
    """Yield the index of each row with its score. Short rows of like length are read together."""
    device = module.device
    for indices in [[index] for index in range(len(rows))] if sync else _of_like_length(rows):
        batch = rows.batch(indices, indices, fixed=sync is not None)
        segments = None if batch.segments is None else batch.segments.to(device)
        hidden = module.hidden_states(batch.ids.to(device), segments=segments).flatten(0, 1)
        targets = batch.targets.flatten()
        if batch.labelled is not None:  # the other positions need no logits
            hidden = hidden[batch.labelled.to(device)]
            targets = targets[batch.labelled]
        log_probs, guesses = _predictions(module, hidden, targets.clamp(min=0).to(device))
        if sync:
            sync()
        counts = (batch.targets != IGNORED).sum(1).tolist()
        by_row = (each.cpu()[targets != IGNORED].split(counts) for each in (log_probs, targets, guesses))
        for index, own_log_probs, own_targets, own_guesses in zip(indices, *by_row):
            yield index, RowScore(-float(own_log_probs.sum()), own_targets.tolist(), own_guesses.tolist())


def _predictions(module: CausalModel, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each target, and the likeliest token in its place."""
    log_probs = []
    guesses = []
    for part, wanted in zip(hidden.split(_SMALL_CHUNK), targets.split(_SMALL_CHUNK)):
        logits = module.logits(part).float()
        log_probs.append(-F.cross_entropy(logits, wanted, reduction="none"))
        guesses.append(logits.argmax(1))
    return torch.cat(log_probs), torch.cat(guesses)


def _of_like_length(rows: Rows) -> Iterator[list[int]]:
    """Group the rows, longest first, into batches of up to `_CHUNK` tokens."""
    lengths = np.diff(rows.spans)[:, 0]
    order = np.argsort(-lengths, kind="stable").tolist()
    start = 0
    while start < len(order):
        count = max(1, _CHUNK // int(lengths[order[start]]))
        yield order[start : start + count]
        start += count


@torch.no_grad()
def reply_score(module: CausalModel, turns: TurnFormat, history: ChatHistory, reply: str) -> float:
    """Return the ranking head's logit or, without that head, the reply's mean log-probability a token."""
    last_turn = history.since(turns.oldest_kept(history, 0))
    answer = turns.reply(last_turn, Reply({"role": "assistant", "content": reply})).ids
    answer = answer[: int(module.window * _LONGEST_REPLY)]
    prompt = turns.fitted(history, longest_exchange(module.window) - len(answer))
    ids, segments = turns.flatten([*prompt, TokenSpan(answer, BOT)])
    if module.ranking_head is None:
        return -_summed_loss(module, ids, len(answer), segments) / len(answer)
    return float(module.ranking_head(_hidden(module, ids, segments)[-1]))

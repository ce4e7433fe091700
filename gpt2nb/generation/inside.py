"""What goes on inside a model as it reads a text, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import Error
from ..model.base import CausalModel
from ..tokenizer import CUT, Tokenizer
from .decode import allowed
from .sampling import Sampling
from .scoring import token_losses
from .window import visible_part

# The inspector shows attention, and each layer's guesses, for so many of the last tokens.
_LAST_QUERIES = 16
_LAST_GUESSES = 6
_MOST_INSPECTED = 1024  # tokens, since one layer's attention grows with their square
_LONGEST_CHARACTER = 4  # tokens


@torch.no_grad()
def next_logits(module: CausalModel, tokenizer: Tokenizer, ids: Sequence[int]) -> Tensor:
    """Return the logits from which `generate` draws the token after `ids`, on the CPU."""
    hidden = module.hidden_states(_row(module, visible_part(ids, module.window, tokenizer)))
    return allowed(module.logits(hidden[:, -1]), module, tokenizer)[0]


def likeliest(
    logits: Tensor, tokenizer: Tokenizer, ids: Sequence[int], sampling: Sampling, count: int
) -> list[tuple[str, float]]:
    """Return up to `count` pieces that may follow `ids`, with their probabilities."""
    tokens, probabilities = sampling.distribution(logits, ids, written=0, ends=tokenizer.end_ids)
    pairs = zip(tokens[:count].tolist(), probabilities[:count].tolist())
    return [(tokenizer.continuation([token]), chance) for token, chance in pairs if chance > 0]


@torch.no_grad()
def attention(module: CausalModel, ids: Sequence[int]) -> Tensor:
    """Return the attention weights (layers, heads, T, T), on the CPU."""
    if not 1 <= len(ids) <= module.window:
        raise Error(f"attention takes a text of 1 to {module.window:,} tokens, and this one has {len(ids):,}.")
    layers: list[Tensor] = []
    module.watch_layers(_row(module, ids), lambda weights, _: layers.append(weights[0].float().cpu()))
    return torch.stack(layers)


@dataclass(frozen=True)
class Inspection:
    """All that the inspector shows of one model and one text, so that no slider has to run the model."""

    ids: list[int]
    pieces: list[str]
    losses: dict[int, float]
    """The loss of each predicted token, by its index."""
    logits: Tensor
    """The logits of the next token, as `generate` has them after the whole text."""

    attention: Tensor
    """(layers, heads, the last few tokens, the tokens that the model sees)."""
    guesses: list[list[tuple[str, float]]]
    """By layer: the likeliest piece after each of the last few tokens, and its probability."""
    length: int
    """How many tokens the whole text has. Of a long one, `ids` has only the last."""
    is_read_further_back: bool
    """Whether `logits` come from more tokens than `ids`, as in a model with a long window."""


def piece_after(tokenizer: Tokenizer, ids: Sequence[int], token: int) -> str:
    """Return the text that `token` adds after `ids`. It may complete a character, or be "" for a part of one."""
    recent = list(ids[-_LONGEST_CHARACTER:])
    before = tokenizer.continuation(recent).rstrip(CUT)
    return tokenizer.continuation([*recent, token]).removeprefix(before).rstrip(CUT)


@torch.no_grad()
def inspect(module: CausalModel, tokenizer: Tokenizer, text_ids: list[int]) -> Inspection:
    """Read what the model sees of a text, and collect each layer's attention and guesses on the way."""
    visible = visible_part(text_ids, module.window, tokenizer)
    ids = visible_part(visible, _MOST_INSPECTED, tokenizer)
    all_pieces = tokenizer.pieces(text_ids)
    pieces = all_pieces[-len(ids) :]
    if ids[0] == tokenizer.bos_id:  # which a cut text keeps
        pieces[0] = all_pieces[0]
    looks: list[Tensor] = []
    guesses: list[list[tuple[str, float]]] = []

    def watch(weights: Tensor, hidden: Tensor) -> None:
        looks.append(weights[0, :, -_LAST_QUERIES:].to("cpu", torch.float32, copy=True))
        logits = allowed(module.logits(hidden[0, -_LAST_GUESSES:]), module, tokenizer)
        probabilities, tokens = logits.softmax(1).max(1)
        ends = range(len(ids) - len(tokens) + 1, len(ids) + 1)
        best = [piece_after(tokenizer, ids[:end], token) for end, token in zip(ends, tokens.tolist())]
        guesses.append(list(zip(best, probabilities.tolist())))

    module.watch_layers(_row(module, ids), watch)
    losses = token_losses(module, ids)
    logits = next_logits(module, tokenizer, visible)
    return Inspection(ids, pieces, losses, logits, torch.stack(looks), guesses, len(text_ids), len(ids) < len(visible))


def _row(module: CausalModel, ids: Sequence[int]) -> Tensor:
    return torch.tensor([ids], device=module.device)

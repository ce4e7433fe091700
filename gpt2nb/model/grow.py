"""Giving a pretrained model more tokens or a second head, and finding the tokens that it has never learned."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ..display import counted
from ..errors import Error, notice
from ..tokenizer import Tokenizer
from .base import CausalModel
from .config import Config
from .folder import read_config
from .gpt2 import GPT2, INITIAL_STD, ChoiceHead
from .meta import meta_model
from .quantize import Matrix
from .weight_files import stored_weights

_ALIKE = 0.1
"""Rows are alike if they are closer than this share of a usual row's distance from the mean. SmolLM2's turn tokens
are 0.03 from their nearest twin in the base model, and 0.17 once it is tuned to chat."""
_ORDINARY_ROWS = 4096  # about so many are sampled to find the mean and the usual distance


@torch.no_grad()
def grow_vocabulary(module: CausalModel, size: int) -> None:
    """Give the embeddings `size` rows, if they have fewer. New tokens start as the mean embedding.

    Their logit is then the mean logit, so none is ever the likeliest token, and each takes at most 1 / vocabulary of
    the probability. Zeros or noise would win everywhere, as GPT-2's own logits lie near -100.
    """
    if size <= module.config.vocab_size:
        return
    others = [table for table in module.tables if table not in module.embeddings]
    if any(len(table.weight) == module.config.vocab_size for table in others):
        raise Error(
            f"A {module.config.kind!r} model embeds each token for every layer, and those tables cannot grow. "
            "Use one of its tokenizer's unused tokens in place of a new one."
        )
    if (bias := module.head.bias) is not None:
        grown = torch.cat([bias, bias.mean().expand(size - len(bias))])
        module.get_submodule("lm_head").bias = nn.Parameter(grown, bias.requires_grad)
    for embedding in module.embeddings:
        old = embedding.weight
        new = Matrix(old).mean_row().to(old.dtype).expand(size - len(old), -1)
        embedding.weight = nn.Parameter(torch.cat([old, new]), old.requires_grad)
        setattr(embedding, "num_embeddings" if isinstance(embedding, nn.Embedding) else "out_features", size)
    module.config = replace(module.config, vocab_size=size)


@torch.no_grad()
def add_new_tokens(module: CausalModel, ids: range) -> None:
    """Start the tokens `ids` as the mean of those before them, also where the embedding had spare rows for them."""
    if not ids:
        return
    config = module.config.with_new_tokens(ids)
    grow_vocabulary(module, config.vocab_size)
    for embedding in module.embeddings:
        embedding.weight[ids.start : ids.stop] = Matrix(embedding.weight[: ids.start]).mean_row()
    module.config = config


def missing_tokens(config: Config, tokenizer: Tokenizer) -> range:
    """Return the ids of the added tokens that have no embedding. Many published models lack some, even their EOS."""
    beyond = range(config.vocab_size, len(tokenizer))
    if not set(beyond) <= set(tokenizer.added_tokens.values()):
        raise Error(
            f"The tokenizer has {len(tokenizer):,} tokens, but the model only {config.vocab_size:,}. "
            "Use the tokenizer that was saved with these weights."
        )
    if beyond:
        notice(
            f"The model has no embedding for {counted(len(beyond), 'added token')}, so it gets the mean of the others."
        )
    return beyond


@torch.no_grad()
def grow_into(module: CausalModel, config: Config, seed: int) -> None:
    """Make `module`, which is on the CPU, a model of `config`: the same sizes, perhaps other tokens and heads."""
    generator = torch.Generator().manual_seed(seed)
    new_segments = () if module.segments else config.segments
    grow_vocabulary(module, config.vocab_size)
    if new_segments:  # they may lie in spare rows of the embedding, whose values are arbitrary
        mean = Matrix(module.output_weight[: min(new_segments)]).mean_row()
        for segment in new_segments:  # segments that start alike would tell the model nothing
            module.output_weight[segment] = mean + INITIAL_STD * torch.randn(config.n_embd, generator=generator)
    if isinstance(module, GPT2):
        _fit_head(module, config, generator)
    held = module.config
    module.config = replace(config, dtype=held.dtype, quantize=held.quantize, left_exact=held.left_exact)


def _fit_head(module: GPT2, config: Config, generator: torch.Generator) -> None:
    """Add or remove the ranking head, as `config` says."""
    if config.head == "lm":
        module.multiple_choice_head = None
    elif module.multiple_choice_head is None:
        head = ChoiceHead(config)
        # As in transformers. From a smaller start, the ranking gradient in the blocks drowns in the language one.
        head.summary.weight.normal_(0, INITIAL_STD, generator=generator)
        head.summary.bias.zero_()
        module.multiple_choice_head = head


@torch.no_grad()
def untrained_tokens(model: Path | CausalModel, tokenizer: Tokenizer, among: Collection[int]) -> range:
    """Return the shortest range of ids that holds those `among` the added tokens whose embeddings are untrained.

    Rows that never occurred all got the same updates. So they are nearly equal to one another, to zero or to the mean.
    """
    found = []
    for weight in _embeddings(model):
        added = [each for each in tokenizer.added_tokens.values() if each < len(weight)]
        unused = [*added, *range(len(tokenizer), len(weight))]
        ordinary = weight[:: max(1, len(weight) // _ORDINARY_ROWS)].float()
        mean = ordinary.mean(0)
        usual = (ordinary - mean).norm(dim=1).median()
        for token in set(among) & set(added):
            others = weight[[each for each in unused if each != token]].float()
            twins = torch.cat([others, torch.stack([mean, torch.zeros_like(mean)])])
            if (twins - weight[token].float()).norm(dim=1).min() < _ALIKE * usual:
                found.append(token)
    return range(min(found), max(found) + 1) if found else range(0)


def _embeddings(model: Path | CausalModel) -> Iterator[Tensor]:
    """Yield the token embedding and any separate output layer. Of a folder, nothing else is read."""
    if isinstance(model, CausalModel):
        yield from (each.weight.cpu() for each in model.embeddings)
        return
    meta = meta_model(read_config(model))
    stored = stored_weights(model, meta)
    for name, module in meta.named_modules():
        weight = stored.get(f"{name}.weight")
        if weight and module in meta.embeddings:
            yield weight.mapped()

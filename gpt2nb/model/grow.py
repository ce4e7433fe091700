"""Giving a pretrained model more tokens or a second head, without spoiling what it knows."""

from dataclasses import replace

import torch
from torch import nn

from .config import Config
from .gpt2 import GPT2, ChoiceHead


@torch.no_grad()
def grow_vocabulary(module: GPT2, size: int) -> None:
    """New tokens start as the mean embedding.

    Their logit is then the mean logit, so none is ever the likeliest token, and each takes at most 1 / vocabulary of
    the probability. Zeros or noise would win everywhere, as GPT-2's own logits lie near -100.
    """
    old = module.transformer.wte.weight
    if size > len(old):
        grown = torch.cat([old, old.mean(0).expand(size - len(old), -1)])
        module.transformer.wte = nn.Embedding.from_pretrained(grown, freeze=not old.requires_grad)
        module.config = replace(module.config, vocab_size=size)


@torch.no_grad()
def grow_into(module: GPT2, config: Config, seed: int) -> None:
    """Make `module`, which is on the CPU, a model of `config`: the same sizes, perhaps other tokens and heads."""
    generator = torch.Generator().manual_seed(seed)
    known = module.config.vocab_size
    grow_vocabulary(module, config.vocab_size)
    for segment in config.segments:
        if segment >= known:  # segments that start alike would tell the model nothing
            module.transformer.wte.weight[segment] += 0.02 * torch.randn(config.n_embd, generator=generator)
    if config.head == "lm":
        module.multiple_choice_head = None
    elif module.multiple_choice_head is None:
        module.multiple_choice_head = head = ChoiceHead(config)
        # As in transformers. From a smaller start, the ranking gradient in the blocks drowns in the language one.
        head.summary.weight.normal_(0, 0.02, generator=generator)
        head.summary.bias.zero_()
    module.config = config

"""`new`: a GPT-2 that knows nothing yet, with a tokenizer made for the data."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..data import vocabulary as vocabularies
from ..data.loading import load_data
from ..display import size
from ..errors import Error, stoppable
from ..model.config import LARGEST, Config
from ..model.gpt2 import GPT2
from ..model.hub import fetch
from ..model.meta import meta_model
from ..runtime.hardware.host import inspect_host
from ..settings import checked, natural, whole
from ..tokenizer import Tokenizer
from .language_model import LanguageModel

_LARGEST_VOCABULARY = 2**20


@stoppable()
def new(
    data: object,
    layers: int = 4,
    heads: int = 4,
    width: int = 128,
    context: int = 128,
    vocabulary: int | str = "characters",
    *,
    seed: int = 0,
) -> LanguageModel:
    """Make an untrained model for `data`, to pass to `finetune`. The same call gives the same model.

    `vocabulary` is "characters", a number of tokens to learn from `data` by byte-level BPE, or "gpt2" for GPT-2's own,
    which alone needs a download. `context` is the most tokens that the model reads at once.
    """
    config = Config(
        n_layer=checked("layers", layers, partial(whole, most=LARGEST["n_layer"])),
        n_embd=checked("width", width, partial(whole, most=LARGEST["n_embd"])),
        n_head=checked("heads", heads, partial(whole, most=LARGEST["n_head"])),
        n_positions=checked("context", context, partial(whole, least=2, most=LARGEST["n_positions"])),
        untrained=True,
    )
    seed = checked("seed", seed, natural)
    if width % heads:
        nearest = math.ceil(width / heads) * heads
        raise Error(f"The heads share the width equally, but {heads} does not divide {width}. Try width={nearest}.")
    tokenizer = _tokenizer(data, vocabulary)
    config = replace(config, vocab_size=len(tokenizer))
    needed = sum(each.nbytes for each in meta_model(config).parameters())
    free = inspect_host(Path("/"), os.environ).free
    if needed > free:
        raise Error(f"This model's weights take {size(needed)}, and {size(free)} is free. Lower width or layers.")
    return LanguageModel(GPT2(config).initialise(seed).eval(), tokenizer, "new")


def _tokenizer(source: object, vocabulary: object) -> Tokenizer:
    if isinstance(vocabulary, str) and vocabulary not in ("characters", "gpt2"):
        raise Error(f"vocabulary must be 'characters', 'gpt2' or a number of tokens, not {vocabulary!r}.")
    data, _ = load_data(source, None, dialogues=False)
    if vocabulary == "gpt2":
        return Tokenizer.from_folder(fetch("gpt2", weights=False))
    if vocabulary == "characters":
        return vocabularies.of_characters(data)
    allowed = partial(whole, least=vocabularies.SMALLEST, most=_LARGEST_VOCABULARY)
    return vocabularies.learned(data, checked("vocabulary", vocabulary, allowed))

"""A corpus as token ids, in a memory-mapped cache that workers share."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..files import replace_file
from ..tokenizer import Tokenizer
from .corpus import Corpus


def cache_folder() -> Path:
    return Path(os.environ.get("GPT2NB_CACHE") or Path.home() / ".cache" / "gpt2nb")


class Tokens:
    def __init__(self, path: Path) -> None:
        self._path, self.fingerprint = path, path.stem
        self.ids = np.memmap(path, np.uint16, "r")
        self.starts = np.flatnonzero(self.ids == self.ids[0])

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Tokens, (self._path,)


def tokenize(corpus: Corpus, tokenizer: Tokenizer, progress: Callable[[int, int], None] | None = None) -> Tokens:
    ids = [tokenizer.eos_id]
    for document in tokenizer.encode_batch(list(corpus)):
        ids += [*document, tokenizer.eos_id]
    data = np.array(ids, np.uint16).tobytes()
    path = cache_folder() / f"{hashlib.sha256(data).hexdigest()}.ids"
    replace_file(path, [data])
    return Tokens(path)

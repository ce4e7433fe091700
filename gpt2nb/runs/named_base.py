"""A frozen model that is stored as the name of a commit on the Hub, with only what differs from that commit."""

from dataclasses import asdict

import torch
from torch import Tensor

from ..files import Content, json_content
from ..model.base import CausalModel
from ..model.folder import PUBLISHED_AS, WEIGHT_FILES, frozen_files
from ..model.frozen import matrices
from ..model.hub import HubModel, fetch
from ..model.lora import frozen_weights
from ..model.quantize import Matrix
from ..model.weight_files import Stored, stored_weights
from ..tensorfile import Deferred, tensor_content
from ..tokenizer import Tokenizer


def named_base_files(module: CausalModel, tokenizer: Tokenizer, published: HubModel) -> dict[str, Content]:
    """Return the files of a frozen model that was loaded from `published`, and may have gained tokens or a head.

    Its matrices are read from there again, and quantised again if its config says so.
    """
    theirs = stored_weights(fetch(published), module)
    in_matrices = {f"{name}.{part}" for name in matrices(module) for part in Matrix._fields}
    others = {name: each for name, each in frozen_weights(module).items() if name not in in_matrices}
    # A ranking head is always kept, since a folder shows that it has one by those weights.
    theirs = {name: each for name, each in theirs.items() if not name.startswith("multiple_choice_head.")}
    own = {name: each for name, each in others.items() if not _is_as_published(each, theirs.get(name))}
    files = frozen_files(module, tokenizer) | {PUBLISHED_AS: json_content(asdict(published))}
    del files[WEIGHT_FILES[0]]
    return files | ({WEIGHT_FILES[0]: tensor_content(own)} if own else {})


def _is_as_published(weight: Tensor | Deferred, published: Stored | None) -> bool:
    pieces = weight.pieces() if isinstance(weight, Deferred) else [weight]
    whole, *rest = (piece.detach().cpu() for piece in pieces)
    return published is not None and published.equals(torch.cat([whole, *rest]) if rest else whole)

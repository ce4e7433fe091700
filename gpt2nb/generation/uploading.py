"""The copy of a model that generates on a GPU: in what form its weights go there, and how it then computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.base import CausalModel
from ..model.frozen import Frozen, matrices
from ..model.fusing import Fuser, fusing
from ..model.placing import multiplied_layers
from ..model.quantize import Matrix
from ..runtime import weight_cache
from ..runtime.weight_cache import Upload

_ROOM = 1.3  # times the weights, which leaves some for the cache
_TOKENS_TO_COMPILE = 100  # from which fusing the widening of quantised weights repays the wait
_fuser = Fuser()


class Form(NamedTuple):
    """How a model is held on the GPU."""

    dtype: torch.dtype | None = None
    """The type of its products, to which its weights of 16 bits are cast once. None leaves all as it is."""
    widened: bool = False
    """Whether quantised matrices are widened once too."""
    tables_on_host: bool = False

    def room_for(self, module: CausalModel) -> int:
        """Return the bytes that a module needs in this form."""
        total = sum(each.nbytes for each in module.parameters())
        if self.widened and self.dtype:
            for matrix in _quantized(module):
                outputs, inputs = matrix.shape
                total += outputs * inputs * self.dtype.itemsize - matrix.weight.nbytes
        if self.tables_on_host:
            total -= sum(table.weight.nbytes for table in module.tables)
        return int(_ROOM * total)


def forms(module: CausalModel, half: torch.dtype | None) -> list[Form]:
    """List the forms of a module for a card whose products are best made in `half`, the fastest first."""
    config = module.config
    dtype = half if config.is_low_precision else None  # a model in fp32 stays exact
    if dtype and config.from_fp16:
        dtype = torch.float16
    widened = [Form(dtype, widened=True)] if dtype and config.quantize else []
    return [*widened, Form(dtype), Form(dtype, tables_on_host=True)]


def _quantized(module: CausalModel) -> list[Matrix]:
    return [each.matrix for each in matrices(module).values() if isinstance(each, Frozen) and each.scales is not None]


@contextmanager
def uploaded(
    module: CausalModel, device: torch.device, form: Form, tokens: int, fuser: Fuser = _fuser
) -> Iterator[CausalModel]:
    """Yield a copy of `module` on `device`, which is about to write so many tokens."""
    twin = weight_cache.copy_on(module, device, _special_uploads(module, device, form))
    if device.type != "mps":
        twin.fuse_norms()
    if form.dtype is None:
        yield twin
        return
    twin.product_dtype = form.dtype
    if "guarded" in vars(module):  # so that the next call need not find them again
        vars(twin)["guarded"] = vars(module)["guarded"]
    compiles = bool(module.config.quantize) and not form.widened and tokens >= _TOKENS_TO_COMPILE
    methods = ("hidden_states", "continued")
    # Each call is wrapped, since a context around a stream would reach into the caller's own code.
    for name in methods:
        vars(twin)[name] = partial(_in_half_precision, getattr(twin, name), form.dtype, fuser if compiles else None)
    try:
        yield twin
    finally:  # they point back at the copy, which would then wait for the garbage collector
        for name in methods:
            del vars(twin)[name]


def _in_half_precision(
    method: Callable[..., Tensor], dtype: torch.dtype, fuser: Fuser | None, ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    with torch.autocast(ids.device.type, dtype, cache_enabled=False), fusing(fuser):
        return method(ids, *args, **kwargs)


def _special_uploads(module: CausalModel, device: torch.device, form: Form) -> dict[Tensor, Upload]:
    special: dict[Tensor, Upload] = {}
    if form.tables_on_host:
        special |= {table.weight: Upload("on the host", table.weight.detach) for table in module.tables}
    if form.dtype is None:
        return special
    for layer in multiplied_layers(module):
        weight = layer.get_parameter("weight")
        if weight.is_floating_point():
            special[weight] = Upload(form.dtype, partial(_cast, weight, device, form.dtype))
        elif form.widened and isinstance(layer, Frozen):
            special[weight] = Upload(form.dtype, partial(_widened, layer, device, form.dtype))
            special |= {part: Upload("gone", lambda: None) for part in layer.matrix[1:] if part is not None}
    return special


def _cast(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return weight.detach().to(device).to(dtype)


def _widened(layer: Frozen, device: torch.device, dtype: torch.dtype) -> Tensor:
    on_device = Matrix._make(None if part is None else part.to(device) for part in layer.matrix)
    weight = on_device.widened(slice(None), dtype)
    return weight.t() if layer.is_projection else weight

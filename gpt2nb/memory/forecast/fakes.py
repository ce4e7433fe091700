"""Running code on torch's fake tensors, which have shapes but no memory."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ...display import MiB
from .costs import changed_in_place

M = TypeVar("M", bound=nn.Module)

aten = torch.ops.aten
_MOST_KNOWN = MiB  # bytes in a tensor whose values are worked out


class UnknownValue(Exception):
    """The code asked for values that only a real run has."""


def fake_copy(module: M) -> M:
    """Copy a module with fake tensors, on the CPU wherever the module is. Call it in a `FakeTensorMode`."""
    loose = [each for part in module.modules() for each in vars(part).values() if isinstance(each, Tensor)]
    fakes: dict[int, Tensor] = {}
    for real in (*loose, *module.buffers(), *module.parameters()):
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cpu")
        if isinstance(real, nn.Parameter):
            fake = nn.Parameter(fake, real.requires_grad)
        elif real.is_cpu and not real.requires_grad and real.nbytes <= _MOST_KNOWN:
            fake.copy_(real)
        fakes[id(real)] = fake
    with _disable_current_modes():
        return copy.deepcopy(module, fakes)


class KnownValues(TorchDispatchMode):
    """Works out the small tensors that do not depend on the weights. It goes on top of a `FakeTensorMode`.

    So code may still look at its masks, lengths and labels. Asking for any other value raises `UnknownValue` while
    `strict` is set, and otherwise gives 0, which tells the update that the step was finite.
    """

    def __init__(self) -> None:
        super().__init__()
        self.strict = False
        self._values = WeakIdKeyDictionary()  # from a fake storage to a real one

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        written = changed_in_place(func, args, kwargs)
        if func.is_view and not isinstance(args[0], FakeTensor):
            with _disable_current_modes():
                return func(*args, **kwargs)
        if func is aten.index.Tensor:
            source, indices = args
            args = source, [positions for index in indices for positions in self._as_positions(index)]
        overwrites_all = func is aten.copy_.default and _is_whole(args[0])
        read = inputs[1:] if overwrites_all else inputs
        known = all(map(self._is_known, read))
        try:
            result = func(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            if known:
                return self._really(func, args, kwargs)
            if func is aten._local_scalar_dense.default and not self.strict:
                return 0
            raise UnknownValue(func.__name__.partition(".")[0]) from error
        if func is aten.mkldnn_rnn_layer.default:
            return *result[:3], torch.empty(_lstm_workspace(args[0], result[0]), dtype=torch.uint8)
        if not func.is_view:
            self._follow(func, args, kwargs, written or tree_leaves(result), known, bool(written))
        return result

    def _as_positions(self, index: Tensor | None) -> list[Tensor | None]:
        """Turn a known mask into positions, so that `scores[mask]` has a known shape whatever the scores are."""
        if index is None or index.dtype != torch.bool or not self._is_known(index):
            return [index]
        return list(self._really(partial(torch.nonzero, as_tuple=True), [index], {}))

    def _follow(self, func: Any, args: Any, kwargs: Any, outputs: list[Any], known: bool, in_place: bool) -> None:
        """Keep the values of `outputs` up to date, or forget them."""
        fakes = [each for each in outputs if isinstance(each, FakeTensor) and each.layout == torch.strided]
        small = all(each.untyped_storage().nbytes() <= _MOST_KNOWN for each in fakes)
        if not known or not small or len(fakes) < len(outputs) or "empty" in func.__name__:
            if in_place:
                for fake in fakes:
                    self._values.pop(fake.untyped_storage(), None)
            return
        real = self._really(func, args, kwargs)
        if in_place:  # which has changed the real values itself
            return
        with _disable_current_modes():
            for fake, value in zip(fakes, tree_leaves(real)):
                if value is not None and value.shape == fake.shape:
                    self._real(fake).copy_(value)

    def _really(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function on the known values of its fake arguments."""
        with _disable_current_modes():
            args, kwargs = tree_map_only(FakeTensor, self._real, (args, kwargs))
            return func(*args, **kwargs)

    def _is_known(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, FakeTensor):
            return tensor.is_cpu
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._values

    def _real(self, fake: Tensor) -> Tensor:
        storage = fake.untyped_storage()
        if storage not in self._values:
            self._values[storage] = torch.UntypedStorage(storage.nbytes())
        view = fake.storage_offset(), fake.shape, fake.stride()
        return torch.empty(0, dtype=fake.dtype).set_(self._values[storage], *view)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _lstm_workspace(inputs: Tensor, outputs: Tensor) -> int:
    """Return the bytes that oneDNN keeps for an LSTM layer's backward pass. The fake operator leaves them out."""

    def padded(width: int) -> int:
        """oneDNN fills rows up to whole cache lines of 16 floats, and avoids multiples of 256."""
        width = math.ceil(width / 16) * 16
        return width + 16 if width % 256 == 0 else width

    length, rows, width = inputs.shape
    hidden = outputs.shape[-1]
    gates = length * rows * (padded(4 * hidden) + padded(hidden))
    states = 2 * (length + 1) * rows * (3 * padded(max(width, hidden)) + 2 * hidden)
    return torch.float32.itemsize * (gates + states)

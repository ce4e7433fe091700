"""Making replicas that are threads behave like processes, with their own random numbers and their own printed lines.

torch-xla's replicas are threads on its CPU devices, and on TPU v2 and v3.
"""

import builtins
import io
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_RANDOM_FUNCTIONS = re.compile(
    "rand|normal|uniform|bernoulli|multinomial|dropout|poisson|exponential|cauchy|geometric|gamma|rrelu"
)
_rng_lock = threading.RLock()
_current = threading.local()
_shared_manual_seed = torch.manual_seed
_shared_print = builtins.print


def _manual_seed(seed: int) -> torch.Generator:
    own: torch.Generator | None = getattr(_current, "generator", None)
    return _shared_manual_seed(seed) if own is None else own.manual_seed(int(seed))


class ThreadRandom(TorchFunctionMode):
    """Makes this thread's random functions and `torch.manual_seed` use its own `generator`, while entered.

    torch has one CPU generator a process. Without this, replicas that each call `torch.manual_seed(0)` and build a
    model would interleave their draws and start from different weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()
        _current.generator = self.generator
        torch.manual_seed = _manual_seed

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _RANDOM_FUNCTIONS.search(getattr(func, "__name__", "")):
            return func(*args, **(kwargs or {}))
        with _rng_lock:
            torch.set_rng_state(self.generator.get_state())
            try:
                return func(*args, **(kwargs or {}))
            finally:
                self.generator.set_state(torch.get_rng_state())


def keep_lines_whole() -> None:
    """Make `print` write all its arguments at once, so that another thread cannot cut in between them."""

    def whole_print(*values: object, file: Any = None, flush: bool = False, **options: Any) -> None:
        line = io.StringIO()
        _shared_print(*values, file=line, **options)
        _shared_print(line.getvalue(), end="", file=file, flush=flush)

    builtins.print = whole_print  # type: ignore[assignment]

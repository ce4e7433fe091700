"""Running a backward pass without claiming the TPU.

Where TorchTPU is loaded, any backward pass claims the chip until the process ends, even one on fake tensors, and no
worker can have it after that. There, such work goes to a second process that never loads TorchTPU. That process stays,
so only the first call waits for it to start, and it ends when its caller does.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from ..errors import Error
from . import pickling
from .backends import TorchTpuBackend
from .processes import start_python

T = TypeVar("T")

_one_at_a_time = threading.Lock()


def backward_would_claim_tpu() -> bool:
    """Return True if this process has loaded TorchTPU and does not hold the chip yet."""
    return hasattr(torch, "tpu") and not TorchTpuBackend.caller_holds_chip()


class TpuFree(Generic[T]):
    """Wraps a function so that calling it never claims the TPU.

    The function, with all that it refers to, is sent to the second process once. Its arguments and its result travel
    with every call, so they should be small.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._file: Path | None = None

    def __call__(self, *arguments: object) -> T:
        if not backward_would_claim_tpu():
            return self._function(*arguments)
        result, problem = _ask(self._stored(), arguments)
        if problem is not None:
            raise Error(problem)
        return result

    def _stored(self) -> Path:
        if self._file is None:
            folder = Path(tempfile.mkdtemp(prefix="gpt2nb-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            pickling.dump({"The step to trace": self._function}, folder / "function")
            self._file = folder / "function"
        return self._file


@cache
def _second_process() -> subprocess.Popen[bytes]:
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "MPLBACKEND": "agg"}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return start_python(serve, env=environment, **streams)


def _ask(file: Path, arguments: tuple[object, ...]) -> tuple[Any, str | None]:
    """Call the function in `file` in the second process. Return its result, and what went wrong if anything did."""
    with _one_at_a_time:
        process = _second_process()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((sys.path, os.getcwd(), file, arguments)))
            process.stdin.flush()
            return pickle.load(process.stdout)
        except BaseException as error:  # after an interrupt too, or the next call would get this call's answer
            _second_process.cache_clear()
            process.kill()
            process.communicate()
            if isinstance(error, EOFError | OSError):
                raise Error("The tracing process has died, perhaps for lack of memory. Try again.") from error
            raise


def serve() -> None:
    """Answer calls until the caller closes the pipe. This is the second process's main function."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what the function prints must not get among the answers
    with suppress(EOFError):
        while True:
            sys.path[:], working_folder, file, arguments = pickle.load(sys.stdin.buffer)
            os.chdir(working_folder)
            answers.write(pickle.dumps(_answer(file, arguments)))
            answers.flush()


def _answer(file: Path, arguments: tuple[object, ...]) -> tuple[object, str | None]:
    try:
        return _function_in(file)(*arguments), None
    except Error as error:
        return None, str(error)
    except Exception as error:
        return None, f"Tracing the step failed with {type(error).__name__}: {error}"


@lru_cache(maxsize=1)
def _function_in(file: Path) -> Callable[..., object]:
    (function,), _ = pickling.load(file)
    return function

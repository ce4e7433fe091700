"""Fine-tune an open language model from a notebook cell, on a TPU, a GPU or a laptop.

    run = gpt2nb.finetune("gpt2", "poems.txt", minutes=5)
    print(run.model.generate("Tonight"))

Names are imported on first use, so `import gpt2nb` loads no torch and touches no device.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import Error, Notice, OutOfMemory, WorkerError, stoppable
from .runtime.hardware.autoload import keep_torch_importable

if TYPE_CHECKING:
    from . import widgets
    from .api.finetune import finetune
    from .api.language_model import LanguageModel
    from .api.loading import load, open_run
    from .api.new import new
    from .api.run import Run
    from .api.selftest import selftest
    from .api.train import train
    from .data.corpus import python_manual, read
    from .data.dialogues import read_dialogues
    from .memory.forecast.planner import plan
    from .memory.measure.holders import clear_traceback, held
    from .memory.measure.tracking import track
    from .memory.profiler import profile
    from .runtime.hardware.detect import detect
    from .runtime.launch import launch

__version__ = "0.4.0"

__all__ = [
    "Error",
    "LanguageModel",
    "Notice",
    "OutOfMemory",
    "Run",
    "WorkerError",
    "clear_traceback",
    "detect",
    "finetune",
    "held",
    "launch",
    "load",
    "new",
    "open_run",
    "plan",
    "profile",
    "python_manual",
    "read",
    "read_dialogues",
    "selftest",
    "track",
    "train",
    "widgets",
]

_HOMES = {
    "detect": "runtime.hardware.detect",
    "launch": "runtime.launch",
    "read": "data.corpus",
    "python_manual": "data.corpus",
    "read_dialogues": "data.dialogues",
    "track": "memory.measure.tracking",
    "held": "memory.measure.holders",
    "clear_traceback": "memory.measure.holders",
    "finetune": "api.finetune",
    "train": "api.train",
    "load": "api.loading",
    "new": "api.new",
    "LanguageModel": "api.language_model",
    "open_run": "api.loading",
    "selftest": "api.selftest",
    "Run": "api.run",
    "plan": "memory.forecast.planner",
    "profile": "memory.profiler",
}


def __getattr__(name: str) -> Any:
    if name == "widgets":
        return importlib.import_module(".widgets", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'gpt2nb' has no attribute {name!r}")
    with stoppable():
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Add `%%memory`, show notices as notes, and explain what Stop left undone. A notebook's import does the same."""
    from .api.stopped_cells import explain_unset_names
    from .widgets.shell import memory, show_notices_as_notes

    shell.register_magic_function(memory, "cell")
    explain_unset_names(shell)
    if getattr(shell, "kernel", None):
        show_notices_as_notes(shell)


keep_torch_importable()
if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
    load_ipython_extension(sys.modules["IPython"].get_ipython())
